//! `wappa prov sync`. The record says which entries may have changed, and those are compared and
//! copied.
//!
//! `state` is what one run saves for the next, `index` maps the source's inode numbers to names in
//! the copy, and `mirror` brings each entry of the copy up to date.

mod copy;
mod index;
mod mirror;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use wappa_os::report;
use wappa_prov::{Change, Record};

use self::mirror::{Depth, Mirror};
use self::state::StateFile;

#[derive(clap::Args)]
pub struct Args {
    /// A directory on a wappafs-prov mount.
    dir: PathBuf,
    /// The copy. It is made if it is missing.
    dest: PathBuf,
    /// Take over a directory that is not empty, and delete what DIR does not have.
    #[arg(long)]
    force: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (source, dest) = directories(args)?;
    let file = StateFile::lock(&source, &dest)?;
    let earlier = file.load();
    ensure!(
        earlier.is_some() || args.force || fs::read_dir(&dest)?.next().is_none(),
        "{} is not empty, and no copy of this directory; name another, or add --force to overwrite it",
        args.dest.display()
    );
    let mut state = earlier.unwrap_or_default();
    let record = match state.cursor {
        Some(cursor) => Record::read_after(&source, cursor)?,
        None => Record::read(&source)?,
    };
    let is_first = state.cursor.take().is_none();
    // If this run is cut short, the next one compares everything.
    file.save(&state)?;

    let top = fs::metadata(&source)?.ino();
    let mut mirror =
        Mirror::new(&source, &dest, top, &mut state.index, std::mem::take(&mut state.deferred))?;
    let rescans = follow(record.changes(), &mut mirror, &mut state.writers, is_first);
    if rescans {
        mirror.schedule_inode(top, Depth::Tree);
    }
    let outcome = mirror.finish();
    (state.cursor, state.deferred) = (Some(record.end()), outcome.deferred);
    file.save(&state)?;

    let counts = outcome.counts;
    report::print([if args.json {
        json!({ "copied": counts.copied, "moved": counts.moved, "removed": counts.removed,
                "examined": counts.examined, "skipped": counts.skipped, "rescanned": rescans })
        .to_string()
    } else {
        let how = if rescans { "by comparing everything" } else { "from the record" };
        let skipped = if counts.skipped > 0 {
            format!(", {} special files skipped", counts.skipped)
        } else {
            String::new()
        };
        format!(
            "{} copied, {} moved, {} removed{skipped}, {how}",
            counts.copied, counts.moved, counts.removed
        )
    }])?;
    match &outcome.errors[..] {
        [] => Ok(()),
        [only] => bail!("{only:#}; the next run tries again"),
        [first, rest @ ..] => bail!("{first:#}, and {} more; the next run tries again", rest.len()),
    }
}

/// The canonical paths of the source and the copy. Creates the copy if it is missing.
fn directories(args: &Args) -> Result<(PathBuf, PathBuf)> {
    let (shown, dest_shown) = (args.dir.display(), args.dest.display());
    let source = args.dir.canonicalize().with_context(|| format!("cannot find {shown}"))?;
    ensure!(source.is_dir(), "{shown} is not a directory; name the directory to copy");
    Record::check(&source)?;
    let is_new = fs::create_dir(&args.dest).is_ok();
    let dest = args.dest.canonicalize().ok().filter(|dest| dest.is_dir());
    let dest =
        dest.with_context(|| format!("{dest_shown} is no directory, and cannot be made one"))?;
    if dest.starts_with(&source) || source.starts_with(&dest) {
        if is_new {
            fs::remove_dir(&dest)?;
        }
        bail!("one of {shown} and {dest_shown} lies in the other; keep the copy elsewhere");
    }
    Ok((source, dest))
}

/// Schedules the changed entries in `mirror`. Returns true if events are missing, so that
/// everything must be compared.
fn follow<'a>(
    changes: impl Iterator<Item = Change<'a>>,
    mirror: &mut Mirror,
    writers: &mut BTreeMap<u64, u32>,
    mut is_unknown: bool,
) -> bool {
    let mut inodes = Vec::new();
    for change in changes {
        match change {
            Change::Opened(ino) => *writers.entry(ino).or_default() += 1,
            Change::Closed(ino) => {
                inodes.extend((!is_unknown).then_some((ino, Depth::Contents)));
                if let Some(others @ 1..) = writers.remove(&ino).map(|count| count - 1) {
                    writers.insert(ino, others);
                }
            }
            Change::Restart => {
                is_unknown = true;
                writers.clear();
            }
            // After a gap, the events may be the whole record, and most of them are in the copy
            // already.
            _ if is_unknown => {}
            Change::Name(dir, name) => mirror.schedule((dir, name.into()), Depth::Attributes),
            Change::Move { ino, from, to } => {
                mirror.follow_move(ino, (from.0, from.1.into()), (to.0, to.1.into()))
            }
            Change::Attributes(ino) => inodes.push((ino, Depth::Attributes)),
            Change::Resized(ino) => inodes.push((ino, Depth::Contents)),
            _ => is_unknown = true,
        }
    }
    // By now the index has followed the moves, and knows where these are.
    inodes.extend(writers.keys().map(|&ino| (ino, Depth::Contents)));
    inodes.into_iter().for_each(|(ino, depth)| mirror.schedule_inode(ino, depth));
    is_unknown
}
