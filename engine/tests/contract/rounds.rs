//! Promise 2: in sync mode, round *n* is the sum of each worker's *n*th push, applied once.

use std::sync::{Arc, Mutex};

use crate::harness::*;

const NO_IDS: &[usize] = &[];
const NO_VALUES: &[f32] = &[];

contract!(
    fn a_round_is_the_sum_of_one_push_from_each_worker(job: Job) {
        job.sync(3).lanes(2).run(|store, rank| {
            for table in every_layout(store, zeros) {
                table.push(&table.ramp(1 << rank))?;
                table.assert_holds(&table.ramp(7));
            }
            Ok(())
        });
    }

    fn two_pushes_without_a_pull_make_two_rounds(job: Job) {
        let rounds = Arc::new(Mutex::new(Vec::new()));
        let log = rounds.clone();
        let note = move |rows: Rows<'_>| {
            log.lock().unwrap().extend_from_slice(rows.pushed.as_slice::<f32>().unwrap());
            Ok(())
        };
        let ahead = Signal::default();
        job.sync(2).with(|config| config.updater("note", note)).run(|store, rank| {
            let table = store.init("w", zeros(&[1]).update(Update::named("note")))?;
            // At first worker 0 is two rounds ahead, and from then on the two race.
            if rank == 1 {
                ahead.wait();
            }
            for _ in 0..200 {
                table.push(&[1.0f32])?;
                table.push(&[2.0f32])?;
                ahead.raise();
            }
            Ok(())
        });
        assert_eq!(*rounds.lock().unwrap(), [2.0, 4.0].repeat(200));
    }

    fn a_pull_and_a_write_wait_for_the_rounds_that_their_worker_pushed(job: Job) {
        let waited = Signal::default();
        job.sync(2).run(|store, rank| {
            let (pulled, written) = (store.init(0, sums(&[1]))?, store.init(1, sums(&[1]))?);
            if rank == 1 {
                waited.wait();
                assert_eq!(pulled.values()?, [0.0], "it has pushed to no round, and sees none");
            }
            pulled.push(&[1.0f32])?;
            written.push(&[1.0f32])?;
            if rank == 0 {
                let pull = pulled.pull_async(vec![0.0f32])?;
                let write = written.write_async(vec![7.0f32])?;
                pause();
                assert!(!pull.is_done() && !write.is_done());
                waited.raise();
                assert_eq!(pull.wait()?, [2.0]);
                assert_eq!(written.values()?, [7.0]);
            }
            Ok(())
        });
    }

    fn a_push_of_no_rows_counts(job: Job) {
        job.sync(2).servers(3).run(|store, rank| {
            let table = store.init("w", sums(&[6, 2]).partition(Partition::Range))?;
            let expected = [&[0.0; 10][..], &[1.0, 2.0]].concat();
            match rank {
                0 => table.push_rows(NO_IDS, NO_VALUES)?,
                _ => table.push_rows(&[5], &[1.0f32, 2.0])?,
            }
            assert_eq!(table.values()?, expected);
            table.push_rows(NO_IDS, NO_VALUES)?;
            assert_eq!(table.values()?, expected);
            let mut nothing = [0.0f32; 0];
            table.pull_rows(NO_IDS, TensorMut::from(&mut nothing).with_shape(&[0, 2]).unwrap())
        });
    }

    fn dense_and_row_pushes_share_a_round(job: Job) {
        job.sync(3).run(|store, rank| {
            for table in every_layout(store, zeros) {
                let ids: Vec<usize> = (0..table.len()).rev().filter(|id| id % 3 != 1).collect();
                match rank {
                    1 => table.push(&table.ramp(1))?,
                    _ => table.push_rows(&ids, &table.pick(&table.ramp(2), &ids))?,
                }
                let rest: Vec<usize> = (1..table.len()).step_by(3).collect();
                table.assert_same(&table.rows(&ids)?, &table.pick(&table.ramp(5), &ids));
                table.assert_same(&table.rows(&rest)?, &table.pick(&table.ramp(1), &rest));
            }
            Ok(())
        });
    }

    fn workers_may_push_tables_in_different_orders(job: Job) {
        job.sync(3).run(|store, rank| {
            let tables = (0..8).map(|key| store.init(key, sums(&[7usize.pow(key)])));
            let mut tables = tables.collect::<Result<Vec<_>>>()?;
            let mut random = fastrand::Rng::with_seed(rank.into());
            for round in 1..=4 {
                random.shuffle(&mut tables);
                tables.iter().try_for_each(|table| table.push(&table.ramp(1)))?;
                random.shuffle(&mut tables);
                tables.iter().for_each(|table| table.assert_holds(&table.ramp(3 * round)));
            }
            Ok(())
        });
    }

    fn a_third_push_waits_and_holds_up_no_other_table(job: Job) {
        let waited = Signal::default();
        job.sync(2).run(|store, rank| {
            let (full, other) = (store.init(0, sums(&[1]))?, store.init(1, sums(&[500_000]))?);
            if rank == 1 {
                (0..3).for_each(|_| other.push(&other.ramp(1)).unwrap());
                waited.wait();
            }
            full.push(&[1.0f32])?;
            full.push(&[2.0f32])?;
            let third = full.push_async(vec![4.0f32])?;
            if rank == 0 {
                (0..3).try_for_each(|_| other.push(&other.ramp(1)))?;
                other.assert_holds(&other.ramp(6));
                assert!(!third.is_done());
                waited.raise();
            }
            third.wait()?;
            assert_eq!(full.values()?, [14.0]);
            Ok(())
        });
    }

    #[also(local)]
    fn in_async_and_local_mode_each_push_is_a_round(job: Job) {
        job.asynchronous(2).run(|store, rank| {
            for table in every_layout(store, zeros).filter(|_| rank == 0) {
                (1..=3).try_for_each(|scale| table.push(&table.ramp(scale)))?;
                table.assert_holds(&table.ramp(3));
            }
            Ok(())
        });
    }
);
