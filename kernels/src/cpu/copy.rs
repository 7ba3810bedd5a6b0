//! Gathering, scattering and copying rows.

use super::{CACHE_LINE, lookahead, prefetch, vectorized};
use crate::{DType, Pick};

/// What a copy does to the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    /// The bytes will be read soon.
    Keep,
    /// The destination is too large to stay cached: write past the cache, which also saves
    /// reading the old contents.
    Bypass,
}

/// Packs the `from` part of `source` into `packed`.
pub fn gather(dtype: DType, packed: &mut [u8], source: &[u8], from: Pick<'_>) {
    copy(dtype, packed, Pick::span(0..from.len()), source, from, Cache::Keep);
}

/// Unpacks `packed` into the `to` part of `target`. Of repeated rows, the last wins.
pub fn scatter(dtype: DType, target: &mut [u8], to: Pick<'_>, packed: &[u8]) {
    copy(dtype, target, to, packed, Pick::span(0..to.len()), Cache::Keep);
}

/// Copies the `from` part of `source` to the `to` part of `target`. Both have as many elements,
/// and as many rows unless one is a span.
pub fn copy(
    dtype: DType,
    target: &mut [u8],
    to: Pick<'_>,
    source: &[u8],
    from: Pick<'_>,
    cache: Cache,
) {
    assert_eq!(to.len(), from.len());
    let runs = if from.rows.is_some() { from } else { to };
    let (count, width) = (runs.count(), runs.width * dtype.size());
    let (to, from) = (Side::new(to, dtype, width), Side::new(from, dtype, width));
    let job = Job { target, to, source, from, count };
    vectorized(
        #[inline(always)]
        || match width {
            // A width that the compiler knows becomes a move or two, in place of a call.
            4 => job.run(4, <[u8]>::copy_from_slice),
            8 => job.run(8, <[u8]>::copy_from_slice),
            16 => job.run(16, <[u8]>::copy_from_slice),
            32 => job.run(32, <[u8]>::copy_from_slice),
            64 => job.run(64, <[u8]>::copy_from_slice),
            128 => job.run(128, <[u8]>::copy_from_slice),
            _ if cache == Cache::Bypass && job.can_stream(width) => {
                job.run(width, stream);
                finish_streaming();
            }
            _ => job.run(width, <[u8]>::copy_from_slice),
        },
    );
}

/// Where the runs of one side of a copy start, in bytes.
#[derive(Clone, Copy)]
struct Side<'a> {
    rows: Option<&'a [u64]>,
    stride: usize,
    start: usize,
}

impl<'a> Side<'a> {
    fn new(pick: Pick<'a>, dtype: DType, run_bytes: usize) -> Side<'a> {
        let stride = if pick.rows.is_some() { pick.stride * dtype.size() } else { run_bytes };
        Side { rows: pick.rows, stride, start: pick.start * dtype.size() }
    }

    #[inline(always)]
    fn run(self, index: usize, width: usize) -> std::ops::Range<usize> {
        let start = self.start + self.rows.map_or(index, |rows| rows[index] as usize) * self.stride;
        start..start + width
    }
}

struct Job<'a> {
    target: &'a mut [u8],
    to: Side<'a>,
    source: &'a [u8],
    from: Side<'a>,
    count: usize,
}

impl Job<'_> {
    #[inline(always)]
    fn run(self, width: usize, copy_run: impl Fn(&mut [u8], &[u8])) {
        let Job { target, to, source, from, count } = self;
        let ahead = lookahead(width);
        for index in 0..count {
            if index + ahead < count {
                if from.rows.is_some() {
                    prefetch(source, from.run(index + ahead, width));
                }
                if to.rows.is_some() {
                    prefetch(target, to.run(index + ahead, width));
                }
            }
            copy_run(&mut target[to.run(index, width)], &source[from.run(index, width)]);
        }
    }

    /// Streaming pays only when it fills whole cache lines, one after another.
    #[inline(always)]
    fn can_stream(&self, width: usize) -> bool {
        let aligned = (self.target.as_ptr().addr() + self.to.start) | width;
        self.to.rows.is_none() && (width >= 64 * CACHE_LINE || aligned.is_multiple_of(16))
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_stream_si128};

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(target);
    let (source_head, source) = source.split_at(head.len());
    let (source_body, source_tail) = source.split_at(size_of_val(body));
    for (to, from) in body.iter_mut().zip(source_body.chunks_exact(16)) {
        // SAFETY: `to` is aligned and writable, and `finish_streaming` runs before any other
        // access to it.
        unsafe { _mm_stream_si128(to, bytemuck::pod_read_unaligned(from)) }
    }
    if !(head.is_empty() && tail.is_empty()) {
        head.copy_from_slice(source_head);
        tail.copy_from_slice(source_tail);
    }
}

/// Arm cores notice long runs of stores, and bypass the cache by themselves.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn stream(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}

#[inline(always)]
fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
