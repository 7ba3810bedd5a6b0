//! The memory of a link's ring.

use std::io;
use std::os::fd::AsFd;

use rdma_sys::{ibv_access_flags as Access, *};

use super::adapter::{Adapter, MemoryRegion};
use super::library::Owned;
use crate::memory::{Mapping, shared_file};

/// Bytes that are mapped twice in a row, so that no span wraps for the CPU. Only the first mapping
/// is registered, since the lock limit would count both.
pub(super) struct RegisteredRing {
    /// Without one, any peer that guessed the region's key could write to it.
    pub window: Option<Owned<ibv_mw>>,
    pub region: MemoryRegion,
    mapping: Mapping,
    size: usize,
    /// The `lkey` of an outgoing ring, or the `rkey` by which the peer writes to an incoming one.
    pub key: u32,
}

impl RegisteredRing {
    pub fn outgoing(adapter: &Adapter, size: usize) -> io::Result<RegisteredRing> {
        RegisteredRing::new(adapter, size, Access::IBV_ACCESS_LOCAL_WRITE)
    }

    /// If it has a window, the peer can write to it only once that is bound.
    pub fn incoming(adapter: &Adapter, size: usize) -> io::Result<RegisteredRing> {
        let own = Access::IBV_ACCESS_LOCAL_WRITE;
        if adapter.limits.device_cap_flags & ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0
            != 0
        {
            let ring = RegisteredRing::new(adapter, size, own | Access::IBV_ACCESS_MW_BIND)?;
            // SAFETY: the window is new, and is dropped before the region, which keeps the domain.
            unsafe {
                let made = ibv_alloc_mw(adapter.domain.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2);
                if let Some(Ok(window)) =
                    made.map(|made| Owned::new("", made, close, &adapter.fork))
                {
                    let key = ibv_inc_rkey((*window.as_ptr()).rkey);
                    return Ok(RegisteredRing { window: Some(window), key, ..ring });
                }
            }
        }
        let ring = RegisteredRing::new(adapter, size, own | Access::IBV_ACCESS_REMOTE_WRITE)?;
        Ok(RegisteredRing { key: ring.region.keys().1, ..ring })
    }

    fn new(adapter: &Adapter, size: usize, access: Access) -> io::Result<RegisteredRing> {
        let file = shared_file("rowire-ring", size)?;
        let mut mapping = Mapping::reserve(2 * size)?;
        mapping.map(0, file.as_fd(), 0, size, true)?;
        mapping.map(size, file.as_fd(), 0, size, true)?;
        mapping.populate()?;
        let start = mapping.as_ptr() as u64;
        // SAFETY: the mapping is ours, outlives the region, and is only ever read as plain bytes.
        let region = unsafe { adapter.region(&(start..start + size as u64), access) }?;
        Ok(RegisteredRing { window: None, key: region.keys().0, region, mapping, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn address(&self) -> u64 {
        self.mapping.as_ptr() as u64
    }

    pub fn span(&self, offset: usize, len: usize) -> *mut [u8] {
        assert!(offset < self.size && len <= self.size);
        std::ptr::slice_from_raw_parts_mut(self.mapping.as_ptr().wrapping_add(offset), len)
    }
}

unsafe extern "C" fn close(window: *mut ibv_mw) -> i32 {
    // SAFETY: `Owned` calls this once, with its window.
    unsafe { ibv_dealloc_mw(window) }
}
