//! Finding a Slurm node whose name is not a host's.

use std::process::{Command, Stdio};

use super::socket;
use crate::config::Root;

/// A `NodeName` may be any string. If one that is the root does not resolve, this puts the node's
/// `NodeAddr` in its place.
pub(crate) fn use_node_address(root: &mut Root) {
    if let Root::Address(address) = root
        && address.is_from_slurm()
        && socket::resolve(&address.host, address.port).is_err()
        && let Some(host) = node_address(&address.host)
    {
        address.host = host;
    }
}

/// `scontrol` gives up by itself, after Slurm's `MessageTimeout`.
fn node_address(node: &str) -> Option<String> {
    let mut scontrol = Command::new("scontrol");
    let output = scontrol.args(["show", "node", node]).stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_whitespace().find_map(|word| word.strip_prefix("NodeAddr=")).map(str::to_owned)
}
