//! The CPU time of this process and all that descend from it, which includes a mount's servers.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

/// Keeps a server in the family when it detaches itself.
pub fn adopt_orphans() -> Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

/// A reading of the family's time. Looking through the processes is itself left out.
pub struct Stopwatch(Duration);

impl Stopwatch {
    pub fn start() -> Result<Stopwatch> {
        let descendants = descendants()?;
        Ok(Stopwatch(descendants + own()?))
    }

    pub fn elapsed(&self) -> Result<Duration> {
        let own = own()?;
        Ok((own + descendants()?).saturating_sub(self.0))
    }
}

/// With that of the children that were waited for.
fn own() -> Result<Duration> {
    let children = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let children_us = (children.user_time() + children.system_time()).num_microseconds();
    let process = Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?);
    Ok(process + Duration::from_micros(children_us.try_into()?))
}

/// Of those that nobody has waited for yet.
fn descendants() -> Result<Duration> {
    let pids = fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let all: Vec<_> = pids.filter_map(|pid| Process::read(Pid::from_raw(pid))).collect();
    let (mut parents, mut sum) = (vec![Pid::this()], Duration::ZERO);
    while let Some(parent) = parents.pop() {
        for child in all.iter().filter(|process| process.parent == parent) {
            let time = clock_getcpuclockid(child.pid).and_then(ClockId::now);
            sum += time.map_or(Duration::ZERO, Duration::from) + child.waited_for;
            parents.push(child.pid);
        }
    }
    Ok(sum)
}

struct Process {
    pid: Pid,
    parent: Pid,
    /// The time of the children that it has waited for.
    waited_for: Duration,
}

impl Process {
    fn read(pid: Pid) -> Option<Process> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name may hold anything. Fields are numbered as in proc_pid_stat(5).
        let after_name = stat.rsplit_once(')')?.1;
        let field =
            |number: usize| after_name.split_whitespace().nth(number - 3)?.parse::<i32>().ok();
        let ticks = f64::from(field(16)?) + f64::from(field(17)?);
        let seconds = ticks / rustix::param::clock_ticks_per_second() as f64;
        let waited_for = Duration::try_from_secs_f64(seconds).ok()?;
        Some(Process { pid, parent: Pid::from_raw(field(4)?), waited_for })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_child_counts_once_whether_it_lives_or_has_ended() {
        let stopwatch = Stopwatch::start().unwrap();
        let script = "1 until (times)[0] >= 0.3; close STDOUT; <STDIN>";
        let mut perl = Command::new("perl");
        perl.args(["-e", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = perl.spawn().unwrap();
        child.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
        let its_own = Duration::from(
            clock_getcpuclockid(Pid::from_raw(child.id() as i32)).unwrap().now().unwrap(),
        );
        let living = stopwatch.elapsed().unwrap();
        child.wait().unwrap();
        let ended = stopwatch.elapsed().unwrap();
        assert!(
            its_own <= living && living <= ended && ended < living + its_own,
            "{living:?}, {ended:?}"
        );
    }
}
