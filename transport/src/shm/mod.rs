//! Links between processes of one host, through two rings in shared memory.

mod socket;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
pub use socket::{check_user, connect, listen, receive_file, send_file};

use crate::link::{check_peek, closed};
use crate::memory::{Mapping, page_size, shared_file};
use crate::ring::{Consumer, Counters, Producer};
use crate::{Interest, Link, Sleep};

/// One end of a shared-memory link. While both ends are awake it makes no system call. The socket
/// wakes a sleeper, and closes when the peer dies.
#[derive(Debug)]
pub struct ShmLink {
    outgoing: ShmRing,
    incoming: ShmRing,
    producer: Producer,
    consumer: Consumer,
    socket: UnixStream,
    peer_gone: bool,
}

/// A page of counters and then the bytes, mapped twice in a row so that no span ever wraps.
#[derive(Debug)]
struct ShmRing {
    mapping: Mapping,
    bytes_at: usize,
    capacity: usize,
}

impl ShmRing {
    /// Maps the `index`th ring of `file`.
    fn map(file: BorrowedFd<'_>, index: usize, capacity: usize) -> io::Result<ShmRing> {
        let page = page_size();
        let (start, mut mapping) =
            (index * (page + capacity), Mapping::reserve(page + 2 * capacity)?);
        mapping.map(0, file, start, page + capacity, true)?;
        mapping.map(page + capacity, file, start + page, capacity, true)?;
        mapping.populate()?;
        mapping.pin();
        Ok(ShmRing { mapping, bytes_at: page, capacity })
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the first page is mapped, and counters are atomics, valid with any bits.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    fn span(&self, offset: usize, len: usize) -> *mut [u8] {
        assert!(offset < self.capacity && len <= self.capacity);
        let start = self.mapping.as_ptr().wrapping_add(self.bytes_at + offset);
        std::ptr::slice_from_raw_parts_mut(start, len)
    }
}

/// The capacity may be the peer's word, so it is bounded before any arithmetic.
fn check_capacity(capacity: usize) -> io::Result<()> {
    if capacity.is_power_of_two() && (page_size()..=1 << 30).contains(&capacity) {
        return Ok(());
    }
    Err(io::Error::other(format!("a shared ring cannot have {capacity} bytes")))
}

impl ShmLink {
    /// Makes rings of `capacity` bytes, and hands them to the peer's [`ShmLink::accept`].
    pub fn offer(socket: UnixStream, capacity: usize) -> io::Result<ShmLink> {
        check_capacity(capacity)?;
        let file = shared_file("rowire-rings", 2 * (page_size() + capacity))?;
        send_file(&socket, file.as_fd())?;
        ShmLink::new(socket, file.as_fd(), capacity, 0)
    }

    /// Waits for the rings of the peer's [`ShmLink::offer`].
    pub fn accept(socket: UnixStream, capacity: usize) -> io::Result<ShmLink> {
        check_capacity(capacity)?;
        let file = receive_file(&socket)?;
        ShmLink::new(socket, file.as_fd(), capacity, 1)
    }

    fn new(
        socket: UnixStream,
        file: BorrowedFd<'_>,
        capacity: usize,
        side: usize,
    ) -> io::Result<ShmLink> {
        socket.set_nonblocking(true)?;
        Ok(ShmLink {
            outgoing: ShmRing::map(file, side, capacity)?,
            incoming: ShmRing::map(file, 1 - side, capacity)?,
            producer: Producer::new(capacity),
            consumer: Consumer::new(capacity),
            socket,
            peer_gone: false,
        })
    }

    /// The unread bytes, if there are at least `len`.
    fn unread(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        match self.consumer.available(self.incoming.counters(), len)? {
            (offset, unread) if unread >= len => {
                // SAFETY: the span is mapped, and the peer leaves it alone until we release it. A
                // peer that does not can change these bytes, but nothing else.
                Ok(Some(unsafe { &*self.incoming.span(offset, unread) }))
            }
            _ if self.peer_gone => Err(closed()),
            _ => Ok(None),
        }
    }
}

impl Link for ShmLink {
    fn capacity(&self) -> usize {
        self.outgoing.capacity
    }

    fn reserve(&mut self, len: usize) -> io::Result<Option<&mut [u8]>> {
        match self.producer.reserve(self.outgoing.counters(), len)? {
            // SAFETY: the span is mapped, and the peer does not look at it until we commit it.
            Some(offset) => Ok(Some(unsafe { &mut *self.outgoing.span(offset, len) })),
            None if self.peer_gone => Err(closed()),
            None => Ok(None),
        }
    }

    fn commit(&mut self, len: usize) {
        self.producer.commit(self.outgoing.counters(), len);
    }

    fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        check_peek(len, self.capacity())?;
        Ok(self.unread(len)?.map(|bytes| &bytes[..len]))
    }

    fn arrived(&self) -> usize {
        self.consumer.unread()
    }

    fn release(&mut self, len: usize) {
        self.consumer.release(self.incoming.counters(), len);
    }

    fn flush(&mut self) -> io::Result<()> {
        let for_data = self.producer.flush(self.outgoing.counters());
        if self.consumer.flush(self.incoming.counters()) || for_data {
            // A full socket wakes the peer anyway, and a closed one shows when we next sleep.
            net::send(&self.socket, &[0], SendFlags::NOSIGNAL).ok();
        }
        Ok(())
    }

    fn unsent(&self) -> usize {
        0
    }

    fn arm(&mut self, interest: Interest) -> Option<Sleep<'_>> {
        let idle = (!interest.data || self.consumer.watch(self.incoming.counters()))
            && (!interest.credit || self.producer.watch(self.outgoing.counters()));
        idle.then(|| Sleep::until_readable(self.socket.as_fd()))
    }

    fn disarm(&mut self) -> bool {
        self.consumer.unwatch(self.incoming.counters());
        self.producer.unwatch(self.outgoing.counters());
        match net::recv(&self.socket, &mut [0; 256], RecvFlags::empty()) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(_) | Err(_) => self.peer_gone = true,
        }
        true
    }
}
