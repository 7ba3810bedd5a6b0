//! Jobs that only the holders of a token can join.

use crate::harness::*;
use crate::program::GUEST;

const TOKEN: &str = "ROWIRE_TOKEN=hunter2";

#[test]
fn a_job_with_a_token_runs_on_every_transport() {
    for transport in ["shm", "tcp"] {
        let port = Port::new();
        let job = format!("{} {TOKEN} ROWIRE_TRANSPORT={transport}", port.dmlc(2, 2));
        let roles = ["scheduler", "server", "server", "worker", "worker"];
        let output = succeed(roles.map(|role| program(&format!("{job} DMLC_ROLE={role}"))), 2);
        assert!(output.contains(&format!("reached {transport}:")), "{output}");
        assert!(!output.contains("hunter2"), "{output}");
    }
}

/// A caller that waited for `start_timeout` would outlast the test.
#[test]
fn a_wrong_or_missing_token_is_named_at_once_on_both_sides() {
    let (none, one, differs) = ("it has no token", "it has a token", "its token differs");
    let cases = [
        (TOKEN, "ROWIRE_TOKEN=hunter3", differs, differs),
        (TOKEN, "", one, none),
        (TOKEN, "ROWIRE_TOKEN=none", one, none),
        ("ROWIRE_TOKEN=none", TOKEN, none, one),
        ("", TOKEN, differs, differs),
    ];
    for (ours, theirs, caller_says, server_says) in cases {
        let (port, folder) = (Port::new(), tempfile::tempdir().unwrap());
        for root in [port.address.to_string(), format!("{}/root", folder.path().display())] {
            let job = format!("{} ROWIRE_INTERFACE=lo", job(&root, 1, 1));
            let server = rowire("serve", &format!("{job} {ours}"));
            let mut said = program(&format!("{job} {theirs}")).ends(1, &["Config", caller_says]);
            server.await_words(server_says, 1);
            said += &rowire(&format!("status --root {root}"), theirs).ends(1, &[caller_says]);
            said += &succeed([program(&format!("{job} {ours}")), server], 1);
            assert!(!said.contains("hunter"), "{said}");
        }
    }
}

#[test]
fn an_invitation_does_not_stand_in_for_the_token() {
    let port = Port::new();
    let _pool = rowire("serve", &format!("{} {TOKEN}", port.job(0, 1)));
    let said = program(&format!("{} {TOKEN} {GUEST}=root", port.job(0, 1))).ends(0, &[]);
    let guest = format!("{GUEST}={}", invitation_in(&said));
    program(&guest).ends(1, &["it has a token, and this process has none"]);
    program(&format!("{guest} {TOKEN}")).ends(0, &["guest reached"]);
    rowire(&format!("status --root {}", port.address), TOKEN).ends(0, &["1 server"]);
}

#[test]
fn a_root_file_is_told_apart_from_a_job_with_another_token() {
    let (port, folder) = (Port::new(), tempfile::tempdir().unwrap());
    let other = rowire("serve", &format!("{} ROWIRE_TOKEN=other", port.job(0, 1)));
    // A killed job has left its file, and its port has gone to the other.
    let root = folder.path().join("root");
    std::fs::write(&root, format!("1234@{}", port.address)).unwrap();
    let job = format!("{} ROWIRE_INTERFACE=lo", job(&root.display().to_string(), 1, 1));
    other.await_words("listens at", 1);
    program(&format!("{job} {TOKEN} ROWIRE_START_TIMEOUT=1"))
        .ends(1, &["Timeout", "no job answers"]);
    let worker = program(&format!("{job} {TOKEN}"));
    succeed([rowire("serve", &format!("{job} {TOKEN}")), worker], 1);

    let _running = rowire("serve", &format!("{job} {TOKEN}"));
    assert!(eventually(|| root.exists().then_some(())).is_some());
    rowire("serve", &format!("{job} ROWIRE_TOKEN=other")).ends(2, &["another job is running"]);
}

#[test]
fn a_bench_between_two_hosts_says_that_it_cannot_check_a_token() {
    rowire("bench --listen 127.0.0.1:0", TOKEN).ends(2, &["cannot check a token"]);
}
