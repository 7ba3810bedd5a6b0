//! Promise 6: inputs are never written, and a buffer is the caller's again when its call returns.

use crate::harness::*;

/// Values that tell when they are dropped.
struct Watched(Vec<f32>, Signal);

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fill(f32::NAN);
        self.1.raise();
    }
}

contract!(
    #[also(local)]
    fn inputs_are_never_written(job: Job) {
        job.sync(2).run(|store, _| {
            let init = zeros(&[2000, 64]).update(Sgd::new(0.5).clip(3.0)).reduce(Reduce::Mean);
            let table = store.init("w", init.partition(Partition::Hash))?;
            let shuffled = || (0..2000).map(|place| place * 7 % 1500).collect::<Vec<u64>>();
            let (ids, values, mut out) = (shuffled(), table.ramp(1), table.ramp(0));
            table.call().push(&values).push(&values).pull(&mut out).run()?;
            table.call().push_rows(&ids, &values).pull_rows(&ids, &mut out).run()?;
            table.write_rows(&ids, &values)?;
            table.assert_same(&values, &table.ramp(1));
            assert_eq!(ids, shuffled());
            Ok(())
        });
    }

    #[also(local)]
    fn an_input_may_also_be_the_output(job: Job) {
        for job in [job.sync(1), job.sync(2)] {
            job.run(|store, _| {
                for table in
                    every_layout(store, |shape| zeros(shape).update(Sgd::new(1.0).grad_scale(-3.0)))
                {
                    let mut values = table.ramp(1);
                    table.call().pushpull_in_place(&mut values).run()?;
                    table.assert_same(&values, &table.ramp(3 * store.num_workers()));
                }
                Ok(())
            });
        }
    }

    fn an_input_is_free_when_its_push_returns_though_the_round_is_open(job: Job) {
        let overwritten = Signal::default();
        job.sync(2).run(|store, rank| {
            let table = store.init("w", sums(&[2_000_000]))?;
            let mut values = table.ramp(1);
            if rank == 1 {
                overwritten.wait();
            }
            table.push(&values)?;
            values.fill(f32::NAN);
            table.push_async(table.ramp(2))?.wait()?.fill(f32::NAN);
            overwritten.raise();
            table.assert_holds(&table.ramp(6));
            Ok(())
        });
    }

    fn an_output_is_left_alone_once_its_call_has_failed(job: Job) {
        job.sync(2).run(|store, rank| {
            let table = store.init("w", sums(&[500_000]))?;
            let mut out = table.ramp(0);
            if rank == 0 {
                fails(table.pushpull(&table.ramp(1), &mut out), ErrorKind::Deadlock, &[]);
                out.fill(0.0);
            } else {
                fails(store.barrier(), ErrorKind::Deadlock, &[]);
            }
            store.barrier()?;
            if rank == 1 {
                table.push(&table.ramp(1))?;
            }
            table.assert_holds(&table.ramp(2));
            table.assert_same(&out, &table.ramp(0));
            Ok(())
        });
    }

    fn a_dropped_handle_keeps_its_buffers_until_the_call_ends(job: Job) {
        let checked = Signal::default();
        job.sync(2).run(|store, rank| {
            let (table, freed) = (store.init("w", sums(&[500_000]))?, Signal::default());
            if rank == 1 {
                checked.wait();
            }
            let buffer = Watched(table.ramp(1), freed.clone());
            drop(table.start(buffer, |call, buffer| call.pushpull_in_place(&mut buffer.0))?);
            if rank == 0 {
                pause();
                assert!(!freed.is_raised());
                checked.raise();
            }
            freed.wait();
            table.assert_holds(&table.ramp(2));
            Ok(())
        });
    }

    #[also(local)]
    fn async_calls_on_several_tables_finish_without_being_awaited(job: Job) {
        job.sync(2).run(|store, _| {
            let tables = [store.init(0, zeros(&[3]))?, store.init(1, zeros(&[400_000]))?];
            let pending = store.start(tables.each_ref().map(|table| table.ramp(1)), |buffers| {
                let pairs = tables.iter().zip(buffers);
                pairs.map(|(table, values)| table.call().pushpull_in_place(values)).collect()
            })?;
            wait_until(|| pending.is_done());
            for (table, out) in tables.iter().zip(pending.wait()?) {
                table.assert_same(&out, &table.ramp(store.num_workers()));
            }
            Ok(())
        });
    }
);
