//! A running server: its door, its lanes, and the orders that it takes from the coordinator.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use rowire_gpu::Gpus;

use super::acceptor::{Acceptor, AcceptorRoutes};
use super::coordinator_thread::CoordinatorThread;
use super::dialer::SMALLEST_MAPPED;
use super::lane_thread::{LaneCommand, LaneHandle};
use crate::checkpoint::agent::{CheckpointAgent, LaneAccess};
use crate::config::{Config, StartupPlan};
use crate::error::{Error, Result, Role, bail};
use crate::lock;
use crate::net::address_exchange::{self, InvitationFile};
use crate::net::control_connection::ControlConnection;
use crate::net::fabric::Fabric;
use crate::net::listeners::Listeners;
use crate::net::search;
use crate::os::files;
use crate::protocol::control::{Control, Endpoint, Join, JoinAs, Notice, Request, ShardSpec};
use crate::protocol::key::Key;
use crate::protocol::table::{TableId, TableInfo};
use crate::protocol::transport::Transport;
use crate::protocol::updater::Updaters;
use crate::server::build::{InitialShard, build};
use crate::server::lane::Lane;

/// Fields drop in order: no new connections, then the last words, and only then the links.
pub(crate) struct ServerNode {
    _posting: Option<InvitationFile>,
    _door: Acceptor,
    _hub: Option<CoordinatorThread>,
    lanes: LaneThreads,
    rooms: Arc<AcceptorRoutes>,
    pub line: ControlConnection,
    /// Where it listens; at the root, if it coordinates.
    pub address: SocketAddr,
    advertised: Vec<SocketAddr>,
    plan: StartupPlan,
    config: Config,
}

struct LaneThreads {
    threads: Vec<(LaneHandle, JoinHandle<()>)>,
    updaters: Updaters,
    /// Each lane has streams of its own.
    gpus: Vec<Arc<Gpus>>,
    /// The first failure of a lane, and the line on which to end the server's wait for orders.
    alarm: Arc<(OnceLock<Error>, OnceLock<ControlConnection>)>,
}

impl LaneThreads {
    fn spawn(count: u32, config: &Config) -> Result<LaneThreads> {
        let mut lanes = LaneThreads {
            threads: Vec::new(),
            updaters: Updaters::new(config.updaters.clone()),
            gpus: (0..count).map(|_| Gpus::new(false)).collect(),
            alarm: Arc::default(),
        };
        for _ in 0..count {
            let alarm = lanes.alarm.clone();
            let failed = move |error| {
                alarm.0.get_or_init(|| error);
                alarm.1.get().inspect(|line| line.stop_listening());
            };
            let spawned = LaneHandle::spawn(Lane::new(lanes.updaters.clone(), false), failed);
            lanes.threads.push(spawned.map_err(|error| Error::io("start a lane", error))?);
        }
        Ok(lanes)
    }

    /// Runs `task` on a lane's thread, and waits for it.
    fn run<T: Send + 'static>(
        &self,
        lane: u32,
        task: impl FnOnce(&mut Lane) -> T + Send + 'static,
    ) -> Result<T> {
        let (done, finished) = mpsc::channel();
        self.threads[lane as usize].0.send(LaneCommand::Run(Box::new(move |lane| {
            done.send(task(lane)).ok();
        })));
        finished.recv().or_else(|_| bail!(Server, "lane {lane} has stopped"))
    }
}

impl Drop for LaneThreads {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(lane, _)| lane.send(LaneCommand::Stop));
        self.threads.drain(..).for_each(|(_, thread)| drop(thread.join()));
    }
}

