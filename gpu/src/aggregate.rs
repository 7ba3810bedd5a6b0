//! Summing a push's tensors on the GPUs: by NCCL, or by peer copies.

use std::sync::Arc;

use rowire_kernels::cpu::Groups;
use rowire_kernels::cuda::{DeviceRows, Result, Span};
use rowire_kernels::{DType, Pick};
use smallvec::{SmallVec, smallvec};

use super::SPLIT;
use super::pool::GpuDevice;
use super::work::{DeviceBytes, QueuedWork, check_pick, devices_of, share};
use crate::nccl::Clique;

/// One array, as its parts on one or more GPUs.
pub(super) type Pieces = SmallVec<[DeviceBytes; 2]>;

impl QueuedWork {
    /// The sum of several whole tensors. Unless it may be `split`, it is one piece, on `home`.
    pub(super) fn sum(
        &mut self,
        dtype: DType,
        terms: &[DeviceBytes],
        home: &Arc<GpuDevice>,
        split: bool,
    ) -> Result<Pieces> {
        let devices = devices_of(terms);
        let root = devices.iter().position(|device| Arc::ptr_eq(device, home));
        let may_use_nccl = !self.gpus.ordered && Clique::supports(dtype.summed());
        self.clique = if may_use_nccl { self.gpus.cliques.of(&devices) } else { None };
        if self.clique.is_none() {
            return Ok(smallvec![self.sum_on(dtype, terms.iter(), home)?]);
        }
        // Each GPU first sums its own terms, and sends that.
        let mut sends = SmallVec::<[Span; 8]>::new();
        for device in &devices {
            let mut here = terms.iter().filter(|term| term.is_on(device));
            sends.push(match here.clone().count() {
                1 if dtype == dtype.summed() => {
                    here.next().map(|term| term.span).unwrap_or_default()
                }
                _ => self.sum_on(dtype, here, device)?.span,
            });
        }
        // A split leaves an equal share on each GPU. The rest is reduced to the root.
        let len = sends[0].len;
        let root = root.unwrap_or(0);
        let each = if split && len >= SPLIT { share(len, devices.len()) } else { 0 };
        let scattered = each * devices.len();
        let mut pieces = Pieces::new();
        if each > 0 {
            for device in &devices {
                pieces.push(self.scratch(device, each)?);
            }
        }
        let rest = self.scratch(&devices[root], len - scattered)?;
        let parts = |bytes: std::ops::Range<usize>| -> SmallVec<[Span; 8]> {
            sends.iter().map(|send| send.slice(bytes.clone())).collect()
        };
        let receives: SmallVec<[Span; 8]> = pieces.iter().map(|piece| piece.span).collect();
        self.collective(&devices, |clique| {
            if each > 0 {
                // SAFETY: every span is placed by us, on the GPU of its index.
                unsafe { clique.reduce_scatter(dtype.summed(), &parts(0..scattered), &receives)? };
            }
            if scattered < len {
                // SAFETY: as above.
                unsafe { clique.reduce(dtype.summed(), &parts(scattered..len), root, rest.span)? };
            }
            Ok(())
        })?;
        pieces.push(if split { rest } else { self.bring(rest, home)? });
        Ok(pieces)
    }

