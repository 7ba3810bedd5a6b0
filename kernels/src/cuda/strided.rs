//! Packing and unpacking tensors of any strides and alignment.

use super::error::ensure;
use super::launch::{PIECE, word};
use super::{Gpu, Result, Span};
use crate::{Context, DType, Tensor};

/// The most axes that remain once those without gaps are joined. Each has two places or more, so
/// only a tensor of billions of elements can have too many.
const AXES: usize = 32;

/// A tensor as words, each of which one thread moves.
#[repr(C)]
struct Strided {
    tensor: u64,
    packed: u64,
    words: usize,
    rank: usize,
    /// The innermost first.
    axes: [Axis; AXES],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Axis {
    len: usize,
    /// In bytes.
    stride: isize,
}

impl Gpu {
    /// Copies a tensor's elements to the start of `packed`, in row-major order.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work), for the tensor's memory too.
    pub unsafe fn pack(&self, packed: Span, tensor: &Tensor<'_>) -> Result<()> {
        let Some((strided, size)) = Strided::new(tensor, packed, PIECE)? else { return Ok(()) };
        // SAFETY: our caller's promise, and the length was checked.
        unsafe { self.launch(("pack", word(size)), strided.words, &strided) }
    }

    /// Copies row-major elements into a tensor. As a `bool`, any byte but zero is true.
    ///
    /// # Safety
    ///
    /// The rules of [queued work](super#queued-work), for the tensor's memory too, which must be
    /// writable.
    pub unsafe fn unpack(&self, tensor: &Tensor<'_>, packed: Span) -> Result<()> {
        let flags = tensor.dtype() == DType::Bool;
        let widest = if flags { 1 } else { PIECE };
        let Some((strided, size)) = Strided::new(tensor, packed, widest)? else { return Ok(()) };
        let kernel = ("unpack", if flags { "bool" } else { word(size) });
        // SAFETY: our caller's promise, and the length was checked.
        unsafe { self.launch(kernel, strided.words, &strided) }
    }
}

impl Strided {
    /// Describes `tensor` in the largest words that its layout allows, of at most `widest` bytes,
    /// and gives their size too. `None` for an empty tensor.
    fn new(tensor: &Tensor<'_>, packed: Span, widest: usize) -> Result<Option<(Strided, usize)>> {
        if tensor.is_empty() {
            return Ok(None);
        }
        ensure!(tensor.context() != Context::Cpu, "a GPU cannot reach a tensor on the host");
        let bytes = tensor.len().saturating_mul(tensor.dtype().size());
        let address = tensor.as_ptr().addr();
        let packed = packed.holding(bytes, DType::U8)?;
        let (mut axes, rank) = byte_axes(tensor, bytes)?;

        // The word is the largest power of two that divides both addresses, every stride and the run.
        let offsets = axes[1..rank].iter().fold(0, |all, axis| all | axis.stride.unsigned_abs());
        let size =
            1 << (address | packed as usize | offsets | axes[0].len | widest).trailing_zeros();
        axes[0] = Axis { len: axes[0].len / size, stride: size as isize };
        let strided = Strided { tensor: address as u64, packed, words: bytes / size, rank, axes };
        Ok(Some((strided, size)))
    }
}

/// The fewest axes that reach the tensor's bytes in order, and their number. The first is a run of
/// bytes without gaps.
fn byte_axes(tensor: &Tensor<'_>, bytes: usize) -> Result<([Axis; AXES], usize)> {
    let mut axes = [Axis::default(); AXES];
    let mut rank = 1;
    let Some(strides) = tensor.strides() else {
        axes[0] = Axis { len: bytes, stride: 1 };
        return Ok((axes, rank));
    };
    axes[0] = Axis { len: tensor.dtype().size(), stride: 1 };
    for (&len, &stride) in tensor.shape().iter().zip(strides).rev() {
        let inner = &mut axes[rank - 1];
        if len == 1 || inner.stride.checked_mul(inner.len as isize) == Some(stride) {
            inner.len *= len;
        } else {
            ensure!(rank < AXES, "a tensor on a GPU can have gaps along at most {} axes", AXES - 1);
            axes[rank] = Axis { len, stride };
            rank += 1;
        }
    }
    Ok((axes, rank))
}
