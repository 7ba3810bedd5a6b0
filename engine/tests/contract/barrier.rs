//! Promise 3: after a barrier, every earlier write and complete round is visible to all.

use crate::harness::*;

contract!(
    fn rows_written_on_one_transport_are_never_stale_on_the_other(job: Job) {
        job.asynchronous(2).run(|store, rank| {
            let table = store.init("w", zeros(&[4096, 32]).partition(Partition::Range))?;
            let ids =
                |writer: u32, step: usize| [0, 4000].map(|at| at + step % 4 * 2 + writer as usize);
            for step in 1..=2000 {
                table.write_rows(&ids(rank, step), &[step as f32; 64])?;
                store.barrier()?;
                assert_eq!(table.rows(&ids(1 - rank, step))?, [step as f32; 64]);
            }
            Ok(())
        });
    }

    fn pushes_and_writes_that_nobody_awaited_are_visible_after_it(job: Job) {
        job.asynchronous(2).run(|store, rank| {
            for table in every_layout(store, sums) {
                if rank == 0 {
                    table.write_async(table.ramp(1))?;
                }
                store.barrier()?;
                table.push_async(table.ramp(2 << rank))?;
                store.barrier()?;
                table.assert_holds(&table.ramp(7));
            }
            Ok(())
        });
    }

    fn a_complete_round_is_visible_even_to_a_guest(job: Job) {
        let cluster = job.sync(2).start();
        let guests = [cluster.guest(1), cluster.guest(0)];
        cluster.run(|store, rank| {
            let table = store.init("w", sums(&[300_000]))?;
            let seen = guests[rank as usize].table("w")?;
            for round in 1..=10 {
                table.push_async(table.ramp(1))?;
                table.pull_async(table.ramp(0))?;
                table.push_async(table.ramp(1))?;
                store.barrier()?;
                seen.assert_holds(&table.ramp(4 * round));
                store.barrier()?;
            }
            Ok(())
        });
    }

    fn an_open_round_stays_open_across_it(job: Job) {
        job.sync(2).run(|store, rank| {
            let table = store.init("w", sums(&[1]))?;
            if rank == 0 {
                table.push(&[1.0f32])?;
            }
            store.barrier()?;
            if rank == 1 {
                assert_eq!(table.values()?, [0.0]);
                table.push(&[2.0f32])?;
            }
            assert_eq!(table.values()?, [3.0]);
            Ok(())
        });
    }

    fn init_and_delete_are_barriers(job: Job) {
        job.asynchronous(2).run(|store, _| {
            let table = store.init("w", sums(&[500_000]))?;
            table.push_async(table.ramp(1))?;
            store.init("other", zeros(&[1]))?;
            table.assert_holds(&table.ramp(2));
            store.barrier()?;
            table.push_async(table.ramp(1))?;
            store.delete("other")?;
            table.assert_holds(&table.ramp(4));
            Ok(())
        });
    }

    fn workers_that_disagree_all_raise_and_can_go_on(job: Job) {
        job.sync(3).run(|store, rank| {
            let differs = |usual: Init<'_>, odd: Init<'_>, word| {
                let init = store.init("w", if rank == 2 { odd } else { usual });
                fails(init, ErrorKind::Disagreement, &["\"w\"", word]);
            };
            differs(zeros(&[2]), zeros(&[3]), "(2,) against (3,)");
            differs(zeros(&[2]), Init::zeros(&[2], DType::I8), "float32 against int8");
            differs(zeros(&[2]), sums(&[2]), "update rule");
            differs(zeros(&[2]), zeros(&[2]).reduce(Reduce::Mean), "reduction");
            let by = |book: &'static [u8]| zeros(&[2]).partition(Partition::Book(book.into()));
            differs(by(&[0, 1]), by(&[1, 0]), "partition");
            fails(store.init(rank, zeros(&[2])), ErrorKind::Disagreement, &["init(0)", "init(1)"]);
            store.init("w", zeros(&[2]))?;
            let mixed_up = if rank == 2 { store.barrier() } else { store.delete("w") };
            fails(mixed_up, ErrorKind::Disagreement, &["delete", "worker 2 called barrier"]);
            assert_eq!(store.keys()?, ["w".into()]);
            Ok(())
        });
    }

    fn deleting_a_table_with_an_open_round_raises_on_every_worker(job: Job) {
        job.sync(2).run(|store, rank| {
            let table = store.init("w", sums(&[1]))?;
            if rank == 0 {
                table.push(&[1.0f32])?;
            }
            fails(store.delete("w"), ErrorKind::Disagreement, &["\"w\"", "a round is open"]);
            if rank == 1 {
                table.push(&[2.0f32])?;
            }
            assert_eq!(table.values()?, [3.0]);
            store.delete("w")
        });
    }

    /// The two workers count their own pushes, which are not shared rounds.
    fn an_async_table_has_no_open_round_to_keep_it_from_deletion(job: Job) {
        job.asynchronous(2).run(|store, rank| {
            let table = store.init("w", sums(&[1]))?;
            if rank == 0 {
                table.push(&[1.0f32])?;
            }
            store.delete("w")
        });
    }
);

