//! A lane's part of one table, and the rounds that the workers of a sync job share on it.

use std::io;
use std::sync::Arc;

use super::round::{LaneScratch, Part, Round};
use super::weights::Weights;
use crate::error::Error;
use crate::protocol::checkpoint::RuleState;
use crate::protocol::control::RoundMember;
use crate::protocol::table::{Rule, TableInfo};
use crate::protocol::updater::Updaters;
use crate::protocol::{OPEN_ROUNDS, violation};

/// What a round's workers are to be told.
pub(super) enum News {
    /// `round` is applied, and the next one up to the element `reached`.
    Applied {
        round: u64,
        reached: usize,
    },
    Failed(Error),
}

pub(crate) struct Slice {
    pub weights: Weights,
    pub traffic: crate::protocol::report::Traffic<u64>,
    /// The shared rounds applied so far.
    applied: u64,
    /// How far the next has been reported.
    reported: usize,
    /// The next rounds, of which `open` are in use.
    rounds: [Round; OPEN_ROUNDS as usize],
    open: usize,
    /// Rules that take over at some round, with the rank that sent each.
    rules: Vec<(u64, u32, Rule)>,
}

impl Slice {
    pub fn new(weights: Weights) -> Slice {
        Slice {
            weights,
            traffic: Default::default(),
            applied: 0,
            reported: 0,
            rounds: Default::default(),
            open: 0,
            rules: Vec::new(),
        }
    }

    fn index_of(&self, round: u64, ahead: u64) -> io::Result<usize> {
        let index = round.checked_sub(self.applied + 1).filter(|&index| index < ahead);
        index.map(|index| index as usize).ok_or_else(|| violation("a round out of turn"))
    }

    pub(super) fn push(
        &mut self,
        seat: RoundMember,
        part: Part<'_>,
        shop: &mut LaneScratch,
    ) -> io::Result<()> {
        let index = self.index_of(part.header.round, OPEN_ROUNDS)?;
        while self.open <= index {
            self.rounds[self.open].open(seat.workers as usize, seat.ordered, &self.weights, shop);
            self.open += 1;
        }
        self.rounds[index].take(seat.rank as usize, part, &mut self.weights, shop)
    }

    pub fn release(&mut self, seat: RoundMember, round: u64) -> io::Result<()> {
        let index = self.index_of(round, self.open as u64)?;
        self.rounds[index].release(seat.rank as usize);
        Ok(())
    }

    /// Notes a rule for `round` on. If workers differ, the lowest rank's last word holds.
    pub fn schedule(&mut self, seat: RoundMember, round: u64, rule: Rule) -> io::Result<()> {
        self.index_of(round, OPEN_ROUNDS + 1)?;
        match self.rules.iter_mut().find(|(from, ..)| *from == round) {
            Some(known) if seat.rank <= known.1 => *known = (round, seat.rank, rule),
            Some(_) => {}
            None => self.rules.push((round, seat.rank, rule)),
        }
        Ok(())
    }

    /// What the next round will start from, under the rule that it will follow.
    pub fn rule_state(&self) -> RuleState {
        let next = self.rules.iter().find(|&&(from, ..)| from == self.applied + 1);
        self.weights.state_under(next.map(|(.., rule)| rule))
    }

    /// Takes on a saved rule, in place of the present one and of any that is scheduled.
    pub fn restart(
        &mut self,
        table: Arc<TableInfo>,
        saved: &RuleState,
        updaters: &Updaters,
    ) -> Result<(), Error> {
        self.weights.restart(table, saved, updaters).map(|()| self.rules.clear())
    }

    /// Applies what can be applied of the shared rounds.
    pub(super) fn advance(
        &mut self,
        shop: &mut LaneScratch,
        updaters: &Updaters,
        mut tell: impl FnMut(News),
    ) {
        while self.open > 0 {
            let round = &mut self.rounds[0];
            // Each worker sends a rule before its share, so all rules are here once all shares move.
            if let Some(due) = self.rules.iter().position(|&(from, ..)| from == self.applied + 1)
                && round.frontier() > 0
            {
                round.note(self.weights.set_rule(&self.rules.swap_remove(due).2, updaters));
            }
            let reached = round.advance(&mut self.weights, shop);
            if let Some(error) = round.failure.take() {
                tell(News::Failed(error));
            }
            if reached != usize::MAX {
                if round.streamed && reached > self.reported {
                    self.reported = reached;
                    tell(News::Applied { round: self.applied, reached });
                }
                return;
            }
            self.rounds.rotate_left(1);
            (self.applied, self.open, self.reported) = (self.applied + 1, self.open - 1, 0);
            tell(News::Applied { round: self.applied, reached: 0 });
        }
    }

    /// The oldest open round, and the ranks that it waits for.
    pub fn missing(&self) -> (u64, Vec<u32>) {
        (
            self.applied + 1,
            self.rounds[..self.open].iter().take(1).flat_map(Round::missing).collect(),
        )
    }
}
