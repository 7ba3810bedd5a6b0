//! `rowire launch`.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::program::{self, AWAITS_TERM, QUITTER, SEED};

fn launch(flags: &str, worker: impl IntoIterator<Item = impl AsRef<str>>, env: &str) -> Process {
    let mut command = command([ROWIRE, "launch"], env);
    command.args(flags.split(' ')).arg("--");
    Process::start(command.args(worker.into_iter().map(|word| word.as_ref().to_owned())))
}

fn script(flags: &str, script: &str) -> Process {
    launch(flags, ["sh", "-c", script], "")
}

/// The state letter of a process, unless it has ended.
fn state(process: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

/// The processes whose ids follow "pids" in `output`.
fn pids(output: &str) -> Vec<&str> {
    let lines = output.lines().filter_map(|line| line.strip_prefix("pids "));
    lines.flat_map(str::split_whitespace).collect()
}

#[track_caller]
fn assert_all_end(output: &str) {
    let (pids, gone) = (pids(output), |pid: &&str| state(pid).is_none());
    assert!(!pids.is_empty() && eventually(|| pids.iter().all(gone).then_some(())).is_some());
}

#[test]
fn eight_jobs_run_at_once() {
    let start = |job: u32| {
        launch(&format!("-n 2 -s {}", job % 3), program::words(), &format!("{SEED}={}", job + 1))
    };
    for job in (0..8).map(start).collect::<Vec<_>>() {
        succeed([job], 2);
    }
}

#[test]
fn an_outer_launcher_is_not_heard() {
    let outer = "DMLC_ROLE=server RANK=3 WORLD_SIZE=4 ROWIRE_SCHEDULER=1 ROWIRE_IP_CONFIG=none";
    succeed([launch("-n 2 -s 2", program::words(), outer)], 2);
}

#[test]
fn the_first_failure_stops_the_rest_and_is_the_exit_status() {
    let job = script("-n 3 -s 1", "[ $ROWIRE_RANK = 1 ] && exit 7; sleep 600");
    job.ends(7, &["worker 1 failed"]);
    script("-n 2", "[ $ROWIRE_RANK = 0 ] && kill -9 $$; sleep 600").ends(137, &["worker 0"]);
    launch("-n 1 -s 1", ["/no/such/program"], "").ends(127, &["cannot start worker 0"]);
    launch("-n 1 -s 1", ["sleep", "600"], "ROWIRE_THREADS=0").ends(2, &["server 0 failed"]);
}

#[test]
fn a_server_that_only_reports_a_failure_does_not_take_the_blame() {
    launch("-n 1 -s 2", program::words(), &format!("{QUITTER}=0")).ends(7, &["worker 0 failed"]);
}

#[test]
fn workers_that_never_join_leave_no_server_and_no_child_behind() {
    assert_all_end(&script("-n 2 -s 1", "sleep 600 & echo pids $!").ends(0, &[]));
}

#[test]
fn signals_are_passed_on() {
    let traps = "trap 'echo nudged' USR1; trap 'echo stopped; exit' TERM";
    let job = script("-n 2 -s 1", &format!("{traps}; echo ready; while :; do sleep 0.1; done"));
    job.await_words("ready", 2);
    job.signal(Signal::USR1);
    job.await_words("nudged", 2);
    job.signal(Signal::TERM);
    assert_eq!(job.ends(143, &[]).matches("stopped").count(), 2);
}

#[test]
fn the_job_is_suspended_and_resumed_with_its_launcher() {
    let job = script("-n 1", "echo pids $$; exec sleep 600");
    job.await_words("pids", 1);
    let (output, launcher) = (job.output(), job.id().to_string());
    for (signal, expected) in [(Signal::TSTP, 'T'), (Signal::CONT, 'S')] {
        job.signal(signal);
        let both = || [pids(&output)[0], &launcher].map(state) == [Some(expected); 2];
        assert!(eventually(|| both().then_some(())).is_some());
    }
}

#[test]
fn a_worker_that_ignores_the_signal_is_killed() {
    let job = script("-n 1 --grace 0.2", "trap '' TERM; sleep 600 & echo pids $$ $!; wait");
    job.await_words("pids", 1);
    job.signal(Signal::TERM);
    assert_all_end(&job.ends(143, &[]));
}

#[test]
fn a_further_signal_ends_the_grace() {
    let job = script(
        "-n 1 --grace 600",
        "trap 'echo told' TERM; echo ready; while :; do sleep 0.1; done",
    );
    job.await_words("ready", 1);
    job.signal(Signal::TERM);
    job.await_words("told", 1);
    job.signal(Signal::TERM);
    job.ends(143, &[]);
}

#[test]
fn after_a_signal_workers_keep_their_servers_and_children_even_under_a_shell() {
    let under_a_shell = ["sh", "-c", "\"$@\"; exit", "sh"];
    for wrapper in [&[][..], &under_a_shell] {
        let worker = wrapper.iter().map(|&word| word.to_owned()).chain(program::words());
        let job = launch("-n 2 -s 1 --grace 600", worker, &format!("{AWAITS_TERM}=1"));
        job.await_words("waiting for SIGTERM", 2);
        job.signal(Signal::TERM);
        job.ends(143, &["worker 0 of 2 reached", "worker 1 of 2 reached"]);
    }
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed() {
    let job = script("-n 2 -s 1", "sleep 600 & echo pids $$ $!; wait");
    job.await_words("pids", 2);
    job.signal(Signal::KILL);
    assert_all_end(&job.output());
}

#[test]
fn bench_runs_as_the_workers_of_the_job() {
    let bench = "bench --workload latency -b 4 -e 16 -n 5 --transport tcp --json";
    let output = launch("-n 2 -s 1", [ROWIRE].into_iter().chain(bench.split(' ')), "").ends(0, &[]);
    let lines: Vec<Value> = output.lines().filter_map(|line| line.parse().ok()).collect();
    assert_eq!(lines.len(), 3, "{output}");
    for line in lines {
        let fields = ["workers", "servers", "steps", "transport", "wrong", "bare_s"];
        assert_eq!(json!(fields.map(|name| &line[name])), json!([2, 1, 5, "tcp", 0, null]));
    }
}
