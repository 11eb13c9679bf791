//! `fsck`. A check recovers the log in memory, reads every item once, and writes nothing.
//!
//! The store checks its nodes and its space map. [`items`] checks each inode against its own items
//! as they go by, and [`links`] then checks the inodes against each other, from about 60 bytes of
//! notes for each file.
//!
//! [`data`] reads the files' contents too, if that is asked for.
//!
//! Each [`Finding`] comes with its remedy. A repair has the store salvage itself, and then checks
//! and applies remedies alternately until nothing is found. Each remedy is an ordinary transaction,
//! so a repair can be interrupted anywhere.

mod data;
mod items;
mod links;
mod remedy;
mod subvolumes;

use alloc::{format, string::String, vec::Vec};
use core::fmt;

use wappa::{Check, Context, Errno, Failure, Mount, Report, Result};
use wappa_store::{Key, Store};

use self::remedy::Remedy;
use crate::extents::Overwrite;
use crate::format::{ItemName, SCHEMA};
use crate::volume::Volume;

/// How many items go by between reports of progress.
const PROGRESS_ITEMS: u64 = 4096;
/// A remedy can reveal another problem, but the chains are short.
const MAX_ROUNDS: u32 = 16;

/// Something that is wrong with an item.
struct Finding {
    key: Key,
    flaw: &'static str,
    remedy: Remedy,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", ItemName(self.key), self.flaw)
    }
}

/// The outcome of one pass over the volume.
struct Examination {
    /// The store's own problems, and the summary.
    report: Report,
    of_items: Vec<Finding>,
    of_links: Vec<Finding>,
}

/// The mount for a tool's own use, with no worker.
pub(crate) fn offline(mount: &Mount, read_only: bool) -> Mount {
    let mut mount = mount.clone();
    (mount.read_only, mount.background) = (read_only, false);
    mount
}

pub(crate) fn check(cx: &Context, mount: &Mount, how: &Check) -> Result<Report, Failure> {
    let found = check_only(cx, mount, how);
    if !how.repair || found.as_ref().is_ok_and(Report::is_clean) {
        return found;
    }
    let mut report = Report::default();
    repair(cx, mount, how, &mut report)?;
    // The result comes from a fresh check, so that it does not depend on the repair being right.
    let after = check_only(cx, mount, how)?;
    report.problems.extend(after.problems);
    (report.found, report.summary) = (after.found, after.summary);
    Ok(report)
}

fn check_only(cx: &Context, mount: &Mount, how: &Check) -> Result<Report, Failure> {
    let fs = match Volume::open(cx, &offline(mount, true), Overwrite::InPlace) {
        Err(failure) if failure.errno() == Errno::EUCLEAN => {
            let mut report = Report::default();
            report.problem(format_args!("{failure}"));
            report.summary = "the volume cannot be opened".into();
            return Ok(report);
        }
        opened => opened?,
    };
    let Examination { mut report, of_items, of_links } = fs.examine(how)?;
    of_items.iter().chain(&of_links).for_each(|finding| report.problem(format_args!("{finding}")));
    if how.data && report.is_clean() {
        for (ino, span) in fs.damaged_data(cx, how)? {
            report.problem(format_args!("{}", fs.describe_damage(ino, span)));
        }
    }
    Ok(report)
}

fn repair(cx: &Context, mount: &Mount, how: &Check, report: &mut Report) -> Result<(), Failure> {
    let mount = offline(mount, false);
    Store::salvage(cx, &mount, &SCHEMA, report, SCHEMA.run_of)?;
    report.mended(format_args!("the record of free space was made anew"));

    let fs = Volume::open(cx, &mount, Overwrite::InPlace)?;
    for _ in 0..MAX_ROUNDS {
        let Examination { of_items, of_links, .. } = fs.examine(how)?;
        // Links are judged only once every inode is as it is going to be.
        let findings = if of_items.is_empty() { of_links } else { of_items };
        if findings.is_empty() {
            break;
        }
        for finding in findings {
            let outcome = fs.apply_remedy(cx, &finding).map_err(|errno| {
                Failure::new(
                    errno,
                    format!(
                        "{finding}, and cannot be repaired ({errno}); copy the files off with -o ro"
                    ),
                )
            })?;
            report.mended(format_args!("{finding}; {outcome}"));
        }
    }
    if how.data {
        for (ino, span) in fs.damaged_data(cx, how)? {
            fs.accept_damage(cx, ino, span)?;
            let damage = fs.describe_damage(ino, span);
            report.mended(format_args!("{damage}; they now read as they are on the disk"));
        }
    }
    fs.store.count_again()?;
    Ok(fs.store.settle()?)
}

impl Volume {
    fn examine(&self, how: &Check) -> Result<Examination> {
        let usage = self.store.usage();
        let used = usage.total - usage.free;
        let (mut report, mut items, mut count) =
            (Report::default(), items::Items::new(&self.hasher, self.has_checksums()), 0);
        self.store.audit(&mut report, |audit, key, value| {
            items.visit(audit, key, value);
            count += 1;
            if let Some(progress) = how.progress.filter(|_| count % PROGRESS_ITEMS == 0) {
                progress(audit.blocks_seen().min(used), used);
            }
        })?;
        let (of_items, links) = items.finish();

        report.summary =
            format!("{} inodes, {used} of {} blocks used", links.inodes(), usage.total);
        let label = self.store.label();
        if !label.is_empty() {
            report.summary = format!("{:?}: {}", String::from_utf8_lossy(&label), report.summary);
        }
        Ok(Examination { report, of_items, of_links: links.check() })
    }
}
