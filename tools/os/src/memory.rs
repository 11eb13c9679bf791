//! How much memory a server may use for caching.

use std::fs;
use std::path::Path;

const MIN_CACHE_BYTES: u64 = 64 << 20;
/// Nothing asks a server to give memory back, as the kernel asks its own file systems.
const MAX_CACHE_BYTES: u64 = 1 << 30;

/// The default for [`wappa::Mount::cache_bytes`]: a sixteenth of what this process can have.
pub fn default_cache_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let memory_bytes = machine.totalram * u64::from(machine.mem_unit);
    let usable_bytes = cgroup_limit_bytes().map_or(memory_bytes, |limit| limit.min(memory_bytes));
    (usable_bytes / 16).clamp(MIN_CACHE_BYTES, MAX_CACHE_BYTES)
}

fn cgroup_limit_bytes() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |group: &Path| {
        let path = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        fs::read_to_string(path).ok()?.trim().parse().ok()
    };
    Path::new(own).ancestors().filter_map(limit).min()
}
