//! Gathering, scattering and copying rows.

use super::{CACHE_LINE, lookahead, prefetch, vectorized, with_width};
use crate::{DType, Pick};

/// Shorter runs are copied faster through the cache, however large their destination.
const STREAMED: usize = 8 << 10;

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
    Copying::new(dtype, target, to, source, from).run(cache);
}

/// A [`copy`] that is still to be made, and that threads can share.
pub struct Copying<'a> {
    target: &'a mut [u8],
    to: Side<'a>,
    source: &'a [u8],
    from: Side<'a>,
    /// The runs, and the bytes of each.
    count: usize,
    width: usize,
}

impl<'a> Copying<'a> {
    /// See [`copy`].
    pub fn new(
        dtype: DType,
        target: &'a mut [u8],
        to: Pick<'a>,
        source: &'a [u8],
        from: Pick<'a>,
    ) -> Copying<'a> {
        assert_eq!(to.len(), from.len());
        let runs = if from.rows.is_some() { from } else { to };
        let (count, width) = (runs.count(), runs.width * dtype.size());
        let (to, from) = (Side::new(to, dtype, width), Side::new(from, dtype, width));
        Copying { target, to, source, from, count, width }
    }

    /// Cuts it into copies of about so many `bytes`. The target's rows must ascend.
    pub fn pieces(self, bytes: usize) -> impl Iterator<Item = Copying<'a>> + Send {
        let mut rest = Some(self);
        std::iter::from_fn(move || {
            let piece;
            (piece, rest) = rest.take()?.split(bytes);
            Some(piece)
        })
    }

    fn split(self, bytes: usize) -> (Copying<'a>, Option<Copying<'a>>) {
        let Copying { source, count, width, .. } = self;
        if count * width <= bytes {
            return (self, None);
        }
        // Several runs are parted between two of them, and a single one within itself.
        let (runs, within) = if count > 1 { ((bytes / width).max(1), 0) } else { (0, bytes) };
        let (mut to, from) = (self.to.after(runs, within), self.from.after(runs, within));
        let (front, target) = self.target.split_at_mut(to.run(0, 0).start);
        to.start = to.start.wrapping_sub(front.len());
        let back = Copying { target, to, source, from, count: count - runs, width: width - within };
        let (count, width) = if count > 1 { (runs, width) } else { (1, within) };
        (Copying { target: front, count, width, ..self }, Some(back))
    }

    /// Makes the copy.
    pub fn run(self, cache: Cache) {
        vectorized(
            #[inline(always)]
            || match self.width {
                width @ STREAMED.. if cache == Cache::Bypass => self.each_run(width, stream),
                width => with_width!(width, |width| self.each_run(width, <[u8]>::copy_from_slice)),
            },
        );
    }

    #[inline(always)]
    fn each_run(self, width: usize, copy_run: impl Fn(&mut [u8], &[u8])) {
        let Copying { target, to, source, from, count, .. } = self;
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
}

/// Where the runs of one side of a copy start, in bytes.
#[derive(Clone, Copy)]
struct Side<'a> {
    rows: Option<&'a [u64]>,
    stride: usize,
    /// It wraps below zero where the array's front has been cut off.
    start: usize,
}

impl<'a> Side<'a> {
    fn new(pick: Pick<'a>, dtype: DType, run_bytes: usize) -> Side<'a> {
        let stride = if pick.rows.is_some() { pick.stride * dtype.size() } else { run_bytes };
        Side { rows: pick.rows, stride, start: pick.start * dtype.size() }
    }

    /// Without its first `runs`, and the first `bytes` of the others.
    fn after(self, runs: usize, bytes: usize) -> Side<'a> {
        let skipped = if self.rows.is_some() { bytes } else { runs * self.stride + bytes };
        let (rows, start) = (self.rows.map(|rows| &rows[runs..]), self.start.wrapping_add(skipped));
        Side { rows, start, ..self }
    }

    #[inline(always)]
    fn run(self, index: usize, width: usize) -> std::ops::Range<usize> {
        let row = self.rows.map_or(index, |rows| rows[index] as usize);
        let start = self.start.wrapping_add(row * self.stride);
        start..start + width
    }
}

#[cfg(target_arch = "x86_64")]
fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    #[target_feature(enable = "avx")]
    fn lines(target: &mut [[__m256i; 2]], source: &[u8]) {
        for (to, from) in target.as_flattened_mut().iter_mut().zip(source.as_chunks::<32>().0) {
            // SAFETY: `to` is aligned and writable, and the fence comes before any other access.
            unsafe { _mm256_stream_si256(to, bytemuck::cast(*from)) }
        }
        _mm_sfence();
    }

    if !is_x86_feature_detected!("avx") {
        return target.copy_from_slice(source);
    }
    // A line that is streamed only in part costs far more than it saves.
    let start = target.as_ptr().addr().wrapping_neg() % CACHE_LINE;
    let end = start + (target.len() - start) / CACHE_LINE * CACHE_LINE;
    target[..start].copy_from_slice(&source[..start]);
    // SAFETY: the CPU has AVX.
    unsafe { lines(bytemuck::cast_slice_mut(&mut target[start..end]), &source[start..end]) };
    target[end..].copy_from_slice(&source[end..]);
}

/// Arm cores notice long runs of stores, and bypass the cache by themselves.
#[cfg(not(target_arch = "x86_64"))]
fn stream(target: &mut [u8], source: &[u8]) {
    target.copy_from_slice(source);
}
