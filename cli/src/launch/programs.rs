//! Signalling the workers' programs, and not the processes that those rely on.
//!
//! A program may run under a shell, which passes no signal on. It may also have children, such as a
//! DataLoader's, whose death would fail it before it has saved. So a signal goes down from each
//! worker as far as the process that has joined the job.

use std::collections::HashMap;
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// A process that has joined the job. It may outlive the shell that we started.
pub(super) struct Program {
    id: Pid,
    started: u64,
}

/// From `/proc/PID/stat`.
struct Stat {
    parent: Option<Pid>,
    /// Tells a process from a later one that has its id.
    started: u64,
}

/// Signals the `workers` and the programs under them, and returns those.
pub(super) fn signal(workers: impl Iterator<Item = Pid>, signal: Signal) -> Vec<Program> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(id) =
            entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?))
            && let Some(stat) = Stat::read(id)
        {
            children.entry(stat.parent).or_default().push(id);
        }
    }
    let (mut pending, mut programs) = (Vec::from_iter(workers), Vec::new());
    while let Some(id) = pending.pop() {
        if rowire::status::is_in_a_job(id.as_raw_pid() as u32) {
            programs.extend(Stat::read(id).map(|Stat { started, .. }| Program { id, started }));
        } else {
            pending.extend(children.remove(&Some(id)).unwrap_or_default());
        }
        kill_process(id, signal).ok();
    }
    programs
}

impl Program {
    pub fn is_running(&self) -> bool {
        Stat::read(self.id).is_some_and(|stat| stat.started == self.started)
    }
}

impl Stat {
    /// `None` if the process has ended.
    fn read(id: Pid) -> Option<Stat> {
        let bytes = fs::read(format!("/proc/{}/stat", id.as_raw_pid())).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        // The process's name comes before these, and may hold anything.
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
        let (state, parent, started) = (fields.first()?, fields.get(1)?, fields.get(19)?);
        if *state == "Z" {
            return None;
        }
        Some(Stat { parent: Pid::from_raw(parent.parse().ok()?), started: started.parse().ok()? })
    }
}
