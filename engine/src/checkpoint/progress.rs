//! The progress of a save or a load, as its caller sees it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::lock;
use crate::protocol::checkpoint::Progress;

#[derive(Default)]
pub(crate) struct ProgressMeter {
    updates: AtomicU64,
    bar: Mutex<Option<ProgressBar>>,
}

impl ProgressMeter {
    /// Changes whenever there has been progress.
    pub fn updates(&self) -> u64 {
        self.updates.load(Relaxed)
    }

    pub fn update(&self, Progress { done, total }: Progress) {
        self.updates.fetch_add(1, Relaxed);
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
