//! Waits that take long: saying whom they wait for, and ending those that never can end.

use super::Ticket;
use super::collective::CollectiveStage;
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
    /// What the coordinator was last told.
    reported: (Rounds, bool),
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
            self.finding.take_if(|_| self.watched.is_empty());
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
        let meeting = self
            .meetings
            .front()
            .filter(|m| tickets.contains(&m.ticket) && m.stage == CollectiveStage::Draining);
        let waits = self.queues.iter().filter_map(|(&table, queue)| {
            let of_ops =
                queue.ops.iter().map(|op| match meeting.map(|meeting| meeting.waits_for(op)) {
                    _ if tickets.contains(&op.ticket) => op.round_to_finish(),
                    Some((_, true)) => op.round_to_finish(),
                    Some((true, _)) => op.round_to_send(),
                    _ => 0,
                });
            let of_meeting =
                meeting.and_then(|meeting| match meeting.closes && meeting.doomed.is_none() {
                    true => Some(queue.rounds),
                    false => meeting.held_round(queue).map(|round| round - 1),
                });
            let round = of_ops.chain(of_meeting).max()?;
            (queue.shared && !queue.has_applied(round)).then_some((table, round))
        });
        waits.collect()
    }

    /// Keeps the coordinator told of what blocked threads wait for, so that it can see deadlocks.
    /// A wait whose round has been applied since does no harm there, and is not worth a message.
    pub(super) fn report_stalls(&mut self, busy: bool) {
        let outdated = std::mem::take(&mut self.stalls.outdated);
        if !outdated && (busy || self.stalls.watched.is_empty()) {
            return;
        }
        let waits = self.waits(&self.stalls.watched);
        let draining = self
            .meetings
            .front()
            .is_some_and(|m| m.stage == CollectiveStage::Draining && !m.closes);
        let (heading, (known, was_heading)) =
            (draining && !waits.is_empty(), &self.stalls.reported);
        let news = waits.iter().any(|(table, round)| known.get(table) != Some(round));
        if news || heading != *was_heading || (outdated && waits != *known) {
            self.requests.push_back(Request::Stalled {
                waits: waits.clone(),
                pushed: heading.then(|| self.pushed()),
            });
            self.stalls.reported = (waits, heading);
        }
    }

    /// Fails ops that need a worker that has left, even if no thread is blocked on them. Says
    /// whether it found any.
    pub(super) fn doom_deserted(&mut self) -> bool {
        let deserted = self.stalls.departed.iter().find_map(|(peer, pushed)| {
            self.active.iter().find_map(|table| {
                let (queue, round) =
                    (&self.queues[table], pushed.get(table).unwrap_or(&0).saturating_add(1));
                queue.ops.iter().find(|op| op.round_to_finish() >= round)?;
                let key = &queue.table.info.spec.key;
                let what = format!("has left without pushing round {round} of {key}");
                Some((*table, round, Error::lost(peer, what)))
            })
        });
        deserted.map(|(table, round, error)| self.doom(table, round, &error)).is_some()
    }

    /// Fails all that waits for `round` of `table`, or a later one.
    pub(super) fn doom(&mut self, table: TableId, round: u64, error: &Error) {
        let blocks = |meeting: &super::collective::Collective| {
            self.waits(&[meeting.ticket]).get(&table).is_some_and(|&waited| waited >= round)
        };
        let blocked = self.meetings.front().is_some_and(blocks);
        self.abort_where(error, |id, op| id == table && op.round_to_finish() >= round);
        // The coordinator has dropped this wait, and must hear of it again if it recurs.
        self.stalls.reported.0.remove(&table);
        match self.meetings.front_mut().filter(|_| blocked) {
            Some(meeting) if meeting.closes => meeting.doomed = Some(error.clone()),
            Some(_) => self.end_meeting(0, Err(error.clone())),
            None => {}
        }
    }

    /// Asks whoever knows whom `ticket` is waiting for.
    pub(super) fn inquire(&mut self, ticket: Ticket) {
        if self
            .meetings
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
