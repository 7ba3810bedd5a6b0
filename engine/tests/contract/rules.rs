//! Update rules, against their formulas.

use std::sync::{Arc, Mutex};

use crate::harness::*;

/// A row's weights and optimizer state.
#[derive(Clone, Default)]
struct Row {
    w: [f64; 3],
    m: [f64; 3],
    v: [f64; 3],
}

/// Pushes dense, row and empty rounds, and compares the table with `step(row, G, t)` on each
/// named row. The rows are also made wide, by repeating their columns.
fn follows(job: Job, update: impl Into<Update>, step: fn(&mut Row, [f64; 3], i32)) {
    let update = update.into();
    let rounds: [Option<&[usize]>; 5] = [None, Some(&[2, 0]), Some(&[]), Some(&[2]), None];
    let check = |store: &Store, repeats: usize| {
        let init = zeros(&[3, 3 * repeats]).fill(Fill::Constant(0.5)).update(update.clone());
        let table = store.init(repeats as u32, init.partition(Partition::Range))?;
        let mut model = vec![Row { w: [0.5; 3], ..Row::default() }; 3];
        for (t, ids) in (1..).zip(rounds) {
            let (named, mut values) = (ids.unwrap_or(&[0, 1, 2]), Vec::new());
            for &id in named {
                let gradient = [0.25 * f64::from(t), -1.5, id as f64 - 0.75];
                values.extend(gradient.map(|value| value as f32).repeat(repeats));
                step(&mut model[id], gradient.map(|g| g * f64::from(store.num_workers())), t);
            }
            ids.map_or_else(|| table.push(&values), |ids| table.push_rows(ids, &values))?;
        }
        let expected = model.iter().flat_map(|row| row.w.repeat(repeats));
        for (found, expected) in table.values()?.into_iter().zip(expected) {
            assert!(
                (f64::from(found) - expected).abs() < 1e-4,
                "{found}, not {expected}: {table:?}"
            );
        }
        Ok(())
    };
    for job in [job.sync(1), job.sync(2)] {
        job.run(|store, _| check(store, 1).and_then(|()| check(store, 22_000)));
    }
}

/// `g` under `grad_scale(0.5)`, `clip(1.0)` and this weight decay.
fn prepared(sum: [f64; 3], row: &Row, decay: f64) -> [f64; 3] {
    std::array::from_fn(|i| (0.5 * sum[i]).clamp(-1.0, 1.0) + decay * row.w[i])
}

fn adam(row: &mut Row, g: [f64; 3], t: i32) {
    for (i, g) in g.into_iter().enumerate() {
        row.m[i] = 0.8 * row.m[i] + 0.2 * g;
        row.v[i] = 0.9 * row.v[i] + 0.1 * g * g;
        let rate = 0.1 * (1.0 - 0.9f64.powi(t)).sqrt() / (1.0 - 0.8f64.powi(t));
        row.w[i] -= rate * row.m[i] / (row.v[i].sqrt() + 0.01);
    }
}

fn tuned_adam() -> Adam {
    Adam::new(0.1).betas(0.8, 0.9).eps(0.01).grad_scale(0.5).clip(1.0).weight_decay(0.2)
}

/// Pushes ones, and returns the table's one value.
fn after_a_push(table: &Table) -> Result<f32> {
    Ok(table.pushpull_async(vec![1.0f32])?.wait()?[0])
}

