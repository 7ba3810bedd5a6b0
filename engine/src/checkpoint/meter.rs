//! The progress of a save or a load, as its caller sees it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::lock;
use crate::protocol::checkpoint::Progress;

#[derive(Default)]
pub(crate) struct Meter {
    notes: AtomicU64,
    bar: Mutex<Option<ProgressBar>>,
}

impl Meter {
    /// Changes whenever there has been progress.
    pub fn notes(&self) -> u64 {
        self.notes.load(Relaxed)
    }

    pub fn note(&self, Progress { done, total }: Progress) {
        self.notes.fetch_add(1, Relaxed);
        if let Some(bar) = &*lock(&self.bar) {
            bar.set_length(total);
            bar.set_position(done);
        }
    }

    /// Shows what is noted during `work` as a bar, if the standard error is a terminal.
    pub fn show<T>(&self, doing: &'static str, work: impl FnOnce() -> T) -> T {
        let template =
            "{prefix} {bar:30} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec}";
        let style = ProgressStyle::with_template(template);
        let bar = ProgressBar::new(0).with_prefix(doing).with_finish(ProgressFinish::AndClear);
        *lock(&self.bar) = style.ok().map(|style| bar.with_style(style));
        let result = work();
        *lock(&self.bar) = None;
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, OnceLock};
    use std::time::{Duration, Instant};

    use crate::ErrorKind;
    use crate::config::Patience;
    use crate::protocol::control::{Notice, Purpose, Request};
    use crate::worker::catalog::Catalog;
    use crate::worker::driver::{Control, Driver};
    use crate::worker::scheduler::Mail;

    struct Deaf;

    impl Control for Deaf {
        fn send(&mut self, _: Request) {}
        fn hang_up(&mut self) {}
    }

    /// The news comes from the interrupt hook, which the waiting thread itself calls.
    #[test]
    fn the_timeout_runs_from_the_last_progress() {
        let (timeout, began) = (Duration::from_secs(2), Instant::now());
        let slot = Arc::new(OnceLock::<Arc<Driver>>::new());
        let driver = slot.clone();
        let hook = move || {
            let moving = driver.get().filter(|_| began.elapsed() < timeout * 3 / 2);
            moving
                .inspect(|it| Catalog::default().deliver(Notice::Progress(Default::default()), it));
            false
        };
        let patience = Patience { timeout, interrupt: Some(Arc::new(hook)) };
        let driver = slot.get_or_init(|| Driver::new(patience, |_| Ok(Box::new(Deaf))).unwrap());
        let error = driver.meet(Some(Purpose::CatchUp)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(began.elapsed() > timeout * 3 / 2, "it gave up while there was progress");
        driver.post(Mail::Fail(error));
        driver.stop();
    }
}
