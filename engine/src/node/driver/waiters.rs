//! The threads that sleep while another runs the scheduler. Each is woken by itself, since waking them
//! all for every call would cost the square of their number.

use std::sync::{Arc, Condvar};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::worker::Ticket;

#[derive(Default)]
pub(super) struct Waiters {
    by_ticket: FxHashMap<Ticket, SmallVec<[Arc<Condvar>; 1]>>,
    spare: Vec<Arc<Condvar>>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.by_ticket.is_empty()
    }

    /// What a thread that waits for `ticket` sleeps on, until it calls [`Waiters::remove`].
    pub fn add(&mut self, ticket: Ticket) -> Arc<Condvar> {
        let wake = self.spare.pop().unwrap_or_default();
        self.by_ticket.entry(ticket).or_default().push(wake.clone());
        wake
    }

    pub fn remove(&mut self, ticket: Ticket, wake: Arc<Condvar>) {
        if let Some(waiters) = self.by_ticket.get_mut(&ticket) {
            waiters.retain(|other| !Arc::ptr_eq(other, &wake));
            if waiters.is_empty() {
                self.by_ticket.remove(&ticket);
            }
        }
        self.spare.push(wake);
    }

    /// Wakes those that wait for a ticket that is done.
    pub fn wake(&self, ticket: Ticket) {
        for wake in self.by_ticket.get(&ticket).into_iter().flatten() {
            wake.notify_one();
        }
    }

    /// Wakes one to take the scheduler. If that one has no use for it, it must call this again.
    pub fn wake_one(&self) {
        if let Some(wake) = self.by_ticket.values().flatten().next() {
            wake.notify_one();
        }
    }
}
