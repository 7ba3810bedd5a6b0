//! A link whose other end is a lane in the same thread: what makes a store local.

use std::io;
use std::sync::{Arc, Mutex};

use rowire_transport::{ByteQueue, Interest, Link, Sleep};

use crate::lock;
use crate::protocol::frame::{HEADER, Header, LARGEST_PAYLOAD, padded};
use crate::server::lane::Lane;

/// Each commit or send must be one whole frame, which the lane handles on the spot, reading a
/// dense push straight from the caller's tensor. Pulls never come here: they read the slice.
pub(crate) struct InlineLink {
    lane: Arc<Mutex<Lane>>,
    client: usize,
    frame: rowire_kernels::Buffer,
    notes: ByteQueue,
    broken: Option<io::Error>,
}

impl InlineLink {
    pub fn new(lane: Arc<Mutex<Lane>>) -> io::Result<InlineLink> {
        let (client, notes) = (lock(&lane).connect(None), ByteQueue::new(32 << 10)?);
        Ok(InlineLink { lane, client, frame: Default::default(), notes, broken: None })
    }

    fn deliver(&self, header: &[u8], payload: &[u8]) -> io::Result<()> {
        let header = Header::decode(header)?;
        lock(&self.lane).handle(self.client, header, &payload[..header.len as usize])
    }
}

impl Link for InlineLink {
    /// So large that no frame is ever split.
    fn capacity(&self) -> usize {
        4 * LARGEST_PAYLOAD
    }

    fn reserve(&mut self, len: usize) -> io::Result<Option<&mut [u8]>> {
        Ok(Some(self.frame.resize(len)))
    }

    fn commit(&mut self, len: usize) {
        let (header, payload) = self.frame[..len].split_at(HEADER);
        self.broken = self.broken.take().or(self.deliver(header, payload).err());
    }

    fn send_from(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let [header, payload, _padding] = parts else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        self.deliver(header, payload)
    }

    fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        if self.notes.bytes().is_empty() && len > 0 {
            let mut lane = lock(&self.lane);
            while self.notes.bytes().len() < self.notes.capacity() / 2
                && let Some((header, payload)) = lane.next_note(self.client)
            {
                let total = HEADER + padded(payload.len());
                let space = self.notes.space(total).ok_or(io::ErrorKind::InvalidData)?;
                space[..HEADER]
                    .copy_from_slice(bytemuck::bytes_of(&header.with_len(payload.len())));
                space[HEADER..][..payload.len()].copy_from_slice(&payload);
                self.notes.push(total);
            }
        }
        Ok(self.notes.bytes().get(..len))
    }

    fn arrived(&self) -> usize {
        self.notes.bytes().len()
    }

    fn release(&mut self, len: usize) {
        self.notes.pop(len);
    }

    fn receive_into(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.broken.take().map_or(Ok(()), Err)
    }

    fn unsent(&self) -> usize {
        0
    }

    fn arm(&mut self, _: Interest) -> Option<Sleep<'_>> {
        None
    }
}
