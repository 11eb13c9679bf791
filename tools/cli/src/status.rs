//! `wappa status`. Every host describes a mount in lines of `key=value`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::io::Errno;
use rustix::thread::{Gid, Uid, set_thread_res_gid, set_thread_res_uid};
use serde_json::{Map, Value};
use wappa_os::{loop_device, mount_table, report, volume};
use wappa_server::control::Server;
use wappa_server::reports;

use crate::activity::{self, Activity, Reading};
use crate::facts::Facts;
use crate::file_systems::Choice;
use crate::kernel;
use crate::release::Pending;

/// These are text even when they look like numbers.
const TEXT_KEYS: [&str; 4] = ["fs", "version", "module", "state"];
/// How long a direct mount is watched for its rates.
const RATE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// The mount's directory, or anything in it.
    dir: PathBuf,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

/// The value of `key` in a host's description.
pub fn field(description: &str, key: &str) -> Option<String> {
    fields(description).find(|(given, _)| *given == key).map(|(_, value)| value.to_owned())
}

pub fn fields(description: &str) -> impl Iterator<Item = (&str, &str)> {
    description.lines().filter_map(|line| line.split_once('='))
}

/// What serves a mount.
pub enum Host {
    /// With its description.
    Kernel(String),
    Server(Server),
}

impl Host {
    /// What serves `mount`, if that is Wappa's and alive.
    pub fn of(mount: &mount_table::Entry) -> Result<Option<Host>> {
        match kernel::describe(mount) {
            Some(description) => Ok(Some(Host::Kernel(description))),
            None if mount.fuse_owner.is_some() => Ok(Server::of(mount)?.map(Host::Server)),
            None => Ok(None),
        }
    }

    /// Empty if the description has no such key.
    pub fn get(&self, key: &str) -> String {
        field(self.description(), key).unwrap_or_default()
    }

    pub fn description(&self) -> &str {
        match self {
            Host::Kernel(description) => description,
            Host::Server(server) => server.status(),
        }
    }
}

pub fn has_lost_its_server(mount: &mount_table::Entry) -> bool {
    let is_dead =
        || matches!(rustix::fs::statfs(&mount.dir), Err(Errno::NOTCONN | Errno::CONNABORTED));
    let Some((owner, group)) = mount.fuse_owner.zip(mount.fuse_group) else { return false };
    // On an ordinary user's mount the kernel makes up an answer for everyone else, even for root.
    let is_dead_for_owner = || {
        let (uid, gid) = (Uid::from_raw(owner), Gid::from_raw(group));
        set_thread_res_gid(gid, gid, gid).and_then(|()| set_thread_res_uid(uid, uid, uid)).is_ok()
            && is_dead()
    };
    let may_impersonate = owner != 0 && rustix::process::geteuid().is_root();
    is_dead()
        || (may_impersonate
            && thread::scope(|scope| scope.spawn(is_dead_for_owner).join().unwrap_or(false)))
}

/// Whether it is a FUSE mount of a built-in file system.
pub fn has_built_in_type(mount: &mount_table::Entry) -> bool {
    let subtype = mount.fs_type.split_once('.');
    subtype.is_some_and(|(_, name)| Choice { fs: name.into() }.built_in().is_some())
}

/// The Wappa mount that holds `path`.
pub fn find(path: &Path) -> Result<(mount_table::Entry, Host)> {
    let (shown, (mount, _)) = (path.display(), mount_table::holding(path)?);
    let host = if let Some(host) = Host::of(&mount)? {
        host
    } else if has_lost_its_server(&mount) {
        let found = reports::find_failure(&mount.dir);
        let why = found.map(|(cause, report)| format!(" ({cause}; see {})", report.display()));
        let why = why.unwrap_or_default();
        bail!("{shown} has failed: its server is gone{why}; clear the mount with `wappa umount`");
    } else {
        bail!("{shown} is on {}, not on a Wappa mount; `findmnt` lists the mounts", mount.fs_type);
    };
    Ok((mount, host))
}

pub fn run(args: &Args) -> Result<()> {
    let (mut mount, mut host) = find(&args.dir)?;
    let mut direct = None;
    if let Some(earlier) = Reading::of(host.description()) {
        thread::sleep(RATE_INTERVAL);
        (mount, host) = find(&args.dir)?;
        let since = |later| Activity::between(&earlier, &later).with_all_latencies(&later);
        direct = Reading::of(host.description()).map(since);
    }
    let (description, pending) = (host.description(), Pending::of(&host));
    let facts = Facts::of(&mount, description);
    let host = match host {
        Host::Kernel(_) => "kernel",
        Host::Server(_) if direct.is_some() => "direct",
        Host::Server(_) => "fuse",
    };
    let source = loop_device::backing_file(&mount.device).unwrap_or(mount.source);
    let (dir, source) = (mount.dir.to_string_lossy(), source.to_string_lossy());
    let place = [("dir", &*dir), ("source", &*source), ("host", host)];
    if args.json {
        let mut status = to_json(serde_json::to_value(&facts)?, &place, description);
        status["pending"] = serde_json::to_value(&pending)?;
        if let Some(direct) = direct {
            status["direct"] = serde_json::to_value(direct)?;
        }
        return Ok(writeln!(io::stdout(), "{status}")?);
    }
    let advice = pending.advice();
    let facts: Vec<_> = facts.lines().collect();
    let facts = facts.iter().map(|(key, value)| (*key, value.as_str()));
    let rest = own_fields(description).filter(|&(key, _)| key != "host");
    let rest = rest.filter(|(key, _)| !activity::is_itemised(key));
    let advice = advice.iter().map(|advice| ("pending", advice.as_str()));
    let all: Vec<_> = place.into_iter().chain(facts).chain(advice).chain(rest).collect();
    let width = all.iter().map(|(key, _)| key.len()).max().unwrap_or(0);
    let lines = all.iter().map(|(key, value)| format!("{key:width$}  {value}"));
    let tables = direct.iter().flat_map(|direct| [String::new()].into_iter().chain(direct.lines()));
    Ok(report::print(lines.chain(tables))?)
}

/// Without the latencies, which `wappa metrics` has, and without what `Facts` has read.
fn own_fields(description: &str) -> impl Iterator<Item = (&str, &str)> {
    let is_own = |key: &str| !key.starts_with("call.") && !key.starts_with(volume::PREFIX);
    fields(description).filter(move |(key, _)| is_own(key))
}

/// Adds to `status`, which is an object.
fn to_json(mut status: Value, place: &[(&str, &str)], description: &str) -> Value {
    status["server_pid"] = Value::Null;
    let mut counters = Map::new();
    for &(key, value) in place {
        status[key] = value.into();
    }
    for (key, value) in own_fields(description) {
        let number = value.parse::<u64>().ok().filter(|_| !TEXT_KEYS.contains(&key));
        let value = number.map_or(value.into(), Value::from);
        match key.strip_prefix("counter.") {
            Some(name) => drop(counters.insert(name.to_owned(), value)),
            None => status[key] = value,
        }
    }
    status["counters"] = counters.into();
    status
}
