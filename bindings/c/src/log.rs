//! The engine's log, on stderr.

use std::ffi::c_char;
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::writer::MakeWriterExt;

use crate::argument::text;
use crate::status::{RowireStatus, bail, guard};

const LEVELS: [(&str, LevelFilter); 3] =
    [("off", LevelFilter::OFF), ("warn", LevelFilter::WARN), ("info", LevelFilter::INFO)];

/// An index of `LEVELS`.
static LEVEL: AtomicUsize = AtomicUsize::new(1);

pub(crate) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let is_wanted = |line: &Metadata<'_>| *line.level() <= LEVELS[LEVEL.load(Relaxed)].1;
        let logger = tracing_subscriber::fmt()
            .with_writer(std::io::stderr.with_filter(is_wanted))
            .with_max_level(Level::INFO)
            // It would report a closed stderr on stderr, with a panic.
            .log_internal_errors(false);
        tracing::subscriber::set_global_default(logger.finish()).ok();
    });
}

/// Sets what the whole process logs on stderr: "off", "warn" (the default) or "info".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_set_log_level(level: *const c_char) -> RowireStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let level = unsafe { text(level, "level") }?;
        let Some(index) = LEVELS.iter().position(|&(name, _)| name == level) else {
            bail!(ROWIRE_CONFIG, "unknown log level {level:?}; choose from off, warn, info");
        };
        LEVEL.store(index, Relaxed);
        Ok(())
    })
}
