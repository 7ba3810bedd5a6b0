//! Promise 6: streams, calls in the background, and many threads.

use crate::harness::*;
use crate::rig::*;

/// Several chunks, and enough to be split over GPUs.
const LEN: usize = 270_001;

/// Runs `test` on a table of sums: on the host and on a GPU, in each job. It gets the workers' number.
fn on_sums(len: usize, test: impl Fn(&Rig, &Table, f32) -> Result<()> + Sync) {
    let rig = Rig::take();
    for job in rig.jobs() {
        job.run(|store, _| {
            rig.contexts("h3").into_iter().try_for_each(|home| {
                let table = store.init(home.to_string(), sums(&[len]).device(home))?;
                test(&rig, &table, store.num_workers() as f32)
            })
        });
    }
}

/// Queues a copy on the arrays' stream, behind enough others that it is late even on a real GPU.
fn copy_late(rig: &Rig, on: Context, to: &Array, from: &Array, delay: &[Array]) {
    let (gpu, rounds) = (rig.stream(on).unwrap(), rig.machine.stand_in().map_or(500, |_| 1));
    let idle = std::iter::repeat_n((&delay[0], &delay[1]), rounds);
    for (to, from) in idle.chain([(to, from)]) {
        // SAFETY: the arrays are on this GPU, and wait for this stream when dropped.
        unsafe { gpu.copy_from(to.span(), gpu, from.span()) }.unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_input_is_read_after_the_work_on_its_stream() {
    on_sums(1000, |rig, table, workers| {
        let (on, delay) = (rig.context("1"), rig.filled("11", 0.0, 1 << 20));
        let (inputs, late) = (rig.filled("10", 1.0, 1000), rig.floats(on, &[2.0; 1000]));
        inputs.iter().for_each(|input| input.assert_all(1.0));
        copy_late(rig, on, &inputs[0], &late, &delay);
        exchange(table, None, &inputs, &mut [])?;
        table.assert_holds(&[3.0 * workers; 1000]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_output_is_written_after_the_work_on_its_stream() {
    on_sums(1000, |rig, table, _| {
        let (on, delay) = (rig.context("1"), rig.filled("11", 0.0, 1 << 20));
        let (mut outputs, saved) = (rig.filled("10", 7.0, 1000), rig.floats(on, &[1.0; 1000]));
        copy_late(rig, on, &saved, &outputs[0], &delay);
        exchange(table, None, &[], &mut outputs)?;
        saved.assert_all(7.0);
        outputs.iter().for_each(|output| output.assert_all(0.0));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_pushpull_may_be_in_place() {
    on_sums(LEN, |rig, table, workers| {
        let mut total = 0.0;
        for names in ["1", "3", "0h2"] {
            let mut arrays = rig.filled(names, 1.0, LEN);
            arrays.iter_mut().fold(table.call(), Call::pushpull_in_place).run()?;
            total += names.len() as f32 * workers;
            arrays.iter().for_each(|array| array.assert_all(total));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn async_calls_keep_their_order_and_their_buffers_when_handles_are_dropped() {
    on_sums(70_001, |rig, table, workers| {
        let mut pulls = Vec::new();
        for _ in 0..4 {
            let (inputs, outputs) = (rig.filled("02", 1.0, 70_001), rig.filled("21", 9.0, 70_001));
            drop(table.start(inputs, |call, inputs| inputs.iter().fold(call, Call::push))?);
            pulls.push(table.start(outputs, |call, all| all.iter_mut().fold(call, Call::pull))?);
        }
        for (round, pull) in (1..).zip(pulls) {
            pull.wait()?.iter().for_each(|output| output.assert_all(2.0 * workers * round as f32));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn many_threads_share_a_store_and_its_gpus() {
    on_sums(5000, |rig, table, workers| {
        side_by_side(["01", "123", "30", "h2", "3210", "11"], |names| {
            let (inputs, mut outputs) =
                (rig.filled(names, 1.0, 5000), rig.filled(names, 0.0, 5000));
            (0..10).for_each(|_| exchange(table, None, &inputs, &mut outputs).unwrap());
            assert!(outputs.iter().all(|output| output.bytes() == outputs[0].bytes()));
        });
        table.assert_holds(&[150.0 * workers; 5000]);
        Ok(())
    });
}
