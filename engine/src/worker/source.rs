//! From the caller's tensors into frames: summing a list, merging repeats, gathering by owner.

use std::io;
use std::ops::Range;

use rowire_kernels::{DType, Pick, cpu};
use smallvec::SmallVec;

use super::borrow::Input;
use super::op::{Action, Op};
use super::route::{PendingRequest, Route};
use super::selection::{Chunk, Rows};
use crate::protocol::channel::Channel;
use crate::protocol::frame::{CONFIRM, HEADER, Header, Kind, LAST, SUMMED};

type Tensors<'a> = SmallVec<[&'a [u8]; 8]>;

impl Op {
    /// Sends the next frame of a leg, with `flags`, if there is credit. Returns its bytes, or 0.
    pub(super) fn send(&mut self, slice: usize, flags: u8, route: &mut Route) -> io::Result<usize> {
        if let Some(Action::SetRule(rule)) = &self.action {
            let rule = postcard::to_stdvec(rule).map_err(io::Error::other)?;
            return self.send_rule(&rule, slice, route);
        }
        let (info, plan, channel) = (&*self.table.info, &*self.plan, &mut route.channel);
        let summed = self.merges();
        let size = if summed { info.spec.dtype.summed() } else { info.spec.dtype }.size();
        let chunk = plan.chunk(&info.spec, slice, plan.legs[slice].sent, channel.chunk(), size);
        let header = self.header(&chunk).flagged(flags, true).flagged(SUMMED, summed);
        let len = header.ids_len() + chunk.elements.len() * size;
        if !channel.can_send(len)? {
            return Ok(0);
        }
        if chunk.elements.is_empty() {
            channel.send(header, &[])?;
        } else if self.send_in_place(header, &chunk, len, route)? {
            // The NIC fetches it.
        } else if self.staging.as_ref().is_some_and(|staging| staging.outflow.is_some()) {
            if !self.send_staged(header, &chunk, size, &mut route.channel)? {
                return Ok(0);
            }
        } else if self.plan.rows == Rows::Sorted {
            let pack = |payload: &mut [u8]| self.pack_rows(&header, &chunk, payload);
            route.channel.send_with(header, len, pack)?;
        } else {
            self.send_span(header, &chunk, len, &mut route.channel)?;
        }
        let leg = &mut self.plan.legs[slice];
        (leg.sent, leg.ended) = (chunk.elements.end, chunk.last);
        Ok(self.sent(header, len, route))
    }

    fn send_rule(&mut self, rule: &[u8], slice: usize, route: &mut Route) -> io::Result<usize> {
        let header = Header::new(Kind::Rule, self.table.info.id).in_round(self.round + 1);
        let header = header.flagged(CONFIRM, true);
        if !route.channel.can_send(rule.len())? {
            return Ok(0);
        }
        route.channel.send(header, rule)?;
        self.plan.legs[slice].ended = true;
        Ok(self.sent(header, rule.len(), route))
    }

    /// Notes the answer that a frame is owed, and returns the frame's bytes.
    fn sent(&mut self, header: Header, len: usize, route: &mut Route) -> usize {
        if header.has(CONFIRM) {
            self.unanswered += 1;
            route.asked(PendingRequest { op: Some((header.table, self.number)), pull: None });
        }
        HEADER + len
    }

    fn header(&self, chunk: &Chunk) -> Header {
        let new = |kind| Header::new(kind, self.table.info.id);
        let header = match self.pushes() {
            true => new(Kind::Push).in_round(self.round).flagged(LAST, chunk.last),
            false => new(Kind::Write).flagged(CONFIRM, chunk.last),
        };
        self.plan.name(header, chunk)
    }

    fn pack_rows(&self, header: &Header, chunk: &Chunk, payload: &mut [u8]) {
        let (info, groups) = (&*self.table.info, &self.plan.groups);
        let (dtype, width) = (info.spec.dtype, info.spec.width());
        let Chunk { entries, columns, .. } = chunk.clone();
        let (ids, values) = payload.split_at_mut(header.ids_len());
        self.plan.pack_ids(info, chunk, ids);
        let tensors: Tensors<'_> = self.inputs.iter().map(Input::bytes).collect();
        if header.has(SUMMED) {
            cpu::merge(dtype, values, &tensors, width, columns, groups, entries);
        } else {
            let from = Pick::columns(groups.places(entries), width, columns);
            cpu::gather(dtype, values, tensors[0], from);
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
                let (ids, rest) = payload.split_at_mut(header.ids_len());
                plan.pack_ids(info, chunk, ids);
                rest.copy_from_slice(values);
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

/// The bytes of some elements.
pub(super) fn bytes(dtype: DType, elements: Range<usize>) -> Range<usize> {
    elements.start * dtype.size()..elements.end * dtype.size()
}
