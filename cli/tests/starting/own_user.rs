//! Jobs that were given no token, and admit only the user who started them.
//!
//! A process with another home folder stands for another user, or for a host that shares no home.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use tempfile::TempDir;

use crate::harness::*;
use crate::program::{self, GUEST, STORE};

const OPEN: &str = "ROWIRE_TOKEN=none";

struct Home(TempDir);

impl Home {
    fn new() -> Home {
        Home(tempfile::tempdir().unwrap())
    }

    /// `settings`, for a process that has this home.
    fn env(&self, settings: &str) -> String {
        format!("HOME={} XDG_CONFIG_HOME= {settings}", self.0.path().display())
    }

    fn key_file(&self) -> PathBuf {
        self.0.path().join(".config/rowire/key")
    }

    fn key(&self) -> String {
        fs::read_to_string(self.key_file()).unwrap().trim().to_owned()
    }
}

/// A caller that waited for `start_timeout` would outlast the test.
#[test]
fn a_job_admits_its_own_user_and_tells_another_what_to_set() {
    let (port, ours, theirs) = (Port::new(), Home::new(), Home::new());
    let (job, status) = (port.job(1, 2), format!("status --root {}", port.address));
    let guest = format!("{job} {GUEST}=root");
    let first = rowire("serve --server-id 0", &ours.env(&job));
    let refusal = ["another user's", "ROWIRE_TOKEN"];
    let mut said = program(&theirs.env(&job)).ends(1, &refusal);
    said += &program(&theirs.env(&guest)).ends(1, &refusal);
    said += &rowire("serve", &theirs.env(&job)).ends(2, &refusal);
    said += &rowire(&status, &theirs.env("")).ends(1, &refusal);
    said += &program(&theirs.env(&format!("{guest} {OPEN}"))).ends(1, &["it has a token"]);

    let second = rowire("serve", &ours.env(&job));
    said += &program(&ours.env(&guest)).ends(0, &["guest reached"]);
    assert!(!rowire(&status, &ours.env("")).ends(0, &["2 servers"]).contains("silent"));
    said += &succeed([program(&ours.env(&job)), first, second], 1);
    assert!(!said.contains(&ours.key()) && !said.contains(&theirs.key()));
}

