//! A job's processes, as one process group that cannot outlive us.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::Sender;
use std::{fmt, thread};

use rowire::Role;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpgid, kill_process, kill_process_group, waitid,
};

use super::watch::Event;

/// The group's leader. It sits out the signals that we pass on, and kills the group when its input
/// closes, which is when we die, even of SIGKILL.
const KEEPER: &str = "trap '' HUP INT QUIT TERM TSTP TTIN TTOU; echo; read _; kill -s KILL 0";

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub role: Role,
    pub rank: u32,
}

/// Dropping it kills whatever is left, the members' own children included.
pub(super) struct Group {
    keeper: Child,
    /// Only this thread reaps them, so none of these ids can have passed to a stranger.
    members: HashMap<Pid, (Member, Child)>,
    report: Sender<Event>,
}

impl Group {
    pub fn new(report: Sender<Event>) -> io::Result<Group> {
        let mut keeper = Command::new("/bin/sh");
        keeper.args(["-c", KEEPER]).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let keeper =
            keeper.spawn().map_err(|error| io::Error::other(format!("/bin/sh: {error}")))?;
        let mut group = Group { keeper, members: HashMap::new(), report };
        // Its line says that the trap is set.
        group.keeper.stdout.take().map_or(Ok(()), |mut said| said.read_exact(&mut [0]))?;
        Ok(group)
    }

    /// Starts a member, whose end will be reported as an [`Event::Ended`].
    pub fn start(&mut self, member: Member, command: &mut Command) -> io::Result<()> {
        // The terminal is not this group's, and would stop a member that read from it.
        let child = command.stdin(Stdio::null()).process_group(self.id().as_raw_pid()).spawn()?;
        let (id, report) = (Pid::from_child(&child), self.report.clone());
        self.members.insert(id, (member, child));
        let wait = move || {
            let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::io::retry_on_intr(|| waitid(WaitId::Pid(id), ended)).ok();
            report.send(Event::Ended(id)).ok();
        };
        thread::Builder::new().spawn(wait).map(drop)
    }

    pub fn reap(&mut self, id: Pid) -> io::Result<(Member, ExitStatus)> {
        let (member, mut child) = self.members.remove(&id).ok_or(io::ErrorKind::NotFound)?;
        Ok((member, child.wait()?))
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn workers(&self) -> impl Iterator<Item = Pid> {
        let workers = self.members.iter().filter(|(_, (member, _))| member.role == Role::Worker);
        workers.map(|(&id, _)| id)
    }

    /// Signals every process once, even a member that has made a group of its own, as `timeout` does.
    pub fn signal(&self, signal: Signal) {
        kill_process_group(self.id(), signal).ok();
        for &id in self.members.keys().filter(|&&id| getpgid(Some(id)) != Ok(self.id())) {
            kill_process_group(id, signal).or_else(|_| kill_process(id, signal)).ok();
        }
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.keeper)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in self.members.values_mut().map(|(_, child)| child).chain([&mut self.keeper]) {
            child.wait().ok();
        }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role, self.rank)
    }
}
