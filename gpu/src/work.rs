//! What one call has queued on GPUs, and the scratch memory that this needs.

use std::ops::Range;
use std::sync::Arc;

use rowire_kernels::cuda::{DeviceMemory, DeviceRows, Error, HostMemory, Result, Span};
use rowire_kernels::{Context, DType, Pick, Tensor};
use smallvec::SmallVec;

use super::Gpus;
use super::cliques::SharedClique;
use super::pool::{GpuDevice, RecordedEvent, all_done};
use crate::nccl::Clique;

/// Parts of an allocation start where the driver's own allocations would.
const ALIGN: usize = 256;
/// The most bytes of values that cross PCIe at once outside the rings.
const PIECE: usize = 4 << 20;

/// Bytes on a GPU. They hold their values once the work now queued on its stream is done.
#[derive(Clone)]
pub(super) struct DeviceBytes {
    pub device: Arc<GpuDevice>,
    pub span: Span,
}

impl DeviceBytes {
    pub fn slice(&self, bytes: Range<usize>) -> DeviceBytes {
        DeviceBytes { device: self.device.clone(), span: self.span.slice(bytes) }
    }

    pub fn is_on(&self, device: &GpuDevice) -> bool {
        self.device.ordinal() == device.ordinal()
    }
}

/// The parts of `pieces`, laid end to end, that hold `bytes`; each with its offset in `bytes`.
pub(super) fn overlap(
    pieces: &[DeviceBytes],
    bytes: Range<usize>,
) -> impl Iterator<Item = (usize, DeviceBytes)> {
    let mut next = 0;
    pieces.iter().filter_map(move |piece| {
        let at = next;
        next += piece.span.len;
        let (start, end) = (bytes.start.max(at), bytes.end.min(at + piece.span.len));
        (start < end).then(|| (start - bytes.start, piece.slice(start - at..end - at)))
    })
}

/// The copies, kernels and collectives that one call has queued, with their scratch memory.
///
/// Dropping it waits until the GPUs are done with them. So every [`DeviceBytes`] that it hands out stays
/// valid for all that is queued through it. That is what "placed by us" means in this crate.
pub(super) struct QueuedWork {
    pub gpus: Arc<Gpus>,
    /// The GPUs that were given work since `events` were recorded.
    unrecorded: SmallVec<[Arc<GpuDevice>; 4]>,
    events: SmallVec<[RecordedEvent; 4]>,
    scratch: SmallVec<[(Arc<GpuDevice>, DeviceMemory); 4]>,
    pinned: SmallVec<[(Arc<GpuDevice>, HostMemory); 2]>,
    /// What is left of the memory that was lent to it.
    lent: Option<DeviceBytes>,
    /// The clique that takes its collectives, until they are done.
    pub clique: Option<Arc<SharedClique>>,
}

impl QueuedWork {
    pub fn new(gpus: &Arc<Gpus>) -> QueuedWork {
        QueuedWork {
            gpus: gpus.clone(),
            unrecorded: SmallVec::new(),
            events: SmallVec::new(),
            scratch: SmallVec::new(),
            pinned: SmallVec::new(),
            lent: None,
            clique: None,
        }
    }

    /// Has scratch come from `memory`, as far as it fits.
    ///
    /// # Safety
    ///
    /// Nothing else may use or free the memory until `self` is dropped.
    pub unsafe fn lend(&mut self, memory: DeviceBytes) {
        self.lent = Some(memory);
    }

