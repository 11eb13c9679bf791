//! Short sequences of calls, with a crash after them. A directory elsewhere shows what must be there.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::io::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use wappa_os::mount_table;
use wappa_server::control::Server;

use self::Step::*;
use crate::support::{Scratch, example};

#[derive(Clone, Copy, Debug)]
enum Step {
    /// These make the file the present one.
    Create(&'static str),
    Open(&'static str),
    Write(&'static str),
    Close,
    Rename(&'static str, &'static str),
    Unlink(&'static str),
    /// Here the table's kind of sync is made.
    Sync,
}

#[derive(Clone, Copy, Debug)]
enum Durability {
    Nothing,
    File,
    Directory,
    Everything,
}

/// Each starts with the durable file `old`.
const SEQUENCES: &[&[Step]] = &[
    &[Create("a"), Sync],
    &[Create("a"), Write("one"), Sync, Write("two"), Close],
    &[Open("old"), Write("more"), Sync, Close, Unlink("old")],
    &[Create("a"), Write("new"), Sync, Close, Rename("a", "old")],
    &[Create("a"), Write("new"), Rename("a", "old"), Sync, Write("er")],
    &[Open("old"), Unlink("old"), Write("nameless"), Sync, Write("still")],
    &[Open("old"), Rename("old", "b"), Create("old"), Write("second"), Sync, Unlink("b")],
    &[Open("old"), Create("a"), Write("x"), Rename("a", "old"), Sync, Close, Write("replaced")],
    &[Create("a"), Write("gone"), Close, Sync, Unlink("a"), Create("a"), Write("back"), Close],
    &[
        Create("a"),
        Create("b"),
        Write("b"),
        Rename("a", "c"),
        Sync,
        Rename("b", "a"),
        Rename("c", "b"),
    ],
];

struct Player {
    dir: PathBuf,
    open: Vec<File>,
}

impl Player {
    fn new(dir: PathBuf) -> Player {
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("old"), "old").unwrap();
        File::open(&dir).unwrap().sync_all().unwrap();
        Player { dir, open: Vec::new() }
    }

    fn take(&mut self, step: Step, durability: Durability) {
        let (path, mut options) = (|name| self.dir.join(name), File::options());
        match (step, durability) {
            (Create(name), _) => self.open.push(File::create_new(path(name)).unwrap()),
            (Open(name), _) => self.open.push(options.append(true).open(path(name)).unwrap()),
            (Write(text), _) => {
                self.open.last().unwrap().write_all(text.repeat(2000).as_bytes()).unwrap()
            }
            (Close, _) => drop(self.open.pop()),
            (Rename(from, to), _) => fs::rename(path(from), path(to)).unwrap(),
            (Unlink(name), _) => fs::remove_file(path(name)).unwrap(),
            (Sync, Durability::Nothing) => {}
            (Sync, Durability::File) => self.open.iter().for_each(|it| it.sync_all().unwrap()),
            (Sync, Durability::Directory) => File::open(&self.dir).unwrap().sync_all().unwrap(),
            (Sync, Durability::Everything) => {
                rustix::fs::syncfs(File::open(&self.dir).unwrap()).unwrap()
            }
        }
    }

    /// The open files' links and contents, as the server has them.
    fn open_files(&self) -> Vec<(u64, Vec<u8>)> {
        let describe = |file: &File| {
            file.sync_all().unwrap();
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
            let contents = fs::read(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
            (file.metadata().unwrap().nlink(), contents)
        };
        self.open.iter().map(describe).collect()
    }
}

fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name().into(), fs::read(it.path()).unwrap())).collect()
}

/// Starting a program would close a copy of each open file, and so write its data back.
fn crash(mount: &mount_table::Entry) {
    let server = Server::of(mount).unwrap().unwrap();
    let pid = server.field("server_pid").unwrap();
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
}

fn crash_after_each_step(file_system: &str, options: &str) {
    let scratch = Scratch::new();
    scratch.wappa(&format!("mkfs img --size 256M --fs {file_system}")).succeeds();
    scratch.wappa(&format!("mount img mnt --fs {file_system} -o {options}")).succeeds();
    let (mount, mut crashes) = (mount_table::holding(&scratch.path("mnt")).unwrap().0, 0);
    let kinds =
        [Durability::Nothing, Durability::File, Durability::Directory, Durability::Everything];
    for (steps, durability) in SEQUENCES.iter().flat_map(|steps| kinds.map(|kind| (steps, kind))) {
        for last_before_crash in 0..steps.len() {
            let dirs = [format!("mnt/{crashes}"), format!("plain-{crashes}")];
            let mut players = dirs.map(|dir| Player::new(scratch.path(dir)));
            for (index, &step) in steps.iter().enumerate() {
                players.iter_mut().for_each(|player| player.take(step, durability));
                if index == last_before_crash {
                    crash(&mount);
                }
            }
            let [ours, plain] = players.map(|it| (it.open_files(), files(&it.dir)));
            assert!(ours == plain, "{steps:?} with {durability:?}, after {last_before_crash}");
            crashes += 1;
        }
    }
    assert_eq!(scratch.status()["recoveries"], crashes);

    // Much of that came from the kernel's caches.
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa(&format!("mount img mnt --fs {file_system}")).succeeds();
    for number in 0..crashes {
        let [ours, plain] =
            ["mnt/", "plain-"].map(|it| files(&scratch.path(format!("{it}{number}"))));
        assert!(ours == plain, "case {number}");
    }
    scratch.wappa("umount mnt").succeeds();
    if file_system.starts_with("wappafs") {
        scratch.wappa("fsck img").succeeds();
    }
}

#[test]
fn on_wappafs() {
    crash_after_each_step("wappafs", "commit=3600");
}

#[test]
fn through_the_shadow() {
    crash_after_each_step("wappafs", "commit=3600,standby=shadow");
}

#[test]
fn under_provenance() {
    crash_after_each_step("wappafs-prov", "commit=3600");
}

#[test]
fn on_a_streamed_file_system() {
    crash_after_each_step(example("tinyfs").to_str().unwrap(), "rw");
}
