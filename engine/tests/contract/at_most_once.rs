//! Promise 10: a push is applied at most once, and no failure goes unreported.

use crate::harness::*;
use crate::process::{Process, SHAPE};

/// Adds, but fails on a negative push and panics on an infinite one.
fn picky(job: Job) -> Job {
    job.with(|config| {
        config.updater("picky", |rows| {
            let first = rows.pushed.as_slice::<f32>().unwrap()[0];
            add_scaled(rows, 1.0)?;
            assert!(first.is_finite(), "it diverged");
            if first < 0.0 { Err("it is negative".into()) } else { Ok(()) }
        })
    })
}

fn picky_table(store: &Store) -> Result<Table> {
    store.init("w", zeros(&[2]).update(Update::named("picky")).partition(Partition::Range))
}

contract!(
    fn every_push_is_applied_once_when_close_returns(job: Job) {
        let cluster = job.asynchronous(2).start();
        let tables = side_by_side([cluster.worker(0), cluster.worker(1)], |store| {
            (store.init("w", sums(&[500_000])).unwrap(), store)
        });
        let [(pushed, leaving), (seen, _)] = &tables[..] else { unreachable!() };
        (0..20).for_each(|_| drop(pushed.push_async(pushed.ramp(1)).unwrap()));
        leaving.close().unwrap();
        seen.assert_holds(&seen.ramp(20));
    }

    fn close_waits_for_the_rounds_that_it_pushed_to(job: Job) {
        let closed = Signal::default();
        job.sync(2).run(|store, rank| {
            let table = store.init("w", sums(&[1]))?;
            if rank == 0 {
                table.push(&[1.0f32])?;
                return store.close().map(|()| closed.raise());
            }
            pause();
            assert!(!closed.is_raised());
            assert_eq!(table.pushpull_async(vec![2.0f32])?.wait()?, [3.0]);
            Ok(())
        });
    }

    fn a_pull_of_any_rows_vouches_for_all_earlier_pushes(job: Job) {
        let cluster = job.start();
        let guest = cluster.guest(0);
        cluster.run(|store, _| {
            let (table, seen) = (store.init("w", sums(&[500_000]))?, guest.table("w")?);
            for round in 1..=20 {
                table.push_async(table.ramp(1))?;
                table.rows(if round % 2 == 0 { &[0] } else { &[] })?;
                assert_eq!(seen.rows(&[499_999])?, table.ramp(round)[499_999..]);
            }
            Ok(())
        });
    }

    fn a_push_cut_short_by_a_death_leaves_whole_rows(job: Job) {
        let job = job.asynchronous(2);
        let cluster = job.start();
        let (victim, store) =
            (Process::worker(&job, &cluster.root, Kind::DistAsync), cluster.worker(0));
        let table = store.init("w", sums(&SHAPE)).unwrap();
        wait_until(|| table.rows(&[0]).unwrap()[0] >= 3.0);
        victim.kill();
        fails(store.barrier(), ErrorKind::PeerLost, &["worker 1"]);
        table.push(&vec![0.5f32; SHAPE[0] * SHAPE[1]]).unwrap();
        for row in table.values().unwrap().chunks(SHAPE[1]) {
            assert!(row[0].fract() == 0.5 && row.iter().all(|&value| value == row[0]));
        }
        store.close().unwrap();
        cluster.finish();
    }

    #[also(local)]
    fn a_failed_update_raises_once_on_the_next_call_on_that_table(job: Job) {
        for job in [job.sync(1), job.sync(2)] {
            picky(job).run(|store, _| {
                let (table, other) = (picky_table(store)?, store.init("other", zeros(&[1]))?);
                for (bad, why) in [(-1.0, "it is negative"), (f32::INFINITY, "it diverged")] {
                    table.push(&[bad; 2])?;
                    other.pushpull(&[1.0f32], &mut [0.0f32])?;
                    fails(table.values(), ErrorKind::Server, &["\"w\"", why]);
                    assert_eq!(table.values()?, [0.0; 2]);
                }
                table.push(&[1.0f32; 2])?;
                assert_eq!(table.values()?, [store.num_workers() as f32; 2]);
                Ok(())
            });
        }
    }

    #[also(local)]
    fn a_push_that_raises_an_earlier_failure_is_not_applied(job: Job) {
        picky(job).run(|store, _| {
            let table = picky_table(store)?;
            table.push(&[-1.0f32; 2])?;
            store.barrier()?;
            fails(table.push(&[1.0f32; 2]), ErrorKind::Server, &["it is negative"]);
            assert_eq!(table.values()?, [0.0; 2]);
            Ok(())
        });
    }

    #[also(local)]
    fn the_failure_of_a_dropped_handle_raises_on_the_next_call(job: Job) {
        picky(job).run(|store, _| {
            let table = picky_table(store)?;
            let finished = table.pushpull_async(vec![-1.0f32; 2])?;
            wait_until(|| finished.is_done());
            drop(finished);
            fails(table.values(), ErrorKind::Server, &["\"w\"", "it is negative"]);
            for _ in 0..200 {
                drop(table.pushpull_async(vec![-1.0f32; 2])?);
                fails(table.values(), ErrorKind::Server, &["\"w\"", "it is negative"]);
            }
            table.values()
        });
    }

    #[also(local)]
    fn close_raises_a_failure_that_no_call_has(job: Job) {
        picky(job).run(|store, _| {
            picky_table(store)?.push(&[-1.0f32; 2])?;
            fails(store.close(), ErrorKind::Server, &["\"w\"", "it is negative"]);
            Ok(())
        });
    }
);

contract! {
    #[also(local)]
    fn a_list_of_pulls_forgets_no_tables_failure(job: Job) {
        job.with(|config| config.updater("bad", |_| Err("no".into()))).run(|store, _| {
            let init = |key| store.init(key, Init::value(&[0]).update(Update::named("bad")));
            let (first, second) = (init(0)?, init(1)?);
            store.run([first.call().push(&[1]), second.call().push(&[1])])?;
            assert!(store.run([first.call().pull(&mut [0]), second.call().pull(&mut [0])]).is_err());
            let again = [first.pull(&mut [0]), second.pull(&mut [0])];
            assert_eq!(again.iter().filter(|pull| pull.is_err()).count(), 1);
            Ok(())
        });
    }

    fn a_servers_failure_leaves_sync_workers_in_the_same_round(job: Job) {
        let assign_all_but_two = |mut rows: Rows<'_>| -> UpdaterResult {
            let pushed = rows.pushed.as_slice::<i32>().filter(|pushed| *pushed != [2]).ok_or("two")?;
            rows.stored.as_mut_slice().ok_or("not int32")?.copy_from_slice(pushed);
            Ok(())
        };
        job.sync(2).with(|config| config.updater("picky", assign_all_but_two)).run(|store, rank| {
            let table = store.init(0, Init::value(&[0]).update(Update::named("picky")))?;
            table.push(&[1])?;
            // Worker 0 hears of the failure in a pull, and worker 1 in its next push.
            if rank == 0 {
                assert!(table.pull(&mut [0]).is_err());
            }
            store.barrier()?;
            store.barrier()?;
            assert_eq!(table.push(&[10]).is_err(), rank == 1);
            let mut value = [0];
            table.pull(&mut value)?;
            assert_eq!(value, [20]);
            Ok(())
        });
    }
}
