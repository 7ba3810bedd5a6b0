//! A slice's values, its optimizer state, and the rule that changes them.

use std::sync::Arc;

use rowire_kernels::{Buffer, DType, Optimizer, Pick, Tensor, TensorMut, cpu};
use rowire_transport::{Memory, Published, Reader};

use super::updater::{Rows, Updater, Updaters};
use crate::error::{Error, Result, bail};
use crate::protocol::table::{Rule, TableInfo};

/// Working space that a lane's slices share.
#[derive(Default)]
pub(super) struct Scratch {
    sums: Buffer,
    pushed: Buffer,
    stored: Buffer,
    ids: Vec<u64>,
}

enum Method {
    Assign,
    Add,
    Optimizer(State),
    Updater(Updater),
}

struct State {
    optimizer: Optimizer,
    /// The rounds since this kind of optimizer took over.
    steps: u64,
    /// The weights of a 16-bit table, as `float32`.
    master: Option<Memory>,
    moments: [Option<Memory>; 2],
}

pub(crate) struct Weights {
    pub table: Arc<TableInfo>,
    slice: usize,
    pub rows: usize,
    pub width: usize,
    values: Published,
    method: Method,
}

impl Weights {
    /// `values` holds the `slice`th slice of `table`.
    pub fn new(
        table: Arc<TableInfo>,
        slice: usize,
        values: Published,
        updaters: &Updaters,
    ) -> Result<Weights> {
        let (rows, width) = (table.placement.positions(slice).len(), table.spec.width());
        let mut weights =
            Weights { table: table.clone(), slice, rows, width, values, method: Method::Assign };
        weights.set_rule(&table.spec.rule, updaters)?;
        Ok(weights)
    }

    pub fn dtype(&self) -> DType {
        self.table.spec.dtype
    }

    pub fn len(&self) -> usize {
        self.rows * self.width
    }

    pub fn bytes(&self) -> &[u8] {
        self.values.bytes()
    }

    pub fn reader(&self) -> Reader {
        self.values.reader()
    }

    pub fn has_updater(&self) -> bool {
        matches!(self.method, Method::Updater(_))
    }

    pub fn needs_whole_rows(&self) -> bool {
        self.has_updater()
            || matches!(&self.method, Method::Optimizer(state) if state.optimizer.is_rowwise())
    }

    /// Changes the rule, or on an error leaves everything as it was.
    pub fn set_rule(&mut self, rule: &Rule, updaters: &Updaters) -> Result<()> {
        self.method = match rule {
            Rule::Assign => Method::Assign,
            Rule::Add => Method::Add,
            Rule::Named(name) => Method::Updater(updaters.get(name)?),
            Rule::Optimizer(optimizer) => {
                rule.check(self.dtype())?;
                return self
                    .set_optimizer(*optimizer)
                    .map_err(|e| Error::io("allocate optimizer state", e));
            }
        };
        Ok(())
    }

    fn set_optimizer(&mut self, optimizer: Optimizer) -> std::io::Result<()> {
        let (dtype, len) = (self.dtype(), self.len());
        let allocate =
            |len: usize| (len > 0).then(|| Memory::new(len * dtype.summed().size())).transpose();
        let [first, second] = optimizer.state_lens(self.rows, self.width);
        if let Method::Optimizer(state) = &mut self.method
            && state.optimizer.shares_state_with(&optimizer)
        {
            if state.moments[0].is_none() {
                state.moments[0] = allocate(first)?;
            }
            state.optimizer = optimizer;
            return Ok(());
        }
        let moments = [allocate(first)?, allocate(second)?];
        let master = match &mut self.method {
            Method::Optimizer(state) => state.master.take(),
            _ if dtype == dtype.summed() => None,
            _ => allocate(len)?.map(|mut master| {
                cpu::sum(dtype, &mut master, &[self.values.bytes()], false);
                master
            }),
        };
        self.method = Method::Optimizer(State { optimizer, steps: 0, master, moments });
        Ok(())
    }

    /// Counts a round, and returns its number for the optimizer.
    pub fn begin_round(&mut self) -> u64 {
        let Method::Optimizer(state) = &mut self.method else { return 1 };
        state.steps += 1;
        state.steps
    }

    /// Replaces the values at `at`.
    pub(super) fn write(&mut self, at: Pick<'_>, packed: &[u8], scratch: &mut Scratch) {
        let dtype = self.dtype();
        update(&mut self.values, dtype, at, |values| cpu::scatter(dtype, values, at, packed));
        if let Method::Optimizer(State { master: Some(master), .. }) = &mut self.method {
            let wide = scratch.sums.resize(at.len() * dtype.summed().size());
            cpu::sum(dtype, wide, &[packed], false);
            cpu::scatter(dtype.summed(), master, at, wide);
        }
    }

