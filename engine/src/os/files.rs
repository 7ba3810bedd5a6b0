//! The process's limit on open files: sharing it out, and raising it.

use std::io;
use std::os::fd::AsRawFd;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The descriptors that connections must leave free, so that the rest of the process goes on and
/// the next caller can still be told why it is refused.
const SPARE: u64 = 32;

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// A quarter of the limit: the most that one optional use, such as shared slices, may keep open.
pub(crate) fn share() -> u64 {
    limit() / 4
}

/// Raises the limit as far as is allowed, if `count` files would take more than a [`share`].
pub(crate) fn allow(count: u64) {
    if count > share() {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
    }
}

/// Raises the limit once half of it is in use. The kernel gives out the lowest free descriptor, so
/// the `newest` tells how many are.
pub(crate) fn allow_more(newest: &impl AsRawFd) {
    allow(newest.as_raw_fd() as u64 / 2);
}

/// Refuses a connection that has one of the last descriptors.
pub(crate) fn check_spare(socket: &impl AsRawFd) -> io::Result<()> {
    let limit = limit();
    if socket.as_raw_fd() as u64 + SPARE < limit {
        return Ok(());
    }
    let why = format!("the server has too many connections for its {limit} files; raise ulimit -n");
    Err(io::Error::new(io::ErrorKind::QuotaExceeded, why))
}
