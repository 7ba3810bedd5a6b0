//! Calling an updater that is written in Python.
//!
//! It is given copies, which Python owns, so it may keep them for as long as it likes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple};
use rowire::{Context, Rows, Tensor, UpdaterResult};

use crate::error::{Result, bail};
use crate::interpreter::{unless_interruption, visit};
use crate::key;
use crate::tensor::import_input;

/// `adapter` is a `rowire._updaters.Adapter`.
pub fn calling(adapter: Py<PyAny>) -> impl Fn(Rows<'_>) -> UpdaterResult + Send + Sync + 'static {
    move |rows| {
        let update =
            |py: Python<'_>| call(py, &adapter, rows).map_err(|error| explain(py, error.into()));
        Ok(visit(update).ok_or("the interpreter is exiting")??)
    }
}

fn call(py: Python<'_>, adapter: &Py<PyAny>, mut rows: Rows<'_>) -> Result<()> {
    let (shape, dtype) = (rows.pushed.shape(), rows.pushed.dtype());
    let (key, axes) = (key::to_python(py, rows.key), PyTuple::new(py, shape)?);
    let (adapter, ids) = (adapter.bind(py), PyByteArray::new(py, bytemuck::cast_slice(rows.ids)));
    let tensors = [&rows.pushed, rows.stored.as_tensor()];
    if let Context::Cuda(device) = rows.pushed.context() {
        let [pushed, stored] = tensors.map(|tensor| tensor.as_ptr().addr());
        let arguments = (key, axes, dtype.name(), pushed, stored, ids, device);
        adapter.call_method1(intern!(py, "on_gpu"), arguments)?;
        return Ok(());
    }
    let copy = |tensor: &Tensor<'_>| PyByteArray::new(py, tensor.as_bytes().unwrap_or_default());
    let [pushed, stored] = tensors.map(copy);
    let arguments = (key, axes, dtype.name(), pushed, stored, ids);
    let stored = adapter.call_method1(intern!(py, "on_host"), arguments)?;
    // Imported only now: an updater may have given its tensor other memory, with `stored.data = x`.
    let stored = import_input(&stored, None, None)?;
    let changed = stored.view();
    if (changed.shape(), changed.dtype(), changed.context())
        != (shape, dtype, rows.pushed.context())
    {
        bail!(Shape, "the stored rows must keep their shape, dtype and device");
    }
    // SAFETY: the engine lends an updater plain bytes, which are never read as Rust's bools.
    if let Some(bytes) = unsafe { rows.stored.as_mut_bytes() } {
        changed.pack(bytes);
    }
    Ok(())
}

/// Only text travels back from a server, so the text includes the traceback.
fn explain(py: Python<'_>, error: PyErr) -> String {
    let traceback = error.traceback(py).and_then(|traceback| traceback.format().ok());
    let text = format!("{error}\n{}", traceback.unwrap_or_default());
    unless_interruption(py, error);
    text.trim_end().to_owned()
}
