//! Settings. The environment is read here, once, and nowhere else.

mod choices;
mod patience;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use self::choices::{Kind, Transport};
pub(crate) use self::patience::{Patience, Wait};
use crate::error::{Result, bail};
use crate::server::updater::{Rows, Updater, UpdaterResult};

/// The settings of a worker, a server or a guest.
///
/// ```
/// let config = rowire::Config::from_env()?.root("10.0.0.1:9400").workers(4).servers(2).rank(0);
/// # Ok::<(), rowire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) transport: Transport,
    pub(crate) root: Option<String>,
    /// The job that a guest must find at `root`, at once.
    pub(crate) job: Option<u64>,
    pub(crate) rank: Option<u32>,
    pub(crate) server_id: Option<u32>,
    pub(crate) workers: Option<u32>,
    pub(crate) servers: Option<u32>,
    pub(crate) threads: Option<u32>,
    pub(crate) deterministic: bool,
    pub(crate) peer_timeout: Duration,
    pub(crate) patience: Patience,
    pub(crate) updaters: BTreeMap<String, Updater>,
}

impl Default for Config {
    /// The defaults, whatever the environment says.
    fn default() -> Config {
        Config {
            transport: Transport::Auto,
            root: None,
            job: None,
            rank: None,
            server_id: None,
            workers: None,
            servers: None,
            threads: None,
            deterministic: false,
            peer_timeout: Duration::from_secs(15),
            patience: Patience { timeout: Duration::from_secs(30 * 60), interrupt: None },
            updaters: BTreeMap::new(),
        }
    }
}

impl Config {
    const NAMES: &[&str] = &[
        "transport",
        "root",
        "rank",
        "server_id",
        "workers",
        "servers",
        "threads",
        "deterministic",
        "peer_timeout",
        "timeout",
    ];

    /// The defaults, overridden by each `ROWIRE_<NAME>` in the environment.
    pub fn from_env() -> Result<Config> {
        Config::NAMES.iter().try_fold(Config::default(), |config, name| {
            let variable = format!("ROWIRE_{}", name.to_uppercase());
            match std::env::var_os(&variable).filter(|value| !value.is_empty()) {
                Some(value) => config
                    .set(name, &value.to_string_lossy())
                    .map_err(|error| error.within(variable)),
                None => Ok(config),
            }
        })
    }

    /// Sets a setting by its name, from the text that its environment variable would have.
    pub fn set(self, name: &str, value: &str) -> Result<Config> {
        let value = value.trim();
        Ok(match name {
            "transport" => self.transport(value.parse()?),
            "root" => self.root(value),
            "rank" => self.rank(count(value)?),
            "server_id" => self.server_id(count(value)?),
            "workers" => self.workers(count(value)?),
            "servers" => self.servers(count(value)?),
            "threads" => self.threads(count(value)?),
            "deterministic" => self.deterministic(flag(value)?),
            "peer_timeout" => self.peer_timeout(seconds(value)?),
            "timeout" => self.timeout(seconds(value)?),
            _ => {
                bail!(Config, "unknown setting {name:?}; choose from {}", Config::NAMES.join(", "))
            }
        })
    }

    /// Forces a transport. One that cannot be had is then an error, never a fallback.
    pub fn transport(self, transport: Transport) -> Config {
        Config { transport, ..self }
    }

    /// The `host:port` at which server 0 listens and coordinates.
    pub fn root(self, root: impl Into<String>) -> Config {
        Config { root: Some(root.into()), ..self }
    }

    /// Points a guest at the job of a [`Store::invitation`](crate::Store::invitation). If that job
    /// has ended, [`connect`](crate::connect) says so at once.
    pub fn invitation(self, invitation: &str) -> Result<Config> {
        let parts = invitation.split_once('@');
        match parts.and_then(|(job, root)| Some((u64::from_str_radix(job, 16).ok()?, root))) {
            Some((job, root)) => Ok(Config { job: Some(job), ..self.root(root) }),
            None => bail!(Config, "{invitation:?} is not a store's invitation"),
        }
    }

    /// This worker's rank. Without it, the worker is given one when all have joined.
    pub fn rank(self, rank: u32) -> Config {
        Config { rank: Some(rank), ..self }
    }

    /// This server's id.
    pub fn server_id(self, id: u32) -> Config {
        Config { server_id: Some(id), ..self }
    }

    /// The number of workers. With 0, the servers are a pool for guests.
    pub fn workers(self, workers: u32) -> Config {
        Config { workers: Some(workers), ..self }
    }

    /// The number of separate servers. With 0, each worker embeds one.
    pub fn servers(self, servers: u32) -> Config {
        Config { servers: Some(servers), ..self }
    }

    /// A server's lanes, each a thread. The default is one for every eight cores, from 1 to 4.
    pub fn threads(self, threads: u32) -> Config {
        Config { threads: Some(threads), ..self }
    }

    /// Sums each round in the order of ranks, so that sync training repeats bit for bit. Servers
    /// then hold the pushes that come early.
    pub fn deterministic(self, deterministic: bool) -> Config {
        Config { deterministic, ..self }
    }

    /// How long a peer may be silent while a connection is set up. The default is 15 seconds.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Config {
        Config { peer_timeout, ..self }
    }

    /// The limit of any one wait. The default is 30 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Config {
        self.patience.timeout = timeout;
        self
    }

    /// Registers an update rule for [`Update::named`](crate::Update::named). Code never travels:
    /// a server runs only the updaters registered in its own process.
    pub fn updater(
        mut self,
        name: impl Into<String>,
        updater: impl Fn(Rows<'_>) -> UpdaterResult + Send + Sync + 'static,
    ) -> Config {
        self.updaters.insert(name.into(), Updater(Arc::new(updater)));
        self
    }

    /// Has every waiting thread call `interrupted` about 20 times a second, and give up with
    /// [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted) when it returns true.
    pub fn interrupt(mut self, interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Config {
        self.patience.interrupt = Some(Arc::new(interrupted));
        self
    }

    /// Refuses settings that cannot work, whatever the process is to be.
    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, most) in [
            ("workers", self.workers, 65_536),
            ("servers", self.servers, 65_534),
            ("threads", self.threads, 256),
        ] {
            if let Some(value) = value.filter(|&value| value > most) {
                bail!(Config, "{name} is {value}, and may be at most {most}");
            }
        }
        if self.threads == Some(0) || self.peer_timeout.is_zero() || self.patience.timeout.is_zero()
        {
            bail!(Config, "threads, peer_timeout and timeout must each be more than 0");
        }
        if self.transport == Transport::Verbs {
            bail!(
                Config,
                "transport is verbs, but this build has no verbs transport; use auto, shm or tcp"
            );
        }
        Ok(())
    }

    pub(crate) fn lanes(&self) -> u32 {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.unwrap_or_else(|| (cores() / 8).clamp(1, 4) as u32)
    }
}

fn count(text: &str) -> Result<u32> {
    text.parse().or_else(|_| bail!(Config, "{text:?} is not a whole number, 0 or more"))
}

fn flag(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => bail!(Config, "{text:?} is neither true (or 1) nor false (or 0)"),
    }
}

fn seconds(text: &str) -> Result<Duration> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        _ => bail!(Config, "{text:?} is not a number of seconds above 0"),
    }
}
