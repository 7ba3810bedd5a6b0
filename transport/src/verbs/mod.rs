//! Links over RDMA verbs, on InfiniBand or RoCE.

mod port;
mod rail;

pub use port::{Gid, Port, Protocol, ports};
pub use rail::{Rail, Wanted, rails, rails_to};

/// Whether this build and this host can use verbs at all. The error says what to do.
pub fn check_library() -> Result<(), String> {
    Err("this build of Rowire has no verbs transport; build it with --features verbs".into())
}
