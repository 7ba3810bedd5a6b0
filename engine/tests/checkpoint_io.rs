//! How much a save writes and a load reads. The counts are the process's, so this is its own binary.

#[allow(dead_code, unused_macros, reason = "the contract's own binary uses all of it")]
#[path = "contract/harness.rs"]
mod harness;

use std::fs;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use harness::*;

/// Keeps other tests from reading and writing meanwhile.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bytes that this process has read.
fn bytes_read() -> u64 {
    let counters = fs::read_to_string("/proc/self/io").unwrap();
    let line = counters.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap();
    line.parse().unwrap()
}

fn size_of_files(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn a_load_reads_its_files_twice_whatever_the_lanes_and_the_partition() {
    let _alone = alone();
    let body = |job: Job| {
        let init = |partition: &Partition<'static>| {
            zeros(&[20_011, 16]).update(Adam::new(0.1)).partition(partition.clone())
        };
        let (job, partitions) = (job.servers(1), [Partition::Range, Partition::Hash]);
        for (saved_by, lanes) in partitions.iter().flat_map(|it| [(it, 1), (it, 12)]) {
            let folder = tempfile::tempdir().unwrap();
            let step = |table: &Table| table.push(&table.ramp(1)).and_then(|()| table.values());
            let expected = job.lanes(lanes).run(|store, _| {
                let table = store.init("w", init(saved_by))?;
                step(&table)?;
                store.save(&folder)?;
                step(&table)
            });
            for (loaded_by, lanes) in partitions.iter().flat_map(|it| [(it, 7), (it, 12)]) {
                job.lanes(lanes).run(|store, _| {
                    let (table, before) = (store.init("w", init(loaded_by))?, bytes_read());
                    store.load(&folder)?;
                    let (read, size) = (bytes_read() - before, size_of_files(folder.path()));
                    assert!(read < size * 5 / 2, "{loaded_by:?} on {lanes} read {read} of {size}");
                    table.assert_same(&step(&table)?, &expected[0]);
                    Ok(())
                });
            }
        }
    };
    run_test(body, Net::Shm);
}

#[test]
fn a_table_of_many_pieces_is_loaded_whole() {
    let _alone = alone();
    let body = |job: Job| {
        let folder = tempfile::tempdir().unwrap();
        let expected = Job::new(Net::Local).run(|store, _| {
            let table = store.init("w", zeros(&[9001, 1000]))?;
            table.write(&table.ramp(1))?;
            store.save(&folder).and_then(|()| table.values())
        });
        for (servers, partition) in [(1, Partition::Range), (2, Partition::Hash)] {
            job.servers(servers).lanes(3).run(|store, _| {
                let table = store.init("w", zeros(&[9001, 1000]).partition(partition.clone()))?;
                store.load(&folder).map(|()| table.assert_holds(&expected[0]))
            });
        }
    };
    run_test(body, Net::Shm);
}

/// Each server's tables would fit a manifest by themselves.
#[test]
fn a_save_whose_manifest_would_be_too_large_writes_nothing() {
    let _alone = alone();
    let body = |job: Job| {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("checkpoint");
        job.run(|store, _| {
            // JSON spells each of these characters with six.
            for number in 0..2800 {
                store.init(format!("{number:\u{1}<4096}"), zeros(&[1]))?;
            }
            fails(store.save(&folder), ErrorKind::Invalid, &["manifest", "shorter keys"]);
            assert!(!folder.exists());
            Ok(())
        });
    };
    run_test(body, Net::Shm);
}
