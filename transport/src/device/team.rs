//! NCCL communicators, one for each set of GPUs that calls have used together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rowire_kernels::cuda::{Error, Result, exclude_frees};
use smallvec::SmallVec;

use super::lock;
use super::pool::Device;
use crate::nccl::Clique;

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

/// `None` for sets that NCCL cannot serve.
#[derive(Default)]
pub(super) struct Teams(Mutex<BTreeMap<Ordinals, Option<Arc<Team>>>>);

impl Teams {
    /// The team of `devices`, which ascend. One that has failed is replaced.
    pub fn of(&self, devices: &[Arc<Device>]) -> Option<Arc<Team>> {
        let (mut teams, ordinals) =
            (lock(&self.0), devices.iter().map(|device| device.ordinal()).collect());
        match teams.get(&ordinals) {
            Some(None) => return None,
            Some(Some(team)) if lock(&team.0).is_ok() => return Some(team.clone()),
            _ => {}
        }
        let gpus: Vec<_> = devices.iter().map(|device| device.gpu.clone()).collect();
        let clique = Clique::new(&gpus)
            .inspect_err(|why| tracing::info!("summing over GPUs by peer copies: {why}"));
        let team = clique.ok().map(|clique| Arc::new(Team(Mutex::new(Ok(clique)))));
        teams.insert(ordinals, team.clone());
        team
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
}
