//! Settings that are a choice among names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, bail};

/// The kind of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Tables live in this process, in host memory.
    Local,
    /// Tables live in this process, each where its initial value does.
    Device,
    /// Tables live on servers, and a round is one push from every worker.
    DistSync,
    /// Tables live on servers, and each push is a round.
    DistAsync,
}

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

/// The first name of each value is the one that it prints.
macro_rules! named {
    ($type:ident, $what:literal, $($name:literal => $value:ident),* $(,)?) => {
        impl $type {
            const NAMES: &[(&str, $type)] = &[$(($name, $type::$value)),*];
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<$type> {
                match $type::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
                    Some(&(_, value)) => Ok(value),
                    None => bail!(Config, "unknown {} {text:?}; choose from {}", $what, [$($name),*].join(", ")),
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad($type::NAMES.iter().find(|(_, value)| value == self).map_or("", |(name, _)| name))
            }
        }
    };
}

named! {
    Kind, "kind of store",
    "local" => Local,
    "device" => Device,
    "nccl" => Device,
    "dist_sync" => DistSync,
    "dist" => DistSync,
    "dist_device_sync" => DistSync,
    "dist_sync_device" => DistSync,
    "dist_async" => DistAsync,
    "dist_device_async" => DistAsync,
    "dist_async_device" => DistAsync,
}

named!(Transport, "transport", "auto" => Auto, "shm" => Shm, "tcp" => Tcp, "verbs" => Verbs);
