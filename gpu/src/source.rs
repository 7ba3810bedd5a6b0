//! The values of a push or a write, made ready on the GPUs and sent chunk by chunk.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rowire_kernels::cpu::Groups;
use rowire_kernels::cuda::{Error, Result};
use rowire_kernels::{DType, Pick, Tensor};
use smallvec::smallvec;

use super::Gpus;
use super::aggregate::Pieces;
use super::direct::CallRegistrations;
use super::pool::all_done;
use super::ring::StagingSlot;
use super::work::{DeviceBytes, QueuedWork, ordinal_of, overlap};
use rowire_transport::one_sided::{Local, Nic};

/// The chunks of one leg that cross PCIe while an earlier one crosses the link.
const AHEAD: usize = 4;

/// Which rows leave, and in what order.
#[derive(Clone, Copy)]
pub enum SourceRows<'a> {
    /// The sum of the tensors, as it is.
    Whole,
    /// These rows of the sum of the tensors.
    Rows(Pick<'a>),
    /// For each distinct id, the sum of its rows.
    Merged {
        /// The id of each row, through all the tensors.
        ids: &'a [u64],
        /// `ids`, grouped.
        groups: &'a Groups,
        /// The elements in a row.
        width: usize,
    },
}

/// Values on their way out. All memory is taken when it is made, so a lack of it uses up no round.
pub struct GpuSource {
    work: QueuedWork,
    dtype: DType,
    pieces: Pieces,
    legs: Vec<LegDownloads>,
    registrations: CallRegistrations,
}

/// The state of one leg, which is the part of the values that goes to one slice.
#[derive(Default)]
struct LegDownloads {
    /// The slots and lengths of its next chunks, in order, whose downloads have been queued.
    downloads: VecDeque<(StagingSlot, usize)>,
    /// The NIC that has asked for its chunks.
    nic: Option<Arc<dyn Nic>>,
}

impl GpuSource {
    /// Queues the sum of `tensors`, of which any may be on the host. It ends up on the GPU `home`
    /// if one is given, and is otherwise to be taken in chunks.
    ///
    /// # Safety
    ///
    /// The tensors' memory must outlive the result.
    pub unsafe fn new(
        gpus: &Arc<Gpus>,
        tensors: &[Tensor<'_>],
        selection: SourceRows<'_>,
        home: Option<u32>,
    ) -> Result<GpuSource> {
        let first = tensors.iter().find_map(ordinal_of);
        let (Some(ordinal), Some(dtype)) = (home.or(first), tensors.first().map(Tensor::dtype))
        else {
            return Err(Error::new("there is nothing to send from a GPU"));
        };
        let device = gpus.device(ordinal)?;
        let mut work = QueuedWork::new(gpus);
        if home.is_none() {
            gpus.down.prepare(&device)?;
        }
        // SAFETY: our caller keeps the tensors for longer than `work`.
        let admit = |tensor| unsafe { work.admit(tensor, Some(&device)) };
        let terms: Pieces = tensors.iter().map(admit).collect::<Result<_>>()?;
        let summed = terms.len() > 1 || matches!(selection, SourceRows::Merged { .. });
        let given = dtype;
        let dtype = if summed { given.summed() } else { given };
        let mut pieces = match (selection, &terms[..]) {
            (SourceRows::Merged { groups, width, .. }, [only]) => {
                smallvec![work.merge(given, only, width, groups)?]
            }
            (SourceRows::Merged { ids, groups, width }, _) => {
                smallvec![work.merge_all(given, &terms, width, ids, groups, &device)?]
            }
            (_, [_]) => terms,
            (SourceRows::Whole, _) => work.sum(given, &terms, &device, home.is_none())?,
            (SourceRows::Rows(_), _) => work.sum(given, &terms, &device, false)?,
        };
        if let SourceRows::Rows(rows) = selection {
            pieces[0] = work.gather(dtype, &pieces[0], rows)?;
        }
        if home.is_some() {
            // A sum is on `home` already, but a single tensor may not be.
            pieces[0] = work.bring(pieces[0].clone(), &device)?;
        }
        work.record_events()?;
        Ok(GpuSource {
            work,
            dtype,
            pieces,
            legs: Vec::new(),
            registrations: CallRegistrations::default(),
        })
    }

    /// The dtype of the values: the tensors', or that of their sums.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether the GPUs have the values. An error means that they never will.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.work.is_done()
    }

