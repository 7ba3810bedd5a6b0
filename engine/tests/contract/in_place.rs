//! Tensors from `empty`, which a NIC moves by itself, keep every promise that others do.

use crate::harness::*;
use crate::process::{Process, SHAPE};

pub fn pinned(store: &Store, table: &Table, values: &[f32]) -> Result<Pinned> {
    let mut tensor = store.empty(table.shape(), DType::F32)?;
    floats(&mut tensor).copy_from_slice(values);
    Ok(tensor)
}

pub fn floats(tensor: &mut Pinned) -> &mut [f32] {
    tensor.as_mut_slice().unwrap()
}

contract! {
    #[also(local)]
    fn they_are_pushed_and_pulled_in_every_layout(job: Job) {
        job.run(|store, _| {
            for table in every_layout(store, sums) {
                let mut tensor = pinned(store, &table, &table.ramp(1))?;
                table.push(&tensor)?;
                table.call().pushpull_in_place(&mut tensor).run()?;
                table.assert_same(floats(&mut tensor), &table.ramp(2));
            }
            Ok(())
        });
    }

    fn they_are_summed_in_rounds_and_free_once_a_call_returns(job: Job) {
        job.sync(3).run(|store, rank| {
            let table = store.init("w", sums(&[2001, 67]))?;
            let mut tensor = store.empty(table.shape(), DType::F32)?;
            for round in 1..=3 {
                floats(&mut tensor).copy_from_slice(&table.ramp(rank + 1));
                table.push(&tensor)?;
                floats(&mut tensor).fill(f32::NAN);
                table.pull(&mut tensor)?;
                table.assert_same(floats(&mut tensor), &table.ramp(6 * round));
            }
            Ok(())
        });
    }

    fn a_part_of_one_is_moved_and_the_rest_left_alone(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", zeros(&[50_001]))?;
            let mut arena = store.empty(&[120_000], DType::F32)?;
            let (input, output) = floats(&mut arena).split_at_mut(60_000);
            input[3..50_004].copy_from_slice(&table.ramp(1));
            table.call().push(&input[3..50_004]).pull(&mut output[1..50_002]).run()?;
            table.assert_same(&output[1..50_002], &table.ramp(1));
            assert!(output[..1].iter().chain(&output[50_002..]).all(|&value| value == 0.0));
            Ok(())
        });
    }

    fn a_freed_and_reused_address_gives_the_new_values(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", zeros(&[70_000]))?;
            for turn in 1..=8 {
                let mut tensor = pinned(store, &table, &table.ramp(turn))?;
                table.push(&tensor)?;
                floats(&mut tensor).fill(0.0);
                table.pull(&mut tensor)?;
                table.assert_same(floats(&mut tensor), &table.ramp(turn));
                drop(tensor);
                // Plain memory of this size is mapped afresh, likely where the tensor was.
                table.push(&table.ramp(turn + 10))?;
                table.assert_holds(&table.ramp(turn + 10));
            }
            Ok(())
        });
    }

    fn no_reader_sees_half_of_a_row_while_another_worker_pushes(job: Job) {
        let done = Signal::default();
        job.asynchronous(2).run(|store, rank| {
            let table = store.init("w", sums(&[4, 16_384]))?;
            let mut tensor = pinned(store, &table, &vec![1.0; 4 * 16_384])?;
            while rank == 1 && !done.is_raised() {
                table.pushpull(&[1.0f32; 4 * 16_384][..], &mut tensor)?;
            }
            for _ in (0..30).filter(|_| rank == 0) {
                table.pull(&mut tensor)?;
                let mut rows = floats(&mut tensor).chunks(16_384);
                assert!(rows.all(|row| row.iter().all(|&value| value == row[0])));
            }
            done.raise();
            Ok(())
        });
    }

    fn a_table_that_is_deleted_under_a_reader_costs_it_only_that_call(job: Job) {
        let cluster = job.start();
        let (worker, guest) = (cluster.worker(0), cluster.guest(0));
        let kept = worker.init("kept", zeros(&[3]).fill(Fill::Constant(2.0))).unwrap();
        worker.init("w", zeros(&SHAPE)).unwrap();
        let (table, reading) = (guest.table("w").unwrap(), Signal::default());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                reading.wait();
                worker.delete("w").unwrap();
            });
            let mut tensor = guest.empty(&SHAPE, DType::F32).unwrap();
            let pulls = std::iter::repeat_with(|| table.pull(&mut tensor));
            let failure = pulls.inspect(|_| reading.raise()).find(Result::is_err).unwrap();
            fails(failure, ErrorKind::UnknownKey, &["deleted"]);
        });
        guest.table(kept.key().clone()).unwrap().assert_holds(&[2.0; 3]);
        [guest, worker].iter().for_each(|store| store.close().unwrap());
        cluster.finish();
    }

    fn a_server_that_is_killed_mid_transfer_is_named(job: Job) {
        let job = job.asynchronous(2);
        let first = Process::server(&job, "127.0.0.1:0", 0);
        let mut second = Some(Process::server(&job, &first.address, 1));
        let cluster = job.at(&first.address);
        let (stores, moving) = ([0, 1].map(|rank| cluster.worker(rank)), Signal::default());
        let tables = side_by_side(&stores, |store| store.init("w", zeros(&SHAPE)).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                moving.wait();
                second.take().map(Process::kill)
            });
            side_by_side(stores.iter().zip(&tables), |(store, table)| {
                let mut tensor = store.empty(&SHAPE, DType::F32).unwrap();
                let steps = std::iter::repeat_with(|| table.call().pushpull_in_place(&mut tensor).run());
                let failure = steps.inspect(|_| moving.raise()).find(Result::is_err).unwrap();
                fails(failure, ErrorKind::PeerLost, &["server 1"]);
            });
        });
    }
}
