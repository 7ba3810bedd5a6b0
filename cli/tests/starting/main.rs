//! Starting a job in every way that people do, with real processes.
//!
//! The ignored tests need network namespaces or MPI: `ci/test launchers` runs them.

mod by_hand;
mod harness;
mod hosts;
mod launch;
mod launchers;
mod namespace;
mod own_user;
mod program;
mod strangers;
mod token;
