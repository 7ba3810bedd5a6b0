//! Waiting: a short spin, then sleep.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::Sleep;

/// Sleeps until one of `sleeps` ends or `timeout` passes, and calls `woken` with the label of each
/// that ended. A signal also ends it.
pub fn sleep<'a, L>(
    sleeps: impl IntoIterator<Item = (L, Sleep<'a>)>,
    timeout: Option<Duration>,
    mut woken: impl FnMut(L),
) -> io::Result<()> {
    let entry = |(label, sleep): (L, Sleep<'a>)| {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, sleep.readable);
        flags.set(PollFlags::OUT, sleep.writable);
        (label, PollFd::from_borrowed_fd(sleep.fd, flags))
    };
    let (labels, mut fds): (SmallVec<[L; 64]>, SmallVec<[_; 64]>) =
        sleeps.into_iter().map(entry).unzip();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(&mut fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    for (label, fd) in labels.into_iter().zip(&fds) {
        if !fd.revents().is_empty() {
            woken(label);
        }
    }
    Ok(())
}

/// Lets one thread end another's [`sleep`].
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// A silent doorbell.
    pub fn new() -> io::Result<Doorbell> {
        Ok(Doorbell(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Rings until [`Doorbell::silence`].
    pub fn ring(&self) {
        // It fails only if it has been rung 2⁶⁴ times, and is then ringing.
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).ok();
    }

    /// Stops the ringing.
    pub fn silence(&self) {
        rustix::io::read(&self.0, &mut [0; 8]).ok();
    }

    /// A sleep that the ringing ends.
    pub fn sleep(&self) -> Sleep<'_> {
        Sleep::until_readable(self.0.as_fd())
    }
}

/// Decides whether an idle thread keeps polling.
///
/// Polling beats sleeping only while nobody else wants the core. So a poller offers the core now
/// and then, and when the offers are taken, it sleeps at once for a while.
#[derive(Debug, Default)]
pub struct Spinner {
    polls: u32,
    idle_since: Option<Instant>,
    crowded_until: Option<Instant>,
    /// Rises with each offer that is taken, and falls with each that is not.
    crowding: u32,
}

impl Spinner {
    /// A reply from a peer that is awake comes sooner than this.
    const BEFORE_OFFERING: Duration = Duration::from_micros(4);
    /// A few times the cost of sleeping and being woken.
    const LONGEST: Duration = Duration::from_micros(200);
    /// An offer that takes this long was taken.
    const TAKEN: Duration = Duration::from_micros(5);

    /// Notes that there was work.
    pub fn reset(&mut self) {
        (self.polls, self.idle_since) = (0, None);
    }

    /// Notes that there was none. Pauses a moment and returns true, or says to sleep.
    pub fn spin(&mut self) -> bool {
        // Reading the clock takes longer than a poll, and would delay every quick reply.
        self.polls = self.polls.wrapping_add(1);
        if self.crowding == 0 && !self.polls.is_multiple_of(8) {
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle > Spinner::LONGEST || self.crowded_until.is_some_and(|until| now < until) {
            self.polls = self.polls.wrapping_sub(1);
            return false;
        }
        if idle < Spinner::BEFORE_OFFERING && self.crowding == 0 {
            std::hint::spin_loop();
            return true;
        }
        std::thread::yield_now();
        if now.elapsed() < Spinner::TAKEN {
            self.crowding = self.crowding.saturating_sub(1);
        } else {
            self.crowding = (self.crowding + 1).min(10);
            self.crowded_until = Some(Instant::now() + Duration::from_micros(20 << self.crowding));
        }
        true
    }
}
