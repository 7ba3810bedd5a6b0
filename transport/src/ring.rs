//! The counters of a ring with one producer and one consumer, which may be different processes.
//!
//! Positions count bytes from the start of the stream and never wrap. The other side is not
//! trusted: a position that cannot be right is an error.

use std::io;

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, Ordering, fence};

/// From this many bytes on, the other side can start on them without waiting for a flush.
const PUBLISH_BYTES: u64 = 4096;

/// One side's progress, and whether the other side sleeps waiting for it.
#[derive(Debug, Default)]
#[repr(C)]
struct SharedPosition {
    position: CachePadded<AtomicU64>,
    watched: CachePadded<AtomicU64>,
}

impl SharedPosition {
    /// Asks to be woken when the position moves, and says whether it is still `seen`.
    fn watch(&self, seen: u64) -> bool {
        self.watched.store(1, Ordering::Relaxed);
        // Pairs with the fence in `take_watcher`: either we see the new position, or its writer
        // sees our flag.
        fence(Ordering::SeqCst);
        self.position.load(Ordering::Relaxed) == seen
    }

    fn take_watcher(&self) -> bool {
        // Pairs with the fence in `watch`.
        fence(Ordering::SeqCst);
        self.watched.load(Ordering::Relaxed) != 0 && self.watched.swap(0, Ordering::Relaxed) != 0
    }

    fn unwatch(&self) {
        self.watched.store(0, Ordering::Relaxed);
    }
}

/// What the two sides of a ring share. All zeros is an empty ring.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Counters {
    written: SharedPosition,
    read: SharedPosition,
}

/// One side's private view of a ring. The other side's position is loaded only when the last one
/// seen is not enough, which keeps its cache line where it is.
#[derive(Debug)]
struct RingCursor {
    capacity: u64,
    own: u64,
    other: u64,
    /// `own` as it was last stored in the shared counter.
    published: u64,
    /// `own` as it was when a sleeper was last looked for.
    announced: u64,
}

impl RingCursor {
    fn new(capacity: usize) -> RingCursor {
        assert!(capacity.is_power_of_two());
        RingCursor { capacity: capacity as u64, own: 0, other: 0, published: 0, announced: 0 }
    }

    fn offset(&self) -> usize {
        (self.own & (self.capacity - 1)) as usize
    }

    /// Small steps are published together, since each store takes the line from a polling peer.
    fn advance(&mut self, shared: &SharedPosition, len: usize) {
        self.own += len as u64;
        if self.own - self.published >= PUBLISH_BYTES {
            self.publish(shared);
        }
    }

    fn publish(&mut self, shared: &SharedPosition) {
        if self.published != self.own {
            self.published = self.own;
            // Release: pairs with the Acquire in `reserve` or `available`, so that our accesses to
            // these bytes come before the other side's.
            shared.position.store(self.own, Ordering::Release);
        }
    }

    /// Publishes, and says whether the other side must be woken.
    fn flush(&mut self, shared: &SharedPosition) -> bool {
        self.publish(shared);
        if self.announced == self.own {
            return false;
        }
        self.announced = self.own;
        shared.take_watcher()
    }
}

fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer corrupted the shared ring")
}

/// The writing side of a ring.
#[derive(Debug)]
pub struct Producer(RingCursor);

impl Producer {
    /// For an empty ring whose `capacity` is a power of two.
    pub fn new(capacity: usize) -> Producer {
        Producer(RingCursor::new(capacity))
    }

    /// The offset of `len` free bytes, if there are as many.
    pub fn reserve(&mut self, shared: &Counters, len: usize) -> io::Result<Option<usize>> {
        if self.free() < len {
            // Acquire: pairs with the Release in `publish`.
            let read = shared.read.position.load(Ordering::Acquire);
            if !(self.0.other..=self.0.own).contains(&read) {
                return Err(corrupt());
            }
            self.0.other = read;
        }
        Ok((self.free() >= len).then(|| self.0.offset()))
    }

    fn free(&self) -> usize {
        (self.0.capacity - (self.0.own - self.0.other)) as usize
    }

    /// Appends `len` reserved bytes.
    pub fn commit(&mut self, shared: &Counters, len: usize) {
        assert!(len <= self.free(), "committed more than was reserved");
        self.0.advance(&shared.written, len);
    }

    /// Publishes what was committed, and says whether the consumer must be woken for it.
    pub fn flush(&mut self, shared: &Counters) -> bool {
        self.0.flush(&shared.written)
    }

