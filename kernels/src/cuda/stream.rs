//! Streams that others own.

use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::CUstream;

/// `CU_STREAM_LEGACY`.
const LEGACY_HANDLE: usize = 1;

/// A framework's stream, borrowed for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct CudaStream<'a> {
    handle: usize,
    owner: PhantomData<&'a ()>,
}

impl<'a> CudaStream<'a> {
    /// The legacy default stream, which every context has.
    pub const LEGACY: CudaStream<'static> = CudaStream { handle: 0, owner: PhantomData };

    /// The stream with this `CUstream` handle. 0 and 1 mean the legacy default stream, and 2 the
    /// default stream of whichever thread uses it.
    ///
    /// # Safety
    ///
    /// Any other handle must be that of a stream which exists whenever the result is used.
    pub unsafe fn from_raw(handle: usize) -> CudaStream<'a> {
        CudaStream { handle, owner: PhantomData }
    }

    /// The handle that it was made from.
    pub fn handle(self) -> usize {
        self.handle
    }

    /// The handle for the driver, which says "legacy" outright and does not leave that to null.
    pub(super) fn as_ptr(self) -> CUstream {
        ptr::with_exposed_provenance_mut(self.handle.max(LEGACY_HANDLE))
    }
}
