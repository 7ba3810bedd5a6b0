//! A running server: its door, its lanes, and the orders that it takes from the coordinator.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;

use rowire_transport::Budget;
use rustix::process::{Resource, getrlimit};

use super::dialer::SMALLEST_MAPPED;
use super::door::{Door, Rooms};
use super::hub::Hub;
use super::line::Line;
use super::root;
use crate::config::{Config, Transport};
use crate::error::{Error, Result, Role, bail};
use crate::lock;
use crate::protocol::control::{Endpoint, Join, Notice, Part, Request, ShardSpec};
use crate::protocol::key::Key;
use crate::protocol::table::{TableId, TableInfo};
use crate::server::build::{Brought, build};
use crate::server::lane::Lane;
use crate::server::thread::{Command, LaneHandle};
use crate::server::updater::Updaters;
use crate::worker::driver::Control;

/// Fields drop in order: no new connections, then the last words, and only then the links.
pub(crate) struct Host {
    _door: Door,
    _hub: Option<Hub>,
    lanes: Lanes,
    rooms: Arc<Rooms>,
    pub line: Line,
    pub address: SocketAddr,
    config: Config,
}

struct Lanes {
    threads: Vec<(LaneHandle, JoinHandle<()>)>,
    updaters: Updaters,
    /// The first failure of a lane, and the line on which to end the server's wait for orders.
    alarm: Arc<(OnceLock<Error>, OnceLock<Line>)>,
}

impl Lanes {
    fn spawn(config: &Config) -> Result<Lanes> {
        let mut lanes = Lanes {
            threads: Vec::new(),
            updaters: Updaters::new(config.updaters.clone()),
            alarm: Arc::default(),
        };
        for _ in 0..config.lanes() {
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
    fn run(&self, lane: u32, task: impl FnOnce(&mut Lane) + Send + 'static) -> Result<()> {
        let (done, finished) = mpsc::channel();
        self.threads[lane as usize].0.send(Command::Run(Box::new(move |lane| {
            task(lane);
            done.send(()).ok();
        })));
        finished.recv().or_else(|_| bail!(Server, "lane {lane} has stopped"))
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(lane, _)| lane.send(Command::Stop));
        self.threads.drain(..).for_each(|(_, thread)| drop(thread.join()));
    }
}

impl Host {
    /// Listens, and reaches the coordinator, which server 0 starts. `config.servers` counts
    /// embedded servers too.
    pub fn open(config: &Config) -> Result<Host> {
        let Some(root) = &config.root else {
            bail!(Config, "a server needs root, the host:port of server 0")
        };
        if config.server_id != Some(0) {
            let line = Line::open(root, config)?;
            let listener = root::bind(SocketAddr::new(line.local.ip(), 0));
            return Host::start(
                listener.map_err(|error| Error::io("listen", error))?,
                None,
                Some(line),
                config,
            );
        }
        let (Some(workers), Some(servers @ 1..)) = (config.workers, config.servers) else {
            bail!(
                Config,
                "server 0 coordinates the job, so it needs workers, and servers of 1 or more"
            );
        };
        Host::start(
            root::listen(root)?,
            Some(Hub::spawn(Role::Server, workers, servers)?),
            None,
            config,
        )
    }

    fn start(
        listener: TcpListener,
        hub: Option<Hub>,
        line: Option<Line>,
        config: &Config,
    ) -> Result<Host> {
        let address = listener.local_addr().map_err(|error| Error::io("listen", error))?;
        let lanes = Lanes::spawn(config)?;
        let rooms = Arc::new(Rooms {
            hub: hub.as_ref().map(Hub::entrance),
            nonce: super::nonce()?,
            lanes: lanes.threads.iter().map(|(lane, _)| lane.clone()).collect(),
            files: Mutex::default(),
            budget: Budget::new(super::RING_BUDGET),
            links: config.workers.unwrap_or(0).max(1) as usize * lanes.threads.len(),
            transport: config.transport,
            deterministic: config.deterministic,
            peer_timeout: config.peer_timeout,
        });
        let door = Door::open(vec![listener], rooms.clone())?;
        let line = line.map_or_else(|| Line::open(&address.to_string(), config), Ok)?;
        lanes.alarm.1.get_or_init(|| line.clone());
        Ok(Host { _door: door, _hub: hub, lanes, rooms, line, address, config: config.clone() })
    }

    pub fn ignore_interrupts(&mut self) {
        self.config.patience.interrupt = None;
    }

    /// Joins the job with the rows that the server brought, and serves until it ends.
    pub fn run(
        mut self,
        shards: Vec<ShardSpec>,
        brought: &BTreeMap<Key, Brought<'_>>,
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
        brought: &BTreeMap<Key, Brought<'_>>,
    ) -> Result<()> {
        let Config { workers, servers, server_id: id, ref patience, .. } = self.config;
        let endpoint = Endpoint {
            nonce: self.rooms.nonce,
            addresses: vec![self.address],
            lanes: self.rooms.lanes.len() as u32,
        };
        let welcome = self.line.join(
            Join { workers, servers, part: Part::Server { id, endpoint, shards } },
            patience,
        )?;
        let (id, patience) = (welcome.rank.unwrap_or_default(), patience.endless());
        tracing::info!("server {id} listens at {}", self.address);
        let mut wait = patience.begin();
        loop {
            let done = match self.line.next(&mut wait)? {
                Some(Notice::Create(table)) => {
                    self.create(id, &table, brought.get(&table.spec.key))
                }
                Some(Notice::Delete(table)) => self.delete(table),
                Some(Notice::Ended(result)) => return result,
                _ => continue,
            };
            self.line.send(Request::Done(done));
        }
    }

    /// Makes this server's slices side by side, while the lanes go on serving.
    fn create(&self, id: u32, table: &Arc<TableInfo>, brought: Option<&Brought<'_>>) -> Result<()> {
        let make = |slice: usize, lane: u32| {
            let (weights, file) =
                build(table, slice, self.may_share(table, slice), brought, &self.lanes.updaters)?;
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

    /// Each shared slice holds a file open, so they may take a quarter of the limit on files.
    fn may_share(&self, table: &TableInfo, slice: usize) -> bool {
        let room = getrlimit(Resource::Nofile)
            .current
            .is_none_or(|limit| (lock(&self.rooms.files).len() as u64) < limit / 4);
        room && self.config.transport != Transport::Tcp
            && table.slice_len(slice) * table.spec.dtype.size() >= SMALLEST_MAPPED
    }

    fn delete(&self, table: TableId) -> Result<()> {
        lock(&self.rooms.files).retain(|&(id, _), _| id != table);
        (0..self.rooms.lanes.len() as u32)
            .try_for_each(|lane| self.lanes.run(lane, move |lane| lane.remove(table)))
    }
}
