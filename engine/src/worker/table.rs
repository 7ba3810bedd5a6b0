//! What a table's handles share with its queue.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use crate::error::{Error, Result};
use crate::lock;
use crate::protocol::table::{Rule, TableInfo, deleted, incomplete, missing_updater};

/// How a worker mostly gets at a table's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TableAccess {
    /// It asks the lanes.
    Links,
    /// It reads the slices in memory.
    Mapped,
    /// The table is one slice, on this GPU, and its lane is in this process.
    LocalGpu(u32),
}

#[derive(Debug)]
pub(crate) struct TableState {
    pub info: Arc<TableInfo>,
    /// Its rule, as far as this worker has set it or heard of it.
    rule: Mutex<Rule>,
    /// The spec's, which a load can change.
    pub own_rule: AtomicBool,
    /// Set once the scheduler has been given the table's queue.
    pub access: OnceLock<TableAccess>,
    pub deleted: AtomicBool,
    /// Someone has given it a rule that counts empty rounds, so every slice hears of every push.
    pub counted: AtomicBool,
    /// Its rule is a missing updater.
    lacks_updater: AtomicBool,
    /// A load was broken off in it.
    pub incomplete: AtomicBool,
    /// An error that no call has raised yet.
    failure: Mutex<Option<Error>>,
}

impl TableState {
    pub fn new(info: Arc<TableInfo>) -> Arc<TableState> {
        Arc::new(TableState {
            rule: Mutex::new(info.spec.rule.clone()),
            own_rule: info.spec.own_rule.into(),
            access: OnceLock::new(),
            deleted: false.into(),
            counted: info.spec.rule.counts_empty_rounds().into(),
            lacks_updater: matches!(info.spec.rule, Rule::MissingUpdater(_)).into(),
            incomplete: false.into(),
            failure: Mutex::new(None),
            info,
        })
    }

    pub fn has_optimizer(&self) -> bool {
        matches!(*lock(&self.rule), Rule::Optimizer(_))
    }

    pub fn note_rule(&self, rule: &Rule) {
        lock(&self.rule).clone_from(rule);
        self.counted.fetch_or(rule.counts_empty_rounds(), Relaxed);
        self.lacks_updater.store(matches!(rule, Rule::MissingUpdater(_)), Relaxed);
    }

    /// Refuses a call that the table cannot take at present.
    pub fn check_usable(&self, pushes: bool) -> Result<()> {
        if self.deleted.load(Relaxed) {
            return Err(deleted());
        } else if self.incomplete.load(Relaxed) {
            return Err(incomplete());
        } else if pushes
            && self.lacks_updater.load(Relaxed)
            && let Rule::MissingUpdater(name) = &*lock(&self.rule)
        {
            return Err(missing_updater(name));
        }
        Ok(())
    }

    /// The GPU on which this very process keeps the table, if it does.
    pub fn local_gpu(&self) -> Option<u32> {
        match self.access.get() {
            Some(&TableAccess::LocalGpu(ordinal)) => Some(ordinal),
            _ => None,
        }
    }

    /// Leaves an error for the next call on the table.
    pub fn defer(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
    }

    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.failure).take()
    }
}
