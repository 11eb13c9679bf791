//! The state that one run saves for the next. It is kept outside the copy, so that the copy stays
//! exact. Without it a run needs `--force`, and compares everything.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wappa_prov::Cursor;

use super::index::Index;
use super::mirror::Pending;

const FORMAT: u8 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// `None` until a run has ended.
    pub cursor: Option<Cursor>,
    pub index: Index,
    /// How many times each file is currently open for writing.
    pub writers: BTreeMap<u64, u32>,
    pub deferred: Pending,
}

/// A directory's inode number and birth time, which tell it from a new directory under the same
/// path.
type Identity = (u64, Option<SystemTime>);

pub struct StateFile {
    path: PathBuf,
    heading: (u8, [Identity; 2]),
    _lock: File,
}

impl StateFile {
    pub fn lock(source: &Path, dest: &Path) -> Result<StateFile> {
        let lock = File::open(dest)?;
        ensure!(lock.try_lock().is_ok(), "another run is writing {}; wait for it", dest.display());
        let given =
            env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let home = given.or_else(|| Some(env::home_dir()?.join(".local/state")));
        let dir = home
            .context("there is no home to keep the state in; set XDG_STATE_HOME")?
            .join("wappa/sync");
        DirBuilder::new().recursive(true).mode(0o700).create(&dir).with_context(|| {
            format!("cannot make {}; set XDG_STATE_HOME to a directory of yours", dir.display())
        })?;
        let identify = |dir: &Path| {
            fs::metadata(dir).map(|metadata| (metadata.ino(), metadata.created().ok()))
        };
        let heading = (FORMAT, [identify(source)?, identify(dest)?]);
        let name =
            format!("{:08x}-{}", wappa::crc32c(0, dest.as_os_str().as_bytes()), heading.1[1].0);
        Ok(StateFile { path: dir.join(name), heading, _lock: lock })
    }

    pub fn load(&self) -> Option<State> {
        let (heading, state): ((u8, [Identity; 2]), State) =
            postcard::from_bytes(&fs::read(&self.path).ok()?).ok()?;
        (heading == self.heading).then_some(state)
    }

    pub fn save(&self, state: &State) -> Result<()> {
        let temporary = self.path.with_extension("new");
        let save = || {
            fs::write(&temporary, postcard::to_stdvec(&(self.heading, state))?)?;
            File::open(&temporary)?.sync_all()?;
            anyhow::Ok(fs::rename(&temporary, &self.path)?)
        };
        save().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
