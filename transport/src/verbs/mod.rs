//! Links over RDMA verbs, on InfiniBand or RoCE.
//!
//! Every build can list ports and choose among them. Only the `verbs` feature can open one, and it
//! loads libibverbs on first use.

#[cfg(any(feature = "verbs", test))]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
mod flow;
mod port;
mod rail;

use std::time::Duration;

pub use port::{Gid, Port, Protocol, ports};
pub use rail::{NicSpec, Rail, rails, rails_to};

cfg_select! {
    feature = "verbs" => {
        mod adapter;
        mod library;
        mod link;
        mod queue_pair;
        mod queues;
        mod ring;
        mod setup;

        pub use library::check_library;
        pub use setup::Devices;
    }
    _ => {
        mod absent;

        pub use absent::{Devices, check_library};
    }
}

/// Our end of a link that is to be.
#[derive(Clone, Copy, Debug)]
pub struct End<'a> {
    /// The port and GID.
    pub rail: &'a Rail,
    /// Links of one lane share their queues, and only one thread at a time may drive them.
    pub lane: u32,
    /// About how many links the lane will have.
    pub links: usize,
    /// The size of each ring, on which both ends have agreed.
    pub capacity: usize,
    /// How long the peer's NIC may fail to answer.
    pub timeout: Duration,
}
