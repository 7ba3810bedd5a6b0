//! The connections whose handshake is unfinished. Their number and their time are both limited.
//!
//! A full set does not refuse new connections, since a flood could then lock members out. It closes
//! the oldest one whose grace is over. Until there is one, new ones wait in the kernel's backlog.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::lock;
use crate::os::files;

/// Each has a thread. They are also held to a [`files::share`], which can rise.
const MOST_PENDING: u64 = 1024;
/// How long a connection is safe from being closed to make room. A member greets as soon as it has
/// connected, and then needs two round trips.
const GRACE_TO_GREET: Duration = Duration::from_millis(250);
const GRACE_TO_FINISH: Duration = Duration::from_secs(2);

pub(crate) struct PendingHandshakes {
    /// The oldest first.
    connections: Mutex<BTreeMap<u64, PendingConnection>>,
    next_number: AtomicU64,
    /// The limit of a whole handshake, however its bytes are spread.
    timeout: Duration,
}

struct PendingConnection {
    socket: Arc<Socket>,
    accepted_at: Instant,
    /// Until then it is not closed to make room.
    grace_until: Instant,
}

/// An entry of [`PendingHandshakes`], which is removed when this is dropped.
pub(crate) struct PendingHandshake {
    pending: Arc<PendingHandshakes>,
    number: u64,
}

impl PendingHandshakes {
    pub fn new(timeout: Duration) -> Arc<PendingHandshakes> {
        Arc::new(PendingHandshakes {
            connections: Mutex::default(),
            next_number: 0.into(),
            timeout,
        })
    }

    pub fn insert(self: &Arc<PendingHandshakes>, socket: Arc<Socket>) -> PendingHandshake {
        let number = self.next_number.fetch_add(1, Relaxed);
        let accepted_at = Instant::now();
        lock(&self.connections).insert(
            number,
            PendingConnection { socket, accepted_at, grace_until: accepted_at + GRACE_TO_GREET },
        );
        PendingHandshake { pending: self.clone(), number }
    }

    /// Closes those whose time is up, and returns how long the next has left.
    pub fn expire(&self) -> Option<Duration> {
        let mut connections = lock(&self.connections);
        loop {
            let oldest = connections.first_entry()?;
            match self.timeout.checked_sub(oldest.get().accepted_at.elapsed()) {
                None => oldest.remove().close(),
                left => return left,
            }
        }
    }

    /// Says whether there is room for one more, after closing one whose grace is over if need be.
    pub fn make_room(&self) -> bool {
        let capacity = files::share().clamp(1, MOST_PENDING) as usize;
        let mut connections = lock(&self.connections);
        let now = Instant::now();
        if connections.len() >= capacity {
            let mut overdue =
                connections.extract_if(.., |_, connection| connection.grace_until <= now);
            if let Some((_, connection)) = overdue.next() {
                connection.close();
            }
        }
        connections.len() < capacity
    }

    pub fn clear(&self) {
        let mut connections = lock(&self.connections);
        for connection in std::mem::take(&mut *connections).into_values() {
            connection.close();
        }
    }
}

impl PendingConnection {
    /// Its thread then finds the connection closed.
    fn close(self) {
        self.socket.shutdown(Shutdown::Both).ok();
    }
}

impl PendingHandshake {
    /// Notes that the other end speaks our protocol.
    pub fn greeted(&self) {
        if let Some(connection) = lock(&self.pending.connections).get_mut(&self.number) {
            connection.grace_until = Instant::now() + GRACE_TO_FINISH;
        }
    }
}

impl Drop for PendingHandshake {
    fn drop(&mut self) {
        lock(&self.pending.connections).remove(&self.number);
    }
}