    pub(super) fn on_home(&self) -> &DeviceBytes {
        &self.pieces[0]
    }

    /// A leg's next chunk, which is these `bytes` of the values, for `nic` to read where it lies.
    /// `None` means that it is to be taken by [`GpuSource::peek`].
    ///
    /// # Safety
    ///
    /// `self` must outlive the transfer that takes the result.
    pub unsafe fn source(
        &mut self,
        leg: usize,
        bytes: Range<usize>,
        nic: &Arc<dyn Nic>,
    ) -> Option<Local> {
        let leg = grown_to(&mut self.legs, leg);
        leg.nic.get_or_insert_with(|| nic.clone());
        // A NIC waits for no stream.
        if !leg.downloads.is_empty() || !self.work.is_done().is_ok_and(|done| done) {
            return None;
        }
        // SAFETY: the pieces live as long as we do, and nothing writes them any more.
        unsafe { self.registrations.in_place(&self.work.gpus, &self.pieces, bytes, nic) }
    }

    /// The first of a leg's `remaining` chunks, if it has been downloaded. Each is a range of the
    /// values' bytes. It also starts the next few downloads, and stops at a chunk that the leg's NIC
    /// can read in place.
    pub fn peek(
        &mut self,
        leg: usize,
        remaining: impl Iterator<Item = Range<usize>>,
    ) -> Result<Option<&[u8]>> {
        let LegDownloads { downloads, nic } = grown_to(&mut self.legs, leg);
        for bytes in remaining.take(AHEAD).skip(downloads.len()) {
            // SAFETY: no transfer takes the result.
            let in_place = |nic| unsafe {
                self.registrations.in_place(&self.work.gpus, &self.pieces, bytes.clone(), nic)
            };
            if !downloads.is_empty() && nic.as_ref().and_then(in_place).is_some() {
                break;
            }
            let Some(slot) = self.work.gpus.down.take()? else { break };
            let (slot, _) = downloads.push_back_mut((slot, bytes.len()));
            for (at, piece) in overlap(&self.pieces, bytes) {
                // SAFETY: the piece lives as long as we do, and we wait for the event before we go.
                // The slot is not read or reused before it either.
                let queued = unsafe {
                    piece.device.gpu.download(&mut slot.memory[at..][..piece.span.len], piece.span)
                };
                slot.events.push(piece.device.record_event()?);
                queued?;
            }
        }
        match downloads.front() {
            Some((slot, len)) if all_done(&slot.events)? => Ok(Some(&slot.memory[..*len])),
            _ => {
                self.work.gpus.cliques.watch();
                Ok(None)
            }
        }
    }

    /// Moves on from the chunk that [`GpuSource::peek`] gave.
    pub fn pop(&mut self, leg: usize) {
        if let Some((mut slot, _)) = self.legs[leg].downloads.pop_front() {
            self.work.gpus.cliques.wait(&slot.events);
            slot.events.clear();
            self.work.gpus.down.give(slot);
        }
    }
}

fn grown_to(legs: &mut Vec<LegDownloads>, leg: usize) -> &mut LegDownloads {
    legs.resize_with(legs.len().max(leg + 1), LegDownloads::default);
    &mut legs[leg]
}

impl Drop for GpuSource {
    fn drop(&mut self) {
        for leg in 0..self.legs.len() {
            while !self.legs[leg].downloads.is_empty() {
                self.pop(leg);
            }
        }
    }
}
