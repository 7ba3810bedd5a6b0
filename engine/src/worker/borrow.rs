//! Lending the caller's tensors to ops, which other threads may drive.
//!
//! This is the engine's only `unsafe`. The rule that makes it sound: an op's views are dropped
//! before its ticket finishes, and whoever holds a [`Loan`] keeps the memory borrowed until then.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;

use rowire_gpu::{GpuSink, GpuSource, Gpus, SourceRows};
use rowire_kernels::{Buffer, Context, DType, Pick, Tensor, TensorMut};
use rowire_transport::one_sided::{Local, Nic, Registration};
use smallvec::SmallVec;

use crate::error::{Error, ErrorKind, Result};

/// The promise that tensors stay borrowed for as long as the ops made from them exist. Only
/// `api::submit` makes one: it either waits for those ops, or hands their owner to the driver.
pub(crate) struct Loan(());

impl Loan {
    pub fn until_finished() -> Loan {
        Loan(())
    }
}

/// A copy of a host tensor without gaps, if its own memory will not do for the kernels.
fn packed_copy(tensor: &Tensor<'_>, filled: bool) -> Result<Option<Buffer>> {
    if tensor.as_bytes().is_some() || tensor.context() != Context::Cpu {
        return Ok(None);
    }
    let (mut copy, len) = (Buffer::default(), tensor.len().saturating_mul(tensor.dtype().size()));
    let no_room =
        |why| Error::new(ErrorKind::OutOfMemory, format!("cannot pack a strided tensor: {why}"));
    copy.try_resize(len).map_err(no_room)?;
    if filled {
        tensor.pack(&mut copy);
    }
    Ok(Some(copy))
}

/// A copy of any tensor on the host, if its own memory will not do for the host's kernels.
pub(crate) fn host_copy(tensor: &Tensor<'_>, gpus: &Arc<Gpus>) -> Result<Option<Buffer>> {
    if is_on_gpu(tensor) {
        gpus.download(tensor).map(Some).map_err(Error::gpu)
    } else {
        packed_copy(tensor, true)
    }
}

/// An empty tensor is anywhere.
fn is_on_gpu(tensor: &Tensor<'_>) -> bool {
    tensor.context() != Context::Cpu && !tensor.is_empty()
}

/// The bytes of a tensor for which [`host_copy`] gave `copy`.
pub(crate) fn packed<'a>(tensor: &'a Tensor<'_>, copy: &'a Option<Buffer>) -> &'a [u8] {
    copy.as_deref().or(tensor.as_bytes()).unwrap_or_default()
}

pub(crate) struct Input {
    view: Tensor<'static>,
    copy: Option<Buffer>,
}

impl Input {
    pub fn new(tensor: &Tensor<'_>, _: &Loan) -> Result<Input> {
        // SAFETY: only the lifetime changes, and the loan outlasts us. If the memory is also an
        // output, no slice of it is held across a write: see `Input::bytes`.
        let view = unsafe { std::mem::transmute::<Tensor<'_>, Tensor<'static>>(tensor.clone()) };
        Ok(Input { copy: packed_copy(tensor, true)?, view })
    }

    pub fn is_on_gpu(&self) -> bool {
        is_on_gpu(&self.view)
    }

    /// Use the result for one chunk, and drop it before any output is written.
    pub fn bytes(&self) -> &[u8] {
        packed(&self.view, &self.copy)
    }
}

pub(crate) struct Output {
    view: TensorMut<'static>,
    copy: Option<Buffer>,
}

impl Output {
    pub fn new(tensor: TensorMut<'_>, _: &Loan) -> Result<Output> {
        let copy = packed_copy(tensor.as_tensor(), false)?;
        // SAFETY: only the lifetime changes, and the loan outlasts us.
        let view = unsafe { std::mem::transmute::<TensorMut<'_>, TensorMut<'static>>(tensor) };
        Ok(Output { view, copy })
    }

    pub fn is_on_gpu(&self) -> bool {
        is_on_gpu(self.view.as_tensor())
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `drop` makes a tensor of bools valid before the caller has it back.
        self.copy.as_deref_mut().or(unsafe { self.view.as_mut_bytes() }).unwrap_or_default()
    }

    /// Hands the caller a complete result.
    pub fn deliver(mut self) {
        if let Some(copy) = self.copy.take() {
            self.view.unpack(&copy);
        }
    }
}

