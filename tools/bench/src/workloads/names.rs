//! Many files in one directory.

use std::ffi::CString;
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, OFlags, renameat};

use super::contents::Check;
use super::files::{self, Reader, in_parallel};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

const CREATE: Workload = Workload::durable("create", Unit::Operation);
const STAT: Workload = Workload::plain("stat", Unit::Operation);
const NEW_STAT: Workload = Workload::plain("new-stat", Unit::Operation);
const FIRST_STAT: Workload = Workload::plain("first-stat", Unit::Operation);
const LIST: Workload = Workload::plain("list", Unit::Operation);
const RENAME: Workload = Workload::durable("rename", Unit::Operation);
const UNLINK: Workload = Workload::durable("unlink", Unit::Operation);
const CREATE_500: Workload = Workload::durable("create-500", Unit::Operation);
const CREATE_16K: Workload = Workload::durable("create-16k", Unit::Operation);
const CREATE_THREADS: Workload = Workload::durable("create-threads", Unit::Operation);

/// The workloads that a subject with nothing but names can run.
pub const FOR_NULL: [&Workload; 5] = [&CREATE, &NEW_STAT, &STAT, &RENAME, &UNLINK];

pub const EMPTY_FILES: Script =
    Script::new(&[&CREATE, &STAT, &LIST, &RENAME, &UNLINK], empty_files);
pub const NEW_FILES: Script = Script::new(&[&NEW_STAT], new_files);
pub const UNCACHED_FILES: Script = Script::new(&[&FIRST_STAT], uncached_files);
pub const TINY_FILES: Script = Script::new(&[&CREATE_500], |trial, sizes, contents| {
    small_files(trial, &CREATE_500, 500, 1, sizes, contents)
});
pub const SMALL_FILES: Script = Script::new(&[&CREATE_16K], |trial, sizes, contents| {
    small_files(trial, &CREATE_16K, SMALL_FILE_BYTES, 1, sizes, contents)
});
pub const SMALL_FILES_ON_THREADS: Script =
    Script::new(&[&CREATE_THREADS], |trial, sizes, contents| {
        small_files(trial, &CREATE_THREADS, SMALL_FILE_BYTES, CREATORS, sizes, contents)
    });

const CREATORS: usize = 32;
const SMALL_FILE_BYTES: u64 = 16 << 10;

fn empty_files(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (count, passes) = (sizes.empty_files, sizes.passes);
    let (old, new) = (files::names("old", count)?, files::names("new", count)?);

    trial.time(&CREATE, count, |dir| {
        old.iter().try_for_each(|name| files::create(dir, name).map(drop))
    })?;

    // This check, like the later ones, leaves the caches warm on either host.
    check_holds(trial, &old).context("after create")?;
    trial.time(&STAT, count * passes, |dir| (0..passes).try_for_each(|_| stat_all(dir, &old)))?;

    let path = trial.path().to_owned();
    if trial.can_list() {
        trial.time(&LIST, count * passes, |_| {
            let mut listed = 0;
            (0..passes).try_for_each(|_| files::list(&path, |_| listed += 1))?;
            ensure!(listed == count * passes, "{listed} names are listed, not {}", count * passes);
            Ok(())
        })?;
    }

    trial.time(&RENAME, count, |dir| {
        Ok(old.iter().zip(&new).try_for_each(|(old, new)| renameat(dir, &**old, dir, &**new))?)
    })?;
    check_holds(trial, &new).context("after rename")?;

    trial.time(&UNLINK, count, |dir| new.iter().try_for_each(|name| files::unlink(dir, name)))?;
    trial.remount()?;
    check_holds(trial, &[]).context("after unlink")
}

fn new_files(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (names, dir) = (files::names("file", sizes.empty_files)?, trial.dir()?);
    names.iter().try_for_each(|name| files::create(&dir, name).map(drop))?;
    trial.time(&NEW_STAT, sizes.empty_files, |dir| stat_all(dir, &names))
}

fn uncached_files(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (names, dir) = (files::names("file", sizes.empty_files)?, trial.dir()?);
    names.iter().try_for_each(|name| files::create(&dir, name).map(drop))?;
    drop(dir);
    trial.remount()?;
    trial.time(&FIRST_STAT, sizes.empty_files, |dir| stat_all(dir, &names))
}

fn small_files(
    trial: &mut Trial,
    workload: &'static Workload,
    file_bytes: u64,
    threads: usize,
    sizes: &Sizes,
    contents: &Contents,
) -> Result<()> {
    let names = files::names("file", sizes.small_files)?;
    trial.time(workload, sizes.small_files, |dir| {
        in_parallel(&mut Vec::from_iter(0..threads), |&mut first| {
            (0..).zip(&names).skip(first).step_by(threads).try_for_each(|(number, name)| {
                files::write(&files::create(dir, name)?, contents, number, 0..file_bytes)
            })
        })
    })?;

    trial.remount()?;
    let (dir, mut reader) = (trial.dir()?, Reader::new(contents));
    for (number, name) in (0..).zip(&names) {
        let file = files::open(&dir, name, OFlags::RDONLY)?;
        let checked = reader.whole(&file, number, file_bytes, Check::Everything);
        checked.with_context(|| format!("after {}", workload.name))?;
    }
    Ok(())
}

/// Checks that the directory holds these empty files and nothing else.
fn check_holds(trial: &Trial, names: &[CString]) -> Result<()> {
    let (dir, mut listed) = (trial.dir()?, Vec::new());
    if trial.can_list() {
        files::list(trial.path(), |name| listed.push(name.to_owned()))?;
        listed.sort_unstable();
        ensure!(
            listed == names,
            "the {} names listed are not the {} made",
            listed.len(),
            names.len()
        );
    }
    stat_all(&dir, names)
}

fn stat_all(dir: impl AsFd, names: &[CString]) -> Result<()> {
    for name in names {
        let metadata = files::stat(&dir, name)?;
        let is_file = FileType::from_raw_mode(metadata.st_mode).is_file();
        ensure!(is_file && metadata.st_size == 0, "{name:?} is not an empty file");
    }
    Ok(())
}
