//! How long a wait may last, and when it speaks up.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Result, bail};

/// A wait looks up this often: to be interrupted, and to learn that it is part of a deadlock.
const CHECK: Duration = Duration::from_millis(50);
const FIRST_WORD: Duration = Duration::from_secs(10);
const BETWEEN_WORDS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Timeouts {
    pub timeout: Duration,
    pub interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Timeouts {
    pub fn begin(&self) -> WaitTimer<'_> {
        let began = Instant::now();
        WaitTimer {
            timeouts: self,
            began,
            checked: began,
            next_word: FIRST_WORD.min(self.timeout / 2),
        }
    }

    /// For a wait that is as long as the job.
    pub fn endless(&self) -> Timeouts {
        Timeouts { timeout: Duration::MAX, ..self.clone() }
    }
}

impl fmt::Debug for Timeouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timeouts").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

pub(crate) struct WaitTimer<'a> {
    timeouts: &'a Timeouts,
    began: Instant,
    checked: Instant,
    next_word: Duration,
}

impl WaitTimer<'_> {
    pub fn next_check(&self) -> Instant {
        self.checked + CHECK
    }

    pub fn until_next_check(&self) -> Duration {
        self.next_check().saturating_duration_since(Instant::now())
    }

    /// Fails if the wait must end. Otherwise says whether it is time to log whom it is for.
    pub fn check(&mut self) -> Result<bool> {
        if let Some(interrupt) = &self.timeouts.interrupt
            && catch_unwind(AssertUnwindSafe(|| interrupt())).unwrap_or(true)
        {
            bail!(Interrupted, "interrupted");
        }
        self.checked = Instant::now();
        let waited = self.checked - self.began;
        if waited >= self.timeouts.timeout {
            bail!(Timeout, "gave up after {:?} (the timeout setting)", self.timeouts.timeout);
        }
        let overdue = waited >= self.next_word;
        if overdue {
            self.next_word = waited + BETWEEN_WORDS;
        }
        Ok(overdue)
    }
}
