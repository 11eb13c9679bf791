//! `wappa metrics`: the counters and latencies of mounts, for monitoring.

mod calls;
mod prometheus;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use wappa_os::{loop_device, mount_table};
use wappa_server::control::Server;
use wappa_server::reports;

pub use self::calls::Calls;
use crate::facts::Facts;
use crate::{activity, kernel, sched, status};

#[derive(clap::Args)]
pub struct Args {
    /// A mount's directory, or anything in it [default: every mount, and the scheduler].
    #[arg(value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// Print one JSON object, and not Prometheus's text format.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Metrics {
    mounts: Vec<Mount>,
    scheduler: Option<Scheduler>,
}

#[derive(Serialize)]
struct Mount {
    dir: String,
    source: String,
    fs: String,
    version: String,
    host: String,
    state: String,
    upgrades: u64,
    recoveries: u64,
    last_pause_us: u64,
    counters: BTreeMap<String, u64>,
    calls: Vec<Calls>,
    #[serde(flatten)]
    facts: Facts,
}

#[derive(Serialize)]
struct Scheduler {
    policy: String,
    version: String,
    state: String,
    tasks: u64,
    upgrades: u64,
    calls: u64,
    stale_picks: u64,
}

pub fn run(args: &Args) -> Result<()> {
    // By device, since a volume counts once however often it is bound.
    let mut volumes = BTreeMap::new();
    for dir in &args.dirs {
        let (entry, _) = mount_table::holding(dir)?;
        let description = match describe(&entry) {
            Some(description) => description,
            None if status::has_lost_its_server(&entry) => without_server(&entry, "failed"),
            None => status::find(dir)?.1.description().to_owned(),
        };
        volumes.insert(entry.device.clone(), Mount::new(&entry, &description));
    }
    let mut scheduler = None;
    if args.dirs.is_empty() {
        let table = mount_table::all()?;
        for (index, entry) in table.iter().enumerate() {
            // The directory is what tells mounts apart.
            let is_covered = || table[index + 1..].iter().any(|later| later.dir == entry.dir);
            if !volumes.contains_key(&entry.device)
                && let Some(description) = describe(entry).filter(|_| !is_covered())
            {
                volumes.insert(entry.device.clone(), Mount::new(entry, &description));
            }
        }
        scheduler = Scheduler::new(&sched::Status::read()?);
    }
    let mut metrics = Metrics { mounts: volumes.into_values().collect(), scheduler };
    metrics.mounts.sort_by(|a, b| a.dir.cmp(&b.dir));
    let text = match args.json {
        true => serde_json::to_string(&metrics)? + "\n",
        false => prometheus::text(&metrics),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// `None` for what is no Wappa mount. One that does not answer must not silence the others.
fn describe(entry: &mount_table::Entry) -> Option<String> {
    if entry.fuse_owner.is_none() {
        return fs::read_to_string(kernel::status_file(entry)).ok();
    }
    // Another program's FUSE mount may hang, so it is asked nothing.
    let is_ours =
        || status::has_built_in_type(entry) || reports::find_failure(&entry.dir).is_some();
    match Server::of(entry) {
        Ok(Some(server)) => Some(server.status().to_owned()),
        Ok(None) => (is_ours() && status::has_lost_its_server(entry))
            .then(|| without_server(entry, "failed")),
        Err(_) => Some(without_server(entry, "stuck")),
    }
}

fn without_server(entry: &mount_table::Entry, state: &str) -> String {
    let name = entry.fs_type.split_once('.').unwrap_or_default().1;
    format!("fs={name}\nhost=fuse\nstate={state}\n")
}

impl Mount {
    fn new(entry: &mount_table::Entry, description: &str) -> Mount {
        let text = |key| status::field(description, key).unwrap_or_default();
        let number = |key| text(key).parse().unwrap_or(0);
        let counter = |(key, value): (&str, &str)| {
            let name = key.strip_prefix("counter.").filter(|_| !activity::is_itemised(key))?;
            Some((name.to_owned(), value.parse().ok()?))
        };
        let source = loop_device::backing_file(&entry.device);
        Mount {
            dir: escaped(&entry.dir),
            source: escaped(source.as_ref().unwrap_or(&entry.source)),
            fs: text("fs"),
            version: text("version"),
            host: status::field(description, "host").unwrap_or("kernel".into()),
            state: text("state"),
            upgrades: number("upgrades"),
            recoveries: number("recoveries"),
            last_pause_us: number("last_pause_us"),
            counters: status::fields(description).filter_map(counter).collect(),
            calls: Calls::all(entry, description),
            facts: Facts::of(entry, description),
        }
    }
}

/// With `\xNN` for each byte that is not UTF-8, so that two mounts do not get one name.
fn escaped(path: &Path) -> String {
    path.as_os_str().as_bytes().utf8_chunks().fold(String::new(), |mut text, chunk| {
        let _ = write!(text, "{}{}", chunk.valid(), chunk.invalid().escape_ascii());
        text
    })
}

impl Scheduler {
    /// `None` if no policy has run.
    fn new(status: &sched::Status) -> Option<Scheduler> {
        let number = |key| status.get(key).parse().unwrap_or(0);
        Some(Scheduler {
            policy: Some(status.get("policy")).filter(|name| !name.is_empty())?.to_owned(),
            version: status.get("version").to_owned(),
            state: status.get("state").to_owned(),
            tasks: number("tasks"),
            upgrades: number("upgrades"),
            calls: number("calls"),
            stale_picks: number("stale_picks"),
        })
    }
}
