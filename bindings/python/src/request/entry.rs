//! One table's part of a request.

use std::slice;

use pyo3::prelude::*;
use pyo3::types::PyList;
use rowire::{Call, Table};
use smallvec::SmallVec;

use super::{Arguments, lists};
use crate::Object;
use crate::error::{Result, bail};
use crate::tensor::{self, Imported};

/// The tensors are on the heap: moving them about costs more than allocating does.
pub struct Entry {
    pub table: Table,
    pub inputs: Vec<Imported>,
    pub outputs: Vec<Imported>,
    /// None for the whole table, one for all tensors, or one for each.
    ids: Vec<Imported>,
    /// Instead of `ids`, those that sparse inputs bring: none, or one for each input.
    sparse_ids: Vec<Imported>,
    writes: bool,
    priority: i32,
}

impl Entry {
    pub fn new(table: Table) -> Entry {
        let (inputs, outputs, ids, sparse_ids) = Default::default();
        Entry { table, inputs, outputs, ids, sparse_ids, writes: false, priority: 0 }
    }

    /// Takes in the tensors, and returns what the call is to return.
    pub fn import<'py>(
        &mut self,
        py: Python<'py>,
        arguments: Arguments<'_, 'py>,
    ) -> Result<Object<'py>> {
        (self.writes, self.priority) = (arguments.writes, arguments.priority);
        self.import_tensors(py, arguments).map_err(|error| {
            let verb = match arguments {
                Arguments { writes: true, .. } => "write to",
                Arguments { value: None, .. } => "pull from",
                Arguments { pulls: true, .. } => "pushpull of",
                Arguments { .. } => "push to",
            };
            error.within(format_args!("{verb} {}", self.table.key()))
        })
    }

    fn import_tensors<'py>(
        &mut self,
        py: Python<'py>,
        Arguments { value, writes, ids, pulls, out, stream, is_async, .. }: Arguments<'_, 'py>,
    ) -> Result<Object<'py>> {
        let values = lists::tensors(value.filter(|_| !writes))?;
        let outs = lists::tensors(out)?;
        let id_arrays = match values.is_some() || outs.is_some() {
            true => lists::id_arrays(ids)?,
            false => lists::id_tensors(ids.filter(|_| !writes))?,
        };
        for ids in each(&id_arrays, ids) {
            self.ids.push(Imported::ids(ids, Some(self.table.len()), stream)?);
        }
        for value in each(&values, value) {
            self.add_input(&tensor::steady(value, is_async)?, stream)?;
        }
        if !self.sparse_ids.is_empty() {
            if ids.is_some() {
                bail!(Invalid, "a sparse tensor has ids of its own; leave out ids=");
            }
            if self.sparse_ids.len() != self.inputs.len() {
                bail!(Invalid, "the list has both sparse and dense tensors; add them first");
            }
        }
        for out in each(&outs, out) {
            let out = &tensor::steady(out, is_async)?;
            self.outputs.push(Imported::output(out, stream)?);
        }
        for tensors in [self.inputs.len(), self.outputs.len()] {
            if id_arrays.is_some() && tensors > 0 && tensors != self.ids.len() {
                bail!(Shape, "there are {} arrays of ids for {tensors} tensors", self.ids.len());
            }
        }
        match (out, id_arrays) {
            _ if !pulls => Ok(py.None().into_bound(py)),
            (Some(out), _) => Ok(out.clone()),
            (None, None) => self.add_output(py, ids),
            (None, Some(id_arrays)) => {
                let results = id_arrays.iter().map(|ids| self.add_output(py, Some(ids)));
                Ok(PyList::new(py, results.collect::<Result<Vec<_>>>()?)?.into_any())
            }
        }
    }

    /// Only what cannot be imported is asked whether it is sparse, so dense pushes pay nothing.
    fn add_input<'py>(&mut self, value: &Object<'py>, stream: Option<&Object<'py>>) -> Result<()> {
        let dtype = Some(self.table.dtype());
        let input = match Imported::input(value, dtype, stream) {
            Err(refusal) if !self.writes => {
                let (ids, rows) =
                    tensor::split_sparse(value, self.table.shape(), stream)?.ok_or(refusal)?;
                self.sparse_ids.push(Imported::ids(&ids, Some(self.table.len()), stream)?);
                Imported::input(&rows, dtype, stream)
            }
            input => input,
        };
        self.inputs.push(input?);
        Ok(())
    }

    /// Makes the array that the next of our ids need, which were imported from `ids`.
    fn add_output<'py>(
        &mut self,
        py: Python<'py>,
        ids: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let whole = self.table.shape();
        let shape: SmallVec<[usize; 4]> = match self.ids.get(self.outputs.len()) {
            Some(ids) => ids.shape().iter().chain(whole.iter().skip(1)).copied().collect(),
            None => whole.into(),
        };
        let array = tensor::empty(py, &shape, self.table.dtype(), ids)?;
        self.outputs.push(Imported::output(&array, None)?);
        Ok(array)
    }

    /// # Safety
    ///
    /// This entry and all that run with it must have passed [`super::overlap::check`].
    pub unsafe fn call(&mut self) -> Call<'_> {
        let mut call = self.table.call().priority(self.priority);
        let ids = |index: usize| self.ids.get(index).or(self.ids.first()).map(Imported::view);
        for (index, input) in self.inputs.iter().enumerate() {
            let ids = self.sparse_ids.get(index).map(Imported::view).or_else(|| ids(index));
            call = match (ids, self.writes) {
                (None, false) => call.push(input.view()),
                (None, true) => call.write(input.view()),
                (Some(ids), false) => call.push_rows(ids, input.view()),
                (Some(ids), true) => call.write_rows(ids, input.view()),
            };
        }
        for (index, output) in self.outputs.iter_mut().enumerate() {
            // SAFETY: it comes from `Imported::output`, and our caller rules out overlaps. Ids may
            // lie anywhere, since the engine copies them before it writes.
            let out = unsafe { output.view_mut() };
            call = match ids(index) {
                None => call.pull(out),
                Some(ids) => call.pull_rows(ids, out),
            };
        }
        call
    }
}

/// The items of an argument that is a list, or else the argument itself, if there is one.
fn each<'a, 'py>(
    items: &'a Option<Vec<Object<'py>>>,
    argument: Option<&'a Object<'py>>,
) -> &'a [Object<'py>] {
    items.as_deref().or(argument.map(slice::from_ref)).unwrap_or_default()
}
