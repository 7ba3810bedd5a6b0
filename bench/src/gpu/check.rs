//! Checked work on GPUs that is not timed, for `rowire doctor`.

use rowire::{DType, Init, Store};
use rowire_gpu::nccl::Clique;
use rowire_kernels::cuda::Gpu;

use super::array::{Array, finish};
use super::devices::{self, Devices};
use super::source::{Checker, Source};
use crate::workload::dense::{is_sum, pattern};
use crate::{Error, Result};

/// Whether the driver is the stand-in of the tests.
pub fn is_emulated() -> bool {
    devices::are_emulated()
}

/// Pushes `bytes` from a GPU to a new table of `store`, and pulls them back to it.
pub fn round_trip(store: &Store, ordinal: u32, bytes: usize) -> Result<()> {
    let (gpu, len) = (Gpu::open(ordinal)?, bytes / size_of::<f32>());
    let (source, mut out) = (Source::new(&gpu, len, 1)?, Array::new(&gpu, len)?);
    let table = store.init("round trip", Init::zeros(&[len], DType::F32))?;
    table.push(source.tensor(0))?;
    table.pull(out.tensor_mut())?;
    if Checker::new(len).accepts(&out, 0, 1)? { Ok(()) } else { Err(Error::Wrong(1)) }
}

/// Has NCCL sum a tensor from each GPU. It is called directly, since a store would hide its failure
/// behind peer copies.
#[allow(unsafe_code, reason = "a device's addresses cannot be checked")]
pub fn nccl_sum() -> Result<()> {
    let gpus = Devices::All.open()?;
    let mut values: Vec<f32> = pattern().take(1 << 16).collect();
    let mut arrays = Vec::new();
    for gpu in &gpus {
        let mut array = Array::new(gpu, values.len())?;
        array.write(&values)?;
        arrays.push(array);
    }
    let spans: Vec<_> = arrays.iter().map(Array::span).collect();
    let mut clique = Clique::new(&gpus)?;
    // SAFETY: nothing else uses the arrays, and every GPU finishes before they are dropped.
    let queued = unsafe { clique.reduce(DType::F32, &spans, 0, spans[0]) };
    gpus.iter().fold(queued, |so_far, gpu| finish(gpu, so_far))?;
    clique.check()?;
    let terms = values.clone();
    arrays[0].read(&mut values)?;
    if is_sum(&values, &terms, gpus.len() as u32) { Ok(()) } else { Err(Error::Wrong(1)) }
}
