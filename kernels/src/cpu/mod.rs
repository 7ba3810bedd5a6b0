//! Kernels for host memory.
//!
//! Each is a plain loop that the compiler vectorises once for every instruction set in
//! `vectorized`. Rust never fuses or reorders floating-point operations, so all versions give the
//! same bits.

mod copy;
mod fill;
mod ids;
mod merge;
mod number;
mod sum;
mod update;

use bytemuck::Pod;
pub use copy::{Cache, copy, gather, scatter};
pub use fill::fill;
pub use ids::{BadId, read_ids};
pub use merge::{Groups, merge};
pub use sum::{add, divide, narrow, sum};
pub use update::{Weights, step};

/// Runs `body` as compiled for the best vector instructions of this CPU. Only code that is
/// inlined into `body` gains, hence the `#[inline(always)]` on kernels' closures and helpers.
#[multiversion::multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+f16c",
    "x86_64+avx2+f16c",
    "aarch64+neon",
))]
fn vectorized<R, F: FnOnce() -> R>(body: F) -> R {
    body()
}

/// `bytes` as `T`s. An empty slice may have any address, as `&[]` does.
#[inline(always)]
fn elements<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

#[inline(always)]
fn elements_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

const CACHE_LINE: usize = 64;

/// How many rows ahead to prefetch, so that about 32 cache lines are on their way.
#[inline(always)]
fn lookahead(row_bytes: usize) -> usize {
    (32 / row_bytes.div_ceil(CACHE_LINE).max(1)).max(2)
}

/// Starts loading the head of `array[run]`; the hardware follows a longer run by itself.
#[inline(always)]
fn prefetch<T>(array: &[T], run: std::ops::Range<usize>) {
    let start = array.as_ptr().wrapping_add(run.start).cast::<u8>();
    for offset in (0..(run.len() * size_of::<T>()).min(1024)).step_by(CACHE_LINE) {
        let line = start.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint that never faults, and SSE is part of x86-64.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch is a hint that never faults.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly));
        }
    }
}
