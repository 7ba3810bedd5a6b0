//! Kernels that take the runs of one array to those of another.
//!
//! `dtype` is always that of the values. Sums have the dtype `dtype.summed()`.

use super::error::ensure;
use super::launch::{KernelName, RunShape, Runs, number, word};
use super::{DeviceRows, Gpu, Result, Span};
use crate::DType;

#[repr(C)]
struct Move {
    target: u64,
    to: Runs,
    source: u64,
    from: Runs,
    shape: RunShape,
}

/// Part of an array of some dtype.
struct ArrayPart(DType, Span, DeviceRows);

impl Gpu {
    /// Copies the `from` part of `source` to the `to` part of `target`. Both have as many elements,
    /// and as many rows unless one is a span.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work). The two parts must not overlap.
    pub unsafe fn copy(
        &self,
        dtype: DType,
        target: Span,
        to: DeviceRows,
        source: Span,
        from: DeviceRows,
    ) -> Result<()> {
        let (to, from) = (ArrayPart(dtype, target, to), ArrayPart(dtype, source, from));
        // SAFETY: our caller's promise.
        unsafe { self.move_runs(("copy", word(dtype.size())), to, from) }
    }

    /// Rounds the `from` part of `sums` into the `to` part of `values`. The parts match as they do
    /// for [`Gpu::copy`].
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work). The two parts must not overlap.
    pub unsafe fn narrow(
        &self,
        dtype: DType,
        values: Span,
        to: DeviceRows,
        sums: Span,
        from: DeviceRows,
    ) -> Result<()> {
        let rounds = dtype.summed() != dtype;
        let kernel = if rounds { ("narrow", number(dtype)) } else { ("copy", word(dtype.size())) };
        // SAFETY: our caller's promise.
        unsafe {
            self.move_runs(
                kernel,
                ArrayPart(dtype, values, to),
                ArrayPart(dtype.summed(), sums, from),
            )
        }
    }

    /// Adds packed `sums` to the `to` part of `values`.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work).
    pub unsafe fn add(&self, dtype: DType, values: Span, to: DeviceRows, sums: Span) -> Result<()> {
        let from = ArrayPart(dtype.summed(), sums, DeviceRows::span(0..to.len()));
        // SAFETY: our caller's promise.
        unsafe { self.move_runs(("add", number(dtype)), ArrayPart(dtype, values, to), from) }
    }

    /// # Safety
    ///
    /// The rules of queued work, and `kernel` must take a [`Move`] between these dtypes.
    unsafe fn move_runs(
        &self,
        kernel: KernelName,
        ArrayPart(dtype, target, to): ArrayPart,
        ArrayPart(source_dtype, source, from): ArrayPart,
    ) -> Result<()> {
        ensure!(to.len() == from.len(), "cannot move {} elements to {}", from.len(), to.len());
        if to.is_empty() {
            return Ok(());
        }
        let shape = RunShape::of(if from.ids.is_some() { from } else { to });
        let fits = to.ids.is_none() || to.count() == shape.count;
        ensure!(fits, "cannot move {} rows to {}", shape.count, to.count());
        let parameters = Move {
            target: to.within(target, dtype)?,
            to: Runs::new(to, shape)?,
            source: from.within(source, source_dtype)?,
            from: Runs::new(from, shape)?,
            shape,
        };
        // SAFETY: our caller's promise, and the lengths were checked.
        unsafe { self.launch(kernel, shape.threads(dtype), &parameters) }
    }
}
