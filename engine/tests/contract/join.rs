//! `join`: a worker that has run out of data counts as an empty push.

use crate::harness::*;

contract!(
    fn a_joined_worker_counts_as_an_empty_push_and_then_all_go_on(job: Job) {
        for ordered in [false, true] {
            job.sync(3).with(|config| config.deterministic(ordered)).run(|store, rank| {
                let rows = store.init("rows", sums(&[6, 1]).partition(Partition::Range))?;
                let dense = store.init("dense", sums(&[600, 300]).partition(Partition::Hash))?;
                let mut total = 0;
                for counts in [[1, 5, 3], [4, 0, 2]] {
                    for done in 1..=counts[rank as usize] {
                        rows.push_rows(&[0, 5], &[1.0f32, 1.0])?;
                        dense.push(&dense.ramp(1))?;
                        let pushed: u32 = counts.map(|count| count.min(done)).iter().sum();
                        assert_eq!(rows.rows(&[0, 5])?, [(total + pushed) as f32; 2]);
                    }
                    store.join()?;
                    total += counts.iter().sum::<u32>();
                    dense.assert_holds(&dense.ramp(total));
                    store.barrier()?;
                }
                // The rounds are level again, or this would fail.
                store.delete("rows")
            });
        }
    }

    fn a_joined_worker_follows_the_others_optimizer_and_counts_in_a_mean(job: Job) {
        job.sync(2).run(|store, rank| {
            let table = store.init("w", zeros(&[1]).update(Sgd::new(1.0)).reduce(Reduce::Mean))?;
            if rank == 1 {
                table.set_optimizer(Sgd::new(4.0))?;
                table.push(&[1.0f32])?;
            }
            store.join()?;
            assert_eq!(table.values()?, [-2.0]);
            table.push(&[1.0f32])?;
            assert_eq!(table.values()?, [-6.0]);
            Ok(())
        });
    }

    fn a_joined_worker_takes_over_the_optimizer_for_later_tables(job: Job) {
        job.sync(2).run(|store, rank| {
            for step in 0..=rank {
                store.set_optimizer(Sgd::new(1.0 + f64::from(step)))?;
            }
            store.join()?;
            let table = store.init("later", zeros(&[1]))?;
            table.push(&[1.0f32])?;
            assert_eq!(table.values()?, [-4.0]);
            Ok(())
        });
    }

    fn a_join_outlasts_the_timeout_and_the_pulls_that_need_it(job: Job) {
        let timeout = std::time::Duration::from_secs(3);
        job.sync(2).with(|config| config.timeout(timeout)).run(|store, rank| {
            let tables = [store.init(0, sums(&[1]))?, store.init(1, sums(&[1]))?];
            if rank == 1 {
                std::thread::sleep(timeout + timeout / 4);
            }
            // Each waits for a round that only the other's join completes.
            let pending = tables[rank as usize].pushpull_async(vec![1.0f32]);
            if rank == 0 {
                drop(pending);
                return store.join();
            }
            store.join()?;
            assert_eq!(pending?.wait()?, [1.0]);
            Ok(())
        });
    }

    fn a_join_that_fails_can_be_made_again_and_takes_no_push_meanwhile(job: Job) {
        job.sync(2).run(|store, rank| {
            let table = store.init("w", sums(&[1]))?;
            if rank == 0 {
                fails(store.join(), ErrorKind::Disagreement, &["join", "barrier"]);
                fails(table.push(&[1.0f32]), ErrorKind::Invalid, &["has called join"]);
            } else {
                fails(store.barrier(), ErrorKind::Disagreement, &["join", "barrier"]);
                table.push(&[1.0f32])?;
            }
            store.join()?;
            table.push(&[1.0f32])?;
            assert_eq!(table.values()?, [3.0]);
            Ok(())
        });
    }

    #[also(local)]
    fn where_each_push_is_a_round_a_join_is_a_barrier(job: Job) {
        job.asynchronous(2).run(|store, _| {
            let table = store.init("w", sums(&[1]))?;
            table.push(&[1.0f32])?;
            store.join()?;
            assert_eq!(table.values()?, [store.num_workers() as f32]);
            Ok(())
        });
    }
);