/// `big` is where the type's numbers come to be 2 apart.
fn keeps_float32<T>(store: &Store, of: fn(f32) -> T, big: f32) -> Result<()>
where
    T: Element + PartialEq + std::fmt::Debug,
{
    let workers = store.num_workers() as f32;
    let (init, mut out) = (Init::zeros(&[1], T::DTYPE), [T::default()]);
    let summed = store.init(format!("summed {big}"), init.clone())?;
    let (big_first, rest) = ([of(big), of(1.0)], [of(-big)]);
    let call = summed.call().push_rows(&[0, 0], &big_first).push_rows(&[0], &rest);
    call.pull(&mut out).run()?;
    assert_eq!(out, [of(workers)]);

    let init = init.fill(Fill::Constant(big.into())).update(Sgd::new(0.125 / f64::from(workers)));
    let trained = store.init(format!("trained {big}"), init)?;
    for start in [big, big + 64.0] {
        (0..32).try_for_each(|_| trained.pushpull(&[of(-1.0)], &mut out))?;
        assert_eq!(out, [of(start + 4.0)]);
        store.barrier()?;
        trained.write(&[of(big + 64.0)])?;
    }
    Ok(())
}

contract!(
    #[also(local)]
    fn assign_replaces_the_named_rows(job: Job) {
        follows(job, Update::ASSIGN, |row, sum, _| row.w = sum);
    }

    #[also(local)]
    fn add_adds(job: Job) {
        follows(job, Update::ADD, |row, sum, _| (0..3).for_each(|i| row.w[i] += sum[i]));
    }

    /// The widest rows travel in pieces, of which only the last is not finite.
    #[also(local)]
    fn a_row_whose_sum_is_not_finite_keeps_its_weights_and_state_even_after_a_load(job: Job) {
        for job in [job.sync(1), job.sync(2)] {
            let folder = tempfile::tempdir().unwrap();
            job.run(|store, rank| {
                for width in [1, 70, 70_000] {
                    let adam = tuned_adam();
                    let init = |rule| zeros(&[3, width]).partition(Partition::Hash).update(rule);
                    let (ones, last) = (vec![1.0f32; 3 * width], 2 * width - 1);
                    let plain = store.init("plain", init(adam))?;
                    store.init("skips", init(adam.skip_nonfinite(true)))?.push(&ones)?;
                    plain.push(&ones)?;
                    store.save(&folder)?;
                    store.delete("skips")?;
                    store.load(&folder)?;

                    let (skips, mut bad) = (store.table("skips")?, ones.clone());
                    bad[last] = if rank == 0 { f32::NAN } else { 1.0 };
                    skips.push(&bad)?;
                    plain.push_rows(&[0, 2], &ones[width..])?;
                    // Each of the repeats is finite, but their sum is not.
                    (bad[width - 1], bad[last]) = (f32::MAX, f32::MAX);
                    skips.push_rows(&[2, 2, 0], &bad)?;
                    plain.push_rows(&[0], &ones[..width])?;
                    skips.push(&ones)?;
                    plain.push(&ones)?;
                    skips.assert_holds(&plain.values()?);
                    store.delete("skips").and_then(|()| store.delete("plain"))?;
                }
                Ok(())
            });
        }
    }

    #[also(local)]
    fn sgd_follows_its_formula(job: Job) {
        let sgd = Sgd::new(0.1).momentum(0.9).grad_scale(0.5).clip(1.0).weight_decay(0.2);
        follows(job, sgd, |row, sum, _| {
            for (i, g) in prepared(sum, row, 0.2).into_iter().enumerate() {
                row.m[i] = 0.9 * row.m[i] + g;
                row.w[i] -= 0.1 * row.m[i];
            }
        });
    }

    #[also(local)]
    fn adagrad_follows_its_formula(job: Job) {
        let adagrad = Adagrad::new(0.1).eps(0.01).grad_scale(0.5).clip(1.0).weight_decay(0.2);
        follows(job, adagrad, |row, sum, _| {
            for (i, g) in prepared(sum, row, 0.2).into_iter().enumerate() {
                row.v[i] += g * g;
                row.w[i] -= 0.1 * g / (row.v[i].sqrt() + 0.01);
            }
        });
    }

    #[also(local)]
    fn rowwise_adagrad_keeps_one_sum_a_row(job: Job) {
        follows(job, Adagrad::new(0.1).rowwise(true), |row, g, _| {
            row.v[0] += g.iter().map(|g| g * g).sum::<f64>() / 3.0;
            (0..3).for_each(|i| row.w[i] -= 0.1 * g[i] / (row.v[0].sqrt() + 1e-10));
        });
    }

    #[also(local)]
    fn adam_counts_every_round_of_the_table(job: Job) {
        follows(job, tuned_adam(), |row, sum, t| adam(row, prepared(sum, row, 0.2), t));
    }

    #[also(local)]
    fn decoupled_adam_decays_the_weights_themselves(job: Job) {
        follows(job, tuned_adam().decoupled(true), |row, sum, t| {
            row.w = row.w.map(|w| w * (1.0 - 0.1 * 0.2));
            adam(row, prepared(sum, row, 0.0), t);
        });
    }

    #[also(local)]
    fn an_updater_changes_the_named_rows(job: Job) {
        let job = job.with(|config| config.updater("twice", |rows| add_scaled(rows, 2.0)));
        follows(job, Update::named("twice"), |row, sum, _| {
            (0..3).for_each(|i| row.w[i] += 2.0 * sum[i]);
        });
    }

    #[also(local)]
    fn half_precision_is_summed_and_trained_in_float32(job: Job) {
        job.sync(2).run(|store, _| {
            keeps_float32(store, f16::from_f32, 2048.0)?;
            keeps_float32(store, bf16::from_f32, 256.0)
        });
    }

    fn a_mean_divides_by_the_number_of_workers(job: Job) {
        job.sync(4).run(|store, rank| {
            let table = store.init("w", sums(&[2]).reduce(Reduce::Mean))?;
            table.push(&[rank as f32, 8.0])?;
            assert_eq!(table.values()?, [1.5, 8.0]);
            table.push_rows(&[rank.min(1)], &[4.0f32])?;
            assert_eq!(table.values()?, [2.5, 11.0]);
            Ok(())
        });
    }

    #[also(local)]
    fn a_write_keeps_the_optimizers_state(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", zeros(&[1]).update(Sgd::new(1.0).momentum(0.5)))?;
            table.push(&[1.0f32])?;
            table.write(&[10.0f32])?;
            assert_eq!(after_a_push(&table)?, 8.5);
            Ok(())
        });
    }

    #[also(local)]
    fn set_optimizer_is_a_schedule_that_keeps_state(job: Job) {
        let ahead = Signal::default();
        job.sync(2).run(|store, rank| {
            let table = store.init("w", zeros(&[1]).reduce(Reduce::Mean))?;
            if rank == 1 {
                ahead.wait();
            }
            for lr in [64.0, 16.0, 4.0] {
                store.set_optimizer(Sgd::new(lr).momentum(0.5))?;
                if lr == 4.0 {
                    ahead.raise();
                }
                table.push(&[1.0f32])?;
            }
            assert_eq!(table.values()?, [-(64.0 + 16.0 * 1.5 + 4.0 * 1.75)]);
            table.set_optimizer(Adagrad::new(5.0))?;
            assert_eq!(after_a_push(&table)?, -100.0, "another kind starts afresh");
            Ok(())
        });
    }

    #[also(local)]
    fn set_optimizer_covers_float_tables_without_a_rule_and_present_optimizers(job: Job) {
        job.run(|store, _| {
            let make = |when: &str| -> Result<_> {
                let inits = [zeros(&[1]), sums(&[1]), zeros(&[1]).update(Sgd::new(3.0))];
                let tables =
                    (0..).zip(inits).map(|(n, init)| store.init(format!("{when} {n}"), init));
                let integers = store.init(when, Init::zeros(&[1], DType::I32))?;
                Ok((tables.collect::<Result<Vec<_>>>()?, integers))
            };
            let present = make("present")?;
            store.set_optimizer(Sgd::new(2.0))?;
            let later = make("later")?;
            for ((floats, integers), expected) in
                [(present, [-2.0, 1.0, -2.0]), (later, [-2.0, 1.0, -3.0])]
            {
                assert_eq!(floats.iter().map(after_a_push).collect::<Result<Vec<_>>>()?, expected);
                assert_eq!(integers.pushpull_async(vec![5])?.wait()?, [5]);
            }
            Ok(())
        });
    }

    /// Worker 1's empty rounds must count, though it never heard of the change.
    fn in_an_async_job_one_workers_optimizer_holds_for_all(job: Job) {
        job.asynchronous(2).run(|store, rank| {
            let init = zeros(&[2]).partition(Partition::Range);
            let from_the_start = store.init(0, init.clone().update(Adam::new(0.1)))?;
            let changed = store.init(1, init)?;
            if rank == 0 {
                changed.set_optimizer(Adam::new(0.1))?;
            }
            store.barrier()?;
            if rank == 1 {
                for table in [&from_the_start, &changed] {
                    table.push_rows(&[0], &[1.0f32])?;
                    table.push_rows(&[1], &[1.0f32])?;
                }
                assert_eq!(changed.values()?, from_the_start.values()?);
            }
            Ok(())
        });
    }

    #[also(local)]
    fn an_updater_gets_each_whole_row_once_with_its_global_id(job: Job) {
        let add_ids = |mut rows: Rows<'_>| {
            let shape = rows.pushed.shape().to_vec();
            assert!(shape == rows.stored.shape() && shape[0] == rows.ids.len());
            let stored = rows.stored.as_mut_slice::<f32>().unwrap().chunks_mut(shape[1]);
            stored.zip(rows.ids).for_each(|(row, &id)| row.fill(row[0] + id as f32));
            Ok(())
        };
        job.sync(2).lanes(2).with(|config| config.updater("ids", add_ids)).run(|store, _| {
            for table in every_layout(store, |shape| zeros(shape).update(Update::named("ids"))) {
                table.push(&table.ramp(1))?;
                table.push_rows(&[1, 1], &vec![1.0f32; 2 * table.width()])?;
                let row = |id| vec![if id == 1 { 2.0 } else { id as f32 }; table.width()];
                table.assert_holds(&(0..table.len()).map(row).collect::<Vec<_>>().concat());
            }
            Ok(())
        });
    }

    fn code_never_travels_to_a_server(job: Job) {
        let cluster = job.start();
        let config = cluster.config(0).updater("mine", |_| Ok(()));
        let store = create(Kind::DistSync, &config).unwrap();
        let init = store.init("w", zeros(&[1]).update(Update::named("mine")));
        fails(init, ErrorKind::Invalid, &["\"mine\"", "server"]);
        fails(store.set_updater(|_| Ok(())), ErrorKind::Invalid, &["local store"]);
        store.init("w", zeros(&[1])).unwrap();
    }
);

