//! The ring, through a shared-memory link between two threads that never sleep.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use criterion::{Bencher, BenchmarkId, Criterion, Throughput};
use rowire_transport::shm::ShmLink;
use rowire_transport::{Budget, Link};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();

    let mut group = criterion.benchmark_group("throughput");
    for len in [256, 4 << 10, 64 << 10, 256 << 10] {
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::from_parameter(len), |b| exchange(b, len, 0));
    }
    group.finish();

    let mut group = criterion.benchmark_group("round-trip");
    for len in [8, 256, 4 << 10] {
        group.bench_function(BenchmarkId::from_parameter(len), |b| exchange(b, len, len));
    }
    group.finish();

    criterion.final_summary();
}

/// Times sending `up` bytes to a peer that copies them out and answers with `down` bytes.
fn exchange(bencher: &mut Bencher<'_>, up: usize, down: usize) {
    let (mut near, mut far) = pair().expect("a shared-memory link");
    let (mut ours, mut theirs, done) = (vec![1; up], vec![0; up], AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while receive(&mut far, &mut theirs, &done) {
                send(&mut far, &theirs[..down]);
            }
        });
        bencher.iter(|| {
            send(&mut near, &ours);
            receive(&mut near, &mut ours[..down], &done)
        });
        done.store(true, Relaxed);
    });
}

fn pair() -> io::Result<(ShmLink, ShmLink)> {
    let ((near, far), capacity) = (UnixStream::pair()?, Budget::LARGEST_RING);
    Ok((ShmLink::offer(near, capacity)?, ShmLink::accept(far, capacity)?))
}

fn send(link: &mut ShmLink, bytes: &[u8]) {
    if bytes.is_empty() {
        return;
    }
    while link.reserve(bytes.len()).expect("a live peer").is_none() {
        std::hint::spin_loop();
    }
    link.send_from(&[bytes]).and_then(|()| link.flush()).expect("a live peer");
}

/// Fills `target`, unless the benchmark is `done` first.
fn receive(link: &mut ShmLink, mut target: &mut [u8], done: &AtomicBool) -> bool {
    while !target.is_empty() && !done.load(Relaxed) {
        match link.receive_into(target).expect("a live peer") {
            0 => std::hint::spin_loop(),
            len => target = &mut target[len..],
        }
    }
    target.is_empty()
}
