//! The schedulers that are compared, and putting one in charge of the machine.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};

use crate::workloads::{Workload, output};

pub const DEFAULT: &str = "default";
/// Runs the default scheduler as a second subject, which shows how much the ratios vary by chance.
const DEFAULT_AGAIN: &str = "default-again";
/// The policy of `wfq` as a BPF program, which shows what sched_ext costs without Wappa.
const PEER: &str = "bpf-wfq";

pub struct Subject {
    pub name: String,
    /// Whether the workload tells `locality` which threads belong together.
    pub hinted: bool,
}

impl Subject {
    /// The default scheduler first, and then `policies` or else the workload's own.
    pub fn list(workload: Workload, policies: &[String]) -> Vec<Self> {
        let names = match policies {
            [] => workload.policies().to_vec(),
            _ => policies.iter().map(String::as_str).filter(|&name| name != DEFAULT).collect(),
        };
        let mut subjects = vec![Self { name: DEFAULT.into(), hinted: false }];
        for name in names {
            subjects.push(Self { name: name.into(), hinted: false });
            if name == "locality" && workload == Workload::Wakeup {
                subjects.push(Self { name: name.into(), hinted: true });
            }
        }
        subjects
    }

    /// Does `work` with the whole machine under this scheduler.
    pub fn with_scheduler<T>(&self, stretch: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.name == DEFAULT || self.name == DEFAULT_AGAIN {
            return work();
        }
        if self.name == PEER {
            return with_peer(work);
        }
        let slice = format!("-oslice_us={}", 10 * stretch);
        let options = (self.name == "shinjuku" && stretch > 1).then_some(slice.as_str());
        sched(&[&["start", &self.name, "--timeout-ms=30000"], options.as_slice()].concat())?;
        let outcome = work();
        // After a fall-back the figures would be the default scheduler's.
        ensure!(a_policy_runs()?, "the policy fell back: {}", sched(&["status"])?);
        sched(&["stop"])?;
        outcome
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let hints = if self.hinted { " with hints" } else { "" };
        write!(out, "{}{hints}", self.name)
    }
}

fn with_peer<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut peer = Command::new(env::current_exe()?.with_file_name("wappa-sched-peer"));
    let peer = peer.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut peer = peer.context("cannot run wappa-sched-peer; build it beside this program")?;
    let said = peer.stdout.take().and_then(|it| BufReader::new(it).lines().next());
    let outcome = said.context("the BPF peer did not start").and_then(|_| work());
    let has_lasted = a_policy_runs()?;
    // This closes its input first, which ends it.
    peer.wait()?;
    ensure!(has_lasted || outcome.is_err(), "the BPF peer fell back; see the kernel's log");
    outcome
}

pub fn check_ready() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root can switch schedulers; use sudo");
    ensure!(!a_policy_runs()?, "a policy is running; end it with `wappa sched stop`");
    Ok(())
}

fn a_policy_runs() -> Result<bool> {
    let state = fs::read_to_string("/sys/kernel/sched_ext/state");
    let state = state.context("this kernel has no sched_ext; leave out --here to boot one")?;
    Ok(state.trim() == "enabled")
}

fn sched(arguments: &[&str]) -> Result<String> {
    output(Command::new("wappa").arg("sched").args(arguments))
}
