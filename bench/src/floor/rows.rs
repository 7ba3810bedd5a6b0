//! Bare row access: one thread and a private table, with no lock and no check of the ids.

use std::hint::black_box;
use std::io;

use rowire_transport::Memory;

use super::ROW_BYTES;
use crate::timing::{Steps, Stopwatch};
use crate::workload::ids::Popularity;
use crate::workload::sparse::{BATCH, BATCH_BYTES, LEARNING_RATE, ROWS, WIDTH};

type Row = [f32; WIDTH];

/// How many rows ahead to prefetch, and how many of a row's eight cache lines.
type Ahead = (usize, usize);

/// Each is tried, and the best counts.
const PREFETCHES: [Ahead; 5] = [(0, 0), (4, 8), (8, 8), (4, 1), (16, 1)];
const STEPS: Steps = Steps { warmup: 2, timed: 41 };

/// Copying a batch of rows out of the table.
pub(super) fn gather(popularity: &Popularity) -> io::Result<f64> {
    let mut out = Memory::new(BATCH_BYTES)?;
    best(popularity, |table, ids, ahead| {
        visit(table, ids, ahead, rows(&mut out), |row, out| *out = *row);
    })
}

/// [`gather`], and then an SGD step in place for each of the same ids.
pub(super) fn gather_and_update(popularity: &Popularity) -> io::Result<f64> {
    let (mut out, mut gradients) = (Memory::new(BATCH_BYTES)?, Memory::new(BATCH_BYTES)?);
    rows(&mut gradients).fill([1.0; WIDTH]);
    best(popularity, |table, ids, ahead| {
        visit(table, ids, ahead, rows(&mut out), |row, out| *out = *row);
        visit(table, ids, ahead, rows(&mut gradients), |row, gradient| {
            row.iter_mut().zip(gradient).for_each(|(w, g)| *w -= LEARNING_RATE * *g);
        });
    })
}

/// The median of `step` with its best prefetching. Every step has fresh ids.
fn best(
    popularity: &Popularity,
    mut step: impl FnMut(&mut [Row], &[u64], Ahead),
) -> io::Result<f64> {
    let (mut table, mut batches) = (Memory::new(ROWS * ROW_BYTES)?, popularity.batches(0, BATCH));
    let medians = PREFETCHES.map(|ahead| {
        let drawn: Vec<_> = batches.by_ref().take(STEPS.all().len()).collect();
        let mut watch = Stopwatch::new(STEPS);
        drawn.iter().for_each(|ids| watch.time(|| step(rows(&mut table), ids, ahead)));
        watch.median()
    });
    Ok(medians.into_iter().fold(f64::INFINITY, f64::min))
}

/// Pairs the table's row for each of `ids` with the next row of `batch`.
fn visit(
    table: &mut [Row],
    ids: &[u64],
    (rows, lines): Ahead,
    batch: &mut [Row],
    action: impl Fn(&mut Row, &mut Row),
) {
    for (place, (&id, packed)) in ids.iter().zip(batch).enumerate() {
        if let Some(&later) = ids.get(place + rows) {
            table[later as usize].iter().step_by(16).take(lines).for_each(prefetch);
        }
        action(&mut table[id as usize], packed);
    }
}

/// The compiler cannot tell that nobody reads what is written to these.
fn rows(memory: &mut Memory) -> &mut [Row] {
    black_box(bytemuck::cast_slice_mut(memory))
}

/// Starts to load the cache line of `value`.
#[allow(unsafe_code, reason = "stable Rust has no safe prefetch")]
fn prefetch(value: &f32) {
    let line = std::ptr::from_ref(value);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction changes no memory, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction changes no memory and no register, and every AArch64 CPU has it.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly));
    }
}
