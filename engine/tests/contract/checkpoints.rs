//! `save` and `load`. Kills and full disks are in `cli/tests/checkpoints/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ErrorKind::{BadCheckpoint, Disagreement, Invalid, NoCheckpoint};
use tempfile::TempDir;

use crate::harness::*;

const MANIFEST: &str = "rowire-manifest.json";

fn folder() -> TempDir {
    tempfile::tempdir().unwrap()
}

fn files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn bytes(table: &Table) -> Result<Vec<u8>> {
    let mut out = vec![0; table.len() * table.width() * table.dtype().size()];
    table.pull(TensorMut::from_bytes(&mut out, table.dtype())).map(|()| out)
}

fn contents(store: &Store) -> Result<Vec<(Key, Vec<u8>)>> {
    let content = |key: Key| Ok((key.clone(), bytes(&store.table(key)?)?));
    store.keys()?.into_iter().map(content).collect()
}

/// A `float32` and a `bfloat16` table under each partition, and one with rows wider than a block.
fn make_trained(store: &Store, update: impl Into<Update> + Copy) -> Result<()> {
    let book: Vec<u32> = (0..3001).map(|row| (row * row / 3 + 1) % store.num_servers()).collect();
    let init = |shape: &[usize], dtype| {
        let fill = Fill::Uniform { low: -1.0, high: 1.0, seed: 3 };
        Init::zeros(shape, dtype).fill(fill).update(update).reduce(Reduce::Mean)
    };
    for dtype in [DType::F32, DType::BF16] {
        let partitions = [Partition::Range, Partition::Hash, Partition::Book((&book).into())];
        for (index, partition) in partitions.into_iter().enumerate() {
            store
                .init(format!("{dtype} {index}"), init(&[3001, 40], dtype).partition(partition))?;
        }
    }
    store.init("wide", init(&[3, 270_000], DType::F32).partition(Partition::Hash)).map(drop)
}

/// Pushes some rows of every table. Some steps leave whole slices out.
fn train(store: &Store, rank: u32, steps: std::ops::Range<u64>) -> Result<()> {
    for step in steps {
        for key in store.keys()? {
            let table = store.table(key)?;
            let mut random = fastrand::Rng::with_seed(step * 10 + u64::from(rank));
            let count = if step % 3 == 1 { 1 } else { table.len() / 3 };
            let ids: Vec<usize> = (0..count).map(|_| random.usize(..table.len())).collect();
            let values = (0..count * table.width()).map(|_| random.f32() - 0.5);
            match table.dtype() {
                DType::F32 => table.push_rows(&ids, &values.collect::<Vec<_>>())?,
                _ => table.push_rows(&ids, &values.map(bf16::from_f32).collect::<Vec<_>>())?,
            }
        }
    }
    Ok(())
}

/// Trains for twice `steps` in one job, and again in `first` and then each of `then`.
fn assert_resumes(first: &Job, then: &[Job], steps: u64, update: impl Into<Update> + Copy + Sync) {
    let folder = folder();
    let expected = first.run(|store, rank| {
        make_trained(store, update)?;
        train(store, rank, 0..2 * steps)?;
        contents(store)
    });
    first.run(|store, rank| {
        make_trained(store, update)?;
        train(store, rank, 0..steps)?;
        store.save(&folder)
    });
    for (index, job) in then.iter().enumerate() {
        let resumed = job.run(|store, rank| {
            // Every other job loads over tables that have gone their own way, under another rule.
            if index % 2 == 1 {
                make_trained(store, Sgd::new(0.5).momentum(0.5))?;
                train(store, rank, 7..8)?;
            }
            store.load(&folder)?;
            train(store, rank, steps..2 * steps)?;
            contents(store)
        });
        assert!(resumed == expected, "job {index} ends elsewhere");
    }
}

