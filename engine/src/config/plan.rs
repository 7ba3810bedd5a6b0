//! The settings and the launcher's variables, merged into one process's place in one job.

use std::path::PathBuf;

use super::root::ROOT;
use super::{Config, HostPort, Root, ip_config};
use crate::error::{Result, Role, bail};

/// How the user pointed to the job.
#[derive(Clone, Debug)]
pub(super) enum JobLocator {
    /// A root that does not parse is an error only when it is used.
    Root(Result<Root>),
    IpConfig(PathBuf),
}

/// As much of a process's place in its job as one source has said.
#[derive(Clone, Debug, Default)]
pub(super) struct JobPlace {
    pub role: Option<Role>,
    pub rank: Option<u32>,
    pub server_id: Option<u32>,
    pub workers: Option<u32>,
    pub servers: Option<u32>,
    pub scheduler: Option<bool>,
    pub advertise: Option<Advertise>,
}

/// Where a server tells workers to reach it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Advertise {
    /// At the address that routes to the root.
    #[default]
    Route,
    /// On each of these interfaces, given by name or address.
    Interfaces(Vec<String>),
    /// Where `ip_config` lists it.
    Listed(HostPort),
    /// At `DMLC_NODE_HOST`, which may be an address that is only forwarded to this host.
    NodeHost(String),
}

#[derive(Clone, Debug)]
pub(crate) struct StartupPlan {
    pub root: Root,
    /// A worker's rank or a server's id. A worker's embedded server has its rank as its id.
    pub rank: Option<u32>,
    pub workers: Option<u32>,
    /// Embedded servers count too.
    pub servers: Option<u32>,
    /// This process runs the coordinator.
    pub coordinates: bool,
    /// This process is a worker that embeds a server.
    pub embeds: bool,
    pub advertise: Advertise,
}

impl StartupPlan {
    /// The plan for taking up `role`, or for a guest. It reads the file of `ip_config`.
    pub fn new(config: &Config, role: Option<Role>) -> Result<StartupPlan> {
        let mut place = config.place.clone();
        let (root, listed) = match &config.locator {
            None => (None, Vec::new()),
            Some(JobLocator::Root(root)) => (Some(root.clone()?), Vec::new()),
            Some(JobLocator::IpConfig(_)) if role == Some(Role::Scheduler) => {
                bail!(Config, "a job with ip_config has no scheduler: its server 0 coordinates")
            }
            Some(JobLocator::IpConfig(path)) => {
                let listed = ip_config::read(path, place.servers)?;
                place.servers = Some(listed.len() as u32);
                place.scheduler = Some(false);
                (listed.first().cloned().map(Root::Address), listed)
            }
        };
        let group = config.group.as_ref().filter(|_| role == Some(Role::Worker));
        let grouped = group.and_then(|group| group.launcher(config.launcher.as_ref()));
        let launcher = grouped.iter().chain(&config.launcher).find(|each| each.fits(role, &place));
        if let Some(launcher) = launcher {
            place = launcher.fill(role, place);
        }
        let root = match (root, launcher.filter(|launcher| launcher.has_others())) {
            (Some(root), _) => root,
            (None, Some(launcher)) => launcher.root(&place, config.rendezvous.as_ref())?,
            (None, None) => default_root(role, &mut place)?,
        };
        let mut plan = StartupPlan {
            root,
            rank: None,
            workers: place.workers,
            servers: place.servers,
            coordinates: false,
            embeds: false,
            advertise: place.advertise.clone().unwrap_or_default(),
        };
        match role {
            Some(Role::Worker) => plan.set_up_worker(&place)?,
            Some(Role::Server) => plan.set_up_server(&place, &listed)?,
            Some(Role::Scheduler) => plan.set_up_scheduler(),
            None => {
                plan.workers = None;
                plan.servers = None;
            }
        }
        Ok(plan)
    }

    fn set_up_worker(&mut self, place: &JobPlace) -> Result<()> {
        self.rank = check_rank(Role::Worker, place.rank, place.workers)?;
        self.embeds = place.embeds();
        if !self.embeds {
            return Ok(());
        }
        let Some(workers @ 1..) = place.workers else {
            bail!(Config, "set workers, and also servers if they are separate processes");
        };
        self.servers = Some(workers);
        if workers == 1 {
            self.rank.get_or_insert(0);
        }
        if place.scheduler != Some(true) {
            let Some(rank) = self.rank else {
                bail!(
                    Config,
                    "a worker that embeds a server needs its rank; for separate servers, set servers"
                );
            };
            self.coordinates = rank == 0;
        }
        Ok(())
    }

    fn set_up_server(&mut self, place: &JobPlace, listed: &[HostPort]) -> Result<()> {
        let only = (place.servers == Some(1)).then_some(0);
        self.rank = check_rank(Role::Server, place.server_id.or(only), place.servers)?;
        self.coordinates = self.rank == Some(0) && place.scheduler != Some(true);
        if !listed.is_empty() && !self.coordinates {
            let Some(address) = self.rank.and_then(|id| listed.get(id as usize)) else {
                bail!(Config, "ip_config lists {} servers; say which with server_id", listed.len());
            };
            if self.advertise == Advertise::Route {
                self.advertise = Advertise::Listed(address.clone());
            }
        }
        Ok(())
    }

    fn set_up_scheduler(&mut self) {
        self.coordinates = true;
        if self.servers == Some(0) {
            self.servers = self.workers;
        }
    }
}

impl JobPlace {
    pub fn embeds(&self) -> bool {
        self.servers.is_none_or(|servers| servers == 0)
    }
}

impl Advertise {
    pub(super) fn interfaces(list: &str) -> Advertise {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names: Vec<_> = names.map(str::to_owned).collect();
        if names.is_empty() { Advertise::Route } else { Advertise::Interfaces(names) }
    }
}

/// The root of a process that nothing has pointed to a job. Only a lone worker can do without.
fn default_root(role: Option<Role>, place: &mut JobPlace) -> Result<Root> {
    let who = match role {
        Some(Role::Worker) if place.embeds() && place.workers.is_none_or(|count| count == 1) => {
            tracing::info!(
                "no launcher and no root: running as one worker, with a server in this process"
            );
            place.workers = Some(1);
            return Root::parse("127.0.0.1:0");
        }
        Some(Role::Worker) => "a job of several processes".to_owned(),
        Some(role) => format!("a {role}"),
        None => "a guest".to_owned(),
    };
    bail!(Config, "{who} needs {ROOT}: the coordinator's host:port, or a file that all can see")
}

fn check_rank(role: Role, rank: Option<u32>, count: Option<u32>) -> Result<Option<u32>> {
    match rank.zip(count) {
        Some((rank, count @ 1..)) if rank >= count => {
            let setting = if role == Role::Worker { "rank" } else { "server_id" };
            bail!(Config, "there is no {role} {rank} in a job of {count}; {setting} counts from 0")
        }
        _ => Ok(rank),
    }
}
