//! Memory that is short, and memory that must not be left behind.

use std::fs;

use crate::harness::*;
use crate::job::*;
use crate::namespace::Host;
use crate::program;

#[test]
fn a_table_larger_than_the_host_is_refused_and_the_job_goes_on() {
    Job::on_both(&format!("PROGRAM_HUGE={}", 1u64 << 45), |job| {
        let (_servers, workers) = job.start();
        for worker in &workers {
            worker.await_words(&format!("{} bytes are needed and", 1u64 << 44), 1);
        }
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn a_tiny_dev_shm_does_not_matter_and_killing_everything_leaves_nothing_in_it() {
    let (host, job) = (Host::new(""), Job::new("ROWIRE_TRANSPORT=shm PROGRAM_HUGE=200000000"));
    host.start("mount -t tmpfs -o size=64m shm /dev/shm".split(' '), "").ends(0, &[]);
    let servers = [0, 1].map(|id| host.rowire("serve", &job.server_env(id)));
    let workers = [0, 1].map(|rank| host.program(&job.worker_env(rank)));
    workers.iter().for_each(goes_on);
    workers[0].await_words("Ok(())", 1);
    drop((servers, workers));
    assert_eq!(host.start(["ls", "-A", "/dev/shm"], "").ends(0, &[]), "");
    assert_eq!(fs::read_dir(host.folder.path()).unwrap().count(), 1, "only its hosts file");
}

#[test]
#[ignore = "needs ci/softroce"]
fn under_a_cgroup_limit_a_table_is_refused_with_the_bytes_needed_and_available() {
    assert!(fs::exists("/sys/class/net/rail0").unwrap(), "run this under ci/softroce");
    let script = "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; \
                  mkdir -p job; echo 200M >job/memory.max; echo $$ >job/cgroup.procs; exec \"$@\"";
    // Each of the four lanes' slices would fit by itself.
    let job = Job::new("ROWIRE_WORKERS=1 ROWIRE_SERVERS=0 ROWIRE_THREADS=4 PROGRAM_HUGE=400000000");
    let mut limited =
        command(["unshare", "--mount", "sh", "-ec", script, "sh"], &job.worker_env(0));
    let worker = Process::start(limited.args(program::words()));
    goes_on(&worker);
    job.stop();
    // The lanes race for the room, so a slice may be refused only once it is rounded up to pages.
    let (slice, limit) = ("100000000 bytes", "are available under the cgroup's memory limit");
    worker.ends(0, &["OutOfMemory", slice, "bytes are needed and", limit]);
}
