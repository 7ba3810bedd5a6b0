//! Seeing inside a running job, for `rowire status` and for Prometheus.
//!
//! **Internal to Rowire.** The command and its JSON are stable; this module is not.
//!
//! The coordinator gives a `Roll`, and each lane a `Sample` of counters that only its own thread
//! touches. An observer never joins the job, and no thread of the job ever waits for one.

pub(crate) mod exporter;
mod gather;
mod metrics;
mod report;
pub(crate) mod sample;

pub use self::gather::look;
pub use self::report::{
    Cause, Lane, Link, Member, Part, Report, Slice, State, Table, Traffic, Wait,
};
