//! The arguments of a push, a pull or a write, imported and ready for the engine.

mod entry;
mod lists;
mod overlap;

use pyo3::prelude::*;
use pyo3::types::PyList;
use rowire::{Call, Table};
use smallvec::{SmallVec, smallvec};

use self::entry::Entry;
use crate::Object;
use crate::error::Result;

/// What is asked of one table or, before [`Request::of_keys`] takes it apart, of a list of them.
#[derive(Clone, Copy, Default)]
pub struct Arguments<'a, 'py> {
    /// A tensor to push, or a list of them.
    pub value: Option<&'a Object<'py>>,
    /// Whether `value` is written instead.
    pub writes: bool,
    pub ids: Option<&'a Object<'py>>,
    pub pulls: bool,
    /// A tensor to pull into, or a list of them. Without it, a pull makes its own.
    pub out: Option<&'a Object<'py>>,
    pub priority: i32,
    /// Python goes on running while the call does.
    pub is_async: bool,
    /// The CUDA stream whose work the GPU tensors wait for, instead of their library's current one.
    pub stream: Option<&'a Object<'py>>,
}

impl<'a, 'py> Arguments<'a, 'py> {
    pub fn push(self, value: &'a Object<'py>) -> Self {
        Arguments { value: Some(value), ..self }
    }

    pub fn write(self, value: &'a Object<'py>) -> Self {
        Arguments { writes: true, ..self.push(value) }
    }

    pub fn pull(self, out: Option<&'a Object<'py>>) -> Self {
        Arguments { pulls: true, out, ..self }
    }
}

/// One entry for each key. No output overlaps another tensor in a way that the engine forbids.
#[derive(Default)]
pub struct Request(SmallVec<[Entry; 1]>);

impl Request {
    /// The request, and what the call is to return.
    pub fn of_table<'py>(
        py: Python<'py>,
        table: Table,
        arguments: Arguments<'_, 'py>,
    ) -> Result<(Request, Object<'py>)> {
        let mut request = Request(smallvec![Entry::new(table)]);
        let result = request.0[0].import(py, arguments)?;
        overlap::check(&request.0)?;
        Ok((request, result))
    }

    /// [`Request::of_table`] for a key or a list of keys, whose tables `find` gives.
    pub fn of_keys<'py>(
        keys: &Object<'py>,
        find: impl Fn(&Object<'py>) -> Result<Table>,
        arguments: Arguments<'_, 'py>,
    ) -> Result<(Request, Object<'py>)> {
        let py = keys.py();
        let Some(keys) = lists::items(keys) else {
            return Request::of_table(py, find(keys)?, arguments);
        };
        let values = lists::for_each_key(arguments.value, keys.len(), "value")?;
        let outs = lists::for_each_key(arguments.out, keys.len(), "out")?;
        let ids = lists::ids_for_each_key(arguments.ids, keys.len())?;
        let (mut entries, results) = (SmallVec::with_capacity(keys.len()), PyList::empty(py));
        for (index, key) in keys.iter().enumerate() {
            let given = |item: &&Object<'py>| !item.is_none();
            let (ids, out) = (ids.get(index).filter(given), outs.get(index));
            let mut entry = Entry::new(find(key)?);
            let arguments = Arguments { value: values.get(index), ids, out, ..arguments };
            results.append(entry.import(py, arguments)?)?;
            entries.push(entry);
        }
        overlap::check(&entries)?;
        let result = match arguments.out {
            Some(out) => out.clone(),
            None if arguments.pulls => results.into_any(),
            None => py.None().into_bound(py),
        };
        Ok((Request(entries), result))
    }

    pub fn calls(&mut self) -> impl Iterator<Item = Call<'_>> {
        // SAFETY: our entries have passed `overlap::check`.
        self.0.iter_mut().map(|entry| unsafe { entry.call() })
    }
}