    /// The GPU, to queue work on.
    pub fn on<'a>(&mut self, device: &'a Arc<GpuDevice>) -> &'a rowire_kernels::cuda::Gpu {
        if !self.unrecorded.iter().any(|known| Arc::ptr_eq(known, device)) {
            self.unrecorded.push(device.clone());
        }
        &device.gpu
    }

    pub fn scratch(&mut self, device: &Arc<GpuDevice>, len: usize) -> Result<DeviceBytes> {
        let padded = len.next_multiple_of(ALIGN);
        if let Some(lent) = &mut self.lent
            && lent.is_on(device)
            && padded <= lent.span.len
        {
            let rest = lent.slice(padded..lent.span.len);
            return Ok(std::mem::replace(lent, rest).slice(0..len));
        }
        let memory = device.take(len)?;
        let span = memory.span().slice(0..len);
        self.scratch.push((device.clone(), memory));
        Ok(DeviceBytes { device: device.clone(), span })
    }

    /// The GPU of a device tensor, made to wait for the work queued on the tensor's stream.
    pub fn follow(&mut self, tensor: &Tensor<'_>) -> Result<Arc<GpuDevice>> {
        let Some(ordinal) = ordinal_of(tensor) else {
            return Err(Error::new(format!("a tensor on {} is not on a GPU", tensor.context())));
        };
        let device = self.gpus.device(ordinal)?;
        device.follow(tensor.cuda_stream())?;
        Ok(device)
    }

    /// An input's elements without gaps: where they are, or on `host_to` if they are on the host.
    ///
    /// # Safety
    ///
    /// The tensor's memory must outlive `self`.
    pub unsafe fn admit(
        &mut self,
        tensor: &Tensor<'_>,
        host_to: Option<&Arc<GpuDevice>>,
    ) -> Result<DeviceBytes> {
        if let Some((bytes, device)) = tensor.as_bytes().zip(host_to) {
            return self.upload(device, bytes, PIECE);
        }
        let device = self.follow(tensor)?;
        if let Some(span) = span_of(tensor) {
            self.on(&device);
            return Ok(DeviceBytes { device, span });
        }
        let placed = self.scratch(&device, tensor.len() * tensor.dtype().size())?;
        // SAFETY: our caller keeps the tensor, and the scratch is ours.
        unsafe { self.on(&device).pack(placed.span, tensor)? };
        Ok(placed)
    }

    /// A list of numbers on a GPU.
    pub fn list<T: bytemuck::Pod>(
        &mut self,
        device: &Arc<GpuDevice>,
        numbers: &[T],
    ) -> Result<Span> {
        // In one piece, so that it never waits.
        Ok(self.upload(device, bytemuck::cast_slice(numbers), usize::MAX)?.span)
    }

    /// A copy of `bytes`, which are read before this returns. It waits for the GPUs only between
    /// one `piece` of them and the next.
    fn upload(
        &mut self,
        device: &Arc<GpuDevice>,
        bytes: &[u8],
        piece: usize,
    ) -> Result<DeviceBytes> {
        let placed = self.scratch(device, bytes.len())?;
        let Ok(block) = self.pin(device, bytes.len().min(piece)) else {
            // This may be a chunk in the middle of a round, which must not fail for lack of memory.
            // SAFETY: the scratch is ours, and we wait before `bytes` is given back.
            let queued = unsafe { self.on(device).upload(placed.span, bytes) };
            return queued.and(device.gpu.synchronize()).map(|()| placed);
        };
        for (index, part) in bytes.chunks(piece).enumerate() {
            if index > 0 {
                self.wait()?;
            }
            let gpu = self.on(device);
            let pinned = &mut self.pinned[block].1[..part.len()];
            pinned.copy_from_slice(part);
            let at = index * piece;
            // SAFETY: both sides are ours, and the block is not touched again before a wait.
            unsafe { gpu.upload(placed.span.slice(at..at + part.len()), pinned)? };
        }
        Ok(placed)
    }

    /// The index in `pinned` of a new block. A copy of pageable memory could block in the driver,
    /// behind a caller's stream or a failed collective.
    fn pin(&mut self, device: &Arc<GpuDevice>, len: usize) -> Result<usize> {
        self.pinned.push((device.clone(), device.take_pinned(len)?));
        Ok(self.pinned.len() - 1)
    }

    pub fn rows(&mut self, device: &Arc<GpuDevice>, pick: Pick<'_>) -> Result<DeviceRows> {
        let ids = pick.row_ids().map(|ids| self.list(device, ids)).transpose()?;
        Ok(DeviceRows::like(pick, ids.unwrap_or_default()))
    }

    /// Copies between any two GPUs, in the order of both their streams.
    pub fn copy(&mut self, to: &DeviceBytes, from: &DeviceBytes) -> Result<()> {
        let across = !from.is_on(&to.device);
        if across {
            self.gpus.cliques.order(&from.device, &to.device)?;
        }
        // SAFETY: both are placed by us.
        unsafe { self.on(&to.device).copy_from(to.span, &from.device.gpu, from.span)? };
        // The source may be a table or an input, which its own stream goes on to change.
        if across { self.gpus.cliques.order(&to.device, &from.device) } else { Ok(()) }
    }

    /// `from`, or a copy of it if it is not on `device`.
    pub fn bring(&mut self, from: DeviceBytes, device: &Arc<GpuDevice>) -> Result<DeviceBytes> {
        if from.is_on(device) {
            return Ok(from);
        }
        let to = self.scratch(device, from.span.len)?;
        self.copy(&to, &from).map(|()| to)
    }

    /// Copies to the host, and waits for that.
    pub fn download(&mut self, to: &mut [u8], from: &DeviceBytes) -> Result<()> {
        let block = self.pin(&from.device, to.len().min(PIECE))?;
        for (index, part) in to.chunks_mut(PIECE).enumerate() {
            let gpu = self.on(&from.device);
            let at = index * PIECE;
            let len = part.len();
            // SAFETY: `from` is placed by us, and the block is ours and is not read before the wait.
            unsafe {
                gpu.download(&mut self.pinned[block].1[..len], from.span.slice(at..at + len))?
            };
            self.wait()?;
            part.copy_from_slice(&self.pinned[block].1[..len]);
        }
        from.device.give_pinned(self.pinned.remove(block).1);
        Ok(())
    }

    /// The `u64` at the start of `from`, once the queued work is done. This may be in the middle of a
    /// round, so it does not fail for lack of pinned memory.
    pub fn download_count(&mut self, from: &DeviceBytes) -> Result<u64> {
        let (mut count, from) = ([0; size_of::<u64>()], from.slice(0..size_of::<u64>()));
        match self.download(&mut count, &from) {
            Err(error) if error.is_out_of_memory() => {
                // SAFETY: `from` is placed by us, and we wait before `count` is read or dropped.
                let queued = unsafe { self.on(&from.device).download(&mut count, from.span) };
                queued.and(from.device.gpu.synchronize())?;
            }
            result => result?,
        }
        Ok(u64::from_le_bytes(count))
    }

    /// Queues collectives on `clique`, which is that of `devices`.
    pub fn collective(
        &mut self,
        devices: &[Arc<GpuDevice>],
        call: impl FnOnce(&mut Clique) -> Result<()>,
    ) -> Result<()> {
        for device in devices {
            self.on(device);
        }
        self.clique.as_ref().map_or(Ok(()), |clique| self.gpus.cliques.call(clique, call))
    }

    /// Records an event on each GPU, after what has been queued there.
    pub fn record_events(&mut self) -> Result<()> {
        while let Some(device) = self.unrecorded.last() {
            self.events.push(device.record_event()?);
            self.unrecorded.pop();
        }
        Ok(())
    }

    /// Whether all that was queued has been done, and done well.
    pub fn is_done(&mut self) -> Result<bool> {
        self.record_events()?;
        let done = all_done(&self.events)?;
        // Asked second: a collective that failed also ends.
        self.clique.as_ref().map_or(Ok(()), |clique| clique.check())?;
        if done {
            self.events.clear();
            self.clique = None;
        } else {
            self.gpus.cliques.watch();
        }
        Ok(done)
    }

    pub fn wait(&mut self) -> Result<()> {
        // Blocking in the driver would leave nobody to notice a failed collective.
        while !self.is_done()? {
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for QueuedWork {
    fn drop(&mut self) {
        if self.wait().is_err() {
            // The clique is aborted by now, so the streams drain. A failed GPU does no more work.
            self.gpus.cliques.wait(&self.events);
            for device in &self.unrecorded {
                device.gpu.synchronize().ok();
            }
        }
        for (device, memory) in self.scratch.drain(..) {
            device.give(memory);
        }
        for (device, memory) in self.pinned.drain(..) {
            device.give_pinned(memory);
        }
    }
}

/// A device tensor's memory, if it is aligned and without gaps.
pub(super) fn span_of(tensor: &Tensor<'_>) -> Option<Span> {
    let address = tensor.as_ptr().addr();
    let size = tensor.dtype().size();
    let packed = tensor.strides().is_none() && address.is_multiple_of(size);
    packed.then_some(Span { address: address as u64, len: tensor.len() * size })
}

/// Refuses a pick that reaches beyond `array`. A kernel would not notice.
pub(super) fn check_pick(pick: Pick<'_>, dtype: DType, array: Span) -> Result<()> {
    let elements = array.len / dtype.size();
    if !pick.is_within(elements) {
        return Err(Error::new(format!("rows outside an array of {elements}")));
    }
    Ok(())
}

/// The GPUs of some pieces, ascending, each once.
pub(super) fn devices_of<'a>(
    pieces: impl IntoIterator<Item = &'a DeviceBytes>,
) -> SmallVec<[Arc<GpuDevice>; 8]> {
    let mut devices: SmallVec<[_; 8]> =
        pieces.into_iter().map(|piece| piece.device.clone()).collect();
    devices.sort_unstable_by_key(|device| device.ordinal());
    devices.dedup_by_key(|device| device.ordinal());
    devices
}

/// The bytes that each of `parts` GPUs takes of a split. What is left over goes to the first.
pub(super) fn share(len: usize, parts: usize) -> usize {
    len / parts / ALIGN * ALIGN
}

/// The GPU of a device tensor.
pub(super) fn ordinal_of(tensor: &Tensor<'_>) -> Option<u32> {
    match tensor.context() {
        Context::Cuda(ordinal) => Some(ordinal),
        _ => None,
    }
}
