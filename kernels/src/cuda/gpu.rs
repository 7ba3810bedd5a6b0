//! A device's context, and a stream on it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::{CUcontext, CUdevice, CUresult, CUstream, CUstream_flags};

use super::Result;
use super::devices::device;
use super::driver::call;
use super::launch::Kernels;
use crate::Context;

/// A stream of our own on a device's primary context, which is the one that frameworks use.
///
/// Clones share the stream; opening the device again makes another. No method changes the calling
/// thread's current context.
#[derive(Clone)]
pub struct Gpu(pub(super) Arc<GpuHandles>);

/// The driver's objects behind a [`Gpu`] and its clones.
pub(super) struct GpuHandles {
    ordinal: u32,
    pub(super) device: CUdevice,
    pub(super) context: CUcontext,
    /// Null only while opening.
    pub(super) stream: CUstream,
    pub(super) kernels: Kernels,
}

// SAFETY: the driver's handles belong to no thread.
unsafe impl Send for GpuHandles {}
// SAFETY: the driver locks what its handles refer to.
unsafe impl Sync for GpuHandles {}

impl Gpu {
    /// Opens the device with this ordinal, and loads the kernels onto it.
    pub fn open(ordinal: u32) -> Result<Gpu> {
        match GpuHandles::new(ordinal) {
            Ok(handles) => Ok(Gpu(Arc::new(handles))),
            Err(error) => Err(error.within(format!("cannot open {}", Context::Cuda(ordinal)))),
        }
    }

    /// The device's ordinal.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal
    }

    /// Our stream's handle, as DLPack and NCCL take it.
    pub fn stream(&self) -> usize {
        self.0.stream.expose_provenance()
    }

    /// Makes the device's context current on this thread, until the guard is dropped.
    pub fn enter(&self) -> Result<Entered<'_>> {
        self.0.enter().map_err(|error| error.within(self))
    }

    /// Waits for the work on our stream, and for no other.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as we do.
        self.entered(|| unsafe { call!(cuStreamSynchronize(self.0.stream)) })
    }

    /// Lets this device reach the memory of `peer` directly, and says whether it can. Copies
    /// between the two work either way, but otherwise pass through the host.
    pub fn enable_peer(&self, peer: &Gpu) -> Result<bool> {
        if self.ordinal() == peer.ordinal() {
            return Ok(true);
        }
        self.entered(|| {
            let mut possible = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuDeviceCanAccessPeer(&mut possible, self.0.device, peer.0.device)) }?;
            if possible == 0 {
                return Ok(false);
            }
            // SAFETY: `peer` keeps its context alive.
            match unsafe { call!(cuCtxEnablePeerAccess(peer.0.context, 0)) } {
                Err(error) if error.is(CUresult::CUDA_ERROR_TOO_MANY_PEERS) => Ok(false),
                Err(error) if error.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
                    Ok(true)
                }
                result => result.map(|()| true),
            }
        })
    }

    /// Runs `body` in the device's context, and names the device in its error.
    pub(super) fn entered<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        body().map_err(|error| error.within(self))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Context::Cuda(self.ordinal()).fmt(f)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} on stream {:#x}", self.stream())
    }
}

impl GpuHandles {
    fn new(ordinal: u32) -> Result<GpuHandles> {
        let device = device(ordinal)?;
        let mut context = ptr::null_mut();
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        // From here on, `Drop` undoes as much as was done.
        let mut handles =
            GpuHandles { ordinal, device, context, stream, kernels: Kernels::default() };
        // SAFETY: `handles` retains the context, and is dropped after the guard.
        let _entered = unsafe { Entered::push(context) }?;
        // A blocking stream would wait for, and hold up, the framework's default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut stream, flags)) }?;
        handles.stream = stream;
        handles.kernels = Kernels::load()?;
        Ok(handles)
    }

    fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: the guard borrows us, and we retain the context.
        unsafe { Entered::push(self.context) }
    }
}

impl Drop for GpuHandles {
    fn drop(&mut self) {
        let kernels = std::mem::take(&mut self.kernels);
        // SAFETY: nothing else holds these handles, and no kernel outlasts the wait. A failure
        // means that the context is broken or the process is ending: there is nothing to free.
        unsafe {
            if !self.stream.is_null()
                && let Ok(_entered) = self.enter()
            {
                let _ = call!(cuStreamSynchronize(self.stream));
                let _ = call!(cuStreamDestroy_v2(self.stream));
                kernels.unload();
            }
            let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}

/// Keeps a device's context current on this thread, and then restores the one before.
#[must_use = "the context is current only while the guard lives"]
pub struct Entered<'a>(PhantomData<(&'a Gpu, *mut ())>);

impl Entered<'_> {
    /// # Safety
    ///
    /// `context` must outlive the guard.
    unsafe fn push(context: CUcontext) -> Result<Self> {
        // SAFETY: our caller's promise.
        unsafe { call!(cuCtxPushCurrent_v2(context)) }.map(|()| Entered(PhantomData))
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the guard cannot leave the thread that pushed.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut popped)) };
    }
}
