//! Jobs under other launchers' variables, set by hand.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::*;
use crate::program::{QUITTER, SEED};

fn dmlc(port: &Port, servers: u32, roles: &[&str]) -> Vec<Process> {
    let start = |role| program(&format!("{} DMLC_ROLE={role}", port.dmlc(2, servers)));
    roles.iter().map(start).collect()
}

#[test]
fn one_program_plays_all_five_parts_of_a_dmlc_job() {
    let port = Port::new();
    succeed(dmlc(&port, 2, &["worker", "server", "worker", "server", "scheduler"]), 2);
    succeed(dmlc(&port, 0, &["worker", "worker", "scheduler"]), 2);
}

#[test]
fn dmlc_task_ids_are_ranks_and_servers_are_reached_where_they_say() {
    let port = Port::new();
    let roles = [
        "worker DMLC_TASK_ID=1 ROWIRE_TRANSPORT=tcp",
        "worker DMLC_TASK_ID=0",
        "server DMLC_TASK_ID=3 DMLC_INTERFACE=lo",
        "server DMLC_TASK_ID=2 DMLC_NODE_HOST=127.0.0.2",
    ];
    let mut job = dmlc(&port, 2, &roles);
    job.push(rowire("serve", &format!("{} DMLC_ROLE=scheduler", port.dmlc(2, 2))));
    job.remove(0).ends(0, &["worker 1 of 2 reached tcp:127.0.0.2:", " tcp:127.0.0.1:"]);
    succeed(job, 0);
}

#[test]
fn a_failed_dmlc_job_fails_its_scheduler_and_its_servers() {
    let (port, quitter) = (Port::new(), format!("worker DMLC_TASK_ID=1 {QUITTER}=1"));
    let mut job = dmlc(&port, 1, &[&quitter, "server", "scheduler"]);
    job.remove(0).ends(7, &[]);
    for process in job {
        process.ends(1, &["PeerLost", "worker 1"]);
    }
}

fn torchrun(temp: &Path, port: &Port, rank: u32, restarts: u32) -> Process {
    program(&format!(
        "RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} \
         TORCHELASTIC_RESTART_COUNT={restarts} {SEED}={} TMPDIR={}",
        port.address.port(),
        restarts + 1,
        temp.display()
    ))
}

#[test]
fn torchrun_on_one_host_needs_no_setting_and_keeps_restarts_apart() {
    let (temp, port) = (tempfile::tempdir().unwrap(), Port::new());
    let _pytorch = TcpListener::bind(port.address).unwrap();
    let start = |rank, restarts| torchrun(temp.path(), &port, rank, restarts);
    let lingering = start(0, 0);
    succeed([start(1, 1), start(0, 1)], 2);
    succeed([lingering, start(1, 0)], 2);
}

#[test]
fn a_folder_that_others_can_write_is_not_trusted_with_the_address() {
    let (temp, port) = (tempfile::tempdir().unwrap(), Port::new());
    let folder = temp.path().join(format!("rowire-{}", rustix::process::geteuid().as_raw()));
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    for rank in 0..2 {
        torchrun(temp.path(), &port, rank, 0).ends(1, &["only this user", "TMPDIR"]);
    }
}

#[test]
fn srun_on_one_host_needs_no_setting() {
    let temp = tempfile::tempdir().unwrap();
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n1";
    let task = |rank| format!("{step} SLURM_PROCID={rank} TMPDIR={}", temp.path().display());
    succeed([program(&task(1)), program(&task(0))], 2);
}

#[test]
fn bench_plays_every_part_of_a_dmlc_job() {
    let port = Port::new();
    let job = ["worker", "server", "scheduler"].map(|role| {
        rowire("bench -b 4 -e 4 -n 3", &format!("{} DMLC_ROLE={role}", port.dmlc(1, 1)))
    });
    assert!(succeed(job, 0).contains("1 worker and 1 server, in a launcher's job"));
}
