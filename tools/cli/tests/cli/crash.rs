//! Killing a server that has no standby, which leaves only what was durable.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use rustix::process::{Signal, kill_process};

use crate::support::{Scratch, eventually};

const WRITERS: usize = 3;

fn mounted() -> Scratch {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o standby=off").succeeds();
    scratch
}

fn contents(writer: usize, number: usize) -> Vec<u8> {
    format!("{writer}:{number};").repeat(1 + number * 7919 % 30_000).into_bytes()
}

/// Writes numbered files until it fails, and counts those that are durable.
fn write_files(dir: &Path, writer: usize, durable: &AtomicUsize) -> io::Result<()> {
    loop {
        let number = durable.load(SeqCst);
        fs::write(dir.join(format!("unsynced-{writer}")), contents(number, number))?;
        let mut file = File::create(dir.join(format!("{writer}-{number}")))?;
        file.write_all(&contents(writer, number))?;
        file.sync_all()?;
        File::open(dir)?.sync_all()?;
        durable.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_kill_in_mid_write_keeps_everything_that_was_fsynced() {
    let scratch = Scratch::new();
    scratch.wappa("mkfs img --size 2G").succeeds();
    scratch.wappa("mount img mnt -o standby=off").succeeds();
    for round in 1..=5 {
        let dir = &scratch.path(format!("mnt/{round}"));
        fs::create_dir(dir).unwrap();
        let durable = [const { AtomicUsize::new(0) }; WRITERS];
        thread::scope(|scope| {
            let start = |(writer, durable)| scope.spawn(move || write_files(dir, writer, durable));
            let writers: Vec<_> = durable.iter().enumerate().map(start).collect();
            eventually(|| durable[0].load(SeqCst) >= 6 * round || writers[0].is_finished());
            assert!(!writers.iter().any(|writer| writer.is_finished()));
            scratch.signal_server(Signal::KILL);
        });
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
        scratch.wappa("mount img mnt -o standby=off").succeeds();
        for (writer, durable) in durable.into_iter().enumerate() {
            for number in 0..durable.into_inner() {
                let found = fs::read(dir.join(format!("{writer}-{number}"))).unwrap();
                assert!(found == contents(writer, number), "{writer}-{number} in round {round}");
            }
        }
    }
}

#[test]
fn syncing_the_top_commits_and_a_dead_mount_is_explained() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o commit=3600,standby=off").succeeds();
    scratch.shell("mkdir mnt/dir; echo kept >mnt/dir/file; sync mnt");
    scratch.signal_server(Signal::KILL);
    eventually(|| rustix::fs::statfs(scratch.path("mnt")).is_err());
    scratch.wappa("status mnt").refuses("wappa umount");
    scratch.wappa("mount img mnt").refuses("wappa umount");
    scratch.wappa("fsck img").succeeds();
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("cat mnt/dir/file"), "kept\n");
}

/// Starting a program closes a copy of every open file, which writes its data back. So this
/// starts none until the server is dead.
fn kill_with_a_file_open(scratch: &Scratch, make_durable: impl Fn(&File)) {
    let server = scratch.server();
    let mut file = File::create(scratch.path("mnt/new")).unwrap();
    file.write_all(b"new").unwrap();
    make_durable(&file);
    kill_process(server, Signal::KILL).unwrap();
    eventually(|| rustix::fs::statfs(scratch.path("mnt")).is_err());
    drop(file);
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("mount img mnt").succeeds();
}

#[test]
fn a_file_that_replaces_another_brings_its_cached_data() {
    let scratch = mounted();
    scratch.shell("echo old >mnt/config");
    kill_with_a_file_open(&scratch, |_| {
        fs::rename(scratch.path("mnt/new"), scratch.path("mnt/config")).unwrap();
        File::open(scratch.path("mnt")).unwrap().sync_all().unwrap();
    });
    assert_eq!(scratch.shell("cat mnt/config"), "new");
}

#[test]
fn syncfs_covers_open_files() {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if release.starts_with(['5', '6']) {
        // Not `eprintln!`, which the test harness would swallow.
        return writeln!(io::stderr(), "not run: Linux {release} may not pass syncfs on").unwrap();
    }
    let scratch = mounted();
    kill_with_a_file_open(&scratch, |file| rustix::fs::syncfs(file).unwrap());
    assert_eq!(scratch.shell("cat mnt/new"), "new");
}
