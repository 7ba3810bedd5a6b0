//! The `rowire` command.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the command in `args`, and returns its exit status. `program` starts another `rowire`.
#[pyfunction]
pub fn run_command(py: Python<'_>, program: Vec<OsString>, args: Vec<OsString>) -> u8 {
    py.detach(|| rowire_cli::main(program, args))
}
