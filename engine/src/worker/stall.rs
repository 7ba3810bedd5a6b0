//! Waits that take long: saying whom they wait for, and ending those that never can end.

use super::Ticket;
use super::collective::{Awaited, CollectiveStage};
use super::op::Op;
use super::scheduler::OpScheduler;
use crate::error::{Error, ErrorKind, Peer, Role, name_all};
use crate::protocol::control::{Request, Rounds};
use crate::protocol::frame::Frame;
use crate::protocol::key::Key;
use crate::protocol::table::TableId;

#[derive(Default)]
pub(super) struct Stalls {
    /// The tickets that threads have been blocked on for a while.
    watched: Vec<Ticket>,
    /// The rounds that the coordinator was last told we wait for.
    reported: Rounds,
    /// It was also told that those waits keep us from a barrier.
    reported_barrier: bool,
    /// A thread has stopped waiting since, so that may no longer be true.
    outdated: bool,
    /// The last finding of an inquiry.
    finding: Option<String>,
    /// Workers that have left, with all that they pushed.
    pub departed: Vec<(Peer, Rounds)>,
}

impl Stalls {
    pub fn watch(&mut self, ticket: Ticket, watched: bool) {
        if watched {
            // Not when a watch ends: a timeout is explained after that.
            if self.watched.is_empty() {
                self.finding = None;
            }
            self.watched.push(ticket);
        } else if let Some(index) = self.watched.iter().position(|&other| other == ticket) {
            self.watched.swap_remove(index);
            self.outdated = true;
        }
    }

    pub fn report(&mut self, finding: String) {
        tracing::warn!("still waiting: {finding}");
        self.finding = Some(finding);
    }

    pub fn report_round(&mut self, key: &Key, round: u64, missing: Vec<u32>) {
        if !missing.is_empty() {
            self.report(format!(
                "round {round} of {key} waits for {}",
                name_all(Role::Worker, missing)
            ));
        }
    }

    /// Adds to a timeout whom it was waiting for.
    pub fn explain(&self, error: Error) -> Error {
        match &self.finding {
            Some(finding) if error.kind() == ErrorKind::Timeout => {
                Error::new(error.kind(), format!("{error}: {finding}"))
            }
            _ => error,
        }
    }
}

impl OpScheduler {
    /// The unapplied rounds that these tickets wait for.
    fn waits(&self, tickets: &[Ticket]) -> Rounds {
        let collective = self.collectives.front().filter(|collective| {
            tickets.contains(&collective.ticket) && collective.stage == CollectiveStage::Draining
        });
        let of_op = |op: &Op| match collective.map(|collective| collective.waits_for(op)) {
            _ if tickets.contains(&op.ticket) => op.round_to_finish(),
            Some(Awaited::End) => op.round_to_finish(),
            Some(Awaited::Sending) => op.round_to_send(),
            Some(Awaited::Nothing) | None => 0,
        };
        let mut waits = Rounds::new();
        for (&table, queue) in self.queues.iter().filter(|(_, queue)| queue.shared) {
            let of_collective = match collective {
                Some(close) if close.closes && close.impossible.is_none() => Some(queue.rounds),
                Some(collective) => collective.held_round(queue).map(|round| round - 1),
                None => None,
            };
            if let Some(round) = queue.ops.iter().map(of_op).chain(of_collective).max()
                && !queue.has_applied(round)
            {
                waits.insert(table, round);
            }
        }
        waits
    }

    /// Keeps the coordinator told of what blocked threads wait for, so that it can see deadlocks.
    /// A wait whose round has been applied since does no harm there, and is not worth a message.
    pub(super) fn report_stalls(&mut self, busy: bool) {
        let outdated = std::mem::take(&mut self.stalls.outdated);
        if !outdated && (busy || self.stalls.watched.is_empty()) {
            return;
        }
        let waits = self.waits(&self.stalls.watched);
        let first = self.collectives.front();
        let before_barrier = !waits.is_empty()
            && first.is_some_and(|first| first.stage == CollectiveStage::Draining && !first.closes);
        let reported = &self.stalls.reported;
        if waits.iter().any(|(table, round)| reported.get(table) != Some(round))
            || before_barrier != self.stalls.reported_barrier
            || (outdated && waits != *reported)
        {
            let pushed = before_barrier.then(|| self.pushed());
            self.requests.push_back(Request::Stalled { waits: waits.clone(), pushed });
            self.stalls.reported = waits;
            self.stalls.reported_barrier = before_barrier;
        }
    }

    /// Fails ops that need a worker that has left, even if no thread is blocked on them. Says
    /// whether it found any.
    pub(super) fn fail_rounds_of_departed(&mut self) -> bool {
        for (peer, pushed) in &self.stalls.departed {
            for &table in &self.active {
                let queue = &self.queues[&table];
                let round = pushed.get(&table).unwrap_or(&0).saturating_add(1);
                if queue.ops.iter().any(|op| op.round_to_finish() >= round) {
                    let key = &queue.table.info.spec.key;
                    let what = format!("has left without pushing round {round} of {key}");
                    let error = Error::lost(peer, what);
                    self.fail_round(table, round, &error);
                    return true;
                }
            }
        }
        false
    }

    /// Fails all that waits for `round` of `table`, or a later one.
    pub(super) fn fail_round(&mut self, table: TableId, round: u64, error: &Error) {
        let blocks_collective = self.collectives.front().is_some_and(|collective| {
            self.waits(&[collective.ticket]).get(&table).is_some_and(|&waited| waited >= round)
        });
        self.abort_where(error, |id, op| id == table && op.round_to_finish() >= round);
        // The coordinator has dropped this wait, and must hear of it again if it recurs.
        self.stalls.reported.remove(&table);
        if blocks_collective && let Some(collective) = self.collectives.front_mut() {
            if collective.closes {
                collective.impossible = Some(error.clone());
            } else {
                self.end_collective(0, Err(error.clone()));
            }
        }
    }

    /// Asks whoever knows whom `ticket` is waiting for.
    pub(super) fn inquire(&mut self, ticket: Ticket) {
        if self
            .collectives
            .front()
            .is_some_and(|m| m.ticket == ticket && m.stage == CollectiveStage::Arrived)
        {
            return self.requests.push_back(Request::Who);
        }
        if let Some(route) =
            self.routes.iter().find(|route| route.is_busy() || route.channel.wants_credit())
        {
            return self.stalls.report(format!("{} has not answered", route.server));
        }
        let behind = self.waits(&[ticket]).into_iter().find_map(|(table, round)| {
            let slice =
                self.queues[&table].slices.iter().find(|slice| !slice.has_applied(round))?;
            Some((table, slice.route))
        });
        if let Some((table, route)) = behind {
            self.routes[route].post(Frame::AskMissing { table });
        } else if let Some(route) = self.routes.iter().find(|route| route.unsettled > 0) {
            self.stalls.report(format!("{} has not applied a push", route.server));
        }
    }
}
