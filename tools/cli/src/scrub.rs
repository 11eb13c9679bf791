//! `wappa scrub`, and the note of its outcome that `status` and `metrics` report.
//!
//! The note lies on this machine and not on the volume, which may be mounted read-only.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wappa_os::report;
use wappa_server::reports;
use wappa_volume::scrub::ScrubArgs;

use crate::facts::Facts;
use crate::status;

/// RFC 3339 cannot write a later time.
const END_OF_9999: u64 = 253_402_300_799;

/// The last scrub that ran to its end, or stopped at damaged metadata.
#[derive(Serialize, Deserialize)]
pub struct LastScrub {
    /// When it ended, in seconds since 1970.
    pub unix_seconds: u64,
    pub damaged: bool,
}

impl LastScrub {
    pub fn of(uuid: &str) -> Option<LastScrub> {
        serde_json::from_slice(&fs::read(dir()?.join(uuid)).ok()?).ok()
    }

    fn save(&self, uuid: &str) -> Result<()> {
        let dir = dir().context("there is no home directory")?;
        reports::create_dir(&dir)?;
        let mut note = tempfile::NamedTempFile::new_in(&dir)?;
        note.write_all(&serde_json::to_vec(self)?)?;
        note.as_file().sync_all()?;
        note.persist(dir.join(uuid))?;
        Ok(())
    }

    pub fn describe(&self) -> String {
        let time = UNIX_EPOCH + Duration::from_secs(self.unix_seconds.min(END_OF_9999));
        let verdict = if self.damaged { "found damage" } else { "no damage" };
        format!("{}, {verdict}", humantime::format_rfc3339_seconds(time))
    }
}

fn dir() -> Option<PathBuf> {
    Some(reports::usual()?.join("scrubs"))
}

pub fn run(args: &ScrubArgs) -> Result<ExitCode> {
    let verdict = wappa_volume::scrub::run(args)?;
    let facts = status::find(&args.dir).map(|(mount, host)| Facts::of(&mount, host.description()));
    if let Some(uuid) = facts.ok().and_then(|facts| facts.uuid) {
        let unix_seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let scrub = LastScrub { unix_seconds, damaged: verdict != ExitCode::SUCCESS };
        if let Err(error) = scrub.save(&uuid) {
            report::say(format_args!("cannot note this scrub for `wappa status`: {error:#}"));
        }
    }
    Ok(verdict)
}
