//! The worker's side: calls become ops, ops become frames, and answers fill outputs.
//!
//! [`scheduler::OpScheduler`] is the state machine, and the node's driver lends it a thread.

pub(crate) mod borrow;
mod collective;
mod direct;
mod gpu;
pub(crate) mod op;
pub(crate) mod queue;
pub(crate) mod route;
pub(crate) mod scheduler;
pub(crate) mod selection;
mod sink;
mod source;
mod stall;

/// Names one call, or one list of calls, from its start until its result is taken.
pub(crate) type Ticket = u64;
