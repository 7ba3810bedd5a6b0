//! Tables on a GPU are saved and loaded with their state.

use crate::harness::*;
use crate::rig::*;
use crate::support::Counter;

const SHAPE: [usize; 2] = [3000, 50];

fn init(home: Context) -> Init<'static> {
    let init = Init::zeros(&SHAPE, DType::BF16).fill(Fill::Constant(1.0));
    init.device(home).partition(Partition::Hash)
}

/// Takes a step, and returns the table.
fn step(store: &Store, seed: usize) -> Result<Vec<bf16>> {
    let gradient = (0..SHAPE[0] * SHAPE[1]).map(|at| ((at + seed) % 7) as f32 - 3.0);
    let mut values: Vec<_> = gradient.map(bf16::from_f32).collect();
    store.table("w")?.call().pushpull_in_place(&mut values).run().map(|()| values)
}

#[test]
#[ignore = "needs a GPU"]
fn training_resumes_on_a_gpu_or_on_the_host_wherever_it_was_saved() {
    let (rig, folder) = (Rig::take(), tempfile::tempdir().unwrap());
    let expected = rig.job(Net::Shm).run(|store, _| {
        store.init("w", init(rig.context("1")).update(Adam::new(0.01)))?;
        step(store, 0).and_then(|_| store.save(&folder))?;
        step(store, 1).and_then(|_| step(store, 2))
    });
    for job in [rig.job(Net::Local), rig.job(Net::Shm).servers(3)] {
        for home in [None, Some(HOST), Some(rig.context("0"))] {
            let found = job.run(|store, _| {
                home.map(|home| store.init("w", init(home))).transpose()?;
                store.load(&folder)?;
                step(store, 1).and_then(|_| step(store, 2))
            });
            assert!(found == expected, "on {home:?} in {:?}", job.net);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_load_that_runs_out_of_gpu_memory_changes_nothing() {
    let Some((rig, stand_in)) = Rig::with_stand_in() else { return };
    let (folder, home) = (tempfile::tempdir().unwrap(), rig.context("0"));
    rig.job(Net::Local).run(|store, _| {
        store.init("new", init(home))?;
        store.init("w", init(home).update(Adam::new(0.01)))?;
        step(store, 0).and_then(|_| store.save(&folder))
    });
    let run = |nth: Option<_>| {
        let mut results = rig.job(Net::Local).run(|store, _| {
            store.init("w", init(home).update(Update::ADD))?;
            let before = stand_in.count(Counter::Allocations);
            stand_in.fail_allocation(nth.unwrap_or(0));
            let loaded = nth.is_some() && store.load(&folder).is_ok();
            stand_in.fail_allocation(0);
            let allocations = stand_in.count(Counter::Allocations) - before;
            Ok(((loaded, store.keys()?, step(store, 1)?), allocations))
        });
        results.remove(0)
    };
    let ((untouched, _), (loaded, allocations)) = (run(None), run(Some(0)));
    let outcomes: Vec<_> = (1..=allocations).map(|nth| run(Some(nth)).0).collect();
    assert!(loaded.0 && outcomes.contains(&untouched));
    assert!(outcomes.iter().all(|outcome| [&untouched, &loaded].contains(&outcome)));
}
