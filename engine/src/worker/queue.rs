//! One table's ops, and the rules that say which of them may move.
//!
//! - Frames are sent in the order of the calls.
//! - A push to a shared round waits only for admission. If it passes a pull or a write, it is
//!   *held*: the lane takes it in, and applies it after a `Release`.
//! - A write waits for everything before it, and a pull for earlier pushes and writes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rowire_transport::{Helper, SeqlockReader};

use super::op::{Action, Op, Sending};
use super::route::Route;
use super::selection::Rows;
use super::sink::STRETCH;
use crate::error::{Error, Result};
use crate::lock;
use crate::protocol::OPEN_ROUNDS;
use crate::protocol::frame::{HEADER, HELD, Header, Kind, STREAMED};
use crate::protocol::table::{Rule, TableInfo};
use crate::server::lane::Lane;

/// What a table's handles and its queue share.
#[derive(Debug)]
pub(crate) struct TableState {
    pub info: Arc<TableInfo>,
    /// The rule that this worker last set, or that was loaded since.
    pub rule: Mutex<Rule>,
    /// The spec's, which a load can change.
    pub own_rule: AtomicBool,
    /// The scheduler has been given its queue.
    pub open: AtomicBool,
    /// Most of its slices are read straight from shared memory. It is set before `open`.
    pub mapped: AtomicBool,
    pub deleted: AtomicBool,
    /// Anyone has given it a rule that counts empty rounds, so every slice hears of every push.
    pub counted: AtomicBool,
    /// An error that no call has raised yet.
    failure: Mutex<Option<Error>>,
}

impl TableState {
    pub fn new(info: Arc<TableInfo>) -> Arc<TableState> {
        let (open, mapped, deleted, failure) = Default::default();
        Arc::new(TableState {
            rule: Mutex::new(info.spec.rule.clone()),
            own_rule: info.spec.own_rule.into(),
            counted: info.spec.rule.counts_empty_rounds().into(),
            info,
            open,
            mapped,
            deleted,
            failure,
        })
    }

    /// Leaves an error for the next call on the table.
    pub fn defer(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
    }

    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.failure).take()
    }
}

/// A slice, as the worker knows it.
pub(crate) struct SliceState {
    pub(super) route: usize,
    /// The slice's memory, if it is on this host.
    reader: Option<SeqlockReader>,
    /// The last round of which it was sent anything.
    sent: u64,
    /// The last round that it has applied, and up to which element the next.
    applied: (u64, usize),
}

impl SliceState {
    pub fn new(route: usize, reader: Option<SeqlockReader>) -> SliceState {
        SliceState { route, reader, sent: 0, applied: (0, 0) }
    }

    /// Whether it has applied all that it was sent of the rounds up to `round`.
    pub(super) fn has_applied(&self, round: u64) -> bool {
        self.applied.0 >= round.min(self.sent)
    }

    pub(super) fn note_applied(&mut self, applied: (u64, usize), route: &mut Route) {
        let was_settled = self.has_applied(u64::MAX);
        self.applied = self.applied.max(applied);
        route.unsettled -= usize::from(!was_settled && self.has_applied(u64::MAX));
    }
}

/// What the ops before an op are still doing.
#[derive(Clone, Copy, Default)]
struct Earlier {
    sending: bool,
    pulling: bool,
    writing: bool,
}

pub(crate) struct Queue {
    pub(super) table: Arc<TableState>,
    pub(super) slices: Vec<SliceState>,
    pub(super) ops: VecDeque<Op>,
    /// The pushes called so far.
    pub(super) rounds: u64,
    /// Held rounds that are all sent, with their ops' numbers.
    pub(super) held: VecDeque<(u64, u64)>,
    /// Rounds are shared with other workers.
    shared: bool,
    /// The lane of a local store, if it keeps the table on a GPU.
    pub resident: Option<Arc<Mutex<Lane>>>,
}

impl Queue {
    pub fn new(table: Arc<TableState>, slices: Vec<SliceState>, shared: bool) -> Queue {
        let mapped = slices.iter().filter(|slice| slice.reader.is_some()).count();
        table.mapped.store(2 * mapped > slices.len(), Relaxed);
        let (ops, held) = Default::default();
        Queue { table, slices, ops, rounds: 0, held, shared, resident: None }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.shared
    }

    pub(super) fn add(&mut self, mut op: Op) {
        self.rounds += u64::from(op.pushes());
        op.round = self.rounds;
        self.ops.push_back(op);
    }

