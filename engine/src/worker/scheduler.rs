//! The worker's state machine: it never blocks, and each step moves about a chunk on each link.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rowire_transport::{Helper, Sleep};
use rustc_hash::FxHashMap;

use super::Ticket;
use super::collective::Collective;
use super::op::{Action, Op, Sending};
use super::queue::{Queue, TableState};
use super::route::Route;
use super::selection::Selection;
use super::stall::Stalls;
use crate::error::{Error, ErrorKind, Result, job_ended};
use crate::protocol::control::{Notice, Outcome, Purpose, Request};
use crate::protocol::frame::{Header, Kind};
use crate::protocol::table::{TableId, deleted};
use crate::protocol::violation;

/// A step turns from sending to receiving after this much. Ops up to this size count as small.
const TURN: usize = 64 << 10;

/// Everything that the scheduler is told.
#[allow(clippy::large_enum_variant, reason = "nearly all mail is ops, which must not allocate")]
pub(crate) enum Command {
    /// Routes are numbered in the order in which they come.
    Route(Route),
    Open(Queue),
    Op(Op),
    /// `None` closes the store.
    Meet(Ticket, Option<Purpose>),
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

/// An op or a meeting that has ended, and touches no buffer any more.
pub(crate) struct Finished {
    pub ticket: Ticket,
    pub result: Result<Outcome>,
    pub op: Option<(Arc<TableState>, Box<Selection>)>,
}

impl Finished {
    fn of(mut op: Op) -> Finished {
        op.staging = None;
        // Whatever waited for the server also reports what failed there meanwhile.
        let heard = op.error.is_none() && (op.pulls() || !op.pushes());
        let late =
            heard.then(|| op.table.take_failure()).flatten().map(|e| e.within(op.describe()));
        let result = op.error.take().or(late).map_or(Ok(Outcome::Done), Err);
        if result.is_ok() {
            op.outputs.drain(..).for_each(super::borrow::Output::deliver);
        }
        Finished { ticket: op.ticket, result, op: Some((op.table, op.plan)) }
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
    pub(super) meetings: VecDeque<Collective>,
    pub(super) stalls: Stalls,
    next_number: u64,
    /// Why no more calls are taken.
    pub(super) refusal: Option<Error>,
    failure: Option<Error>,
    pub finished: Vec<Finished>,
    pub requests: VecDeque<Request>,
}

impl OpScheduler {
    pub fn handle(&mut self, mail: Command) {
        self.next_number += 1;
        match mail {
            Command::Op(op) => self.submit(op),
            Command::Meet(ticket, purpose) => self.call_meeting(ticket, self.next_number, purpose),
            _ if self.failure.is_some() => {}
            Command::Route(route) => self.routes.push(route),
            Command::Open(queue) if queue.table.deleted.load(Relaxed) => {}
            Command::Open(queue) => drop(self.queues.insert(queue.table.info.id, queue)),
            Command::Notice(notice) => self.notice(notice),
            Command::Watch(ticket, watched) => self.stalls.watch(ticket, watched),
            Command::Inquire(ticket) => self.inquire(ticket),
            Command::Cancel(ticket, error) => self.cancel(ticket, &self.stalls.explain(error)),
            Command::GiveUp(ticket, error) => {
                self.give_up_meeting(ticket);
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
                self.active.extend(queue.ops.is_empty().then_some(id));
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

    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Met { id, result } => self.met(id, result),
            Notice::Doomed { table, round, error } => self.doom(table, round, &error),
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
        for slice in queue.slices.iter().filter(|slice| !slice.has_applied(u64::MAX)) {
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
        self.finished.extend(self.stranded.extract_if(.., |op| !op.is_lent()).map(Finished::of));
    }

    fn cancel(&mut self, ticket: Ticket, error: &Error) {
        self.abort_where(error, |_, op| op.ticket == ticket);
        self.cancel_meeting(ticket, error);
    }

    /// Fails ops from the last to the first, since failing one renumbers the rounds after it.
    pub(super) fn abort_where(&mut self, error: &Error, condemned: impl Fn(TableId, &Op) -> bool) {
        for (&id, queue) in &mut self.queues {
            for index in (0..queue.ops.len()).rev() {
                if condemned(id, &queue.ops[index]) {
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
        (self.active, self.routes) = Default::default();
        self.end_stranded();
        for queue in std::mem::take(&mut self.queues).into_values() {
            self.finished.extend(queue.ops.into_iter().map(|op| Finished::failed(op, &error)));
        }
        (self.refusal, self.failure) = (Some(error.clone()), Some(error.clone()));
        while !self.meetings.is_empty() {
            self.end_meeting(0, Err(error.clone()));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether it needs more steps, even if no call is waiting.
    pub fn has_work(&self) -> bool {
        !self.active.is_empty()
            || !self.meetings.is_empty()
            || self.routes.iter().any(Route::is_busy)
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
        busy |= self.advance_meeting();
        for route in &mut self.routes {
            busy |= route.flush().map_err(|error| route.lost(error))?;
        }
        if !self.stranded.is_empty() {
            self.end_stranded();
        }
        if !busy {
            busy = self.doom_deserted();
        }
        self.report_stalls(busy);
        Ok(busy)
    }

    fn advance(&mut self, helper: &mut Helper) -> Result<bool> {
        let OpScheduler { routes, queues, active, finished, .. } = self;
        if std::mem::take(&mut self.unsorted) {
            // Small ops go before large ones of the same priority, which they hardly delay.
            active.sort_unstable_by_key(|id| {
                let ops = &queues[id].ops;
                let priority = ops.iter().map(|op| op.priority).max();
                (Reverse(priority), ops.front().map(|op| (op.bytes() > TURN, op.number)))
            });
        }
        let (mut moved, mut index) = (0, 0);
        while moved < TURN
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

    /// Handles the frames that have come on a route, up to about two chunks.
    fn receive(&mut self, index: usize) -> io::Result<bool> {
        let (mut frames, mut bytes) = (0, 0);
        loop {
            let channel = &mut self.routes[index].channel;
            if frames > 0 && (!channel.has_more() || bytes >= 2 * channel.chunk()) {
                return Ok(true);
            }
            let Some(header) = channel.header()? else { return Ok(frames > 0) };
            let complete = match header.kind() {
                Kind::Values | Kind::Lent | Kind::Unchanged | Kind::Refused | Kind::Confirmed => {
                    self.take_answer(index, header)?
                }
                _ => self.take_news(index, header)?,
            };
            if !complete {
                return Ok(frames > 0);
            }
            self.routes[index].channel.finish();
            (frames, bytes) = (frames + 1, bytes + header.len as usize);
        }
    }

    fn take_answer(&mut self, index: usize, header: Header) -> io::Result<bool> {
        let route = &mut self.routes[index];
        let (question, channel) =
            route.next_question().ok_or_else(|| violation("an answer to nothing"))?;
        // The op may be gone: cancelled, or its table deleted.
        let asker = question.op.and_then(|(table, number)| {
            let queue = self.queues.get_mut(&table)?;
            Some((queue.ops.iter().position(|op| op.number == number)?, queue))
        });
        if !question.allows(&header) {
            return Err(violation("an answer that does not fit its question"));
        }
        let chunk = question.pull.as_ref().map(|pull| &pull.chunk);
        if header.kind() == Kind::Lent {
            let op = asker.map(|(at, queue)| &mut queue.ops[at]).filter(|op| op.pulls());
            let target =
                op.and_then(|op| Some((op.target(chunk?, channel.nic()?)?, op.plan.claim.clone())));
            return route.borrow(header, target).map(|()| true);
        }
        let complete = match asker {
            Some((at, queue)) => {
                if header.kind() == Kind::Refused {
                    let gone = queue.table.deleted.load(Relaxed);
                    let why = queue.table.take_failure().filter(|_| !gone).unwrap_or_else(deleted);
                    queue.abort(at, why);
                }
                let op = &mut queue.ops[at];
                let complete = match chunk {
                    Some(chunk) if op.pulls() && header.kind() == Kind::Values => {
                        op.receive(chunk, channel)?
                    }
                    _ => channel.payload()?.is_some(),
                };
                op.unanswered -= usize::from(complete);
                complete
            }
            None => channel.payload()?.is_some(),
        };
        Ok(complete && route.answered().is_some())
    }

    fn take_news(&mut self, index: usize, header: Header) -> io::Result<bool> {
        let route = &mut self.routes[index];
        let Some(payload) = route.channel.payload()? else { return Ok(false) };
        let Some(queue) = self.queues.get_mut(&header.table) else { return Ok(true) };
        match header.kind() {
            Kind::Applied => {
                let slice = queue.slices.iter_mut().find(|slice| slice.route == index);
                let slice = slice.ok_or_else(|| violation("news of another lane's slice"))?;
                slice.note_applied((header.round, header.start as usize), route);
            }
            Kind::Failed => {
                let error = Error::new(ErrorKind::Server, String::from_utf8_lossy(payload));
                queue.table.defer(
                    error.within(format_args!("an earlier call failed on {}", route.server)),
                );
            }
            Kind::Missing => {
                let ranks = payload.as_chunks().0.iter().map(|&rank| u32::from_le_bytes(rank));
                self.stalls.report_round(&queue.table.info.spec.key, header.round, ranks.collect());
            }
            other => return Err(violation(format_args!("a {other:?} frame at a worker"))),
        }
        Ok(true)
    }

    /// Whether, since the last call, an op was found waiting for a GPU.
    pub fn take_polling(&mut self) -> bool {
        let mut polling = false;
        for id in &self.active {
            let ops = self.queues.get_mut(id).into_iter().flat_map(|queue| &mut queue.ops);
            ops.filter_map(|op| op.staging.as_mut())
                .for_each(|staging| polling |= std::mem::take(&mut staging.polling));
        }
        polling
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
        self.routes
            .iter_mut()
            .filter(|route| route.is_needed())
            .for_each(|route| _ = route.channel.disarm());
    }
}
