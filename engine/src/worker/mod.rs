//! The worker's side: calls become ops, ops become frames, and answers fill outputs.
//!
//! [`scheduler::Scheduler`] is the state machine, and [`driver::Driver`] lends it a thread.

pub(crate) mod catalog;
mod direct;
pub(crate) mod driver;
mod fetch;
mod gpu;
pub(crate) mod inline;
pub(crate) mod loan;
mod meeting;
pub(crate) mod op;
pub(crate) mod queue;
pub(crate) mod route;
pub(crate) mod scheduler;
mod send;
mod stall;

/// Names one call, or one list of calls, from its start until its result is taken.
pub(crate) type Ticket = u64;
