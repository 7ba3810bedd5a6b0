//! From a slice into the caller's tensors: straight from shared memory, or by asking the lane.

#![allow(unsafe_code)]

use std::io;
use std::task::Poll;

use rowire_kernels::cpu::{self, Cache, Copying};
use rowire_kernels::{DType, Pick};
use rowire_transport::{Helper, SeqlockReader};

use super::op::Op;
use super::route::{PendingRequest, Pull, Route};
use super::selection::{Chunk, Rows};
use super::source::bytes;
use crate::protocol::WHOLE_ROW_BYTES;
use crate::protocol::channel::Channel;
use crate::protocol::frame::{Header, Kind, LEND};

/// Reads of the same rows that may collide with updates before the lane is asked instead.
const ATTEMPTS: usize = 3;
/// A pull reads up to this much of a slice at once.
pub(super) const STRETCH: usize = 2 << 20;
/// From this size on, a copy lasts long enough for the helper to wake and take pieces of it.
const SHARED: usize = 512 << 10;
const PIECE: usize = 32 << 10;
/// Finding a row takes about as long as copying this many bytes.
const ROW_COST: usize = 64;
/// From this size on, values go from the link to the output without a stop in the ring.
const RECEIVE_IN_PLACE: usize = 32 << 10;

impl Op {
    /// Copies a chunk straight from the slice, and says whether every row came whole. `None` means
    /// that the way to the GPUs is full.
    pub(super) fn read(
        &mut self,
        chunk: &Chunk,
        slice: &SeqlockReader,
        helper: &mut Helper,
    ) -> Option<bool> {
        let (info, dtype) = (&*self.table.info, self.table.info.spec.dtype);
        let among_legs = self.plan.among_legs(chunk, info.spec.width(), dtype.size());
        let (from, to) = self.plan.locate(info, chunk);
        if let Some(staging) = self.staging.as_mut().filter(|staging| staging.inflow.is_some()) {
            return staging.put(among_legs, |slot| {
                read_whole_rows(
                    slice,
                    dtype,
                    Pick::span(0..from.len()),
                    from,
                    |to, values, from| {
                        // SAFETY: `values` is readable during the read, and torn rows are read again.
                        unsafe { Copying::from_raw(dtype, slot, to, values, from) }
                            .run(Cache::Keep);
                    },
                )
            });
        }
        let cache = self.cache;
        Some(read_whole_rows(slice, dtype, to, from, |to, values, from| {
            for output in &mut self.outputs {
                // SAFETY: as above.
                let copy = unsafe { Copying::from_raw(dtype, output.bytes(), to, values, from) };
                match from.len() * dtype.size() + from.count().max(to.count()) * ROW_COST >= SHARED
                {
                    true => helper.share(copy.pieces(PIECE), |piece| piece.run(cache)),
                    false => copy.run(cache),
                }
            }
        }))
    }

    /// Asks the lane for a chunk, if the window, the credit and the outputs' streams allow it.
    pub(super) fn ask(&mut self, chunk: &Chunk, route: &mut Route) -> io::Result<bool> {
        let header = self.plan.name(Header::new(Kind::Pull, self.table.info.id), chunk);
        if !route.may_pull() || !route.channel.can_send(header.ids_len())? {
            return Ok(false);
        }
        let target = route.channel.nic().map(|nic| self.poll_target(chunk, nic));
        let Poll::Ready(target) = target.unwrap_or(Poll::Ready(None)) else { return Ok(false) };
        let (info, header) = (&self.table.info, header.flagged(LEND, target.is_some()));
        let pack = |ids: &mut [u8]| self.plan.pack_ids(info, chunk, ids);
        route.channel.send_with(header, header.ids_len(), pack)?;
        let bytes = chunk.elements.len() * info.spec.dtype.size();
        route.asked(PendingRequest {
            op: Some((info.id, self.number)),
            pull: Some(Pull { header, chunk: chunk.clone(), bytes }),
        });
        self.unanswered += 1;
        Ok(true)
    }

    /// Takes the answer to [`Op::ask`] from the channel, and says whether all of it had come.
    pub(super) fn receive(&mut self, chunk: &Chunk, channel: &mut Channel) -> io::Result<bool> {
        if let Some(staging) = self.staging.as_mut().filter(|staging| staging.inflow.is_some()) {
            let spec = &self.table.info.spec;
            let Some(values) = channel.payload()? else { return Ok(false) };
            let fill = |slot: &mut [u8]| {
                slot.copy_from_slice(values);
                true
            };
            return Ok(staging
                .put(self.plan.among_legs(chunk, spec.width(), spec.dtype.size()), fill)
                .is_some());
        }
        if self.plan.rows == Rows::Sorted {
            let Some(values) = channel.payload()? else { return Ok(false) };
            let (spec, groups) = (&self.table.info.spec, &self.plan.groups);
            for output in &mut self.outputs {
                let Chunk { entries, columns, .. } = chunk.clone();
                cpu::spread(
                    spec.dtype,
                    output.bytes(),
                    values,
                    spec.width(),
                    columns,
                    groups,
                    entries,
                );
            }
            return Ok(true);
        }
        let (dtype, (_, to)) =
            (self.table.info.spec.dtype, self.plan.locate(&self.table.info, chunk));
        if let ([only], None) = (&mut self.outputs[..], to.row_ids())
            && to.len() * dtype.size() >= RECEIVE_IN_PLACE
        {
            return channel.payload_into(&mut only.bytes()[bytes(dtype, to.extent())]);
        }
        let Some(values) = channel.payload()? else { return Ok(false) };
        for output in &mut self.outputs {
            cpu::copy(dtype, output.bytes(), to, values, Pick::span(0..to.len()), self.cache);
        }
        Ok(true)
    }
}

/// Has `copy` copy the `from` part of a slice to `to`, and says whether every row came whole.
fn read_whole_rows(
    slice: &SeqlockReader,
    dtype: DType,
    to: Pick<'_>,
    from: Pick<'_>,
    mut copy: impl FnMut(Pick<'_>, *const [u8], Pick<'_>),
) -> bool {
    let changes = slice.read(|values| copy(to, values, from));
    if changes.is_empty() {
        return true;
    }
    if from.extent().len() * dtype.size() > WHOLE_ROW_BYTES {
        return false;
    }
    // Only the runs that an update touched are read again, each by itself.
    let mut torn = (0..from.count()).filter(|&run| changes.touch(&bytes(dtype, from.run(run))));
    torn.all(|run| {
        let to = match (from.row_ids(), to.row_ids()) {
            (None, _) => to,
            (Some(_), Some(_)) => Pick::span(to.run(run)),
            (Some(_), None) => {
                let start = to.extent().start + run * from.extent().len();
                Pick::span(start..start + from.extent().len())
            }
        };
        let (from, read) = (Pick::span(from.run(run)), bytes(dtype, from.run(run)));
        (1..ATTEMPTS).any(|_| !slice.read(|values| copy(to, values, from)).touch(&read))
    })
}
