//! Collectives, the calls that every worker makes: waiting for all, and checking that they agree.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Coordinator;
use super::changes::{CatalogChange, given_up};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::protocol::control::{MemberId, Notice, Outcome, Purpose, Rounds};
use crate::protocol::table::{TableId, TableInfo};

/// A member that has come to a collective.
pub(super) struct Arrival {
    pub member: MemberId,
    pub id: u64,
    pub purpose: Purpose,
    pub pushed: Rounds,
}

/// The tables to which the workers have not all pushed equally often.
#[derive(Default)]
pub(super) struct OpenRounds(BTreeMap<TableId, PushMismatch>);

/// Worker 0 has pushed `ours` times, and the worker `rank` has pushed `theirs`.
struct PushMismatch {
    ours: u64,
    rank: usize,
    theirs: u64,
}

impl OpenRounds {
    pub fn check<'a>(&self, tables: impl IntoIterator<Item = &'a Arc<TableInfo>>) -> Result<()> {
        for table in tables {
            if let Some(PushMismatch { ours, rank, theirs }) = self.0.get(&table.id) {
                bail!(
                    Disagreement,
                    "a round is open: worker 0 has pushed {ours} times, and worker {rank} {theirs}, to {}",
                    table.spec.key
                );
            }
        }
        Ok(())
    }
}

impl Coordinator {
    pub(super) fn arrive(&mut self, rank: Option<usize>, arrival: Arrival) {
        if matches!(arrival.purpose, Purpose::Publish) && !self.is_writing(arrival.member) {
            return self.answer(&[(arrival.member, arrival.id)], &Err(given_up()));
        }
        let Some(rank) = rank else { return self.serve_guest(arrival) };
        if self.answer_repeated_init(rank, &arrival) {
            return;
        }
        let worker = &mut self.workers[rank];
        worker.arrival = Some(arrival);
        worker.pushed_by_barrier = None;
        if self.workers.iter().all(|worker| worker.arrival.is_some()) {
            let arrivals = self.workers.iter_mut().filter_map(|worker| worker.arrival.take());
            let arrivals = arrivals.collect();
            self.conclude_collective(arrivals);
        }
    }

    fn serve_guest(&mut self, arrival: Arrival) {
        let refuse = |why| Err(Error::new(ErrorKind::Invalid, why));
        let result = match (&arrival.purpose, self.mode) {
            (Purpose::CatchUp, _) => Ok(Outcome::Done),
            (Purpose::MayPush, None) => return self.awaiting_mode.push(arrival),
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
            _ => return self.conclude_collective(vec![arrival]),
        };
        self.answer(&[(arrival.member, arrival.id)], &result);
    }

    /// Answers a collective to which everyone has come, or queues the change that it asks for.
    fn conclude_collective(&mut self, mut arrivals: Vec<Arrival>) {
        let callers: Vec<_> = arrivals.iter().map(|arrival| (arrival.member, arrival.id)).collect();
        let open = self.open_rounds(&arrivals);
        let agreed = self.check_agreement(&arrivals, &open);
        let purpose = arrivals.swap_remove(0).purpose;
        match (agreed, purpose) {
            (Ok(()), Purpose::Publish) => {
                self.publish();
                self.answer(&callers, &Ok(Outcome::Done));
            }
            (Ok(()), Purpose::Barrier) => self.answer(&callers, &Ok(Outcome::Done)),
            (Ok(()), purpose) => self.changes.push_back(CatalogChange::new(purpose, callers, open)),
            (Err(error), _) => {
                self.answer(&callers, &Err(error));
                self.abandon_changes(callers[0].0);
            }
        }
    }

    fn check_agreement(&self, arrivals: &[Arrival], open: &OpenRounds) -> Result<()> {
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
        }
        match &first.purpose {
            Purpose::Delete(key) => open.check(self.catalog.get(key)),
            Purpose::Save(_) => open.check(self.catalog.tables()),
            _ => Ok(()),
        }
    }

    fn open_rounds(&self, arrivals: &[Arrival]) -> OpenRounds {
        let first = &arrivals[0];
        let mut open = OpenRounds::default();
        let matters =
            matches!(first.purpose, Purpose::Delete(_) | Purpose::Save(_) | Purpose::Load(_));
        if matters && self.mode.is_some_and(|mode| mode.sync) {
            for (rank, other) in arrivals.iter().enumerate().skip(1) {
                for &table in first.pushed.keys().chain(other.pushed.keys()) {
                    let [ours, theirs] =
                        [first, other].map(|at| *at.pushed.get(&table).unwrap_or(&0));
                    if ours != theirs {
                        open.0.entry(table).or_insert(PushMismatch { ours, rank, theirs });
                    }
                }
            }
        }
        open
    }

    pub(super) fn answer(&mut self, callers: &[(MemberId, u64)], result: &Result<Outcome>) {
        for &(member, id) in callers {
            self.tell(member, Notice::CollectiveDone { id, result: result.clone() });
        }
    }

    /// A worker that was still waiting is told that its arrival has not counted.
    pub(super) fn confirm_withdrawal(&mut self, member: MemberId, rank: Option<usize>) {
        if let Some(arrival) = rank.and_then(|rank| self.workers[rank].arrival.take()) {
            let withdrawn = Error::new(ErrorKind::Interrupted, "the call was given up");
            self.answer(&[(member, arrival.id)], &Err(withdrawn));
        }
        self.withdraw(member);
    }

    pub(super) fn withdraw(&mut self, member: MemberId) {
        if let Some(rank) = self.rank_of(member) {
            self.workers[rank].arrival = None;
        }
        self.awaiting_mode.retain(|arrival| arrival.member != member);
        self.abandon_changes(member);
    }

    pub(super) fn fail_collective(&mut self, error: &Error) {
        let arrivals = self.workers.iter_mut().filter_map(|worker| worker.arrival.take());
        let callers: Vec<_> = arrivals.map(|arrival| (arrival.member, arrival.id)).collect();
        self.answer(&callers, &Err(error.clone()));
        for (member, _) in callers {
            self.abandon_changes(member);
        }
    }
}

pub(super) fn describe(purpose: &Purpose) -> String {
    match purpose {
        Purpose::Init { spec, exist_ok: false, .. } => format!("init({})", spec.key),
        Purpose::Init { spec, .. } => format!("init({}, exist_ok)", spec.key),
        Purpose::Publish => "init".to_owned(),
        Purpose::Delete(key) => format!("delete({key})"),
        Purpose::Save(folder) => format!("save({folder:?})"),
        Purpose::Load(folder) => format!("load({folder:?})"),
        other => format!("{other:?}").to_lowercase(),
    }
}
