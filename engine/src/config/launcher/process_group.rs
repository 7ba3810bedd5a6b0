//! PyTorch's default process group, however its ranks were started.

use std::sync::Arc;

use super::Launcher;
use super::tasks::Tasks;
use crate::config::{AddressExchange, Rendezvous, Root};

const KEY: &str = "rowire/group";

#[derive(Clone, Debug)]
pub(in crate::config) struct ProcessGroup {
    pub rank: u32,
    pub size: u32,
    /// The host that runs `store`.
    pub host: Option<String>,
    pub store: Arc<dyn Rendezvous>,
}

impl ProcessGroup {
    /// The group as the launcher of its ranks, inside `outer`. That is `None` under dmlc's tracker,
    /// whose roles a group knows nothing of.
    pub fn launcher(&self, outer: Option<&Launcher>) -> Option<Launcher> {
        let ProcessGroup { rank, size, host, store } = self.clone();
        let tasks = match outer {
            Some(Launcher::Dmlc(_)) => return None,
            // Guests have only the launcher's variables, so the job stays where those lead.
            Some(Launcher::Tasks(tasks)) if tasks.size == size && tasks.can_meet() => {
                Tasks { rank, ..tasks.clone() }
            }
            _ => {
                let exchange =
                    AddressExchange::Store { store, key: KEY.into(), host, spread: None };
                let root = Some(Root::AddressExchange(exchange));
                Tasks { launcher: "PyTorch's process group", rank, size, root, key: None }
            }
        };
        Some(Launcher::Tasks(tasks))
    }
}
