//! Importing tensors: whatever has the buffer protocol or DLPack, on any context.
//!
//! What cannot be viewed where it lies (a list, a byte-swapped array) is first converted by
//! `rowire/_arrays.py`. That will do for an input, and never for an output.
//!
//! Each `stream` is the caller's `stream=`, which `rowire/_gpu.py` reads for a tensor on a GPU.

mod buffer;
mod dlpack;
mod download;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, intern};
use rowire::{Context, DType, Tensor, TensorMut};
use smallvec::SmallVec;

pub use self::download::to_host;
use crate::Object;
use crate::error::{Result, bail, type_name};

/// A Python object's elements, which stay where they are for as long as this lives.
pub struct Imported {
    data: *mut u8,
    dtype: DType,
    context: Context,
    /// On a GPU, the `CUstream` on which the elements are ready.
    stream: usize,
    shape: SmallVec<[usize; 4]>,
    /// In bytes, one for each axis. `None` for row-major order without gaps.
    strides: Option<SmallVec<[isize; 4]>>,
    access: Access,
    _owner: Owner,
}

// SAFETY: the elements belong to no thread, and each `Owner` takes the GIL to release them.
unsafe impl Send for Imported {}
// SAFETY: a shared `Imported` only reads.
unsafe impl Sync for Imported {}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Writable,
    ReadOnly,
    /// The elements are a copy of the object's.
    Copied,
}

#[expect(dead_code, reason = "each is held only to be dropped")]
enum Owner {
    Buffer(buffer::Export),
    DLPack(dlpack::Managed),
    Ids(Vec<i64>),
}

impl Imported {
    /// Values to read. Python's own numbers, which have no dtype, are given `dtype`.
    pub fn input(
        object: &Object<'_>,
        dtype: Option<DType>,
        stream: Option<&Object<'_>>,
    ) -> Result<Imported> {
        match Imported::in_place(object, stream)? {
            Some(tensor) => Ok(tensor),
            None => Imported::converted(object, "from_values", dtype.map(DType::name), stream),
        }
    }

    /// Row ids, of a table of `rows` rows if that is known.
    pub fn ids(
        object: &Object<'_>,
        rows: Option<usize>,
        stream: Option<&Object<'_>>,
    ) -> Result<Imported> {
        if let Some(ids) = Imported::plain_ids(object) {
            return Ok(ids);
        }
        match Imported::in_place(object, stream)? {
            Some(tensor) => Ok(tensor),
            None => Imported::converted(object, "from_ids", rows, stream),
        }
    }

    /// Memory to fill, which is certain to be the object's own.
    pub fn output(object: &Object<'_>, stream: Option<&Object<'_>>) -> Result<Imported> {
        let Some(tensor) = Imported::in_place(object, stream)? else {
            bail!(
                DType,
                "this {} cannot be filled in place; pass an array in native byte order",
                type_name(object)
            );
        };
        match tensor.access {
            Access::ReadOnly => bail!(Invalid, "the output is read-only"),
            Access::Copied => bail!(Invalid, "the output lends only a copy of its elements"),
            Access::Writable if tensor.is_broadcast() => {
                bail!(Invalid, "the output is broadcast, so its elements share memory")
            }
            Access::Writable => Ok(tensor),
        }
    }

    fn in_place(object: &Object<'_>, stream: Option<&Object<'_>>) -> Result<Option<Imported>> {
        match buffer::is_offered(object) {
            // Some libraries' arrays offer a buffer, and refuse it when they are on a GPU.
            true => match buffer::import(object) {
                Err(_) if dlpack::gpu_of(object).is_some() => dlpack::import(object, stream),
                imported => imported,
            },
            false => dlpack::import(object, stream),
        }
    }

