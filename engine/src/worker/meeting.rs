//! The worker's side of a barrier and of closing: drain, flush, and then tell the coordinator.

use super::Ticket;
use super::op::{Op, Sending};
use super::queue::Queue;
use super::route::Route;
use super::scheduler::{Finished, Scheduler};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{Outcome, Purpose, Request, Rounds};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// Earlier calls are still sending.
    Draining,
    /// The lanes are yet to confirm that they have taken everything in.
    Flushing,
    /// The coordinator has been told.
    Arrived,
}

pub(super) struct Meeting {
    pub ticket: Ticket,
    number: u64,
    pub stage: Stage,
    /// Taken on arrival. `None` from the start if the store is closing.
    purpose: Option<Purpose>,
    pub closes: bool,
    /// Closing found that a round of ours cannot complete.
    pub doomed: Option<Error>,
}

impl Meeting {
    /// Whether it must wait for what `op` sends, and for what it pulls.
    pub fn waits_for(&self, op: &Op) -> (bool, bool) {
        match self.purpose {
            _ if op.number > self.number || self.stage != Stage::Draining => (false, false),
            None | Some(Purpose::Delete(_) | Purpose::Load(_) | Purpose::Shutdown) => (true, true),
            Some(Purpose::CatchUp | Purpose::MayPush) => (false, false),
            Some(_) => {
                (op.sending != Sending::Done || !(op.pushes() || op.action.is_none()), false)
            }
        }
    }

    /// The first round that is held back by an earlier pull or write.
    pub fn held_round(&self, queue: &Queue) -> Option<u64> {
        queue.held.front().filter(|(_, number)| *number < self.number).map(|&(round, _)| round)
    }

    fn is_drained(&self, queue: &Queue) -> bool {
        let applied = !self.closes || self.doomed.is_some() || queue.has_applied(queue.rounds);
        applied
            && self.held_round(queue).is_none()
            && queue.ops.iter().all(|op| !self.waits_for(op).0)
    }
}

impl Scheduler {
    pub(super) fn call_meeting(&mut self, ticket: Ticket, number: u64, purpose: Option<Purpose>) {
        if let Some(refusal) = self.refusal.clone() {
            return self.finished.push(Finished { ticket, result: Err(refusal), op: None });
        }
        let closes = purpose.is_none();
        if closes {
            // Said at once, so that nobody waits for us while we wait for them.
            self.requests.push_back(Request::Leave { pushed: self.pushed(), gone: false });
            self.refusal = Some(closed());
            while !self.meetings.is_empty() {
                self.end_meeting(0, Err(closed()));
            }
        }
        self.meetings.push_back(Meeting {
            ticket,
            number,
            stage: Stage::Draining,
            purpose,
            closes,
            doomed: None,
        });
    }

    pub(super) fn pushed(&self) -> Rounds {
        let pushed = self.queues.iter().filter(|(_, queue)| queue.rounds > 0);
        pushed.map(|(&table, queue)| (table, queue.rounds)).collect()
    }

    /// Says whether the first meeting moved on.
    pub(super) fn advance_meeting(&mut self) -> bool {
        let Some(meeting) = self.meetings.front_mut() else { return false };
        match meeting.stage {
            Stage::Draining if self.queues.values().all(|queue| meeting.is_drained(queue)) => {
                self.routes
                    .iter_mut()
                    .filter(|route| route.unsettled > 0)
                    .for_each(Route::post_flush);
                meeting.stage = Stage::Flushing;
            }
            Stage::Flushing if !self.routes.iter().any(Route::is_flushing) => {
                meeting.stage = Stage::Arrived;
                let (id, purpose, doomed) =
                    (meeting.number, meeting.purpose.take(), meeting.doomed.take());
                match purpose {
                    Some(purpose) => self.requests.push_back(Request::Meet {
                        id,
                        purpose,
                        pushed: self.pushed(),
                    }),
                    None => self.depart(doomed),
                }
            }
            _ => return false,
        }
        true
    }

    fn depart(&mut self, doomed: Option<Error>) {
        let unraised = self.queues.values().find_map(|queue| {
            Some(
                queue
                    .table
                    .take_failure()?
                    .within(format_args!("table {}", queue.table.info.spec.key)),
            )
        });
        self.requests.push_back(Request::Leave { pushed: self.pushed(), gone: true });
        self.end_meeting(0, doomed.or(unraised).map_or(Ok(Outcome::Done), Err));
        self.fail(closed());
    }

    pub(super) fn met(&mut self, id: u64, result: Result<Outcome>) {
        if self.meetings.front().is_some_and(|meeting| meeting.number == id) {
            self.end_meeting(0, result);
        }
    }

    pub(super) fn cancel_meeting(&mut self, ticket: Ticket, error: &Error) {
        let Some(index) = self.meetings.iter().position(|meeting| meeting.ticket == ticket) else {
            return;
        };
        match &self.meetings[index] {
            Meeting { closes: true, .. } => return self.fail(error.clone()),
            Meeting { stage: Stage::Arrived, .. } => self.requests.push_back(Request::Withdraw),
            _ => {}
        }
        self.end_meeting(index, Err(error.clone()));
    }

    pub(super) fn end_meeting(&mut self, index: usize, result: Result<Outcome>) {
        let ended = self.meetings.remove(index);
        self.finished.extend(ended.map(|meeting| Finished {
            ticket: meeting.ticket,
            result,
            op: None,
        }));
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}
