//! A call on one table: described, checked, and compiled to ops.

use std::sync::atomic::Ordering::Relaxed;

use rowire_kernels::{Context, Tensor, TensorMut, cpu};
use smallvec::SmallVec;

use super::Table;
use super::submit::Ops;
use crate::error::{Result, bail};
use crate::protocol::table::{Shape, TableSpec};
use crate::worker::borrow::{Input, Loan, Output, host_copy, packed};
use crate::worker::op::{Action, Op};

/// Pushes, or a write, and then pulls, on one table: the general form of [`Table`]'s methods.
///
/// All tensors that are pushed are summed into one push. Every pull sees it.
///
/// ```
/// # use rowire::*;
/// # let store = create(Kind::Local, &Config::default())?;
/// let table = store.init(0, Init::zeros(&[2], DType::F32))?;
/// let (mut all, mut last) = ([0.0f32; 2], [0.0f32]);
/// let call = table.call().push(&[1.0f32, 2.0]).push(&[10.0f32, 20.0]);
/// call.pull(&mut all).pull_rows(&[1], &mut last).priority(5).run()?;
/// assert_eq!((all, last), ([11.0, 22.0], [22.0]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    pub(super) table: Table,
    /// Each with its ids.
    inputs: SmallVec<[(Tensor<'a>, Option<Tensor<'a>>); 1]>,
    outputs: SmallVec<[(TensorMut<'a>, Option<Tensor<'a>>); 1]>,
    /// The outputs that are pushed first, by their index.
    in_place: SmallVec<[usize; 1]>,
    writes: bool,
    priority: i32,
}

impl<'a> Call<'a> {
    pub(super) fn new(table: Table) -> Call<'a> {
        let (inputs, outputs, in_place) = Default::default();
        Call { table, inputs, outputs, in_place, writes: false, priority: 0 }
    }

    /// Pushes a tensor of the table's shape.
    pub fn push(mut self, values: impl Into<Tensor<'a>>) -> Call<'a> {
        self.inputs.push((values.into(), None));
        self
    }

    /// Pushes one row for each of `ids`.
    pub fn push_rows(
        mut self,
        ids: impl Into<Tensor<'a>>,
        values: impl Into<Tensor<'a>>,
    ) -> Call<'a> {
        self.inputs.push((values.into(), Some(ids.into())));
        self
    }

    /// Replaces the whole table, with no rule and no round.
    pub fn write(self, values: impl Into<Tensor<'a>>) -> Call<'a> {
        Call { writes: true, ..self.push(values) }
    }

    /// Replaces rows, with no rule and no round. Of repeated ids, the last wins.
    pub fn write_rows(self, ids: impl Into<Tensor<'a>>, values: impl Into<Tensor<'a>>) -> Call<'a> {
        Call { writes: true, ..self.push_rows(ids, values) }
    }

    /// Pulls the whole table.
    pub fn pull(mut self, out: impl Into<TensorMut<'a>>) -> Call<'a> {
        self.outputs.push((out.into(), None));
        self
    }

    /// Pulls one row for each of `ids`.
    pub fn pull_rows(
        mut self,
        ids: impl Into<Tensor<'a>>,
        out: impl Into<TensorMut<'a>>,
    ) -> Call<'a> {
        self.outputs.push((out.into(), Some(ids.into())));
        self
    }

    /// Pushes a tensor of the table's shape, and pulls the table into the same tensor.
    pub fn pushpull_in_place(mut self, values: impl Into<TensorMut<'a>>) -> Call<'a> {
        self.in_place.push(self.outputs.len());
        self.pull(values)
    }

    /// Higher goes first, among calls on different tables. The default is 0.
    pub fn priority(self, priority: i32) -> Call<'a> {
        Call { priority, ..self }
    }

    /// Makes the call, and blocks until its buffers are free and its outputs ready.
    pub fn run(self) -> Result<()> {
        let session = self.table.session.clone();
        session.run([self])
    }

    /// Checks everything, and appends the ops.
    pub(super) fn compile(mut self, loan: &Loan, ops: &mut Ops) -> Result<()> {
        let mut first = None;
        if !self.inputs.is_empty() || !self.in_place.is_empty() {
            let verb = if self.writes { "write to" } else { "push to" };
            first = Some(
                self.compile_send(loan)
                    .map_err(|error| error.within(format_args!("{verb} {}", self.table.key())))?,
            );
        }
        self.compile_pulls(first, loan, ops)
            .map_err(|error| error.within(format_args!("pull from {}", self.table.key())))
    }

    fn op(&self, action: Option<Action>) -> Op {
        Op::new(
            self.table.state.clone(),
            self.table.session.driver.selections.take(),
            action,
            self.priority,
        )
    }

    fn compile_send(&self, loan: &Loan) -> Result<Op> {
        let info = &self.table.state.info;
        let in_place = self.in_place.iter().map(|&index| (self.outputs[index].0.as_tensor(), None));
        let inputs = self.inputs.iter().map(|(values, ids)| (values, ids.as_ref())).chain(in_place);
        let (mut op, mut with_ids) =
            (self.op(Some(if self.writes { Action::Write } else { Action::Push })), 0);
        for (values, ids) in inputs {
            check_tensor(&info.spec, values, ids, "the tensor")?;
            if let Some(ids) = ids {
                read_ids(&self.table, ids, &mut op.plan.ids)?;
                with_ids += 1;
            }
            op.inputs.push(Input::new(values, loan)?);
        }
        match with_ids {
            _ if self.writes && op.inputs.len() > 1 => {
                bail!(Invalid, "a write takes one tensor, and no push beside it")
            }
            0 => op.plan.all(info),
            _ if with_ids == op.inputs.len() => op.plan.sort(info, op.action.as_ref()),
            _ => bail!(Invalid, "either every tensor of a push has ids, or none has"),
        }
        if !self.writes {
            self.table.session.check_may_push()?;
        }
        Ok(op)
    }

    /// Whole-table outputs share one op. It is the push's own if that is whole too, so that the
    /// first chunk returns while the last is leaving.
    fn compile_pulls(&mut self, send: Option<Op>, loan: &Loan, ops: &mut Ops) -> Result<()> {
        let streams = !self.writes && self.inputs.iter().all(|(_, ids)| ids.is_none());
        let mut whole = (send.is_some() && streams).then_some(ops.len());
        ops.extend(send);
        for (out, ids) in std::mem::take(&mut self.outputs) {
            let info = &self.table.state.info;
            check_tensor(&info.spec, out.as_tensor(), ids.as_ref(), "the output")?;
            let index = whole.filter(|_| ids.is_none()).unwrap_or(ops.len());
            if index == ops.len() {
                let mut op = self.op(None);
                match &ids {
                    Some(ids) => {
                        read_ids(&self.table, ids, &mut op.plan.ids)?;
                        let to_host = out.as_tensor().context() == Context::Cpu;
                        match to_host && self.gains_by_grouping(&op.plan.ids) {
                            true => op.plan.sort(info, None),
                            false => op.plan.list(info),
                        }
                    }
                    None => {
                        op.plan.all(info);
                        whole = Some(index);
                    }
                }
                ops.push(op);
            }
            ops[index].outputs.push(Output::new(out, loan)?);
        }
        Ok(())
    }

    /// Whether to fetch each of a pull's rows once: only where most travel on links, and are wide
    /// enough to cost more than their place in a sort.
    fn gains_by_grouping(&self, ids: &[u64]) -> bool {
        let (state, spec) = (&self.table.state, &self.table.state.info.spec);
        let row = spec.width() * spec.dtype.size();
        !state.mapped.load(Relaxed)
            && self.table.session.resident_on(spec).is_none()
            && row >= 64
            && ids.len().saturating_mul(row) >= 64 << 10
            && cpu::often_repeat(ids)
    }
}

