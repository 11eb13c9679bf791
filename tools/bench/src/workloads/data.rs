//! Writing and reading one file.

use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::contents::{BLOCK_BYTES, Check};
use super::files::{self, Reader};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

const APPEND_FSYNC: Workload = Workload::durable("append-fsync", Unit::Operation);
const SEQ_WRITE: Workload = Workload::durable("seq-write", Unit::Byte);
const COLD_READ: Workload = Workload::plain("cold-read", Unit::Byte);
const CACHED_READ: Workload = Workload::plain("cached-read", Unit::Byte);
const DIRECT_READ: Workload = Workload::plain("direct-read", Unit::Operation);
const CACHED_WRITE: Workload = Workload::plain("cached-write", Unit::Byte);

pub const LOG: Script = Script::new(&[&APPEND_FSYNC], log);
pub const LARGE_FILE: Script =
    Script::new(&[&SEQ_WRITE, &COLD_READ, &CACHED_READ, &DIRECT_READ], large_file);
pub const UNSYNCED_FILE: Script = Script::new(&[&CACHED_WRITE], unsynced_file);

const NAME: &CStr = c"file";
const NUMBER: u64 = 0;
const BLOCK: u64 = BLOCK_BYTES as u64;

fn log(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    trial.time(&APPEND_FSYNC, sizes.appends, |dir| {
        let file = files::open(dir, NAME, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?;
        (0..sizes.appends).try_for_each(|block| {
            files::write(&file, contents, NUMBER, block * BLOCK..(block + 1) * BLOCK)?;
            Ok(file.sync_all()?)
        })
    })?;
    check_on_disk(trial, contents, sizes.appends * BLOCK).context("after append-fsync")
}

fn large_file(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let bytes = sizes.large_file_bytes;
    trial.time(&SEQ_WRITE, bytes, |dir| {
        let file = files::create(dir, NAME)?;
        files::write(&file, contents, NUMBER, 0..bytes)?;
        Ok(file.sync_all()?)
    })?;

    trial.remount()?;
    let mut reader = Reader::new(contents);
    let file = files::open(trial.dir()?, NAME, OFlags::RDONLY)?;
    trial.time(&COLD_READ, bytes, |_| reader.whole(&file, NUMBER, bytes, Check::Sampled))?;
    reader.whole(&file, NUMBER, bytes, Check::Everything).context("after seq-write")?;
    trial.time(&CACHED_READ, bytes * sizes.passes, |_| {
        (0..sizes.passes).try_for_each(|_| reader.whole(&file, NUMBER, bytes, Check::Sampled))
    })?;
    drop(file);

    trial.remount()?;
    let mut random = fastrand::Rng::with_seed(0);
    let offsets: Vec<_> =
        (0..sizes.direct_reads).map(|_| random.u64(..bytes / BLOCK) * BLOCK).collect();
    let file = files::open(trial.dir()?, NAME, OFlags::RDONLY | OFlags::DIRECT)?;
    trial.time(&DIRECT_READ, sizes.direct_reads, |_| {
        offsets.iter().try_for_each(|&offset| {
            let len = reader.part(&file, NUMBER, offset, BLOCK_BYTES, Check::Sampled)?;
            ensure!(len == BLOCK_BYTES, "the read at {offset} gave only {len} bytes");
            Ok(())
        })
    })
}

fn unsynced_file(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let bytes = sizes.unsynced_bytes;
    // Closing is not timed, because FUSE writes the file back then.
    let file = files::create(trial.dir()?, NAME)?;
    trial.time(&CACHED_WRITE, bytes, |_| files::write(&file, contents, NUMBER, 0..bytes))?;
    drop(file);
    check_on_disk(trial, contents, bytes).context("after cached-write")
}

fn check_on_disk(trial: &mut Trial, contents: &Contents, bytes: u64) -> Result<()> {
    trial.remount()?;
    let file = files::open(trial.dir()?, NAME, OFlags::RDONLY)?;
    Reader::new(contents).whole(&file, NUMBER, bytes, Check::Everything)
}
