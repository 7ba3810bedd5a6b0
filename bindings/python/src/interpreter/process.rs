//! The little state that belongs to the whole process.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::log::Line;
use crate::lock;

/// Log lines are dropped while so much work is deferred.
const MOST_DEFERRED: usize = 4096;

/// Work that needs the GIL, and can wait for a thread that has it.
pub enum Deferred {
    Log(Line),
    Release(Box<dyn Send>),
}

/// A fork copies this with its lock perhaps held, so a child leaves it be and appends its own.
pub struct Process {
    deferred: Mutex<Vec<Deferred>>,
    has_deferred: AtomicBool,
    visitors: AtomicUsize,
    is_shut: AtomicBool,
    child: OnceLock<Box<Process>>,
}

/// A thread's stay in Python.
pub struct Visit<'a>(&'a Process);

impl Process {
    const fn new() -> Process {
        Process {
            deferred: Mutex::new(Vec::new()),
            has_deferred: AtomicBool::new(false),
            visitors: AtomicUsize::new(0),
            is_shut: AtomicBool::new(false),
            child: OnceLock::new(),
        }
    }

    pub fn current() -> &'static Process {
        static FIRST: Process = Process::new();
        let mut process = &FIRST;
        while let Some(child) = process.child.get() {
            process = child;
        }
        process
    }

    /// False in the child of a fork.
    pub fn is_current(&self) -> bool {
        self.child.get().is_none()
    }

    pub(super) fn succeed(&self) {
        self.child.get_or_init(|| Box::new(Process::new()));
    }

    pub(super) fn defer(&self, work: Deferred) {
        let mut deferred = lock(&self.deferred);
        if deferred.len() < MOST_DEFERRED || matches!(work, Deferred::Release(_)) {
            deferred.push(work);
            self.has_deferred.store(true, Relaxed);
        }
    }

    pub(super) fn has_deferred(&self) -> bool {
        self.has_deferred.load(Relaxed)
    }

    pub(super) fn take_deferred(&self) -> Vec<Deferred> {
        let mut deferred = lock(&self.deferred);
        self.has_deferred.store(false, Relaxed);
        std::mem::take(&mut deferred)
    }

    pub(super) fn admit(&self) -> Option<Visit<'_>> {
        // SeqCst, here and in `shut`: either we see that it is shut, or it sees us and waits.
        self.visitors.fetch_add(1, SeqCst);
        Some(Visit(self)).filter(|_| !self.is_shut.load(SeqCst))
    }

    /// Admits no more visitors, and waits a while for those inside.
    pub(super) fn shut(&self, patience: Duration) {
        self.is_shut.store(true, SeqCst);
        let began = Instant::now();
        while self.visitors.load(SeqCst) > 0 && began.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.visitors.fetch_sub(1, SeqCst);
    }
}
