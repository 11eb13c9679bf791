//! `send` and `receive`.

use std::ffi::OsStr;
use std::io::{BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use wappa::Name;

use crate::calls::{self, Dir, relative};
use crate::comparison::Comparison;
use crate::editor::Editor;
use crate::steps::Sink;
use crate::stream::{Header, Reader, Writer};
use crate::temporary::Temporary;

/// Returns the stream's length.
pub fn send(snapshot: &Path, since: Option<&Path>, out: impl Write) -> Result<u64> {
    let (uuid, since_uuid) = (identity(snapshot)?, since.map(identity).transpose()?);
    let comparison = Comparison::new(since, snapshot)?;
    let name = comparison.top.path.file_name().context("it has no name")?.as_bytes().to_vec();
    let mut writer = Writer::new(out, &Header { name, uuid, since: since_uuid })?;
    comparison.steps(&mut writer)?;
    writer.finish()
}

/// Reads one stream, and returns the snapshot that it has made. That is built under another name.
pub fn receive(dir: &Dir, input: impl BufRead) -> Result<PathBuf> {
    let (mut reader, Header { name, uuid, since }) = Reader::new(input)?;
    ensure!(Name::new(&name).is_ok(), "the stream's snapshot has an impossible name");
    let name = PathBuf::from(OsStr::from_bytes(&name));
    let path = dir.path.join(&name);
    ensure!(path.symlink_metadata().is_err(), "it has a {} already", name.display());
    let tree = Temporary::new(&dir.path, |tree| match since {
        Some(uuid) => calls::copy(&find(dir, uuid)?, tree, false, None),
        None => calls::create(tree, 0o077),
    })?;
    let mut editor = Editor::new(&tree.path)?;
    while let Some(step) = reader.step()? {
        editor.take(&step)?;
    }
    editor.finish()?;
    calls::copy(&tree.path, &path, true, Some(uuid)).map(|()| name)
}

fn identity(snapshot: &Path) -> Result<[u8; 16]> {
    let found = Dir::open(snapshot)?.subvolume()?.filter(|it| it.read_only);
    let advice = "make one with `wappa subvolume snapshot`";
    Ok(found.with_context(|| format!("{} is no snapshot; {advice}", snapshot.display()))?.uuid)
}

/// The snapshot in `dir` that has this identity.
fn find(dir: &Dir, uuid: [u8; 16]) -> Result<PathBuf> {
    let all = dir.subvolumes()?;
    let found =
        all.iter().find(|it| it.read_only && it.uuid == uuid && relative(it).iter().count() == 1);
    let missing = "it lacks the snapshot that was named with --since; receive that first";
    Ok(dir.path.join(relative(found.context(missing)?)))
}
