//! `rowire status` and the metrics, on jobs that run, start and are stuck.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rowire::{Adam, Config, DType, Init, Kind, Partition, Store, Transport, Update};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

const AWKWARD: &str = "a \"b\" \\ \n\x1b[2J\u{9b}é";

fn rowire(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rowire"));
    // These lead to the user's key.
    let kept = ["HOME", "XDG_CONFIG_HOME"].map(|name| Some((name, std::env::var_os(name)?)));
    command.env_clear().envs(kept.into_iter().flatten()).args(words.split(' '));
    command
}

fn fails(output: Output, code: i32, words: &str) {
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(code) && said.contains(words), "{said}");
}

/// So many ports in a row on 127.0.0.1, which a job can bind and the system gives to nobody else.
fn ports(count: u16) -> (SocketAddr, Vec<Socket>) {
    let hold = |port| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], port)).into()).ok()?;
        socket.set_reuse_address(true).ok().map(|()| socket)
    };
    loop {
        let first = hold(0).unwrap();
        let address = first.local_addr().unwrap().as_socket().unwrap();
        let rest = (1..count).map(|offset| hold(address.port().checked_add(offset)?));
        if let Some(held) = [Some(first)].into_iter().chain(rest).collect() {
            return (address, held);
        }
    }
}

struct Job {
    root: SocketAddr,
    config: Config,
    _port: Vec<Socket>,
}

impl Job {
    fn new(workers: u32, servers: u32) -> Job {
        let (root, _port) = ports(1);
        let config = Config::default().root(root.to_string()).workers(workers).servers(servers);
        Job { root, config: config.threads(1).timeout(Duration::from_secs(60)), _port }
    }

    fn serve(&self, id: u32) {
        let config = self.config.clone().server_id(id);
        thread::spawn(move || rowire::serve(&config));
    }

    /// Even ranks use shared memory, and odd ones TCP.
    fn worker(&self, kind: Kind, rank: u32) -> Store {
        let transport = [Transport::Shm, Transport::Tcp][rank as usize % 2];
        rowire::create(kind, &self.config.clone().rank(rank).transport(transport)).unwrap()
    }

    fn status(&self, flags: &str) -> Output {
        rowire(&format!("status --root {} --interval 0.05{flags}", self.root)).output().unwrap()
    }

