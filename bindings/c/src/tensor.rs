//! Viewing a `DLTensor`.

use std::ffi::c_void;

use rowire::foreign::DLTensor;
use rowire::{Context, DType, Tensor, TensorMut};
use smallvec::SmallVec;

use crate::argument::{array, required};
use crate::status::{Result, bail};

/// The most axes that ids or a table have, twice: rows have the axes of both.
const MOST_AXES: i32 = 64;

/// A description that has been checked, and copied from C's.
pub(crate) struct Described {
    data: *mut u8,
    dtype: DType,
    context: Context,
    stream: usize,
    shape: SmallVec<[usize; 4]>,
    /// In bytes.
    strides: Option<SmallVec<[isize; 4]>>,
}

impl Described {
    /// # Safety
    ///
    /// The header's rules for pointers and for buffers, for as long as any view is in use.
    pub unsafe fn new(
        tensor: *const DLTensor,
        stream: *mut c_void,
        name: &str,
    ) -> Result<Described> {
        // SAFETY: our caller's promise.
        unsafe { Described::read(required(tensor, name)?, stream.addr()) }
            .map_err(|failure| failure.within(name))
    }

    /// [`Described::new`] for a tensor that may be null.
    pub unsafe fn optional(
        tensor: *const DLTensor,
        stream: *mut c_void,
        name: &str,
    ) -> Result<Option<Described>> {
        // SAFETY: our caller's promise.
        (!tensor.is_null()).then(|| unsafe { Described::new(tensor, stream, name) }).transpose()
    }

    unsafe fn read(tensor: &DLTensor, stream: usize) -> Result<Described> {
        let (dtype, context) = (tensor.dtype.dtype()?, tensor.device.context()?);
        // SAFETY: our caller's promise.
        let shape = unsafe { shape(tensor.shape, tensor.ndim) }?;
        let is_empty = shape.contains(&0);
        if tensor.data.is_null() && !is_empty {
            bail!(ROWIRE_BAD_ARGUMENT, "data is null");
        }
        let strides = match tensor.strides.is_null() || is_empty {
            true => None,
            // SAFETY: our caller's promise.
            false => Some(unsafe { array(tensor.strides, shape.len(), "strides") }?),
        };
        let size = dtype.size() as isize;
        if !is_addressable(&shape, strides, size) || tensor.byte_offset > isize::MAX as u64 {
            bail!(
                ROWIRE_BAD_ARGUMENT,
                "its shape, strides and byte_offset reach beyond any memory"
            );
        }
        // Only the stride of an axis of one element can wrap, and it is never taken.
        let in_bytes = |&stride: &i64| (stride as isize).wrapping_mul(size);
        let strides = strides.map(|strides| strides.iter().map(in_bytes).collect());
        let data = tensor.data.wrapping_add(tensor.byte_offset as usize);
        Ok(Described { data, dtype, context, stream, shape, strides })
    }

    /// Its stream and its GPU, if it names a stream that only one GPU has. The streams up to 2 are
    /// CUDA's default ones.
    pub fn own_stream(&self) -> Option<(usize, Context)> {
        (self.context != Context::Cpu && self.stream > 2).then_some((self.stream, self.context))
    }

    pub fn is_broadcast(&self) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().flatten());
        axes.any(|(&len, &stride)| len > 1 && stride == 0)
    }

    pub fn view<'a>(&self) -> Tensor<'a> {
        let strides = self.strides.as_deref();
        // SAFETY: the promise made to `new`, which covers the stream too.
        unsafe {
            Tensor::from_raw(self.data, self.dtype, self.context, &self.shape, strides)
                .on_stream(self.stream)
        }
    }

    /// # Safety
    ///
    /// It must be an output that has passed [`rowire::foreign::Overlaps`], and not be broadcast.
    pub unsafe fn view_mut<'a>(&self) -> TensorMut<'a> {
        let strides = self.strides.as_deref();
        // SAFETY: as in `view`, and our caller rules out aliases.
        unsafe {
            TensorMut::from_raw(self.data, self.dtype, self.context, &self.shape, strides)
                .on_stream(self.stream)
        }
    }
}

/// # Safety
///
/// The header's rule for pointers.
pub(crate) unsafe fn shape(lens: *const i64, ndim: i32) -> Result<SmallVec<[usize; 4]>> {
    if !(0..=MOST_AXES).contains(&ndim) {
        bail!(ROWIRE_BAD_ARGUMENT, "ndim is {ndim}, and must be from 0 to {MOST_AXES}");
    }
    // SAFETY: our caller's promise.
    let lens = unsafe { array(lens, ndim as usize, "shape") }?;
    if lens.iter().any(|&len| len < 0) {
        bail!(ROWIRE_BAD_ARGUMENT, "the shape {lens:?} has a negative length");
    }
    Ok(lens.iter().map(|&len| len as usize).collect())
}

/// Whether the tensor's bytes, packed and as they lie, can be counted without overflow.
fn is_addressable(shape: &[usize], strides: Option<&[i64]>, size: isize) -> bool {
    let packed = shape.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len.max(1) as isize));
    let mut axes = shape.iter().zip(strides.unwrap_or_default()).filter(|&(&len, _)| len > 1);
    let reach = axes.try_fold(size, |reach, (&len, &stride)| {
        let step = (stride as isize).checked_abs()?.checked_mul(size)?;
        reach.checked_add(step.checked_mul(len as isize)?)
    });
    packed.and(reach).is_some()
}
