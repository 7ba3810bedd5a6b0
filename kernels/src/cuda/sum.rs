//! Kernels that make packed sums.
//!
//! `dtype` is always that of the values. Sums have the dtype `dtype.summed()`.

use super::error::ensure;
use super::launch::{RunShape, number};
use super::{Gpu, Result, Span};
use crate::DType;

/// The most terms that one launch adds.
const TERMS: usize = 8;

#[repr(C)]
struct Total {
    sums: u64,
    terms: [u64; TERMS],
    count: u32,
    onto: u32,
    shape: RunShape,
}

#[repr(C)]
struct Merge {
    sums: u64,
    source: u64,
    places: u64,
    starts: u64,
    shape: RunShape,
}

#[repr(C)]
struct Divide {
    sums: u64,
    divisor: u64,
    shape: RunShape,
}

impl Gpu {
    /// Sums `terms` from first to last, onto what `sums` holds if `onto` is set.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work). `sums` must overlap no term, except that it
    /// may be the first when their dtypes are the same.
    pub unsafe fn sum(&self, dtype: DType, sums: Span, terms: &[Span], onto: bool) -> Result<()> {
        let width = sums.len / dtype.summed().size();
        if width == 0 {
            return Ok(());
        }
        // All are checked first, so that a refusal leaves the sums as they were.
        for term in terms {
            term.holding(width, dtype)?;
        }
        let sums = sums.holding(width, dtype.summed())?;
        let shape = RunShape { count: 1, width };
        for (index, batch) in terms.chunks(TERMS).enumerate() {
            let terms = std::array::from_fn(|at| batch.get(at).map_or(0, |term| term.address));
            let count = batch.len() as u32;
            let onto = u32::from(onto || index > 0);
            let parameters = Total { sums, terms, count, onto, shape };
            // SAFETY: our caller's promise, and the lengths were checked.
            unsafe { self.launch(("sum", number(dtype)), shape.threads(dtype), &parameters) }?;
        }
        Ok(())
    }

    /// Packs into `sums` one row for each group: the sum, in order, of the rows of `source` at its
    /// places. Rows have `width` elements. `places` and `starts` hold `u64`s, and group `g` has the
    /// places `places[starts[g]..starts[g + 1]]`.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work). Every start must be within `places`, and
    /// every place a row of `source`.
    pub unsafe fn merge(
        &self,
        dtype: DType,
        sums: Span,
        source: Span,
        width: usize,
        places: Span,
        starts: Span,
    ) -> Result<()> {
        let count = (starts.len / size_of::<u64>()).saturating_sub(1);
        if count == 0 || width == 0 {
            return Ok(());
        }
        let parameters = Merge {
            sums: sums.holding(count.saturating_mul(width), dtype.summed())?,
            source: source.holding(width, dtype)?,
            places: places.holding(1, DType::U64)?,
            starts: starts.holding(count + 1, DType::U64)?,
            shape: RunShape { count, width },
        };
        // SAFETY: our caller's promise, and the lengths were checked.
        unsafe {
            self.launch(("merge", number(dtype)), parameters.shape.threads(dtype), &parameters)
        }
    }

    /// Divides the sums of a floating-point dtype by `divisor`.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work).
    pub unsafe fn divide(&self, dtype: DType, sums: Span, divisor: u32) -> Result<()> {
        ensure!(dtype.is_float(), "only floats have a mean, not {dtype}");
        let dtype = dtype.summed();
        let shape = RunShape { count: 1, width: sums.len / dtype.size() };
        if shape.width == 0 {
            return Ok(());
        }
        let parameters =
            Divide { sums: sums.holding(shape.width, dtype)?, divisor: divisor.into(), shape };
        // SAFETY: our caller's promise, and the length was checked.
        unsafe { self.launch(("divide", number(dtype)), shape.threads(dtype), &parameters) }
    }
}
