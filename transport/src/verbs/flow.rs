//! Credit-based flow control for one link: who may write how much, and what the peer must be told.
//!
//! All of that travels in *immediates*, the 32 bits of immediate data of an RDMA write:
//!
//! | bits | meaning |
//! |---|---|
//! | 0 to 20 | new bytes in the receiver's ring |
//! | 21 to 24 | units of space freed in the sender's ring |
//! | 25 to 31 | the receiver's immediates that the sender has taken in |
//!
//! Each immediate uses up one of the peer's posted receives. A side never has more than [`NOTES`]
//! that the peer has not acknowledged, so a receive is always posted.

use std::io;

/// The receives that are posted for each link.
pub(super) const NOTES: u64 = 32;
/// The largest ring whose bytes an immediate can count.
pub(super) const LARGEST: usize = 1 << 20;

/// One immediate, or the sum of several.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Notes {
    count: u64,
    /// New bytes in the receiver's ring.
    bytes: u64,
    /// Freed space in the sender's ring.
    units: u64,
    /// The receiver's immediates that the sender has taken in.
    taken: u64,
}

impl Notes {
    pub fn add(&mut self, note: u32) {
        let note = u64::from(note);
        self.count += 1;
        self.bytes += note & ((1 << 21) - 1);
        self.units += (note >> 21) & 0xf;
        self.taken += note >> 25;
    }
}

/// Positions count bytes from the start of each stream, and never wrap.
#[derive(Debug)]
pub(super) struct Flow {
    /// Space is returned in whole units. A ring has one to spare, for what is not yet returned.
    unit: u64,
    size: u64,
    /// Of the outgoing stream: committed, told to the peer, and freed by it.
    pub written: u64,
    pub announced: u64,
    pub freed: u64,
    /// Of the incoming stream: arrived, released, and returned to the peer.
    pub arrived: u64,
    pub read: u64,
    returned: u64,
    /// The immediates that we may still send.
    spare: u64,
    /// The peer's immediates that we have taken in, and not yet acknowledged.
    taken: u64,
}

impl Flow {
    /// For rings in which `capacity` bytes can always be had in the end.
    pub fn new(capacity: usize, page: usize) -> Flow {
        let unit = (capacity / 8).max(page) as u64;
        Flow {
            unit,
            size: capacity as u64 + unit,
            written: 0,
            announced: 0,
            freed: 0,
            arrived: 0,
            read: 0,
            returned: 0,
            spare: NOTES,
            taken: 0,
        }
    }

    /// The bytes of each ring.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn offset(&self, position: u64) -> usize {
        (position % self.size) as usize
    }

    pub fn free(&self) -> usize {
        (self.size - (self.written - self.freed)) as usize
    }

    pub fn unread(&self) -> usize {
        (self.arrived - self.read) as usize
    }

    /// Whether an immediate should go now, given that the stream has been posted up to `posted`.
    pub fn has_note(&self, posted: u64) -> bool {
        // The last one is kept for an acknowledgement, or both sides could run out together.
        let owes_notes = self.taken >= NOTES / 2;
        let has_news = posted > self.announced || self.read - self.returned >= self.unit;
        (owes_notes && self.spare > 0) || (has_news && self.spare > 1)
    }

    /// That immediate, if there is one.
    pub fn take_note(&mut self, posted: u64) -> Option<u32> {
        if !self.has_note(posted) {
            return None;
        }
        let bytes = posted - self.announced;
        let units = (self.read - self.returned) / self.unit;
        let taken = std::mem::take(&mut self.taken);
        self.announced = posted;
        self.returned += units * self.unit;
        self.spare -= 1;
        Some((bytes | units << 21 | taken << 25) as u32)
    }

    /// Takes in the peer's immediates, unless they cannot be true.
    pub fn hear(&mut self, notes: Notes) -> io::Result<()> {
        let arrived = self.arrived + notes.bytes;
        let freed = self.freed + notes.units * self.unit;
        let spare = self.spare + notes.taken;
        let taken = self.taken + notes.count;
        if arrived > self.returned + self.size || freed > self.announced || spare.max(taken) > NOTES
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer overran its credit"));
        }
        self.arrived = arrived;
        self.freed = freed;
        self.spare = spare;
        self.taken = taken;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn one(note: u32) -> Notes {
        let mut notes = Notes::default();
        notes.add(note);
        notes
    }

    #[test]
    fn a_receive_is_always_posted_and_every_byte_and_credit_gets_through() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let capacity = 4096 << rng.u32(..9);
            let mut sides = [(); 2].map(|()| (Flow::new(capacity, 4096), VecDeque::new()));
            let mut act = |side: usize, action: u8, len: usize| {
                let [ours, theirs] = sides.get_disjoint_mut([side, 1 - side]).unwrap();
                let (flow, inbox) = ours;
                match action {
                    0 if len <= flow.free() => flow.written += len as u64,
                    1 => flow.read += len.min(flow.unread()) as u64,
                    2 => theirs.1.extend(flow.take_note(flow.written)),
                    3 => {
                        if let Some(note) = inbox.pop_front() {
                            flow.hear(one(note)).unwrap();
                        }
                    }
                    _ => {}
                }
                assert!(theirs.1.len() as u64 <= NOTES, "seed {seed}");
            };
            // Each side favours some actions, so that either can starve the other.
            let habits = [(); 2].map(|()| [(); 6].map(|()| rng.u8(..4)));
            for _ in 0..3000 {
                let (side, most) = (rng.usize(..2), capacity >> rng.u32(..12));
                act(side, habits[side][rng.usize(..6)], rng.usize(1..=most));
            }
            (0..1200).for_each(|turn| act(turn % 2, 1 + (turn / 2 % 3) as u8, usize::MAX));
            for (side, (flow, inbox)) in sides.iter().enumerate() {
                assert_eq!(flow.read, sides[1 - side].0.written, "seed {seed}");
                assert!(flow.free() >= capacity, "seed {seed}");
                assert!(inbox.is_empty() && !flow.has_note(flow.written), "the chatter never ends");
            }
        }
    }

    #[test]
    fn immediates_that_cannot_be_true_are_refused() {
        let flow = || Flow::new(LARGEST / 2, 4096);
        let more_than_a_ring = flow().size() as u32 + 1;
        for note in [more_than_a_ring, 1 << 21, 1 << 25] {
            assert!(flow().hear(one(note)).is_err(), "{note:#x}");
        }
        let mut flooded = flow();
        (0..NOTES).for_each(|_| flooded.hear(one(0)).unwrap());
        assert!(flooded.hear(one(0)).is_err());
    }
}
