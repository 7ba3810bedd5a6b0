//! Barriers, the changes to the catalog that they decide, and waits that can never end.

use std::sync::Arc;

use super::members::{Presence, Worker};
use super::{Coordinator, MemberId};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::protocol::control::{Notice, Outcome, Purpose, Rounds};
use crate::protocol::table::{Shape, Source, TableInfo};

/// A member at a meeting.
pub(super) struct Arrival {
    pub member: MemberId,
    pub id: u64,
    pub purpose: Purpose,
    pub pushed: Rounds,
}

/// An agreed `init` or `delete`, and those who wait for it.
pub(super) struct Change {
    purpose: Purpose,
    callers: Vec<(MemberId, u64)>,
}

impl Change {
    /// A table of shards. If it cannot be made, the job cannot start.
    pub fn unasked(purpose: Purpose) -> Change {
        Change { purpose, callers: Vec::new() }
    }
}

/// How far the first change has come.
pub(super) enum Stage {
    Idle,
    /// Servers are at work. `made` is the table that they were told to make, if they were.
    Ordered {
        waiting: Vec<MemberId>,
        made: Option<Arc<TableInfo>>,
        result: Result<()>,
    },
    /// The callers know of the table, and one of them is writing its initial value.
    Writing(Arc<TableInfo>),
}

impl Coordinator {
    pub(super) fn meet(&mut self, rank: Option<usize>, arrival: Arrival) {
        let Some(rank) = rank else { return self.serve_guest(arrival) };
        let worker = &mut self.workers[rank];
        (worker.arrival, worker.heading) = (Some(arrival), None);
        if self.workers.iter().all(|worker| worker.arrival.is_some()) {
            let arrivals = self.workers.iter_mut().filter_map(|worker| worker.arrival.take());
            let arrivals = arrivals.collect();
            self.conclude(arrivals);
        }
    }

    fn serve_guest(&mut self, arrival: Arrival) {
        let refuse = |why| Err(Error::new(ErrorKind::Invalid, why));
        let result = match (&arrival.purpose, self.mode) {
            (Purpose::CatchUp, _) => Ok(Outcome::Done),
            (Purpose::MayPush, None) => return self.asking.push(arrival),
            (Purpose::MayPush, Some(mode)) if mode.sync => {
                refuse("a guest is outside the rounds of a sync job; it may pull and write")
            }
            (Purpose::MayPush, _) => Ok(Outcome::Done),
            (Purpose::Barrier, _) => refuse("a guest is outside barriers"),
            _ if !self.workers.is_empty() => {
                refuse("a guest may do this only where the job has no workers")
            }
            (Purpose::Shutdown, _) => {
                self.answer(&[(arrival.member, arrival.id)], &Ok(Outcome::Done));
                return self.end(Ok(()));
            }
            _ => return self.conclude(vec![arrival]),
        };
        self.answer(&[(arrival.member, arrival.id)], &result);
    }

    /// Everyone has come.
    fn conclude(&mut self, mut arrivals: Vec<Arrival>) {
        let callers: Vec<_> = arrivals.iter().map(|arrival| (arrival.member, arrival.id)).collect();
        let agreed = self.check_agreement(&arrivals);
        let purpose = arrivals.swap_remove(0).purpose;
        let written = agreed.is_ok() && matches!(purpose, Purpose::Publish);
        let was_writing = self.finish_writing(callers[0].0, written);
        match (agreed, purpose) {
            (Ok(()), Purpose::Publish) if !was_writing => {
                self.answer(
                    &callers,
                    &Err(Error::new(
                        ErrorKind::Disagreement,
                        "worker 0 gave up writing the initial value",
                    )),
                );
            }
            (Ok(()), purpose @ (Purpose::Init { .. } | Purpose::Delete(_))) => {
                self.changes.push_back(Change { purpose, callers });
            }
            (agreed, _) => self.answer(&callers, &agreed.map(|()| Outcome::Done)),
        }
    }

    fn check_agreement(&self, arrivals: &[Arrival]) -> Result<()> {
        let first = &arrivals[0];
        for (rank, other) in arrivals.iter().enumerate().skip(1) {
            let (ours, theirs) = (describe(&first.purpose), describe(&other.purpose));
            if ours != theirs {
                bail!(Disagreement, "worker 0 called {ours}, but worker {rank} called {theirs}");
            }
            if let (Purpose::Init { spec: ours, .. }, Purpose::Init { spec: theirs, .. }) =
                (&first.purpose, &other.purpose)
                && let Some(difference) = ours.difference(theirs)
            {
                bail!(Disagreement, "workers 0 and {rank} disagree on the {difference}");
            }
            if let Purpose::Delete(key) = &first.purpose
                && self.mode.is_some_and(|mode| mode.sync)
                && let Some(table) = self.catalog.get(key)
                && let [ours, theirs] =
                    [first, other].map(|at| *at.pushed.get(&table.id).unwrap_or(&0))
                && ours != theirs
            {
                bail!(
                    Disagreement,
                    "a round is open: worker 0 has pushed {ours} times, and worker {rank} {theirs}"
                );
            }
        }
        Ok(())
    }

