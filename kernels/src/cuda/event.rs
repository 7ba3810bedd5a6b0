//! Ordering work between streams, and learning when it is done.

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags};

use super::driver::call;
use super::{CudaStream, Gpu, Result};

/// A point in a stream of one device. Until it is first recorded, it counts as done.
#[derive(Debug)]
pub struct CudaEvent {
    gpu: Gpu,
    handle: CUevent,
}

// SAFETY: an event belongs to no thread.
unsafe impl Send for CudaEvent {}
// SAFETY: the driver locks it.
unsafe impl Sync for CudaEvent {}

impl Gpu {
    /// Makes an event that streams of this device can record.
    pub fn event(&self) -> Result<CudaEvent> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        self.entered(|| unsafe { call!(cuEventCreate(&mut handle, flags)) })?;
        Ok(CudaEvent { gpu: self.clone(), handle })
    }

    /// Moves `event`, which must be of this device, to the present end of our stream.
    pub fn record(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both handles are borrowed from their owners.
        self.entered(|| unsafe { call!(cuEventRecord(event.handle, self.0.stream)) })
    }

    /// Makes later work on our stream wait for the point where `event`, of any device, is now.
    pub fn wait(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both handles are borrowed from their owners.
        self.entered(|| unsafe { call!(cuStreamWaitEvent(self.0.stream, event.handle, 0)) })
    }

    /// Makes later work on our stream wait for all that is now on `stream`, by way of `event`.
    /// The driver refuses a stream of another device.
    pub fn follow(&self, stream: CudaStream<'_>, event: &CudaEvent) -> Result<()> {
        // SAFETY: all three handles are borrowed from their owners.
        self.entered(|| unsafe {
            call!(cuEventRecord(event.handle, stream.as_ptr()))?;
            call!(cuStreamWaitEvent(self.0.stream, event.handle, 0))
        })
    }
}

impl CudaEvent {
    /// Whether the stream has passed the event. Never blocks.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as we do.
        self.gpu.entered(|| unsafe { call!(cuEventQuery(self.handle) unless CUDA_ERROR_NOT_READY) })
    }

    /// Waits until the stream has passed the event.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as we do.
        self.gpu.entered(|| unsafe { call!(cuEventSynchronize(self.handle)) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver keeps what queued work still needs of it.
        let _ = self.gpu.entered(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}
