//! Keys: integers or strings.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString};
use rowire::Key;

use crate::Object;
use crate::error::{Result, bail, type_name};

pub fn read(key: &Object<'_>) -> Result<Key> {
    if let Ok(name) = key.cast::<PyString>() {
        return Ok(name.to_str()?.into());
    }
    match key.extract::<i64>() {
        Ok(number) if !key.is_instance_of::<PyBool>() => Ok(number.into()),
        Err(_) if key.is_instance_of::<PyInt>() => bail!(Invalid, "the key {key} exceeds 64 bits"),
        _ => bail!(DType, "a key must be an int or a str, not {}", type_name(key)),
    }
}

pub fn to_python<'py>(py: Python<'py>, key: &Key) -> Object<'py> {
    match key {
        Key::Int(number) => PyInt::new(py, *number).into_any(),
        Key::Name(name) => PyString::new(py, name).into_any(),
    }
}

/// A key, or whatever was given as one, as an error spells it.
#[pyfunction]
pub fn quote_key(key: &Object<'_>) -> PyResult<String> {
    match (read(key), key.cast::<PyString>()) {
        (Ok(key), _) => Ok(key.to_string()),
        (Err(_), Ok(name)) => Ok(Key::from(&*name.to_string_lossy()).to_string()),
        (Err(_), Err(_)) => Ok(key.repr()?.to_string()),
    }
}
