//! The values of a pull, uploaded chunk by chunk and then spread over the outputs' GPUs.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use rowire_kernels::cuda::{DeviceRows, Error, Result, Span, Visibility};
use rowire_kernels::{DType, Pick, Tensor};
use smallvec::SmallVec;

use super::aggregate::Pieces;
use super::cliques::SharedClique;
use super::direct::{CallRegistrations, piece_holding};
use super::pool::RecordedEvent;
use super::work::{
    DeviceBytes, QueuedWork, check_pick, devices_of, ordinal_of, overlap, share, span_of,
};
use super::{Gpus, SPLIT};
use rowire_transport::one_sided::{Local, Nic};

/// Values on their way in. All memory is taken when it is made.
pub struct GpuSink {
    pub(super) work: QueuedWork,
    dtype: DType,
    /// The whole result on each GPU that needs it, in the order of their ordinals.
    copies: Pieces,
    /// Which of `copies` is filled first.
    root: usize,
    /// Where chunks go: the root's copy, a share of every copy, or a buffer to scatter from.
    landing: Pieces,
    /// The bytes of each GPU's share, if the result lands in shares.
    share: usize,
    /// The rows of the result that the landed rows are.
    scatter: Option<DeviceRows>,
    /// The outputs that are not among `copies`.
    others: SmallVec<[Tensor<'static>; 1]>,
    /// The clique of the copies' GPUs. It is found early, since making one would hold up other calls.
    clique: Option<Arc<SharedClique>>,
    is_spread: bool,
    registrations: CallRegistrations,
    /// The pieces of `landing` that have been offered to NICs.
    offered: SmallVec<[OfferedPiece; 1]>,
}

struct OfferedPiece {
    piece: usize,
    /// The end of the earlier work that may use its memory. `None` once that is done.
    busy_until: Option<RecordedEvent>,
}

impl GpuSink {
    /// Prepares to fill device `outputs` with `len` elements, which arrive in the order of
    /// `places`. They arrive in chunks, or else from a table on the GPU `home`.
    ///
    /// # Safety
    ///
    /// The outputs' memory must be writable, and outlive the result.
    pub unsafe fn new(
        gpus: &Arc<Gpus>,
        dtype: DType,
        outputs: &[Tensor<'static>],
        places: Pick<'_>,
        home: Option<u32>,
    ) -> Result<GpuSink> {
        let mut work = QueuedWork::new(gpus);
        let len = places.len() * dtype.size();
        let mut copies = Pieces::new();
        let mut others = SmallVec::<[_; 1]>::new();
        for output in outputs {
            let device = work.follow(output)?;
            let has_copy = copies.iter().any(|copy| copy.is_on(&device));
            match span_of(output) {
                Some(span) if !has_copy => copies.push(DeviceBytes { device, span }),
                _ => others.push(output.clone()),
            }
        }
        for ordinal in others.iter().filter_map(ordinal_of).chain(home) {
            let device = gpus.device(ordinal)?;
            if !copies.iter().any(|copy| copy.is_on(&device)) {
                copies.push(work.scratch(&device, len)?);
            }
        }
        copies.sort_unstable_by_key(|copy| copy.device.ordinal());
        let root = copies.iter().position(|copy| Some(copy.device.ordinal()) == home).unwrap_or(0);
        let first =
            copies.get(root).ok_or_else(|| Error::new("there is no GPU to pull to"))?.clone();
        if home.is_none() {
            gpus.up.prepare(&first.device)?;
        }
        let mut scatter = None;
        if places.row_ids().is_some() {
            check_pick(places, dtype, first.span)?;
            scatter = Some(work.rows(&first.device, places)?);
        }
        let clique = gpus.cliques.of(&devices_of(&copies));
        let splits = home.is_none() && scatter.is_none() && len >= SPLIT && clique.is_some();
        let share = if splits { share(len, copies.len()) } else { 0 };
        let mut landing = Pieces::new();
        if splits {
            for (index, copy) in copies.iter().enumerate() {
                landing.push(copy.slice(index * share..(index + 1) * share));
            }
        }
        landing.push(match scatter {
            Some(_) => work.scratch(&first.device, len)?,
            None => first.slice(share * copies.len()..len),
        });
        Ok(GpuSink {
            work,
            dtype,
            copies,
            root,
            landing,
            share,
            scatter,
            others,
            clique,
            is_spread: false,
            registrations: CallRegistrations::default(),
            offered: SmallVec::new(),
        })
    }

    pub(super) fn on_home(&self) -> DeviceBytes {
        self.copies[self.root].clone()
    }

    /// Where `nic` may write the chunk that is these `bytes` of the arriving values. `None` means
    /// that it is to be [`put`](GpuSink::put). The answer is pending while earlier work may use that
    /// memory, and afterwards never changes.
    ///
    /// # Safety
    ///
    /// The transfer that takes the result must end before these bytes are put, and before `self` is
    /// finished or dropped.
    pub unsafe fn target(
        &mut self,
        bytes: Range<usize>,
        nic: &Arc<dyn Nic>,
    ) -> Result<Poll<Option<Local>>> {
        let Some((piece, _)) = piece_holding(&self.landing, &bytes) else {
            return Ok(Poll::Ready(None));
        };
        let device = &self.landing[piece].device;
        if device.visibility == Visibility::Unknown {
            return Ok(Poll::Ready(None));
        }
        // SAFETY: the landing is ours alone once its event is done, and our caller keeps us.
        let in_place =
            unsafe { self.registrations.in_place(&self.work.gpus, &self.landing, bytes, nic) };
        let Some(local) = in_place else { return Ok(Poll::Ready(None)) };
        let known = self.offered.iter().position(|offered| offered.piece == piece);
        let index = known.unwrap_or(self.offered.len());
        if known.is_none() {
            // Our stream has followed the outputs' since we were made.
            self.offered.push(OfferedPiece { piece, busy_until: Some(device.record_event()?) });
        }
        let busy_until = &mut self.offered[index].busy_until;
        if !busy_until.as_ref().map_or(Ok(true), RecordedEvent::is_done)? {
            self.work.gpus.cliques.watch();
            return Ok(Poll::Pending);
        }
        *busy_until = None;
        Ok(Poll::Ready(Some(local)))
    }

    /// Orders what NICs have written before all the work that is queued from now on.
    fn flush(&self) -> Result<()> {
        let devices = self.offered.iter().map(|offered| &self.landing[offered.piece].device);
        devices
            .filter(|device| device.visibility == Visibility::AfterFlush)
            .try_for_each(|device| device.gpu.flush_remote_writes())
    }

    /// Lets `fill` write the chunk that is these `bytes` of the arriving values, and uploads it if
    /// `fill` returns true. Returns what `fill` did, or `None` if the ring has no free slot now.
    pub fn put(
        &mut self,
        bytes: Range<usize>,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Result<Option<bool>> {
        // The chunk may replace one that a NIC wrote.
        self.flush()?;
        let Some(mut slot) = self.work.gpus.up.take()? else {
            self.work.gpus.cliques.watch();
            return Ok(None);
        };
        let filled = fill(&mut slot.memory[..bytes.len()]);
        let sent = overlap(&self.landing, bytes).filter(|_| filled).try_for_each(|(at, piece)| {
            // SAFETY: the piece lives as long as `work`, and the ring keeps the slot until its event.
            let queued = unsafe {
                self.work.on(&piece.device).upload(piece.span, &slot.memory[at..][..piece.span.len])
            };
            slot.events.push(piece.device.record_event()?);
            queued
        });
        self.work.gpus.up.give(slot);
        sent.map(|()| Some(filled))
    }

    /// Once all values have arrived, spreads them. Says whether every output is ready.
    pub fn finish(&mut self) -> Result<bool> {
        if !self.is_spread {
            self.is_spread = true;
            self.flush()?;
            self.offered.clear();
            self.spread()?;
        }
        self.work.is_done()
    }

    /// Copies the finished result to an output on the host.
    pub fn download(&mut self, to: &mut [u8]) -> Result<()> {
        self.work.download(to, &self.copies[self.root])
    }

    fn spread(&mut self) -> Result<()> {
        let GpuSink { work, copies, .. } = self;
        let root = self.root;
        let first = &copies[root];
        let devices = devices_of(&*copies);
        if let Some(to) = self.scatter {
            let landed = self.landing[0].span;
            let all = DeviceRows::span(0..first.span.len / self.dtype.size());
            // SAFETY: the spans live as long as `work`, and `new` checked the places.
            unsafe { work.on(&first.device).copy(self.dtype, first.span, to, landed, all)? };
        }
        let shared = self.share * copies.len();
        let len = first.span.len;
        let parts = |bytes: Range<usize>| -> SmallVec<[Span; 8]> {
            copies.iter().map(|copy| copy.span.slice(bytes.clone())).collect()
        };
        // If the clique has failed in another call since, peer copies do its work.
        work.clique = self.clique.take().filter(|clique| clique.check().is_ok());
        if work.clique.is_some() {
            let shares: SmallVec<[Span; 8]> =
                self.landing.iter().take(copies.len()).map(|piece| piece.span).collect();
            work.collective(&devices, |clique| {
                if shared > 0 {
                    // SAFETY: every span lives as long as `work`, on the GPU of its index.
                    unsafe { clique.all_gather(&shares, &parts(0..shared))? };
                }
                if shared < len {
                    // SAFETY: as above.
                    unsafe {
                        clique.broadcast(
                            first.span.slice(shared..len),
                            root,
                            &parts(shared..len),
                        )?
                    };
                }
                Ok(())
            })?;
        } else {
            // What landed in shares is first made whole at the root.
            for (at, piece) in overlap(&self.landing, 0..shared) {
                if !piece.is_on(&first.device) {
                    work.copy(&first.slice(at..at + piece.span.len), &piece)?;
                }
            }
            for copy in copies.iter().filter(|copy| !copy.is_on(&first.device)) {
                work.copy(copy, first)?;
            }
        }
        for output in &self.others {
            let here = copies
                .iter()
                .find(|copy| Some(copy.device.ordinal()) == ordinal_of(output))
                .unwrap_or(first);
            // SAFETY: the output and the copy both live as long as `work`.
            unsafe { work.on(&here.device).unpack(output, here.span)? };
        }
        Ok(())
    }
}

impl Drop for GpuSink {
    fn drop(&mut self) {
        // A late write must not land on the memory's next use. A GPU that has failed has none.
        let _ = self.flush();
    }
}