    /// Sums `terms` in their order, on `device`. Those from elsewhere pass through one buffer.
    fn sum_on<'a>(
        &mut self,
        dtype: DType,
        terms: impl Iterator<Item = &'a DeviceBytes> + Clone,
        device: &Arc<GpuDevice>,
    ) -> Result<DeviceBytes> {
        let len = terms.clone().next().map_or(0, |term| term.span.len);
        let sums = self.scratch(device, len / dtype.size() * dtype.summed().size())?;
        let foreign = terms.clone().any(|term| !term.is_on(device));
        let buffer = self.scratch(device, if foreign { len } else { 0 })?;
        let mut batch = SmallVec::<[Span; 8]>::new();
        let mut onto = false;
        let mut terms = terms.peekable();
        while let Some(term) = terms.next() {
            if !term.is_on(device) {
                self.copy(&buffer, term)?;
            }
            batch.push(if term.is_on(device) { term.span } else { buffer.span });
            // The batch is summed before the next term from elsewhere overwrites the buffer.
            if terms.peek().is_none_or(|next| !next.is_on(device)) {
                // SAFETY: every span is placed by us, on this GPU.
                unsafe { self.on(device).sum(dtype, sums.span, &batch, onto)? };
                batch.clear();
                onto = true;
            }
        }
        Ok(sums)
    }

    /// Packs the `from` part of `source`.
    pub(super) fn gather(
        &mut self,
        dtype: DType,
        source: &DeviceBytes,
        from: Pick<'_>,
    ) -> Result<DeviceBytes> {
        check_pick(from, dtype, source.span)?;
        let device = &source.device;
        let all = DeviceRows::span(0..from.len());
        let packed = self.scratch(device, from.len() * dtype.size())?;
        let from = self.rows(device, from)?;
        // SAFETY: the spans are placed by us, and the rows were checked against the source.
        unsafe { self.on(device).copy(dtype, packed.span, all, source.span, from)? };
        Ok(packed)
    }

    /// One summed row for each of `groups`, whose places count the rows of `source`.
    pub(super) fn merge(
        &mut self,
        dtype: DType,
        source: &DeviceBytes,
        width: usize,
        groups: &Groups,
    ) -> Result<DeviceBytes> {
        let device = &source.device;
        let count = groups.ids().len();
        let places = groups.places(0..count);
        check_pick(Pick::rows(places, width), dtype, source.span)?;
        let sums = self.scratch(device, count * width * dtype.summed().size())?;
        let places = self.list(device, places)?;
        let starts = self.list(device, groups.starts())?;
        // SAFETY: the spans are placed by us, the starts are those of these places, and the places
        // were checked against the source.
        unsafe { self.on(device).merge(dtype, sums.span, source.span, width, places, starts)? };
        Ok(sums)
    }

    /// [`QueuedWork::merge`] for the rows of several `tensors`, whose ids are `ids`, on `home`.
    pub(super) fn merge_all(
        &mut self,
        dtype: DType,
        tensors: &[DeviceBytes],
        width: usize,
        ids: &[u64],
        groups: &Groups,
        home: &Arc<GpuDevice>,
    ) -> Result<DeviceBytes> {
        if self.gpus.ordered || tensors.iter().all(|tensor| tensor.is_on(home)) {
            let joined = self.join(tensors, home)?;
            return self.merge(dtype, &joined, width, groups);
        }
        // Each tensor's repeats are merged where it is, so that fewer rows cross to `home`.
        let mut merged = Pieces::new();
        let mut distinct = Vec::new();
        let mut own = Groups::default();
        let mut ids = ids;
        let limit = groups.ids().last().map_or(0, |last| last + 1);
        for tensor in tensors {
            let these;
            (these, ids) = ids.split_at(tensor.span.len / (width * dtype.size()));
            own.build(these, limit)?;
            distinct.try_reserve(own.ids().len())?;
            distinct.extend(own.ids());
            merged.push(self.merge(dtype, tensor, width, &own)?);
        }
        own.build(&distinct, limit)?;
        let joined = self.join(&merged, home)?;
        self.merge(dtype.summed(), &joined, width, &own)
    }

    /// `parts`, laid end to end on `home`.
    fn join(&mut self, parts: &[DeviceBytes], home: &Arc<GpuDevice>) -> Result<DeviceBytes> {
        let joined = self.scratch(home, parts.iter().map(|part| part.span.len).sum())?;
        let mut end = 0;
        for part in parts {
            self.copy(&joined.slice(end..end + part.span.len), part)?;
            end += part.span.len;
        }
        Ok(joined)
    }
}
