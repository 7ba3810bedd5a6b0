//! Results on standard output, and progress on standard error.

mod comparison;
mod json;
mod record;
mod text;

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) use self::comparison::{Comparison, Trial};
pub(crate) use self::record::Record;
use self::text::Row;
use crate::{Cluster, Error, Medium, Result};

/// How results are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Tables.
    Text,
    /// One JSON object a line.
    Json,
}

pub(crate) struct Report {
    format: Format,
    cluster: Cluster,
    /// Where the figures come from, in words that follow a description of the cluster.
    place: &'static str,
    /// Whether the GPUs are those of the stand-in driver.
    emulated: bool,
    /// Of the table that was last printed to.
    heading: Option<String>,
    /// Hidden unless standard error is a terminal. It is redrawn only between measurements.
    progress: ProgressBar,
}

impl Report {
    /// For a run that will call [`Report::begin`] `stages` times.
    pub fn new(format: Format, cluster: Cluster, stages: usize) -> Report {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let progress =
            ProgressBar::new(stages as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        Report {
            format,
            cluster,
            place: text::ON_THIS_HOST,
            emulated: false,
            heading: None,
            progress,
        }
    }

    /// Likewise, for a job that a launcher started.
    pub fn of_launched(format: Format, cluster: Cluster, stages: usize) -> Report {
        Report { place: text::LAUNCHED, ..Report::new(format, cluster, stages) }
    }

    /// Likewise, for trials on GPUs.
    pub fn of_gpus(format: Format, cluster: Cluster, stages: usize, emulated: bool) -> Report {
        Report { place: text::ON_GPUS, emulated, ..Report::new(format, cluster, stages) }
    }

    pub fn begin(&self, stage: String) {
        self.progress.inc(1);
        self.progress.set_message(stage);
        self.progress.force_draw();
    }

    pub fn record(&mut self, record: &Record) -> Result<()> {
        let lines = match self.format {
            Format::Text => Ok(self.under_heading(text::record(record))),
            Format::Json => json::record(record),
        };
        self.print(lines)
    }

    pub fn comparison(&mut self, comparison: &Comparison) -> Result<()> {
        let lines = match self.format {
            Format::Text => Ok(self.under_heading(text::comparison(comparison, self.emulated))),
            Format::Json => json::comparison(comparison, self.emulated),
        };
        self.print(lines)
    }

    pub fn idle(&mut self, medium: Medium, share: f64) -> Result<()> {
        let lines = match self.format {
            Format::Text => Ok(self.under_heading(text::idle(medium, share))),
            Format::Json => json::idle(medium, self.cluster, share),
        };
        self.print(lines)
    }

    /// A row's line, after whatever must introduce it.
    fn under_heading(&mut self, Row { heading, line }: Row) -> String {
        match self.heading.replace(heading.clone()) {
            Some(previous) if previous == heading => line,
            Some(_) => format!("\n{heading}\n{line}"),
            None => format!("{}\n\n{heading}\n{line}", text::preamble(self.cluster, self.place)),
        }
    }

    fn print(&self, lines: serde_json::Result<String>) -> Result<()> {
        let printed = self.progress.suspend(|| writeln!(io::stdout(), "{}", lines?));
        printed.map_err(Error::io("print the results"))
    }
}
