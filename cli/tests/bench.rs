//! `rowire bench` as its users run it. Nothing here depends on how fast it is.

use std::fs;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// A run that lasts until it is stopped.
const ENDLESS: &str = "-b 4M -e 4M -n 10000000 --transport tcp";

fn bench(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rowire"));
    command.arg("bench").args(flags.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn printed(flags: &str) -> String {
    let Output { status, stdout, stderr } = bench(flags).output().unwrap();
    assert!(status.success(), "{flags}: {status}\n{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn lines(flags: &str) -> Vec<Value> {
    let printed = printed(&format!("{flags} --json"));
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_has(line: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(line.get(name), Some(value), "{name} in {line}");
    }
}

#[track_caller]
fn assert_fails(output: Output, status: i32, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.contains(words) && !stderr.contains("panicked"), "{stderr}");
    assert!(output.stdout.is_empty());
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The parent of a process that is still running.
fn parent_of(process: Pid) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.as_raw_nonzero())).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|&state| state != "Z").and(fields.next()?.parse().ok())
}

/// The server and the worker of `bench`, once both have started.
fn children(bench: &Child) -> [Pid; 2] {
    let pid = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    eventually(|| {
        let all = fs::read_dir("/proc").unwrap().flatten().filter_map(pid);
        all.filter(|&pid| parent_of(pid) == Some(bench.id())).collect::<Vec<_>>().try_into().ok()
    })
}

#[test]
fn a_sweep_runs_alone_on_both_transports() {
    let printed = printed("-b 8 -e 64K -f 64 -n 3");
    let tables: Vec<_> = printed.split("\n\n").skip(1).collect();
    assert_eq!(tables.len(), 2, "{printed}");
    for (table, transport) in tables.iter().zip(["on shm", "on tcp"]) {
        assert!(table.contains(transport), "{printed}");
        let rows = table.lines().skip(2).map(|row| row.split_whitespace());
        let sizes_and_wrong: Vec<_> = rows.flat_map(|mut row| [row.next(), row.last()]).collect();
        assert_eq!(sizes_and_wrong, ["8", "0", "512", "0", "32K", "0"].map(Some), "{printed}");
    }
}

#[test]
fn json_has_a_line_for_each_transport_with_every_field() {
    let lines = lines("--workload latency -n 20 --threads 1");
    assert_eq!(lines.len(), 2);
    for (line, transport) in lines.iter().zip(["shm", "tcp"]) {
        assert_has(line, json!({"peer": "rowire", "workload": "latency", "transport": transport}));
        assert_has(line, json!({"workers": 1, "servers": 1, "threads": 1, "steps": 20}));
        assert_has(line, json!({"malloc": "default", "rows_s": null, "wrong": 0}));
        for name in ["median_s", "p99_s", "bare_s", "server_peak_rss_mib"] {
            assert!(line[name].as_f64().is_some_and(|value| value > 0.0), "{name} in {line}");
        }
        assert!(line["payload_gb_s"].is_number() && line["load_average"].is_number(), "{line}");
    }
}

#[test]
fn two_workers_get_the_sum_from_separate_or_embedded_servers() {
    for servers in [2, 0] {
        let lines = lines(&format!("-b 4 -e 4M -f 1024 -n 2 --workers 2 --servers {servers}"));
        assert_eq!(lines.len(), 6);
        for (line, bytes) in lines.iter().zip([4, 4 << 10, 4 << 20].repeat(2)) {
            assert_has(line, json!({"workers": 2, "servers": servers, "steps": 2, "wrong": 0}));
            assert_has(line, json!({"workload": "sweep", "bytes": bytes}));
            assert_eq!(line["server_peak_rss_mib"].is_null(), servers == 0);
        }
    }
}

#[test]
fn an_idle_job_is_measured() {
    let lines = lines("--idle --transport shm");
    assert!(matches!(&lines[..], [line] if line["cpu_share"].is_number()), "{lines:?}");
}

#[test]
fn bad_flags_say_what_is_wrong() {
    for (flags, words) in [
        ("--workload dense", "choose from dense-64m, dense-resnet, latency"),
        ("--transport udp", "choose from shm, tcp"),
        ("-b 4X", "\"4X\" is not a size"),
        ("-b 0", "needs whole floats"),
        ("-b 6", "needs whole floats"),
        ("-b 1M -e 4K", "ends at 4K, before it begins at 1M"),
        ("-f 1", "must be at least 2"),
        ("-n 0", "--steps"),
        ("--workers 0", "--workers"),
        ("--threads 0", "--threads"),
        ("--workload sparse-step -n 20000", "lower -n"),
    ] {
        assert_fails(bench(flags).output().unwrap(), 2, words);
    }
}

#[test]
fn a_child_that_fails_is_named_with_its_reason() {
    let output = bench("--workload latency").env("ROWIRE_INTERFACE", "nope0").output().unwrap();
    assert_fails(output, 1, "server 0 failed: this host has no interface");
}

#[test]
fn a_child_that_cannot_start_is_a_failure() {
    let args = ["bench", "--workload", "latency"].map(Into::into);
    for program in ["/no/such/program", "true"] {
        assert_eq!(rowire_cli::main(vec![program.into()], args.clone()), 1);
    }
}

#[test]
fn a_killed_child_ends_the_run_and_the_other_child() {
    let bench = bench(ENDLESS).spawn().unwrap();
    let children = children(&bench);
    kill_process(children[0], Signal::KILL).unwrap();
    assert_fails(bench.wait_with_output().unwrap(), 1, " 0 failed");
    assert_eq!(children.map(parent_of), [None, None]);
}

#[test]
fn a_job_without_results_is_given_up() {
    let output = bench(&format!("{ENDLESS} --timeout 1")).output().unwrap();
    assert_fails(output, 1, "no result in 1s from server 0");
}

#[test]
fn children_do_not_outlive_a_killed_parent() {
    let mut bench = bench(ENDLESS).spawn().unwrap();
    let children = children(&bench);
    bench.kill().unwrap();
    bench.wait().unwrap();
    eventually(|| (children.map(parent_of) == [None, None]).then_some(()));
}

#[test]
fn a_bad_choice_of_gpus_is_refused() {
    for device in ["cpu", "gpu", "0", "cuda:", "cuda:0,", "cuda:-1", "cuda:x", "cuda0"] {
        let output = bench(&format!("--device {device}")).output().unwrap();
        assert_fails(output, 2, "write cuda for all GPUs, or a list like cuda:0,2");
    }
    assert_fails(bench("--device cuda:1,0,1").output().unwrap(), 2, "cuda:1 is named twice");
    for flag in ["--idle", "--workers 2", "--workload latency"] {
        let output = bench(&format!("--device cuda {flag}")).output().unwrap();
        assert_fails(output, 2, "cannot be used with");
    }
}

#[test]
fn measuring_gpus_where_there_are_none_is_an_error() {
    let words = match rowire_kernels::cuda::device_count() {
        Ok(_) => "shows this process no GPU",
        Err(_) => "NVIDIA driver",
    };
    let output = bench("--device cuda").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    assert_fails(output, 1, words);
}
