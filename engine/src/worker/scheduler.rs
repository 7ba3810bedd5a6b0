//! The worker's state machine: it never blocks, and each step moves about a chunk on each link.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rowire_transport::{Helper, Sleep};
use rustc_hash::FxHashMap;

use super::Ticket;
use super::collective::Collective;
use super::op::{Action, Op, Sending};
use super::queue::Queue;
use super::route::Route;
use super::selection::Selection;
use super::stall::Stalls;
use super::table::TableState;
use crate::error::{Error, ErrorKind, Result, job_ended};
use crate::protocol::control::{Notice, Outcome, Purpose, Request};
use crate::protocol::table::{TableId, deleted};

/// Once a step has moved this much, it leaves the remaining tables to the next, which receives first.
const BYTES_PER_STEP: usize = 64 << 10;
/// Ops up to this size go before larger ones of the same priority, which they hardly delay.
const SMALL_OP: usize = 64 << 10;

/// Everything that the scheduler is told.
#[allow(
    clippy::large_enum_variant,
    reason = "nearly all commands are ops, which must not allocate"
)]
pub(crate) enum Command {
    /// Routes are numbered in the order in which they come.
    Route(Route),
    Open(Queue),
    Op(Op),
    /// `None` closes the store.
    Collective(Ticket, Option<Purpose>),
    Notice(Notice),
    /// A thread is blocked on the ticket, or no longer is.
    Watch(Ticket, bool),
    /// Finds out whom the ticket waits for, and logs it.
    Inquire(Ticket),
    Cancel(Ticket, Error),
    /// Ends a barrier that timed out, or the store if a cancelled ticket is still sending.
    GiveUp(Ticket, Error),
    /// Gives up the table whose initial value this worker was to write.
    Withdraw,
    Fail(Error),
}

/// An op or a collective that has ended, and touches no buffer any more.
pub(crate) struct Finished {
    pub ticket: Ticket,
    pub result: Result<Outcome>,
    pub op: Option<(Arc<TableState>, Box<Selection>)>,
}

impl Finished {
    fn of(mut op: Op) -> Finished {
        // Whatever waited for the server also reports what failed there meanwhile.
        if op.error.is_none()
            && (op.pulls() || !op.pushes())
            && let Some(failure) = op.table.take_failure()
        {
            op.fail(failure);
        }
        op.source = None;
        if let (Some(sink), None) = (&mut op.sink, &op.error) {
            sink.deliver();
        }
        let result = op.error.map_or(Ok(Outcome::Done), Err);
        Finished { ticket: op.ticket, result, op: Some((op.table, op.selection)) }
    }

    fn failed(mut op: Op, error: &Error) -> Finished {
        op.fail(error.clone());
        Finished::of(op)
    }
}

#[derive(Default)]
pub(crate) struct OpScheduler {
    pub(super) routes: Vec<Route>,
    pub(super) queues: FxHashMap<TableId, Queue>,
    /// The queues that have ops, the most urgent first unless `unsorted`.
    pub(super) active: Vec<TableId>,
    unsorted: bool,
    /// Failed ops of deleted tables, which end when no NIC has their tensors any more.
    stranded: Vec<Op>,
    pub(super) collectives: VecDeque<Collective>,
    pub(super) stalls: Stalls,
    next_number: u64,
    /// Why no more calls are taken.
    pub(super) refusal: Option<Error>,
    failure: Option<Error>,
    pub finished: Vec<Finished>,
    pub requests: VecDeque<Request>,
}

impl OpScheduler {
    pub fn handle(&mut self, command: Command) {
        self.next_number += 1;
        match command {
            Command::Op(op) => self.submit(op),
            Command::Collective(ticket, purpose) => {
                self.begin_collective(ticket, self.next_number, purpose)
            }
            _ if self.failure.is_some() => {}
            Command::Route(route) => self.routes.push(route),
            Command::Open(queue) if queue.table.deleted.load(Relaxed) => {}
            Command::Open(queue) => {
                self.queues.insert(queue.table.info.id, queue);
            }
            Command::Notice(notice) => self.notice(notice),
            Command::Watch(ticket, watched) => self.stalls.watch(ticket, watched),
            Command::Inquire(ticket) => self.inquire(ticket),
            Command::Cancel(ticket, error) => self.cancel(ticket, &self.stalls.explain(error)),
            Command::GiveUp(ticket, error) => {
                self.give_up_collective(ticket);
                let mut ops = self.queues.values().flat_map(|queue| &queue.ops);
                if ops.any(|op| op.ticket == ticket && op.sending != Sending::Done) {
                    self.fail(error.within("the store was given up in the middle of a send"));
                }
            }
            Command::Withdraw => self.requests.push_back(Request::Withdraw),
            Command::Fail(error) => self.fail(error),
        }
    }

    fn submit(&mut self, mut op: Op) {
        op.number = self.next_number;
        let id = op.table.info.id;
        match (&self.refusal, self.queues.get_mut(&id)) {
            (Some(refusal), _) => self.finished.push(Finished::failed(op, refusal)),
            (None, None) => self.finished.push(Finished::failed(op, &deleted())),
            (None, Some(queue)) => {
                if queue.ops.is_empty() {
                    self.active.push(id);
                }
                self.unsorted = true;
                if matches!(&op.action, Some(Action::SetRule(rule)) if rule.counts_empty_rounds())
                    && !op.table.counted.swap(true, Relaxed)
                {
                    self.requests.push_back(Request::Counted(id));
                }
                queue.add(op);
            }
        }
    }

