//! A link within one process, which passes whole buffers from end to end.
//!
//! Each end writes and reads buffers of its own, without a lock. A flush swaps the written buffer
//! into the peer's inbox, and a peek swaps it out again. Bytes are copied only when they must join
//! others that are still unread.

use std::io;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};

use crate::link::{check_peek, closed};
use crate::{ALIGNMENT, Doorbell, Interest, Link, Sleep, lock};

/// One end of a link within a process. While both ends are awake it makes no system call.
pub struct LocalLink {
    pair: Arc<LocalPair>,
    /// Which of the pair's ends this is.
    side: usize,
    capacity: usize,
    outgoing: StreamPart,
    incoming: StreamPart,
    /// The bytes committed so far, and how many of them the peer is known to have released.
    committed: u64,
    credited: u64,
    /// Bytes that were released since the last flush.
    released: u64,
}

struct LocalPair {
    ends: Mutex<[LocalEnd; 2]>,
    doorbells: [Doorbell; 2],
}

/// What an end's peer leaves for it, or needs to know of it.
#[derive(Default)]
struct LocalEnd {
    inbox: StreamPart,
    /// How many of its bytes the peer has released.
    credited: u64,
    /// What it sleeps for, if it does.
    sleeping: Option<Interest>,
    peer_gone: bool,
}

impl LocalLink {
    /// Both ends of a link that holds `capacity` bytes each way. Its memory grows as it is used.
    pub fn pair(capacity: usize) -> io::Result<[LocalLink; 2]> {
        let doorbells = [Doorbell::new()?, Doorbell::new()?];
        let pair = Arc::new(LocalPair { ends: Mutex::default(), doorbells });
        Ok([0, 1].map(|side| LocalLink {
            pair: pair.clone(),
            side,
            capacity,
            outgoing: StreamPart::default(),
            incoming: StreamPart::default(),
            committed: 0,
            credited: 0,
            released: 0,
        }))
    }

    fn has_credit(&self, len: usize) -> bool {
        len <= self.capacity - (self.committed - self.credited) as usize
    }
}

impl Link for LocalLink {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn reserve(&mut self, len: usize) -> io::Result<Option<&mut [u8]>> {
        if !self.has_credit(len) {
            let ours = &lock(&self.pair.ends)[self.side];
            self.credited = ours.credited;
            if !self.has_credit(len) {
                return if ours.peer_gone { Err(closed()) } else { Ok(None) };
            }
        }
        Ok(Some(self.outgoing.space(len)))
    }

    fn commit(&mut self, len: usize) {
        self.outgoing.end += len;
        self.committed += len as u64;
    }

    fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        check_peek(len, self.capacity)?;
        if self.incoming.len() < len {
            let ours = &mut lock(&self.pair.ends)[self.side];
            self.incoming.append(&mut ours.inbox);
            if self.incoming.len() < len && ours.peer_gone {
                return Err(closed());
            }
        }
        Ok(self.incoming.bytes().get(..len))
    }

    fn arrived(&self) -> usize {
        self.incoming.len()
    }

    fn release(&mut self, len: usize) {
        assert!(len <= self.incoming.len());
        self.incoming.start += len;
        self.released += len as u64;
    }

    fn flush(&mut self) -> io::Result<()> {
        let (has_data, has_credit) = (self.outgoing.len() > 0, self.released > 0);
        if !has_data && !has_credit {
            return Ok(());
        }
        let theirs = &mut lock(&self.pair.ends)[1 - self.side];
        theirs.inbox.append(&mut self.outgoing);
        theirs.credited += std::mem::take(&mut self.released);
        let is_wanted = |wants: &mut Interest| wants.data && has_data || wants.credit && has_credit;
        if theirs.sleeping.take_if(is_wanted).is_some() {
            self.pair.doorbells[1 - self.side].ring();
        }
        Ok(())
    }

    fn unsent(&self) -> usize {
        self.outgoing.len()
    }

    fn arm(&mut self, interest: Interest) -> Option<Sleep<'_>> {
        let ours = &mut lock(&self.pair.ends)[self.side];
        let has_data = interest.data && ours.inbox.len() > 0;
        let has_credit = interest.credit && ours.credited > self.credited;
        self.credited = ours.credited;
        if has_data || has_credit || ours.peer_gone {
            return None;
        }
        ours.sleeping = Some(interest);
        Some(self.pair.doorbells[self.side].sleep())
    }

    fn disarm(&mut self) -> bool {
        lock(&self.pair.ends)[self.side].sleeping = None;
        self.pair.doorbells[self.side].silence();
        true
    }
}

impl Drop for LocalLink {
    fn drop(&mut self) {
        lock(&self.pair.ends)[1 - self.side].peer_gone = true;
        self.pair.doorbells[1 - self.side].ring();
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct AlignedBytes([u8; ALIGNMENT]);

/// Consecutive bytes of a stream, in a buffer that keeps them aligned as they are in the stream.
#[derive(Default)]
struct StreamPart {
    buffer: Vec<AlignedBytes>,
    start: usize,
    end: usize,
}

impl StreamPart {
    fn len(&self) -> usize {
        self.end - self.start
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.buffer).get(self.start..self.end).unwrap_or_default()
    }

    /// `len` bytes after the present ones, which first move to the front of the buffer.
    fn space(&mut self, len: usize) -> &mut [u8] {
        let front = self.start % ALIGNMENT;
        let needed = (front + self.len() + len).div_ceil(ALIGNMENT);
        if self.buffer.len() < needed {
            self.buffer.resize(needed, AlignedBytes::zeroed());
        }
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut self.buffer);
        if self.start > front {
            buffer.copy_within(self.start..self.end, front);
            self.end -= self.start - front;
            self.start = front;
        }
        &mut buffer[self.end..self.end + len]
    }

    /// Takes over the bytes of `next`, which follow ours in the stream.
    fn append(&mut self, next: &mut StreamPart) {
        let (len, offset) = (next.len(), next.end % ALIGNMENT);
        if len == 0 {
            return;
        } else if self.len() == 0 {
            std::mem::swap(self, next);
        } else {
            self.space(len).copy_from_slice(next.bytes());
            self.end += len;
        }
        (next.start, next.end) = (offset, offset);
    }
}