    pub(super) fn has_applied(&self, round: u64) -> bool {
        self.slices.iter().all(|slice| slice.has_applied(round))
    }

    /// Moves each op that may move by about a chunk a leg, or the first that can by a stretch, and
    /// hands those that end to `finished`, which says whether they ended well. Returns the bytes moved.
    pub(super) fn advance(
        &mut self,
        routes: &mut [Route],
        helper: &mut Helper,
        mut finished: impl FnMut(Op) -> bool,
    ) -> Result<usize> {
        let (mut earlier, mut moved, mut index) = (Earlier::default(), 0, 0);
        while index < self.ops.len() {
            if self.ops[index].sending == Sending::Waiting && self.admits(&self.ops[index], earlier)
            {
                self.start(index, earlier, routes);
            }
            moved += self.send(index, routes)?;
            if !earlier.sending && !earlier.writing {
                self.fetch(index, routes, helper, &mut moved)?;
            }
            if self.finishes(index, earlier) {
                moved += HEADER;
                if self.ops.remove(index).is_none_or(&mut finished) {
                    continue;
                }
                // If its handle was dropped, the driver leaves its error for the ops after it.
                break;
            }
            let op = &self.ops[index];
            earlier.sending |= op.sending != Sending::Done && !op.writes();
            earlier.pulling |= op.pulls();
            earlier.writing |= op.writes();
            index += 1;
        }
        self.release(routes);
        Ok(moved)
    }

    fn admits(&self, op: &Op, earlier: Earlier) -> bool {
        let alone = !earlier.pulling && !earlier.writing;
        !earlier.sending
            && match op.action {
                Some(Action::Push) if self.shared => {
                    self.has_applied(op.round.saturating_sub(OPEN_ROUNDS))
                }
                Some(Action::Push) => alone,
                Some(Action::Write) => alone && self.has_applied(op.round),
                _ => true,
            }
    }

    fn start(&mut self, index: usize, earlier: Earlier, routes: &mut [Route]) {
        let op = &mut self.ops[index];
        match op.has_values() {
            Ok(true) => {}
            Ok(false) => return,
            Err(failure) => return self.abort(index, failure),
        }
        // Workers hear of a server's failure at different times. If it stopped a push to a shared
        // round, they would be a round apart ever after; so that push raises it, but counts.
        match self.table.take_failure() {
            Some(failure) if self.shared && op.pushes() => op.fail(failure),
            Some(failure) => return self.abort(index, failure),
            None => {}
        }
        if self.resident.as_ref().is_some_and(|lane| op.send_on_gpu(&mut lock(lane))) {
            op.sending = Sending::Done;
            return;
        }
        op.sending = Sending::Started { held: op.pushes() && (earlier.pulling || earlier.writing) };
        let counted = self.table.counted.load(Relaxed);
        let everywhere = match &op.action {
            Some(Action::SetRule(_)) => true,
            _ => op.pushes() && (self.shared || counted || self.slices.len() == 1),
        };
        let (pushes, no_values) = (op.pushes(), self.table.info.spec.width() == 0);
        for (leg, slice) in op.plan.legs.iter_mut().zip(&mut self.slices) {
            leg.ended = !everywhere && (leg.entries.is_empty() || no_values);
            if pushes && !leg.ended {
                routes[slice.route].unsettled += usize::from(slice.has_applied(u64::MAX));
                // Rounds that passed the slice by are as good as applied there.
                if slice.has_applied(u64::MAX) {
                    slice.applied = slice.applied.max((op.round - 1, 0));
                }
                slice.sent = op.round;
            }
        }
    }

    fn send(&mut self, index: usize, routes: &mut [Route]) -> Result<usize> {
        let op = &mut self.ops[index];
        let Sending::Started { held } = op.sending else { return Ok(0) };
        let mut moved = 0;
        for (leg, slice) in self.slices.iter().enumerate() {
            if !op.plan.legs[leg].ended {
                let streamed = op.pulls() && (self.shared || slice.reader.is_some());
                let flags = if held { HELD } else { 0 } | if streamed { STREAMED } else { 0 };
                let route = &mut routes[slice.route];
                moved += op.send(leg, flags, route).map_err(|error| route.lost(error))?;
            }
        }
        if op.plan.legs.iter().all(|leg| leg.ended) {
            op.sending = Sending::Done;
            self.held.extend(held.then_some((op.round, op.number)));
        }
        Ok(moved)
    }

