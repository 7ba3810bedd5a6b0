//! The pinned slots through which chunks cross PCIe.

use std::collections::VecDeque;
use std::sync::Mutex;

use rowire_kernels::cuda::{HostMemory, Result};
use smallvec::SmallVec;

use super::lock;
use super::pool::{Device, Mark, all_passed};

/// The largest chunk: a whole row of 16-bit floats, summed as `float32`.
const SLOT: usize = 512 << 10;
const SLOTS: usize = 32;

pub(super) struct Slot {
    pub memory: HostMemory,
    /// When these are done, so are the copies that use it.
    pub marks: SmallVec<[Mark; 2]>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        for mark in &self.marks {
            // A GPU that has failed copies no more.
            mark.wait().ok();
        }
    }
}

/// Slots come back in the order of their use, so the oldest is the first to be free.
#[derive(Default)]
pub(super) struct Ring(Mutex<Option<VecDeque<Slot>>>);

impl Ring {
    /// Allocates the slots, once. Afterwards nothing about the ring can run out of memory.
    pub fn prepare(&self, device: &Device) -> Result<()> {
        let mut slots = lock(&self.0);
        if slots.is_none() {
            let slot =
                |_| Ok(Slot { memory: device.gpu.alloc_host(SLOT)?, marks: SmallVec::new() });
            *slots = Some((0..SLOTS).map(slot).collect::<Result<_>>()?);
        }
        Ok(())
    }

    /// A slot that no GPU is using, if there is one.
    pub fn take(&self) -> Result<Option<Slot>> {
        let mut slots = lock(&self.0);
        let Some(slots) = slots.as_mut() else { return Ok(None) };
        let Some(oldest) = slots.front_mut() else { return Ok(None) };
        if !all_passed(&oldest.marks)? {
            return Ok(None);
        }
        oldest.marks.clear();
        Ok(slots.pop_front())
    }

    /// Takes a slot back, even while copies still use it. One that is idle is still in the cache,
    /// and goes first.
    pub fn give(&self, slot: Slot) {
        let mut slots = lock(&self.0);
        let slots = slots.get_or_insert_default();
        if slot.marks.is_empty() { slots.push_front(slot) } else { slots.push_back(slot) }
    }
}
