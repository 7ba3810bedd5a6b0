//! Jobs that are found through `root` or `ip_config`.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use crate::harness::*;
use crate::program::{GUEST, SEED, STORES};

/// A root file that does not exist yet, and the settings of a job that keeps to loopback.
fn root_file(workers: u32, servers: u32) -> (tempfile::TempDir, String, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("root").display().to_string();
    let settings = format!("{} ROWIRE_INTERFACE=lo", job(&path, workers, servers));
    (folder, path, settings)
}

#[test]
fn workers_may_start_three_seconds_before_their_servers() {
    let (port, (_folder, _, by_file)) = (Port::new(), root_file(2, 2));
    let jobs = [port.job(2, 2), by_file];
    let early = jobs.each_ref().map(|job| [program(job), program(job), rowire("serve", job)]);
    std::thread::sleep(Duration::from_secs(3));
    for (job, early) in jobs.iter().zip(early) {
        succeed(early.into_iter().chain([rowire("serve --server-id 0", job)]), 2);
    }
}

#[test]
fn a_job_restarts_twenty_times_on_one_port() {
    let port = Port::new();
    let job = port.job(2, 1);
    for _ in 0..20 {
        succeed([program(&job), rowire("serve", &job), program(&job)], 2);
    }
}

#[test]
fn workers_that_embed_servers_make_one_store_after_another() {
    let (port, (_folder, _, by_file)) = (Port::new(), root_file(3, 0));
    for job in [port.job(3, 0), by_file] {
        succeed((0..3).map(|rank| program(&format!("{job} ROWIRE_RANK={rank} {STORES}=10"))), 3);
    }
}

#[test]
fn two_jobs_with_the_same_keys_do_not_meet() {
    let ports = [Port::new(), Port::new()];
    let jobs = [0, 1].map(|job| format!("{} {SEED}={}", ports[job].job(2, 1), job + 1));
    let halves = jobs.each_ref().map(|job| [rowire("serve", job), program(job)]);
    for (job, half) in jobs.iter().zip(halves).rev() {
        succeed(half.into_iter().chain([program(job)]), 2);
    }
}

#[test]
fn a_port_in_use_gives_the_address_and_the_setting_to_change() {
    let port = Port::new();
    let _taken = TcpListener::bind(port.address).unwrap();
    let in_use = format!("{}: the port is in use", port.address);
    rowire("serve", &port.job(1, 1)).ends(2, &[&in_use, "root (ROWIRE_ROOT)"]);
    program(&port.job(1, 0)).ends(1, &[&in_use, "root (ROWIRE_ROOT)"]);
    let scheduler = format!("{} DMLC_ROLE=scheduler", port.dmlc(1, 1));
    program(&scheduler).ends(1, &[&in_use, "DMLC_PS_ROOT_PORT"]);
}

#[test]
fn a_process_that_comes_after_its_job_is_told_so() {
    let (port, (_folder, _, by_file)) = (Port::new(), root_file(1, 1));
    for job in [port.job(1, 1), by_file] {
        let output = succeed([rowire("serve", &job), program(&job)], 1);
        let late = format!("{job} ROWIRE_START_TIMEOUT=0.5");
        program(&late).ends(1, &["Timeout", "or it has ended", "start_timeout"]);
        let invitation = invitation_in(&output);
        program(&format!("{GUEST}={invitation}")).ends(1, &["Closed: the job has ended"]);
    }
}

#[test]
fn a_stale_root_file_leads_to_no_job_and_is_replaced() {
    let (folder, path, job) = root_file(1, 1);
    let killed = rowire("serve", &job);
    killed.await_words("listens", 1);
    drop(killed);

    // Worse: the file's port now belongs to another job, which is waiting for a worker.
    let (port, stale) = (Port::new(), fs::read_to_string(&path).unwrap());
    let other = rowire("serve", &port.job(1, 1));
    other.await_words("listens", 1);
    fs::write(&path, format!("{}@{}", stale.split_once('@').unwrap().0, port.address)).unwrap();

    let worker = program(&job);
    std::thread::sleep(Duration::from_millis(500));
    succeed([worker, rowire("serve", &job)], 1);
    succeed([other, program(&port.job(1, 1))], 1);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_root_file_is_never_taken_from_a_running_job_or_from_the_user() {
    let (_folder, path, job) = root_file(1, 1);
    fs::write(&path, "results").unwrap();
    rowire("serve", &job).ends(2, &[&path, "did not write"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), "results");

    fs::write(&path, "").unwrap();
    let first = rowire("serve", &job);
    first.await_words("listens", 1);
    rowire("serve", &job).ends(2, &["another job is running at", &path]);
    succeed([first, program(&job)], 1);
}

#[test]
fn a_root_that_is_a_link_stays_one_from_job_to_job() {
    let (folder, path, by_link) = root_file(1, 1);
    fs::create_dir(folder.path().join("shared")).unwrap();
    std::os::unix::fs::symlink("shared/root", &path).unwrap();
    let by_file = format!("{by_link} ROWIRE_ROOT={}/shared/root", folder.path().display());
    for _ in 0..2 {
        succeed([rowire("serve", &by_link), program(&by_file)], 1);
        assert!(fs::symlink_metadata(&path).unwrap().is_symlink());
    }
}

#[test]
fn servers_listen_where_ip_config_lists_them() {
    let (ports, file) = ([(); 3].map(|()| Port::new()), tempfile::NamedTempFile::new().unwrap());
    let lines = ports.iter().enumerate().rev();
    let lines = lines.map(|(id, port)| format!("{id}\t127.0.0.1 {}\r\n", port.address.port()));
    fs::write(&file, lines.collect::<String>()).unwrap();
    let job = format!("ROWIRE_IP_CONFIG={} ROWIRE_WORKERS=2", file.path().display());

    rowire("serve", &job).ends(2, &["lists 3 servers", "server_id"]);
    let servers = (0..3).map(|id| rowire(&format!("serve --server-id {id}"), &job));
    let workers = [program(&format!("{job} ROWIRE_TRANSPORT=tcp")), program(&job)];
    let links = ports.each_ref().map(|port| format!("tcp:{}", port.address)).join(" ");
    assert!(succeed(servers.chain(workers), 2).contains(&links));
}

#[test]
fn serve_plays_the_scheduler_too() {
    let port = Port::new();
    let job = format!("--root {} --workers 1 --servers 2", port.address);
    let roles = ["--role scheduler", "--scheduler true --server-id 0", "--scheduler true"];
    let roles = roles.map(|role| rowire(&format!("serve {job} {role}"), ""));
    succeed(roles.into_iter().chain([program(&port.job(1, 2))]), 1);
}

#[test]
fn a_wrong_interface_lists_the_choices() {
    let port = Port::new();
    let words = ["no interface \"nope0\"", "lo (127.0.0.1)"];
    rowire("serve --interface lo,nope0", &port.job(1, 1)).ends(2, &words);
    program(&format!("{} ROWIRE_INTERFACE=nope0", port.job(1, 1))).ends(1, &words);
}

#[test]
fn a_bad_setting_is_named_as_it_was_given() {
    rowire("serve --server-id x", "").ends(2, &["--server-id: \"x\""]);
    rowire("serve --token x", "").ends(2, &["set ROWIRE_TOKEN instead"]);
    rowire("serve", "ROWIRE_WORKERS=many").ends(2, &["ROWIRE_WORKERS: \"many\""]);
    rowire("serve", "").ends(2, &["a server needs root"]);
    program("DMLC_ROLE=servre").ends(1, &["DMLC_ROLE: unknown role \"servre\""]);
}
