//! Calling an updater that is written in Python.
//!
//! It is given copies, which Python owns, so it may keep them for as long as it likes.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple};
use rowire::{Rows, Tensor, UpdaterResult};

use crate::error::{Result, bail};
use crate::interpreter::{unless_interruption, visit};
use crate::key;
use crate::tensor::Imported;

/// `adapter` is what `rowire._updaters.adapt` returns.
pub fn calling(adapter: Py<PyAny>) -> impl Fn(Rows<'_>) -> UpdaterResult + Send + Sync + 'static {
    move |rows| {
        let update =
            |py: Python<'_>| call(py, &adapter, rows).map_err(|error| explain(py, error.into()));
        Ok(visit(update).ok_or("the interpreter is exiting")??)
    }
}

fn call(py: Python<'_>, adapter: &Py<PyAny>, mut rows: Rows<'_>) -> Result<()> {
    let (shape, dtype) = (rows.pushed.shape(), rows.pushed.dtype());
    let copy = |tensor: &Tensor<'_>| PyByteArray::new(py, tensor.as_bytes().unwrap_or_default());
    let stored = adapter.bind(py).call1((
        key::to_python(py, rows.key),
        PyTuple::new(py, shape)?,
        dtype.name(),
        copy(&rows.pushed),
        copy(rows.stored.as_tensor()),
        PyByteArray::new(py, bytemuck::cast_slice(rows.ids)),
    ))?;
    // Imported only now: an updater may have given its tensor other memory, with `stored.data = x`.
    let stored = Imported::input(&stored, None)?;
    let changed = stored.view();
    if (changed.shape(), changed.dtype(), changed.context())
        != (shape, dtype, rows.pushed.context())
    {
        bail!(Shape, "the stored rows must keep their shape, dtype and device");
    }
    // SAFETY: the engine lends an updater plain bytes, which are never read as Rust's bools.
    unsafe { rows.stored.as_mut_bytes() }.into_iter().for_each(|bytes| changed.pack(bytes));
    Ok(())
}

/// Only text travels back from a server, so the text includes the traceback.
fn explain(py: Python<'_>, error: PyErr) -> String {
    let traceback = error.traceback(py).and_then(|traceback| traceback.format().ok());
    let text = format!("{error}\n{}", traceback.unwrap_or_default());
    unless_interruption(py, error);
    text.trim_end().to_owned()
}