    fn answer(&mut self, callers: &[(MemberId, u64)], result: &Result<Outcome>) {
        for &(member, id) in callers {
            self.tell(member, Notice::Met { id, result: result.clone() });
        }
    }

    pub(super) fn advance_changes(&mut self) {
        while matches!(self.stage, Stage::Idle) && self.ended.is_none() {
            let Some(change) = self.changes.pop_front() else { return };
            match self.begin(&change.purpose) {
                Ok(()) if matches!(self.stage, Stage::Ordered { .. }) => {
                    self.changes.push_front(change)
                }
                result => self.complete(&change, result),
            }
        }
    }

    fn begin(&mut self, purpose: &Purpose) -> Result<()> {
        match purpose {
            Purpose::Init { spec, exist_ok, book } => {
                match self.catalog.get(&spec.key).map(|table| &table.spec) {
                    Some(_) if !exist_ok => bail!(KeyExists, "the table exists already"),
                    Some(old) if (old.dtype, &old.shape) != (spec.dtype, &spec.shape) => {
                        bail!(
                            KeyExists,
                            "the table exists, as {} of shape {}",
                            old.dtype,
                            Shape(&old.shape)
                        )
                    }
                    Some(_) => {}
                    None => {
                        let lanes: Vec<u32> =
                            self.servers.iter().flatten().map(|(_, at)| at.lanes).collect();
                        let table =
                            self.catalog.plan(spec, book.as_deref(), &lanes, self.workers.len())?;
                        self.order(Notice::Create(table.clone()), Some(table), Ok(()));
                    }
                }
            }
            Purpose::Delete(key) => {
                let Some(table) = self.catalog.remove(key) else {
                    bail!(UnknownKey, "there is no such table")
                };
                self.announce(&Notice::Delete(table.id));
                self.order(Notice::Delete(table.id), None, Ok(()));
            }
            _ => {}
        }
        Ok(())
    }

    fn order(&mut self, order: Notice, made: Option<Arc<TableInfo>>, result: Result<()>) {
        let waiting: Vec<_> = self.servers.iter().flatten().map(|&(member, _)| member).collect();
        waiting.iter().for_each(|&server| self.tell(server, order.clone()));
        self.stage = Stage::Ordered { waiting, made, result };
    }

    /// Tells the workers and guests.
    pub(super) fn announce(&mut self, news: &Notice) {
        let audience =
            self.members.iter().filter(|(_, member)| member.welcomed && !member.is_server());
        self.outbox.extend(audience.map(|(&member, _)| (member, news.clone())));
    }

    pub(super) fn server_done(&mut self, server: MemberId, done: Result<()>) {
        let Some(peer) = self.peer(server) else { return };
        let Stage::Ordered { waiting, made, result } = &mut self.stage else { return };
        waiting.retain(|&member| member != server);
        if result.is_ok() {
            *result = done.map_err(|error| error.within(peer));
        }
        if !waiting.is_empty() {
            return;
        }
        let (made, result) = (made.take(), result.clone());
        self.stage = Stage::Idle;
        match made {
            Some(table) if result.is_err() => {
                return self.order(Notice::Delete(table.id), None, result);
            }
            Some(table) if table.spec.source == Source::Value => return self.await_value(table),
            Some(table) => {
                self.announce(&Notice::Create(table.clone()));
                self.catalog.insert(table);
            }
            None => {}
        }
        if let Some(change) = self.changes.pop_front() {
            self.complete(&change, result);
        }
    }

    fn complete(&mut self, change: &Change, result: Result<()>) {
        match result {
            Err(error) if !self.open => self.end(Err(error.within(describe(&change.purpose)))),
            result => self.answer(&change.callers, &result.map(|()| Outcome::Done)),
        }
    }

    fn await_value(&mut self, table: Arc<TableInfo>) {
        let callers = self.changes[0].callers.clone();
        callers.iter().for_each(|&(member, _)| self.tell(member, Notice::Create(table.clone())));
        self.answer(&callers, &Ok(Outcome::Unwritten));
        self.stage = Stage::Writing(table);
        if !self.members.contains_key(&callers[0].0) {
            self.finish_writing(callers[0].0, false);
        }
    }

