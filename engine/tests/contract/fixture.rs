//! The committed checkpoint, which every later version must open.
//!
//! A new format gets a new fixture beside the old one. To write it, set `NEW_FIXTURE` to its folder,
//! and run `ci/stand-in/run cargo test --test contract fixture::` for the sake of its GPU table.

use crate::harness::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/checkpoint-v1");
const ROWS: [f32; 10] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0];

fn job(net: Net) -> Job {
    Job::new(net).sync(2).with(|config| config.updater("twice", |rows| add_scaled(rows, 2.0)))
}

/// Runs `then` in the job that was saved, at the point where it was.
fn in_the_saved_job<T: Send>(gpu: Context, then: impl Fn(&Store) -> Result<T> + Sync) -> T {
    let cluster = job(Net::Shm).start_with("127.0.0.1:0", |server, id| {
        let ids = [3 - id, id];
        server.run_with(&[Shard::new("shards", &ids.map(|id| id as i16 * 10), &ids)])
    });
    let mut results = cluster.run(|store, _| {
        for &dtype in DType::ALL {
            let value: Vec<u8> = (0..6 * dtype.size()).map(|at| (at % 3 % 2) as u8).collect();
            let init = Init::value(Tensor::from_bytes(&value, dtype)).shape(&[3, 1, 2]);
            store.init(format!("dtype/{dtype}"), init.partition(Partition::Range))?;
        }
        store.init(-7, Init::value(&[2.5f64]).shape(&[]))?;
        store.init("empty", zeros(&[0, 3]))?;
        let rows = || Init::value(&ROWS).shape(&[5, 2]).partition(Partition::Hash);
        let book = Partition::Book((&[1, 0, 1, 1, 0]).into());
        store.init("add", rows().update(Update::ADD).partition(book).reduce(Reduce::Mean))?;
        store.init("updater", rows().update(Update::named("twice")))?;
        store.init("adagrad", rows().update(Adagrad::new(0.1).rowwise(true).clip(1.5)))?;
        store.init(
            "gpu",
            rows().update(Adam::new(0.1).decoupled(true).weight_decay(0.1)).device(gpu),
        )?;
        let halves = ROWS.map(bf16::from_f32);
        store.init(
            "adam",
            Init::value(&halves).shape(&[5, 2]).update(Adam::new(0.01).betas(0.8, 0.9)),
        )?;
        let sgd = store.init("sgd", rows())?;
        sgd.set_optimizer(Sgd::new(4.0).momentum(0.5))?;
        step(store)?;
        sgd.set_optimizer(Sgd::new(1.0).momentum(0.5))?;
        then(store)
    });
    results.remove(0)
}

/// Gives rows 1 and 4 of each table that trains a sum of twos.
fn step(store: &Store) -> Result<()> {
    let share = 2.0 / store.num_workers() as f32;
    for key in ["add", "updater", "adagrad", "gpu", "sgd"] {
        store.table(key)?.push_rows(&[1, 4], &[share; 4])?;
    }
    store.table("adam")?.push_rows(&[1, 4], &[bf16::from_f32(share); 4])
}

/// Every table, after enough steps for master weights to show.
fn outcome(store: &Store) -> Result<Vec<(String, Vec<u8>)>> {
    (0..9).try_for_each(|_| step(store))?;
    let describe = |key| {
        let table = store.table(key)?;
        let mut out = vec![0; table.len() * table.width() * table.dtype().size()];
        table.pull(TensorMut::from_bytes(&mut out, table.dtype()))?;
        Ok((format!("{table:?}"), out))
    };
    store.keys()?.into_iter().map(describe).collect()
}

#[test]
fn the_first_format_loads_and_training_goes_on_as_in_the_job_that_saved_it() {
    if let Some(folder) = std::env::var_os("NEW_FIXTURE") {
        in_the_saved_job(Context::Cuda(0), |store| store.save(&folder));
    }
    let expected = in_the_saved_job(Context::Cpu, outcome);
    for servers in [1, 2, 3] {
        let found = job(Net::Mixed).servers(servers).run(|store, _| {
            store.load(FIXTURE)?;
            outcome(store)
        });
        assert_eq!(found[0], expected);
    }
    job(Net::Local).run(|store, _| {
        store.load(FIXTURE)?;
        step(store)?;
        let row = |key: &str| store.table(key)?.rows(&[1]);
        assert_eq!(row("sgd")?, [2.0 - 8.0 - 3.0, 3.0 - 8.0 - 3.0]);
        assert_eq!(row("add")?, [2.0 + 1.0 + 2.0, 3.0 + 1.0 + 2.0]);
        assert_eq!(row("updater")?, [2.0 + 8.0, 3.0 + 8.0]);
        let mut shards = [0i16; 4];
        store.table("shards")?.pull(&mut shards).map(|()| assert_eq!(shards, [0, 10, 20, 30]))
    });
}
