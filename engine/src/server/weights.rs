//! A slice's rule, and its arrays on the host or on a GPU.

use std::sync::Arc;

use rowire_gpu::{Change, GpuSink, GpuStorage, Values};
use rowire_kernels::{DType, Optimizer, Pick, Tensor, TensorMut, cpu};
use rowire_transport::SeqlockMemory;

use super::storage::host::{HostStorage, Scratch};
use crate::error::{Error, Result, bail};
use crate::protocol::table::{Rule, TableInfo};
use crate::protocol::updater::{Rows, Updater, Updaters};

pub(super) enum Storage {
    Host(HostStorage),
    Gpu(GpuStorage),
}

pub(super) enum Method {
    Assign,
    Add,
    /// With the rounds since this kind of optimizer took over.
    Optimizer(Optimizer, u64),
    Updater(Updater),
}

pub(crate) struct Weights {
    pub table: Arc<TableInfo>,
    pub slice: usize,
    pub rows: usize,
    pub width: usize,
    pub(super) storage: Storage,
    pub(super) rule: Rule,
    pub(super) method: Method,
}

impl Weights {
    /// `storage` holds the `slice`th slice of `table`.
    pub(super) fn new(
        table: Arc<TableInfo>,
        slice: usize,
        storage: Storage,
        updaters: &Updaters,
    ) -> Result<Weights> {
        let (rows, width) = (table.placement.positions(slice).len(), table.spec.width());
        let (rule, method) = (Rule::Assign, Method::Assign);
        let mut weights =
            Weights { table: table.clone(), slice, rows, width, storage, rule, method };
        weights.set_rule(&table.spec.rule, updaters)?;
        Ok(weights)
    }

    pub fn dtype(&self) -> DType {
        self.table.spec.dtype
    }

    pub fn len(&self) -> usize {
        self.rows * self.width
    }

    /// The values, if they are on the host.
    pub fn published(&self) -> Option<&SeqlockMemory> {
        let Storage::Host(arrays) = &self.storage else { return None };
        Some(&arrays.values)
    }

    pub fn has_updater(&self) -> bool {
        matches!(self.method, Method::Updater(_))
    }

    pub fn needs_whole_rows(&self) -> bool {
        self.has_updater()
            || matches!(&self.method, Method::Optimizer(optimizer, _) if optimizer.is_rowwise())
    }

    /// Changes the rule, or on an error leaves everything as it was.
    pub fn set_rule(&mut self, rule: &Rule, updaters: &Updaters) -> Result<()> {
        self.method = match rule {
            Rule::Assign => Method::Assign,
            Rule::Add => Method::Add,
            Rule::Named(name) => Method::Updater(updaters.get(name)?),
            Rule::Optimizer(optimizer) => {
                return rule.check(self.dtype()).and_then(|()| self.set_optimizer(*optimizer));
            }
        };
        self.rule = rule.clone();
        match &mut self.storage {
            Storage::Host(arrays) => arrays.free_state(),
            Storage::Gpu(resident) => resident.free_state(),
        }
        Ok(())
    }

    fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        let steps = match &self.method {
            Method::Optimizer(old, steps) if old.shares_state_with(&optimizer) => Some(*steps),
            _ => None,
        };
        let (lens, keep) = (optimizer.state_lens(self.rows, self.width), steps.is_some());
        match &mut self.storage {
            Storage::Host(arrays) => arrays
                .reserve_state(lens, keep)
                .map_err(|error| Error::io("allocate optimizer state", error))?,
            Storage::Gpu(resident) => resident.reserve_state(lens, keep).map_err(Error::gpu)?,
        }
        self.rule = Rule::Optimizer(optimizer);
        self.method = Method::Optimizer(optimizer, steps.unwrap_or(0));
        Ok(())
    }

    /// Counts a round, and returns its number for the optimizer.
    pub fn begin_round(&mut self) -> u64 {
        let Method::Optimizer(_, steps) = &mut self.method else { return 1 };
        *steps += 1;
        *steps
    }

    /// Takes back [`Weights::begin_round`], for a round of which nothing was applied.
    pub fn undo_round(&mut self) {
        if let Method::Optimizer(_, steps) = &mut self.method {
            *steps -= 1;
        }
    }

    /// Packs the `at` part in host memory.
    pub fn read(&self, at: Pick<'_>, packed: &mut [u8]) -> Result<()> {
        match &self.storage {
            Storage::Host(arrays) => cpu::gather(self.dtype(), packed, arrays.values.bytes(), at),
            Storage::Gpu(resident) => resident.read(at, packed).map_err(Error::gpu)?,
        }
        Ok(())
    }

    /// Gives the `at` part of a slice on a GPU to a pull, without a visit to the host.
    pub fn read_into(&self, at: Pick<'_>, inflow: &mut GpuSink) -> Result<()> {
        let Storage::Gpu(resident) = &self.storage else { bail!(Server, "{NOT_ON_A_GPU}") };
        resident.read_into(at, inflow).map_err(Error::gpu)
    }

    /// Replaces the values at `at`.
    pub(super) fn write(
        &mut self,
        at: Pick<'_>,
        values: Values<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        match (&mut self.storage, values) {
            (Storage::Host(arrays), Values::Host(_, packed)) => arrays.write(at, packed, scratch),
            (Storage::Host(_), Values::Device(_)) => bail!(Server, "{NOT_ON_A_GPU}"),
            (Storage::Gpu(resident), values) => resident.write(at, values).map_err(Error::gpu)?,
        }
        Ok(())
    }

    /// Applies the rule to `at`, given the round's `sums` there.
    pub(super) fn apply(
        &mut self,
        step: u64,
        at: Pick<'_>,
        sums: Values<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let divisor = self.table.divisor;
        if matches!(self.method, Method::Assign) && sums.dtype() == self.dtype() && divisor == 1 {
            return self.write(at, sums, scratch);
        }
        if self.needs_whole_rows() && !self.is_whole_rows(at) {
            bail!(Server, "the rule changed to one that needs whole rows in the middle of a row");
        }
        let mut called = Ok(());
        let mut call;
        let change = match &self.method {
            Method::Assign => Change::Assign,
            Method::Add => Change::Add,
            Method::Optimizer(optimizer, _) => Change::Step(optimizer, step),
            Method::Updater(updater) => {
                call = |pushed: Tensor<'_>, stored: TensorMut<'_>| {
                    called = call_updater(updater, &self.table, self.slice, at, pushed, stored);
                    called.is_ok()
                };
                Change::Call(&mut call)
            }
        };
        match (&mut self.storage, sums) {
            (Storage::Host(arrays), Values::Host(given, packed)) => {
                arrays.apply(change, at, (given, packed), divisor, scratch)
            }
            (Storage::Host(_), Values::Device(_)) => bail!(Server, "{NOT_ON_A_GPU}"),
            (Storage::Gpu(resident), sums) => {
                resident.apply(change, at, sums, divisor).map_err(Error::gpu)?
            }
        }
        called
    }

    fn is_whole_rows(&self, at: Pick<'_>) -> bool {
        let extent = at.extent();
        at.is_empty()
            || [extent.start, extent.end].iter().all(|bound| bound.is_multiple_of(self.width))
    }
}

const NOT_ON_A_GPU: &str = "the table is not on a GPU";

/// Gives flat views of whole rows their shape and their ids, and calls `updater`.
fn call_updater(
    updater: &Updater,
    table: &TableInfo,
    slice: usize,
    at: Pick<'_>,
    pushed: Tensor<'_>,
    stored: TensorMut<'_>,
) -> Result<()> {
    let (spec, extent, width) = (&table.spec, at.extent(), table.spec.width().max(1));
    let spanned = (extent.start / width) as u64..(extent.end / width) as u64;
    let mut ids = at.row_ids().map_or_else(|| spanned.collect(), <[u64]>::to_vec);
    ids.iter_mut().for_each(|id| *id = table.placement.row(slice, *id));
    let shape = if ids.len() == spec.rows() {
        spec.shape.clone()
    } else {
        [&[ids.len()], spec.row_shape()].concat()
    };
    let (Some(pushed), Some(stored)) = (pushed.with_shape(&shape), stored.with_shape(&shape))
    else {
        bail!(Server, "an updater needs whole rows");
    };
    updater.call(Rows { key: &spec.key, ids: &ids, pushed, stored })
}