impl ServerNode {
    /// Listens, and reaches the coordinator or starts it.
    pub fn open(plan: &StartupPlan, config: &Config) -> Result<ServerNode> {
        let (mut listeners, mut fabric) = (Listeners::new(plan)?, Fabric::survey(config)?);
        let (hub, line) = if plan.coordinates {
            let address = listeners.open_root(Role::Server)?;
            (Some(CoordinatorThread::spawn(Role::Server, plan, address)?), None)
        } else {
            (None, Some(search::find(&plan.root, config)?))
        };
        let advertised = listeners.open_for_lanes(line.as_ref().map(|line| line.routed))?;
        let (address, sockets) = listeners.finish()?;

        // A host's embedded servers share its NICs, so each starts where the one before has ended.
        let nics = fabric.rails.as_ref().map_or(0, Vec::len);
        let count = config.lanes(advertised.len().max(if plan.embeds { 0 } else { nics }));
        let first = (plan.rank.unwrap_or(0) as usize * count as usize).checked_rem(nics);
        fabric.rails.iter_mut().for_each(|rails| rails.rotate_left(first.unwrap_or(0)));
        let lanes = LaneThreads::spawn(count, config)?;
        for (lane, affinity) in (0..count).filter_map(|lane| Some((lane, fabric.affinity(lane)?))) {
            lanes.run(lane, move |_| affinity.bind_thread())?;
        }
        let handles = lanes.threads.iter().map(|(lane, _)| lane.clone()).collect();
        let rooms = AcceptorRoutes::new(
            hub.as_ref().map(CoordinatorThread::entrance),
            handles,
            Some(fabric),
            config,
        )?;
        rooms.expect(plan.workers.unwrap_or(0));
        let door = Acceptor::open(sockets, rooms.clone())?;
        let line = line.map_or_else(|| ControlConnection::call(address, None, config), Ok)?;
        lanes.alarm.1.get_or_init(|| line.clone());
        let posting =
            hub.as_ref().map(|hub| address_exchange::post(&plan.root, hub.invitation(), config));
        Ok(ServerNode {
            _posting: posting.transpose()?.flatten(),
            _door: door,
            _hub: hub,
            lanes,
            rooms,
            line,
            address,
            advertised,
            plan: plan.clone(),
            config: config.clone(),
        })
    }

    pub fn ignore_interrupts(&mut self) {
        self.config.timeouts.interrupt = None;
    }

    /// Joins the job with the rows that the server brought, and serves until it ends.
    pub fn run(
        mut self,
        shards: Vec<ShardSpec>,
        brought: &BTreeMap<Key, InitialShard<'_>>,
    ) -> Result<()> {
        let result = self.serve(shards, brought);
        let result = self.lanes.alarm.0.get().cloned().map_or(result, Err);
        if let Err(error) = &result {
            self.line.send(Request::Quit(error.clone()));
        }
        self.line.hang_up();
        result
    }

    fn serve(
        &mut self,
        shards: Vec<ShardSpec>,
        brought: &BTreeMap<Key, InitialShard<'_>>,
    ) -> Result<()> {
        let StartupPlan { workers, servers, rank: id, .. } = self.plan;
        let timeouts = &self.config.timeouts;
        let endpoint = Endpoint {
            nonce: self.rooms.nonce,
            addresses: self.advertised.clone(),
            rails: self.rooms.fabric.as_ref().map_or(Ok(Vec::new()), |fabric| fabric.rails.clone()),
            lanes: self.rooms.lanes.len() as u32,
        };
        let welcome = self.line.join(
            Join { workers, servers, part: JoinAs::Server { id, endpoint, shards } },
            timeouts,
        )?;
        // Only the coordinator need have been told how many there are.
        self.rooms.expect(welcome.workers);
        let (id, timeouts) = (welcome.rank.unwrap_or_default(), timeouts.endless());
        let _exporter = self.rooms.window().export(&self.config, id)?;
        tracing::info!("server {id} listens at {}", self.address);
        let clerk = CheckpointAgent::new(JoinedServer { host: self, id }, id);
        std::thread::scope(|scope| {
            let (clerk, mut wait) = (&clerk, timeouts.begin());
            let ended = loop {
                let done = match self.line.next(&mut wait) {
                    Ok(Some(Notice::Create(table))) => {
                        self.create(id, &table, brought.get(&table.spec.key))
                    }
                    Ok(Some(Notice::Delete(table))) => self.delete(table),
                    // This thread stays free to hear of the job's end.
                    Ok(Some(Notice::Task(task))) => {
                        let thread = std::thread::Builder::new().name("rowire-clerk".into());
                        match thread.spawn_scoped(scope, move || clerk.carry_out(&task)) {
                            Ok(_) => continue,
                            Err(error) => Err(Error::io("start a thread", error)),
                        }
                    }
                    Ok(Some(Notice::Ended(result))) => break result,
                    Ok(_) => continue,
                    Err(error) => break Err(error),
                };
                clerk.site.tell(Request::Done(done));
            };
            clerk.stop();
            ended
        })
    }

