//! The source changes between any two steps of a run, in an order that a seed fixes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use wappa_prov::Change;

use super::follow;
use super::index::Location;
use super::mirror::{Depth, Mirror};
use super::state::State;

/// What the record would say.
enum Noted {
    Name(Location),
    Move(u64, Location, Location),
    Written(u64),
}

impl Noted {
    fn as_change(&self) -> Change<'_> {
        match self {
            Noted::Name((dir, name)) => Change::Name(*dir, name),
            Noted::Move(ino, from, to) => {
                Change::Move { ino: *ino, from: (from.0, &from.1), to: (to.0, &to.1) }
            }
            Noted::Written(ino) => Change::Resized(*ino),
        }
    }
}

struct Source {
    top: PathBuf,
    rng: Rng,
    record: Vec<Noted>,
}

impl Source {
    fn pick(&mut self) -> io::Result<(PathBuf, Location)> {
        let name = |rng: &mut Rng| OsString::from(rng.choice(["a", "b"]).unwrap());
        let dir =
            (0..self.rng.u8(..3)).fold(self.top.clone(), |it, _| it.join(name(&mut self.rng)));
        let location = (fs::metadata(&dir)?.ino(), name(&mut self.rng));
        Ok((dir.join(&location.1), location))
    }

    /// Most of these fail, since their paths are chosen blindly.
    fn change(&mut self) -> io::Result<()> {
        let ((one, from), (other, to)) = (self.pick()?, self.pick()?);
        let ino = fs::symlink_metadata(&one).map(|metadata| metadata.ino());
        let noted = match self.rng.u8(..12) {
            0..3 => fs::create_dir(one).map(|()| Noted::Name(from))?,
            3 => {
                let mut file = File::options().append(true).create(true).open(one)?;
                file.write_all(&vec![self.rng.u8(..); self.rng.usize(1..60_000)])?;
                self.record.push(Noted::Name(from));
                Noted::Written(file.metadata()?.ino())
            }
            4 => fs::hard_link(one, other).map(|()| Noted::Name(to))?,
            5 => symlink("/".repeat(self.rng.usize(1..999)) + "dev/null/none", one)
                .map(|()| Noted::Name(from))?,
            6 | 7 => fs::remove_file(&one)
                .or_else(|_| fs::remove_dir(one))
                .map(|()| Noted::Name(from))?,
            8 | 9 => {
                renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?;
                Noted::Move(ino?, from, to)
            }
            _ => fs::rename(one, other).and(ino).map(|ino| Noted::Move(ino, from, to))?,
        };
        self.record.push(noted);
        Ok(())
    }

    /// One run of the sync, with `changes` changes to the source before each of its steps.
    fn sync(&mut self, copy: &Path, state: &mut State, changes: usize) {
        let (record, top) = (std::mem::take(&mut self.record), self.top.metadata().unwrap().ino());
        let deferred = std::mem::take(&mut state.deferred);
        let mut mirror = Mirror::new(&self.top, copy, top, &mut state.index, deferred).unwrap();
        follow(record.iter().map(Noted::as_change), &mut mirror, &mut state.writers, false);
        mirror.schedule_inode(top, Depth::Attributes);
        while {
            (0..changes).for_each(|_| _ = self.change());
            mirror.step()
        } {}
        let outcome = mirror.finish();
        assert!(outcome.errors.is_empty(), "{:?}", outcome.errors);
        state.deferred = outcome.deferred;
    }
}

/// Each name with its mode, time and a checksum of its contents.
fn describe(top: &Path, below: &Path) -> BTreeSet<String> {
    let (path, mut lines) = (top.join(below), BTreeSet::new());
    let metadata = fs::symlink_metadata(&path).unwrap();
    let sum = wappa::crc32c(0, &fs::read(&path).unwrap_or_default());
    let target = fs::read_link(&path).map_or(0, |it| it.as_os_str().len());
    lines.insert(format!(
        "{below:?} {:o} {:?} {sum} {target}",
        metadata.mode(),
        metadata.modified()
    ));
    for entry in fs::read_dir(path).into_iter().flatten() {
        lines.extend(describe(top, &below.join(entry.unwrap().file_name())));
    }
    lines
}

#[test]
fn a_quiet_run_makes_up_for_whatever_disturbed_the_last() {
    let seeds = std::env::var("WAPPA_SOAK").map_or(1, |times| times.parse().unwrap()) * 50;
    for seed in 0..seeds {
        // Like wappafs, tmpfs gives an inode number out only once.
        let [top, copy] = [(); 2].map(|()| tempfile::tempdir_in("/dev/shm").unwrap());
        let mut source =
            Source { top: top.path().into(), rng: Rng::with_seed(seed), record: vec![] };
        let mut state = State::default();
        for round in 0..50 {
            source.sync(copy.path(), &mut state, round % 8 + 1);
            if round % 3 > 0 {
                source.sync(copy.path(), &mut state, 0);
                let [wanted, found] = [&top, &copy].map(|it| describe(it.path(), "".as_ref()));
                let differing: Vec<_> = wanted.symmetric_difference(&found).collect();
                assert!(differing.is_empty(), "seed {seed}, round {round}: {differing:#?}");
            }
        }
    }
}
