//! From the caller's tensors into frames: summing a list, merging repeats, gathering by owner.

use std::io;
use std::ops::Range;

use rowire_kernels::{DType, Pick, cpu};
use smallvec::SmallVec;

use super::loan::Input;
use super::op::{Action, Chunk, Op, Rows};
use super::route::{Question, Route};
use crate::protocol::channel::Channel;
use crate::protocol::frame::{CONFIRM, HEADER, Header, Kind, LAST, SUMMED};

type Tensors<'a> = SmallVec<[&'a [u8]; 8]>;

impl Op {
    /// Sends the next frame of a leg, with `flags`, if there is credit. Returns its bytes, or 0.
    pub(super) fn send(&mut self, slice: usize, flags: u8, route: &mut Route) -> io::Result<usize> {
        let (info, plan, channel) = (&*self.table.info, &*self.plan, &mut route.channel);
        let repeats = plan.rows == Rows::Sorted && plan.groups.ids().len() < plan.ids.len();
        let summed = self.inputs.len() > 1 || (repeats && self.pushes());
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
        match plan.rows {
            _ if chunk.elements.is_empty() => channel.send(header, &rule)?,
            Rows::Sorted => channel
                .send_with(header, len, |payload| self.pack_rows(&header, &chunk, payload))?,
            _ => self.send_span(header, &chunk, len, channel)?,
        }
        let leg = &mut self.plan.legs[slice];
        (leg.sent, leg.ended) = (chunk.elements.end, chunk.last);
        if header.has(CONFIRM) {
            self.unanswered += 1;
            route.asked(Question { op: Some((header.table, self.number)), chunk: None });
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
        let (ids, values) = payload.split_at_mut(header.ids_len());
        let first = info.placement.positions(chunk.slice).start as u64;
        let ids: &mut [u64] = bytemuck::cast_slice_mut(ids);
        ids.iter_mut().zip(&groups.ids()[entries.clone()]).for_each(|(id, at)| *id = at - first);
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

/// The bytes of some elements.
pub(super) fn bytes(dtype: DType, elements: Range<usize>) -> Range<usize> {
    elements.start * dtype.size()..elements.end * dtype.size()
}
