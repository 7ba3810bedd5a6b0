//! What launchers say through the environment.

mod dmlc;
mod process_group;
mod slurm;
mod tasks;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::dmlc::Dmlc;
pub(super) use self::process_group::ProcessGroup;
use self::tasks::Tasks;
use super::env::Vars;
use super::plan::JobPlace;
use super::{Rendezvous, Root};
use crate::error::{Result, Role};

#[derive(Clone, Debug)]
pub(super) enum Launcher {
    /// Starts all three roles.
    Dmlc(Dmlc),
    /// Starts numbered copies of one program.
    Tasks(Tasks),
}

impl Launcher {
    /// Launchers nest, and an inner one inherits the outer one's variables. So only one counts:
    /// the first of ours, dmlc's tracker, torchrun, Open MPI, MPICH and Slurm.
    pub fn detect(vars: &Vars) -> Result<Option<Launcher>> {
        let numbered = vars.has("ROWIRE_RANK") || vars.has("ROWIRE_SERVER_ID");
        if numbered && vars.has("ROWIRE_ROOT") && vars.has("ROWIRE_WORKERS") {
            // Our own launcher sets the `ROWIRE_` variables, which are read as settings.
            return Ok(None);
        }
        if let Some(dmlc) = Dmlc::detect(vars)? {
            return Ok(Some(Launcher::Dmlc(dmlc)));
        }
        let detectors = [tasks::torchrun, tasks::open_mpi, tasks::mpich, slurm::srun];
        let tasks = detectors.iter().find_map(|detect| detect(vars).transpose());
        Ok(tasks.transpose()?.map(Launcher::Tasks))
    }

    pub fn role(&self) -> Option<Role> {
        match self {
            Launcher::Dmlc(dmlc) => dmlc.place.role,
            Launcher::Tasks(_) => None,
        }
    }

    pub fn has_others(&self) -> bool {
        !matches!(self, Launcher::Tasks(Tasks { size: 1, .. }))
    }

    /// Tasks are a job's workers, or its servers, only if there are as many of them. Otherwise
    /// they are something else, such as the one shell of `srun --pty`.
    pub fn fits(&self, role: Option<Role>, place: &JobPlace) -> bool {
        let Launcher::Tasks(Tasks { size, .. }) = *self else { return true };
        match role {
            Some(Role::Worker) | None => place.workers.is_none_or(|workers| workers == size),
            Some(Role::Server) => place.servers == Some(size),
            Some(Role::Scheduler) => false,
        }
    }

    /// Fills in what the settings leave open.
    pub fn fill(&self, role: Option<Role>, place: JobPlace) -> JobPlace {
        let from_launcher = match *self {
            Launcher::Dmlc(ref dmlc) => dmlc.place.clone(),
            Launcher::Tasks(Tasks { rank, .. }) if role == Some(Role::Server) => {
                JobPlace { server_id: Some(rank), ..JobPlace::default() }
            }
            Launcher::Tasks(Tasks { rank, size, .. }) => {
                JobPlace { rank: Some(rank), workers: Some(size), ..JobPlace::default() }
            }
        };
        JobPlace {
            role: place.role.or(from_launcher.role),
            rank: place.rank.or(from_launcher.rank),
            server_id: place.server_id.or(from_launcher.server_id),
            workers: place.workers.or(from_launcher.workers),
            servers: place.servers.or(from_launcher.servers),
            scheduler: place.scheduler.or(from_launcher.scheduler),
            advertise: place.advertise.or(from_launcher.advertise),
        }
    }

    /// The root of a job whose settings give none.
    pub fn root(&self, place: &JobPlace, store: Option<&Arc<dyn Rendezvous>>) -> Result<Root> {
        match self {
            Launcher::Dmlc(dmlc) => dmlc.root(place),
            Launcher::Tasks(tasks) => tasks.root(place, store),
        }
    }
}