    /// Applies the rule to `at`, given the round's sum there as `packed` values of dtype `given`.
    pub(super) fn apply(
        &mut self,
        step: u64,
        at: Pick<'_>,
        given: DType,
        packed: &[u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (dtype, divisor) = (self.dtype(), self.table.divisor);
        if matches!(self.method, Method::Assign) && given == dtype && divisor == 1 {
            self.write(at, packed, scratch);
            return Ok(());
        }
        if self.needs_whole_rows() && !self.is_whole_rows(at) {
            bail!(
                Server,
                "the rule changed to one that needs whole rows while a row was arriving in pieces"
            );
        }
        let mut sums = packed;
        if given != dtype.summed() || divisor > 1 {
            let wide = scratch.sums.resize(at.len() * dtype.summed().size());
            cpu::sum(given, wide, &[packed], false);
            if divisor > 1 {
                cpu::divide(dtype, wide, divisor);
            }
            sums = wide;
        }
        let (all, width) = (Pick::span(0..at.len()), self.width);
        match &mut self.method {
            Method::Assign => update(&mut self.values, dtype, at, |values| {
                cpu::narrow(dtype, values, at, sums, all)
            }),
            Method::Add => {
                update(&mut self.values, dtype, at, |values| cpu::add(dtype, values, at, sums))
            }
            Method::Optimizer(State { optimizer, master, moments, .. }) => {
                let state =
                    moments.each_mut().map(|moment| moment.as_deref_mut().unwrap_or_default());
                let step = |values: &mut [u8]| {
                    let [first, second] = state;
                    let weights = cpu::Weights { values, state: [first, second], width };
                    cpu::step(dtype.summed(), optimizer, step, weights, at, sums);
                };
                match master {
                    None => update(&mut self.values, dtype, at, step),
                    Some(master) => {
                        step(master);
                        update(&mut self.values, dtype, at, |values| {
                            cpu::narrow(dtype, values, at, master, at)
                        });
                    }
                }
            }
            Method::Updater(updater) => {
                let updater = updater.clone();
                let Scratch { pushed, stored, ids, .. } = scratch;
                cpu::narrow(dtype, pushed.resize(at.len() * dtype.size()), all, sums, all);
                return self.call(&updater, at, pushed, stored, ids);
            }
        }
        Ok(())
    }

    fn is_whole_rows(&self, at: Pick<'_>) -> bool {
        let extent = at.extent();
        at.is_empty()
            || (extent.start.is_multiple_of(self.width) && extent.end.is_multiple_of(self.width))
    }

    /// The updater works on a copy, so its failure changes nothing, and readers never wait for it.
    fn call(
        &mut self,
        updater: &Updater,
        at: Pick<'_>,
        pushed: &[u8],
        stored: &mut Buffer,
        ids: &mut Vec<u64>,
    ) -> Result<()> {
        let (dtype, TableInfo { spec, placement, .. }) = (self.dtype(), &*self.table);
        let (extent, width) = (at.extent(), self.width.max(1));
        ids.clear();
        match at.row_ids() {
            Some(rows) => ids.extend(rows),
            None => ids.extend((extent.start / width) as u64..(extent.end / width) as u64),
        }
        ids.iter_mut().for_each(|id| *id = placement.row(self.slice, *id));
        let shape = match ids.len() == spec.rows() {
            true => spec.shape.clone(),
            false => [&[ids.len()], spec.row_shape()].concat(),
        };
        cpu::gather(dtype, stored.resize(pushed.len()), self.values.bytes(), at);
        let pushed = Tensor::from_bytes(pushed, dtype).with_shape(&shape);
        if let Some((pushed, stored)) =
            pushed.zip(TensorMut::from_bytes(stored, dtype).with_shape(&shape))
        {
            updater.call(Rows { key: &spec.key, ids, pushed, stored })?;
        }
        update(&mut self.values, dtype, at, |values| cpu::scatter(dtype, values, at, stored));
        Ok(())
    }
}

/// Lets `change` change the `at` part of `values`, where readers will notice.
fn update(values: &mut Published, dtype: DType, at: Pick<'_>, change: impl FnOnce(&mut [u8])) {
    let hull = at.hull();
    values.update(hull.start * dtype.size()..hull.end * dtype.size(), change);
}
