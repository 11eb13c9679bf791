//! Runs in the lab: the guest is booted once for each clock, and `wappa bench` runs inside it.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result, ensure};
use wappa_lab::{Lab, Payload, VmOptions};
use wappa_os::report;

use crate::options::{Clock, Plan};
use crate::results::{Report, Run};
use crate::workloads::Sources;

/// The RAM disk, the page cache above it, and room to spare so that nothing is reclaimed and no
/// writer is throttled.
const MEMORY_MIB: u32 = 3072;

pub fn measure(plan: &Plan, sources: Option<&Sources>, mut payload: Payload) -> Result<Vec<Run>> {
    let options = plan.options;
    let clocks = match options.clock {
        Some(clock) => vec![clock],
        None if options.profile => vec![Clock::Icount],
        None => vec![Clock::Icount, Clock::Wall],
    };
    let (lab, outbox) = (Lab::new()?, tempfile::tempdir()?);
    if let Some(example) = plan.example() {
        let (dir, kernel) = (lab.source_dir().join(example), options.kernel.unwrap_or_default());
        for module in lab.file_system_modules(&dir, kernel)? {
            if payload.modules.iter().all(|it| it.file_name() != module.file_name()) {
                payload.modules.push(module);
            }
        }
    }
    let outbox_path = outbox.path().canonicalize()?;
    let result = outbox_path.join("result.json");
    let mut runs = Vec::new();
    for clock in clocks {
        let mut command: Vec<OsString> = Vec::new();
        if !options.profile {
            command.extend(["sh", "-c", r#"exec "$@" --json >"$0""#].map(OsString::from));
            command.push(result.clone().into());
        }
        command.extend(inner_command(plan, clock).into_iter().map(OsString::from));
        command.extend(options.files.map(|files| format!("--files={files}").into()));
        if let Some(Sources(dir)) = sources {
            command.extend(["--prepared".into(), dir.into()]);
        }
        let mut machine = VmOptions::new(command);
        machine.shares.extend(sources.map(|Sources(dir)| dir.clone()));
        let packages = plan.scripts().flat_map(|script| script.needs.packages);
        let peers = plan.subjects.iter().filter_map(|subject| subject.package());
        machine.packages.extend(packages.copied().chain(peers).map(str::to_owned));
        // A freeze waits for RCU, which would add 32 idle milliseconds to every short phase.
        machine.append.push("rcupdate.rcu_expedited=1".into());
        machine.kernel = options.kernel.unwrap_or_default();
        if clock == Clock::Icount {
            (machine.icount, machine.cpus) = (true, 1);
        }
        machine.memory_mib = MEMORY_MIB;
        machine.shares.push(outbox_path.clone());

        report::say(match clock {
            Clock::Icount => "booting the guest to count instructions",
            Clock::Wall => "booting the guest to take wall-clock times",
        });
        ensure!(lab.run(&machine, &payload)? == 0, "the run in the guest failed, as shown above");
        if !options.profile {
            let report = serde_json::from_slice::<Report>(&fs::read(&result)?);
            runs.extend(report.context("cannot read the guest's results")?.runs);
        }
    }
    Ok(runs)
}

fn inner_command(plan: &Plan, clock: Clock) -> Vec<String> {
    let subjects = plan.subjects.iter().map(|subject| subject.name);
    let names: Vec<_> = subjects.chain(plan.workloads.iter().map(|it| it.name)).collect();
    let clock = if clock == Clock::Icount { "icount" } else { "wall" };
    vec![
        "wappa".to_owned(),
        "bench".to_owned(),
        format!("--booted-for={clock}"),
        format!("--only={}", names.join(",")),
        match plan.options.profile {
            true => "--profile".to_owned(),
            false => format!("--rounds={}", plan.options.rounds),
        },
    ]
}