    fn fetch(
        &mut self,
        index: usize,
        routes: &mut [Route],
        helper: &mut Helper,
        moved: &mut usize,
    ) -> Result<()> {
        let (op, spec) = (&mut self.ops[index], &self.table.info.spec);
        if !op.pulls() || op.sending == Sending::Waiting {
            return Ok(());
        }
        if let Some(lane) = &self.resident {
            let fetched = (op.sending == Sending::Done).then(|| op.fetch_on_gpu(&lock(lane)));
            fetched.and_then(Result::err).into_iter().for_each(|error| self.abort(index, error));
            return Ok(());
        }
        for (leg, slice) in self.slices.iter().enumerate() {
            // Two chunks to every one sent, so that reading keeps up and finds them in the cache.
            for _ in 0..2 {
                let (route, state) = (&mut routes[slice.route], &op.plan.legs[leg]);
                let reader = slice.reader.as_ref().filter(|_| op.plan.rows != Rows::Sorted);
                // A pushpull follows its own chunks, and leaves the other core to the lane.
                let is_long =
                    reader.is_some() && !(state.contended || op.pushes() || op.staging.is_some());
                let budget = if is_long { STRETCH } else { route.channel.chunk() };
                let chunk = op.plan.chunk(spec, leg, state.fetched, budget, spec.dtype.size());
                let within = |reached: usize| op.pushes() && chunk.elements.end <= reached;
                let applied = slice.has_applied(op.round)
                    || (slice.applied.0.checked_add(1) == Some(op.round)
                        && within(slice.applied.1));
                // A round of ours alone is applied as it arrives, so a request may follow right
                // behind it. Not so a wide row, which the lane may gather first.
                let sent =
                    op.sending == Sending::Done || (within(state.sent) && !spec.has_wide_rows());
                let ready = applied || (sent && !self.shared && slice.reader.is_none());
                if chunk.elements.is_empty() || !ready || (is_long && *moved > STRETCH / 16) {
                    break;
                }
                *moved += match reader.map_or(Some(false), |it| op.read(&chunk, it, helper)) {
                    Some(true) => chunk.elements.len() * spec.dtype.size(),
                    Some(false) if is_long => {
                        op.plan.legs[leg].contended = true;
                        *moved += HEADER;
                        break;
                    }
                    Some(false) if op.ask(&chunk, route).map_err(|error| route.lost(error))? => {
                        HEADER
                    }
                    _ => break,
                };
                op.plan.legs[leg].fetched = chunk.elements.end;
            }
        }
        Ok(())
    }

    /// Whether an op has ended, on the links and then on the GPUs.
    fn finishes(&mut self, index: usize, earlier: Earlier) -> bool {
        if !self.is_exchanged(&self.ops[index], earlier) {
            return false;
        }
        let op = &mut self.ops[index];
        op.error.is_some()
            || op.has_filled_outputs().map_err(|error| self.abort(index, error)).unwrap_or(true)
    }

    fn is_exchanged(&self, op: &Op, earlier: Earlier) -> bool {
        let width = self.table.info.spec.width();
        let fetched = || op.plan.legs.iter().all(|leg| leg.fetched == leg.entries.len() * width);
        // A pull vouches for all earlier pushes, also those to slices that it does not read.
        let pulled =
            || !earlier.sending && !earlier.writing && fetched() && self.has_applied(op.round);
        op.sending == Sending::Done
            && !op.is_lent()
            && (op.error.is_some() || op.unanswered == 0 && (!op.pulls() || pulled()))
    }

    /// Releases the held rounds that no pull or write is before any more.
    fn release(&mut self, routes: &mut [Route]) {
        while let Some(&(round, number)) = self.held.front()
            && !self.ops.iter().any(|op| op.number < number && (op.pulls() || op.writes()))
        {
            let header = Header::new(Kind::Release, self.table.info.id).in_round(round);
            self.slices.iter().for_each(|slice| routes[slice.route].post(header));
            self.held.pop_front();
        }
    }

    /// Makes an op fail. One that has begun to send goes on sending, so that no round is left
    /// half done; one that has not uses up no round.
    pub(super) fn abort(&mut self, index: usize, error: Error) {
        let op = &mut self.ops[index];
        op.fail(error);
        if op.sending != Sending::Waiting {
            return;
        }
        op.sending = Sending::Done;
        if op.action.take() == Some(Action::Push) {
            self.rounds -= 1;
            self.ops.range_mut(index..).for_each(|op| op.round -= 1);
        }
    }
}
