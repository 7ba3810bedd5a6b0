//! From the caller's tensors into frames: summing a list, merging repeats, gathering by owner.

use std::io;
use std::ops::Range;

use rowire_kernels::{DType, Pick, cpu};
use smallvec::SmallVec;

use super::loan::Input;
use super::op::{Action, Chunk, Op, Plan, Rows};
use super::route::{Question, Route};
use crate::protocol::channel::Channel;
use crate::protocol::frame::{CONFIRM, HEADER, Header, Kind, LAST, SUMMED};
use crate::protocol::table::TableInfo;

type Tensors<'a> = SmallVec<[&'a [u8]; 8]>;

impl Op {
    /// Sends the next frame of a leg, with `flags`, if there is credit. Returns its bytes, or 0.
    pub(super) fn send(&mut self, slice: usize, flags: u8, route: &mut Route) -> io::Result<usize> {
        let (info, plan, channel) = (&*self.table.info, &*self.plan, &mut route.channel);
        let summed = self.merges();
        let size = if summed { info.spec.dtype.summed() } else { info.spec.dtype }.size();
        let chunk = plan.chunk(&info.spec, slice, plan.legs[slice].sent, channel.chunk(), size);
        let header = self.header(&chunk).flagged(flags, true).flagged(SUMMED, summed);
        let rule = match &self.action {
            Some(Action::SetRule(rule)) => postcard::to_stdvec(rule).map_err(io::Error::other)?,
            _ => Vec::new(),
        };
        let len = header.ids_len() + chunk.elements.len() * size + rule.len();
        if !channel.can_send(len)? {
            return Ok(0);
        }
        let staged = self.staging.as_ref().is_some_and(|staging| staging.outflow.is_some());
        let in_place =
            !chunk.elements.is_empty() && self.send_in_place(header, &chunk, len, route)?;
        let channel = &mut route.channel;
        match self.plan.rows {
            _ if in_place => {}
            _ if chunk.elements.is_empty() => channel.send(header, &rule)?,
            _ if staged => {
                if !self.send_staged(header, &chunk, size, channel)? {
                    return Ok(0);
                }
            }
            Rows::Sorted => channel
                .send_with(header, len, |payload| self.pack_rows(&header, &chunk, payload))?,
            _ => self.send_span(header, &chunk, len, channel)?,
        }
        let leg = &mut self.plan.legs[slice];
        (leg.sent, leg.ended) = (chunk.elements.end, chunk.last);
        if header.has(CONFIRM) {
            self.unanswered += 1;
            route.asked(Question { op: Some((header.table, self.number)), pull: None });
        }
        Ok(HEADER + len)
    }

    fn header(&self, chunk: &Chunk) -> Header {
        let new = |kind| Header::new(kind, self.table.info.id);
        let header = match self.action {
            Some(Action::Push) => new(Kind::Push).in_round(self.round).flagged(LAST, chunk.last),
            Some(Action::SetRule(_)) => {
                new(Kind::Rule).in_round(self.round + 1).flagged(CONFIRM, true)
            }
            _ => new(Kind::Write).flagged(CONFIRM, chunk.last),
        };
        self.plan.name(header, chunk)
    }

    fn pack_rows(&self, header: &Header, chunk: &Chunk, payload: &mut [u8]) {
        let (info, groups) = (&*self.table.info, &self.plan.groups);
        let (dtype, width) = (info.spec.dtype, info.spec.width());
        let Chunk { entries, columns, .. } = chunk.clone();
        let values = self.plan.pack_ids(info, header, chunk, payload);
        let tensors: Tensors<'_> = self.inputs.iter().map(Input::bytes).collect();
        if header.has(SUMMED) {
            cpu::merge(dtype, values, &tensors, width, columns, groups, entries);
        } else {
            cpu::gather(
                dtype,
                values,
                tensors[0],
                Pick::columns(groups.places(entries), width, columns),
            );
        }
    }

    /// Sends a chunk that the GPUs have prepared, and says whether it had reached the host.
    fn send_staged(
        &mut self,
        header: Header,
        chunk: &Chunk,
        size: usize,
        channel: &mut Channel,
    ) -> io::Result<bool> {
        let (info, plan, budget) = (&*self.table.info, &*self.plan, channel.chunk());
        let Some(staging) = self.staging.as_deref_mut() else { return Ok(false) };
        let next = |chunk: &Chunk| {
            (!chunk.last)
                .then(|| plan.chunk(&info.spec, chunk.slice, chunk.elements.end, budget, size))
        };
        let remaining = std::iter::successors(Some(chunk.clone()), next)
            .map(|chunk| plan.among_legs(&chunk, info.spec.width(), size));
        let Some(values) = staging.peek(chunk.slice, remaining)? else { return Ok(false) };
        match header.rows {
            0 => channel.send(header, values)?,
            _ => channel.send_with(header, header.ids_len() + values.len(), |payload| {
                plan.pack_ids(info, &header, chunk, payload).copy_from_slice(values);
            })?,
        }
        staging.outflow.iter_mut().for_each(|outflow| outflow.pop(chunk.slice));
        Ok(true)
    }

    fn send_span(
        &mut self,
        header: Header,
        chunk: &Chunk,
        len: usize,
        channel: &mut Channel,
    ) -> io::Result<()> {
        let (dtype, (_, from)) =
            (self.table.info.spec.dtype, self.plan.locate(&self.table.info, chunk));
        let tensors: Tensors<'_> = self.inputs.iter().map(Input::bytes).collect();
        match (&tensors[..], from.row_ids()) {
            ([only], None) => channel.send(header, &only[bytes(dtype, from.extent())]),
            ([only], Some(_)) => {
                channel.send_with(header, len, |values| cpu::gather(dtype, values, only, from))
            }
            _ => channel.send_with(header, len, |values| {
                for (sums, run) in values.chunks_exact_mut(len / from.count()).zip(from.runs()) {
                    let terms: Tensors<'_> =
                        tensors.iter().map(|tensor| &tensor[bytes(dtype, run.clone())]).collect();
                    cpu::sum(dtype, sums, &terms, false);
                }
            }),
        }
    }
}

impl Plan {
    /// Starts a payload with a chunk's rows within their slice, and returns the rest of it.
    fn pack_ids<'a>(
        &self,
        table: &TableInfo,
        header: &Header,
        chunk: &Chunk,
        payload: &'a mut [u8],
    ) -> &'a mut [u8] {
        let (ids, values) = payload.split_at_mut(header.ids_len());
        let (ids, first): (&mut [u64], _) =
            (bytemuck::cast_slice_mut(ids), table.placement.positions(chunk.slice).start as u64);
        ids.iter_mut()
            .zip(&self.groups.ids()[chunk.entries.clone()])
            .for_each(|(id, at)| *id = at - first);
        values
    }
}

/// The bytes of some elements.
pub(super) fn bytes(dtype: DType, elements: Range<usize>) -> Range<usize> {
    elements.start * dtype.size()..elements.end * dtype.size()
}
