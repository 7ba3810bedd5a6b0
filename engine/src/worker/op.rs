//! One operation on one table, planned as a leg for each slice.

use std::sync::Arc;

use rowire_kernels::cpu::Cache;
use rowire_transport::Registrable;
use smallvec::SmallVec;

use super::Ticket;
use super::borrow::{Input, Output};
use super::gpu::Staging;
use super::queue::TableState;
use super::selection::{Rows, Selection};
use crate::error::Error;
use crate::protocol::table::Rule;

/// What an op sends.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Push,
    Write,
    SetRule(Rule),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sending {
    Waiting,
    /// `held` if earlier pulls or writes were outstanding when it began.
    Started {
        held: bool,
    },
    Done,
}

pub(crate) struct Op {
    /// First, so that it is dropped first: that waits until no GPU touches the tensors.
    pub(super) staging: Option<Box<Staging>>,
    pub table: Arc<TableState>,
    pub plan: Box<Selection>,
    pub action: Option<Action>,
    pub inputs: SmallVec<[Input; 1]>,
    /// An op that sends has outputs only if both are the whole table.
    pub outputs: SmallVec<[Output; 1]>,
    /// The memory that its one input, and its one output, lie in, if NICs may be given it.
    pub(super) registrable: (Option<Registrable>, Option<Registrable>),
    pub priority: i32,
    pub cache: Cache,
    pub ticket: Ticket,
    /// Orders all ops and meetings of this worker.
    pub(super) number: u64,
    /// The pushes to the table that were called before it, and its own.
    pub(super) round: u64,
    pub(super) sending: Sending,
    /// Frames whose answers are due.
    pub(super) unanswered: usize,
    pub(super) error: Option<Error>,
}

impl Op {
    pub fn new(
        table: Arc<TableState>,
        plan: Box<Selection>,
        action: Option<Action>,
        priority: i32,
    ) -> Op {
        let sending = if action.is_some() { Sending::Waiting } else { Sending::Done };
        let (inputs, outputs, registrable) = Default::default();
        let (ticket, number, round, unanswered) = Default::default();
        Op {
            staging: None,
            table,
            plan,
            action,
            inputs,
            outputs,
            registrable,
            priority,
            cache: Cache::Keep,
            ticket,
            number,
            round,
            sending,
            unanswered,
            error: None,
        }
    }

    /// The bytes of one of its tensors.
    pub fn bytes(&self) -> usize {
        let rows = match self.plan.rows {
            Rows::All => self.plan.legs.last().map_or(0, |leg| leg.entries.end),
            Rows::Sorted | Rows::Listed => self.plan.ids.len(),
        };
        rows * self.table.info.spec.width() * self.table.info.spec.dtype.size()
    }

    pub(super) fn pushes(&self) -> bool {
        matches!(self.action, Some(Action::Push))
    }

    /// Whether what it sends are sums: of a list, or of repeated ids.
    pub(super) fn merges(&self) -> bool {
        let repeats =
            self.plan.rows == Rows::Sorted && self.plan.groups.ids().len() < self.plan.ids.len();
        self.inputs.len() > 1 || (repeats && self.pushes())
    }

    pub(super) fn writes(&self) -> bool {
        matches!(self.action, Some(Action::Write))
    }

    pub(super) fn pulls(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// Gives it an error to end with, and lets go of its outputs.
    pub(super) fn fail(&mut self, error: Error) {
        self.error = self.error.take().or(Some(error.within(self.describe())));
        if !self.is_lent() {
            self.staging.iter_mut().for_each(|staging| staging.inflow = None);
        }
        self.outputs.clear();
    }

    /// What to call it in an error.
    pub fn describe(&self) -> String {
        let verb = match (&self.action, self.pulls()) {
            (Some(Action::Push), true) => "pushpull on",
            (Some(Action::Push), false) => "push to",
            (Some(Action::Write), _) => "write to",
            (Some(Action::SetRule(_)), _) => "setting the rule of",
            (None, _) => "pull from",
        };
        format!("{verb} {}", self.table.info.spec.key)
    }
}
