//! A private copy of all that a run uses. A run takes hours and boots many guests, and each must
//! get the same code, whatever is edited or built meanwhile.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;
use wappa_lab::{Lab, Payload};

use crate::suite::Suite;
use crate::{Args, Subject};

const SCRIPTS: [(&str, &str); 3] = [
    ("guest.sh", include_str!("../../../xfstests/guest.sh")),
    ("fuse-helper.sh", include_str!("../../../xfstests/fuse-helper.sh")),
    ("wappafs.sh", include_str!("../../../xfstests/wappafs.sh")),
];
const MODULES: [&str; 3] = ["wappa.ko", "wappafs.ko", "dirfs.ko"];

/// The sparse images, in the order in which `guest.sh` expects them, with their sizes in GiB.
const DISKS: [(&str, u64); 3] = [("test.img", 12), ("scratch.img", 12), ("log-writes.img", 4)];

pub struct Snapshot(TempDir);

impl Snapshot {
    pub fn take(args: &Args, suite: &Suite) -> Result<Self> {
        let snapshot = Self(TempDir::with_prefix_in("snapshot-", args.results.canonicalize()?)?);
        let dir = snapshot.dir();
        suite.pack(&dir.join("suite.tar"))?;
        for (name, script) in SCRIPTS {
            fs::write(dir.join(name), script)?;
        }
        for (name, gib) in DISKS {
            File::create(dir.join(name))?.set_len(gib << 30)?;
        }
        if !matches!(args.subject, Subject::Ext4 | Subject::Overlay) {
            let beside = env::current_exe()?.with_file_name("wappa");
            let wappa = args.wappa.as_ref().unwrap_or(&beside);
            fs::copy(wappa, dir.join("wappa"))
                .with_context(|| format!("cannot copy {}; build it first", wappa.display()))?;
        }
        if let Some(fs) = args.subject.module() {
            let lab = Lab::new()?;
            let crate_dir = lab.source_dir().join("fs").join(fs);
            let built = lab.file_system_modules(&crate_dir, args.kernel)?;
            for (module, name) in built.iter().zip([MODULES[0], &format!("{fs}.ko")]) {
                fs::copy(module, dir.join(name))?;
            }
        }
        Ok(snapshot)
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }
}

/// What to install in a guest from the snapshot in `dir`.
pub fn payload(dir: &Path) -> Payload {
    let present = |name| Some(dir.join(name)).filter(|path| path.exists());
    Payload {
        wappa: present("wappa"),
        helpers: Vec::new(),
        modules: MODULES.into_iter().filter_map(present).collect(),
    }
}

pub fn disks(dir: &Path) -> Vec<PathBuf> {
    DISKS.iter().map(|(name, _)| dir.join(name)).collect()
}
