//! Watching a job: when to stop it, and what its exit status is.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rowire::Role;
use rustix::process::{Pid, Signal, getpid, kill_process};

use super::group::{Group, Member};
use crate::{FAILURE, SUCCESS, fail};

/// How long a server's end and its workers' ends may lie apart, and still be one event.
const LAG: Duration = Duration::from_secs(1);
/// How long the processes have to obey a signal before they are killed.
const GRACE: Duration = Duration::from_secs(5);

pub(super) enum Event {
    Ended(Pid),
    Signal(Signal),
}

enum Cause {
    Failed(Member, ExitStatus),
    Signal(Signal),
}

/// Returns the job's exit status, once its processes have ended or have had their time to.
pub(super) fn until_done(group: &mut Group, events: &Receiver<Event>) -> io::Result<u8> {
    let mut watch = Watch { group, events };
    let (signal, status) = match watch.cause()? {
        None => (Signal::TERM, SUCCESS),
        Some(Cause::Signal(signal)) => (signal, killed_by(signal.as_raw())),
        Some(Cause::Failed(member, how)) => {
            let status = how.code().map(|code| code as u8).or(how.signal().map(killed_by));
            let message = format_args!("{member} failed ({how}), which stops the job");
            (Signal::TERM, fail(status.unwrap_or(FAILURE), message))
        }
    };
    watch.stop(signal)?;
    Ok(status)
}

struct Watch<'a> {
    group: &'a mut Group,
    events: &'a Receiver<Event>,
}

impl Watch<'_> {
    /// Waits for the first reason to stop the job. `None` means that it went well.
    fn cause(&mut self) -> io::Result<Option<Cause>> {
        let (mut deadline, mut echo) = (None, None);
        while let Some(event) = self.next(deadline) {
            let id = match event {
                Event::Signal(signal) => return Ok(Some(Cause::Signal(signal))),
                Event::Ended(id) => id,
            };
            match self.group.reap(id)? {
                (_, how) if how.success() => {}
                // A server reports its job's failure, and may be quicker to exit than the culprit.
                (member, how)
                    if member.role == Role::Server && how.code() == Some(FAILURE.into()) =>
                {
                    echo.get_or_insert(Cause::Failed(member, how));
                }
                (member, how) => return Ok(Some(Cause::Failed(member, how))),
            }
            // Servers whose workers never joined would wait for ever.
            if echo.is_some() || self.group.workers().next().is_none() {
                deadline.get_or_insert(Instant::now() + LAG);
            }
        }
        Ok(echo)
    }

    /// Signals the job, and waits for it to go. A further signal cuts the wait short.
    fn stop(&mut self, signal: Signal) -> io::Result<()> {
        self.group.signal(signal);
        let deadline = Instant::now() + GRACE;
        while let Some(Event::Ended(id)) = self.next(Some(deadline)) {
            self.group.reap(id)?;
        }
        Ok(())
    }

    /// The next end of a process, or signal to stop. `None` at the deadline, or when all are gone.
    fn next(&self, deadline: Option<Instant>) -> Option<Event> {
        while !self.group.is_empty() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match self.events.recv_timeout(left.unwrap_or(Duration::MAX)).ok()? {
                // What these mean is the workers' business. A server would die of them.
                Event::Signal(signal @ (Signal::USR1 | Signal::USR2)) => {
                    self.group
                        .workers()
                        .for_each(|id| kill_process(id, signal).unwrap_or_default());
                }
                Event::Signal(Signal::TSTP) => {
                    self.group.signal(Signal::TSTP);
                    kill_process(getpid(), Signal::STOP).ok();
                    self.group.signal(Signal::CONT);
                }
                event => return Some(event),
            }
        }
        None
    }
}

/// The status that a shell gives a process that died of this signal.
fn killed_by(signal: i32) -> u8 {
    (128 + signal) as u8
}
