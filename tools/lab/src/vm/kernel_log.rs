//! Reading the guest's console: did the kernel complain, and which lines show it?

/// How the kernel's reports of its own bugs begin. Mere error messages are not among them: a file
/// system that meets a damaged disk is right to print one.
const FAULTS: &[&str] = &[
    "WARNING: ",
    "BUG: ",
    "BUG ",
    "kernel BUG at",
    "Oops",
    "general protection fault",
    "Kernel panic",
    "INFO: task ",
    "watchdog: BUG: ",
    "rcu: INFO: ",
    "UBSAN: ",
    "VFS: Busy inodes",
    // With too little memory, the guest would otherwise go on without some of Wappa's files.
    "Initramfs unpacking failed",
];

const LINES_BEFORE: usize = 10;
const LINES_SHOWN: usize = 150;

pub struct Fault<'a> {
    pub headline: &'a str,
    pub excerpt: &'a [&'a str],
}

/// The first fault in the log. Later ones tend to follow from it.
pub fn first_fault<'a>(log: &'a [&'a str]) -> Option<Fault<'a>> {
    let is_fault = |line: &&str| FAULTS.iter().any(|start| message(line).starts_with(start));
    let index = log.iter().position(is_fault)?;
    let from = &log[index.saturating_sub(LINES_BEFORE)..];
    Some(Fault { headline: message(log[index]), excerpt: &from[..from.len().min(LINES_SHOWN)] })
}

pub fn tail<'a>(log: &'a [&'a str]) -> &'a [&'a str] {
    &log[log.len().saturating_sub(LINES_SHOWN)..]
}

/// A line without the time and the caller, which stand before it in brackets.
fn message(mut line: &str) -> &str {
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
        line = rest;
    }
    line.trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_fault_is_found() {
        for headline in [
            "WARNING: CPU: 1 PID: 212 at fs/inode.c:340 drop_nlink+0x2e/0x40",
            "WARNING: fs/inode.c:417 at drop_nlink+0x2e/0x40, CPU#1: rm/212",
            "BUG: kernel NULL pointer dereference, address: 0000000000000008",
            "BUG kmalloc-64 (Tainted: G OE): Poison overwritten",
            "kernel BUG at fs/inode.c:613!",
            "Oops: general protection fault, probably for non-canonical address",
            "INFO: task sync:230 blocked for more than 120 seconds.",
            "watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [cp:301]",
            "Kernel panic - not syncing: Attempted to kill init!",
        ] {
            for prefix in ["", "[    4.200000] ", "[    4.200000][  T212] "] {
                let line = format!("{prefix}{headline}\r");
                assert_eq!(first_fault(&["[ 1.0] fine", &line]).unwrap().headline, headline);
            }
        }
    }

    #[test]
    fn ordinary_messages_are_no_fault() {
        let log = [
            "[ 0.1] Speculative Return Stack Overflow: WARNING: See the documentation",
            "[ 3.0] wappa: loading out-of-tree module taints kernel.",
            "[ 3.5] wappafs: bad checksum in the file \"BUG: notes\"",
            "[ 4.0] reboot: Power down",
        ];
        assert!(first_fault(&log).is_none());
    }

    #[test]
    fn the_excerpt_surrounds_the_first_fault() {
        let mut log = ["noise"; 1000];
        (log[500], log[900]) = ("BUG: first", "BUG: second");
        let fault = first_fault(&log).unwrap();
        assert_eq!(fault.excerpt.len(), LINES_SHOWN);
        assert_eq!(fault.excerpt[LINES_BEFORE], "BUG: first");
    }
}
