//! The gather kernel, beside a copy within the same GPU.
//!
//! Each step gathers all the rows of a table in a new random order. So the two move the same bytes,
//! and the GPU's cache helps neither more than the other.

#![allow(unsafe_code, reason = "a kernel's addresses and ids cannot be checked")]

use fastrand::Rng;
use rowire::DType;
use rowire_kernels::cuda::{self, DeviceRows, Gpu};

use super::array::{Array, finish};
use crate::report::{Comparison, Trial};
use crate::timing::Stopwatch;
use crate::{Result, Size, Steps};

/// The elements in a row of 512 bytes.
const WIDTH: usize = 512 / size_of::<u32>();
/// How often a step repeats its work. One wait for the GPU can take as long as the work does.
const REPEATS: u32 = 8;

/// Rounds `size` up to whole rows.
pub(super) fn measure(gpu: &Gpu, size: Size, steps: Steps) -> Result<Comparison> {
    let rows = size.0.div_ceil(WIDTH * size_of::<u32>());
    let len = rows * WIDTH;
    let (mut table, out) = (Array::<u32>::new(gpu, len)?, Array::<u32>::new(gpu, len)?);
    let mut ids = Array::<u64>::new(gpu, rows)?;
    let mut values: Vec<u32> = (0..len).map(|place| place as u32).collect();
    table.write(&values)?;
    let (mut order, mut rng) = (Vec::from_iter(0..rows as u64), Rng::with_seed(0));

    let picked = DeviceRows { ids: Some(ids.span()), stride: WIDTH, start: 0, width: WIDTH };
    let (to, from) = (out.span(), table.span());
    // SAFETY: the two arrays are this GPU's, and `repeat` waits before either is touched again.
    let copy = || unsafe { gpu.copy_from(to, gpu, from) };
    // SAFETY: likewise, and the ids are the table's own rows, shuffled.
    let gather = || unsafe { gpu.copy(DType::U32, to, DeviceRows::span(0..len), from, picked) };

    let (mut copies, mut gathers, mut wrong) = (Stopwatch::new(steps), Stopwatch::new(steps), 0);
    for _ in steps.all() {
        rng.shuffle(&mut order);
        ids.write(&order)?;
        copies.time(|| repeat(gpu, copy))?;
        gathers.time(|| repeat(gpu, gather))?;
        out.read(&mut values)?;
        wrong += wrong_rows(&values, &order);
    }
    let [median, baseline] = [gathers, copies].map(|watch| watch.median() / f64::from(REPEATS));
    Ok(Comparison {
        trial: Trial::Gather,
        gpus: vec![gpu.ordinal()],
        size: Size(to.len),
        steps: steps.timed,
        median: Some(median),
        baseline,
        wrong,
    })
}

fn repeat(gpu: &Gpu, queue: impl Fn() -> cuda::Result<()>) -> cuda::Result<()> {
    finish(gpu, (0..REPEATS).try_for_each(|_| queue()))
}

/// Each element of the table holds its own place.
fn wrong_rows(gathered: &[u32], ids: &[u64]) -> u64 {
    let is_row = |row: &[u32], id| {
        row.iter().zip(id * WIDTH as u64..).all(|(&value, place)| value == place as u32)
    };
    gathered.chunks(WIDTH).zip(ids).filter(|&(row, &id)| !is_row(row, id)).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misplaced_row_and_a_wrong_element_are_counted() {
        let mut table = Vec::from_iter(0..3 * WIDTH as u32);
        assert_eq!(wrong_rows(&table, &[0, 1, 2]), 0);
        assert_eq!(wrong_rows(&table, &[0, 2, 1]), 2);
        table[WIDTH - 1] = 0;
        assert_eq!(wrong_rows(&table, &[0, 1, 2]), 1);
    }
}