    fn converted<'py>(
        object: &Object<'py>,
        converter: &str,
        hint: impl IntoPyObject<'py>,
        stream: Option<&Object<'_>>,
    ) -> Result<Imported> {
        let py = object.py();
        let array = arrays(py)?.call_method1(converter, (object, hint.into_bound_py_any(py)?))?;
        match Imported::in_place(&array, stream)? {
            Some(tensor) => Ok(tensor),
            None => bail!(DType, "a {} is not a tensor", type_name(object)),
        }
    }

    /// An `int` or a flat list of them, which are common enough to be spared NumPy.
    fn plain_ids(object: &Object<'_>) -> Option<Imported> {
        let id = |item: &Object<'_>| item.cast_exact::<PyInt>().ok()?.extract::<i64>().ok();
        let (mut ids, shape): (Vec<_>, &[_]) = match object.cast_exact::<PyList>() {
            Ok(list) => (list.iter().map(|item| id(&item)).collect::<Option<_>>()?, &[list.len()]),
            Err(_) => (vec![id(object)?], &[]),
        };
        Some(Imported {
            data: ids.as_mut_ptr().cast(),
            dtype: DType::I64,
            context: Context::Cpu,
            stream: 0,
            shape: shape.into(),
            strides: None,
            access: Access::Copied,
            _owner: Owner::Ids(ids),
        })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn view(&self) -> Tensor<'_> {
        let strides = self.strides.as_deref();
        // SAFETY: the exporter described these elements, and keeps them while we hold its export.
        // As for any native code that releases the GIL, the user leaves them alone during a call.
        // The stream is the caller's or its framework's, and outlasts the call that names it.
        unsafe {
            Tensor::from_raw(self.data, self.dtype, self.context, &self.shape, strides)
                .on_stream(self.stream)
        }
    }

    /// # Safety
    ///
    /// This must come from [`Imported::output`]. No other view in use may share its memory, except
    /// as [`rowire::foreign::Overlaps`] allows.
    pub unsafe fn view_mut(&mut self) -> TensorMut<'_> {
        let strides = self.strides.as_deref();
        // SAFETY: as in `view`. The exporter allows writing, and our caller rules out aliases.
        unsafe {
            TensorMut::from_raw(self.data, self.dtype, self.context, &self.shape, strides)
                .on_stream(self.stream)
        }
    }

    fn is_broadcast(&self) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().flatten());
        axes.any(|(&len, &stride)| len > 1 && stride == 0) && !self.shape.contains(&0)
    }
}

/// A new array: a PyTorch tensor on the device of `like` if that is one, and otherwise NumPy's.
pub fn empty<'py>(
    py: Python<'py>,
    shape: &[usize],
    dtype: DType,
    like: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    arrays(py)?.call_method1(intern!(py, "empty"), (PyTuple::new(py, shape)?, dtype.name(), like))
}

/// The ids and rows of `value` if it is PyTorch's sparse tensor, for a table of this shape.
pub fn split_sparse<'py>(
    value: &Object<'py>,
    shape: &[usize],
    stream: Option<&Object<'py>>,
) -> PyResult<Option<(Object<'py>, Object<'py>)>> {
    let (py, shape) = (value.py(), PyTuple::new(value.py(), shape)?);
    py.import("rowire._sparse")?.call_method1("split", (value, shape, stream))?.extract()
}

/// For an async call, an alias of a PyTorch tensor that nobody else has. An export holds only the
/// tensor, whose `data` may meanwhile be pointed at other memory, as `model.half()` does.
pub fn steady<'py>(object: &Object<'py>, is_async: bool) -> PyResult<Object<'py>> {
    let detach = if is_async { object.getattr_opt(intern!(object.py(), "detach"))? } else { None };
    detach.map_or_else(|| Ok(object.clone()), |detach| detach.call0())
}

/// Whether this is a tensor, as opposed to a number (NumPy's too) or a list of numbers.
pub fn is_tensor(object: &Object<'_>) -> PyResult<bool> {
    Ok(!is_number(object)?
        && (buffer::is_offered(object) || object.hasattr(intern!(object.py(), "__dlpack__"))?))
}

pub fn is_number(object: &Object<'_>) -> PyResult<bool> {
    static SCALAR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
        || object.get_type().is_subclass(SCALAR.import(object.py(), "numpy", "generic")?)?)
}

pub fn parse_dtype(name: &str) -> Result<DType> {
    name.parse().or_else(|unknown| bail!(DType, "{unknown}"))
}

fn arrays(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static ARRAYS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(ARRAYS.get_or_try_init(py, || py.import("rowire._arrays").map(Bound::unbind))?.bind(py))
}

/// An exporter's list of one number for each axis, which may be null if there are none.
///
/// # Safety
///
/// Unless it is null, `first` must point to `ndim` numbers that last for `'a`.
unsafe fn axes<'a, T>(first: *const T, ndim: i32) -> Option<&'a [T]> {
    match usize::try_from(ndim).ok()? {
        0 => Some(&[]),
        // SAFETY: our caller's promise.
        ndim => (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, ndim) }),
    }
}
