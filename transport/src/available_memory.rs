//! How much more memory this process can take before the out-of-memory killer comes.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Smaller allocations are checked only once they add up to this: a check reads half a dozen files.
const UNCHECKED: usize = 4 << 20;
/// Kept free for unchecked allocations, and for stacks and sockets.
const MARGIN: usize = 16 << 20;
const STEP: usize = 2 << 20;

/// The names of a cgroup's files and statistics, in version 2 and in version 1.
struct CgroupFiles {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const VERSIONS: [CgroupFiles; 2] = [
    CgroupFiles {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file ", "inactive_file "],
    },
    CgroupFiles {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file ", "total_inactive_file "],
    },
];

/// Calls `allocate` on `len` bytes, piece by piece, unless they do not fit. The tighter the fit, the
/// smaller the pieces, since other threads and processes may be allocating too.
pub(crate) fn take(
    len: usize,
    mut allocate: impl FnMut(Range<usize>) -> io::Result<()>,
) -> io::Result<()> {
    let mut taken = 0;
    while taken < len {
        let spare = check_rest(len, taken)?;
        let end = len.min(taken + (spare / 256).next_multiple_of(STEP).clamp(STEP, 8 * STEP));
        allocate(taken..end)?;
        taken = end;
    }
    Ok(())
}

/// Refuses `len` bytes that do not fit.
pub(crate) fn check(len: usize) -> io::Result<()> {
    check_rest(len, 0).map(drop)
}

/// The memory that would be left after `len` bytes, of which some are `taken` already.
fn check_rest(len: usize, taken: usize) -> io::Result<usize> {
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let is_due = len >= UNCHECKED || ASKED.fetch_add(len, Relaxed) + len >= UNCHECKED;
    if !is_due {
        return Ok(usize::MAX);
    }
    let Some((free, place)) = available(Path::new("/")) else { return Ok(usize::MAX) };
    // The fraction is for page tables.
    let free = free.saturating_sub(MARGIN + len.min(free) / 256) + taken;
    if free >= len {
        ASKED.store(0, Relaxed);
    }
    free.checked_sub(len).ok_or_else(|| {
        let why = format!("{len} bytes are needed and {free} are available {place}");
        io::Error::new(io::ErrorKind::OutOfMemory, why)
    })
}

/// The least of what the host and each of our cgroups could still give, and which that is.
fn available(root: &Path) -> Option<(usize, &'static str)> {
    let host =
        number(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| (kib * 1024, "on this host"));
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_it =
            |names: &&CgroupFiles| controllers.split(',').any(|name| name == names.controller);
        let names = VERSIONS.iter().find(is_it)?;
        // A container may see its own cgroup at the top, under any name.
        let top = root.join("sys/fs/cgroup").join(names.controller);
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        folders.filter_map(|folder| available_in(&top.join(folder), names)).min()
    });
    groups.map(|free| (free, "under the cgroup's memory limit")).chain(host).min()
}

fn available_in(group: &Path, names: &CgroupFiles) -> Option<usize> {
    let limit = number(&group.join(names.limit), "")?;
    let usage = number(&group.join(names.usage), "")?;
    // Cached files count as used, but give way.
    let cache = names.cache.iter().filter_map(|name| number(&group.join("memory.stat"), name));
    Some(limit.saturating_sub(usage.saturating_sub(cache.sum())))
}

/// The number after `label`, on the first line of `file` that starts with it.
fn number(file: &Path, label: &str) -> Option<usize> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> (usize, &'static str) {
        let root = tempfile::tempdir().unwrap();
        let host = ("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   1000 kB\n");
        for (file, text) in
            files.iter().chain([&host]).map(|(file, text)| (root.path().join(file), text))
        {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        available(root.path()).unwrap()
    }

    #[test]
    fn the_tightest_ancestor_counts_and_its_cache_does_not() {
        let files = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.current", "100\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "4000\n"),
            ("sys/fs/cgroup/job/memory.stat", "shmem 700\ninactive_file 300\nactive_file 20\n"),
        ];
        assert_eq!(available_with(&files), (1320, "under the cgroup's memory limit"));
        assert_eq!(available_with(&files[..3]), (1_024_000, "on this host"));
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_top() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 300\n"),
        ];
        assert_eq!(available_with(&files).0, 1300);
    }
}
