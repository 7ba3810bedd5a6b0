//! What the system allows this process, and so a job started beside it.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

/// A limit that is `None` is unlimited.
#[derive(Debug, Default, Serialize)]
pub(super) struct Limits {
    /// The hard limit, to which RDMA raises the soft one.
    pub locked_bytes: Option<u64>,
    /// Whether `CAP_IPC_LOCK` lifts that limit.
    pub lock_exempt: bool,
    pub open_files: Option<u64>,
    /// The kernel's modes for transparent huge pages, if it has them.
    pub huge_pages: Option<String>,
    pub shared_huge_pages: Option<String>,
}

impl Limits {
    pub fn read() -> Limits {
        Limits {
            locked_bytes: getrlimit(Resource::Memlock).maximum,
            lock_exempt: is_lock_exempt(),
            open_files: getrlimit(Resource::Nofile).current,
            huge_pages: huge_page_mode("enabled"),
            shared_huge_pages: huge_page_mode("shmem_enabled"),
        }
    }

    /// The locked-memory limit in words.
    pub fn locked(&self) -> String {
        match self.locked_bytes {
            None => "unlimited".into(),
            Some(bytes) if bytes > 0 && bytes % (1 << 20) == 0 => format!("{} MiB", bytes >> 20),
            Some(bytes) => format!("{} KiB", bytes >> 10),
        }
    }
}

/// The capability counts only in the first user namespace, which maps every id to itself.
fn is_lock_exempt() -> bool {
    let first = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map").map_or(true, first)
}

/// The file reads like `always [madvise] never`.
fn huge_page_mode(file: &str) -> Option<String> {
    let modes = fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{file}")).ok()?;
    Some(modes.split(['[', ']']).nth(1)?.to_owned())
}
