//! The names of the transports.

use serde::{Deserialize, Serialize};

/// How workers reach servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// The fastest that works, for each server.
    #[default]
    Auto,
    /// Shared memory, between processes of one user on one host.
    Shm,
    /// TCP, over IPv4 or IPv6.
    Tcp,
    /// RDMA verbs.
    Verbs,
}

impl Transport {
    /// Whether this setting lets a link use `transport`.
    pub(crate) fn allows(self, transport: Transport) -> bool {
        self == Transport::Auto || self == transport
    }
}
