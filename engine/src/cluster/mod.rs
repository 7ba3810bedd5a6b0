//! Sockets and threads: how the processes of a job find and reach each other.

mod board;
pub(crate) mod dialer;
mod door;
pub(crate) mod fabric;
pub(crate) mod files;
mod greeting;
mod handshake;
pub(crate) mod host;
mod hub;
pub(crate) mod inquiry;
pub(crate) mod interfaces;
pub(crate) mod line;
mod listeners;
mod lobby;
mod private;
mod pulse;
pub(crate) mod scheduler;
pub(crate) mod search;
mod socket;
mod wire;

use crate::error::{Error, Result};

/// What the rings of a worker, or of a server, may take in all.
pub(crate) const RING_BUDGET: usize = 256 << 20;

/// A number that no other job or server has.
pub(crate) fn nonce() -> Result<u64> {
    random().map(u64::from_ne_bytes).map_err(|error| Error::io("get random bytes", error))
}

/// The kernel fills up to 256 bytes in one call.
fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let (mut bytes, flags) = ([0; N], rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags))?;
    Ok(bytes)
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    let spawned = std::thread::Builder::new().name(format!("rowire-{name}")).spawn(run);
    spawned.map_err(|error| Error::io("start a thread", error))
}