/// Refuses a tensor that is not the whole table, or one row for each of `ids`.
pub(super) fn check_tensor(
    spec: &TableSpec,
    tensor: &Tensor<'_>,
    ids: Option<&Tensor<'_>>,
    name: &str,
) -> Result<()> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    if dtype != spec.dtype {
        bail!(DType, "{name} is {dtype}, but the table is {0}; cast it to {0}", spec.dtype);
    }
    if ids.is_some() && spec.shape.is_empty() {
        bail!(Shape, "the table is a scalar, and has no rows to name");
    }
    let (outer, inner) =
        ids.map_or((&spec.shape[..], &[][..]), |ids| (ids.shape(), spec.row_shape()));
    let len = outer.iter().chain(inner).fold(1usize, |len, &axis| len.saturating_mul(axis));
    match tensor.is_flat() {
        true if tensor.len() == len => Ok(()),
        false if shape.iter().eq(outer.iter().chain(inner)) => Ok(()),
        flat => {
            let (found, wanted) = (Shape(shape), [outer, inner].concat());
            let found =
                if flat { format!("{} elements", tensor.len()) } else { format!("shape {found}") };
            let needs = if ids.is_some() { "these ids need" } else { "the table has" };
            bail!(Shape, "{name} has {found}, but {needs} shape {}", Shape(&wanted))
        }
    }
}

fn read_ids(table: &Table, ids: &Tensor<'_>, list: &mut Vec<u64>) -> Result<()> {
    let copy = host_copy(ids, &table.session.gpus)?;
    match cpu::read_ids(ids.dtype(), packed(ids, &copy), table.len() as u64, list) {
        Ok(()) => Ok(()),
        Err(bad @ cpu::BadId::Mask) => bail!(DType, "{bad}"),
        Err(bad) => bail!(RowId, "{bad}"),
    }
}
