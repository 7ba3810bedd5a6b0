//! The part of an op that is on GPUs.
//!
//! If any input is on a GPU, an `GpuSource` sums them all and stands in for them; if any output is,
//! an `GpuSink` takes the values and fills them all. Chunks then move as they do for host tensors,
//! except in a local store whose table is on a GPU, where the values never leave the GPUs.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use rowire_gpu::{GpuSink, GpuSource, Gpus, SourceRows, Values};
use rowire_kernels::Pick;
use rowire_transport::one_sided::{Local, Nic};

use super::borrow::{self, Input, Loan, Output};
use super::op::Op;
use super::selection::{Chunk, Rows, Selection};
use crate::error::{Error, Result};
use crate::protocol::table::TableInfo;
use crate::server::lane::Lane;

#[derive(Default)]
pub(super) struct Staging {
    pub outflow: Option<GpuSource>,
    pub inflow: Option<GpuSink>,
    /// Why the outputs cannot be filled.
    failure: Option<Error>,
    /// The op waits for a GPU, which no descriptor tells of.
    pub polling: bool,
}

impl Selection {
    /// Where each of the op's rows, in the order of its legs, is in the caller's tensors.
    fn order(&mut self, table: &TableInfo) -> Pick<'_> {
        let (width, count) =
            (table.spec.width(), self.legs.last().map_or(0, |leg| leg.entries.end));
        match self.rows {
            Rows::Sorted => Pick::rows(self.groups.places(0..count), width),
            Rows::Listed if !self.places.is_empty() => Pick::rows(&self.places, width),
            Rows::All if !table.placement.is_natural() => {
                let legs = self.legs.iter().enumerate();
                let rows = legs.flat_map(|(slice, leg)| {
                    (0..leg.entries.len() as u64)
                        .map(move |index| table.placement.row(slice, index))
                });
                self.scratch.clear();
                self.scratch.extend(rows);
                Pick::rows(&self.scratch, width)
            }
            Rows::All | Rows::Listed => Pick::span(0..count * width),
        }
    }

    /// The op's part of a table that is one slice.
    fn in_table(&self, table: &TableInfo) -> Pick<'_> {
        match self.rows {
            Rows::All => Pick::span(0..table.slice_len(0)),
            Rows::Sorted => Pick::rows(self.groups.ids(), table.spec.width()),
            Rows::Listed => Pick::rows(&self.ids, table.spec.width()),
        }
    }

    /// A chunk's bytes among those of all legs, at `size` bytes an element.
    pub(super) fn among_legs(&self, chunk: &Chunk, width: usize, size: usize) -> Range<usize> {
        let before = self.legs[chunk.slice].entries.start * width;
        (before + chunk.elements.start) * size..(before + chunk.elements.end) * size
    }
}

impl Op {
    /// Queues the GPUs' work on the op's tensors, if any is on a GPU. `home` is the GPU of a local
    /// store's table.
    pub fn stage(&mut self, gpus: &Arc<Gpus>, home: Option<u32>, loan: &Loan) -> Result<()> {
        let (sends, fetches) =
            (self.inputs.iter().any(Input::is_on_gpu), self.outputs.iter().any(Output::is_on_gpu));
        if !sends && !fetches {
            return Ok(());
        }
        let (merges, info, plan) = (self.merges(), &*self.table.info, &mut *self.plan);
        let staging = self.staging.insert(Box::default());
        if sends {
            let selection = match plan.rows {
                Rows::Sorted if merges => SourceRows::Merged {
                    ids: &plan.ids,
                    groups: &plan.groups,
                    width: info.spec.width(),
                },
                _ => Some(plan.order(info))
                    .filter(|order| order.row_ids().is_some())
                    .map_or(SourceRows::Whole, SourceRows::Rows),
            };
            staging.outflow = Some(borrow::outflow(gpus, &self.inputs, selection, home, loan)?);
        }
        if fetches {
            staging.inflow = Some(borrow::inflow(
                gpus,
                info.spec.dtype,
                &self.outputs,
                plan.order(info),
                home,
                loan,
            )?);
        }
        Ok(())
    }

