//! Waiting: a short spin, then sleep.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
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
/// and then, and when busy threads take the offers, it sleeps at once for a while.
#[derive(Debug, Default)]
pub struct Spinner {
    polls: u32,
    idle_since: Option<Instant>,
    crowded_until: Option<Instant>,
    /// Rises with each offer that a busy thread takes, and falls with any other.
    crowding: u32,
    /// Counts down from the last offer that was taken. The system does not honour every one.
    sharing: u32,
    /// From when the thread may change cores again, if it ever may.
    may_move: Option<Instant>,
}

impl Spinner {
    /// A reply from a peer that is awake comes sooner than this.
    const BEFORE_OFFERING: Duration = Duration::from_micros(4);
    /// A few times the cost of sleeping and being woken.
    const LONGEST: Duration = Duration::from_micros(200);
    /// An offer that takes this long was taken.
    const TAKEN: Duration = Duration::from_nanos(1500);
    /// One that takes this long went to a busy thread. A quick return is cheaper than a sleep.
    const KEPT: Duration = Duration::from_micros(100);
    const BETWEEN_MOVES: Duration = Duration::from_millis(1);

    /// For a thread of our own, which may leave a core that it finds itself sharing. Linux often
    /// wakes a thread on its waker's core, above all in a virtual machine, and then takes many
    /// milliseconds to part the two even though other cores are idle.
    pub fn roaming() -> Spinner {
        Spinner { may_move: Some(Instant::now()), ..Spinner::default() }
    }

    /// Notes that there was work.
    pub fn reset(&mut self) {
        (self.polls, self.idle_since) = (0, None);
    }

    /// Notes that there was none. Pauses a moment and returns true, or says to sleep.
    pub fn spin(&mut self) -> bool {
        // Reading the clock takes longer than a poll, and would delay every quick reply.
        self.polls = self.polls.wrapping_add(1);
        if self.sharing == 0 && !self.polls.is_multiple_of(8) {
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle > Spinner::LONGEST || self.crowded_until.is_some_and(|until| now < until) {
            self.polls = self.polls.wrapping_sub(1);
            return false;
        }
        if idle < Spinner::BEFORE_OFFERING && self.sharing == 0 {
            std::hint::spin_loop();
            return true;
        }
        self.offer(now);
        true
    }

    fn offer(&mut self, now: Instant) {
        std::thread::yield_now();
        let away = now.elapsed();
        if away > Spinner::KEPT {
            self.crowding = (self.crowding + 1).min(10);
            self.crowded_until = Some(now + away + Duration::from_micros(20 << self.crowding));
        } else {
            self.crowding = self.crowding.saturating_sub(1);
        }
        if away < Spinner::TAKEN {
            self.sharing = self.sharing.saturating_sub(1);
        } else if self.sharing > 0 && self.may_move.is_some_and(|from| from <= now) {
            leave_core().ok();
            // Where every core is crowded, moving does not help, and is tried less and less.
            let pause = Spinner::BETWEEN_MOVES * (1 + 4 * self.crowding);
            (self.sharing, self.may_move) = (0, Some(now + away + pause));
            self.reset();
        } else {
            self.sharing = 16;
        }
    }
}

/// Moves the calling thread to another of the cores that it is allowed, and allows it all again.
fn leave_core() -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut others = allowed;
    others.unset(sched_getcpu());
    sched_setaffinity(None, &others)?;
    Ok(sched_setaffinity(None, &allowed)?)
}
