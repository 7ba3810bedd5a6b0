//! A cache of one GPU's allocations that are registered with NICs, or that NICs have refused.

use std::collections::VecDeque;
use std::mem::{Discriminant, discriminant};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use rowire_kernels::cuda::{Allocation, Gpu, Span, Visibility};

use super::register::{NicPath, register};
use crate::lock;
use rowire_transport::one_sided::{Nic, Registration};

/// The most entries. Beyond it, the least recently used goes.
const KEPT: usize = 1024;
/// A registration keeps a GPU from reusing memory that was freed, and CUDA does not report frees.
/// So a thread checks this often for freed allocations, while there are entries.
const SWEEP: Duration = Duration::from_millis(200);

pub(crate) struct RegistrationCache {
    gpu: Gpu,
    state: Mutex<RegistrationCacheState>,
}

#[derive(Default)]
struct RegistrationCacheState {
    /// From the least recently used.
    entries: VecDeque<CachedRegistration>,
    /// The paths that each NIC, by name, has taken so far. Each is logged once.
    paths: Vec<(String, Discriminant<NicPath>)>,
    sweeping: bool,
}

struct CachedRegistration {
    allocation: Allocation,
    nic: Arc<dyn Nic>,
    /// `None` if it was refused.
    registration: Option<Arc<Registration>>,
}

impl RegistrationCache {
    pub fn new(gpu: Gpu) -> Arc<RegistrationCache> {
        Arc::new(RegistrationCache { gpu, state: Mutex::default() })
    }

    /// A registration of the allocation that holds `span` now, or `None` if it must be staged.
    pub fn find(self: &Arc<Self>, span: Span, nic: &Arc<dyn Nic>) -> Option<Arc<Registration>> {
        // Whatever keeps the driver from answering, staging will report.
        let allocation = self.gpu.allocation_at(span.address).ok()??;
        let mut state = lock(&self.state);
        let known = state.entries.iter().rposition(|entry| {
            entry.allocation.id == allocation.id && Arc::ptr_eq(&entry.nic, nic)
        });
        let entry = match known.and_then(|index| state.entries.remove(index)) {
            Some(entry) => entry,
            None => self.admit(&mut state, allocation, nic),
        };
        state.entries.push_back_mut(entry).registration.clone()
    }

    fn admit(
        self: &Arc<Self>,
        state: &mut RegistrationCacheState,
        allocation: Allocation,
        nic: &Arc<dyn Nic>,
    ) -> CachedRegistration {
        if state.entries.len() == KEPT {
            state.entries.pop_front();
        }
        if !state.sweeping {
            let cache = Arc::downgrade(self);
            let spawned = thread::Builder::new()
                .name("rowire-sweeper".into())
                .spawn(move || keep_sweeping(&cache));
            state.sweeping = spawned.is_ok();
        }
        let (path, registration) = register(&self.gpu, &allocation, &**nic);
        let taken = (nic.name().to_owned(), discriminant(&path));
        if !state.paths.contains(&taken) {
            let pulls = match self.gpu.visibility() {
                Ok(Visibility::Immediate | Visibility::AfterFlush) => "",
                _ => "; pulls are staged, since the GPU cannot flush a NIC's writes",
            };
            tracing::info!("memory of {} reaches {} {path}{pulls}", self.gpu, nic.name());
            state.paths.push(taken);
        }
        CachedRegistration {
            allocation,
            nic: nic.clone(),
            registration: registration.map(Arc::new),
        }
    }

    /// Whether any memory has ever been registered with the NIC of this name.
    pub fn has_registered(&self, nic: &str) -> bool {
        let staged = discriminant(&NicPath::Staged(String::new()));
        lock(&self.state).paths.iter().any(|(name, path)| name == nic && *path != staged)
    }

    /// Forgets the allocations that have been freed, and says whether there were any.
    pub fn sweep(&self) -> bool {
        let entries = &mut lock(&self.state).entries;
        let before = entries.len();
        entries.retain(|CachedRegistration { allocation, .. }| {
            self.gpu
                .allocation_at(allocation.span.address)
                .is_ok_and(|now| now == Some(*allocation))
        });
        entries.len() < before
    }
}

fn keep_sweeping(cache: &Weak<RegistrationCache>) {
    loop {
        thread::sleep(SWEEP);
        let Some(cache) = cache.upgrade() else { return };
        cache.sweep();
        let mut state = lock(&cache.state);
        state.sweeping = !state.entries.is_empty();
        if !state.sweeping {
            return;
        }
    }
}
