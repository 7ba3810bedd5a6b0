//! The worker's side of a collective, which is a barrier of any kind, and of closing: drain, flush,
//! and then tell the coordinator.

use super::Ticket;
use super::op::{Op, Sending};
use super::queue::Queue;
use super::route::Route;
use super::scheduler::{Finished, OpScheduler};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{Outcome, Purpose, Request, Rounds};
use crate::protocol::frame::Frame;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CollectiveStage {
    /// Earlier calls are still sending.
    Draining,
    /// The lanes are yet to confirm that they have taken everything in.
    Flushing,
    /// The coordinator has been told.
    Arrived,
}

/// What a collective waits for in an op.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Awaited {
    Nothing,
    Sending,
    End,
}

pub(super) struct Collective {
    pub ticket: Ticket,
    number: u64,
    pub stage: CollectiveStage,
    /// Taken on arrival. `None` from the start if the store is closing.
    purpose: Option<Purpose>,
    pub closes: bool,
    /// Closing found that a round of ours cannot complete.
    pub impossible: Option<Error>,
    is_barrier: bool,
    /// The timeout that it ends with, unless it was passed before the coordinator heard of that.
    overdue: Option<Error>,
}

impl Collective {
    /// How far `op` must have come before this can go on.
    pub fn waits_for(&self, op: &Op) -> Awaited {
        if op.number > self.number || self.stage != CollectiveStage::Draining {
            return Awaited::Nothing;
        }
        // A write or a rule counts as sent only when it has been confirmed, which ends its op.
        let needs_confirmation = op.action.is_some() && !op.pushes();
        match self.purpose {
            None | Some(Purpose::Delete(_) | Purpose::Load(_) | Purpose::Shutdown) => Awaited::End,
            Some(Purpose::CatchUp | Purpose::MayPush) => Awaited::Nothing,
            Some(_) if op.sending != Sending::Done || needs_confirmation => Awaited::Sending,
            Some(_) => Awaited::Nothing,
        }
    }

    /// The first round that is held back by an earlier pull or write.
    pub fn held_round(&self, queue: &Queue) -> Option<u64> {
        queue.held.front().filter(|held| held.op < self.number).map(|held| held.round)
    }

    fn is_drained(&self, queue: &Queue) -> bool {
        let applied = !self.closes || self.impossible.is_some() || queue.has_applied(queue.rounds);
        applied
            && self.held_round(queue).is_none()
            && queue.ops.iter().all(|op| self.waits_for(op) == Awaited::Nothing)
    }
}

impl OpScheduler {
    pub(super) fn begin_collective(
        &mut self,
        ticket: Ticket,
        number: u64,
        purpose: Option<Purpose>,
    ) {
        if let Some(refusal) = self.refusal.clone() {
            return self.finished.push(Finished { ticket, result: Err(refusal), op: None });
        }
        let closes = purpose.is_none();
        if closes {
            // Said at once, so that nobody waits for us while we wait for them.
            self.requests.push_back(Request::Leave { pushed: self.pushed(), gone: false });
            self.refusal = Some(closed());
            while !self.collectives.is_empty() {
                self.end_collective(0, Err(closed()));
            }
        }
        self.collectives.push_back(Collective {
            ticket,
            number,
            stage: CollectiveStage::Draining,
            is_barrier: matches!(purpose, Some(Purpose::Barrier)),
            purpose,
            closes,
            impossible: None,
            overdue: None,
        });
    }

    pub(super) fn pushed(&self) -> Rounds {
        let pushed = self.queues.iter().filter(|(_, queue)| queue.rounds > 0);
        pushed.map(|(&table, queue)| (table, queue.rounds)).collect()
    }

    /// Says whether the first collective moved on.
    pub(super) fn advance_collective(&mut self) -> bool {
        let Some(collective) = self.collectives.front_mut() else { return false };
        match collective.stage {
            CollectiveStage::Draining
                if self.queues.values().all(|queue| collective.is_drained(queue)) =>
            {
                for route in self.routes.iter_mut().filter(|route| route.unsettled > 0) {
                    route.post(Frame::Flush);
                }
                collective.stage = CollectiveStage::Flushing;
            }
            CollectiveStage::Flushing if !self.routes.iter().any(Route::is_flushing) => {
                collective.stage = CollectiveStage::Arrived;
                let (id, purpose, impossible) =
                    (collective.number, collective.purpose.take(), collective.impossible.take());
                match purpose {
                    Some(purpose) => self.requests.push_back(Request::Collective {
                        id,
                        purpose,
                        pushed: self.pushed(),
                    }),
                    None => self.depart(impossible),
                }
            }
            _ => return false,
        }
        true
    }

    fn depart(&mut self, impossible: Option<Error>) {
        let unraised = self.queues.values().find_map(|Queue { table, .. }| {
            let failure = table.take_failure()?;
            Some(failure.within(format_args!("table {}", table.info.spec.key)))
        });
        self.requests.push_back(Request::Leave { pushed: self.pushed(), gone: true });
        self.end_collective(0, impossible.or(unraised).map_or(Ok(Outcome::Done), Err));
        self.fail(closed());
    }

