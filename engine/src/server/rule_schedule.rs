//! The rules that the members of shared rounds have set, until their round comes.

use std::collections::BTreeMap;

use super::weights::Weights;
use crate::error::{Result, bail};
use crate::protocol::table::Rule;
use crate::protocol::updater::Updaters;

/// By round, and then by rank. A member that sets no rule for a round follows those that do.
#[derive(Default)]
pub(super) struct RuleSchedule(BTreeMap<u64, BTreeMap<u32, ScheduledRule>>);

/// A member's last word for a round.
pub(super) struct ScheduledRule {
    pub rule: Rule,
    /// It set another kind of rule before this one, so no state lives on.
    pub afresh: bool,
}

impl RuleSchedule {
    pub fn add(&mut self, round: u64, rank: u32, rule: Rule) {
        let of_round = self.0.entry(round).or_default();
        let earlier = of_round.get(&rank);
        let afresh = earlier.is_some_and(|it| it.afresh || !it.rule.shares_state_with(&rule));
        of_round.insert(rank, ScheduledRule { rule, afresh });
    }

    /// The lowest rank's rule for `round`.
    pub fn get(&self, round: u64) -> Option<&ScheduledRule> {
        self.0.get(&round)?.values().next()
    }

    /// Gives `weights` the rule of `round`, if one was set. If the members differ, nothing changes.
    pub fn apply(&mut self, round: u64, weights: &mut Weights, updaters: &Updaters) -> Result<()> {
        let Some(rules) = self.0.remove(&round) else { return Ok(()) };
        let Some((first, ours)) = rules.first_key_value() else { return Ok(()) };
        if let Some((rank, theirs)) = rules.iter().find(|(_, theirs)| theirs.rule != ours.rule) {
            bail!(
                Disagreement,
                "round {round} was not applied, since workers {first} and {rank} set different optimizers: {:?} against {:?}",
                ours.rule,
                theirs.rule
            );
        }
        weights.change_rule(&ours.rule, rules.values().any(|rule| rule.afresh), updaters)
    }

    pub fn has(&self, round: u64) -> bool {
        self.0.contains_key(&round)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
