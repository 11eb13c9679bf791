//! What `/proc` knows of a caller. A request names only its thread, user and main group.

use std::collections::HashMap;
use std::fs;

use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_gettime};
use wappa::sync::Mutex;
use wappa::{Caller, Process, host::Witness};

/// `/proc` dates a start in these, so it could not tell two threads with one id apart within one.
const TICK_NS: u64 = 10_000_000;
/// A new thread is soon likely to run another program, so its first calls are all looked up.
const EAGER_LOOKS: u32 = 4;
const MAX_THREADS: usize = 1024;

struct Known {
    process: Process,
    looks: u32,
}

/// Looking a thread up costs as much as a request, so the answers are kept for a tick.
#[derive(Default)]
pub(crate) struct Callers(Mutex<HashMap<u32, Known>>);

impl Witness for Callers {
    fn process(&self, caller: Caller) -> Process {
        let now = clock_gettime(ClockId::Boottime);
        let now_ns = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
        let known = self.0.lock().get(&caller.pid).map(|it| (it.process, it.looks));
        let mut process = match known {
            Some((it, EAGER_LOOKS..)) if now_ns.saturating_sub(it.seen_ns) < TICK_NS => it,
            // A file is released after its opener has gone.
            _ => (self.look_up(caller.pid, now_ns).or(known.map(|(process, _)| process)))
                .unwrap_or(Process::new(caller.pid, 0, [0; _], 0)),
        };
        process.seen_ns = now_ns;
        process
    }

    fn has_group(&self, caller: Caller, gid: u32) -> bool {
        let groups = status(caller.pid, "Groups:").unwrap_or_default();
        groups.split_whitespace().any(|group| group.parse() == Ok(gid))
    }
}

impl Callers {
    fn look_up(&self, thread: u32, now_ns: u64) -> Option<Process> {
        let pid = status(thread, "Tgid:")?.trim().parse().ok()?;
        let (name, started) = parse_stat(&fs::read(format!("/proc/{pid}/stat")).ok()?)?;
        let process = Process::new(pid, started, name, now_ns);
        let mut threads = self.0.lock();
        if threads.len() >= MAX_THREADS {
            threads.clear();
        }
        let earlier = threads.get(&thread).filter(|known| known.process.started == started);
        let looks = earlier.map_or(1, |known| known.looks.saturating_add(1));
        threads.insert(thread, Known { process, looks });
        Some(process)
    }
}

/// Whether the caller has a capability. Where `/proc` does not tell, root is taken to have it.
pub fn has_capability(caller: Caller, wanted: CapabilitySet) -> bool {
    let effective =
        status(caller.pid, "CapEff:").and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    effective.map_or(caller.uid == 0, |effective| effective & wanted.bits() != 0)
}

/// Whether the caller is root, with `CAP_SYS_ADMIN`. Anyone has that in a user namespace of their own,
/// so only the server's counts.
pub fn is_administrator(caller: Caller) -> bool {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user")).ok();
    caller.uid == 0
        && has_capability(caller, CapabilitySet::SYS_ADMIN)
        && namespace(&caller.pid.to_string()).is_none_or(|its| Some(its) == namespace("self"))
}

fn status(thread: u32, key: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix(key)).map(Into::into)
}

/// The name, which may hold any byte, and the start.
fn parse_stat(stat: &[u8]) -> Option<([u8; 16], u64)> {
    let open = stat.iter().position(|&byte| byte == b'(')?;
    let close = stat.iter().rposition(|&byte| byte == b')')?;
    let mut name = [0; 16];
    name.iter_mut().zip(stat.get(open + 1..close)?).for_each(|(to, from)| *to = *from);
    let started = str::from_utf8(&stat[close..]).ok()?.split(' ').nth(20)?.parse().ok()?;
    Some((name, started))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat = b"7 (a) R 1 \xff) S 1 7 7 0 -1 4194304 1 0 0 0 0 0 0 0 20 0 1 0 4242 100 1\n";
        assert_eq!(parse_stat(stat), Some((*b"a) R 1 \xff\0\0\0\0\0\0\0\0", 4242)));
    }

    #[test]
    fn the_threads_of_a_process_are_one() {
        let callers = Callers::default();
        let look = || {
            let thread = rustix::thread::gettid().as_raw_nonzero().get() as u32;
            let process = callers.process(Caller::new(0, 0, thread));
            (process.pid, process.started)
        };
        let other = std::thread::scope(|scope| scope.spawn(look).join().unwrap());
        assert_eq!((other, other.0), (look(), std::process::id()));
    }
}
