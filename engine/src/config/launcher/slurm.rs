//! Slurm's `srun`.

use std::ops::Range;

use super::tasks::{Tasks, on_one_host};
use crate::config::env::Vars;
use crate::config::root::{self, SLURM};
use crate::config::{HostPort, Launch, Root, text};
use crate::error::{Result, bail};

/// A step on several hosts takes one of these, which lie below those that Linux hands out.
const PORTS: Range<u64> = 20_000..30_000;

/// A batch script has `SLURM_PROCID` too, but only a step's tasks have `SLURM_STEP_*`.
pub(super) fn srun(vars: &Vars) -> Result<Option<Tasks>> {
    let Some(tasks) = Tasks::read(vars, "srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"])? else {
        return Ok(None);
    };
    let id = |name| vars.parse(name, |id| text::count(id, 0..=u32::MAX).map(u64::from));
    let step = id("SLURM_JOB_ID")?.zip(id("SLURM_STEP_ID")?);
    let hosts = vars.parse("SLURM_STEP_NODELIST", first_host)?;
    let root = step.zip(hosts).map(|((job, step), (host, others))| {
        if !others {
            return on_one_host(vars, Launch::Named(format!("slurm/{job}.{step}")));
        }
        // Steps of one job differ, and so do jobs that were submitted at about the same time.
        let port = PORTS.start + (job * 101 + step) % (PORTS.end - PORTS.start);
        Root::Address(HostPort { host, port: port as u16, setting: SLURM })
    });
    Ok(Some(Tasks { root, ..tasks }))
}

/// The first host of a list such as `n[001,007-015],m2`, and whether there are others.
fn first_host(list: &str) -> Result<(String, bool)> {
    let mut host = String::new();
    let mut rest = list;
    let mut others = false;
    while let Some((name, tail)) = rest.split_once('[').filter(|(name, _)| !name.contains(',')) {
        let (ranges, tail) = tail.split_once(']').unwrap_or_default();
        let first = ranges.split([',', '-']).next().unwrap_or_default();
        if first.parse::<u64>().is_err() {
            bail!(Config, "{list:?} is not a list of hosts, such as n[001,007-015],m2");
        }
        host.extend([name, first]);
        rest = tail;
        others |= first != ranges;
    }
    host.extend(rest.split(',').next());
    Ok((root::host(&host)?, others || rest.contains(',')))
}
