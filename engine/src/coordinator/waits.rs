//! Finding the waits that can never end.

use rustc_hash::FxHashMap;

use super::Coordinator;
use super::members::{Presence, WorkerSlot};
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{Notice, Purpose, Rounds};
use crate::protocol::table::TableId;

impl WorkerSlot {
    /// All that it will have pushed until a barrier ends, or for ever; `None` while it may go on.
    fn last_pushes(&self) -> Option<&Rounds> {
        // One that has joined counts in every round.
        let is_at_barrier = self
            .arrival
            .as_ref()
            .is_some_and(|arrival| !matches!(arrival.purpose, Purpose::Join(_)));
        let has_left = matches!(self.presence, Presence::Left { .. });
        (has_left || is_at_barrier || self.is_before_barrier).then_some(&self.pushed)
    }

    fn last_round(&self, table: TableId) -> Option<u64> {
        Some(self.last_pushes()?.get(&table).copied().unwrap_or(0))
    }
}

impl Coordinator {
    /// Fails every wait for a worker that has left, and barriers and rounds that await each other.
    pub(super) fn fail_impossible_waits(&mut self) {
        // In ordinary training nobody has stopped, and this is all that a report costs.
        let stopped: Vec<usize> = (0..self.workers.len())
            .filter(|&rank| self.workers[rank].last_pushes().is_some())
            .collect();
        if stopped.is_empty() {
            return;
        }
        // All are found before any is told, since each side of a deadlock is the other's obstacle.
        let mut impossible = Vec::new();
        // For each table, the last round that all the stopped workers have pushed.
        let mut reached = FxHashMap::default();
        for (waiter, worker) in self.workers.iter().enumerate() {
            for (&table, &round) in &worker.waits {
                // Most waits are for rounds that all the stopped have pushed. Trying each against
                // each would cost every request the square of the job's size.
                let by_all = reached.entry(table).or_insert_with(|| {
                    stopped.iter().filter_map(|&rank| self.workers[rank].last_round(table)).min()
                });
                if Some(round) <= *by_all {
                    continue;
                }
                let obstacle =
                    stopped.iter().find_map(|&rank| self.obstacle(waiter, rank, table, round));
                impossible.extend(obstacle.map(|(round, error)| (waiter, table, round, error)));
            }
        }
        for (waiter, table, round, error) in impossible {
            if error.kind() == ErrorKind::Deadlock {
                self.fail_collective(&error);
                self.workers[waiter].is_before_barrier = false;
            }
            self.workers[waiter].waits.remove(&table);
            if let Some(member) = self.workers[waiter].presence.member() {
                self.tell(member, Notice::RoundImpossible { table, round, error });
            }
        }
        let absences = self.workers.iter().filter_map(|worker| match &worker.presence {
            Presence::Left { peer, .. } => Some((true, Error::lost(peer, "has left the job"))),
            Presence::Lost(error) => Some((false, error.clone())),
            Presence::Awaited | Presence::Here(_) => None,
        });
        // A death is named first, since it may be why others have left.
        if let Some((_, error)) = absences.min_by_key(|&(left, _)| left) {
            self.fail_collective(&error);
        }
    }

    /// If worker `rank` keeps `waiter` from ever seeing `round`: the first round it lacks, and why.
    fn obstacle(
        &self,
        waiter: usize,
        rank: usize,
        table: TableId,
        round: u64,
    ) -> Option<(u64, Error)> {
        let lacking = self.workers[rank].last_round(table)?.saturating_add(1);
        if rank == waiter || lacking > round {
            return None;
        }
        let name = format!("round {lacking} of {}", self.catalog.name(table));
        let error = match &self.workers[rank].presence {
            Presence::Left { peer, .. } => {
                Error::lost(peer, format!("has left without pushing {name}"))
            }
            // A waiter that another of its threads has brought to the barrier does not block it.
            _ if self.workers[waiter].arrival.is_some() => return None,
            _ => {
                let waits = format!("worker {waiter} waits for {name}");
                Error::new(
                    ErrorKind::Deadlock,
                    format!("{waits}, but worker {rank} is at a barrier and has not pushed it"),
                )
            }
        };
        Some((lacking, error))
    }
}
