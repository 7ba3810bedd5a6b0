//! The tables that a worker knows of, kept up to date by the coordinator's news.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::driver::WorkerDriver;
use crate::lock;
use crate::protocol::control::Notice;
use crate::protocol::key::Key;
use crate::worker::scheduler::Command;
use crate::worker::table::TableState;

#[derive(Default)]
pub(crate) struct KnownTables(Mutex<FxHashMap<Key, Arc<TableState>>>);

impl KnownTables {
    pub fn get(&self, key: &Key) -> Option<Arc<TableState>> {
        lock(&self.0).get(key).cloned()
    }

    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<Key> = lock(&self.0).keys().cloned().collect();
        keys.sort_unstable();
        keys
    }

    /// Takes note of a notice, and passes it on to the scheduler.
    pub fn deliver(&self, notice: Notice, driver: &WorkerDriver) {
        match &notice {
            Notice::Create(table) => {
                lock(&self.0).insert(table.spec.key.clone(), TableState::new(table.clone()));
                return;
            }
            Notice::Counted(id) => {
                if let Some(table) = lock(&self.0).values().find(|table| table.info.id == *id) {
                    table.counted.store(true, Relaxed);
                }
                return;
            }
            Notice::Reloaded { key, rule, own_rule } => {
                if let Some(table) = self.get(key) {
                    lock(&table.rule).clone_from(rule);
                    table.own_rule.store(*own_rule, Relaxed);
                    table.counted.fetch_or(rule.counts_empty_rounds(), Relaxed);
                }
                return;
            }
            Notice::Progress(progress) => return driver.meter.update(*progress),
            Notice::Delete(id) => {
                for (_, table) in lock(&self.0).extract_if(|_, table| table.info.id == *id) {
                    table.deleted.store(true, Relaxed);
                }
            }
            _ => {}
        }
        driver.post(Command::Notice(notice));
    }
}
