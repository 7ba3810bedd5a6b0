//! The memory behind `Store.empty`.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;

/// Pinned memory, lent as bytes through the buffer protocol.
#[pyclass(frozen, module = "rowire._native")]
pub struct Pinned(rowire::Pinned);

impl From<rowire::Pinned> for Pinned {
    fn from(memory: rowire::Pinned) -> Pinned {
        Pinned(memory)
    }
}

#[pymethods]
impl Pinned {
    /// # Safety
    ///
    /// `view` must be a `Py_buffer` to fill in, as CPython passes.
    unsafe fn __getbuffer__(
        this: Bound<'_, Pinned>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = &this.get().0;
        let len = memory.shape().iter().product::<usize>() * memory.dtype().size();
        let (data, len) = (memory.as_mut_ptr().cast(), len as isize);
        // SAFETY: the view gets a reference to us, so the memory outlasts it. We never touch it.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), data, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
