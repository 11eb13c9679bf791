//! The two workloads of ScaleFS, with which uFS was measured.

use anyhow::{Context, Result};
use rustix::fs::OFlags;

use super::contents::{BLOCK_BYTES, Check};
use super::files::{self, Reader};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

const SMALL: Workload = Workload::durable("scalefs-smallfile", Unit::Operation);
const LARGE: Workload = Workload::durable("scalefs-largefile", Unit::Byte);

pub const SMALL_FILES: Script = Script::new(&[&SMALL], small_files);
pub const LARGE_FILE: Script = Script::new(&[&LARGE], large_file);

const SMALL_FILE_BYTES: u64 = 1 << 10;

fn small_files(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let (names, mut reader) = (files::names("file", sizes.small_files)?, Reader::new(contents));
    trial.time(&SMALL, sizes.small_files, |dir| {
        for (number, name) in (0..).zip(&names) {
            files::write(&files::create(dir, name)?, contents, number, 0..SMALL_FILE_BYTES)?;
        }
        rustix::fs::syncfs(dir)?;
        for (number, name) in (0..).zip(&names) {
            let file = files::open(dir, name, OFlags::RDONLY)?;
            reader.whole(&file, number, SMALL_FILE_BYTES, Check::Everything)?;
        }
        names.iter().try_for_each(|name| files::unlink(dir, name))
    })
}

fn large_file(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let bytes = sizes.large_file_bytes;
    trial.time(&LARGE, bytes, |dir| {
        let file = files::create(dir, c"file")?;
        for offset in (0..bytes).step_by(BLOCK_BYTES) {
            files::write(&file, contents, 0, offset..offset + BLOCK_BYTES as u64)?;
        }
        Ok(file.sync_all()?)
    })?;
    trial.remount()?;
    let file = files::open(trial.dir()?, c"file", OFlags::RDONLY)?;
    let checked = Reader::new(contents).whole(&file, 0, bytes, Check::Everything);
    checked.with_context(|| format!("after {}", LARGE.name))
}
