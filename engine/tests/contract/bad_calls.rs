//! Promise 8: a bad call raises on the caller, names what is wrong, and changes nothing.

use ErrorKind::{Invalid, RowId, Shape, UnknownKey};

use crate::harness::*;

/// Has only worker 0 make the `bad` calls on a 4 by 2 table, and sees that they left no trace.
fn leaves_no_trace(job: Job, bad: fn(&Store, &Table)) {
    job.sync(2).run(|store, rank| {
        let table = store.init("emb", sums(&[4, 2]).partition(Partition::Range))?;
        if rank == 0 {
            bad(store, &table);
        }
        table.assert_holds(&[0.0; 8]);
        table.push(&table.ramp(1))?;
        table.assert_holds(&table.ramp(store.num_workers()));
        assert_eq!(store.keys()?, ["emb".into()]);
        Ok(())
    });
}

contract!(
    #[also(local)]
    fn an_unknown_key_is_refused(job: Job) {
        leaves_no_trace(job, |store, _| {
            fails(store.table("emd"), UnknownKey, &["\"emd\""]);
            fails(store.delete(17), UnknownKey, &["17"]);
        });
    }

    #[also(local)]
    fn a_wrong_shape_is_refused(job: Job) {
        leaves_no_trace(job, |_, table| {
            let transposed = Tensor::from(&[1.0f32; 8]).with_shape(&[2, 4]).unwrap();
            fails(table.push(transposed), Shape, &["push to \"emb\"", "(2, 4)", "(4, 2)"]);
            fails(table.write(&[1.0f32; 7]), Shape, &["write to \"emb\"", "7 elements"]);
            fails(table.pull(&mut [0.0f32; 9]), Shape, &["pull from \"emb\"", "9 elements"]);
            fails(table.push_rows(&[0, 1], &[1.0f32; 2]), Shape, &["\"emb\"", "(2, 2)"]);
            fails(table.push_async(vec![1.0f32]), Shape, &["\"emb\"", "(4, 2)"]);
        });
    }

    #[also(local)]
    fn a_wrong_dtype_is_refused(job: Job) {
        leaves_no_trace(job, |_, table| {
            fails(table.push(&[1.0f64; 8]), ErrorKind::DType, &["\"emb\"", "float64", "float32"]);
            fails(table.pull(&mut [0i32; 8]), ErrorKind::DType, &["\"emb\"", "int32"]);
        });
    }

    #[also(local)]
    fn an_id_out_of_range_is_refused(job: Job) {
        leaves_no_trace(job, |_, table| {
            let (values, mut out) = ([1.0f32; 4], [7.0f32; 4]);
            fails(table.push_rows(&[0, 4], &values), RowId, &["\"emb\"", "id 4", "4 rows"]);
            fails(table.write_rows(&[0, -1], &values), RowId, &["\"emb\"", "id -1"]);
            fails(table.pull_rows(&[0, 1u64 << 32], &mut out), RowId, &["\"emb\"", "4294967296"]);
            assert_eq!(out, [7.0; 4]);
        });
    }

    #[also(local)]
    fn one_bad_part_stops_the_whole_call(job: Job) {
        leaves_no_trace(job, |store, table| {
            let (good, short) = ([1.0f32; 8], [1.0f32; 2]);
            fails(table.pushpull(&good, &mut [0.0f32; 2]), Shape, &["\"emb\""]);
            fails(table.call().push(&good).push(&short).run(), Shape, &["\"emb\""]);
            fails(table.call().push(&good).push_rows(&[0], &short).run(), Invalid, &["\"emb\""]);
            fails(table.call().push(&good).write(&good).run(), Invalid, &["\"emb\""]);
            fails(store.run([table.call().push(&good), table.call().push(&short)]), Shape, &[]);
        });
    }

    #[also(local)]
    fn a_table_or_a_rule_that_cannot_exist_is_refused(job: Job) {
        leaves_no_trace(job, |store, table| {
            let integers = Init::zeros(&[2], DType::I32);
            fails(store.init("x", integers.update(Sgd::new(0.1))), ErrorKind::DType, &["int32"]);
            fails(
                store.init("x", Init::value(&[1u8; 3]).shape(&[2, 2])),
                Shape,
                &["\"x\"", "(2, 2)"],
            );
            fails(store.init("x", zeros(&[1 << 40, 1 << 40])), Shape, &["too large"]);
            fails(table.set_optimizer(Sgd::new(-0.1)), Invalid, &["\"emb\"", "lr", "-0.1"]);
            fails(store.set_optimizer(Adam::new(0.1).betas(0.9, 1.0)), Invalid, &["betas"]);
        });
    }
);
