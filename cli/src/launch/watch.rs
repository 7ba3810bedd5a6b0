//! Watching a job: when to stop it, and what its exit status is.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rowire::Role;
use rustix::process::{Pid, Signal, getpid, kill_process};

use super::group::{Group, Member};
use super::programs::{self, Program};
use crate::{FAILURE, SUCCESS, fail};

/// How long a server's end and its workers' ends may lie apart, and still be one event.
const LAG: Duration = Duration::from_secs(1);
/// How long the servers have to end, once the workers have.
const SERVER_GRACE: Duration = Duration::from_secs(5);
/// Nothing reports the end of a program that is not our child, so it is looked for this often.
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

pub(super) enum Event {
    Ended(Pid),
    Signal(Signal),
}

enum Cause {
    Failed(Member, ExitStatus),
    Signal(Signal),
}

/// Returns the job's exit status, once its processes have ended or have had their time to.
pub(super) fn until_done(
    group: &mut Group,
    events: &Receiver<Event>,
    grace: Duration,
) -> io::Result<u8> {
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
    watch.stop(signal, grace)?;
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
        while !self.group.is_empty()
            && let Some(event) = self.next(deadline)
        {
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

    /// Signals the workers, who may yet need their servers, and then stops the rest. A further
    /// signal, or the end of the grace, leaves what remains to be killed.
    fn stop(&mut self, signal: Signal, grace: Duration) -> io::Result<()> {
        let programs = programs::signal(self.group.workers(), signal);
        let workers_ended = |group: &Group| {
            group.workers().next().is_none() && !programs.iter().any(Program::is_running)
        };
        if self.wait(grace, workers_ended)? {
            self.group.signal(Signal::TERM);
            self.wait(SERVER_GRACE, Group::is_empty)?;
        }
        Ok(())
    }

    /// Says whether `is_over` came to hold within `limit`, and before any signal to stop.
    fn wait(&mut self, limit: Duration, is_over: impl Fn(&Group) -> bool) -> io::Result<bool> {
        let deadline = Instant::now() + limit;
        while !is_over(self.group) {
            match self.next(Some(deadline.min(Instant::now() + BETWEEN_LOOKS))) {
                Some(Event::Ended(id)) => _ = self.group.reap(id)?,
                Some(Event::Signal(_)) => return Ok(false),
                None if Instant::now() >= deadline => {
                    tracing::warn!(
                        "the job has not ended in {limit:?}, and is killed; see --grace"
                    );
                    return Ok(false);
                }
                None => {}
            }
        }
        Ok(true)
    }

    /// The next end of a process, or signal to stop. `None` at the deadline.
    fn next(&self, deadline: Option<Instant>) -> Option<Event> {
        loop {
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
    }
}

/// The status that a shell gives a process that died of this signal.
fn killed_by(signal: i32) -> u8 {
    (128 + signal) as u8
}
