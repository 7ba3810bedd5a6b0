//! Bare shared memory: a round trip between two cores, and two copies.

use std::hint::black_box;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rowire_transport::Memory;

use super::cores::{apart, poll};
use crate::timing::{Steps, Stopwatch};

/// The most that a round trip carries.
const MESSAGE_BYTES: usize = 256;
const WORDS: usize = MESSAGE_BYTES / size_of::<u64>();

/// A push and a pull of `bytes`. The first 256 make a round trip to another core, and the rest
/// are copied in and out on this one.
pub(super) fn exchange(bytes: usize, steps: Steps) -> io::Result<f64> {
    let message = bytes.min(MESSAGE_BYTES);
    let rest = if bytes > message { two_copies(bytes - message, steps)? } else { 0.0 };
    Ok(round_trip(message.div_ceil(size_of::<u64>()))? + rest)
}

fn two_copies(bytes: usize, steps: Steps) -> io::Result<f64> {
    let (mut input, mut table) = (Memory::new(bytes)?, Memory::new(bytes)?);
    let (mut output, mut watch) = (Memory::new(bytes)?, Stopwatch::new(steps));
    input.fill(1);
    for _ in steps.all() {
        watch.time(|| {
            black_box(&mut *table).copy_from_slice(black_box(&input));
            black_box(&mut *output).copy_from_slice(black_box(&table));
        });
    }
    Ok(watch.median())
}

fn round_trip(words: usize) -> io::Result<f64> {
    // Reading the clock would be a good part of one trip.
    const TRIPS_PER_STEP: u32 = 100;
    const STEPS: Steps = Steps { warmup: 10, timed: 200 };

    let (there, back) = (&Slot::default(), &Slot::default());
    let mut sender = Sender { slot: there, turn: 0 };
    let worker = move || {
        let (message, mut watch) = (&mut [0; WORDS][..words], Stopwatch::new(STEPS));
        for _ in STEPS.all() {
            watch.time(|| {
                for _ in 0..TRIPS_PER_STEP {
                    sender.send(message);
                    back.receive(sender.turn, message);
                }
            });
        }
        Ok(watch.median() / f64::from(TRIPS_PER_STEP))
    };
    let server = move || {
        let (message, mut sender) = (&mut [0; WORDS][..words], Sender { slot: back, turn: 0 });
        while there.receive(sender.turn + 1, message) {
            sender.send(message);
        }
        Ok(())
    };
    apart(worker, server)
}

/// One direction's message. Cores fetch cache lines in pairs, hence the alignment.
#[derive(Default)]
#[repr(C, align(128))]
struct Slot {
    turn: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl Slot {
    const CLOSED: u64 = u64::MAX;

    /// Spins for the message of this turn. False means that the sender has gone.
    fn receive(&self, turn: u64, message: &mut [u64]) -> bool {
        // Acquire: pairs with the Release in send().
        let seen = poll(1 << 14, || Some(self.turn.load(Acquire)).filter(|&seen| seen >= turn));
        message.iter_mut().zip(&self.words).for_each(|(word, slot)| *word = slot.load(Relaxed));
        seen != Slot::CLOSED
    }
}

struct Sender<'a> {
    slot: &'a Slot,
    turn: u64,
}

impl Sender<'_> {
    fn send(&mut self, message: &[u64]) {
        message.iter().zip(&self.slot.words).for_each(|(&word, slot)| slot.store(word, Relaxed));
        self.turn += 1;
        // Release: pairs with the Acquire in receive().
        self.slot.turn.store(self.turn, Release);
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        self.slot.turn.store(Slot::CLOSED, Relaxed);
    }
}
