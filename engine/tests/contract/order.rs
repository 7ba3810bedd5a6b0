//! Promise 1: one worker's operations on one table take effect in the order of the calls.

use std::sync::{Arc, Mutex};

use crate::harness::*;

contract!(
    #[also(local)]
    fn blocking_calls_take_effect_in_order(job: Job) {
        job.run(|store, _| {
            for table in every_layout(store, sums) {
                table.push(&table.ramp(1))?;
                table.write(&table.ramp(2))?;
                table.push(&table.ramp(4))?;
                table.assert_holds(&table.ramp(6));
            }
            Ok(())
        });
    }

    #[also(local)]
    fn async_calls_take_effect_in_order_however_they_are_awaited(job: Job) {
        job.run(|store, _| {
            for table in every_layout(store, sums) {
                table.push_async(table.ramp(1))?;
                let first = table.pull_async(table.ramp(0))?;
                table.write_async(table.ramp(2))?;
                let second = table.pushpull_async(table.ramp(4))?;
                table.push(&table.ramp(8))?;
                table.assert_holds(&table.ramp(14));
                table.assert_same(&second.wait()?, &table.ramp(6));
                table.assert_same(&first.wait()?, &table.ramp(1));
            }
            Ok(())
        });
    }

    fn a_pull_neither_sees_nor_delays_a_later_push(job: Job) {
        let turn = std::sync::Barrier::new(2);
        job.sync(2).run(|store, rank| {
            for table in every_layout(store, sums) {
                // Worker 1 begins only when all three calls of worker 0 have returned.
                if rank == 1 {
                    turn.wait();
                }
                table.push(&table.ramp(1))?;
                let between = table.pull_async(table.ramp(0))?;
                table.push(&table.ramp(10))?;
                if rank == 0 {
                    turn.wait();
                }
                table.assert_holds(&table.ramp(22));
                table.assert_same(&between.wait()?, &table.ramp(2));
            }
            Ok(())
        });
    }

    fn a_write_lands_between_the_rounds_around_it(job: Job) {
        job.sync(2).run(|store, rank| {
            for table in every_layout(store, sums) {
                table.push(&table.ramp(1))?;
                if rank == 0 {
                    table.write_async(table.ramp(100))?;
                }
                table.push(&table.ramp(5))?;
                table.assert_holds(&table.ramp(110));
            }
            Ok(())
        });
    }

    #[also(local)]
    fn priority_never_reorders_within_a_table(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", zeros(&[100_000]))?;
            let (first, second, mut between) = (table.ramp(1), table.ramp(2), table.ramp(0));
            store.run([
                table.call().push(&first).priority(-1),
                table.call().pull(&mut between),
                table.call().push(&second).priority(1),
            ])?;
            table.assert_same(&between, &first);
            table.assert_holds(&second);
            Ok(())
        });
    }

    #[also(local)]
    fn the_table_of_higher_priority_goes_first(job: Job) {
        let updated = Arc::new(Mutex::new(Vec::new()));
        let log = updated.clone();
        let note = move |rows: Rows<'_>| {
            log.lock().unwrap().push(rows.key.clone());
            Ok(())
        };
        job.servers(1).with(|config| config.updater("note", note)).run(|store, _| {
            let init = zeros(&[1000, 100]).update(Update::named("note"));
            let (late, urgent) = (store.init("late", init.clone())?, store.init("urgent", init)?);
            let values = late.ramp(1);
            store.run([late.call().push(&values), urgent.call().push(&values).priority(1)])
        });
        assert_eq!(updated.lock().unwrap()[0], "urgent".into());
    }

    #[also(local)]
    fn threads_that_share_a_store_each_keep_their_order(job: Job) {
        job.sync(2).lanes(2).run(|store, _| {
            let tables = (0..6).map(|key| store.init(key, sums(&[10usize.pow(key)])));
            side_by_side(tables.collect::<Result<Vec<_>>>()?, |table| {
                for round in 1..=50 {
                    match round % 2 {
                        0 => table.push(&table.ramp(1)).unwrap(),
                        _ => drop(table.push_async(table.ramp(1)).unwrap()),
                    }
                    table.assert_holds(&table.ramp(round * store.num_workers()));
                }
            });
            Ok(())
        });
    }
);

contract! {
    #[also(local)]
    fn a_higher_priority_goes_first_between_tables(job: Job) {
        let applied = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let log = applied.clone();
        let note = move |rows: Rows<'_>| -> UpdaterResult {
            log.lock().unwrap().push(rows.key.clone());
            Ok(())
        };
        job.servers(1).with(|config| config.updater("note", note)).run(|store, _| {
            let init = |key| store.init(key, Init::value(&[0]).update(Update::named("note")));
            let tables = [(init(0)?, -1), (init(1)?, 5), (init(2)?, 0)];
            store.run(tables.iter().map(|(table, priority)| table.call().push(&[1]).priority(*priority)))
        });
        assert_eq!(*applied.lock().unwrap(), [1, 2, 0].map(Key::from));
    }
}
