//! A lock for calls that wait a long time, and that a signal handler may make again meanwhile.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crate::error::Result;
use crate::lock;
use crate::os::timeouts::Timeouts;

#[derive(Default)]
pub(super) struct CallLock {
    holder: Mutex<Option<ThreadId>>,
    free: Condvar,
}

pub(super) struct CallGuard<'a>(&'a CallLock);

impl CallLock {
    /// Waits for the lock. `None` means that this thread has it already.
    pub fn take(&self, timeouts: &Timeouts) -> Result<Option<CallGuard<'_>>> {
        let (mut wait, this) = (timeouts.begin(), thread::current().id());
        loop {
            let is_others = |holder: &mut Option<ThreadId>| holder.is_some_and(|id| id != this);
            let waited = self.free.wait_timeout_while(
                lock(&self.holder),
                wait.until_next_check(),
                is_others,
            );
            let (mut holder, late) = waited.unwrap_or_else(PoisonError::into_inner);
            if !late.timed_out() {
                return Ok(holder.replace(this).is_none().then(|| CallGuard(self)));
            }
            drop(holder);
            wait.check()?;
        }
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        *lock(&self.0.holder) = None;
        self.0.free.notify_all();
    }
}