    /// What it prints, once that passes the test.
    #[track_caller]
    fn until(&self, flags: &str, passes: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let output = self.status(flags);
            let text = String::from_utf8(output.stdout).unwrap();
            if output.status.success() && passes(&text) {
                return text;
            }
            assert!(Instant::now() < deadline, "{text}{}", String::from_utf8_lossy(&output.stderr));
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits until each of `lines` begins a line, however its words are spaced.
    #[track_caller]
    fn shows(&self, lines: &[&str]) -> String {
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        let has = |text: &str, start| text.lines().any(|line| words(line).starts_with(start));
        self.until("", |text| lines.iter().all(|start| has(text, *start)))
    }

    #[track_caller]
    fn json(&self, passes: impl Fn(&Value) -> bool) -> Value {
        let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        parse(&self.until(" --json", |text| passes(&parse(text))))
    }
}

/// The named fields of each item of a list.
fn pick(list: &Value, fields: &[&str]) -> Value {
    let pick = |item: &Value| Value::from_iter(fields.iter().map(|&field| item[field].clone()));
    list.as_array().unwrap().iter().map(pick).collect()
}

fn together(stores: &[Store], call: impl Fn(&Store) + Sync) {
    thread::scope(|scope| stores.iter().for_each(|store| _ = scope.spawn(|| call(store))));
}

#[test]
fn a_running_job_shows_its_members_links_tables_and_rates() {
    let job = Job::new(2, 2);
    (0..2).for_each(|id| job.serve(id));
    let stores = [0, 1].map(|rank| job.worker(Kind::DistAsync, rank));
    let init = Init::zeros(&[10, 4], DType::F32).partition(Partition::Range);
    together(&stores, |store| drop(store.init(7, init.clone()).unwrap()));
    let guest = rowire::connect(&job.config).unwrap();
    guest.table(7).unwrap().write_rows(&[9], &[0f32; 4]).unwrap();
    let table = stores[1].table(7).unwrap();
    table.set_optimizer(Adam::new(0.1)).unwrap();
    (0..3).for_each(|_| table.push(&[1f32; 40]).unwrap());
    table.pull(&mut [0f32; 40]).unwrap();

    let report = job.json(|_| true);
    assert_eq!((&report["mode"], &report["waits"]), (&json!("async"), &json!([])));
    let members = pick(&report["members"], &["role", "rank"]);
    assert_eq!(
        members,
        json!([["server", 0], ["server", 1], ["worker", 0], ["worker", 1], ["guest", null]])
    );
    assert_eq!(report["members"][0]["address"], job.root.to_string());
    let links = json!([
        [0, 0, "shm"],
        [0, 1, "shm"],
        [1, 0, "tcp"],
        [1, 1, "tcp"],
        [null, 0, "shm"],
        [null, 1, "shm"]
    ]);
    assert_eq!(pick(&report["links"], &["worker", "server", "transport"]), links);
    let half = json!({"pushes": 3, "pushed_bytes": 240, "written_bytes": 0, "pulled_bytes": 80});
    assert_eq!(report["links"][2]["total"], half);
    let total = json!({"pushes": 3, "pushed_bytes": 480, "written_bytes": 16, "pulled_bytes": 160});
    assert_eq!(
        pick(&report["tables"], &["key", "shape", "dtype", "rule", "partition", "bytes", "total"]),
        json!([[7, [10, 4], "float32", "adam", "range", 160, total]])
    );
    assert_eq!(pick(&report["tables"][0]["slices"], &["server", "rows"]), json!([[0, 5], [1, 5]]));
    job.shows(&[
        "7 [10, 4] float32 adam range on servers 0-1 160 B 0/s",
        "1 1 0 0 tcp",
        "1 guest 1 0 shm",
    ]);

    thread::scope(|scope| {
        let looking = scope.spawn(|| {
            job.json(|report| report["tables"][0]["rate"]["pushes"].as_f64() > Some(0.0))
        });
        while !looking.is_finished() {
            table.pushpull(&[1f32; 40], &mut [0f32; 40]).unwrap();
        }
    });
}

#[test]
fn skipped_rows_and_pulls_from_shared_memory_are_counted() {
    let job = Job::new(1, 1);
    job.serve(0);
    let store = job.worker(Kind::DistSync, 0);
    let init = Init::zeros(&[1 << 16, 4], DType::F32).update(Adam::new(0.1).skip_nonfinite(true));
    let table = store.init("w", init).unwrap();
    table.push_rows(&[3, 5], &[1.0, 1.0, 1.0, 1.0, 1.0, f32::NAN, 1.0, 1.0]).unwrap();
    table.pull(&mut vec![0f32; 4 << 16]).unwrap();
    let report = job.json(|report| report["tables"][0]["total"]["pulled_bytes"] == 16 << 16);
    assert_eq!(report["tables"][0]["skipped_rows"], 1);
    job.shows(&[r#"table "w" has skipped non-finite rows: 1"#]);
}

#[test]
fn a_job_that_is_starting_shows_who_has_not_come() {
    let job = Job::new(2, 3);
    job.serve(0);
    job.shows(&[
        "the start waits for servers 1-2",
        "the start waits for workers 0-1",
        "server 2 awaited",
    ]);
    thread::scope(|scope| {
        let worker = scope.spawn(|| job.worker(Kind::DistSync, 1));
        job.json(|report| report["members"][4]["state"] == "joining");
        (1..3).for_each(|id| job.serve(id));
        let store = worker.join().unwrap();
        assert!(!job.shows(&["the start waits for worker 0"]).contains("for server"));
        store.abort("the test is over");
    });
}

#[test]
fn a_stuck_round_and_a_stuck_barrier_name_whom_they_wait_for() {
    let job = Job::new(3, 2);
    (0..2).for_each(|id| job.serve(id));
    let stores = [0, 1, 2].map(|rank| job.worker(Kind::DistSync, rank));
    let init = Init::zeros(&[2], DType::I32).partition(Partition::Range);
    together(&stores, |store| store.init("w", init.clone()).unwrap().push(&[0, 0]).unwrap());
    let step = |store: &Store| {
        let mut sums = [0; 2];
        store.table("w").unwrap().pushpull(&[1, 1], &mut sums).unwrap();
        assert_eq!(sums, [3, 3]);
    };
    thread::scope(|scope| {
        scope.spawn(|| step(&stores[1]));
        job.shows(&["round 2 of \"w\" waits for workers 0,2"]);
        scope.spawn(|| step(&stores[0]));
        job.shows(&["round 2 of \"w\" waits for worker 2"]);
        step(&stores[2]);
    });
    thread::scope(|scope| {
        scope.spawn(|| stores[0].barrier().unwrap());
        let waits =
            json!([{"what": "barrier", "name": "barrier", "role": "worker", "ranks": [1, 2]}]);
        job.json(|report| report["waits"] == waits);
        together(&stores[1..], |store| store.barrier().unwrap());
    });
}

#[test]
fn workers_that_left_or_died_are_listed() {
    let job = Job::new(3, 1);
    job.serve(0);
    let stores = [0, 1, 2].map(|rank| job.worker(Kind::DistAsync, rank));
    stores[0].close().unwrap();
    stores[2].abort(AWKWARD);
    let states = json!([["running"], ["left"], ["running"], ["lost"]]);
    job.json(|report| pick(&report["members"], &["state"]) == states);
    let text = job.shows(&["worker 2 127.0.0.1:"]);
    assert!(text.contains("lost: worker 2 at") && !text.contains(['\x1b', '\u{9b}']), "{text}");
}

#[test]
fn a_large_job_fits_on_a_screen() {
    let job = Job::new(256, 64);
    (0..20).for_each(|id| job.serve(id));
    let text = job.shows(&[
        "server 0-19 127.0.0.1 running (20)",
        "server 20-63 awaited (44)",
        "worker 0-255",
    ]);
    assert!(text.lines().count() < 12, "{text}");
    job.until(" --all", |text| text.lines().count() > 256 + 64);
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[test]
fn a_stopped_server_and_a_stuck_lane_show_as_silent() {
    let (mut job, gate) = (Job::new(1, 2), Arc::new(Mutex::new(())));
    let inside = gate.clone();
    let updater =
        job.config.updater("gated", move |_| inside.lock().map(drop).map_err(|_| "".into()));
    job.config = updater.peer_timeout(Duration::from_secs(600));
    job.serve(0);
    let mut serve = rowire(&format!("serve --root {} --server-id 1 --peer-timeout 600", job.root));
    let server = Process(serve.stderr(Stdio::null()).spawn().unwrap());
    let store = job.worker(Kind::DistAsync, 0);
    let table =
        store.init("w", Init::zeros(&[1], DType::F32).update(Update::named("gated"))).unwrap();

    let shut = gate.lock().unwrap();
    table.push(&[1f32]).unwrap();
    kill_process(Pid::from_child(&server.0), Signal::STOP).unwrap();
    let signs = ["server 0 has no answer from lane 0", "silent: it was silent for 1s"];
    job.until(" --timeout 1", |text| signs.iter().all(|sign| text.contains(sign)));
    kill_process(Pid::from_child(&server.0), Signal::CONT).unwrap();
    drop(shut);
    job.json(|report| {
        pick(&report["lanes"], &["server", "answers"])
            .as_array()
            .unwrap()
            .contains(&json!([0, true]))
    });
    store.close().unwrap();
}

#[test]
fn where_no_job_answers_it_fails_and_says_so() {
    let job = Job::new(1, 1);
    fails(job.status(""), 1, &format!("no job answers at {}", job.root));
    let _silent = TcpListener::bind(job.root).unwrap();
    fails(job.status(" --timeout 0.2"), 1, "it was silent for 200ms");
    fails(rowire("status --root /nowhere/root").output().unwrap(), 1, "no address is posted");
    fails(job.status(" --timeout 0"), 2, "from 0.001 to 3600");
}

/// Other tests' jobs may be shown too, or refuse to be.
#[test]
fn with_no_arguments_it_shows_this_users_jobs() {
    let jobs = [Job::new(0, 1), Job::new(1, 0)];
    jobs[0].serve(0);
    jobs[0].shows(&["server 0 127.0.0.1"]);
    let _store = jobs[1].worker(Kind::DistSync, 0);
    let output = rowire("status --json --interval 0.01").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let reports = Value::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
    for job in jobs {
        let roots = pick(&reports, &["root"]);
        assert!(roots.as_array().unwrap().contains(&json!([job.root.to_string()])), "{text}");
    }
}

#[test]
fn a_job_with_a_token_shows_itself_only_to_those_who_have_it() {
    let mut job = Job::new(1, 1);
    job.config = job.config.token("the right one");
    job.serve(0);
    let _store = job.worker(Kind::DistAsync, 0);
    let with = |token| {
        rowire(&format!("status --root {}", job.root)).env("ROWIRE_TOKEN", token).output().unwrap()
    };
    fails(job.status(""), 1, "token");
    fails(with("another"), 1, "token");
    let shown = String::from_utf8(with("the right one").stdout).unwrap();
    assert!(shown.contains("shm") && !shown.contains("silent"), "{shown}");
}

#[test]
fn a_job_is_found_by_its_file_or_its_list_and_shows_its_scheduler() {
    let (folder, listed) = (tempfile::tempdir().unwrap(), Job::new(1, 1));
    let [root, list] = ["root", "list"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&list, format!("0 127.0.0.1 {}\n", listed.root.port())).unwrap();
    listed.serve(0);
    listed.shows(&["server 0 127.0.0.1"]);
    assert!(rowire(&format!("status --ip-config {list}")).output().unwrap().status.success());

    let mut serve = rowire("serve --role scheduler --workers 1 --servers 1 --interface lo");
    let _scheduler =
        Process(serve.env("ROWIRE_ROOT", &root).stderr(Stdio::null()).spawn().unwrap());
    let shown = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(20));
        let output = rowire("status").env("ROWIRE_ROOT", &root).output().unwrap();
        String::from_utf8_lossy(&output.stdout).contains("\nscheduler ")
    });
    assert!(shown);
}

fn request(address: SocketAddr, request: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn each_server_has_its_metrics_names_stay_text_and_bad_clients_cost_nothing() {
    let (mut job, (first, _held)) = (Job::new(1, 2), ports(2));
    job.config = job.config.metrics(first.to_string());
    (0..2).for_each(|id| job.serve(id));
    let store = job.worker(Kind::DistAsync, 0);
    let init = Init::zeros(&[3], DType::I32).partition(Partition::Book((&[0, 1, 1]).into()));
    store.init(AWKWARD, init).unwrap().pushpull(&[1, 2, 3], &mut [0; 3]).unwrap();

    let _silent = Vec::from_iter((0..40).map(|_| TcpStream::connect(first).unwrap()));
    TcpStream::connect(first).unwrap().write_all(&[0xff; 100_000]).ok();
    assert!(request(first, "GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    for server in 0..2 {
        let address = SocketAddr::new(first.ip(), first.port() + server);
        let (page, bytes) =
            (request(address, "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"), 4 * (server + 1));
        let name = r#"a \"b\" \\ \n\\u{1b}[2J\\u{9b}é"#;
        for line in [
            "# TYPE rowire_table_pushed_bytes_total counter".to_owned(),
            format!(
                r#"rowire_table_pushed_bytes_total{{lane="0",table="{name}",table_id="1"}} {bytes}"#
            ),
            format!(
                r#"rowire_link_pulled_bytes_total{{lane="0",transport="shm",worker="0"}} {bytes}"#
            ),
        ] {
            assert!(page.lines().any(|found| found == line), "no {line} in:\n{page}");
        }
        assert_eq!(
            page.contains(r#"rowire_members{role="server",state="running"} 2"#),
            server == 0
        );
    }
    job.shows(&[r#""a \"b\" \\ \n\u{1b}[2J\u{9b}é" [3] int32"#]);
    assert_eq!(job.json(|_| true)["tables"][0]["key"], AWKWARD);
}

#[test]
fn a_metrics_address_that_cannot_be_had_is_an_error_that_names_the_setting() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let serve = |metrics: &str| {
        rowire(&format!("serve --root 127.0.0.1:0 --workers 1 --servers 1 --metrics {metrics}"))
            .output()
            .unwrap()
    };
    fails(
        serve(&taken.local_addr().unwrap().to_string()),
        2,
        "choose another address with metrics",
    );
    fails(serve("9500"), 2, "is not a host:port");
}
