//! A run on this machine, which may be a guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result, ensure};
use procfs::{CpuInfo, Current};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use wappa_os::{installed, report};

use crate::busy::Spinners;
use crate::device::Device;
use crate::inputs::Inputs;
use crate::options::{Clock, Host, Medium, Plan};
use crate::results::{Row, Run, Sample};
use crate::trial::Trial;
use crate::workloads::{Contents, Sources};
use crate::{cpu, job, program};

pub fn measure(plan: &Plan, sources: Option<&Sources>) -> Result<Run> {
    let options = plan.options;
    let clock = options.booted_for.unwrap_or(Clock::Wall);
    let device = Device::prepare(plan.medium, plan.scale.sizes().device_bytes)?;
    let interrupted = catch_interruption()?;
    let inputs = Inputs::prepare(plan, sources, &interrupted)?;
    if options.host == Host::Fuse {
        cpu::adopt_orphans()?;
    }
    let _spinners = options.busy.then(Spinners::start).transpose()?;

    let rounds = if options.profile { 1 } else { options.rounds };
    let mut timed = Vec::new();
    for round in 0..rounds {
        report::say(format_args!("round {} of {rounds}", round + 1));
        timed.extend(one_round(plan, &device, &inputs, round, &interrupted)?);
    }
    let mut counted = Vec::new();
    if !device.counts_traffic() && clock == Clock::Wall && !options.profile {
        report::say("a last round counts the flushes and writes");
        counted = one_round(plan, &device.behind_loop()?, &inputs, rounds, &interrupted)?;
    }
    let counted = if device.counts_traffic() { &timed } else { &counted };

    describe(plan, rounds, Row::summarise(&plan.workloads, &plan.subjects, &timed, counted))
}

/// Adds the facts about this machine.
pub fn describe(plan: &Plan, rounds: u32, rows: Vec<Row>) -> Result<Run> {
    let cpu = cpu_model();
    Ok(Run {
        host: plan.options.host,
        clock: plan.options.booted_for.unwrap_or(Clock::Wall),
        emulated: cpu.contains("QEMU"),
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        cpu,
        cpus: thread::available_parallelism()?.get(),
        device: match plan.medium {
            _ if plan.options.host == Host::None => "a simulated disk".to_owned(),
            Medium::RamDisk => "a RAM disk".to_owned(),
            Medium::LoopFile => "a loop device".to_owned(),
            Medium::Device { path, .. } => path.display().to_string(),
        },
        busy: plan.options.busy,
        scale: plan.scale,
        rounds,
        rows,
    })
}

/// Finds what would stop the run before anything is erased.
pub fn check_ready(plan: &Plan) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this run formats and mounts a device; use sudo");
    for subject in &plan.subjects {
        subject.check_installed()?;
        if let Some(name) = subject.file_system()
            && plan.options.host == Host::Kernel
        {
            ensure!(
                installed::file_system(name)?.is_some()
                    || program::command("modprobe")
                        .and_then(|mut modprobe| program::run(modprobe.arg(name)))
                        .is_ok(),
                "this kernel has no {name}; load wappa.ko and {name}.ko, or use --host fuse"
            );
        }
    }
    let programs = plan.scripts().flat_map(|script| script.needs.programs);
    programs
        .chain(plan.options.profile.then_some(&"perf"))
        .try_for_each(|it| program::find(it).map(drop))
}

fn one_round(
    plan: &Plan,
    device: &Device,
    inputs: &Inputs,
    round: u32,
    interrupted: &AtomicBool,
) -> Result<Vec<Sample>> {
    let mut order = plan.subjects.clone();
    if round % 2 == 1 {
        order.reverse();
    }
    let mut samples = Vec::new();
    for subject in order {
        ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
        samples.extend(match plan.options.host {
            Host::Direct => job::run_trial(subject, device, inputs.sources().ok())?,
            _ => Trial::run(plan, subject, device, &Contents::fresh(), inputs, interrupted)
                .context(subject.name)?,
        });
    }
    Ok(samples)
}

/// The first signal lets the run unmount before it ends. A second one ends it at once.
pub fn catch_interruption() -> Result<Arc<AtomicBool>> {
    let interrupted = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&interrupted))?;
        flag::register(signal, Arc::clone(&interrupted))?;
    }
    Ok(interrupted)
}

pub fn cpu_model() -> String {
    let info = CpuInfo::current().ok();
    info.as_ref().and_then(|info| info.model_name(0)).unwrap_or("unknown").to_owned()
}
