//! The CPU time of this process and all that descend from it, which includes a mount's servers.

use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use procfs::process::all_processes;

/// Keeps a server among this process's descendants when it detaches itself.
pub fn adopt_orphans() -> Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

/// Measures that CPU time, without the time that it takes to list the processes.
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

/// The time of this process without its busy threads, and of the children that it has waited for.
fn own() -> Result<Duration> {
    let children = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let children_us = (children.user_time() + children.system_time()).num_microseconds();
    let process = Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?);
    Ok(process.saturating_sub(crate::busy::spent())
        + Duration::from_micros(children_us.try_into()?))
}

/// The time of the descendants that nobody has waited for yet.
fn descendants() -> Result<Duration> {
    let all: Vec<_> = all_processes()?.filter_map(|it| it.ok()?.stat().ok()).collect();
    let tick = Duration::from_secs(1) / procfs::ticks_per_second().try_into()?;
    let (mut parents, mut sum) = (vec![Pid::this().as_raw()], Duration::ZERO);
    while let Some(parent) = parents.pop() {
        for child in all.iter().filter(|process| process.ppid == parent) {
            // `/proc` counts only whole ticks, so a process's own time comes from its clock.
            let own = clock_getcpuclockid(Pid::from_raw(child.pid)).and_then(ClockId::now);
            let reaped_children = tick * (child.cutime + child.cstime).try_into()?;
            sum += own.map_or(Duration::ZERO, Duration::from) + reaped_children;
            parents.push(child.pid);
        }
    }
    Ok(sum)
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
