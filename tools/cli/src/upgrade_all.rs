//! `wappa upgrade --all`: moves the mounts one at a time, and goes on past those that fail.

use std::collections::HashSet;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use wappa_lab::packaged_module;
use wappa_os::mount_table::{self, Entry};
use wappa_os::report;

use crate::file_systems::Choice;
use crate::kernel;
use crate::release::{self, Pending, VERSION};
use crate::status::{Host, has_built_in_type};
use crate::upgrade::{self, Summary};

enum Outcome {
    Upgraded(Summary),
    Current,
    Skipped(String),
    Failed(anyhow::Error),
}

pub fn run(timeout_ms: u64, as_json: bool) -> Result<()> {
    let (mut reports, mut failures) = (Vec::new(), 0);
    for mount in volumes()? {
        let outcome = match Host::of(&mount) {
            Ok(Some(host)) => upgrade_one(&mount, host, timeout_ms),
            Ok(None) if has_built_in_type(&mount) => Outcome::Failed(anyhow!(
                "its server is gone, or in another network namespace; see `wappa status`"
            )),
            Ok(None) => continue,
            Err(error) => Outcome::Failed(error),
        };
        let has_failed = matches!(outcome, Outcome::Failed(_));
        // A server that is stuck would hold everything up a second time.
        let host = if has_failed { None } else { Host::of(&mount).ok().flatten() };
        let pending = host.as_ref().map(Pending::of);
        failures += usize::from(has_failed);
        if !as_json {
            print_outcome(&mount, &outcome, pending.as_ref())?;
        }
        reports.push(to_json(&mount, &outcome, pending.as_ref()));
    }
    if as_json {
        report::print([json!({ "version": VERSION, "mounts": reports }).to_string()])?;
    } else if reports.is_empty() {
        report::print(["there is no Wappa mount"])?;
    }
    ensure!(failures == 0, "{failures} of {} mounts could not be upgraded", reports.len());
    Ok(())
}

/// One mount of each volume that may be Wappa's, and if possible one that is in view.
fn volumes() -> Result<Vec<Entry>> {
    let (mut mounts, mut seen) = (mount_table::all()?, HashSet::new());
    let is_in_kernel = |mount: &Entry| kernel::status_file(mount).exists();
    mounts.retain(|mount| mount.fuse_owner.is_some() || is_in_kernel(mount));
    mounts.sort_by_cached_key(|mount| is_in_kernel(mount) && !upgrade::is_visible(mount));
    mounts.retain(|mount| seen.insert(mount.device.clone()));
    Ok(mounts)
}

fn upgrade_one(mount: &Entry, host: Host, timeout_ms: u64) -> Outcome {
    let (name, user) = (host.get("fs"), rustix::process::geteuid());
    if !release::is_ours(&host) {
        Outcome::Skipped(format!("this {name} is not from a Wappa release; use --to"))
    } else if host.get("version") == VERSION {
        Outcome::Current
    } else if !user.is_root() && mount.fuse_owner != Some(user.as_raw()) {
        Outcome::Skipped("it is another user's; use sudo".into())
    } else if release::is_in_foreground(&host) {
        Outcome::Skipped("it is in the foreground".into())
    } else {
        // The plain name could lead back to the module that is running.
        let to = if let Host::Kernel(_) = host { packaged_module(&name, VERSION) } else { name };
        upgrade::upgrade(mount, host, &Choice { fs: to.into() }, timeout_ms)
            .map_or_else(Outcome::Failed, Outcome::Upgraded)
    }
}

fn print_outcome(mount: &Entry, outcome: &Outcome, pending: Option<&Pending>) -> Result<()> {
    let dir = mount.dir.display();
    let what = match outcome {
        Outcome::Upgraded(summary) => summary.to_string(),
        Outcome::Current => format!("at {VERSION} already"),
        Outcome::Skipped(why) => format!("skipped, since {why}"),
        Outcome::Failed(error) => {
            report::say(format!("{dir} is not upgraded: {error:#}"));
            return Ok(());
        }
    };
    let advice = pending.iter().flat_map(|it| it.advice()).map(|it| format!("; {it}"));
    Ok(report::print([format!("{dir}: {what}{}", advice.collect::<String>())])?)
}

fn to_json(mount: &Entry, outcome: &Outcome, pending: Option<&Pending>) -> Value {
    let (name, mut report) = match outcome {
        Outcome::Upgraded(summary) => ("upgraded", json!(summary)),
        Outcome::Current => ("current", json!({})),
        Outcome::Skipped(why) => ("skipped", json!({ "reason": why })),
        Outcome::Failed(error) => ("failed", json!({ "reason": format!("{error:#}") })),
    };
    report["dir"] = mount.dir.to_string_lossy().into();
    report["outcome"] = name.into();
    report["pending"] = json!(pending);
    report
}
