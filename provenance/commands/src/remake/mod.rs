//! `wappa prov remake`. It must never destroy what its commands cannot make again, so where the
//! record leaves a doubt, it says so and leaves the file alone.
//!
//! `plan` finds the files that are out of date, `recipe` finds the inputs of each, `build_step`
//! derives the commands, and `job` runs them. `incremental` keeps a compiler's cache out of the plan.

mod build_step;
mod incremental;
mod job;
mod plan;
mod recipe;

use std::collections::HashSet;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use wappa_os::report;
use wappa_prov::Record;

pub use self::build_step::is_build;
use self::plan::{Plan, Problem};
use super::text;

/// An environment variable that is set for the commands that a remake runs. Without it, a script
/// that calls `remake` could rerun itself for ever.
const REMAKING_VARIABLE: &str = "WAPPA_REMAKING";
const MAX_REASONS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// A file on a wappafs-prov mount.
    path: PathBuf,
    /// Only show the commands.
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Do not ask before running them. Without a terminal, nothing is asked anyway.
    #[arg(short, long)]
    yes: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let shown = text::visible(&args.path);
    ensure!(!args.path.is_dir(), "{shown} is a directory; name the file to remake");
    ensure!(
        std::env::var_os(REMAKING_VARIABLE).is_none(),
        "a remake has started this one; run its command yourself"
    );
    let plan = Plan::of(&mut Record::read(&args.path)?.history(), &args.path)?;
    for gap in &plan.gaps {
        writeln!(io::stderr(), "This may be incomplete: {gap}.")?;
    }
    report::print(plan.jobs.iter().map(ToString::to_string))?;
    if plan.jobs.is_empty() && plan.problems.is_empty() {
        writeln!(io::stderr(), "{shown} is up to date.")?;
    }
    if !plan.jobs.is_empty() && !args.dry_run {
        ensure!(args.yes || !io::stdin().is_terminal() || confirm()?, "nothing was run");
        let stamp = || args.path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        let before = stamp();
        plan.jobs.iter().try_for_each(|job| job.run())?;
        ensure!(
            !plan.problems.is_empty() || stamp() != before,
            "the commands did not write {shown}; it may have come through a descriptor of their caller's"
        );
    }
    if !plan.problems.is_empty() {
        bail!("{}", explain(&plan.problems));
    }
    Ok(())
}

/// One line, with the first file for each of the first few reasons.
fn explain(problems: &[Problem]) -> String {
    let mut reasons = HashSet::new();
    let distinct = problems.iter().filter(|it| reasons.insert(&it.reason)).take(MAX_REASONS);
    let mut parts: Vec<_> =
        distinct.map(|it| format!("cannot remake {}: {}", it.file, it.reason)).collect();
    if let more @ 1.. = problems.len() - parts.len() {
        parts.push(format!("nor {}", text::count(more, "more file")));
    }
    parts.join("; ")
}

fn confirm() -> io::Result<bool> {
    write!(io::stderr(), "Run these commands? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
