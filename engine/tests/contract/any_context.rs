//! Promise 5, for host memory: pushes take lists of any tensors, and pulls fill lists of them.

use std::io::Write;

use crate::harness::*;

/// Two workers each push a list of two, and then rows with a repeat.
fn sums_in<T: Element + PartialEq + std::fmt::Debug>(store: &Store, of: fn(u8) -> T) -> Result<()> {
    for rows in [3, 140_001] {
        let init = Init::zeros(&[rows, 2], T::DTYPE).update(Update::ADD).partition(Partition::Hash);
        let table = store.init(format!("{rows} of {}", T::DTYPE), init)?;
        let (values, workers) = ([of(0), of(1)].repeat(rows), store.num_workers() as u8);
        table.call().push(&values).push(&values).run()?;
        table.push_rows(&[1, 1], &[of(1), of(0), of(2), of(0)])?;
        store.barrier()?;
        let mut expected = [of(0), of(2 * workers)].repeat(rows);
        expected[2] = of(3 * workers);
        assert!(table.pull_async(values)?.wait()? == expected, "{table:?}");
    }
    Ok(())
}

contract!(
    #[also(local)]
    fn a_list_of_tensors_is_one_push_and_a_pull_fills_every_output(job: Job) {
        job.sync(2).run(|store, _| {
            for table in every_layout(store, zeros) {
                let [a, b, c, mut first, mut second] =
                    [1, 2, 4, 0, 0].map(|scale| table.ramp(scale));
                let (ids, mut row) = ([table.len() - 1], vec![0.0f32; table.width()]);
                let call = table.call().push(&a).push(&b).push(&c);
                call.pull(&mut first).pull_rows(&ids, &mut row).pull(&mut second).run()?;
                let expected = table.ramp(7 * store.num_workers());
                table.assert_same(&first, &expected);
                table.assert_same(&second, &expected);
                table.assert_same(&row, &table.pick(&expected, &ids));
            }
            Ok(())
        });
    }

    #[also(local)]
    fn a_list_of_row_tensors_is_one_push(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", zeros(&[4]).partition(Partition::Range))?;
            let call = table.call().push_rows(&[3u8, 0], &[1.0f32, 2.0]);
            call.push_rows(&[0u8; 0], &[0f32; 0]).push_rows(&[2i64, 3], &[4.0f32, 8.0]).run()?;
            assert_eq!(table.values()?, [2.0, 0.0, 4.0, 9.0]);
            Ok(())
        });
    }

    #[also(local)]
    fn an_updater_gets_both_arguments_on_the_tables_context(job: Job) {
        let check = |rows: Rows<'_>| {
            assert_eq!(
                [rows.pushed.context(), rows.stored.as_tensor().context()],
                [Context::Cpu; 2]
            );
            add_scaled(rows, 1.0)
        };
        job.with(|config| config.updater("check", check)).run(|store, _| {
            let table = store.init("w", zeros(&[1]).update(Update::named("check")))?;
            table.push(&[1.0f32])?;
            table.call().push(&[2.0f32]).push(&[4.0f32]).run()?;
            assert_eq!(table.values()?, [7.0]);
            Ok(())
        });
    }

    #[also(local)]
    fn without_a_driver_a_gpu_is_an_error_and_the_store_goes_on(job: Job) {
        if rowire_kernels::cuda::device_count().is_ok() {
            // Straight to the stream, so that it shows although the test passes.
            return std::io::stderr().write_all(b"skipped: there is a CUDA driver\n").unwrap();
        }
        job.run(|store, _| {
            let (table, gpu) = (store.init("w", sums(&[1]))?, Context::Cuda(0));
            let nowhere = std::ptr::dangling_mut::<f32>().cast();
            // SAFETY: without a driver, nothing can reach a device's memory.
            let (input, output) = unsafe {
                (
                    Tensor::from_raw(nowhere, DType::F32, gpu, &[1], None),
                    TensorMut::from_raw(nowhere, DType::F32, gpu, &[1], None),
                )
            };
            let refused = |result, call| fails(result, ErrorKind::Gpu, &[call, "cuda:0", "driver"]);
            refused(table.push(input.clone()), "push to");
            refused(table.push_rows(input.clone(), &[1.0f32]), "push to");
            refused(table.pull(output), "pull from");
            refused(store.init("v", Init::value(input)).map(drop), "init of");
            refused(store.init("v", sums(&[1]).device(gpu)).map(drop), "init of");
            table.push(&[2.0f32])?;
            assert_eq!((table.values()?, store.keys()?.len()), (vec![2.0], 1));
            Ok(())
        });
    }

    #[also(local)]
    fn every_dtype_is_summed(job: Job) {
        for job in job.both_modes() {
            job.run(|store, _| {
                sums_in(store, f32::from)?;
                sums_in(store, f16::from)?;
                sums_in(store, bf16::from)?;
                sums_in(store, f64::from)?;
                sums_in(store, |number| number as i8)?;
                sums_in(store, i16::from)?;
                sums_in(store, i32::from)?;
                sums_in(store, i64::from)?;
                sums_in(store, u8::from)?;
                sums_in(store, |number| number > 0)
            });
        }
    }

    #[also(local)]
    fn tensors_and_ids_may_have_any_strides(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", sums(&[2, 3]).partition(Partition::Range))?;
            let (columns, ids) = ([1.0f32, 4.0, 2.0, 5.0, 3.0, 6.0], [0i32, 9, 1]);
            let mut out = [-1.0f32; 12];
            // SAFETY: each view reaches only elements of its array, which outlives it.
            let (transposed, broadcast, backwards, gapped) = unsafe {
                let (from, to) = (columns.as_ptr().cast(), out.as_mut_ptr().cast());
                let last = ids.as_ptr().add(2).cast();
                (
                    Tensor::from_raw(from, DType::F32, Context::Cpu, &[2, 3], Some(&[4, 8])),
                    Tensor::from_raw(from, DType::F32, Context::Cpu, &[2, 3], Some(&[0, 0])),
                    Tensor::from_raw(last, DType::I32, Context::Cpu, &[2], Some(&[-8])),
                    TensorMut::from_raw(to, DType::F32, Context::Cpu, &[2, 3], Some(&[24, 8])),
                )
            };
            table.call().push(transposed).push(broadcast).pull_rows(backwards, gapped).run()?;
            assert_eq!(out, [5.0, -1.0, 6.0, -1.0, 7.0, -1.0, 2.0, -1.0, 3.0, -1.0, 4.0, -1.0]);
            Ok(())
        });
    }
);
