//! Keeping a thread and its memory on one NUMA node.

use std::{fmt, io, ptr};

use libc::{MPOL_DEFAULT, MPOL_PREFERRED, SYS_get_mempolicy, SYS_set_mempolicy, c_int, c_ulong};
use rustix::thread::{CpuSet, sched_setaffinity};

/// A NUMA node, and those of its CPUs that this process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Affinity {
    node: usize,
    cpus: Vec<usize>,
}

impl Affinity {
    pub(super) fn new(node: usize, cpus: Vec<usize>) -> Affinity {
        Affinity { node, cpus }
    }

    /// The node.
    pub fn node(&self) -> usize {
        self.node
    }

    /// The CPUs, in order. There is at least one.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    /// Keeps the calling thread on the CPUs, and takes its new pages from the node while that has
    /// any. Either may be refused, as containers often do, which costs only speed.
    pub fn bind_thread(&self) {
        let mut cpus = CpuSet::new();
        for &cpu in self.cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
            cpus.set(cpu);
        }
        if let Err(error) = sched_setaffinity(None, &cpus) {
            tracing::debug!("cannot bind a thread to {self}: {error}");
        }
        if let Err(error) = prefer(self.node) {
            tracing::debug!("cannot prefer the memory of NUMA node {}: {error}", self.node);
        }
    }
}

/// Leaves alone a policy that the user chose, with `numactl` for one.
fn prefer(node: usize) -> io::Result<()> {
    const BITS: usize = c_ulong::BITS as usize;
    let checked = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };

    let mut policy: c_int = MPOL_DEFAULT;
    let none = ptr::null_mut::<c_ulong>();
    // SAFETY: given no mask and no address, the kernel writes only the int that `policy` is.
    checked(unsafe {
        libc::syscall(SYS_get_mempolicy, &raw mut policy, none, 0usize, none, 0usize)
    })?;
    if policy != MPOL_DEFAULT {
        return Ok(());
    }
    let mut mask: Vec<c_ulong> = vec![0; node / BITS + 1];
    mask[node / BITS] = 1 << (node % BITS);
    // SAFETY: the kernel reads one bit fewer than it is told to, which is all of `mask`.
    checked(unsafe {
        libc::syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.as_ptr(), mask.len() * BITS + 1)
    })
}

/// As in `NUMA node 1, CPUs 16-31,48`.
impl fmt::Display for Affinity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        write!(f, "NUMA node {}, CPUs {}", self.node, runs.collect::<Vec<_>>().join(","))
    }
}
