//! What `rowire status` needs of the engine.
//!
//! **Internal to Rowire.** The command and its JSON are stable; this module is not.

pub use crate::node::status::gather::look;
pub use crate::protocol::report::{
    JobReport, LaneReport, LinkReport, MemberReport, MemberRole, MemberState, SliceReport,
    TableReport, TrafficCounts, WaitCause, WaitReport,
};
