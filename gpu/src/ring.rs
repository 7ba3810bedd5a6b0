//! The pinned slots through which chunks cross PCIe.

use std::collections::VecDeque;
use std::sync::Mutex;

use rowire_kernels::cuda::{HostMemory, Result};
use smallvec::SmallVec;

use super::lock;
use super::pool::{GpuDevice, RecordedEvent, all_done};

/// The largest chunk: a whole row of 16-bit floats, summed as `float32`.
const SLOT: usize = 512 << 10;
const SLOTS: usize = 32;

pub(super) struct StagingSlot {
    pub memory: HostMemory,
    /// When these are done, so are the copies that use it.
    pub events: SmallVec<[RecordedEvent; 2]>,
}

impl Drop for StagingSlot {
    fn drop(&mut self) {
        for event in &self.events {
            // A GPU that has failed copies no more.
            event.wait().ok();
        }
    }
}

/// Slots come back in the order of their use, so the oldest is the first to be free.
#[derive(Default)]
pub(super) struct StagingRing(Mutex<Option<VecDeque<StagingSlot>>>);

impl StagingRing {
    /// Allocates the slots, once. Afterwards nothing about the ring can run out of memory.
    pub fn prepare(&self, device: &GpuDevice) -> Result<()> {
        let mut slots = lock(&self.0);
        if slots.is_none() {
            let slot = |_| {
                Ok(StagingSlot { memory: device.gpu.alloc_host(SLOT)?, events: SmallVec::new() })
            };
            *slots = Some((0..SLOTS).map(slot).collect::<Result<_>>()?);
        }
        Ok(())
    }

    /// A slot that no GPU is using, if there is one.
    pub fn take(&self) -> Result<Option<StagingSlot>> {
        let mut slots = lock(&self.0);
        let Some(slots) = slots.as_mut() else { return Ok(None) };
        let Some(oldest) = slots.front_mut() else { return Ok(None) };
        if !all_done(&oldest.events)? {
            return Ok(None);
        }
        oldest.events.clear();
        Ok(slots.pop_front())
    }

    /// Takes a slot back, even while copies still use it. One that is idle is still in the cache,
    /// and goes first.
    pub fn give(&self, slot: StagingSlot) {
        let mut slots = lock(&self.0);
        let slots = slots.get_or_insert_default();
        if slot.events.is_empty() { slots.push_front(slot) } else { slots.push_back(slot) }
    }
}
