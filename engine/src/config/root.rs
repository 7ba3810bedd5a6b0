//! Where a job's coordinator is found.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Rendezvous, Token, home};
use crate::error::{Result, bail};

/// How messages name the setting.
pub(super) const ROOT: &str = "root (ROWIRE_ROOT)";
/// Stands for the setting of a root that follows from a Slurm step.
pub(super) const SLURM: &str = "SLURM_STEP_NODELIST";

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
    /// A key in PyTorch's store, which runs on `host`. The ranks find out a `spread` that their
    /// launcher does not tell.
    Store { store: Arc<dyn Rendezvous>, key: String, host: Option<String>, spread: Option<Spread> },
}

/// What a job's ranks are known to have in common.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spread {
    pub one_host: bool,
    /// All have the same user's key, so none needs to be sent the token.
    pub one_key: bool,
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

/// What an address exchange holds: an invitation, and perhaps the job's token on a second line.
#[derive(Clone, Debug)]
pub(crate) struct Posting {
    pub invitation: Invitation,
    pub token: Option<Token>,
}

impl Root {
    pub(super) fn parse(text: &str) -> Result<Root> {
        let is_bare_path = text.contains('/') && !text.contains("://");
        if let Some(path) = text.strip_prefix("file://").or(is_bare_path.then_some(text)) {
            if path.is_empty() || path.ends_with('/') {
                bail!(Config, "root {text:?} names a folder; give a file in it, or a host:port");
            }
            let path = home::expand(Path::new(path));
            return Ok(Root::AddressExchange(AddressExchange::Shared(path)));
        }
        let address = split_port(text).and_then(|(name, port)| {
            Some(HostPort { host: host(name).ok()?, port: port.parse().ok()?, setting: ROOT })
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

/// The halves of `host:port`. Without brackets, the end of an IPv6 address is not taken for a port.
pub(super) fn split_port(text: &str) -> Option<(&str, &str)> {
    text.rsplit_once(':').filter(|(name, _)| !name.contains(':') || name.ends_with(']'))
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
    pub fn is_from_slurm(&self) -> bool {
        self.setting == SLURM
    }

    /// What to add to an error about an address that the user never gave.
    pub fn hint(&self) -> &'static str {
        if !self.is_from_slurm() {
            return "";
        }
        "; this address follows from the Slurm step, whose first node must run task 0; otherwise \
         set root (ROWIRE_ROOT) to a file that all hosts share"
    }

    /// Whether `host` means this host's loopback wherever it is read. A host's own name often
    /// resolves to loopback as well, but only on that host.
    pub fn is_loopback(host: &str) -> bool {
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl Invitation {
    fn parse(text: &str) -> Option<Invitation> {
        let (job, addresses) = text.trim().split_once('@')?;
        let addresses = addresses.split(',').map(|address| address.parse().ok());
        Some(Invitation {
            job: u64::from_str_radix(job, 16).ok()?,
            addresses: addresses.collect::<Option<_>>()?,
        })
    }
}

impl Posting {
    pub fn parse(text: &str) -> Option<Posting> {
        let mut lines = text.trim().lines();
        let invitation = Invitation::parse(lines.next()?)?;
        let token = lines.next().map(|secret| Token::of_job(secret.trim(), invitation.job));
        lines.next().is_none().then_some(Posting { invitation, token })
    }

    /// The token's line. One that the user gave is left out.
    pub fn secret(&self) -> Option<&str> {
        self.token.as_ref()?.reveal_if_derived()
    }

    pub fn text(&self) -> String {
        match self.secret() {
            Some(secret) => format!("{}\n{secret}", self.invitation),
            None => self.invitation.to_string(),
        }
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
