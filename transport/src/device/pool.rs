//! One GPU, with its spare memory and events: the steady state asks the driver for neither.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use rowire_kernels::cuda::{DeviceMemory, Event, Gpu, Result};

use super::lock;

/// The idle memory that is kept from the framework, for each GPU.
const KEPT: usize = 1 << 30;
/// Holds the largest chunk with its ids, and the copies that any rule makes of it.
const WORKSPACE: usize = 4 << 20;

pub(super) struct Device {
    pub gpu: Gpu,
    /// By size, and the total.
    spare: Mutex<(BTreeMap<usize, Vec<DeviceMemory>>, usize)>,
    events: Mutex<Vec<Event>>,
    workspace: Mutex<Weak<Mutex<DeviceMemory>>>,
}

impl Device {
    pub fn open(ordinal: u32) -> Result<Arc<Device>> {
        Ok(Arc::new(Device {
            gpu: Gpu::open(ordinal)?,
            spare: Mutex::default(),
            events: Mutex::default(),
            workspace: Mutex::default(),
        }))
    }

    pub fn ordinal(&self) -> u32 {
        self.gpu.ordinal()
    }

    /// At least `len` bytes. Sizes are rounded up by at most a quarter, so that like ones share.
    pub fn take(&self, len: usize) -> Result<DeviceMemory> {
        let size = len.max(4096).next_multiple_of(len.max(4096).next_power_of_two() / 8);
        let (spare, total) = &mut *lock(&self.spare);
        match spare.get_mut(&size).and_then(Vec::pop) {
            Some(memory) => {
                *total -= size;
                Ok(memory)
            }
            None => self.allocate_from(size, spare, total),
        }
    }

    /// Exactly `len` bytes, that will not come back.
    pub fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        let (spare, total) = &mut *lock(&self.spare);
        self.allocate_from(len, spare, total)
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

    fn allocate_from(
        &self,
        len: usize,
        spare: &mut BTreeMap<usize, Vec<DeviceMemory>>,
        total: &mut usize,
    ) -> Result<DeviceMemory> {
        match self.gpu.alloc(len) {
            Err(error) if error.is_out_of_memory() && std::mem::take(total) > 0 => {
                spare.clear();
                self.gpu.alloc(len)
            }
            other => other,
        }
    }

    /// Takes back memory from [`Device::take`] that no stream uses any more.
    pub fn give(&self, memory: DeviceMemory) {
        let ((spare, total), size) = (&mut *lock(&self.spare), memory.span().len);
        if *total + size <= KEPT {
            *total += size;
            spare.entry(size).or_default().push(memory);
        }
    }

    /// Has our stream wait for what is now queued on the caller's.
    pub fn follow(&self, stream: usize) -> Result<()> {
        let event = self.event()?;
        self.gpu.follow(stream, &event)?;
        lock(&self.events).push(event);
        Ok(())
    }

    /// Marks the end of what is now queued on our stream.
    pub fn mark(self: &Arc<Device>) -> Result<Mark> {
        let event = self.event()?;
        self.gpu.record(&event)?;
        Ok(Mark { device: self.clone(), event: Some(event) })
    }

    fn event(&self) -> Result<Event> {
        let spare = lock(&self.events).pop();
        spare.map_or_else(|| self.gpu.event(), Ok)
    }
}

/// A point in a GPU's stream.
pub(super) struct Mark {
    device: Arc<Device>,
    event: Option<Event>,
}

impl Mark {
    pub fn is_passed(&self) -> Result<bool> {
        self.event.as_ref().map_or(Ok(true), Event::is_done)
    }

    pub fn wait(&self) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), Event::synchronize)
    }

    /// Has another GPU's stream wait for this point.
    pub fn hold(&self, other: &Device) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), |event| other.gpu.wait(event))
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        lock(&self.device.events).extend(self.event.take());
    }
}

pub(super) fn all_passed(marks: &[Mark]) -> Result<bool> {
    marks.iter().try_fold(true, |passed, mark| Ok(passed && mark.is_passed()?))
}
