//! Running the two sides of a bare link on a core each.

use std::io;
use std::thread::{self, ScopedJoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Runs `worker` and `server` at once, on the first two cores that we may use. Each has a thread
/// that ends with it, so the caller's affinity, which children inherit, never changes.
///
/// `server` must return once `worker` has been dropped, whether or not it ran.
pub(super) fn apart<T: Send>(
    worker: impl FnOnce() -> io::Result<T> + Send,
    server: impl FnOnce() -> io::Result<()> + Send,
) -> io::Result<T> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let (first, second) = (cores.next(), cores.next());
    thread::scope(|scope| {
        let server = thread::Builder::new().spawn_scoped(scope, || on_core(second, server))?;
        let worker = thread::Builder::new().spawn_scoped(scope, || on_core(first, worker))?;
        let (result, served) = (join(worker), join(server));
        result.and_then(|result| served.map(|()| result))
    })
}

fn on_core<T>(core: Option<usize>, work: impl FnOnce() -> T) -> T {
    if let Some(core) = core {
        let mut only = CpuSet::new();
        only.set(core);
        // Where this is forbidden, the scheduler's choice will do.
        sched_setaffinity(None, &only).ok();
    }
    work()
}

fn join<T>(thread: ScopedJoinHandle<'_, io::Result<T>>) -> io::Result<T> {
    thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")))
}

/// Polls until `attempt` gives something. It yields after every `patience` failures, which a
/// running peer rarely causes, so that a peer on the same core gets its turn.
pub(super) fn poll<T>(patience: u32, mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(result) = (0..patience).find_map(|_| attempt()) {
            return result;
        }
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caller_keeps_its_affinity() {
        let before = sched_getaffinity(None).unwrap();
        let cores = apart(|| Ok(sched_getaffinity(None)?.count()), || Ok(())).unwrap();
        assert_eq!((cores, sched_getaffinity(None).unwrap()), (1, before));
    }
}
