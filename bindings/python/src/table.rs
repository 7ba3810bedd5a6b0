//! The base of `rowire.Table`.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PySlice, PyTuple};

use crate::error::{Result, bail};
use crate::interpreter::Process;
use crate::request::{self, Arguments};
use crate::store::Store;
use crate::{Object, key, lock};

/// The indexing of a table.
#[pyclass(subclass, frozen, module = "rowire._native")]
pub struct Table {
    /// Locked only for a moment, under the GIL, so no fork finds it locked.
    binding: Mutex<Option<Binding>>,
}

/// Fields drop in order: the store must be the last to go, because it closes.
struct Binding {
    table: rowire::Table,
    store: Py<Store>,
    process: &'static Process,
}

impl Table {
    /// The table and its store, if they belong to this process.
    fn bound(&self, py: Python<'_>) -> Option<(rowire::Table, Py<Store>)> {
        let binding = lock(&self.binding);
        let binding = binding.as_ref().filter(|binding| binding.process.is_current())?;
        Some((binding.table.clone(), binding.store.clone_ref(py)))
    }

    fn run<'py>(
        this: &Bound<'py, Table>,
        index: &Object<'py>,
        arguments: Arguments<'_, 'py>,
    ) -> Result<Object<'py>> {
        let py = this.py();
        let bound = match this.get().bound(py) {
            None => this.call_method0("_reconnect").map(|_| this.get().bound(py))?,
            bound => bound,
        };
        let Some((table, store)) = bound else { bail!(Closed, "the table has no store") };
        if index.is_instance_of::<PyTuple>() {
            bail!(DType, "table {} takes one index, of its rows, and no tuple", table.key());
        }
        let ids = if is_everything(index, table.len())? { None } else { Some(index) };
        let (mut request, result) = request::of_table(py, table, Arguments { ids, ..arguments })?;
        store.get().execute(py, &mut request).map(|()| result)
    }
}

fn is_everything(index: &Object<'_>, rows: usize) -> PyResult<bool> {
    let Ok(slice) = index.cast::<PySlice>() else {
        return Ok(index.is_instance_of::<PyEllipsis>());
    };
    let taken = slice.indices(rows as isize)?;
    Ok(taken.step == 1 && taken.slicelength == rows)
}

#[pymethods]
impl Table {
    #[new]
    fn new() -> Table {
        Table { binding: Mutex::new(None) }
    }

    /// Points this at a store's table, and returns its key, shape and dtype.
    fn _bind<'py>(
        &self,
        store: Py<Store>,
        key: &Object<'py>,
    ) -> Result<(Object<'py>, Bound<'py, PyTuple>, &'static str)> {
        let (py, table) = (key.py(), store.get().find(key)?);
        let (key, dtype) = (key::to_python(py, table.key()), table.dtype().name());
        let shape = PyTuple::new(py, table.shape())?;
        let binding = Binding { table, store, process: Process::current() };
        // The old one is dropped outside the lock, since that may release the GIL.
        let _old = lock(&self.binding).replace(binding);
        Ok((key, shape, dtype))
    }

    fn __getitem__<'py>(this: &Bound<'py, Table>, ids: &Object<'py>) -> Result<Object<'py>> {
        Table::run(this, ids, Arguments::default().pull(None))
    }

    fn __setitem__<'py>(
        this: &Bound<'py, Table>,
        ids: &Object<'py>,
        rows: &Object<'py>,
    ) -> Result<()> {
        Table::run(this, ids, Arguments::default().write(rows)).map(drop)
    }
}
