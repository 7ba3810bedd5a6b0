//! Tensors in GPU memory, on their way to and from links.
//!
//! **Internal to Rowire.** Nothing here is stable; use the `rowire` crate.
//!
//! ```text
//! push:  tensors -> aggregate (sum, merge) -> GpuSource -> pinned ring -> link
//! pull:  link -> pinned ring -> GpuSink -> spread (broadcast, unpack) -> tensors
//! ```
//!
//! A link through a NIC skips the rings where it can reach the GPU itself.
//!
//! All work is queued on one stream for each GPU, ordered against the caller's streams and other
//! GPUs by events. A table that lives on a GPU is a [`GpuStorage`].

mod aggregate;
mod cliques;
mod direct;
pub mod nccl;
mod pool;
mod ring;
mod sink;
mod source;
mod spare;
mod storage;

mod work;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Once, OnceLock};

use rowire_kernels::cuda::Result;
use rowire_kernels::{Buffer, Tensor};
pub use sink::GpuSink;
pub use source::{GpuSource, SourceRows};
pub use storage::{GpuInput, GpuStorage, GpuSums};

use self::cliques::CliqueCache;
use self::pool::GpuDevice;
use self::ring::StagingRing;
use self::work::QueuedWork;

/// From this size on, a sum or a broadcast is split, so that every GPU's PCIe link carries a part.
const SPLIT: usize = 1 << 20;

/// Names the NICs that are nearest to the GPU with an ordinal.
type Nearest = dyn Fn(u32) -> Vec<String> + Send + Sync;

/// A process's GPUs, each opened on first use. Making one touches no driver.
pub struct Gpus {
    devices: Mutex<BTreeMap<u32, Arc<GpuDevice>>>,
    cliques: CliqueCache,
    /// Each way has a ring of its own, or pushes that wait for a link could keep the answers out
    /// that the link is waiting to deliver.
    down: StagingRing,
    up: StagingRing,
    /// Lists are summed in their own order, which NCCL does not promise.
    ordered: bool,
    nearest: OnceLock<Box<Nearest>>,
    /// The warning about a NIC that is not among them.
    far: Once,
}

impl Gpus {
    /// With `ordered`, the order of a sum depends only on positions in the list.
    pub fn new(ordered: bool) -> Arc<Gpus> {
        Arc::new(Gpus {
            devices: Mutex::default(),
            cliques: CliqueCache::default(),
            down: StagingRing::default(),
            up: StagingRing::default(),
            ordered,
            nearest: OnceLock::new(),
            far: Once::new(),
        })
    }

    /// Lets only the NICs that `nearest` names for a GPU's ordinal reach its memory, or all if it
    /// names none. It is asked once for each GPU, when that is in use. Only the first call counts.
    pub fn set_nearest(&self, nearest: impl Fn(u32) -> Vec<String> + Send + Sync + 'static) {
        self.nearest.get_or_init(|| Box::new(nearest));
    }

    fn is_near(&self, device: &GpuDevice, nic: &str) -> bool {
        let Some(nearest) = self.nearest.get() else { return true };
        let nics = device.nearest.get_or_init(|| nearest(device.ordinal()));
        let is_near = nics.is_empty() || nics.iter().any(|name| name == nic);
        if !is_near {
            self.far.call_once(|| {
                tracing::warn!(
                    "GPU {} is nearest to {}, so what it sends through {nic} is staged; give each \
                     process one GPU, and use that before the first table is made",
                    device.ordinal(),
                    nics.join(" and ")
                )
            });
        }
        is_near
    }

    /// Whether a GPU's memory has been registered with the NIC of this name.
    pub fn is_direct(&self, nic: &str) -> bool {
        lock(&self.devices).values().any(|device| device.registry.has_registered(nic))
    }

    fn device(&self, ordinal: u32) -> Result<Arc<GpuDevice>> {
        let mut devices = lock(&self.devices);
        if !devices.contains_key(&ordinal) {
            let device = GpuDevice::open(ordinal)?;
            for other in devices.values() {
                // Without peer access, the driver copies through the host.
                other.gpu.enable_peer(&device.gpu)?;
                device.gpu.enable_peer(&other.gpu)?;
            }
            devices.insert(ordinal, device);
        }
        Ok(devices[&ordinal].clone())
    }

    /// Copies a device tensor's elements to the host, after the work queued on its stream.
    pub fn download(self: &Arc<Gpus>, tensor: &Tensor<'_>) -> Result<Buffer> {
        let (mut work, mut bytes) = (QueuedWork::new(self), Buffer::default());
        // SAFETY: `work` waits for the GPU before `tensor` and `bytes` are given back.
        let placed = unsafe { work.admit(tensor, None)? };
        work.download(bytes.try_resize(placed.span.len)?, &placed)?;
        Ok(bytes)
    }
}

/// Locks a mutex even if a thread panicked with it.
fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