#[test]
fn a_local_store_calls_its_updater_once_a_round() {
    run_test(
        |job| {
            let calls = Arc::new(Mutex::new(Vec::new()));
            job.run(|store, _| {
                let (present, log) = (store.init("present", zeros(&[5000, 100]))?, calls.clone());
                store.set_updater(move |rows| {
                    log.lock().unwrap().push((rows.key.clone(), rows.ids.len()));
                    add_scaled(rows, 2.0)
                })?;
                present.call().push(&present.ramp(1)).push(&present.ramp(2)).run()?;
                present.assert_holds(&present.ramp(6));
                present.push_rows(
                    &(0..5000).map(|id| id % 4000).collect::<Vec<_>>(),
                    &present.ramp(1),
                )?;
                present.push_rows(&[0; 0], &[0f32; 0])?;
                assert_eq!(after_a_push(&store.init("later", zeros(&[1]))?)?, 2.0);
                assert_eq!(after_a_push(&store.init("own rule", sums(&[1]))?)?, 1.0);
                Ok(())
            });
            let expected = [("present", 5000), ("present", 4000), ("present", 0), ("later", 1)];
            assert_eq!(*calls.lock().unwrap(), expected.map(|(key, rows)| (key.into(), rows)));
        },
        Net::Local,
    );
}
