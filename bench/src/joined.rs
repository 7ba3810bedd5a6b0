//! Working through a plan as one worker of a job that a launcher started.

use rowire::{Config, DType, Init, Kind, Store, Transport};

use crate::report::{Format, Record, Report};
use crate::{Cluster, Error, Medium, Outcome, Plan, Result, Workload};

/// Runs the sweep and the workloads of `plan` in the job of `config`. Worker 0 prints the results.
///
/// The job decides the medium and the processes. It is also one store, so it is sync if any of the
/// workloads needs that. No bare link is measured: this host's says nothing about the network.
pub fn join(plan: &Plan, config: &Config, format: Format) -> Result<()> {
    let sweep = plan.sweep.iter().map(|&size| Workload::Sweep(size));
    let workloads: Vec<_> = sweep.chain(plan.workloads.iter().copied()).collect();
    let sync = workloads.iter().any(|workload| workload.kind() == Kind::DistSync);
    let store = rowire::create(if sync { Kind::DistSync } else { Kind::DistAsync }, config)?;
    // Closing would wait for workers that are waiting for us.
    let wrong = measure(&store, plan, &workloads, format)
        .inspect_err(|error| store.abort(&error.to_string()))?;
    store.close()?;
    if wrong == 0 { Ok(()) } else { Err(Error::Wrong(wrong)) }
}

/// Returns the number of wrong answers, of all workers.
fn measure(store: &Store, plan: &Plan, workloads: &[Workload], format: Format) -> Result<u64> {
    let (workers, servers) = (store.num_workers(), store.num_servers());
    let cluster = Cluster { workers, servers, ..plan.cluster };
    let shared = store.links()?.iter().all(|link| link.transport == Transport::Shm);
    let medium = if shared { Medium::Shm } else { Medium::Tcp };
    let mut report =
        (store.rank() == Some(0)).then(|| Report::of_launched(format, cluster, workloads.len()));
    let mut wrong = 0;
    for &workload in workloads {
        report.iter().for_each(|report| report.begin(format!("{medium} {workload}")));
        let outcome = gather(store, workload.run(store, plan.steps(workload))?)?;
        wrong += outcome.wrong;
        let record = Record::new(workload, medium, cluster, outcome, None, None);
        report.iter_mut().try_for_each(|report| report.record(&record))?;
    }
    Ok(wrong)
}

/// All workers' outcomes together. Each writes a row: its wrong answers, and then its times.
fn gather(store: &Store, ours: Outcome) -> Result<Outcome> {
    let row = [&[ours.wrong as f64], &ours.seconds[..]].concat();
    let shape = [store.num_workers() as usize, row.len()];
    let table = store.init("outcomes", Init::zeros(&shape, DType::F64))?;
    table.write_rows(&[i64::from(store.rank().unwrap_or(0))], &row)?;
    store.barrier()?;
    let mut rows = vec![0.0f64; shape.iter().product()];
    table.pull(&mut rows)?;
    store.delete(table.key())?;
    let mut all = Outcome::default();
    for (&wrong, seconds) in rows.chunks(row.len()).filter_map(<[f64]>::split_first) {
        all.wrong += wrong as u64;
        all.seconds.extend(seconds);
    }
    Ok(all)
}
