//! Promise 12: answers do not depend on the transport, or on the number of servers or threads.

use std::time::Duration;

use crate::harness::*;

const UNIFORM: Fill = Fill::Uniform { low: -1.0, high: 1.0, seed: 1 };
const NORMAL: Fill = Fill::Normal { mean: 0.0, std: 1.0, seed: 2 };

/// Trains on gradients whose sum depends on its order, pushing each after a random delay.
fn train(job: Job, optimizer: Optimizer, partition: &Partition<'_>) -> Vec<f32> {
    let mut results = job.sync(4).with(|config| config.deterministic(true)).run(|store, rank| {
        let init = zeros(&[1001, 67]).fill(NORMAL).update(optimizer).partition(partition.clone());
        let (table, mut random) = (store.init("w", init)?, fastrand::Rng::with_seed(rank.into()));
        for step in 0..6 {
            let mut gradient = || (0..1001 * 67).map(|_| random.f32() * 7.0 - 3.5).collect();
            let (first, second): (Vec<f32>, Vec<f32>) = (gradient(), gradient());
            let ids: Vec<usize> = (0..1001).map(|_| random.usize(..1001)).collect();
            std::thread::sleep(Duration::from_micros(fastrand::u64(..3000)));
            match (step + rank * (step / 2)) % 2 {
                0 => table.call().push(&first).push(&second).run()?,
                _ => table.call().push_rows(&ids, &first).push_rows(&ids, &second).run()?,
            }
        }
        table.values()
    });
    results.remove(0)
}

contract!(
    fn initial_values_are_those_of_a_local_store_on_any_number_of_servers(job: Job) {
        let local = create(Kind::Local, &Config::default()).unwrap();
        for (fill, servers, lanes) in [(UNIFORM, 1, 1), (UNIFORM, 3, 1), (NORMAL, 2, 3)] {
            let init = |shape: &[usize]| zeros(shape).fill(fill);
            job.servers(servers).lanes(lanes).run(|store, _| {
                for table in every_layout(store, init) {
                    let key = format!("{fill:?} {:?}", table.shape());
                    let expected = local.init(key, init(table.shape()).exist_ok(true))?.values()?;
                    assert_ne!(expected[0], expected[1]);
                    table.assert_holds(&expected);
                }
                Ok(())
            });
        }
    }

    /// The seeds are those that the docs' formula gives with Python's `hashlib`.
    #[also(local)]
    fn a_random_fill_without_a_seed_takes_one_from_its_key(job: Job) {
        let seeds: [(Key, u64); 3] = [
            ("users".into(), 0xf9fd21624f8be2c8),
            (3.into(), 0x5c3c2c041ebc8cc5),
            ("3".into(), 0xe0b92965700858e6),
        ];
        job.run(|store, _| {
            let init = || zeros(&[50, 4]).partition(Partition::Hash);
            let values = |key: &Key, init| {
                let values = store.init(key, init)?.values()?;
                store.delete(key).map(|()| values)
            };
            for (key, seed) in seeds.clone() {
                let uniform = init().fill(Fill::Uniform { low: -1.0, high: 2.0, seed });
                assert_eq!(values(&key, init().uniform(-1.0, 2.0))?, values(&0.into(), uniform)?);
                let normal = init().fill(Fill::Normal { mean: 1.0, std: 2.0, seed });
                assert_eq!(values(&key, init().normal(1.0, 2.0))?, values(&0.into(), normal)?);
                let seeded =
                    init().normal(1.0, 2.0).fill(Fill::Uniform { low: -1.0, high: 1.0, seed: 0 });
                assert_eq!(
                    values(&key, seeded)?[196..],
                    [0.39933985, -0.5030487, 0.72058696, -0.51698]
                );
            }
            Ok(())
        });
    }

    fn deterministic_training_repeats_bit_for_bit(job: Job) {
        let optimizers = [Adam::new(0.1).into(), Adagrad::new(0.1).rowwise(true).into()];
        for optimizer in optimizers {
            // TCP is the one transport that every machine has.
            let mut reference = job.servers(1);
            reference.net = Net::Tcp;
            let expected = train(reference, optimizer, &Partition::Auto);
            assert!(train(job.servers(3), optimizer, &Partition::Hash) == expected);
            assert!(train(job.lanes(2), optimizer, &Partition::Range) == expected);
        }
    }

    fn a_deterministic_round_is_summed_in_the_order_of_ranks(job: Job) {
        let pushes = [1e8f32, 3.0, -1e8, 1.0];
        let in_rank_order = pushes.iter().sum::<f32>();
        job.sync(4).with(|config| config.deterministic(true)).run(|store, rank| {
            let table = store.init("w", zeros(&[1]))?;
            for arrivals in [[3, 2, 1, 0], [0, 2, 1, 3], [2, 0, 3, 1], [1, 3, 0, 2]] {
                for turn in arrivals {
                    if rank == turn {
                        table.push(&[pushes[rank as usize]])?;
                    }
                    store.barrier()?;
                }
                assert_eq!(table.values()?, [in_rank_order]);
            }
            Ok(())
        });
    }
);
