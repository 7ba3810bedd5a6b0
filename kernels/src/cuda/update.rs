//! Optimizers, each a single launch over the gradients, the weights and their state.

use super::error::ensure;
use super::launch::{PIECE, RunShape, Runs, number};
use super::{DeviceRows, Gpu, Result, Span};
use crate::{DType, Method, OptimizerSettings};

/// A row's squares are summed in this many interleaved parts, as on the CPU.
const PARTS: usize = 16;

#[repr(C)]
struct OptimizerStep<F> {
    arrays: OptimizerArrays,
    /// `Settings<F>`, as [`settings`] lists them.
    settings: [F; 10],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct OptimizerArrays {
    values: u64,
    /// Null where the optimizer keeps nothing.
    state: [u64; 2],
    gradients: u64,
    at: Runs,
    shape: RunShape,
    skipped: SkippedRows,
}

/// Both are null if no row is to be skipped.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SkippedRows {
    count: u64,
    marks: u64,
}

/// The bytes that [`Gpu::step`] needs as `skipped` for so many `rows`: a count, and a mark for each.
pub fn skipped_len(rows: usize) -> usize {
    size_of::<u64>() + rows
}

impl Gpu {
    /// Takes the `round`th step (from 1) on the `at` part of `values`, whose rows have `width`
    /// elements, with packed `gradients`. All arrays are of `float32`, or all of `float64`.
    ///
    /// `state` is as long as [`OptimizerSettings::state_lens`] says, but SGD keeps its momentum whenever
    /// `state[0]` is not empty. `at` must be whole rows if [`OptimizerSettings::needs_whole_rows`].
    ///
    /// Only an optimizer that skips rows uses `skipped`, which then has [`skipped_len`] bytes. Unless
    /// `at` is empty, the step leaves the number of those rows at its start, as a `u64`.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work).
    #[allow(
        clippy::too_many_arguments,
        reason = "as `cpu::step`, with `OptimizerArrays` spelled out"
    )]
    pub unsafe fn step(
        &self,
        dtype: DType,
        optimizer: &OptimizerSettings,
        round: u64,
        values: Span,
        state: [Span; 2],
        width: usize,
        at: DeviceRows,
        gradients: Span,
        skipped: Span,
    ) -> Result<()> {
        let supported = matches!(dtype, DType::F32 | DType::F64);
        ensure!(supported, "optimizers work in float32 and float64, not {dtype}");
        if at.is_empty() {
            return Ok(());
        }
        let shape =
            if optimizer.needs_whole_rows() { whole_rows(at, width)? } else { RunShape::of(at) };
        let mut threads = shape.threads(dtype);
        let kept = |index: usize| at.within(state[index], dtype);
        let (operation, state) = match optimizer.method {
            Method::Sgd { .. } if state[0].is_empty() => ("sgd", [0, 0]),
            Method::Sgd { .. } => ("momentum", [kept(0)?, 0]),
            Method::Adagrad { rowwise: false, .. } => ("adagrad", [kept(0)?, 0]),
            Method::Adam { .. } => ("adam", [kept(0)?, kept(1)?]),
            Method::Adagrad { rowwise: true, .. } => {
                threads = shape.count.saturating_mul(PARTS * dtype.size() / PIECE);
                ("rowwise", [state[0].holding(at.start / width + at.width / width, dtype)?, 0])
            }
        };
        let mut arrays = OptimizerArrays {
            values: at.within(values, dtype)?,
            state,
            gradients: gradients.holding(at.len(), dtype)?,
            at: Runs::new(at, shape)?,
            shape,
            skipped: SkippedRows::default(),
        };
        if optimizer.skip_nonfinite {
            skipped.holding(skipped_len(shape.count), DType::U8)?;
            let count = skipped.holding(1, DType::U64)?;
            arrays.skipped = SkippedRows { count, marks: count + size_of::<u64>() as u64 };
            // SAFETY: our caller's promise, and the lengths were checked.
            unsafe {
                self.zero(skipped)?;
                self.launch(("mark", number(dtype)), shape.threads(dtype), &arrays)?;
            }
        }
        let kernel = (operation, number(dtype));
        let settings = settings(optimizer, round);
        // SAFETY: our caller's promise, the lengths were checked, and the settings are of `dtype`.
        unsafe {
            if dtype == DType::F64 {
                self.launch(kernel, threads, &OptimizerStep { arrays, settings })
            } else {
                self.launch(
                    kernel,
                    threads,
                    &OptimizerStep { arrays, settings: settings.map(|x| x as f32) },
                )
            }
        }
    }
}

/// The shape of `at` as rows of `width` elements.
fn whole_rows(at: DeviceRows, width: usize) -> Result<RunShape> {
    let whole = match at.ids {
        Some(_) => (at.stride, at.start, at.width) == (width, 0, width),
        None => at.start.is_multiple_of(width) && at.width.is_multiple_of(width),
    };
    ensure!(whole, "this optimizer needs whole rows of {width} elements");
    Ok(RunShape { count: at.len() / width, width })
}

/// All that is the same for every element, worked out in `f64` just as the CPU does.
fn settings(optimizer: &OptimizerSettings, round: u64) -> [f64; 10] {
    let &OptimizerSettings { method, lr, grad_scale, clip, weight_decay, .. } = optimizer;
    let (mut rate, mut decay, mut keep) = (lr, weight_decay, 1.0);
    let (beta1, beta2, eps) = match method {
        Method::Sgd { momentum } => (momentum, 0.0, 0.0),
        Method::Adagrad { eps, .. } => (0.0, 0.0, eps),
        Method::Adam { beta1, beta2, eps, decoupled } => {
            let unbiased = |beta: f64| 1.0 - libm::pow(beta, round as f64);
            rate = lr * unbiased(beta2).sqrt() / unbiased(beta1);
            if decoupled {
                (decay, keep) = (0.0, 1.0 - lr * weight_decay);
            }
            (beta1, beta2, eps)
        }
    };
    [grad_scale, clip, decay, rate, keep, beta1, 1.0 - beta1, beta2, 1.0 - beta2, eps]
}
