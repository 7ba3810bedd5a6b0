//! Memory that one thread writes while others read it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rowire_transport::{SeqlockMemory, SeqlockReader};
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

fn copied(bytes: *const [u8], range: std::ops::Range<usize>) -> Vec<u8> {
    assert!(range.end <= bytes.len());
    let mut copy = vec![0; range.len()];
    // SAFETY: the pointer is a reader's, inside its `read`, and the range is within its bytes.
    unsafe { copy.as_mut_ptr().copy_from(bytes.cast::<u8>().add(range.start), range.len()) };
    copy
}

#[test]
fn a_mapped_reader_never_accepts_a_torn_row() {
    const ROW: usize = 4096;
    const ROWS: usize = 4;
    let row = |index: usize| index % ROWS * ROW..(index % ROWS + 1) * ROW;
    let (mut table, file) = SeqlockMemory::shared(ROWS * ROW).unwrap();
    let reader = SeqlockReader::map(file.as_fd(), ROWS * ROW).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);

    let reading = std::thread::spawn(move || {
        let (mut accepted, mut refused, mut copy) = (0, 0, [0; ROW]);
        while accepted < 100_000 || refused < 100 {
            let row = row(fastrand::usize(..));
            let changes = reader.read(|bytes| copy.copy_from_slice(&copied(bytes, row.clone())));
            if changes.touch(&row) {
                refused += 1;
            } else {
                assert!(copy == [copy[0]; ROW], "a torn row was accepted");
                accepted += 1;
            }
            assert!(Instant::now() < deadline, "{accepted} rows accepted, {refused} refused");
        }
    });
    for update in (0..).take_while(|_| !reading.is_finished()) {
        table.update(row(update), |bytes| {
            bytes[row(update)][..ROW / 2].fill(update as u8);
            // A reader that shares our core meets half-written rows too.
            if update % 1001 == 0 {
                std::thread::yield_now();
            }
            bytes[row(update)][ROW / 2..].fill(update as u8);
        });
    }
    reading.join().unwrap();
}

#[test]
fn a_read_is_spoilt_only_where_it_met_an_update() {
    let mut table = SeqlockMemory::private(100).unwrap();
    let reader = table.reader();
    table.update(0..100, |bytes| bytes.fill(1));
    assert!(reader.read(|bytes| assert_eq!(copied(bytes, 0..bytes.len()), [1; 100])).is_empty());

    let changes = reader.read(|_| table.update(10..20, |_| ()));
    assert!(changes.touch(&(0..11)) && changes.touch(&(19..30)));
    assert!(!changes.touch(&(0..10)) && !changes.touch(&(20..30)));
}

#[test]
fn no_update_is_missed_however_many_a_read_meets() {
    let mut table = SeqlockMemory::private(1000).unwrap();
    let reader = table.reader();
    for count in 1..300 {
        let ranges = || (0..count).map(|update| 2 * update..2 * update + 1);
        let changes = reader.read(|_| ranges().for_each(|range| table.update(range, |_| ())));
        assert!(ranges().all(|range| changes.touch(&range)), "of {count} updates");
    }
}

#[test]
fn an_update_that_panics_leaves_later_reads_right() {
    let mut table = SeqlockMemory::private(100).unwrap();
    let reader = table.reader();
    catch_unwind(AssertUnwindSafe(|| table.update(0..10, |_| panic!("an updater")))).unwrap_err();
    assert!(reader.read(|_| ()).is_empty());
    assert!(table.update(0..10, |_| reader.read(|_| ())).touch(&(0..10)));
}

#[test]
fn a_reader_outlives_the_writer_and_the_file() {
    for len in [0, 100, (4 << 20) + 1] {
        let (mut table, file) = SeqlockMemory::shared(len).unwrap();
        let reader = SeqlockReader::map(file.as_fd(), len).unwrap();
        table.update(0..len, |bytes| bytes.fill(7));
        drop((table, file));
        assert!(
            reader.read(|bytes| assert!(copied(bytes, 0..bytes.len()) == vec![7; len])).is_empty()
        );
    }
}

#[test]
fn the_file_lets_nobody_change_the_table() {
    let (_table, file) = SeqlockMemory::shared(4096).unwrap();
    let file = File::from(file);
    assert!(file.write_at(&[1], 0).is_err());
    assert!(file.set_len(0).is_err() && file.set_len(1 << 20).is_err());
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert_eq!(rustix::fs::fallocate(&file, punch, 0, 4096), Err(Errno::PERM));

    // SAFETY: the kernel picks a free range, which is never touched.
    unsafe {
        let map = |access| mm::mmap(std::ptr::null_mut(), 4096, access, MapFlags::SHARED, &file, 0);
        assert_eq!(map(ProtFlags::READ | ProtFlags::WRITE), Err(Errno::PERM));
        let page = map(ProtFlags::READ).unwrap();
        assert_eq!(mm::mprotect(page, 4096, MprotectFlags::WRITE), Err(Errno::ACCESS));
        mm::munmap(page, 4096).unwrap();
    }
}

#[test]
fn an_unsealed_or_short_file_is_refused() {
    let unsealed = rustix::fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, 1 << 20).unwrap();
    assert!(SeqlockReader::map(unsealed.as_fd(), 100).is_err());

    let (_table, short) = SeqlockMemory::shared(100).unwrap();
    for len in [1 << 20, usize::MAX] {
        assert!(SeqlockReader::map(short.as_fd(), len).is_err());
    }
}
