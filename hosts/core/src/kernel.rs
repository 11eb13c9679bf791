//! What this machine's kernel does that the FUSE protocol does not announce.

use std::fs;

/// Whether it is this release or a later one.
pub fn is_from(first: [u32; 2]) -> bool {
    is_release_from(rustix::system::uname().release().to_bytes(), first)
}

fn is_release_from(release: &[u8], first: [u32; 2]) -> bool {
    let number = |digits| str::from_utf8(digits).ok()?.parse::<u32>().ok();
    release.split(|byte| !byte.is_ascii_digit()).take(2).map_while(number).ge(first)
}

/// How much dirty data it lets one FUSE mount have: a hundredth of the machine's limit.
pub fn dirty_bytes_per_mount() -> u64 {
    let setting =
        |name| fs::read_to_string(format!("/proc/sys/vm/{name}")).ok()?.trim().parse::<u64>().ok();
    let machine = rustix::system::sysinfo();
    let memory_bytes = machine.totalram * u64::from(machine.mem_unit);
    let by_ratio = memory_bytes / 100 * setting("dirty_ratio").unwrap_or(100);
    by_ratio.max(setting("dirty_bytes").unwrap_or(0)) / 100
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        let releases = ["6.12.117+deb13-amd64", "7.2.9", "odd", "7.3-rc1", "7.10.0", "10.0"];
        let are_recent = releases.map(|it| is_release_from(it.as_bytes(), [7, 3]));
        assert_eq!(are_recent, [false, false, false, true, true, true]);
    }
}
