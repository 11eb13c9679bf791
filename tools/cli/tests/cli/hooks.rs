//! A server program of its own, and the parts of the trait that the built-in file systems leave
//! unused. `tests/quirky/server.rs` says how that server behaves.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::thread;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::opcode;

use crate::support::{Scratch, eventually, example, finish};

fn with_quirky() -> Scratch {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(example("quirky"), scratch.path("quirky")).unwrap();
    scratch
}

fn mount_quirky(options: &str) -> Scratch {
    let scratch = with_quirky();
    scratch.wappa(&format!("mount none mnt --fs quirky -o {options}")).succeeds();
    scratch
}

fn checked(result: i32) -> Result<i32, Errno> {
    if result < 0 {
        Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap())
    } else {
        Ok(result)
    }
}

fn poke(file: &File) {
    let mut argument = *b"abcd";
    let command = opcode::read_write::<[u8; 4]>(b'q', 1);
    // SAFETY: the command moves four bytes each way.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), command.into(), argument.as_mut_ptr()) };
    assert_eq!((checked(result), &argument), (Ok(42), b"dcba"));
}

/// Locks all of `file` for writing, or asks about that. Returns the type that comes back.
fn lock(file: &File, command: i32) -> Result<i32, Errno> {
    let l_type = libc::F_WRLCK as i16;
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: each locking command takes one `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) })?;
    Ok(lock.l_type.into())
}

#[test]
fn a_server_program_gets_the_job_and_reports_for_itself() {
    let scratch = mount_quirky("rw");
    let status = scratch.status();
    assert_eq!((&status["fs"], &status["version"]), (&"quirky".into(), &"7".into()));
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("mount none mnt --fs quirky -o odd").refuses("expire, lossy");
    scratch.wappa("mkfs img --fs quirky").refuses("quirky has no disk");
    assert_eq!(scratch.wappa("fsck img --fs quirky").refuses("quirky has no disk"), 8);
}

#[test]
fn a_failed_final_sync_is_reported() {
    let scratch = mount_quirky("lossy");
    scratch.wappa("umount mnt").refuses("final sync failed");
    assert!(!scratch.is_mounted());
}

#[test]
fn a_panic_ends_the_server_with_a_backtrace() {
    let scratch = with_quirky();
    let server = scratch.serve("none mnt --fs quirky");
    assert!(fs::metadata(scratch.path("mnt/panic")).is_err());
    let outcome = finish(server);
    assert_eq!(outcome.status, None);
    assert!(outcome.err.contains("asked for it") && outcome.err.contains("wappa_fuse::"));
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn access_and_flush_can_refuse() {
    let scratch = mount_quirky("rw");
    scratch.shell("touch mnt/file; cat mnt/file; chmod +t mnt/file; fails cat mnt/file");
    let mut file = File::create(scratch.path("mnt/unlucky")).unwrap();
    file.write_all(&[0; 13]).unwrap();
    // SAFETY: the descriptor is ours, and is not used again.
    assert_eq!(checked(unsafe { libc::close(file.into_raw_fd()) }), Err(Errno::DQUOT));
}

#[test]
fn an_invalidation_reaches_the_kernels_caches() {
    let scratch = mount_quirky("rw");
    scratch.shell("printf 123456 >mnt/file; cat mnt/file; ls mnt; fails stat mnt/surprise");
    poke(&File::open(scratch.path("mnt/file")).unwrap());
    poke(&File::open(scratch.path("mnt")).unwrap());
    eventually(|| fs::read(scratch.path("mnt/file")).unwrap() == b"abcd56");
    eventually(|| scratch.path("mnt/surprise").exists());
    assert_eq!(scratch.shell("ls mnt"), "file\nsurprise\n");
}

#[test]
fn an_ioctl_knows_the_open_mode_and_changes_nothing_through_a_read_only_mount() {
    let scratch = mount_quirky("rw");
    scratch.shell("touch mnt/file; mkdir ro; mount --bind -o ro mnt ro");
    let ioctl = |name: &str, mode: u32, command: u32| {
        let mode = OFlags::from_bits_retain(mode);
        let file = rustix::fs::open(scratch.path(name), mode, Mode::empty()).unwrap();
        // SAFETY: each command moves at most four bytes.
        checked(unsafe { libc::ioctl(file.as_raw_fd(), command.into(), [0u8; 4].as_mut_ptr()) })
    };
    let (query, change) = (opcode::read_write::<u32>(b'q', 2), opcode::write::<u32>(b'q', 2));
    let (bare, asking) = (opcode::none(b'q', 2), opcode::read_write::<u32>(b'q', 3));

    assert_eq!([0, 1, 2, 3].map(|mode| ioctl("mnt/file", mode, query)), [1, 2, 3, 0].map(Ok));
    for (name, mode) in [("file", 0), ("file", 3), (".", 0)] {
        let on = |dir: &str, command| ioctl(&format!("{dir}/{name}"), mode, command).map(drop);
        assert_eq!(on("ro", query), Ok(()));
        for command in [change, bare, asking] {
            assert_eq!((on("mnt", command), on("ro", command)), (Ok(()), Err(Errno::ROFS)));
        }
    }
    scratch.shell("umount ro");
}

#[test]
fn attributes_that_expire_follow_the_file_system() {
    let scratch = mount_quirky("expire");
    let changes = ["echo x >>file", "truncate -s 1 file", "fallocate -l 2 file"];
    for change in changes {
        scratch.shell(&format!("cd mnt; touch -d @5 file; {change}; [ $(stat -c %Y file) != 5 ]"));
    }
    poke(&File::open(scratch.path("mnt/file")).unwrap());
    assert_eq!(scratch.shell("stat -c %s mnt/file; cat mnt/file"), "4\nabcd");
}

#[test]
fn the_file_system_keeps_the_locks_and_the_host_does_the_waiting() {
    let scratch = mount_quirky("rw");
    let open = || File::create(scratch.path("mnt/file")).unwrap();
    let (holder, other) = (open(), open());
    lock(&holder, libc::F_OFD_SETLK).unwrap();
    assert_eq!(lock(&other, libc::F_OFD_GETLK), Ok(libc::F_WRLCK));
    assert_eq!(lock(&other, libc::F_SETLK), Err(Errno::AGAIN));

    // A signal ends a wait. 7 is F_SETLKW, and 1 is F_WRLCK.
    let wait = r#"open F, "+<mnt/file"; alarm 1; fcntl F, 7, $lock = pack "s x30", 1"#;
    assert_ne!(scratch.run("perl", ["-e", wait]).status, Some(0));

    // More waiters than the server may have threads.
    thread::scope(|scope| {
        for _ in 0..80 {
            scope.spawn(|| lock(&open(), libc::F_OFD_SETLKW).unwrap());
        }
        eventually(|| scratch.status()["counters"]["fuse_parked_requests"] == 80);
        drop(holder);
    });

    lock(&other, libc::F_SETLKW).unwrap();
    let observer = open();
    assert_eq!(lock(&observer, libc::F_OFD_GETLK), Ok(libc::F_WRLCK));
    drop(open());
    assert_eq!(lock(&observer, libc::F_OFD_GETLK), Ok(libc::F_UNLCK));
}
