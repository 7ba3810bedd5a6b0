//! Dense chunks that a NIC moves by itself, from and to the caller's tensors.
//!
//! A push is written into the lane's ring from where it lies. A pull takes three steps, so that no
//! peer ever writes to an output and no lane ever waits for a reader:
//!
//! 1. The worker asks the lane to *lend* the chunk, and gets its address and the slice's version.
//! 2. Its NIC reads the chunk.
//! 3. It returns the loan. The lane sends the values after all if they have changed since.

use std::io;
use std::sync::Arc;
use std::task::Poll;

use rowire_kernels::DType;
use rowire_transport::Registry;
use rowire_transport::one_sided::{Local, Nic};

use super::borrow::{lend, lend_outflow};
use super::op::Op;
use super::route::Route;
use super::selection::{Chunk, Rows};
use super::source::bytes;
use crate::protocol::frame::Header;

/// A smaller tensor is copied in less time than a completion, or a loan's round trips, would take.
const SMALLEST: usize = 64 << 10;

impl Op {
    fn is_large_and_dense(&self) -> bool {
        self.plan.rows == Rows::All && self.bytes() >= SMALLEST
    }

    /// Notes whether its one input, and its one output, lie in memory from `Store::empty`.
    pub fn find_registrable(&mut self, registry: &Registry) {
        if !self.is_large_and_dense() {
            return;
        }
        if let [only] = &self.inputs[..] {
            self.registrable.0 = registry.find(only.bytes());
        }
        // An output of bools is mended when it is let go, which may be before the NIC is done.
        if let ([only], false) = (&mut self.outputs[..], self.table.info.spec.dtype == DType::Bool)
        {
            self.registrable.1 = registry.find(only.bytes());
        }
    }

    /// Whether a NIC may still be using its tensors. It must not end before then.
    pub(super) fn is_lent(&self) -> bool {
        Arc::strong_count(&self.plan.claim) > 1
    }

    /// Where `nic` can take a chunk from, if it can.
    fn source(&mut self, chunk: &Chunk, nic: &Arc<dyn Nic>) -> Option<Local> {
        let worthwhile = self.is_large_and_dense();
        if let Some(outflow) = self.staging.as_mut().and_then(|staging| staging.outflow.as_mut()) {
            let (width, size) = (self.table.info.spec.width(), outflow.dtype().size());
            let bytes = self.plan.among_legs(chunk, width, size);
            return worthwhile.then(|| lend_outflow(outflow, chunk.slice, bytes, nic))?;
        }
        let (memory, info) = (self.registrable.0.as_ref()?, &self.table.info);
        let (_, from) = self.plan.locate(info, chunk);
        let span = from.row_ids().is_none().then(|| bytes(info.spec.dtype, from.extent()))?;
        lend(memory.with(nic)?, &self.inputs.first()?.bytes()[span])
    }

    /// Where `nic` can put a chunk now, if it can.
    pub(super) fn target(&mut self, chunk: &Chunk, nic: &Arc<dyn Nic>) -> Option<Local> {
        let Poll::Ready(target) = self.poll_target(chunk, nic) else { return None };
        target
    }

    /// The same, but pending while a GPU's earlier work may use the place.
    pub(super) fn poll_target(&mut self, chunk: &Chunk, nic: &Arc<dyn Nic>) -> Poll<Option<Local>> {
        let (worthwhile, spec) = (self.is_large_and_dense(), &self.table.info.spec);
        match self.staging.as_mut().filter(|staging| worthwhile && staging.inflow.is_some()) {
            Some(staging) => {
                staging.target(self.plan.among_legs(chunk, spec.width(), spec.dtype.size()), nic)
            }
            None => Poll::Ready(self.host_target(chunk, nic)),
        }
    }

    fn host_target(&mut self, chunk: &Chunk, nic: &Arc<dyn Nic>) -> Option<Local> {
        let (memory, info) = (self.registrable.1.as_ref()?, &self.table.info);
        let (_, to) = self.plan.locate(info, chunk);
        let span = to.row_ids().is_none().then(|| bytes(info.spec.dtype, to.extent()))?;
        lend(memory.with(nic)?, &self.outputs.first_mut()?.bytes()[span])
    }

    /// Sends a chunk of `len` bytes without a copy if it can, and says whether it did.
    pub(super) fn send_in_place(
        &mut self,
        header: Header,
        chunk: &Chunk,
        len: usize,
        route: &mut Route,
    ) -> io::Result<bool> {
        let nic = route.channel.nic().filter(|_| !route.channel.is_oversized(len));
        let Some(source) = nic.and_then(|nic| self.source(chunk, nic)) else { return Ok(false) };
        route.send_in_place(header, source, &self.plan.claim).map(|()| true)
    }
}
