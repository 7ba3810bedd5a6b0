//! The bandwidth of one host's GPUs. Each trial is timed beside a plainer way to move its bytes.

mod array;
pub mod check;
mod devices;
mod gather;
mod link;
mod source;
mod sum;

use rowire_kernels::cuda::Gpu;

pub use self::devices::Devices;
use crate::report::{Comparison, Format, Report};
use crate::{Error, Launcher, Medium, Plan, Result, Size, Steps, Workload};

/// The first steps open the GPUs, join them by NCCL and fill the pools of memory.
const WARMUP: usize = 3;

/// Measures `devices` at each size of the sweep of `plan`, and prints the results as they come.
/// This process is the one worker, and `launcher` starts its servers.
///
/// Wrong answers do not stop the run, but end it with [`Error::Wrong`].
pub fn run_on_gpus(
    plan: &Plan,
    devices: &Devices,
    launcher: &Launcher,
    format: Format,
) -> Result<()> {
    let gpus = devices.open()?;
    let stages = plan.sweep.len() * (gpus.len() * (plan.media.len() + 1) + 1);
    let report = Report::of_gpus(format, plan.cluster, stages, devices::are_emulated())
        .on_emulated_nic(launcher.emulates(&plan.media));
    let mut run = Run { plan, gpus: &gpus, report, wrong: 0 };
    plan.media.iter().try_for_each(|&medium| run.links(launcher, medium))?;
    run.sums()?;
    run.gathers()?;
    if run.wrong == 0 { Ok(()) } else { Err(Error::Wrong(run.wrong)) }
}

struct Run<'a> {
    plan: &'a Plan,
    gpus: &'a [Gpu],
    report: Report,
    wrong: u64,
}

impl Run<'_> {
    fn links(&mut self, launcher: &Launcher, medium: Medium) -> Result<()> {
        launcher.with_store(self.plan.cluster, medium, |store| {
            self.gpus.iter().try_for_each(|gpu| {
                self.sweep(&format!("{gpu} {medium}"), |size, steps| {
                    link::measure(store, medium, gpu, size, steps)
                })
            })
        })
    }

    fn sums(&mut self) -> Result<()> {
        let rivals = sum::Rivals::new(self.gpus)?;
        self.sweep("sum", |size, steps| Ok([rivals.measure(size, steps)?]))
    }

    fn gathers(&mut self) -> Result<()> {
        self.gpus.iter().try_for_each(|gpu| {
            self.sweep(&format!("{gpu} gather"), |size, steps| {
                Ok([gather::measure(gpu, size, steps)?])
            })
        })
    }

    fn sweep<const N: usize>(
        &mut self,
        name: &str,
        measure: impl Fn(Size, Steps) -> Result<[Comparison; N]>,
    ) -> Result<()> {
        for &size in &self.plan.sweep {
            self.report.begin(format!("{name} {size}"));
            let steps = Steps { warmup: WARMUP, ..self.plan.steps(Workload::Sweep(size)) };
            for comparison in measure(size, steps)? {
                self.wrong += comparison.wrong;
                self.report.comparison(&comparison)?;
            }
        }
        Ok(())
    }
}
