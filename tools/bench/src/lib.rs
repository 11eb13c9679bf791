//! `wappa bench`: runs workloads that check their results on several file systems, one after the other
//! on one device.
//!
//! A *subject* is a file system with a way to format and mount it. In a *round* each subject has one
//! *trial*, in which the workloads run on new volumes. A *run* is several rounds on one machine. A
//! *report* holds one run, or two when the lab is booted once for each clock.
//!
//! `docs/reference/performance.md` has the method and its reasons, and `docs/reference/direct-performance.md` what the
//! direct host adds.

mod busy;
mod chart;
mod cpu;
mod device;
mod direct;
mod guest;
mod inputs;
mod job;
mod options;
mod overview;
mod page;
mod profile;
mod program;
mod results;
mod rounds;
mod store;
mod subject;
mod table;
mod trial;
mod unmounted;
mod volume;
mod workloads;

use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result};
use wappa_lab::{Kernel, Lab, Payload};
use wappa_os::report;

use crate::job::Job;
pub use crate::options::Options;
use crate::options::{Host, Plan};
use crate::results::Report;
use crate::subject::Source;
use crate::workloads::Sources;

/// Measures what `options` ask for, and prints the result.
///
/// The running program must be `wappa`. If a guest is needed, `payload` builds what it installs.
pub fn run(options: &Options, payload: impl FnOnce(Kernel) -> Result<Payload>) -> Result<()> {
    if let Some(job) = &options.job {
        return serde_json::from_str::<Job>(job)?.run(options);
    }
    if let Some(path) = &options.report {
        return overview::run(options, path);
    }
    let plan = Plan::new(options)?;
    if cfg!(debug_assertions) && options.booted_for.is_none() {
        report::say("this is a debug build; for figures, use `cargo build --release`");
    }
    if let Some(dir) = &options.out {
        fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
    }
    let scratch = tempfile::tempdir()?;
    let runs = if options.host == Host::None {
        vec![rounds::describe(&plan, options.rounds, unmounted::measure(options.rounds)?)?]
    } else if plan.needs_guest() {
        let payload = payload(options.kernel.unwrap_or_default())?;
        guest::measure(&plan, sources(&plan, scratch.path())?.as_ref(), payload)?
    } else {
        rounds::check_ready(&plan)?;
        vec![rounds::measure(&plan, sources(&plan, scratch.path())?.as_ref())?]
    };
    if options.profile { Ok(()) } else { publish(options, &Report { runs }) }
}

/// Puts the source tree in `scratch`, if a workload needs it.
fn sources(plan: &Plan, scratch: &Path) -> Result<Option<Sources>> {
    if !plan.scripts().any(|script| script.needs.sources) {
        return Ok(None);
    }
    let dir = scratch.canonicalize()?;
    if let Some(prepared) = &plan.options.prepared {
        // A guest's shares are slow.
        program::run(program::command("cp")?.arg("-rT").arg(prepared).arg(&dir))?;
        return Ok(Some(Sources(dir)));
    }
    let tarball = match &plan.options.source {
        Some(given) => path::absolute(given)?,
        None => Lab::new()?.linux_source()?,
    };
    let is_zipped = plan.source() == Source::Archive;
    Sources::prepare(&dir, &tarball, plan.scale.sizes(), is_zipped).map(Some)
}

fn publish(options: &Options, report: &Report) -> Result<()> {
    let (table, json) = (table::lines(&report.runs), serde_json::to_string(report)?);
    report::print(if options.json { std::slice::from_ref(&json) } else { &table[..] })?;
    let Some(dir) = &options.out else { return Ok(()) };
    let files = [
        ("table.md", Some(table.join("\n") + "\n")),
        ("results.json", Some(json + "\n")),
        ("ratios.svg", Some(chart::ratios(&report.runs)?)),
        ("upgrades.svg", chart::timelines(&report.runs)?),
    ];
    let save = |(name, text): &(_, Option<String>)| {
        text.iter().try_for_each(|it| fs::write(dir.join(name), it))
    };
    files
        .iter()
        .try_for_each(save)
        .with_context(|| format!("cannot save the results in {}", dir.display()))
}
