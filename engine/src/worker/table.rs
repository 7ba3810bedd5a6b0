//! What a table's handles share with its queue.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use crate::error::Error;
use crate::lock;
use crate::protocol::table::{Rule, TableInfo};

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
    /// The rule that this worker last set, or that was loaded since.
    pub rule: Mutex<Rule>,
    /// The spec's, which a load can change.
    pub own_rule: AtomicBool,
    /// Set once the scheduler has been given the table's queue.
    pub access: OnceLock<TableAccess>,
    pub deleted: AtomicBool,
    /// Someone has given it a rule that counts empty rounds, so every slice hears of every push.
    pub counted: AtomicBool,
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
            failure: Mutex::new(None),
            info,
        })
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