    /// Receives, sends and flushes once. Says whether anything moved; an error is a broken link.
    pub fn step(&mut self, helper: &mut Helper) -> Result<bool> {
        let mut busy = false;
        for index in 0..self.routes.len() {
            self.routes[index].channel.begin_pass();
            if self.routes[index].is_expecting() {
                busy |= self.receive(index).map_err(|error| self.routes[index].lost(error))?;
            }
        }
        busy |= self.advance(helper)?;
        busy |= self.advance_collective();
        for route in &mut self.routes {
            busy |= route.flush().map_err(|error| route.lost(error))?;
        }
        if !self.stranded.is_empty() {
            self.end_stranded();
        }
        if !busy {
            busy = self.fail_rounds_of_departed();
        }
        self.report_stalls(busy);
        Ok(busy)
    }

    /// Advances the queues that have ops, the most urgent first. Says whether anything moved.
    fn advance(&mut self, helper: &mut Helper) -> Result<bool> {
        let OpScheduler { routes, queues, active, finished, .. } = self;
        if std::mem::take(&mut self.unsorted) {
            active.sort_unstable_by_key(|id| {
                let ops = &queues[id].ops;
                let priority = ops.iter().map(|op| op.priority).max();
                (Reverse(priority), ops.front().map(|op| (op.bytes() > SMALL_OP, op.number)))
            });
        }
        let (mut moved, mut index) = (0, 0);
        while moved < BYTES_PER_STEP
            && let Some(queue) = active.get(index).and_then(|id| queues.get_mut(id))
        {
            moved += queue
                .advance(routes, helper, |op| finished.push_mut(Finished::of(op)).result.is_ok())?;
            if queue.ops.is_empty() {
                active.remove(index);
            } else {
                index += 1;
            }
        }
        Ok(moved > 0)
    }

    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::CollectiveDone { id, result } => self.collective_done(id, result),
            Notice::RoundImpossible { table, round, error } => {
                self.fail_round(table, round, &error)
            }
            Notice::Departed { peer, pushed } => self.stalls.departed.push((peer, pushed)),
            Notice::Missing(who) => self.stalls.report(format!("a barrier waits for {who}")),
            Notice::Delete(table) => self.remove(table, &deleted()),
            Notice::Ended(result) => self.fail(result.err().unwrap_or_else(job_ended)),
            Notice::Welcome(_) | Notice::Create(_) | Notice::Counted(_) => {}
            Notice::Task(_) | Notice::Progress(_) | Notice::Reloaded { .. } => {}
        }
    }

    fn remove(&mut self, table: TableId, why: &Error) {
        let Some(queue) = self.queues.remove(&table) else { return };
        for slice in queue.slices.iter().filter(|slice| !slice.is_settled()) {
            self.routes[slice.route].unsettled -= 1;
        }
        self.active.retain(|&id| id != table);
        for mut op in queue.ops {
            op.fail(why.clone());
            self.stranded.push(op);
        }
        self.end_stranded();
    }

    fn end_stranded(&mut self) {
        self.finished.extend(self.stranded.extract_if(.., |op| !op.is_claimed()).map(Finished::of));
    }

    fn cancel(&mut self, ticket: Ticket, error: &Error) {
        self.abort_where(error, |_, op| op.ticket == ticket);
        self.cancel_collective(ticket, error);
    }

    /// Fails ops from the last to the first, since failing one renumbers the rounds after it.
    pub(super) fn abort_where(
        &mut self,
        error: &Error,
        is_affected: impl Fn(TableId, &Op) -> bool,
    ) {
        for (&id, queue) in &mut self.queues {
            for index in (0..queue.ops.len()).rev() {
                if is_affected(id, &queue.ops[index]) {
                    queue.abort(index, error.clone());
                }
            }
        }
    }

    /// Ends the store: every call, present and future, gets `error`, and the links close.
    pub fn fail(&mut self, error: Error) {
        if self.failure.is_some() {
            return;
        }
        if error.kind() != ErrorKind::Closed {
            self.requests.push_back(Request::Quit(error.clone()));
        }
        // The links go first, so that no NIC still has a tensor when its op ends.
        self.routes.clear();
        self.active.clear();
        self.end_stranded();
        for queue in std::mem::take(&mut self.queues).into_values() {
            self.finished.extend(queue.ops.into_iter().map(|op| Finished::failed(op, &error)));
        }
        self.refusal = Some(error.clone());
        self.failure = Some(error.clone());
        while !self.collectives.is_empty() {
            self.end_collective(0, Err(error.clone()));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether it needs more steps, even if no call is waiting.
    pub fn has_work(&self) -> bool {
        !self.active.is_empty()
            || !self.collectives.is_empty()
            || self.routes.iter().any(Route::is_busy)
    }

    /// Whether, since the last call, an op was found waiting for a GPU.
    pub fn take_awaits_gpu(&mut self) -> bool {
        let mut awaits_gpu = false;
        for id in &self.active {
            for op in self.queues.get_mut(id).into_iter().flat_map(|queue| &mut queue.ops) {
                awaits_gpu |= std::mem::take(&mut op.awaits_gpu);
            }
        }
        awaits_gpu
    }

    /// Arms the links that a wait depends on. An item without a sleep has something already.
    pub fn arm(&mut self) -> impl Iterator<Item = Option<Sleep<'_>>> {
        let needed = self.routes.iter_mut().filter(|route| route.is_needed());
        needed.map(|route| {
            let data = route.is_expecting();
            route.channel.arm(data)
        })
    }

    pub fn disarm(&mut self) {
        for route in self.routes.iter_mut().filter(|route| route.is_needed()) {
            route.channel.disarm();
        }
    }
}
