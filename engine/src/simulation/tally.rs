//! Counts of messages, by the name of their kind.

use std::collections::BTreeMap;
use std::fmt::Debug;

#[derive(Clone, Debug, Default)]
pub struct Tally(pub BTreeMap<String, usize>);

impl Tally {
    /// Counts `count` of the variant of an enum that `message` is.
    pub fn add(&mut self, message: &impl Debug, count: usize) {
        let mut name = format!("{message:?}");
        name.truncate(name.find(|letter: char| !letter.is_alphabetic()).unwrap_or(name.len()));
        *self.0.entry(name).or_default() += count;
    }

    pub fn of(&self, kind: &str) -> usize {
        self.0.get(kind).copied().unwrap_or(0)
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }
}
