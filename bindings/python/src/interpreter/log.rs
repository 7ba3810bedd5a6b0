//! Carrying the engine's log lines to Python's `logging`.

use std::fmt::{self, Write};
use std::time::SystemTime;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::process::{Deferred, Process};

/// Not done at import, because the `rowire` command prints its own lines.
pub fn forward_logs() {
    // It fails only when it has been done before.
    tracing::subscriber::set_global_default(Forwarder).ok();
}

pub struct Line {
    origin: &'static Metadata<'static>,
    time: SystemTime,
    text: String,
}

impl Line {
    pub fn emit(self, py: Python<'_>) -> PyResult<()> {
        let level = match *self.origin.level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let age = self.time.elapsed().unwrap_or_default().as_secs_f64();
        let (file, line) = (self.origin.file().unwrap_or(""), self.origin.line().unwrap_or(0));
        py.import("rowire._log")?.call_method1("emit", (level, file, line, age, self.text))?;
        Ok(())
    }
}

struct Forwarder;

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            }
            .ok();
        });
        let line = Line { origin: event.metadata(), time: SystemTime::now(), text };
        Process::current().defer(Deferred::Log(line));
    }

    // Spans are never enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
