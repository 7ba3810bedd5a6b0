//! What a user is told when RDMA cannot be had. The worker is a process of another user, with whom
//! a server shares no memory, so that `auto` treats it as one on another host.

use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::cable::Fault;
use crate::harness::*;

/// A job admits another user only with a token that both have.
const TOKEN: &str = "shared by two users";

/// Runs a worker with these variables against two servers on `rxe1`, and returns what it printed.
fn worker(variables: &[(&str, &str)]) -> String {
    let config = Config::default().workers(0).servers(2).nic("rxe1").token(TOKEN);
    let first = Server::bind(&config.clone().root("127.0.0.1:0").server_id(0)).unwrap();
    let config = config.root(first.address().to_string());
    let (root, second) =
        (first.address().to_string(), Server::bind(&config.clone().server_id(1)).unwrap());
    let servers = [first, second].map(|server| std::thread::spawn(|| server.run()));
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["fallback::child", "--exact", "--ignored", "--nocapture"])
        .envs([("ROWIRE_ROOT", &*root), ("ROWIRE_NIC", "rxe0"), ("ROWIRE_PEER_TIMEOUT", "4")])
        .env("ROWIRE_TOKEN", TOKEN)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    connect(&config).unwrap().shutdown().unwrap();
    servers.into_iter().for_each(|server| server.join().unwrap().unwrap());
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "not a test, but the body of a child process"]
fn child() -> Result<()> {
    if std::env::var("ROWIRE_ROOT").is_err() {
        return Ok(());
    }
    if let Ok(limit) = std::env::var("LOCK_LIMIT") {
        let limit = limit.parse().ok();
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    }
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    let store = match connect(&Config::from_env()?) {
        Ok(store) => store,
        Err(error) => {
            println!("refused: {error:?}");
            return Ok(());
        }
    };
    let table = store.init("w", zeros(&[1 << 18]))?;
    table.push(&table.ramp(1))?;
    table.assert_holds(&table.ramp(1));
    store.links()?.iter().for_each(|link| println!("link: {}: {}", link.transport, link.why));
    store.close()
}

/// `auto` warns once and works on TCP, `links` gives the reason too, and forced verbs fail with it.
#[track_caller]
fn falls_back(variables: &[(&str, &str)], words: &[&str]) {
    let forced = [variables, &[("ROWIRE_TRANSPORT", "verbs")]].concat();
    let printed = worker(variables) + &worker(&forced);
    for (start, count) in [("WARN", 1), ("link: tcp", 2), ("refused: Config", 1)] {
        let lines: Vec<_> = printed.lines().filter(|line| line.contains(start)).collect();
        assert_eq!(lines.len(), count, "{start} in {printed}");
        assert!(lines.iter().all(|line| words.iter().all(|word| line.contains(word))), "{printed}");
    }
}

#[test]
#[ignore = "needs ci/softroce"]
fn auto_takes_verbs_where_memory_cannot_be_shared() {
    let printed = worker(&[]);
    assert!(printed.matches("link: verbs").count() == 2 && !printed.contains("WARN"), "{printed}");
}

#[test]
#[ignore = "needs ci/softroce"]
fn a_low_lock_limit_gives_the_limit_the_need_and_the_remedy() {
    let words = ["limit is 64 KiB", "KiB are needed", "ulimit -l unlimited"];
    falls_back(&[("LOCK_LIMIT", "65536")], &words);
}

#[test]
#[ignore = "needs ci/softroce"]
fn a_missing_library_is_named() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let path = folder.path().to_str().unwrap();
    falls_back(&[("LD_LIBRARY_PATH", path)], &["libibverbs.so.1", "install rdma-core"]);
}

#[test]
#[ignore = "needs ci/softroce"]
fn a_port_that_is_down_is_named() {
    let _fault = Fault::dead_port();
    falls_back(&[("ROWIRE_NIC", "rxe2")], &["rxe2 port 1 is DOWN", "cable"]);
}

#[test]
#[ignore = "needs ci/softroce"]
fn a_path_that_carries_nothing_shows_before_the_first_push() {
    let _fault = Fault::loss(100);
    falls_back(&[], &["no route", "rxe0", "rxe1", "ib_write_bw"]);
}
