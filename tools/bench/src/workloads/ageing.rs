//! One sequential write on a new volume, and the same on one that has long been nearly full.

use std::ffi::{CStr, CString};

use anyhow::{Context, Result};
use fastrand::Rng;
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::Errno;

use super::contents::{BLOCK_BYTES, Check};
use super::files::{self, Reader};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

const FRESH_WRITE: Workload = Workload::durable("fresh-write", Unit::Byte);
const AGED_WRITE: Workload = Workload::durable("aged-write", Unit::Byte);

pub const AGEING: Script = Script::new(&[&FRESH_WRITE, &AGED_WRITE], ageing);

const CYCLES: u32 = 50;
/// The largest of the files that fill the volume takes this share of it.
const LARGEST_SHARE: u64 = 64;

fn ageing(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let usage = rustix::fs::fstatvfs(trial.dir()?)?;
    let capacity = (usage.f_bavail * usage.f_frsize).min(trial.device_bytes());
    let bytes = sizes.large_file_bytes.min(sizes.device_bytes / 32);
    write(trial, &FRESH_WRITE, bytes, contents)?;
    if trial.includes(&AGED_WRITE) && age(trial, capacity / 10 * 9)? {
        write(trial, &AGED_WRITE, bytes, contents)?;
    }
    Ok(())
}

fn write(
    trial: &mut Trial,
    workload: &'static Workload,
    bytes: u64,
    contents: &Contents,
) -> Result<()> {
    const NAME: &CStr = c"file";
    trial.remount()?;
    trial.time(workload, bytes, |dir| {
        let file = files::create(dir, NAME)?;
        files::write(&file, contents, 0, 0..bytes)?;
        Ok(file.sync_all()?)
    })?;
    trial.remount()?;
    let file = files::open(trial.dir()?, NAME, OFlags::RDONLY)?;
    let checked = Reader::new(contents).whole(&file, 0, bytes, Check::Everything);
    checked.with_context(|| format!("after {}", workload.name))?;
    files::unlink(trial.dir()?, NAME)
}

/// Deletes half of the files and fills up to `full_bytes` again, many times. The files get blocks but
/// no data, so this returns false for a subject that has no `fallocate`.
fn age(trial: &Trial, full_bytes: u64) -> Result<bool> {
    let (dir, mut random, block) = (trial.dir()?, Rng::with_seed(0), BLOCK_BYTES as u64);
    let (mut live, mut used, mut number) = (Vec::<(CString, u64)>::new(), 0, 0);
    for _ in 0..CYCLES {
        for (name, bytes) in live.extract_if(.., |_| random.bool()) {
            files::unlink(&dir, &name)?;
            used -= bytes;
        }
        trial.sync()?;
        while used < full_bytes {
            let most = (full_bytes / LARGEST_SHARE) >> random.u8(..10);
            let bytes = random.u64(1..=most).next_multiple_of(block);
            let name = CString::new(number.to_string())?;
            let file = files::create(&dir, &name)?;
            match fallocate(file, FallocateFlags::empty(), 0, bytes) {
                Err(Errno::OPNOTSUPP) => return Ok(false),
                outcome => outcome.context("cannot fill the volume")?,
            }
            live.push((name, bytes));
            (used, number) = (used + bytes, number + 1);
        }
    }
    Ok(true)
}