    /// If `writer` was writing a table's initial value, publishes the table or else drops it.
    /// Says whether it was.
    fn finish_writing(&mut self, writer: MemberId, written: bool) -> bool {
        let Stage::Writing(table) = &self.stage else { return false };
        let (table, callers) = (table.clone(), &mut self.changes[0].callers);
        if callers[0].0 != writer {
            return false;
        }
        let callers = std::mem::take(callers);
        if !written {
            self.announce(&Notice::Delete(table.id));
            self.order(Notice::Delete(table.id), None, Ok(()));
            return true;
        }
        let is_news = |member: &MemberId| callers.iter().all(|(caller, _)| caller != member);
        let audience =
            self.members.iter().filter(|(id, m)| m.welcomed && !m.is_server() && is_news(id));
        self.outbox.extend(audience.map(|(&member, _)| (member, Notice::Create(table.clone()))));
        self.catalog.insert(table);
        self.changes.pop_front();
        self.stage = Stage::Idle;
        true
    }

    pub(super) fn withdraw(&mut self, member: MemberId) {
        if let Some(rank) = self.rank_of(member) {
            self.workers[rank].arrival = None;
        }
        self.asking.retain(|arrival| arrival.member != member);
        self.finish_writing(member, false);
    }

    /// Fails every wait for a worker that has left, and barriers and rounds that await each other.
    pub(super) fn break_waits(&mut self) {
        for rank in 0..self.workers.len() {
            for (table, round) in self.workers[rank].waits.clone() {
                let Some((pushed, error)) = self.obstacle(rank, table, round) else { continue };
                if error.kind() == ErrorKind::Deadlock {
                    self.fail_meeting(&error);
                    self.workers[rank].heading = None;
                }
                self.workers[rank].waits.remove(&table);
                if let Some(member) = self.workers[rank].presence.member() {
                    self.tell(member, Notice::Doomed { table, round: pushed + 1, error });
                }
            }
        }
        if self.workers.iter().any(|worker| worker.arrival.is_some()) {
            let absence = self.workers.iter().find_map(|worker| match &worker.presence {
                Presence::Left { peer, .. } => Some(Error::lost(peer, "has left the job")),
                Presence::Lost(error) => Some(error.clone()),
                Presence::Awaited | Presence::Here(_) => None,
            });
            absence.inspect(|error| self.fail_meeting(error));
        }
    }

    /// Why `waiter` will never see this round complete, and how many rounds it can see.
    fn obstacle(&self, waiter: usize, table: u32, round: u64) -> Option<(u64, Error)> {
        let short =
            |pushed: &Rounds| Some(*pushed.get(&table).unwrap_or(&0)).filter(|&n| n < round);
        let name = |pushed: u64| format!("round {} of {}", pushed + 1, self.catalog.name(table));
        let at_barrier = |worker: &'_ Worker| {
            short(worker.arrival.as_ref().map(|at| &at.pushed).or(worker.heading.as_ref())?)
        };
        self.workers.iter().enumerate().filter(|&(rank, _)| rank != waiter).find_map(|(rank, worker)| {
            if let Presence::Left { peer, pushed, .. } = &worker.presence {
                let pushed = short(pushed)?;
                return Some((pushed, Error::lost(peer, format!("has left without pushing {}", name(pushed)))));
            }
            // A waiter that another of its threads has brought to the barrier does not block it.
            let pushed = at_barrier(worker).filter(|_| self.workers[waiter].arrival.is_none())?;
            let message = format!(
                "worker {waiter} waits for {}, but worker {rank} is at a barrier and has not pushed it",
                name(pushed)
            );
            Some((pushed, Error::new(ErrorKind::Deadlock, message)))
        })
    }

    fn fail_meeting(&mut self, error: &Error) {
        let arrivals = self.workers.iter_mut().filter_map(|worker| worker.arrival.take());
        let callers: Vec<_> = arrivals.map(|arrival| (arrival.member, arrival.id)).collect();
        self.answer(&callers, &Err(error.clone()));
        if let (Stage::Writing(_), Some(change)) = (&self.stage, self.changes.front()) {
            self.finish_writing(change.callers[0].0, false);
        }
    }
}

fn describe(purpose: &Purpose) -> String {
    match purpose {
        Purpose::Init { spec, exist_ok: false, .. } => format!("init({})", spec.key),
        Purpose::Init { spec, .. } => format!("init({}, exist_ok)", spec.key),
        Purpose::Publish => "init".to_owned(),
        Purpose::Delete(key) => format!("delete({key})"),
        other => format!("{other:?}").to_lowercase(),
    }
}
