//! Promise 11: a fast producer blocks, and no size is limited by a ring or by 32 bits.
//!
//! What a round and the steady state allocate is counted in `allocation.rs`.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::harness::*;

/// Pushes 1 MiB 200 times to a server that is stuck, which would take in none of it.
fn blocks(job: Job, push: fn(&Table, Vec<f32>) -> Result<()>) {
    let (unstuck, pushed) = (Signal::default(), AtomicU32::new(0));
    let gate = unstuck.clone();
    let stuck = move |rows: Rows<'_>| {
        gate.wait();
        add_scaled(rows, 1.0)
    };
    job.with(|config| config.updater("stuck", stuck)).run(|store, _| {
        let table = store.init("w", zeros(&[256, 1024]).update(Update::named("stuck")))?;
        let ahead = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..200 {
                    push(&table, table.ramp(1)).unwrap();
                    pushed.fetch_add(1, SeqCst);
                }
            });
            let mut ahead = u32::MAX;
            while std::mem::replace(&mut ahead, pushed.load(SeqCst)) != ahead {
                pause();
            }
            unstuck.raise();
            ahead
        });
        assert!(ahead < 128, "the producer got {ahead} MiB ahead");
        table.assert_holds(&table.ramp(200));
        Ok(())
    });
}

contract!(
    fn a_fast_producer_blocks(job: Job) {
        blocks(job, |table, values| table.push(&values));
    }

    fn a_fast_producer_of_async_calls_blocks(job: Job) {
        blocks(job, |table, values| table.push_async(values).map(drop));
    }

    #[also(local)]
    fn a_message_may_be_far_larger_than_a_ring(job: Job) {
        job.sync(2).run(|store, _| {
            let table = store.init("w", sums(&[1_000_003, 6]))?;
            let (ids, mut values): (Vec<usize>, _) = ((0..table.len()).collect(), table.ramp(1));
            table.push_rows(&ids, &values)?;
            table.call().pushpull_in_place(&mut values).run()?;
            table.assert_same(&values, &table.ramp(2 * store.num_workers()));
            table.assert_same(&table.rows(&ids)?, &values);
            Ok(())
        });
    }
);

#[test]
#[ignore = "takes 4 GiB of memory"]
fn ids_and_offsets_go_beyond_32_bits() {
    let test = |job: Job| {
        job.sync(2).servers(1).run(|store, _| {
            let table = store.init("w", Init::zeros(&[(1 << 32) + 10], DType::U8))?;
            let mut out = [9u8; 2];
            table.push_rows(&[(1u64 << 32) + 5], &[1u8])?;
            table.pull_rows(&[5, (1u64 << 32) + 5], &mut out)?;
            assert_eq!(out, [0, 2]);
            Ok(())
        });
    };
    run_test(test, Net::Mixed);
}
