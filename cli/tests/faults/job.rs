//! A job of two workers and two servers, each a process.

use tempfile::TempDir;

use crate::harness::*;

/// Long enough for a busy machine to schedule a heartbeat.
pub const QUICK: &str = "ROWIRE_PEER_TIMEOUT=4";
/// Longer than any test's deadline, so that only a closed connection can tell of a death.
pub const NEVER: &str = "ROWIRE_PEER_TIMEOUT=1000";

pub struct Job {
    pub env: String,
    folder: TempDir,
    _port: Port,
}

impl Job {
    /// Runs `test` on shared memory and on TCP, side by side.
    pub fn on_both(settings: &str, test: impl Fn(Job) + Sync) {
        std::thread::scope(|scope| {
            for transport in ["shm", "tcp"] {
                let (job, test) =
                    (Job::new(&format!("{settings} ROWIRE_TRANSPORT={transport}")), &test);
                scope.spawn(move || test(job));
            }
        });
    }

    /// Later settings win, so a test may give its own root.
    pub fn new(settings: &str) -> Job {
        let (folder, port) = (tempfile::tempdir().unwrap(), Port::new());
        let stop = folder.path().join("stop");
        let env = format!("{} PROGRAM_STOP={} {settings}", port.job(2, 2), stop.display());
        Job { env, folder, _port: port }
    }

    pub fn server_env(&self, id: u32) -> String {
        format!("{} ROWIRE_SERVER_ID={id}", self.env)
    }

    pub fn worker_env(&self, rank: u32) -> String {
        format!("{} ROWIRE_RANK={rank}", self.env)
    }

    pub fn servers(&self) -> [Process; 2] {
        [0, 1].map(|id| rowire("serve", &self.server_env(id)))
    }

    pub fn worker(&self, rank: u32, settings: &str) -> Process {
        program(&format!("{} {settings}", self.worker_env(rank)))
    }

    /// Servers and workers, once they are training.
    pub fn start(&self) -> ([Process; 2], [Process; 2]) {
        let (servers, workers) = (self.servers(), [0, 1].map(|rank| self.worker(rank, "")));
        workers.iter().for_each(goes_on);
        (servers, workers)
    }

    /// Has async workers finish.
    pub fn stop(&self) {
        std::fs::write(self.folder.path().join("stop"), "").unwrap();
    }
}

/// Waits until a worker has made a few more steps.
#[track_caller]
pub fn goes_on(worker: &Process) {
    worker.await_words("step", worker.output().matches("step").count() + 3);
}

/// Each of `processes` exits by itself, with status 1 and these words.
#[track_caller]
pub fn all_fail(processes: impl IntoIterator<Item = Process>, words: &[&str]) {
    for process in processes {
        process.ends(1, words);
    }
}
