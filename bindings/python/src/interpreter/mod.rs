//! Living with the GIL, with signals, and with the interpreter's end.
//!
//! - Whatever may wait, or take a lock of the engine, runs in [`without_gil`]. The holder of such a
//!   lock may be an updater that needs the GIL.
//! - The engine enters Python only through [`visit`], which is shut before the interpreter ends.
//! - What need not happen at once is [`Deferred`] to the next Python thread in a call. So
//!   no thread of the engine waits for the GIL to log a line or to release a tensor.

mod log;
mod process;

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pub use self::log::forward_logs;
use self::process::Deferred;
pub use self::process::Process;
use crate::error::Result;

/// How long an updater that is running at exit may take to return.
const LAST_VISITS: Duration = Duration::from_secs(5);

thread_local! {
    /// What a signal handler raised during this thread's present call.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs a call of the engine. An interruption is raised even if the call got to its end.
pub fn without_gil<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> rowire::Result<T> + Send,
) -> Result<T> {
    let result = py.detach(call);
    if Process::current().has_deferred() {
        visit(run_deferred);
    }
    match INTERRUPTION.take() {
        Some(interruption) => Err(interruption.into()),
        None => Ok(result?),
    }
}

/// [`without_gil`] for a destructor, which has nobody to raise to.
pub fn drop_without_gil(call: impl FnOnce() -> rowire::Result<()> + Send) {
    Python::try_attach(|py| {
        // An exception may be on its way up the stack, and an interruption on its way to a caller.
        let (passing, interruption) = (PyErr::take(py), INTERRUPTION.take());
        if let Err(error) = without_gil(py, call) {
            PyErr::from(error).write_unraisable(py, None);
        }
        INTERRUPTION.set(interruption);
        if let Some(error) = passing {
            error.restore(py);
        }
    });
}

/// The hook of [`rowire::Config::interrupt`].
pub fn interrupted() -> bool {
    visit(|py| {
        py.check_signals().unwrap_or_else(|raised| INTERRUPTION.set(Some(raised)));
        run_deferred(py);
    });
    let interruption = INTERRUPTION.take();
    let interrupted = interruption.is_some();
    INTERRUPTION.set(interruption);
    interrupted
}

/// Passes on a `KeyboardInterrupt` or `SystemExit` that struck Python code which the engine called.
/// Returns any other exception.
pub fn unless_interruption(py: Python<'_>, raised: PyErr) -> Option<PyErr> {
    if raised.is_instance_of::<PyException>(py) {
        return Some(raised);
    }
    INTERRUPTION.set(Some(raised));
    None
}

/// Takes the GIL, unless the interpreter is about to end. From then on CPython kills a thread that
/// asks for it, which no Rust frame survives.
pub fn visit<T>(task: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    let _visit = Process::current().admit()?;
    Python::try_attach(task)
}

fn run_deferred(py: Python<'_>) {
    for work in Process::current().take_deferred() {
        match work {
            Deferred::Release(tensors) => drop(tensors),
            Deferred::Log(line) => {
                let failure =
                    line.emit(py).err().and_then(|raised| unless_interruption(py, raised));
                if let Some(error) = failure {
                    error.write_unraisable(py, None);
                }
            }
        }
    }
}

/// Holds Python's objects for the engine, which may drop them on any thread without waiting.
pub struct Lent<T: Default + Send + 'static>(pub T);

impl<T: Default + Send + 'static> Drop for Lent<T> {
    fn drop(&mut self) {
        Process::current().defer(Deferred::Release(Box::new(std::mem::take(&mut self.0))));
    }
}

/// Starts afresh in the child of a fork.
#[pyfunction]
pub fn after_fork() {
    Process::current().succeed();
}

/// Keeps the engine's threads out of Python from now on.
#[pyfunction]
pub fn before_exit(py: Python<'_>) {
    py.detach(|| Process::current().shut(LAST_VISITS));
    run_deferred(py);
}
