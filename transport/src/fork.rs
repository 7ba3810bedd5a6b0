//! Telling a forked child from its parent, without a system call each time.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rustix::mm::Advice;

use crate::memory::Mapping;

/// Knows whether it is still in the process that made it.
#[derive(Debug)]
pub struct ForkDetector {
    /// Holds a 1, which the kernel wipes in a child.
    page: Option<Mapping>,
    /// For systems that cannot wipe.
    process: u32,
}

impl Default for ForkDetector {
    fn default() -> ForkDetector {
        let page =
            Mapping::private(1).ok().filter(|page| page.advise(Advice::LinuxWipeOnFork).is_ok());
        page.iter().for_each(|page| flag(page).store(1, Relaxed));
        ForkDetector { page, process: std::process::id() }
    }
}

impl ForkDetector {
    /// Whether this is a child of that process.
    pub fn is_forked(&self) -> bool {
        match &self.page {
            Some(page) => flag(page).load(Relaxed) == 0,
            None => std::process::id() != self.process,
        }
    }
}

fn flag(page: &Mapping) -> &AtomicU8 {
    // SAFETY: the page is readable and writable, and is touched only through this atomic.
    unsafe { AtomicU8::from_ptr(page.as_ptr()) }
}
