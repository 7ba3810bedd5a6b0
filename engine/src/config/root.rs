//! Where a job's coordinator is found.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Rendezvous;
use crate::error::{Result, bail};

/// How messages name the setting.
pub(super) const ROOT: &str = "root (ROWIRE_ROOT)";

#[derive(Clone, Debug)]
pub(crate) enum Root {
    /// Whichever job listens here, now or later.
    Address(HostPort),
    /// The coordinator picks a free port, and posts an invitation here.
    AddressExchange(AddressExchange),
    /// One job, which has started.
    Invitation(Invitation),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostPort {
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// The setting that it came from.
    pub setting: &'static str,
}

/// Where a coordinator posts its invitation, and the rest of its job looks for it.
#[derive(Clone, Debug)]
pub(crate) enum AddressExchange {
    /// A file that all hosts see.
    Shared(PathBuf),
    /// A file in the user's own part of `temp`, for a job on one host.
    Private { temp: PathBuf, launch: Launch },
    /// A key in PyTorch's store, which runs on `host`.
    Store { store: Arc<dyn Rendezvous>, key: String, host: Option<String> },
}

/// What tells one run of a launcher from the others on its host.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Launch {
    Named(String),
    /// MPICH's variables name no job, but its processes descend from one proxy.
    Proxy,
}

/// Leads to one job, and never to a later one that has its address. Written `job@address,...`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub job: u64,
    /// The coordinator's addresses, of which a caller may reach only some.
    pub addresses: Vec<SocketAddr>,
}

impl Root {
    pub(super) fn parse(text: &str) -> Result<Root> {
        let is_bare_path = text.contains('/') && !text.contains("://");
        if let Some(path) = text.strip_prefix("file://").or(is_bare_path.then_some(text)) {
            return Ok(Root::AddressExchange(AddressExchange::Shared(path.into())));
        }
        let address = text.rsplit_once(':').and_then(|(name, port)| {
            // Without brackets, the end of an IPv6 address would pass for a port.
            let host = host(name).ok().filter(|_| !name.contains(':') || name.starts_with('['))?;
            Some(HostPort { host, port: port.parse().ok()?, setting: ROOT })
        });
        match address {
            Some(address) => Ok(Root::Address(address)),
            None => bail!(
                Config,
                "root {text:?} is neither a host:port nor the path of a file (with a / in it)"
            ),
        }
    }
}

/// Checks the form of a host name or an IP address.
pub(super) fn host(text: &str) -> Result<String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_label = |label: &str| {
        label.starts_with(|c: char| c.is_ascii_alphanumeric())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let is_name = text.strip_suffix('.').unwrap_or(text).split('.').all(is_label)
        && text.contains(|c: char| c.is_ascii_alphabetic());
    if !is_name && bare.parse::<IpAddr>().is_err() {
        bail!(Config, "{text:?} is neither an IP address nor a host name");
    }
    Ok(bare.to_owned())
}

impl HostPort {
    /// Whether `host` means this host's loopback wherever it is read. A host's own name often
    /// resolves to loopback as well, but only on that host.
    pub fn is_loopback(host: &str) -> bool {
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl Invitation {
    pub fn parse(text: &str) -> Option<Invitation> {
        let (job, addresses) = text.trim().split_once('@')?;
        let addresses = addresses.split(',').map(|address| address.parse().ok());
        Some(Invitation {
            job: u64::from_str_radix(job, 16).ok()?,
            addresses: addresses.collect::<Option<_>>()?,
        })
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Root::Address(address) => address.fmt(f),
            Root::AddressExchange(AddressExchange::Shared(path)) => path.display().fmt(f),
            Root::AddressExchange(AddressExchange::Private { .. }) => {
                f.write_str("rank 0 of this launch")
            }
            Root::AddressExchange(AddressExchange::Store { key, .. }) => {
                write!(f, "{key} in PyTorch's store")
            }
            Root::Invitation(invitation) => invitation.fmt(f),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses.iter().map(SocketAddr::to_string).collect();
        write!(f, "{:016x}@{}", self.job, addresses.join(","))
    }
}
