//! NCCL communicators, one for each set of GPUs that calls have used together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rowire_kernels::cuda::{Error, Result, exclude_frees};
use smallvec::SmallVec;

use super::lock;
use super::pool::{GpuDevice, RecordedEvent, all_done};
use crate::nccl::Clique;

/// How long GPUs that NCCL could not join are left to peer copies.
const RETRY: Duration = Duration::from_secs(60);

/// A clique that calls share, or the failure that ended it, which each of them must be told.
pub(super) struct SharedClique(Mutex<Result<Clique>>);

impl SharedClique {
    pub fn check(&self) -> Result<()> {
        self.with(|clique| clique.check())
    }

    fn with(&self, call: impl FnOnce(&mut Clique) -> Result<()>) -> Result<()> {
        let mut clique = lock(&self.0);
        let result = clique.as_mut().map_err(|error| Error::clone(error)).and_then(call);
        if let Err(error) = &result {
            *clique = Err(error.clone());
        }
        result
    }
}

type Ordinals = SmallVec<[u32; 8]>;

/// The clique of each set of GPUs, or else the time at which NCCL last failed to make it.
#[derive(Default)]
pub(super) struct CliqueCache(
    Mutex<BTreeMap<Ordinals, std::result::Result<Arc<SharedClique>, Instant>>>,
);

impl CliqueCache {
    /// The clique of `devices`, which ascend. One that has failed is replaced. Making one can take
    /// seconds, so this is for the caller's thread.
    pub fn of(&self, devices: &[Arc<GpuDevice>]) -> Option<Arc<SharedClique>> {
        if devices.len() < 2 {
            return None;
        }
        let mut cliques = lock(&self.0);
        let ordinals = devices.iter().map(|device| device.ordinal()).collect();
        let logged = match cliques.get(&ordinals) {
            Some(Ok(clique)) if lock(&clique.0).is_ok() => return Some(clique.clone()),
            Some(Err(failed)) if failed.elapsed() < RETRY => return None,
            known => matches!(known, Some(Err(_))),
        };
        let gpus: Vec<_> = devices.iter().map(|device| device.gpu.clone()).collect();
        let clique = match Clique::new(&gpus) {
            Ok(clique) => Ok(Arc::new(SharedClique(Mutex::new(Ok(clique))))),
            Err(why) => {
                if !logged {
                    tracing::info!("summing over GPUs by peer copies: {why}");
                }
                Err(Instant::now())
            }
        };
        cliques.insert(ordinals, clique.clone());
        clique.ok()
    }

    /// Queues collectives. Cliques share GPUs, and would deadlock if two threads' calls reached
    /// those in different orders, so there is one lock for all.
    pub fn call(
        &self,
        clique: &SharedClique,
        call: impl FnOnce(&mut Clique) -> Result<()>,
    ) -> Result<()> {
        // Taken first: a free may be waiting for a failed collective, which `watch` must reach.
        let _no_frees = exclude_frees();
        let _one_at_a_time = lock(&self.0);
        clique.with(call)
    }

    /// Has the stream of `then` wait for what is now on that of `first`.
    ///
    /// A collective reaches its streams one by one. In between, this could put `then` behind a
    /// collective on `first` that in turn waits for `then`, so it takes the same lock.
    pub fn order(&self, first: &Arc<GpuDevice>, then: &GpuDevice) -> Result<()> {
        let _between_collectives = lock(&self.0);
        first.record_event()?.make_wait(then)
    }

    /// Aborts the cliques that have failed. Until then their collectives hold up every stream that
    /// they are on, so whoever finds a GPU late calls this. Their own calls still get the error.
    pub fn watch(&self) {
        if let Ok(cliques) = self.0.try_lock() {
            for clique in cliques.values().flatten() {
                clique.check().ok();
            }
        }
    }

    /// Waits until `events` are done or a GPU has failed, and aborts failed cliques meanwhile.
    pub fn wait(&self, events: &[RecordedEvent]) {
        while let Ok(false) = all_done(events) {
            self.watch();
            std::thread::yield_now();
        }
    }
}