    pub(super) fn collective_done(&mut self, id: u64, result: Result<Outcome>) {
        if let Some(collective) =
            self.collectives.front_mut().filter(|collective| collective.number == id)
        {
            let result = result.map_err(|error| match collective.overdue.take() {
                Some(timeout) if error.kind() == ErrorKind::Interrupted => timeout,
                _ => error,
            });
            self.end_collective(0, result);
        }
    }

    pub(super) fn cancel_collective(&mut self, ticket: Ticket, error: &Error) {
        let Some(index) =
            self.collectives.iter().position(|collective| collective.ticket == ticket)
        else {
            return;
        };
        let collective = &mut self.collectives[index];
        if collective.closes {
            return self.fail(error.clone());
        } else if collective.stage == CollectiveStage::Arrived {
            self.requests.push_back(Request::Withdraw);
            // Only the coordinator knows whether the others have passed it. If they have and it
            // failed here, a second try would leave this worker a barrier behind. An interrupt
            // cannot wait for that, since success would swallow it.
            if collective.is_barrier && error.kind() == ErrorKind::Timeout {
                collective.overdue = Some(error.clone());
                return;
            }
        }
        self.end_collective(index, Err(error.clone()));
    }

    /// Ends a barrier whose withdrawal the coordinator has not answered.
    pub(super) fn give_up_collective(&mut self, ticket: Ticket) {
        let collective =
            self.collectives.front_mut().filter(|collective| collective.ticket == ticket);
        if let Some(timeout) = collective.and_then(|collective| collective.overdue.take()) {
            let doubt = format!("{timeout}; the coordinator is silent, so it may have counted");
            self.end_collective(0, Err(Error::new(timeout.kind(), doubt)));
        }
    }

    pub(super) fn end_collective(&mut self, index: usize, result: Result<Outcome>) {
        if let Some(Collective { ticket, .. }) = self.collectives.remove(index) {
            self.finished.push(Finished { ticket, result, op: None });
        }
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coordinator::Coordinator;
    use crate::protocol::control::{Endpoint, Join, JoinAs, Mode, Notice};
    use crate::worker::scheduler::Command;

    const SERVER: u64 = 2;
    const TICKET: Ticket = 1;

    /// Two workers, whose requests reach the coordinator only when they are delivered.
    struct Job(Coordinator, [OpScheduler; 2]);

    impl Job {
        fn new() -> Job {
            let mut coordinator = Coordinator::new(1, 2, 1);
            let endpoint = Endpoint::nowhere(1);
            let server = JoinAs::Server { id: Some(0), endpoint, shards: Vec::new() };
            let mode = Mode { sync: true, deterministic: false };
            let worker = |rank| JoinAs::Worker { rank: Some(rank), mode };
            for (member, join_as) in [(SERVER, server), (0, worker(0)), (1, worker(1))] {
                let join = Join { workers: None, servers: None, join_as };
                coordinator.handle(member, "", Request::Join(join));
            }
            Job(coordinator, Default::default())
        }

        fn arrive(&mut self, rank: usize) {
            self.1[rank].handle(Command::Collective(TICKET, Some(Purpose::Barrier)));
            while self.1[rank].advance_collective() {}
            self.deliver(rank);
        }

        fn deliver(&mut self, rank: usize) {
            for request in self.1[rank].requests.drain(..) {
                self.0.handle(rank as u64, "", request);
            }
            while let Some((member, notice)) = self.0.poll() {
                if let Notice::CollectiveDone { .. } = notice {
                    self.1[member as usize].handle(Command::Notice(notice));
                }
            }
        }

        /// How each worker's barrier has ended, if it has.
        fn endings(&mut self) -> [Option<Result<(), ErrorKind>>; 2] {
            let ending = |it: Finished| it.result.map(drop).map_err(|error| error.kind());
            self.1.each_mut().map(|worker| worker.finished.pop().map(ending))
        }
    }

    fn timeout() -> Error {
        Error::new(ErrorKind::Timeout, "too long")
    }

    /// Worker 0 has timed out at a barrier, and its withdrawal is on the way.
    fn overdue() -> Job {
        let mut job = Job::new();
        job.arrive(0);
        job.1[0].handle(Command::Cancel(TICKET, timeout()));
        job
    }

    #[test]
    fn a_barrier_that_is_passed_as_it_times_out_succeeds_for_all() {
        let mut job = overdue();
        job.arrive(1);
        job.deliver(0);
        assert_eq!(job.endings(), [Some(Ok(())); 2]);
    }

    #[test]
    fn a_barrier_that_has_timed_out_has_not_counted() {
        let mut job = overdue();
        job.deliver(0);
        job.arrive(1);
        assert_eq!(job.endings(), [Some(Err(ErrorKind::Timeout)), None]);
        job.arrive(0);
        assert_eq!(job.endings(), [Some(Ok(())); 2]);
    }

    #[test]
    fn a_barrier_times_out_even_if_the_coordinator_is_silent() {
        let mut job = overdue();
        job.1[0].handle(Command::GiveUp(TICKET, timeout()));
        let error = job.1[0].finished.pop().unwrap().result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().ends_with("may have counted"), "{error}");
    }
}
