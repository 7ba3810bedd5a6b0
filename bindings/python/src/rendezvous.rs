//! The engine's way to PyTorch's store, through `rowire/_torchrun.py`.

use std::io;

use pyo3::prelude::*;

use crate::Object;
use crate::interpreter::{unless_interruption, visit};

pub struct TorchStore(pub Py<PyAny>);

impl TorchStore {
    fn call<T>(&self, method: impl FnOnce(&Object<'_>) -> PyResult<T>) -> io::Result<T> {
        let called = visit(|py| {
            method(self.0.bind(py)).map_err(|raised| match unless_interruption(py, raised) {
                Some(error) => io::Error::other(format!("{error}; set root to do without it")),
                None => io::ErrorKind::Interrupted.into(),
            })
        });
        called.unwrap_or_else(|| Err(io::Error::other("the interpreter is exiting")))
    }
}

impl rowire::Rendezvous for TorchStore {
    fn set(&self, key: &str, value: &str) -> io::Result<()> {
        self.call(|store| store.call_method1("set", (key, value)).map(drop))
    }

    fn get(&self, key: &str) -> io::Result<Option<String>> {
        self.call(|store| store.call_method1("get", (key,))?.extract())
    }
}
