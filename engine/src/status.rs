//! What `rowire status` and `rowire launch` need of the engine.
//!
//! **Internal to Rowire.** The command and its JSON are stable; this module is not.

pub use crate::net::job_record::is_in_a_job;
pub use crate::node::status::gather::{jobs_on_this_host, look};
pub use crate::protocol::report::{
    JobReport, LaneReport, LinkReport, MemberReport, MemberRole, MemberState, SliceReport,
    TableReport, TrafficCounts, WaitCause, WaitReport,
};