    /// Whether the GPUs have made what the op is to send. An error means that they never will.
    pub(super) fn has_values(&mut self) -> Result<bool> {
        let Some(Staging { outflow: Some(outflow), polling, .. }) = self.staging.as_deref_mut()
        else {
            return Ok(true);
        };
        *polling = !outflow.is_ready().map_err(Error::gpu)?;
        Ok(!*polling)
    }

    /// Once all values have been fetched: whether they have reached every output.
    pub(super) fn has_filled_outputs(&mut self) -> Result<bool> {
        let Some(Staging { inflow: Some(inflow), failure, polling, .. }) =
            self.staging.as_deref_mut()
        else {
            return Ok(true);
        };
        failure.take().map_or(Ok(()), Err)?;
        *polling = !inflow.finish().map_err(Error::gpu)?;
        let mut on_host = self.outputs.iter_mut().filter(|output| !*polling && !output.is_on_gpu());
        on_host.try_for_each(|output| inflow.download(output.bytes())).map_err(Error::gpu)?;
        Ok(!*polling)
    }

    /// Hands the whole of a push or a write to a local store's table on a GPU, if it is on GPUs
    /// itself, and says whether it was.
    pub(super) fn send_on_gpu(&mut self, lane: &mut Lane) -> bool {
        let Some(outflow) = self.staging.as_ref().and_then(|staging| staging.outflow.as_ref())
        else {
            return false;
        };
        let (info, values) = (&self.table.info, Values::Device(outflow));
        if let Err(error) = lane.change(info.id, self.plan.in_table(info), values, self.writes()) {
            self.error = Some(error.within(self.describe()));
        }
        true
    }

    /// Reads the whole of a pull from a local store's table on a GPU.
    pub(super) fn fetch_on_gpu(&mut self, lane: &Lane) -> Result<()> {
        let (info, leg) = (&self.table.info, &mut self.plan.legs[0]);
        let len = leg.entries.len() * info.spec.width();
        let Some(weights) =
            lane.weights(info.id).filter(|_| std::mem::replace(&mut leg.fetched, len) < len)
        else {
            return Ok(());
        };
        let at = self.plan.in_table(info);
        match self.staging.as_mut().and_then(|staging| staging.inflow.as_mut()) {
            Some(inflow) => weights.read_into(at, inflow),
            None => self.outputs.iter_mut().try_for_each(|output| weights.read(at, output.bytes())),
        }
    }
}

impl Staging {
    /// The first of a leg's `remaining` chunks, once it is on the host. A push that has begun
    /// cannot be taken back, so an error here ends the store.
    pub fn peek(
        &mut self,
        leg: usize,
        remaining: impl Iterator<Item = Range<usize>>,
    ) -> io::Result<Option<&[u8]>> {
        let Some(outflow) = &mut self.outflow else { return Ok(None) };
        let values =
            outflow.peek(leg, remaining).map_err(|error| io::Error::other(Error::gpu(error)))?;
        self.polling |= values.is_none();
        Ok(values)
    }

    /// See [`GpuSink::target`]. After a failure, chunks are left to [`Staging::put`].
    pub fn target(&mut self, bytes: Range<usize>, nic: &Arc<dyn Nic>) -> Poll<Option<Local>> {
        let Some(inflow) = self.inflow.as_mut().filter(|_| self.failure.is_none()) else {
            return Poll::Ready(None);
        };
        let target = borrow::lend_inflow(inflow, bytes, nic).unwrap_or_else(|error| {
            self.failure = Some(error);
            Poll::Ready(None)
        });
        self.polling |= target.is_pending();
        target
    }

    /// See [`GpuSink::put`]. After a failure, chunks are dropped, and the op fails at its end.
    pub fn put(
        &mut self,
        bytes: Range<usize>,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Option<bool> {
        let Some(inflow) = self.inflow.as_mut().filter(|_| self.failure.is_none()) else {
            return Some(true);
        };
        let put = inflow.put(bytes, fill).unwrap_or_else(|error| {
            self.failure = Some(Error::gpu(error));
            Some(true)
        });
        self.polling |= put.is_none();
        put
    }
}
