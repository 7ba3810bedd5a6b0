//! [`Memory`], and the [`ByteQueue`] queue in it.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rowire_transport::shm::ShmLink;
use rowire_transport::{ALIGNMENT, ByteQueue, Memory, SeqlockMemory};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

#[test]
fn memory_is_zeroed_writable_and_starts_on_a_page() {
    for len in [0, 1, 4097, (4 << 20) + 1] {
        for mut memory in [Memory::new(len).unwrap(), Memory::pinned(len).unwrap()] {
            assert!(*memory == vec![0; len]);
            assert!(memory.as_raw().addr().is_multiple_of(rustix::param::page_size()));
            memory.fill(7);
        }
    }
}

#[test]
fn an_impossible_size_is_an_error() {
    for len in [1 << 50, isize::MAX as usize, usize::MAX] {
        assert_eq!(Memory::pinned(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(ByteQueue::new(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(SeqlockMemory::private(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(SeqlockMemory::shared(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

/// Limits belong to a whole process, so this test runs itself again in a child.
#[test]
fn memory_and_rings_work_when_locking_is_refused() {
    const CHILD: &str = "ROWIRE_TEST_WITHOUT_LOCKING";
    if std::env::var_os(CHILD).is_some() {
        setrlimit(Resource::Memlock, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();

        let mut memory = Memory::pinned(1 << 20).unwrap();
        assert!(!memory.is_pinned());
        memory.fill(7);
        let (ours, _theirs) = UnixStream::pair().unwrap();
        ShmLink::offer(ours, 1 << 20).unwrap();
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "memory_and_rings_work_when_locking_is_refused"])
        .env(CHILD, "1")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    let report = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

#[test]
fn staging_is_a_bounded_queue_whose_addresses_follow_the_stream() {
    const CAPACITY: usize = 1000;
    let (mut staging, mut rng) = (ByteQueue::new(CAPACITY).unwrap(), fastrand::Rng::with_seed(0));
    let (mut queue, mut position) = (Vec::new(), 0);
    for _ in 0..100_000 {
        let most = rng.choice([10, 100, CAPACITY + 1]).unwrap();
        let len = rng.usize(..=most);
        if rng.bool() {
            let space = staging.space(len);
            assert_eq!(space.is_some(), queue.len() + len <= CAPACITY);
            if let Some(space) = space {
                rng.fill(space);
                queue.extend_from_slice(space);
                staging.push(len);
            }
        } else if queue.is_empty() {
            staging.skip(len);
            position += len;
        } else {
            let len = queue.drain(..len.min(queue.len())).len();
            staging.pop(len);
            position += len;
        }
        assert_eq!(staging.bytes(), queue);
        assert_eq!(staging.bytes().as_ptr().addr() % ALIGNMENT, position % ALIGNMENT);
    }
    assert!(staging.space(usize::MAX).is_none());
}
