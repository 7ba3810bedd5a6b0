//! Owned memory: a device's, and the host's that devices can copy without the CPU.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;

use super::driver::call;
use super::{Gpu, Result, Span};

/// Keeps other threads from freeing memory or unloading kernels, until the guard is dropped.
///
/// A free may wait for all work on a device while it keeps other threads from launching any. If a
/// collective had reached only some of its GPUs by then, neither would end. So hold this while one
/// is launched, and drop no memory and no [`Gpu`] meanwhile.
pub fn exclude_frees() -> MutexGuard<'static, ()> {
    static FREEING: Mutex<()> = Mutex::new(());
    FREEING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory of a device. Dropping it waits for its [`Gpu`]'s stream, and the driver may then wait for
/// every other stream of the device.
#[derive(Debug)]
pub struct DeviceMemory {
    gpu: Gpu,
    span: Span,
}

/// Page-locked host memory, which every device can copy from and to while the CPU does other work.
/// Dropping it waits for its [`Gpu`]'s stream, and the driver may then wait for every device.
#[derive(Debug)]
pub struct HostMemory {
    gpu: Gpu,
    data: *mut u8,
    len: usize,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl Gpu {
    /// Allocates `len` bytes of the device, which hold anything and are aligned for every kernel.
    pub fn alloc(&self, len: usize) -> Result<DeviceMemory> {
        let mut address = 0;
        if len > 0 {
            self.entered(|| {
                // SAFETY: the pointer is to a local.
                unsafe { call!(cuMemAlloc_v2(&mut address, len)) }
                    .map_err(|error| error.within(format!("cannot allocate {len} bytes")))
            })?;
        }
        Ok(DeviceMemory { gpu: self.clone(), span: Span { address, len } })
    }

    /// Allocates `len` page-locked bytes of the host, all zero and aligned for every dtype.
    pub fn alloc_host(&self, len: usize) -> Result<HostMemory> {
        let mut data = ptr::dangling_mut::<u128>().cast();
        if len > 0 {
            self.entered(|| {
                // SAFETY: the pointer is to a local.
                unsafe { call!(cuMemHostAlloc(&mut data, len, CU_MEMHOSTALLOC_PORTABLE)) }
                    .map_err(|error| error.within(format!("cannot pin {len} bytes of the host")))
            })?;
        }
        let data = data.cast::<u8>();
        // SAFETY: the bytes were just allocated. A slice of them needs them initialised.
        unsafe { data.write_bytes(0, len) };
        Ok(HostMemory { gpu: self.clone(), data, len })
    }
}

impl DeviceMemory {
    /// All of the memory.
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if !self.span.is_empty() {
            let _ = self.gpu.synchronize();
            let _alone = exclude_frees();
            // SAFETY: the memory is ours, and whoever queued work on it elsewhere has waited.
            let _ = self.gpu.entered(|| unsafe { call!(cuMemFree_v2(self.span.address)) });
        }
    }
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: we own `len` initialised bytes.
        unsafe { slice::from_raw_parts(self.data, self.len) }
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: we own `len` initialised bytes, and are borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.data, self.len) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if self.len > 0 {
            let _ = self.gpu.synchronize();
            let _alone = exclude_frees();
            // SAFETY: the memory is ours, and whoever queued work on it elsewhere has waited.
            let _ = self.gpu.entered(|| unsafe { call!(cuMemFreeHost(self.data.cast())) });
        }
    }
}
