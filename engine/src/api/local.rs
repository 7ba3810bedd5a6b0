//! A local store: the coordinator and one lane, run by whichever thread makes a call.

use std::sync::{Arc, Mutex, Weak};

use rowire_gpu::Gpus;

use super::session::{Identity, Reach, Session};
use crate::checkpoint::agent::{CheckpointAgent, LaneAccess};
use crate::config::{Config, Kind};
use crate::coordinator::Coordinator;
use crate::error::{Error, Peer, Result, Role};
use crate::lock;
use crate::node::catalog::KnownTables;
use crate::node::driver::WorkerDriver;
use crate::node::local_lane::InlineLink;
use crate::os::spawn;
use crate::protocol::channel::Channel;
use crate::protocol::control::{Control, Endpoint, Join, JoinAs, MemberId, Mode, Notice, Request};
use crate::protocol::table::{TableId, TableInfo};
use crate::protocol::updater::Updaters;
use crate::server::build::build;
use crate::server::lane::Lane;
use crate::worker::route::Route;
use crate::worker::scheduler::Command;

const SERVER: MemberId = 0;
const WORKER: MemberId = 1;
const HERE: &str = "this process";

pub(super) fn open(kind: Kind, config: &Config) -> Result<Arc<Session>> {
    let (updaters, catalog) =
        (Updaters::new(config.updaters.clone()), Arc::<KnownTables>::default());
    let gpus = Gpus::new(config.deterministic);
    let lane = Arc::new(Mutex::new(Lane::new(updaters.clone(), true)));
    let link =
        InlineLink::new(lane.clone()).map_err(|error| Error::io("allocate a ring", error))?;
    let driver = WorkerDriver::new(config.timeouts.clone(), |driver| {
        let mut coordinator = Coordinator::new(0, 1, 1);
        let server =
            JoinAs::Server { id: Some(0), endpoint: Endpoint::nowhere(1), shards: Vec::new() };
        let worker =
            JoinAs::Worker { rank: Some(0), mode: Mode { sync: false, deterministic: false } };
        for (member, part) in [(SERVER, server), (WORKER, worker)] {
            coordinator.handle(
                member,
                HERE,
                Request::Join(Join { workers: None, servers: None, part }),
            );
        }
        let site = LocalServer {
            coordinator: coordinator.into(),
            lane: lane.clone(),
            updaters: updaters.clone(),
            gpus: gpus.clone(),
            catalog: catalog.clone(),
            driver: driver.clone(),
            clerk: Weak::new(),
        };
        let clerk = Arc::new_cyclic(|clerk| {
            CheckpointAgent::new(LocalServer { clerk: clerk.clone(), ..site }, 0)
        });
        Ok(Box::new(LocalControl(clerk)))
    })?;
    let server = Peer { role: Role::Server, rank: 0, address: HERE.to_owned() };
    driver.post(Command::Route(Route::new(Channel::new(Box::new(link)), server, None)));
    let identity = Identity {
        kind: Some(kind),
        rank: Some(0),
        workers: 1,
        servers: 1,
        shared: false,
        invitation: None,
    };
    Ok(Session::new(identity, driver, catalog, Reach::Local(lane), Some(updaters), None, gpus))
}

struct LocalControl(Arc<CheckpointAgent<LocalServer>>);

impl Control for LocalControl {
    fn send(&mut self, request: Request) {
        self.0.site.handle(WORKER, request);
    }

    fn hang_up(&mut self) {
        self.0.stop();
    }
}

struct LocalServer {
    coordinator: Mutex<Coordinator>,
    lane: Arc<Mutex<Lane>>,
    updaters: Updaters,
    gpus: Arc<Gpus>,
    catalog: Arc<KnownTables>,
    driver: Arc<WorkerDriver>,
    clerk: Weak<CheckpointAgent<LocalServer>>,
}

impl LocalServer {
    fn handle(&self, from: MemberId, request: Request) {
        let mut coordinator = lock(&self.coordinator);
        coordinator.handle(from, HERE, request);
        while let Some((member, notice)) = coordinator.poll() {
            let done = match (member, notice) {
                (WORKER, notice) => {
                    self.catalog.deliver(notice, &self.driver);
                    continue;
                }
                (_, Notice::Create(table)) => self.create(&table),
                (_, Notice::Delete(table)) => self.delete(table),
                // On a thread of its own, so that the caller can be interrupted.
                (_, Notice::Task(task)) if let Some(clerk) = self.clerk.upgrade() => {
                    match spawn("clerk", move || clerk.carry_out(&task)) {
                        Ok(_) => continue,
                        Err(error) => Err(error),
                    }
                }
                _ => continue,
            };
            coordinator.handle(SERVER, HERE, Request::Done(done));
        }
    }
}

impl LaneAccess for LocalServer {
    fn lanes(&self) -> u32 {
        1
    }

    fn on_lane<T: Send + 'static>(
        &self,
        _: u32,
        task: impl FnOnce(&mut Lane) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        task(&mut lock(&self.lane))
    }

    fn create(&self, table: &Arc<TableInfo>) -> Result<()> {
        let built = build(table, 0, false, None, &self.updaters, &self.gpus);
        built.map(|(weights, _)| lock(&self.lane).install(weights))
    }

    fn delete(&self, table: TableId) -> Result<()> {
        lock(&self.lane).remove(table);
        Ok(())
    }

    fn updaters(&self) -> &Updaters {
        &self.updaters
    }

    fn tell(&self, request: Request) {
        self.handle(SERVER, request);
    }
}
