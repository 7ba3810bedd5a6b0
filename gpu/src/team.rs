//! NCCL communicators, one for each set of GPUs that calls have used together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rowire_kernels::cuda::{Error, Result, exclude_frees};
use smallvec::SmallVec;

use super::lock;
use super::pool::{Device, Mark, all_passed};
use crate::nccl::Clique;

/// How long GPUs that NCCL could not join are left to peer copies.
const RETRY: Duration = Duration::from_secs(60);

/// A clique, or the failure that ended it: all who were using it must hear of that.
pub(super) struct Team(Mutex<Result<Clique>>);

impl Team {
    pub fn check(&self) -> Result<()> {
        self.with(|clique| clique.check())
    }

    fn with(&self, call: impl FnOnce(&mut Clique) -> Result<()>) -> Result<()> {
        let mut clique = lock(&self.0);
        let result = clique.as_mut().map_err(|error| Error::clone(error)).and_then(call);
        result.inspect_err(|error| *clique = Err(error.clone()))
    }
}

type Ordinals = SmallVec<[u32; 8]>;

/// For a set that NCCL could not join, when that was.
#[derive(Default)]
pub(super) struct Teams(Mutex<BTreeMap<Ordinals, std::result::Result<Arc<Team>, Instant>>>);

impl Teams {
    /// The team of `devices`, which ascend. One that has failed is replaced. Joining can take
    /// seconds, so this is for the caller's thread.
    pub fn of(&self, devices: &[Arc<Device>]) -> Option<Arc<Team>> {
        if devices.len() < 2 {
            return None;
        }
        let (mut teams, ordinals) =
            (lock(&self.0), devices.iter().map(|device| device.ordinal()).collect());
        let logged = match teams.get(&ordinals) {
            Some(Ok(team)) if lock(&team.0).is_ok() => return Some(team.clone()),
            Some(Err(failed)) if failed.elapsed() < RETRY => return None,
            known => matches!(known, Some(Err(_))),
        };
        let gpus: Vec<_> = devices.iter().map(|device| device.gpu.clone()).collect();
        let clique = Clique::new(&gpus).map_err(|why| {
            if !logged {
                tracing::info!("summing over GPUs by peer copies: {why}");
            }
            Instant::now()
        });
        let team = clique.map(|clique| Arc::new(Team(Mutex::new(Ok(clique)))));
        teams.insert(ordinals, team.clone());
        team.ok()
    }

    /// Queues collectives. Teams share GPUs, and would deadlock if two threads' calls reached
    /// those in different orders, so there is one lock for all.
    pub fn call(&self, team: &Team, call: impl FnOnce(&mut Clique) -> Result<()>) -> Result<()> {
        // Taken first: a free may be waiting for a failed collective, which `watch` must reach.
        let _no_frees = exclude_frees();
        let _one_at_a_time = lock(&self.0);
        team.with(call)
    }

    /// Has the stream of `then` wait for what is now on that of `first`.
    ///
    /// A collective reaches its streams one by one. In between, this could put `then` behind a
    /// collective on `first` that in turn waits for `then`, so it takes the same lock.
    pub fn order(&self, first: &Arc<Device>, then: &Device) -> Result<()> {
        let _between_collectives = lock(&self.0);
        first.mark()?.hold(then)
    }

    /// Aborts the teams that have failed. Until then their collectives hold up every stream that
    /// they are on, so whoever finds a GPU late calls this. Their own calls still get the error.
    pub fn watch(&self) {
        if let Ok(teams) = self.0.try_lock() {
            teams.values().flatten().for_each(|team| drop(team.check()));
        }
    }

    /// Waits until `marks` are passed or a GPU has failed, and keeps [watch](Teams::watch).
    pub fn wait(&self, marks: &[Mark]) {
        while let Ok(false) = all_passed(marks) {
            self.watch();
            std::thread::yield_now();
        }
    }
}
