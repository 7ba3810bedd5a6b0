//! Seeing inside a running job, for `rowire status` and for Prometheus.
//!
//! The coordinator gives a `JobSnapshot`, and each lane a `Sample` of counters that only its own
//! thread touches. An observer never joins the job, and no thread of the job ever waits for one.

pub(super) mod exporter;
pub(crate) mod gather;
pub(super) mod inquiry;
mod metrics;
