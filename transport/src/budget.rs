//! The fixed amount of memory that a process's rings share.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Grants ring sizes. The more links there are, the smaller their rings, so their sum stays bounded.
#[derive(Debug)]
pub struct Budget {
    /// Each grant holds a copy, which also counts them.
    left: Arc<AtomicUsize>,
    total: usize,
}

/// The size of a link's two rings, returned to the [`Budget`] on drop.
#[derive(Debug)]
pub struct Grant {
    left: Arc<AtomicUsize>,
    ring: usize,
}

impl Budget {
    /// Large enough to keep both ends busy, and small enough to stay in their caches.
    pub const LARGEST_RING: usize = 1 << 20;

    /// A budget of `total` bytes.
    pub fn new(total: usize) -> Budget {
        Budget { left: Arc::new(AtomicUsize::new(total)), total }
    }

    /// Rings for one of about `links` links, of at most `largest` bytes each. Half of the budget is
    /// shared evenly among those. Further links get less and less, so that thousands of them fit.
    pub fn grant(&self, links: usize, largest: usize) -> io::Result<Grant> {
        let granted = Arc::strong_count(&self.left) - 1;
        let links = if granted < links { links } else { 4 * granted.max(1) };
        let even = (self.total / 4 / links).min(largest).min(Budget::LARGEST_RING);
        let ring = 1 << even.max(crate::memory::page_size()).max(16 << 10).ilog2();
        match self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(2 * ring)) {
            Ok(_) => Ok(Grant { left: self.left.clone(), ring }),
            Err(_) => Err(io::Error::new(
                io::ErrorKind::OutOfMemory,
                format!("too many links: they have used up the {} MiB for rings", self.total >> 20),
            )),
        }
    }
}

impl Grant {
    /// The bytes of each ring: a power of two, and whole pages.
    pub fn ring(&self) -> usize {
        self.ring
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.left.fetch_add(2 * self.ring, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_shrink_so_that_their_sum_stays_in_the_budget() {
        let budget = Budget::new(256 << 20);
        let grants: Vec<_> = std::iter::from_fn(|| budget.grant(1, usize::MAX).ok()).collect();
        assert_eq!(grants[0].ring(), Budget::LARGEST_RING);
        assert!(grants.len() > 1000, "only {} links that nobody planned for fit", grants.len());
        assert!(grants.iter().map(|grant| 2 * grant.ring()).sum::<usize>() <= 256 << 20);
        drop(grants);
        assert_eq!(budget.grant(1024, usize::MAX).unwrap().ring(), 64 << 10);
    }
}
