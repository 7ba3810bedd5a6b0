//! A list of operands: checked, and gathered into one call for each table.

use std::ffi::c_void;

use rowire::foreign::Overlaps;
use rowire::{Call, Table};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::argument::required;
use crate::call::{ROWIRE_PULL, ROWIRE_PUSH, ROWIRE_WRITE, RowireOperand};
use crate::status::{Result, bail};
use crate::tensor::Described;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Push,
    Pull,
    Write,
}

struct Operand {
    action: Action,
    table: Table,
    /// The index of the first operand of its table.
    call: usize,
    ids: Option<Described>,
    tensor: Described,
}

/// It points to no handle and no description of C's, only to the tensors' elements.
pub(crate) struct Request {
    /// Sorted by `call`.
    operands: SmallVec<[Operand; 2]>,
    priority: i32,
}

impl Request {
    /// # Safety
    ///
    /// The header's rule for pointers, and its rule for buffers until the calls have ended.
    pub unsafe fn new(
        list: &[RowireOperand],
        stream: *mut c_void,
        priority: i64,
    ) -> Result<Request> {
        let Ok(priority) = priority.try_into() else {
            bail!(ROWIRE_BAD_ARGUMENT, "the priority {priority} does not fit in 32 bits");
        };
        let mut request = Request { operands: SmallVec::new(), priority };
        for (index, operand) in list.iter().enumerate() {
            // SAFETY: our caller's promise.
            request.operands.push(unsafe { Operand::new(operand, index, stream) }?);
        }
        request.check_streams()?;
        if list.len() > 1 {
            request.gather();
            request.check_overlaps()?;
        }
        Ok(request)
    }

    fn gather(&mut self) {
        let mut calls = FxHashMap::default();
        for Operand { table, call, .. } in &mut self.operands {
            // A key would not tell a table from a deleted one, or from another store's.
            *call = *calls.entry(std::ptr::from_ref(table.key())).or_insert(*call);
        }
        self.operands.sort_by_key(|operand| operand.call);
    }

    fn check_streams(&self) -> Result<()> {
        let mut gpus = FxHashMap::default();
        let tensors = self.operands.iter().flat_map(|it| it.ids.iter().chain([&it.tensor]));
        for (stream, gpu) in tensors.filter_map(Described::own_stream) {
            if let Some(other) = gpus.insert(stream, gpu).filter(|&other| other != gpu) {
                bail!(
                    ROWIRE_INVALID,
                    "one stream is given for both {other} and {gpu}; use rowire_run, with a stream for each operand"
                );
            }
        }
        Ok(())
    }

    fn check_overlaps(&self) -> Result<()> {
        let mut overlaps = Overlaps::default();
        for Operand { action, table, call, tensor, .. } in &self.operands {
            match action {
                Action::Pull => overlaps.output(*call, &tensor.view(), table),
                Action::Push | Action::Write => overlaps.input(*call, &tensor.view()),
            }
        }
        Ok(overlaps.check()?)
    }

    /// One call for each table. They must be made together, and only once.
    pub fn calls<'a>(&self) -> impl Iterator<Item = Call<'a>> {
        self.operands.chunk_by(|one, next| one.call == next.call).map(|operands| {
            let call = operands[0].table.call().priority(self.priority);
            operands.iter().fold(call, |call, operand| operand.add_to(call))
        })
    }
}

impl Operand {
    /// # Safety
    ///
    /// As for [`Request::new`].
    unsafe fn new(operand: &RowireOperand, call: usize, stream: *mut c_void) -> Result<Operand> {
        let (action, verb, name) = match operand.action {
            ROWIRE_PUSH => (Action::Push, "push to", "the tensor"),
            ROWIRE_PULL => (Action::Pull, "pull from", "the output"),
            ROWIRE_WRITE => (Action::Write, "write to", "the tensor"),
            other => bail!(
                ROWIRE_BAD_ARGUMENT,
                "operand {call} has action {other}; choose from ROWIRE_PUSH, ROWIRE_PULL, ROWIRE_WRITE"
            ),
        };
        let stream = if operand.stream.is_null() { stream } else { operand.stream };
        // SAFETY: our caller's promise.
        let table = unsafe { required(operand.table, "an operand's table") }?.table.clone();
        let describe = || {
            // SAFETY: our caller's promise.
            let (ids, tensor) = unsafe {
                let ids = Described::optional(operand.ids, stream, "the ids")?;
                (ids, Described::new(operand.tensor, stream, name)?)
            };
            if action == Action::Pull && tensor.is_broadcast() {
                bail!(ROWIRE_INVALID, "the output is broadcast, so its elements share memory");
            }
            Ok((ids, tensor))
        };
        let (ids, tensor) =
            describe().map_err(|failure| failure.within(format_args!("{verb} {}", table.key())))?;
        Ok(Operand { action, table, call, ids, tensor })
    }

    fn add_to<'a>(&self, call: Call<'a>) -> Call<'a> {
        // SAFETY: a `Request` has no broadcast or overlapping outputs. Ids may lie anywhere, since
        // the engine copies them before it writes.
        let out = || unsafe { self.tensor.view_mut() };
        match (self.action, self.ids.as_ref().map(Described::view)) {
            (Action::Push, None) => call.push(self.tensor.view()),
            (Action::Push, Some(ids)) => call.push_rows(ids, self.tensor.view()),
            (Action::Write, None) => call.write(self.tensor.view()),
            (Action::Write, Some(ids)) => call.write_rows(ids, self.tensor.view()),
            (Action::Pull, None) => call.pull(out()),
            (Action::Pull, Some(ids)) => call.pull_rows(ids, out()),
        }
    }
}
