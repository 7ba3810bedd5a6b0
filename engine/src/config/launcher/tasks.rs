//! Launchers that start numbered copies of one program: torchrun, Open MPI and MPICH.

use std::sync::Arc;

use crate::config::env::Vars;
use crate::config::plan::JobPlace;
use crate::config::root::ROOT;
use crate::config::{
    AddressExchange, HostPort, Launch, MOST_WORKERS, Rendezvous, Root, Spread, text,
};
use crate::error::{Result, bail};

#[derive(Clone, Debug)]
pub(in crate::config) struct Tasks {
    pub launcher: &'static str,
    pub rank: u32,
    pub size: u32,
    /// Where the tasks can find each other without being told.
    pub root: Option<Root>,
    /// Where they can in PyTorch's store. If that is offered, it wins over `root`.
    pub key: Option<StoreKey>,
}

#[derive(Clone, Debug)]
pub(in crate::config) struct StoreKey {
    key: String,
    /// The host that runs the store.
    host: String,
    spread: Option<Spread>,
}

impl Tasks {
    /// `None` unless both of the variables are set.
    pub fn read(
        vars: &Vars,
        launcher: &'static str,
        [rank, size]: [&str; 2],
    ) -> Result<Option<Tasks>> {
        if !vars.has(rank) {
            return Ok(None);
        }
        let Some(size) = vars.parse(size, |size| text::count(size, 1..=MOST_WORKERS))? else {
            return Ok(None);
        };
        let rank = vars.parse(rank, |rank| text::count(rank, 0..=size - 1))?;
        Ok(rank.map(|rank| Tasks { launcher, rank, size, root: None, key: None }))
    }

    pub fn root(&self, place: &JobPlace, store: Option<&Arc<dyn Rendezvous>>) -> Result<Root> {
        let why = match (&self.root, &self.key, store.cloned()) {
            _ if !place.embeds() => "with separate servers",
            (_, Some(key), Some(store)) => {
                let StoreKey { key, host, spread } = key.clone();
                let exchange = AddressExchange::Store { store, key, host: Some(host), spread };
                return Ok(Root::AddressExchange(exchange));
            }
            (Some(root), ..) => return Ok(root.clone()),
            _ => "that may span several hosts",
        };
        bail!(
            Config,
            "under {}, a job {why} needs {ROOT}: a free host:port on server 0's host, or the path \
             of a file that all hosts share",
            self.launcher
        )
    }

    /// Whether the launcher gives the tasks a way to find each other.
    pub fn can_meet(&self) -> bool {
        self.root.is_some() || self.key.is_some()
    }

    /// Whether the variable that counts this host's tasks counts them all.
    fn all_here(&self, vars: &Vars, local_size: &str) -> Option<bool> {
        vars.text(local_size).map(|count| count.parse() == Ok(self.size))
    }
}

pub(super) fn torchrun(vars: &Vars) -> Result<Option<Tasks>> {
    Ok(Tasks::read(vars, "torchrun", ["RANK", "WORLD_SIZE"])?.map(|tasks| {
        // MASTER_PORT is PyTorch's to bind, which makes it unique.
        let key = format!("rowire/{}", join(vars, &["MASTER_PORT", "TORCHELASTIC_RUN_ID"]));
        // Each node's agent counts restarts for itself, so the count is no part of the store's key.
        let attempt = format!("{key}/{}", join(vars, &["TORCHELASTIC_RESTART_COUNT"]));
        let host = vars.text("MASTER_ADDR");
        let here = tasks.all_here(vars, "LOCAL_WORLD_SIZE");
        // Only a guess: Kubeflow has given `localhost` to rank 0, and its name to the others.
        let seems_here = here.unwrap_or_else(|| host.as_deref().is_some_and(HostPort::is_loopback));
        let root = seems_here.then(|| on_one_host(vars, Launch::Named(attempt)));
        let host = host.filter(|_| here != Some(true) && vars.has("MASTER_PORT"));
        let spread = here.map(|_| Spread::default());
        Tasks { root, key: host.map(|host| StoreKey { key, host, spread }), ..tasks }
    }))
}

pub(super) fn open_mpi(vars: &Vars) -> Result<Option<Tasks>> {
    let tasks = Tasks::read(vars, "mpirun", ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"])?;
    Ok(tasks.map(|tasks| {
        // Two runs can have one namespace, but the folder's name has mpirun's process id in it.
        let run = join(vars, &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"]);
        let here = tasks.all_here(vars, "OMPI_COMM_WORLD_LOCAL_SIZE") == Some(true);
        let named = here && vars.has("PMIX_NAMESPACE");
        Tasks { root: named.then(|| on_one_host(vars, Launch::Named(run))), ..tasks }
    }))
}

pub(super) fn mpich(vars: &Vars) -> Result<Option<Tasks>> {
    let tasks = Tasks::read(vars, "mpiexec", ["PMI_RANK", "PMI_SIZE"])?;
    Ok(tasks.and_then(|tasks| match tasks.all_here(vars, "MPI_LOCALNRANKS") {
        // `srun --mpi=pmi2` sets the same two variables, and its own say more.
        None if tasks.all_here(vars, "SLURM_STEP_NUM_TASKS") == Some(true) => None,
        Some(true) => Some(Tasks { root: Some(on_one_host(vars, Launch::Proxy)), ..tasks }),
        _ => Some(tasks),
    }))
}

pub(super) fn on_one_host(vars: &Vars, launch: Launch) -> Root {
    let temp = vars.text("TMPDIR").unwrap_or_else(|| "/tmp".into()).into();
    Root::AddressExchange(AddressExchange::Private { temp, launch })
}

fn join(vars: &Vars, names: &[&str]) -> String {
    names.iter().map(|name| vars.text(name).unwrap_or_default()).collect::<Vec<_>>().join("/")
}
