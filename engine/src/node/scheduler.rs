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

/// Fields drop in order: new connections stop, and then the coordinator sends its last notices.
pub(crate) struct SchedulerNode {
    _invitation_file: Option<InvitationFile>,
    _exporter: Option<Exporter>,
    _acceptor: Acceptor,
    coordinator: CoordinatorThread,
    pub address: SocketAddr,
    timeouts: Timeouts,
}

impl SchedulerNode {
    pub fn open(plan: &StartupPlan, config: &Config) -> Result<SchedulerNode> {
        let mut listeners = Listeners::new(plan)?;
        let root = listeners.open_root(Role::Scheduler)?;
        let coordinator = CoordinatorThread::spawn(Role::Scheduler, plan, root)?;
        let (address, sockets) = listeners.finish()?;
        let routes = AcceptorRoutes::new(Some(coordinator.handle()), Vec::new(), None, config)?;
        routes.expect_workers(plan.workers.unwrap_or(0));
        let exporter = routes.status_source().export(config, plan.servers.unwrap_or(0))?;
        let acceptor = Acceptor::open(sockets, routes)?;
        let invitation_file = address_exchange::post(&plan.root, coordinator.invitation(), config)?;
        tracing::info!("the scheduler listens at {address}");
        let timeouts = config.timeouts.endless();
        Ok(SchedulerNode {
            _invitation_file: invitation_file,
            _exporter: exporter,
            _acceptor: acceptor,
            coordinator,
            address,
            timeouts,
        })
    }

    /// Returns when the job ends.
    pub fn run(self) -> Result<()> {
        let mut timer = self.timeouts.begin();
        loop {
            if let Some(result) = self.coordinator.ended() {
                return result;
            }
            std::thread::sleep(timer.until_next_check());
            timer.check()?;
        }
    }
}
