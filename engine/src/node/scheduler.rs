//! A process that coordinates a job and holds none of its tables.

use std::net::SocketAddr;

use super::acceptor::{Acceptor, AcceptorRoutes};
use super::coordinator_thread::CoordinatorThread;
use super::status::exporter::Exporter;
use crate::config::{Config, StartupPlan};
use crate::error::{Result, Role};
use crate::net::address_exchange::{self, InvitationFile};
use crate::net::listeners::Listeners;
use crate::os::timeouts::Timeouts;

/// Fields drop in order: no new connections, and then the last words.
pub(crate) struct SchedulerNode {
    _posting: Option<InvitationFile>,
    _exporter: Option<Exporter>,
    _door: Acceptor,
    hub: CoordinatorThread,
    pub address: SocketAddr,
    timeouts: Timeouts,
}

impl SchedulerNode {
    pub fn open(plan: &StartupPlan, config: &Config) -> Result<SchedulerNode> {
        let mut listeners = Listeners::new(plan)?;
        let hub =
            CoordinatorThread::spawn(Role::Scheduler, plan, listeners.open_root(Role::Scheduler)?)?;
        let (address, sockets) = listeners.finish()?;
        let rooms = AcceptorRoutes::new(Some(hub.entrance()), Vec::new(), None, config)?;
        rooms.expect(plan.workers.unwrap_or(0));
        let exporter = rooms.window().export(config, plan.servers.unwrap_or(0))?;
        let door = Acceptor::open(sockets, rooms)?;
        let posting = address_exchange::post(&plan.root, hub.invitation(), config)?;
        tracing::info!("the scheduler listens at {address}");
        let timeouts = config.timeouts.endless();
        Ok(SchedulerNode {
            _posting: posting,
            _exporter: exporter,
            _door: door,
            hub,
            address,
            timeouts,
        })
    }

    /// Returns when the job ends.
    pub fn run(self) -> Result<()> {
        let mut wait = self.timeouts.begin();
        loop {
            if let Some(result) = self.hub.ended() {
                return result;
            }
            std::thread::sleep(wait.until_next_check());
            wait.check()?;
        }
    }
}