    /// Makes this server's slices side by side, while the lanes go on serving.
    fn create(
        &self,
        id: u32,
        table: &Arc<TableInfo>,
        brought: Option<&InitialShard<'_>>,
    ) -> Result<()> {
        let make = |slice: usize, lane: u32| {
            let affinity = self.rooms.fabric.as_ref().and_then(|fabric| fabric.affinity(lane));
            affinity.inspect(|affinity| affinity.bind_thread());
            let (weights, file) = build(
                table,
                slice,
                self.may_share(table, slice),
                brought,
                &self.lanes.updaters,
                &self.lanes.gpus[lane as usize],
            )?;
            lock(&self.rooms.files)
                .extend(file.map(|file| ((table.id, slice as u32), Arc::new(file))));
            self.lanes.run(lane, |lane| lane.install(weights))
        };
        std::thread::scope(|scope| {
            let ours =
                table.placement.homes().iter().enumerate().filter(|(_, home)| home.server == id);
            let spawn = |(slice, lane)| {
                std::thread::Builder::new().spawn_scoped(scope, move || make(slice, lane))
            };
            let makers: Vec<_> = ours.map(|(slice, home)| (slice, home.lane)).map(spawn).collect();
            let results = makers.into_iter().map(|maker| match maker {
                Ok(maker) => maker
                    .join()
                    .unwrap_or_else(|panic| Err(Error::panicked("making a slice", &*panic))),
                Err(error) => Err(Error::io("start a thread", error)),
            });
            results.fold(Ok(()), Result::and)
        })
    }

    /// Each shared slice holds a file open.
    fn may_share(&self, table: &TableInfo, slice: usize) -> bool {
        (lock(&self.rooms.files).len() as u64) < files::share()
            && self.config.transport != Transport::Tcp
            && table.slice_len(slice) * table.spec.dtype.size() >= SMALLEST_MAPPED
    }

    fn delete(&self, table: TableId) -> Result<()> {
        lock(&self.rooms.files).retain(|&(id, _), _| id != table);
        (0..self.rooms.lanes.len() as u32)
            .try_for_each(|lane| self.lanes.run(lane, move |lane| lane.remove(table)))
    }
}

/// A server that has been given its id.
struct JoinedServer<'a> {
    host: &'a ServerNode,
    id: u32,
}

impl LaneAccess for JoinedServer<'_> {
    fn lanes(&self) -> u32 {
        self.host.lanes.threads.len() as u32
    }

    fn on_lane<T: Send + 'static>(
        &self,
        lane: u32,
        task: impl FnOnce(&mut Lane) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.host.lanes.run(lane, task)?
    }

    fn create(&self, table: &Arc<TableInfo>) -> Result<()> {
        self.host.create(self.id, table, None)
    }

    fn delete(&self, table: TableId) -> Result<()> {
        self.host.delete(table)
    }

    fn updaters(&self) -> &Updaters {
        &self.host.lanes.updaters
    }

    fn tell(&self, request: Request) {
        self.host.line.clone().send(request);
    }
}