contract!(
    fn twenty_adam_steps_equal_ten_a_restart_on_other_servers_and_ten_more(job: Job) {
        let job = job.sync(3).with(|config| config.deterministic(true));
        let then = [job.servers(2).lanes(2), job.servers(1)];
        assert_resumes(
            &job.servers(3),
            &then,
            10,
            Adam::new(0.01).weight_decay(0.1 / 3.0).clip(0.3),
        );
    }

    fn every_optimizer_resumes_in_a_local_store_and_from_one(job: Job) {
        let (local, pair) = (Job::new(Net::Local), job.asynchronous(1));
        let rowwise = Adagrad::new(0.1).rowwise(true);
        assert_resumes(&pair, &[local.clone(), pair.servers(3)], 2, rowwise);
        assert_resumes(&local, &[pair.clone(), pair.clone()], 2, Adam::new(0.1).decoupled(true));
        assert_resumes(&pair, &[pair.servers(1), local], 2, Sgd::new(0.1).momentum(0.9));
    }

    #[also(local)]
    fn every_dtype_shape_and_key_comes_back(job: Job) {
        let folder = folder();
        let shapes: [&[usize]; 6] = [&[], &[0], &[0, 3], &[4, 0], &[7], &[5, 2, 3]];
        let saved = job.run(|store, _| {
            for (&dtype, shape) in DType::ALL.iter().flat_map(|dtype| shapes.map(|it| (dtype, it)))
            {
                let len = shape.iter().product::<usize>() * dtype.size();
                let limit = if dtype == DType::Bool { 2 } else { 60 };
                let value: Vec<u8> = (0..len).map(|at| (at * 7 + 1) as u8 % limit).collect();
                let init = Init::value(Tensor::from_bytes(&value, dtype)).shape(shape);
                store.init(format!("../{dtype}\n/{shape:?}"), init.partition(Partition::Hash))?;
            }
            store.init(-3, zeros(&[0, 2]).update(Adam::new(0.1)))?;
            store.init("-3", zeros(&[2, 0]).update(Adagrad::new(0.1).rowwise(true)))?;
            for table in every_layout(store, sums) {
                table.write(&table.ramp(1))?;
            }
            store.save(&folder)?;
            contents(store)
        });
        assert!(files(&folder).iter().all(|file| file.is_file()));
        if job.net == Net::Shm {
            let (checkpoint, out) =
                (Checkpoint::open(&folder).unwrap(), folder.path().join("x.safetensors"));
            for (key, values) in &saved[0] {
                checkpoint.export(key, &out).unwrap();
                let exported = fs::read(&out).unwrap();
                let (len, rest) = exported.split_first_chunk().unwrap();
                assert!(rest[usize::from_le_bytes(*len)..] == values[..], "the export of {key}");
            }
        }
        job.servers(3).lanes(2).run(|store, _| {
            for _ in 0..2 {
                store.load(&folder)?;
                assert!(contents(store)? == saved[0]);
            }
            assert_eq!(store.table("../int8\n/[5, 2, 3]")?.shape(), [5, 2, 3]);
            Ok(())
        });
    }

    fn handles_outlive_an_overwrite_of_the_same_shape_and_dtype(job: Job) {
        let (cluster, folder) = (job.sync(2).start(), folder());
        let guests = [cluster.guest(0), cluster.guest(1)];
        cluster.run(|store, rank| {
            let table = store.init("w", sums(&[3000, 64]))?;
            let seen = guests[rank as usize].table("w")?;
            store.init("reshaped", Init::value(&[1.0f32, 2.0]))?;
            table.push(&table.ramp(1))?;
            store.save(&folder)?;
            table.push(&table.ramp(5))?;
            store.delete("reshaped")?;
            let reshaped = store.init("reshaped", zeros(&[3]))?;
            let unsaved = store.init("unsaved", Init::value(&[7.0f32]))?;
            let loaded = store.load_with(&folder, &LoadOptions::default().strict(false))?;
            assert_eq!(loaded.keys, ["w".into()]);
            assert_eq!(loaded.untouched, ["reshaped".into(), "unsaved".into()]);
            seen.assert_holds(&table.ramp(2));
            store.barrier()?;
            table.push(&table.ramp(1))?;
            table.assert_holds(&table.ramp(4));
            assert_eq!(reshaped.values()?, [0.0; 3]);
            assert_eq!(unsaved.values()?, [7.0]);
            Ok(())
        });
    }

    fn the_rule_of_the_next_round_is_saved_and_saving_changes_nothing(job: Job) {
        for job in job.both_modes() {
            let [lowered, replaced] = [folder(), folder()];
            let step = |store: &Store, rank| {
                let table = store.table("w")?;
                store.barrier()?;
                if store.kind() == Some(Kind::DistSync) || rank == 0 {
                    table.push(&[if rank == 0 { 1.0f32 } else { 0.0 }])?;
                }
                store.barrier().and_then(|()| Ok(table.values()?[0]))
            };
            job.run(|store, rank| {
                store.init("w", zeros(&[1]))?;
                store.set_optimizer(Sgd::new(4.0).momentum(0.5))?;
                assert_eq!(step(store, rank)?, -4.0);
                store.set_optimizer(Sgd::new(2.0).momentum(0.5))?;
                store.save(&lowered)?;
                assert_eq!(step(store, rank)?, -7.0);
                store.set_optimizer(Adagrad::new(8.0))?;
                store.save(&replaced)?;
                assert_eq!(step(store, rank)?, -15.0);
                Ok(())
            });
            job.run(|store, rank| {
                store.init("w", sums(&[1]))?.set_optimizer(Adam::new(9.0))?;
                store.load(&lowered)?;
                assert_eq!(step(store, rank)?, -7.0);
                store.load(&replaced)?;
                assert_eq!(step(store, rank)?, -15.0);
                store.set_optimizer(Sgd::new(1.0))?;
                assert_eq!(step(store, rank)?, -16.0);
                Ok(())
            });
        }
    }

    fn a_table_whose_updater_is_missing_takes_no_push_until_it_has_a_rule(job: Job) {
        let [folder, again] = [folder(), folder()];
        Job::new(Net::Local).with(|it| it.updater("twice", |rows| add_scaled(rows, 2.0))).run(
            |store, _| {
                store.init("named", zeros(&[1]).update(Update::named("twice")))?;
                store.init("follows", Init::value(&[5.0f32]))?;
                store.set_updater(|rows| add_scaled(rows, 3.0))?;
                store.save(&folder)
            },
        );
        job.run(|store, _| {
            store.load(&folder)?;
            let table = store.table("named")?;
            fails(table.push(&[1.0f32]), Invalid, &["\"named\"", "the updater \"twice\""]);
            store.save(&again)?;
            table.set_optimizer(Sgd::new(1.0))?;
            table.push(&[1.0f32])?;
            assert_eq!(table.values()?, [-1.0]);
            Ok(())
        });
        job.with(|it| it.updater("twice", |rows| add_scaled(rows, 2.0))).run(|store, _| {
            store.load(&again)?;
            let (named, follows) = (store.table("named")?, store.table("follows")?);
            fails(
                store.run([&named, &follows].map(|it| it.call().push(&[1.0f32]))),
                Invalid,
                &["\"follows\""],
            );
            named.push(&[1.0f32])?;
            assert_eq!((named.values()?, follows.values()?), (vec![2.0], vec![5.0]));
            Ok(())
        });
    }

    fn guests_of_a_pool_save_its_shards_and_load_them_on_fewer_servers(job: Job) {
        let (pool, folder) = (job.asynchronous(0), folder());
        let cluster = pool.servers(3).start_with("127.0.0.1:0", |server, id| {
            let ids = [id + 3, id];
            server.run_with(&[Shard::new("feat", &ids.map(|id| id as f32), &ids)])
        });
        let guest = cluster.guest(0);
        guest.save(&folder).and_then(|()| guest.shutdown()).unwrap();
        cluster.finish();

        let cluster = pool.start();
        let guest = cluster.guest(0);
        guest.load(&folder).unwrap();
        cluster.guest(1).table("feat").unwrap().assert_holds(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        guest.shutdown().unwrap();
        cluster.finish();
    }

    fn save_and_load_fail_everywhere_if_workers_disagree_or_a_round_is_open(job: Job) {
        let (cluster, folders) = (job.sync(2).start(), [folder(), folder()]);
        fails(cluster.guest(0).save(&folders[0]), Invalid, &["no workers"]);
        cluster.run(|store, rank| {
            let (table, folder) = (store.init("w", sums(&[1]))?, &folders[0]);
            fails(store.save(&folders[rank as usize]), Disagreement, &["worker 1 called save("]);
            let call = if rank == 0 { store.save(folder) } else { store.load(folder) };
            fails(call, Disagreement, &["save(", "load("]);
            fails(store.load(folder), NoCheckpoint, &[MANIFEST]);
            fails(store.save(""), Invalid, &["folder"]);
            store.save(folder)?;

            let unsaved = store.init("unsaved", sums(&[1]))?;
            for (table, is_loaded) in [(unsaved, false), (table, true)] {
                if rank == 1 {
                    table.push(&[1.0f32])?;
                }
                let words = ["a round is open", &table.key().to_string()];
                fails(store.save(folder), Disagreement, &words);
                let loaded = store.load_with(folder, &LoadOptions::default().strict(false));
                match is_loaded {
                    true => drop(fails(loaded, Disagreement, &words)),
                    false => drop(loaded?),
                }
                if rank == 0 {
                    table.push(&[1.0f32])?;
                }
                assert_eq!(table.values()?, [2.0]);
            }
            Ok(())
        });
    }

    #[also(local)]
    fn a_missing_cut_or_altered_file_is_refused_by_name_before_any_table_changes(job: Job) {
        let folder = folder();
        job.run(|store, _| {
            let init = || zeros(&[2000, 70]).partition(Partition::Hash);
            let table = store.init("kept", init().update(Adam::new(0.5)))?;
            store.init("gone", init())?;
            store.save(&folder)?;
            store.delete("gone")?;
            table.set_optimizer(Sgd::new(1.0))?;
            table.write(&table.ramp(1))?;
            for file in files(&folder) {
                let (whole, name) = (fs::read(&file).unwrap(), file.file_name().unwrap());
                let (len, name) = (whole.len(), name.to_str().unwrap());
                let altered = (0..=16).map(|part| {
                    let mut altered = whole.clone();
                    altered[(len - 1) * part / 16] ^= 1;
                    altered
                });
                let resized = [Vec::new(), whole[..len - 1].to_vec(), [&whole[..], b"\n"].concat()];
                for damaged in altered.chain(resized) {
                    fs::write(&file, damaged).unwrap();
                    fails(store.load(&folder), BadCheckpoint, &[name]);
                }
                fs::remove_file(&file).unwrap();
                fails(store.load(&folder), BadCheckpoint, &[name, "missing"]);
                fs::write(&file, whole).unwrap();
            }
            assert_eq!(store.keys()?, ["kept".into()]);
            table.push(&table.ramp(3))?;
            table.assert_holds(&table.ramp(2).iter().map(|value| -value).collect::<Vec<_>>());
            store.load(&folder)?;
            table.assert_holds(&table.ramp(0));
            Ok(())
        });
    }

    #[also(local)]
    fn a_save_removes_the_last_one_and_leftovers_but_no_file_of_the_user(job: Job) {
        let root = folder();
        let folder = root.path().join("not/yet/there");
        job.run(|store, _| {
            store.save(&folder)?;
            store.load(&folder)?;
            store.init("w", sums(&[4]).partition(Partition::Range))?;
            store.save(&folder)?;
            let first = files(&folder);
            let ours = ["rowire-00000000000000ab.draft", "rowire-00000000000000ab-7-0.safetensors"];
            let theirs = ["model.safetensors", "manifest.json", "rowire-ab-7-0.safetensors"];
            ours.iter().chain(&theirs).for_each(|name| fs::write(folder.join(name), "").unwrap());
            store.save(&folder)?;
            let second = files(&folder);
            assert_eq!(second.len(), first.len() + theirs.len(), "{second:?}");
            assert!(theirs.iter().all(|name| second.contains(&folder.join(name))));
            assert_eq!(first.iter().filter(|file| second.contains(file)).count(), 1);

            fails(store.save(folder.join(theirs[0])), ErrorKind::Io, &[theirs[0]]);
            let other_job = fs::File::open(&folder).unwrap();
            other_job.lock().unwrap();
            fails(store.save(&folder), Invalid, &["another job"]);
            store.load(&folder)
        });
    }

    #[also(local)]
    fn a_first_save_that_was_killed_is_no_checkpoint(job: Job) {
        let folder = folder();
        job.run(|store, _| {
            fails(store.load(&folder), NoCheckpoint, &[MANIFEST]);
            for name in ["rowire-00000000000000ab.draft", "rowire-00000000000000ab-0-0.safetensors"]
            {
                fs::write(folder.path().join(name), "").unwrap();
            }
            fails(store.load(&folder), NoCheckpoint, &[MANIFEST]);
            Ok(())
        });
    }

    fn a_save_that_its_caller_gives_up_commits_nothing(job: Job) {
        let (folder, [entered, released]) = (folder(), [(); 2].map(|()| Signal::default()));
        let interrupts = Arc::new(AtomicBool::new(false));
        let (inside, gate, hook) = (entered.clone(), released.clone(), interrupts.clone());
        let job = job.asynchronous(0).servers(1).with(|config| {
            config.updater("stuck", move |_| {
                inside.raise();
                gate.wait();
                Ok(())
            })
        });
        let cluster = job.start();
        let saver = connect(&cluster.config(0).interrupt(move || hook.load(Relaxed))).unwrap();
        let other = cluster.guest(0);
        other.init("w", zeros(&[1]).update(Update::named("stuck"))).unwrap();
        saver.save(&folder).unwrap();
        let before = files(&folder);

        other.table("w").unwrap().push(&[1.0f32]).unwrap();
        entered.wait();
        interrupts.store(true, Relaxed);
        fails(saver.save(&folder), ErrorKind::Interrupted, &["save"]);
        interrupts.store(false, Relaxed);
        saver.keys().unwrap();
        released.raise();
        saver.init("behind the save", zeros(&[1])).unwrap();
        assert_eq!(files(&folder), before);
        other.close().and_then(|()| saver.shutdown()).unwrap();
        cluster.finish();
    }

    /// Under SGD with a momentum of 1, n pushes of ones leave m = n and w = -n(n + 1)/2.
    fn rows_stay_whole_and_in_step_with_their_state_while_a_guest_pushes(job: Job) {
        let (cluster, folders) = (job.asynchronous(1).start(), [(); 4].map(|()| folder()));
        let (guest, done) = (cluster.guest(0), AtomicBool::new(false));
        cluster.run(|store, _| {
            let table = store.init("w", zeros(&[4000, 300]).update(Sgd::new(1.0).momentum(1.0)))?;
            let (seen, ones) = (guest.table("w")?, vec![1.0f32; 4000 * 300]);
            std::thread::scope(|scope| {
                // Beyond some thousand pushes, the sums would no longer be exact.
                let pushes = (0..2000).take_while(|_| !done.load(Relaxed));
                scope.spawn(|| pushes.for_each(|_| seen.push(&ones).unwrap()));
                let saved = folders.iter().try_for_each(|folder| store.save(folder));
                done.store(true, Relaxed);
                saved
            })?;
            guest.close()?;
            for folder in &folders {
                store.load(folder)?;
                let before = table.values()?;
                table.push(&table.ramp(0))?;
                for (before, after) in before.chunks(300).zip(table.values()?.chunks(300)) {
                    let n = before[0] - after[0];
                    assert!(before.iter().all(|&w| w == -n * (n + 1.0) / 2.0), "{n}: {before:?}");
                    assert!(after.iter().all(|&w| w == after[0]));
                }
            }
            Ok(())
        });
    }
);
