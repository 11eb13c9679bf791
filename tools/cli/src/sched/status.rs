//! What the host says of the running policy, or of the last one.

use std::fs;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wappa_os::report;

use super::host::{PolicyModule, SCHED_EXT_DIR};

const FILE: &str = "/sys/class/misc/wappa-sched/status";

const TEXTS: [&str; 8] =
    ["state", "policy", "version", "module", "options", "scope", "recording", "reason"];
const COUNTS: [&str; 5] = ["tasks", "upgrades", "restarts", "calls", "stale_picks"];

/// Lines of `key=value`.
pub struct Status(String);

impl Status {
    pub fn read() -> Result<Status> {
        let mut status = Status(match fs::read(FILE) {
            Err(error) if error.kind() == ErrorKind::NotFound => "state=stopped\n".into(),
            read => String::from_utf8_lossy(&read.with_context(|| format!("cannot read {FILE}"))?)
                .into(),
        });
        if status.is_running() {
            let has_all = fs::read(format!("{SCHED_EXT_DIR}/switch_all"))?.starts_with(b"1");
            status.0 += if has_all { "scope=all\n" } else { "scope=partial\n" };
        }
        Ok(status)
    }

    /// Empty if there is no such value.
    pub fn get(&self, key: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or("")
    }

    pub fn is_running(&self) -> bool {
        self.get("state") == "running"
    }

    pub fn module(&self) -> PolicyModule {
        PolicyModule(self.get("module").to_owned())
    }

    pub fn require_no_failure(&self) -> Result<()> {
        let (policy, reason) = (self.get("policy"), self.get("reason"));
        ensure!(reason.is_empty(), "{policy} has given way to the default scheduler: {reason}");
        Ok(())
    }

    pub fn require_running(&self) -> Result<()> {
        self.require_no_failure()?;
        ensure!(self.is_running(), "no policy is running; use `wappa sched start`");
        Ok(())
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        if as_json {
            let texts =
                TEXTS.map(|key| (key, Some(self.get(key)).filter(|it| !it.is_empty()).into()));
            let counts = COUNTS.map(|key| (key, self.get(key).parse::<u64>().unwrap_or(0).into()));
            let object = Value::from_iter::<Vec<(_, Value)>>([&texts[..], &counts].concat());
            return writeln!(io::stdout(), "{object}");
        }
        let keys = TEXTS.iter().chain(&COUNTS).filter(|key| !self.get(key).is_empty());
        report::print(keys.map(|key| format!("{key:11}  {}", self.get(key))))
    }
}
