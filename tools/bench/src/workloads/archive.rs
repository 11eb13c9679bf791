//! Reading the source tree out of a zip archive.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::subject::Source;
use crate::trial::Trial;

const READ: Workload = Workload::plain("archive-read", Unit::Byte);

pub const ZIPPED: Script = Script::new(&[&READ], zipped).needing(Needs {
    sources: true,
    source: Source::Archive,
    ..Needs::programs(&[], &[])
});

fn zipped(trial: &mut Trial, _: &Sizes, _: &Contents) -> Result<()> {
    let (expected, tree) = (trial.sources()?.digest()?, trial.path().join("tree"));
    trial.count(&READ, |_| {
        let mut bytes = 0;
        read_all(&tree, &mut Vec::new(), &mut |_, data| bytes += data.len() as u64)?;
        Ok(bytes)
    })?;
    // There is no remount, so this sees what the timed reads left in the cache.
    ensure!(digest(&tree)? == expected, "the archive's files differ from the source tree");
    Ok(())
}

/// Covers the path and the contents of every regular file, in any order.
pub fn digest(tree: &Path) -> Result<String> {
    let mut sum = 0;
    read_all(tree, &mut Vec::new(), &mut |path, data| {
        let mut hasher = DefaultHasher::new();
        (path.strip_prefix(tree).ok(), data).hash(&mut hasher);
        sum ^= hasher.finish();
    })?;
    Ok(format!("{sum:016x}"))
}

fn read_all(dir: &Path, data: &mut Vec<u8>, visit: &mut impl FnMut(&Path, &[u8])) -> Result<()> {
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        if kind.is_dir() {
            read_all(&path, data, visit)?;
        } else if kind.is_file() {
            data.clear();
            let read = File::open(&path).and_then(|mut file| file.read_to_end(data));
            read.with_context(|| format!("cannot read {}", path.display()))?;
            visit(&path, data);
        }
    }
    Ok(())
}