impl Drop for Output {
    /// A table of bools may have been given other bytes than 0 and 1, which Rust must never see.
    fn drop(&mut self) {
        if self.view.dtype() == DType::Bool {
            self.bytes().iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
    }
}

/// Lends a NIC some `bytes` of an op's input, or of its output. Only a route may keep the result,
/// along with the op's claim.
pub(super) fn lend(registration: Arc<Registration>, bytes: &[u8]) -> Option<Local> {
    // SAFETY: the loan outlasts the op, which does not end while a route holds its claim. The route
    // does so until the transfer has passed its mark, or the link is gone.
    unsafe { Local::new(registration, bytes.as_ptr() as u64, bytes.len()) }
}

/// As [`lend`], for the values that GPUs have made of an op's inputs.
pub(super) fn lend_outflow(
    outflow: &mut GpuSource,
    leg: usize,
    bytes: Range<usize>,
    nic: &Arc<dyn Nic>,
) -> Option<Local> {
    // SAFETY: an op keeps its outflow while a route holds its claim.
    unsafe { outflow.source(leg, bytes, nic) }
}

/// As [`lend`], for the place where an op's values land on a GPU.
pub(super) fn lend_inflow(
    inflow: &mut GpuSink,
    bytes: Range<usize>,
    nic: &Arc<dyn Nic>,
) -> Result<Poll<Option<Local>>> {
    // SAFETY: an op neither finishes nor drops its inflow while a route holds its claim, and the
    // route asks for a chunk again only once the NIC has read it.
    unsafe { inflow.target(bytes, nic) }.map_err(Error::gpu)
}

/// Queues the sum of an op's `inputs` on the GPUs. The op must drop the result before them.
pub(super) fn outflow(
    gpus: &Arc<Gpus>,
    inputs: &[Input],
    selection: SourceRows<'_>,
    home: Option<u32>,
    _: &Loan,
) -> Result<GpuSource> {
    let views = inputs.iter().map(|input| match input.is_on_gpu() {
        true => input.view.clone(),
        false => Tensor::from_bytes(input.bytes(), input.view.dtype()),
    });
    let views: SmallVec<[_; 8]> = views.collect();
    // SAFETY: the loan outlasts the op, and an input's copy is on the heap until the op drops it.
    unsafe { GpuSource::new(gpus, &views, selection, home) }.map_err(Error::gpu)
}

/// Prepares to fill those of an op's `outputs` that are on GPUs.
pub(super) fn inflow(
    gpus: &Arc<Gpus>,
    dtype: DType,
    outputs: &[Output],
    order: Pick<'_>,
    home: Option<u32>,
    _: &Loan,
) -> Result<GpuSink> {
    let views = outputs.iter().filter(|output| output.is_on_gpu()).map(|output| {
        // SAFETY: only the lifetime changes, and the loan outlasts the op.
        unsafe {
            std::mem::transmute::<Tensor<'_>, Tensor<'static>>(output.view.as_tensor().clone())
        }
    });
    // SAFETY: outputs are writable, and the loan outlasts the op.
    unsafe { GpuSink::new(gpus, dtype, &views.collect::<SmallVec<[_; 8]>>(), order, home) }
        .map_err(Error::gpu)
}

/// The owner of an async call's buffers, at an address that stays put while ops point into it.
pub(crate) struct OwnedBuffers<B>(NonNull<B>);

// SAFETY: a `OwnedBuffers` owns its `B`, as a `Box` would.
unsafe impl<B: Send> Send for OwnedBuffers<B> {}
// SAFETY: a shared `OwnedBuffers` gives no access to its `B`.
unsafe impl<B: Send> Sync for OwnedBuffers<B> {}

impl<B> OwnedBuffers<B> {
    pub fn new(buffers: B) -> OwnedBuffers<B> {
        OwnedBuffers(NonNull::from(Box::leak(Box::new(buffers))))
    }

    pub fn get_mut(&mut self) -> &mut B {
        // SAFETY: we own the value, and this is called before any op points into it.
        unsafe { self.0.as_mut() }
    }

    pub fn into_inner(self) -> B {
        // SAFETY: the pointer came from a `Box`, and `ManuallyDrop` keeps us from freeing it again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for OwnedBuffers<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a `Box`, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
