//! The connections that have yet to say what they want: few enough, and none for long.
//!
//! A full lobby does not refuse newcomers, since a flood could then lock members out. It shows the
//! door to whoever has had its chance, and until then newcomers wait in the kernel's backlog.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::lock;
use crate::os::files;

/// Each has a thread. They may also take no more than their share of the limit on files, which can rise.
const MOST_VISITORS: u64 = 1024;
/// The chance that a full lobby gives: a member greets as soon as it has connected, and then needs
/// two round trips.
const TO_GREET: Duration = Duration::from_millis(250);
const TO_FINISH: Duration = Duration::from_secs(2);

pub(crate) struct PendingHandshakes {
    /// In the order of their coming.
    visitors: Mutex<BTreeMap<u64, Visitor>>,
    tickets: AtomicU64,
    /// The limit of a whole handshake, however its bytes are spread.
    timeout: Duration,
}

struct Visitor {
    socket: Arc<Socket>,
    came: Instant,
    /// Until then it keeps its place even in a full lobby.
    safe: Instant,
}

/// A place in the lobby, which is given up when this is dropped.
pub(crate) struct PendingHandshake {
    lobby: Arc<PendingHandshakes>,
    number: u64,
}

impl PendingHandshakes {
    pub fn new(timeout: Duration) -> Arc<PendingHandshakes> {
        Arc::new(PendingHandshakes { visitors: Mutex::default(), tickets: 0.into(), timeout })
    }

    pub fn enter(self: &Arc<PendingHandshakes>, socket: Arc<Socket>) -> PendingHandshake {
        let (number, came) = (self.tickets.fetch_add(1, Relaxed), Instant::now());
        lock(&self.visitors).insert(number, Visitor { socket, came, safe: came + TO_GREET });
        PendingHandshake { lobby: self.clone(), number }
    }

    /// Cuts off those whose time is up, and returns how long the next has left.
    pub fn expire(&self) -> Option<Duration> {
        let mut visitors = lock(&self.visitors);
        loop {
            let oldest = visitors.first_entry()?;
            match self.timeout.checked_sub(oldest.get().came.elapsed()) {
                None => oldest.remove().cut_off(),
                left => return left,
            }
        }
    }

    /// Says whether there is room for one more, after making it if that is fair.
    pub fn make_room(&self) -> bool {
        let capacity = files::share().clamp(1, MOST_VISITORS) as usize;
        let (mut visitors, now) = (lock(&self.visitors), Instant::now());
        if visitors.len() >= capacity {
            let overdue = visitors.extract_if(.., |_, visitor| visitor.safe <= now);
            overdue.take(1).for_each(|(_, visitor)| visitor.cut_off());
        }
        visitors.len() < capacity
    }

    pub fn clear(&self) {
        std::mem::take(&mut *lock(&self.visitors)).into_values().for_each(Visitor::cut_off);
    }
}

impl Visitor {
    /// Its thread then finds the connection closed.
    fn cut_off(self) {
        self.socket.shutdown(Shutdown::Both).ok();
    }
}

impl PendingHandshake {
    /// Notes that the visitor speaks our protocol.
    pub fn greeted(&self) {
        if let Some(visitor) = lock(&self.lobby.visitors).get_mut(&self.number) {
            visitor.safe = Instant::now() + TO_FINISH;
        }
    }
}

impl Drop for PendingHandshake {
    fn drop(&mut self) {
        lock(&self.lobby.visitors).remove(&self.number);
    }
}
