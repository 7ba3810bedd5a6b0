//! Promise 4: a row has one home and one writer. No update is lost, and none is seen by half.

use crate::harness::*;

/// Rows that do not divide a chunk or a page, and the widest that change whole: 256 KiB.
const SHAPES: [[usize; 2]; 3] = [[30_000, 3], [300, 1001], [4, 65_536]];

/// Reads the table, whole and by rows, until it has seen the last update.
fn watch_for_torn_rows(table: &Table, last: f32) -> Result<()> {
    let ids: Vec<usize> = (0..table.len()).rev().collect();
    loop {
        let reads = [table.values()?, table.rows(&ids)?];
        for row in reads.iter().flat_map(|read| read.chunks(table.width())) {
            assert!(row.iter().all(|&value| value == row[0]), "a torn row in {table:?}");
        }
        if reads[1].iter().all(|&value| value == last) {
            return Ok(());
        }
    }
}

contract!(
    fn every_worker_reads_the_same_bytes(job: Job) {
        job.sync(2).servers(3).run(|store, rank| {
            for table in every_layout(store, zeros) {
                let ours: Vec<usize> = (rank as usize..table.len()).step_by(2).collect();
                table.write_rows(&ours, &table.pick(&table.ramp(1), &ours))?;
                store.barrier()?;
                table.assert_holds(&table.ramp(1));
            }
            Ok(())
        });
    }

    #[also(local)]
    fn concurrent_updates_are_never_lost(job: Job) {
        job.asynchronous(3).lanes(2).run(|store, _| {
            let table = store.init("w", sums(&[1500, 100]).partition(Partition::Hash))?;
            let (ids, values): (Vec<usize>, _) = ((0..1500).collect(), table.ramp(1));
            side_by_side(0..4, |thread| {
                for _ in 0..25 {
                    match thread % 2 {
                        0 => table.push(&values).unwrap(),
                        _ => table.push_rows(&ids, &values).unwrap(),
                    }
                }
            });
            store.barrier()?;
            table.assert_holds(&table.ramp(100 * store.num_workers()));
            Ok(())
        });
    }

    fn concurrent_updates_of_rows_that_change_in_pieces_are_never_lost(job: Job) {
        job.asynchronous(2).run(|store, _| {
            let table = store.init("w", sums(&[2, 300_000]))?;
            let values = table.ramp(1);
            for _ in 0..10 {
                table.push(&values)?;
                table.push_rows(&[0, 1], &values)?;
            }
            store.barrier()?;
            table.assert_holds(&table.ramp(40));
            Ok(())
        });
    }

    fn no_reader_sees_half_of_a_push_or_a_write(job: Job) {
        job.asynchronous(3).run(|store, rank| {
            for (key, shape) in (0..).zip(SHAPES) {
                let table = store.init(key, sums(&shape))?;
                if rank < 2 {
                    watch_for_torn_rows(&table, 120.0)?;
                    continue;
                }
                let ids: Vec<usize> = (0..table.len()).collect();
                let all = |value: u8| vec![f32::from(value); shape[0] * shape[1]];
                for step in 1..=40 {
                    table.push(&all(1))?;
                    table.push_rows(&ids, &all(1))?;
                    table.write(&all(3 * step))?;
                }
            }
            Ok(())
        });
    }

    fn no_reader_sees_half_of_a_round(job: Job) {
        let cluster = job.sync(2).start();
        let guests = [cluster.guest(0), cluster.guest(1)];
        cluster.run(|store, rank| {
            for (key, shape) in (0..).zip(SHAPES) {
                let (table, ones) =
                    (store.init(key, sums(&shape))?, vec![1f32; shape[0] * shape[1]]);
                let results = side_by_side([true, false], |pushes| match pushes {
                    true => (0..60).try_for_each(|_| table.push(&ones)),
                    false => watch_for_torn_rows(&guests[rank as usize].table(key)?, 120.0),
                });
                results.into_iter().collect::<Result<()>>()?;
            }
            Ok(())
        });
    }
);
