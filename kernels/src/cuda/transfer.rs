//! Copies that need no kernel.

use super::driver::call;
use super::error::ensure;
use super::{Gpu, Result, Span};

impl Gpu {
    /// Copies from the host. Unless `from` is page-locked, the call may wait for the stream. Either
    /// way, it may be read as late as when the stream gets there.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work).
    pub unsafe fn upload(&self, to: Span, from: &[u8]) -> Result<()> {
        // SAFETY: our caller's promise, and both sides have `len` bytes.
        self.transfer(to.len, from.len(), |len| unsafe {
            call!(cuMemcpyHtoDAsync_v2(to.address, from.as_ptr().cast(), len, self.0.stream))
        })
    }

    /// Copies to the host. Unless `to` is page-locked, the call may wait for the stream.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work).
    pub unsafe fn download(&self, to: &mut [u8], from: Span) -> Result<()> {
        // SAFETY: our caller's promise, and both sides have `len` bytes.
        self.transfer(to.len(), from.len, |len| unsafe {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.address, len, self.0.stream))
        })
    }

    /// Copies to this device from that of `owner`, which may be the same. The copy is on our
    /// stream, and does not wait for that of `owner`.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work), but `from` is memory of `owner`. The two must
    /// not overlap.
    pub unsafe fn copy_from(&self, to: Span, owner: &Gpu, from: Span) -> Result<()> {
        let (ours, theirs) = (self.0.context, owner.0.context);
        let stream = self.0.stream;
        // SAFETY: our caller's promise, and both sides have `len` bytes.
        self.transfer(to.len, from.len, |len| unsafe {
            if ours == theirs {
                call!(cuMemcpyDtoDAsync_v2(to.address, from.address, len, stream))
            } else {
                call!(cuMemcpyPeerAsync(to.address, ours, from.address, theirs, len, stream))
            }
        })
    }

    /// Sets every byte to zero.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work).
    pub unsafe fn zero(&self, span: Span) -> Result<()> {
        // SAFETY: our caller's promise.
        self.transfer(span.len, span.len, |len| unsafe {
            call!(cuMemsetD8Async(span.address, 0, len, self.0.stream))
        })
    }

    /// Calls `queue` with the length of both sides, unless it is zero.
    fn transfer(
        &self,
        to: usize,
        from: usize,
        queue: impl FnOnce(usize) -> Result<()>,
    ) -> Result<()> {
        ensure!(to == from, "cannot copy {from} bytes to {to}");
        if to == 0 { Ok(()) } else { self.entered(|| queue(to)) }
    }
}
