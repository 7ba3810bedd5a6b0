//! A local store: the coordinator and one lane, run by whichever thread makes a call.

use std::sync::{Arc, Mutex};

use rowire_transport::device::Gpus;

use super::session::{Identity, Reach, Session};
use crate::config::{Config, Kind};
use crate::error::{Error, Peer, Result, Role};
use crate::lock;
use crate::protocol::channel::Channel;
use crate::protocol::control::{Endpoint, Join, Mode, Notice, Part, Request};
use crate::protocol::coordinator::{Coordinator, MemberId};
use crate::server::build::build;
use crate::server::lane::Lane;
use crate::server::updater::Updaters;
use crate::worker::catalog::Catalog;
use crate::worker::driver::{Control, Driver};
use crate::worker::inline::InlineLink;
use crate::worker::route::Route;
use crate::worker::scheduler::Mail;

const SERVER: MemberId = 0;
const WORKER: MemberId = 1;
const HERE: &str = "this process";

pub(super) fn open(kind: Kind, config: &Config) -> Result<Arc<Session>> {
    let (updaters, catalog) = (Updaters::new(config.updaters.clone()), Arc::<Catalog>::default());
    let gpus = Gpus::new(config.deterministic);
    let lane = Arc::new(Mutex::new(Lane::new(updaters.clone(), true)));
    let link =
        InlineLink::new(lane.clone()).map_err(|error| Error::io("allocate a ring", error))?;
    let driver = Driver::new(config.patience.clone(), |driver| {
        let mut coordinator = Coordinator::new(0, 1, 1);
        let server =
            Part::Server { id: Some(0), endpoint: Endpoint::nowhere(1), shards: Vec::new() };
        let worker =
            Part::Worker { rank: Some(0), mode: Mode { sync: false, deterministic: false } };
        for (member, part) in [(SERVER, server), (WORKER, worker)] {
            coordinator.handle(
                member,
                HERE,
                Request::Join(Join { workers: None, servers: None, part }),
            );
        }
        let (lane, updaters, catalog, driver) =
            (lane.clone(), updaters.clone(), catalog.clone(), driver.clone());
        Ok(Box::new(LocalControl {
            coordinator,
            lane,
            updaters,
            gpus: gpus.clone(),
            catalog,
            driver,
        }))
    })?;
    let server = Peer { role: Role::Server, rank: 0, address: HERE.to_owned() };
    driver.post(Mail::Route(Route::new(Channel::new(Box::new(link)), server, None)));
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

struct LocalControl {
    coordinator: Coordinator,
    lane: Arc<Mutex<Lane>>,
    updaters: Updaters,
    gpus: Arc<Gpus>,
    catalog: Arc<Catalog>,
    driver: Arc<Driver>,
}

impl Control for LocalControl {
    fn send(&mut self, request: Request) {
        self.coordinator.handle(WORKER, HERE, request);
        while let Some((member, notice)) = self.coordinator.poll() {
            let done = match (member, notice) {
                (WORKER, notice) => {
                    self.catalog.deliver(notice, &self.driver);
                    continue;
                }
                (_, Notice::Create(table)) => {
                    build(&table, 0, false, None, &self.updaters, &self.gpus)
                        .map(|(weights, _)| lock(&self.lane).install(weights))
                }
                (_, Notice::Delete(table)) => {
                    lock(&self.lane).remove(table);
                    Ok(())
                }
                _ => continue,
            };
            self.coordinator.handle(SERVER, HERE, Request::Done(done));
        }
    }

    fn hang_up(&mut self) {}
}
