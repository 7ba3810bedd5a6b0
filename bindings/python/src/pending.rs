//! The handle of an async call.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};

use crate::Object;
use crate::error::{Result, bail};
use crate::interpreter::{Lent, Process, drop_without_gil, interrupted, without_gil};
use crate::lock;
use crate::request::Request;
use crate::store::Store;

type Call = rowire::Pending<Lent<Request>>;

/// An async call. If you drop it, the call runs on, and its table's next call raises any failure.
#[pyclass(frozen, module = "rowire")]
pub struct Pending {
    /// Taken by the first thread that waits, which then sets `outcome`.
    call: Mutex<Option<Call>>,
    outcome: OnceLock<rowire::Result<()>>,
    result: Py<PyAny>,
    process: &'static Process,
    /// A store that is collected closes.
    _store: Py<Store>,
}

impl Pending {
    pub fn new(call: Call, result: Py<PyAny>, store: Py<Store>) -> Pending {
        let (call, outcome) = (Mutex::new(Some(call)), OnceLock::new());
        Pending { call, outcome, result, process: Process::current(), _store: store }
    }

    fn finish(&self) -> rowire::Result<()> {
        if self.outcome.get().is_none() && !self.process.is_current() {
            bail!(Closed, "the call belongs to the process that this one was forked from");
        }
        // It goes round only while another thread waits for the same call.
        loop {
            if let Some(outcome) = self.outcome.get() {
                return outcome.clone();
            }
            let call = lock(&self.call).take();
            match call {
                Some(call) => drop(self.outcome.set(call.wait().map(drop))),
                None if interrupted() => bail!(Interrupted, "interrupted"),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}

#[pymethods]
impl Pending {
    /// Block until the call has ended, and return what its blocking form would have.
    ///
    /// Waiting again gives the same result, or raises the same error. Ctrl-C cancels the call, and
    /// waiting again then raises `Error`.
    fn wait(&self, py: Python<'_>) -> Result<&Py<PyAny>> {
        without_gil(py, || self.finish()).map(|()| &self.result)
    }

    /// Return whether `wait` would return at once.
    fn done(&self, py: Python<'_>) -> bool {
        let is_done = || lock(&self.call).as_ref().is_some_and(Call::is_done);
        self.outcome.get().is_some() || !self.process.is_current() || py.detach(is_done)
    }

    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Object<'py>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, item)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(call) = self.call.get_mut().ok().and_then(Option::take) {
            drop_without_gil(|| {
                drop(call);
                Ok(())
            });
        }
    }
}
