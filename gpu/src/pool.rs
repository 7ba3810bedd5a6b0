//! One GPU, with its spare memory and events: the steady state asks the driver for neither.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use rowire_kernels::cuda::{
    CudaEvent, CudaStream, DeviceMemory, Gpu, HostMemory, Result, Visibility,
};

use super::direct::RegistrationCache;
use super::lock;
use super::spare::{Spare, block_size};

/// The idle memory that is kept from the framework for each GPU, unless more was in use at once.
const KEPT: usize = 1 << 30;
/// The same for pinned memory.
const KEPT_PINNED: usize = 64 << 20;
/// Holds the largest chunk with its ids, and the copies that any rule makes of it.
const WORKSPACE: usize = 4 << 20;

pub(super) struct GpuDevice {
    pub gpu: Gpu,
    /// Dropped before the memory that it may have registered.
    pub registry: Arc<RegistrationCache>,
    pub visibility: Visibility,
    /// The names of the NICs that may reach it.
    pub nearest: OnceLock<Vec<String>>,
    spare: Mutex<Spare<DeviceMemory>>,
    pinned: Mutex<Spare<HostMemory>>,
    spare_events: Mutex<Vec<CudaEvent>>,
    workspace: Mutex<Weak<Mutex<DeviceMemory>>>,
}

impl GpuDevice {
    pub fn open(ordinal: u32) -> Result<Arc<GpuDevice>> {
        let gpu = Gpu::open(ordinal)?;
        Ok(Arc::new(GpuDevice {
            registry: RegistrationCache::new(gpu.clone()),
            visibility: gpu.visibility().unwrap_or(Visibility::Unknown),
            gpu,
            nearest: OnceLock::new(),
            spare: Mutex::new(Spare::new(KEPT)),
            pinned: Mutex::new(Spare::new(KEPT_PINNED)),
            spare_events: Mutex::default(),
            workspace: Mutex::default(),
        }))
    }

    pub fn ordinal(&self) -> u32 {
        self.gpu.ordinal()
    }

    /// At least `len` bytes.
    pub fn take(&self, len: usize) -> Result<DeviceMemory> {
        take(&self.spare, len, |size| self.alloc(size))
    }

    /// At least `len` pinned bytes of the host.
    pub fn take_pinned(&self, len: usize) -> Result<HostMemory> {
        take(&self.pinned, len, |size| self.gpu.alloc_host(size))
    }

    /// Exactly `len` bytes, which are freed when dropped and never kept as a spare.
    pub fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        allocate(&self.spare, || self.alloc(len))
    }

    /// If memory runs out, drops the registrations that still hold freed memory, and tries again.
    fn alloc(&self, len: usize) -> Result<DeviceMemory> {
        match self.gpu.alloc(len) {
            Err(error) if error.is_out_of_memory() && self.registry.sweep() => self.gpu.alloc(len),
            result => result,
        }
    }

    /// The scratch memory that the slices on this GPU share. It is freed with the last of them.
    pub fn workspace(&self) -> Result<Arc<Mutex<DeviceMemory>>> {
        let mut shared = lock(&self.workspace);
        if let Some(workspace) = shared.upgrade() {
            return Ok(workspace);
        }
        let workspace = Arc::new(Mutex::new(self.allocate(WORKSPACE)?));
        *shared = Arc::downgrade(&workspace);
        Ok(workspace)
    }

    /// Takes back memory from [`GpuDevice::take`] that no stream uses any more.
    pub fn give(&self, memory: DeviceMemory) {
        let _evicted = lock(&self.spare).give(memory.span().len, memory);
    }

    /// The same for [`GpuDevice::take_pinned`].
    pub fn give_pinned(&self, memory: HostMemory) {
        let _evicted = lock(&self.pinned).give(memory.len(), memory);
    }

    /// Has our stream wait for what is now queued on the caller's.
    pub fn follow(&self, stream: CudaStream<'_>) -> Result<()> {
        let event = self.event()?;
        self.gpu.follow(stream, &event)?;
        lock(&self.spare_events).push(event);
        Ok(())
    }

    /// Records an event after what is now queued on our stream.
    pub fn record_event(self: &Arc<GpuDevice>) -> Result<RecordedEvent> {
        let event = self.event()?;
        self.gpu.record(&event)?;
        Ok(RecordedEvent { device: self.clone(), event: Some(event) })
    }

    fn event(&self) -> Result<CudaEvent> {
        let spare = lock(&self.spare_events).pop();
        spare.map_or_else(|| self.gpu.event(), Ok)
    }
}

/// A spare block for `len` bytes, or else a `new` one.
fn take<T>(spare: &Mutex<Spare<T>>, len: usize, new: impl Fn(usize) -> Result<T>) -> Result<T> {
    let size = block_size(len);
    if let Some(block) = lock(spare).take(size) {
        return Ok(block);
    }
    let block = allocate(spare, || new(size))?;
    lock(spare).count(size);
    Ok(block)
}

/// Tries `new` again if it runs out of memory and there are spare blocks to free.
fn allocate<T>(spare: &Mutex<Spare<T>>, new: impl Fn() -> Result<T>) -> Result<T> {
    new().or_else(|error| {
        let idle = if error.is_out_of_memory() { lock(spare).evict(0) } else { Vec::new() };
        if idle.is_empty() {
            return Err(error);
        }
        drop(idle);
        new()
    })
}

/// An event that was recorded on a GPU's stream. It returns to that GPU's spare events on drop.
pub(super) struct RecordedEvent {
    device: Arc<GpuDevice>,
    /// `None` only during the drop.
    event: Option<CudaEvent>,
}

impl RecordedEvent {
    pub fn is_done(&self) -> Result<bool> {
        self.event.as_ref().map_or(Ok(true), CudaEvent::is_done)
    }

    pub fn wait(&self) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), CudaEvent::synchronize)
    }

    /// Has another GPU's stream wait for this event.
    pub fn make_wait(&self, other: &GpuDevice) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), |event| other.gpu.wait(event))
    }
}

impl Drop for RecordedEvent {
    fn drop(&mut self) {
        lock(&self.device.spare_events).extend(self.event.take());
    }
}

pub(super) fn all_done(events: &[RecordedEvent]) -> Result<bool> {
    for event in events {
        if !event.is_done()? {
            return Ok(false);
        }
    }
    Ok(true)
}