contract! {
    #[also(local)]
    fn inits_from_several_threads_do_not_disturb_each_other(job: Job) {
        job.run(|store, _| {
            std::thread::scope(|scope| {
                for thread in 0..3 {
                    scope.spawn(move || {
                        for key in (thread..60).step_by(3) {
                            let mut value = [0];
                            store.init(key, Init::value(&[key + 1])).unwrap().pull(&mut value).unwrap();
                            assert_eq!(value, [key + 1]);
                            store.barrier().unwrap();
                        }
                    });
                }
            });
            Ok(())
        });
    }

    fn a_wait_that_was_given_up_does_not_fail_a_later_barrier(job: Job) {
        use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

        // Once armed, the third look interrupts: by then the wait has been reported.
        let (armed, looks) = (std::sync::Arc::new(AtomicBool::new(false)), AtomicU32::new(0));
        let (switch, gave_up) = (armed.clone(), std::sync::Barrier::new(2));
        let interrupt = move || {
            std::thread::current().name() == Some("impatient") && switch.load(SeqCst) && looks.fetch_add(1, SeqCst) == 2
        };
        job.sync(2).with(|config| config.interrupt(interrupt)).run(|store, rank| {
            let table = store.init(0, Init::value(&[0]))?;
            if rank == 0 {
                table.push(&[1])?;
                armed.store(true, SeqCst);
                let pull = std::thread::Builder::new().name("impatient".into()).spawn({
                    let table = table.clone();
                    move || table.pull(&mut [0])
                });
                assert_eq!(pull.unwrap().join().unwrap().unwrap_err().kind(), ErrorKind::Interrupted);
            }
            gave_up.wait();
            // Time for the coordinator to hear, and then for worker 1 to arrive first.
            std::thread::sleep(std::time::Duration::from_millis(if rank == 0 { 1200 } else { 1000 }));
            store.barrier()?;
            if rank == 1 { table.push(&[1]) } else { Ok(()) }
        });
    }

    fn barriers_that_each_wait_for_the_others_round_both_fail(job: Job) {
        let failed = std::sync::Barrier::new(2);
        job.sync(2).run(|store, rank| {
            let tables = [store.init(0, Init::value(&[0]))?, store.init(1, Init::value(&[0]))?];
            let (mine, theirs) = (&tables[rank as usize], &tables[1 - rank as usize]);
            mine.push(&[1])?;
            mine.push(&[1])?;
            let third = mine.push_async(vec![1])?;
            assert_eq!(store.barrier().unwrap_err().kind(), ErrorKind::Deadlock);
            assert_eq!(third.wait().unwrap_err().kind(), ErrorKind::Deadlock);
            failed.wait();
            theirs.push(&[1])?;
            theirs.push(&[1])
        });
    }
}
