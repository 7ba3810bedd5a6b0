//! A slice as checkpoints see it: its rule, and its arrays one by one.

use std::ops::Range;
use std::sync::Arc;

use rowire_gpu::Values;
use rowire_kernels::Pick;

use super::lane::Lane;
use super::storage::host::Scratch;
use super::weights::{Method, Storage, Weights};
use crate::error::{Error, Result, bail};
use crate::protocol::checkpoint::RuleState;
use crate::protocol::table::{Rule, TableInfo, deleted};
use crate::protocol::updater::Updaters;

#[derive(Clone, Copy)]
pub(crate) enum Array {
    Values,
    /// An index into [`RuleState::arrays`].
    State(usize),
}

impl Lane {
    /// The slice of `table`, as long as it has the arrays of `state`.
    pub fn slice_under(&mut self, table: &TableInfo, state: &RuleState) -> Result<&mut Weights> {
        let slice = self.slice(table.id).ok_or_else(deleted)?;
        if !slice.rule_state().covers(state) {
            bail!(Server, "{} was given another kind of rule meanwhile", table.spec.key);
        }
        Ok(&mut slice.weights)
    }
}

impl Weights {
    /// What [`Weights::set_rule`] would keep of the state if it were given `next`.
    pub(super) fn state_under(&self, next: Option<&Rule>) -> RuleState {
        let rule = next.unwrap_or(&self.rule).clone();
        let (optimizes, goes_on) =
            (matches!(rule, Rule::Optimizer(_)), self.rule.shares_state_with(&rule));
        let [master, first, second] = self.state_bytes().map(|bytes| bytes.is_some());
        let steps = match self.method {
            Method::Optimizer(_, steps) if goes_on => steps,
            _ => 0,
        };
        RuleState {
            rule,
            steps,
            arrays: [master && optimizes, first && goes_on, second && goes_on],
        }
    }

    fn state_bytes(&self) -> [Option<usize>; 3] {
        match &self.storage {
            Storage::Host(arrays) => arrays.state_bytes(),
            Storage::Gpu(resident) => resident.state_bytes(),
        }
    }

    pub fn read_array(&self, array: Array, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let size = self.dtype().summed().size();
        let bytes = elements.start * size..elements.end * size;
        match (array, &self.storage) {
            _ if elements.is_empty() => {}
            (Array::Values, _) => self.read(Pick::span(elements), out)?,
            (Array::State(index), Storage::Host(arrays)) => arrays.read_state(index, bytes, out),
            (Array::State(index), Storage::Gpu(resident)) => {
                resident.read_state(index, bytes, out).map_err(Error::gpu)?
            }
        }
        Ok(())
    }

    /// Writing values sets their master weights too.
    pub fn write_array(&mut self, array: Array, at: Pick<'_>, packed: &[u8]) -> Result<()> {
        match (array, &mut self.storage) {
            (Array::Values, _) => {
                self.write(at, Values::Host(self.dtype(), packed), &mut Scratch::default())?
            }
            (Array::State(index), Storage::Host(arrays)) => arrays.write_state(index, at, packed),
            (Array::State(index), Storage::Gpu(resident)) => {
                resident.write_state(index, at, packed).map_err(Error::gpu)?
            }
        }
        Ok(())
    }

    /// Gets all that [`Weights::restart`] needs, and changes nothing.
    pub fn set_aside(&mut self, saved: &RuleState, updaters: &Updaters) -> Result<()> {
        self.provide(saved, updaters).map(drop)
    }

    /// Returns the method, and which arrays of state can stay because a load will overwrite them.
    fn provide(&mut self, saved: &RuleState, updaters: &Updaters) -> Result<(Method, [bool; 3])> {
        let (dtype, mut wanted) = (self.dtype(), [None; 3]);
        let method = match &saved.rule {
            Rule::Assign => Method::Assign,
            Rule::Add => Method::Add,
            Rule::Named(name) => Method::Updater(updaters.get(name)?),
            Rule::Optimizer(optimizer) => {
                let needed = optimizer.state_lens(self.rows, self.width);
                let len = if optimizer.is_rowwise() { self.rows } else { self.len() };
                let moment = |at: usize| (needed[at] > 0 || saved.arrays[at + 1]).then_some(len);
                wanted = [(dtype != dtype.summed()).then_some(self.len()), moment(0), moment(1)];
                Method::Optimizer(*optimizer, saved.steps)
            }
        };
        let (wanted, present) =
            (wanted.map(|len| Some(len? * dtype.summed().size())), self.state_bytes());
        let keep = [0, 1, 2].map(|at| wanted[at] == present[at] && (at == 0 || saved.arrays[at]));
        let lacking = [0, 1, 2].map(|at| wanted[at].filter(|_| !keep[at]));
        match &mut self.storage {
            Storage::Host(arrays) => arrays
                .set_aside(lacking)
                .map_err(|error| Error::io("allocate optimizer state", error))?,
            Storage::Gpu(resident) => resident.set_aside(lacking).map_err(Error::gpu)?,
        }
        Ok((method, keep))
    }

    pub fn free_spare(&mut self) {
        match &mut self.storage {
            Storage::Host(arrays) => drop(arrays.set_aside([None; 3])),
            Storage::Gpu(resident) => drop(resident.set_aside([None; 3])),
        }
    }

    /// Takes on a saved rule. The values, and the arrays that `saved` has, are to be written next.
    pub(super) fn restart(
        &mut self,
        table: Arc<TableInfo>,
        saved: &RuleState,
        updaters: &Updaters,
    ) -> Result<()> {
        let (method, keep) = self.provide(saved, updaters)?;
        match &mut self.storage {
            Storage::Host(arrays) => arrays.adopt_spare(keep),
            Storage::Gpu(resident) => resident.adopt_spare(keep),
        }
        (self.table, self.rule, self.method) = (table, saved.rule.clone(), method);
        Ok(())
    }
}
