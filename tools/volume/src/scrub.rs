//! `scrub`, which checks the file data of a mounted volume.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use serde_json::json;
use walkdir::{DirEntryExt, WalkDir};
use wappa::{Errno, Scrubbed, Span};
use wappa_os::{report, size};

use crate::fsck::FsckStatus;
use crate::meter::Meter;
use crate::mounted::Mounted;

/// A file's line shows this many of its damaged parts.
const SHOWN_SPANS: usize = 4;

/// The arguments of `scrub`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct ScrubArgs {
    /// The mount's directory.
    pub dir: PathBuf,

    /// Print one JSON object.
    #[arg(long)]
    pub json: bool,
}

#[derive(Default)]
struct DamagedFile {
    /// None, if it has been deleted or lies where the caller cannot look.
    paths: Vec<PathBuf>,
    spans: Vec<Span>,
}

/// Checks all data, and lists the damaged files.
pub fn run(args: &ScrubArgs) -> Result<ExitCode> {
    let (mount, shown) = (Mounted::at(&args.dir)?, args.dir.display());
    let found = match scrub_all("scrubbing", mount.used_bytes(), |position| mount.scrub(position)) {
        Ok(found) => found,
        Err(Errno::EUCLEAN) => {
            report::say(format!(
                "{shown}: its metadata is damaged; unmount it and run `wappa fsck`"
            ));
            return Ok(FsckStatus::Damaged.into());
        }
        Err(errno) => return Err(anyhow!("cannot scrub {shown}: {}", explain(errno))),
    };
    let files = damaged_files(&mount.entry.dir, &found);
    if args.json {
        report::print([as_json(&found, &files).to_string()])?;
    } else {
        report::print(files.iter().map(|(&ino, file)| describe(ino, file)))?;
        report::print([format!("{shown}: {}", summary(&found, files.len()))])?;
    }
    Ok(if files.is_empty() { FsckStatus::Clean } else { FsckStatus::Damaged }.into())
}

/// Takes steps until the scrub is over.
pub(crate) fn scrub_all(
    activity: &'static str,
    total_bytes: u64,
    step: impl Fn(u128) -> wappa::Result<Scrubbed>,
) -> wappa::Result<Scrubbed> {
    let (meter, mut all) = (Meter::new(activity), step(0)?);
    while let Some(position) = all.next {
        meter.show(all.bytes, total_bytes);
        all.add(step(position)?);
    }
    Ok(all)
}

/// Why a mount has refused a job.
pub(crate) fn explain(errno: Errno) -> String {
    match errno {
        Errno::ENOTTY | Errno::ENOSYS | Errno::EOPNOTSUPP => {
            "its file system cannot do that; if it is an older wappafs, run `wappa upgrade`".into()
        }
        Errno::EPERM => "only root, or whoever mounted it, may do that".into(),
        Errno::EXDEV => "it shows only a part of its volume; name the mount of the whole".into(),
        Errno::EROFS => "it is read-only".into(),
        _ => errno.to_string(),
    }
}

fn damaged_files(top: &Path, found: &Scrubbed) -> BTreeMap<u64, DamagedFile> {
    let mut files = BTreeMap::<u64, DamagedFile>::new();
    found.damaged.iter().for_each(|(ino, span)| files.entry(ino.0).or_default().spans.push(*span));
    if !files.is_empty() {
        for entry in WalkDir::new(top).same_file_system(true).into_iter().flatten() {
            if let Some(file) = files.get_mut(&entry.ino()).filter(|_| entry.file_type().is_file())
            {
                file.paths.push(entry.into_path());
            }
        }
    }
    files
}

fn describe(ino: u64, file: &DamagedFile) -> String {
    let names: Vec<_> = file.paths.iter().map(|path| path.display().to_string()).collect();
    let name = if names.is_empty() { format!("inode {ino}") } else { names.join(", ") };
    let spans = file.spans.iter().take(SHOWN_SPANS);
    let mut spans: Vec<_> = spans.map(|it| format!("{} to {}", it.offset, it.end() - 1)).collect();
    if let Some(more @ 1..) = file.spans.len().checked_sub(SHOWN_SPANS) {
        spans.push(format!("and {more} more parts"));
    }
    format!("{name}: damaged in bytes {}", spans.join(", "))
}

fn summary(found: &Scrubbed, damaged_files: usize) -> String {
    let verdict = match damaged_files {
        0 => "no damage".into(),
        1 => "1 damaged file".into(),
        count => format!("{count} damaged files"),
    };
    let read = format!("{verdict} in {} of data", size::show(found.bytes));
    match found.unchecked_bytes {
        0 => read,
        bytes => format!(
            "{read}, but {} has no checksums; `wappa tune --upgrade-format` adds them",
            size::show(bytes)
        ),
    }
}

fn as_json(found: &Scrubbed, files: &BTreeMap<u64, DamagedFile>) -> serde_json::Value {
    let file = |(ino, DamagedFile { paths, spans }): (&u64, &DamagedFile)| {
        let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
        let range = |span: &Span| json!({ "offset": span.offset, "bytes": span.len });
        json!({ "inode": ino, "paths": paths, "ranges": spans.iter().map(range).collect::<Vec<_>>() })
    };
    json!({
        "bytes": found.bytes,
        "unchecked_bytes": found.unchecked_bytes,
        "damaged": files.iter().map(file).collect::<Vec<_>>(),
    })
}
