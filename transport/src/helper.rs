//! A second core for work that is limited by how fast one core can reach memory.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::thread::{self, Thread};

use crossbeam_utils::CachePadded;

use crate::{Spinner, lock};

/// A thread that takes a part of its owner's work, if it wakes in time. The owner never waits for it
/// to start, and does without it while other threads want the core.
#[derive(Debug, Default)]
pub struct Helper {
    shared: Arc<HelperShared>,
    /// Started on first use. It holds `None` if there is no second core, or no thread to be had.
    thread: OnceLock<Option<Thread>>,
    spinner: Spinner,
}

/// What the owner and the helper thread share.
#[derive(Debug, Default)]
struct HelperShared {
    /// The helper holds the lock for as long as it runs the task.
    task: Mutex<Option<HelperTask>>,
    /// Only a hint to look at `task`.
    posted: CachePadded<AtomicBool>,
    stopped: AtomicBool,
}

type ErasedClosure = NonNull<dyn Fn() + Sync>;

#[derive(Debug)]
struct HelperTask(ErasedClosure);

// SAFETY: the closure is `Sync`, so any thread may call it.
unsafe impl Send for HelperTask {}

impl Helper {
    /// Calls `work` with each of `items`, here or on the helper, and returns when all are done.
    pub fn share<T>(&mut self, items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        let thread = self.thread.get_or_init(|| start(&self.shared));
        let Some(thread) = thread.as_ref().filter(|_| !self.spinner.is_crowded()) else {
            return items.for_each(work);
        };
        let items = CachePadded::new(Mutex::new(items));
        let task = || std::iter::from_fn(|| lock(&items).next()).for_each(&work);
        let borrowed = NonNull::from(&task as &(dyn Fn() + Sync));
        // SAFETY: only the lifetime changes. `posted` takes the task back, under the lock that the
        // helper runs it under, before the closure is gone; also if `work` panics.
        let erased = unsafe {
            std::mem::transmute::<NonNull<dyn Fn() + Sync + '_>, ErasedClosure>(borrowed)
        };
        let posted = PostedTask { shared: &self.shared, spinner: &mut self.spinner };
        *lock(&self.shared.task) = Some(HelperTask(erased));
        self.shared.posted.store(true, Relaxed);
        thread.unpark();
        task();
        drop(posted);
        assert!(!self.shared.task.is_poisoned(), "the helper thread panicked");
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Relaxed);
        if let Some(Some(thread)) = self.thread.get() {
            thread.unpark();
        }
    }
}

/// A task that the helper may take. Dropping this withdraws it, or waits until it has been run.
struct PostedTask<'a> {
    shared: &'a HelperShared,
    spinner: &'a mut Spinner,
}

impl Drop for PostedTask<'_> {
    fn drop(&mut self) {
        self.shared.posted.store(false, Relaxed);
        // The helper's last item is usually done far sooner than a sleep would be.
        let is_running = || matches!(self.shared.task.try_lock(), Err(TryLockError::WouldBlock));
        self.spinner.reset();
        while is_running() && self.spinner.spin() {}
        *lock(&self.shared.task) = None;
    }
}

fn start(shared: &Arc<HelperShared>) -> Option<Thread> {
    if !thread::available_parallelism().is_ok_and(|cores| cores.get() > 1) {
        return None;
    }
    let shared = shared.clone();
    let spawned = thread::Builder::new().name("rowire-helper".into()).spawn(move || help(&shared));
    Some(spawned.ok()?.thread().clone())
}

fn help(shared: &HelperShared) {
    let mut spinner = Spinner::roaming();
    while !shared.stopped.load(Relaxed) {
        if shared.posted.load(Relaxed) {
            shared.posted.store(false, Relaxed);
            let mut posted = lock(&shared.task);
            if let Some(HelperTask(task)) = posted.take() {
                // SAFETY: the closure lives until its owner has had the lock that we hold.
                unsafe { task.as_ref()() };
            }
            spinner.reset();
        } else if !spinner.spin() {
            thread::park();
        }
    }
}
