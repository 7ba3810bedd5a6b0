//! A process that coordinates a job and holds none of its tables.

use std::net::SocketAddr;

use super::acceptor::{Door, Rooms};
use super::coordinator_thread::Hub;
use super::status::exporter::Exporter;
use crate::config::{Config, Plan};
use crate::error::{Result, Role};
use crate::net::address_exchange::{self, Posting};
use crate::net::listeners::Listeners;
use crate::os::timeouts::Patience;

/// Fields drop in order: no new connections, and then the last words.
pub(crate) struct Scheduler {
    _posting: Option<Posting>,
    _exporter: Option<Exporter>,
    _door: Door,
    hub: Hub,
    pub address: SocketAddr,
    patience: Patience,
}

impl Scheduler {
    pub fn open(plan: &Plan, config: &Config) -> Result<Scheduler> {
        let mut listeners = Listeners::new(plan)?;
        let hub = Hub::spawn(Role::Scheduler, plan, listeners.open_root(Role::Scheduler)?)?;
        let (address, sockets) = listeners.finish()?;
        let rooms = Rooms::new(Some(hub.entrance()), Vec::new(), None, config)?;
        rooms.expect(plan.workers.unwrap_or(0));
        let exporter = rooms.window().export(config, plan.servers.unwrap_or(0))?;
        let door = Door::open(sockets, rooms)?;
        let posting = address_exchange::post(&plan.root, hub.invitation(), config)?;
        tracing::info!("the scheduler listens at {address}");
        let patience = config.patience.endless();
        Ok(Scheduler {
            _posting: posting,
            _exporter: exporter,
            _door: door,
            hub,
            address,
            patience,
        })
    }

    /// Returns when the job ends.
    pub fn run(self) -> Result<()> {
        let mut wait = self.patience.begin();
        loop {
            if let Some(result) = self.hub.ended() {
                return result;
            }
            std::thread::sleep(wait.until_next_check());
            wait.check()?;
        }
    }
}