#[test]
fn processes_that_make_the_key_at_once_agree_on_it() {
    let home = Home::new();
    let ports = [(); 8].map(|()| Port::new());
    let start =
        |port: &Port, rank| program(&home.env(&format!("{} ROWIRE_RANK={rank}", port.job(2, 0))));
    for job in ports.each_ref().map(|port| [start(port, 0), start(port, 1)]) {
        succeed(job, 2);
    }
    assert_eq!(fs::metadata(home.key_file()).unwrap().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(home.key_file().parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn a_key_that_cannot_be_made_or_trusted_is_an_error_with_its_remedy() {
    let home = Home::new();
    let fails = |why| program(&home.env("")).ends(1, &[".config/rowire/key", why, "ROWIRE_TOKEN"]);
    // Root may write anywhere, but not below a file.
    fs::write(home.0.path().join(".config"), "").unwrap();
    fails("XDG_CONFIG_HOME");
    let elsewhere = format!("XDG_CONFIG_HOME={}/elsewhere", home.0.path().display());
    for remedy in [&elsewhere, "ROWIRE_TOKEN=hunter2", OPEN] {
        succeed([program(&home.env(remedy))], 1);
    }

    fs::remove_file(home.0.path().join(".config")).unwrap();
    succeed([program(&home.env(""))], 1);
    fs::set_permissions(home.key_file(), Permissions::from_mode(0o640)).unwrap();
    assert!(!fails("other users can read").contains(&home.key()));
    fs::set_permissions(home.key_file(), Permissions::from_mode(0o600)).unwrap();
    fs::write(home.key_file(), "").unwrap();
    fails("too short");
}

#[test]
fn a_private_root_file_carries_the_token_of_its_job_and_never_the_key() {
    let (ours, theirs) = (Home::new(), Home::new());
    let root = ours.0.path().join("root");
    let job = format!("{} ROWIRE_INTERFACE=lo", job(&root.display().to_string(), 1, 2));
    let mut tokens = Vec::new();
    for _ in 0..2 {
        let first = rowire("serve --server-id 0", &ours.env(&job));
        let posted = eventually(|| fs::read_to_string(&root).ok()).unwrap();
        assert_eq!(fs::metadata(&root).unwrap().mode() & 0o777, 0o600);
        let token = posted.lines().nth(1).unwrap().to_owned();
        assert!(!posted.contains(&ours.key()) && !tokens.contains(&token));

        fs::set_permissions(&root, Permissions::from_mode(0o644)).unwrap();
        program(&ours.env(&format!("{job} XDG_CONFIG_HOME=~/other"))).ends(1, &["ROWIRE_TOKEN"]);
        fs::set_permissions(&root, Permissions::from_mode(0o600)).unwrap();
        rowire("status", &theirs.env(&job)).ends(0, &["2 servers"]);
        let rest = [rowire("serve", &theirs.env(&job)), program(&theirs.env(&job))];
        assert!(!succeed(rest.into_iter().chain([first]), 1).contains(&token));
        tokens.push(token);
    }
    assert!(!theirs.key_file().exists());

    let _given = rowire("serve --server-id 0", &ours.env(&format!("{job} ROWIRE_TOKEN=hunter2")));
    assert!(!eventually(|| fs::read_to_string(&root).ok()).unwrap().contains("hunter2"));
}

#[test]
fn pytorchs_store_carries_the_token_if_a_rank_may_lack_the_key() {
    for (local_size, shares_home, lines) in [("1", false, 2), ("", false, 2), ("", true, 1)] {
        let (ours, theirs, store) = (Home::new(), Home::new(), tempfile::tempdir().unwrap());
        let run = format!(
            "WORLD_SIZE=2 LOCAL_WORLD_SIZE={local_size} MASTER_ADDR=localhost MASTER_PORT=1 \
             ROWIRE_INTERFACE=lo {STORE}={}",
            store.path().display()
        );
        // The ranks' agents have counted different numbers of restarts.
        let rank = |n| format!("{run} RANK={n} TORCHELASTIC_RESTART_COUNT={n}");
        let second = if shares_home { &ours } else { &theirs };
        succeed([program(&second.env(&rank(1))), program(&ours.env(&rank(0)))], 2);
        let posted = fs::read_to_string(store.path().join("rowire-1-")).unwrap();
        assert!(posted.lines().count() == lines && !posted.contains(&ours.key()));
    }
}

#[test]
fn an_open_job_admits_any_guest_but_only_workers_and_servers_that_were_told() {
    let (port, ours, theirs) = (Port::new(), Home::new(), Home::new());
    let job = port.job(1, 2);
    let first = rowire("serve --server-id 0", &ours.env(&format!("{job} {OPEN}")));
    rowire("serve", &theirs.env(&job)).ends(2, &["open to everyone", "ROWIRE_TOKEN"]);
    let second = rowire("serve", &theirs.env(&format!("{job} {OPEN}")));
    program(&theirs.env(&format!("{job} {GUEST}=root"))).ends(0, &["guest reached"]);
    program(&theirs.env(&job)).ends(1, &["open to everyone", "ROWIRE_TOKEN"]);
    succeed([program(&theirs.env(&format!("{job} {OPEN}"))), first, second], 1);
    assert!(!ours.key_file().exists() && !theirs.key_file().exists());
}

#[test]
fn a_launched_job_is_its_users_with_no_token_in_the_environment() {
    let (ours, theirs) = (Home::new(), Home::new());
    assert!(!rowire("launch -n 1 -- env", &ours.env("")).ends(0, &[]).contains("ROWIRE_TOKEN"));
    let launch = |home: &Home| {
        format!("launch -n 1 -s 1 -- env {}{}", home.env(""), program::words().join(" "))
    };
    succeed([rowire(&launch(&ours), &ours.env(""))], 1);
    rowire(&launch(&theirs), &ours.env("")).ends(1, &["another user's"]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let (home, port) = (Home::new(), Port::new());
    fs::write(home.0.path().join("servers"), port.address.to_string()).unwrap();
    for place in ["ROWIRE_ROOT=~/root", "ROWIRE_ROOT=file://~/root", "ROWIRE_IP_CONFIG=~/servers"] {
        let job =
            home.env(&format!("{place} ROWIRE_WORKERS=1 ROWIRE_SERVERS=1 ROWIRE_INTERFACE=lo"));
        succeed([rowire("serve", &job), program(&job)], 1);
    }
}
