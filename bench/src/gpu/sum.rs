//! A list of one tensor from each GPU, summed and pulled back: by NCCL, beside peer copies.
//!
//! The table is on the first GPU, so no byte visits the host. A deterministic store never sums by
//! NCCL, which is how the two are told apart.

use rowire::{Config, Context, DType, Init, Kind, Store};
use rowire_gpu::nccl::Clique;
use rowire_kernels::cuda::Gpu;

use super::array::Array;
use super::source::{Checker, Source};
use crate::report::{Comparison, Trial};
use crate::timing::Stopwatch;
use crate::{Result, Size, Steps};

/// A store for each way to sum.
pub(super) struct Rivals<'a> {
    gpus: &'a [Gpu],
    /// Or why NCCL cannot be measured.
    nccl: Result<Store, String>,
    peer_copies: Store,
}

impl Rivals<'_> {
    pub fn new(gpus: &[Gpu]) -> Result<Rivals<'_>> {
        let store =
            |ordered| rowire::create(Kind::Device, &Config::default().deterministic(ordered));
        // A store would fall back to peer copies, and they would be reported as NCCL.
        let obstacle = match gpus {
            [_] => Some("there is one GPU, and so no peer either".to_owned()),
            _ => Clique::new(gpus).err().map(|why| why.to_string()),
        };
        let nccl = match obstacle {
            Some(why) => Err(why),
            None => Ok(store(false)?),
        };
        Ok(Rivals { gpus, nccl, peer_copies: store(true)? })
    }

    pub fn measure(&self, size: Size, steps: Steps) -> Result<Comparison> {
        let (len, mut wrong) = (size.0 / size_of::<f32>(), 0);
        let mut time = |store| self.time(store, len, steps, &mut wrong);
        let median = self.nccl.as_ref().ok().map(&mut time).transpose()?;
        let baseline = time(&self.peer_copies)?;
        let trial = Trial::Sum { without_nccl: self.nccl.as_ref().err().cloned() };
        let gpus = self.gpus.iter().map(Gpu::ordinal).collect();
        Ok(Comparison { trial, gpus, size, steps: steps.timed, median, baseline, wrong })
    }

    /// The median time of a step. Adds the outputs that were wrong to `wrong`.
    fn time(&self, store: &Store, len: usize, steps: Steps, wrong: &mut u64) -> Result<f64> {
        // Each GPU pushes another multiple, so that none can be mistaken for another.
        let (mut sources, mut outs, mut total) = (Vec::new(), Vec::new(), 0);
        for (gpu, factor) in self.gpus.iter().zip(1..) {
            sources.push(Source::new(gpu, len, factor)?);
            outs.push(Array::new(gpu, len)?);
            total += factor;
        }
        let home = Context::Cuda(self.gpus.first().map_or(0, Gpu::ordinal));
        let table = store.init(0, Init::zeros(&[len], DType::F32).device(home))?;
        let (mut watch, mut checker) = (Stopwatch::new(steps), Checker::new(len));
        for step in steps.all() {
            let call = sources.iter().zip(&mut outs).fold(table.call(), |call, (source, out)| {
                call.push(source.tensor(step)).pull(out.tensor_mut())
            });
            watch.time(|| call.run())?;
            for out in &outs {
                *wrong += u64::from(!checker.accepts(out, step, total)?);
            }
        }
        store.delete(table.key())?;
        Ok(watch.median())
    }
}