    /// Asks to be woken for space, and says whether it is safe to sleep.
    pub fn watch(&self, shared: &Counters) -> bool {
        shared.read.watch(self.0.other)
    }

    /// Withdraws [`Producer::watch`].
    pub fn unwatch(&self, shared: &Counters) {
        shared.read.unwatch();
    }
}

/// The reading side of a ring.
#[derive(Debug)]
pub struct Consumer(RingCursor);

impl Consumer {
    /// For an empty ring whose `capacity` is a power of two.
    pub fn new(capacity: usize) -> Consumer {
        Consumer(RingCursor::new(capacity))
    }

    /// The offset and the number of unread bytes. It looks for more only if it knows of fewer
    /// than `wanted`.
    pub fn available(&mut self, shared: &Counters, wanted: usize) -> io::Result<(usize, usize)> {
        if self.unread() < wanted {
            // Acquire: pairs with the Release in `publish`.
            let written = shared.written.position.load(Ordering::Acquire);
            if !(self.0.other..=self.0.own + self.0.capacity).contains(&written) {
                return Err(corrupt());
            }
            self.0.other = written;
        }
        Ok((self.0.offset(), self.unread()))
    }

    /// The unread bytes that it knows of.
    pub fn unread(&self) -> usize {
        (self.0.other - self.0.own) as usize
    }

    /// Frees `len` bytes that were read.
    pub fn release(&mut self, shared: &Counters, len: usize) {
        assert!(len <= self.unread(), "released more than had arrived");
        self.0.advance(&shared.read, len);
    }

    /// Publishes what was released, and says whether the producer must be woken for it.
    pub fn flush(&mut self, shared: &Counters) -> bool {
        self.0.flush(&shared.read)
    }

    /// Asks to be woken for data, and says whether it is safe to sleep.
    pub fn watch(&self, shared: &Counters) -> bool {
        shared.written.watch(self.0.other)
    }

    /// Withdraws [`Consumer::watch`].
    pub fn unwatch(&self, shared: &Counters) {
        shared.written.unwatch();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_position_is_an_error() {
        let shared = Counters::default();
        shared.written.position.store(65, Ordering::Relaxed);
        shared.read.position.store(1, Ordering::Relaxed);
        assert!(Consumer::new(64).available(&shared, 1).is_err());
        let mut producer = Producer::new(64);
        assert!(producer.reserve(&shared, 65).is_err());
    }
}

#[cfg(all(test, loom))]
mod model {
    use loom::cell::UnsafeCell;
    use loom::sync::{Arc, Notify};

    use super::*;

    #[derive(Default)]
    struct ModelRing {
        counters: Counters,
        bytes: [UnsafeCell<u8>; 2],
        data: Notify,
        space: Notify,
    }

    /// Loom reports a data race on a byte, and a lost wake-up as a deadlock.
    #[test]
    fn bytes_arrive_in_order_and_no_sleeper_is_forgotten() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let ring = Arc::new(ModelRing::default());
            let theirs = ring.clone();
            let writer = loom::thread::spawn(move || produce(&theirs));
            consume(&ring);
            writer.join().unwrap();
        });
    }

    fn produce(ring: &ModelRing) {
        let mut producer = Producer::new(2);
        for value in 1..=3 {
            let offset = loop {
                match producer.reserve(&ring.counters, 1).unwrap() {
                    Some(offset) => break offset,
                    None if producer.watch(&ring.counters) => ring.space.wait(),
                    None => {}
                }
            };
            // SAFETY: the byte is reserved; loom checks that this excludes the consumer.
            ring.bytes[offset].with_mut(|byte| unsafe { *byte = value });
            producer.commit(&ring.counters, 1);
            if producer.flush(&ring.counters) {
                ring.data.notify();
            }
        }
    }

    fn consume(ring: &ModelRing) {
        let mut consumer = Consumer::new(2);
        for value in 1..=3 {
            let offset = loop {
                match consumer.available(&ring.counters, 1).unwrap() {
                    (offset, 1..) => break offset,
                    _ if consumer.watch(&ring.counters) => ring.data.wait(),
                    _ => {}
                }
            };
            // SAFETY: the byte is committed; loom checks that this excludes the producer.
            assert_eq!(ring.bytes[offset].with(|byte| unsafe { *byte }), value);
            consumer.release(&ring.counters, 1);
            if consumer.flush(&ring.counters) {
                ring.space.notify();
            }
        }
    }
}
