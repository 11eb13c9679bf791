//! The rules that the FUSE host keeps, on both built-in file systems.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, SeekFrom};
use rustix::io::Errno;

use crate::support::{Scratch, eventually, on_each_file_system};

/// Runs `script` at the top of each file system, and compares the words that it prints.
fn check(script: &str, expected: &str) {
    on_each_file_system(|scratch| {
        let output = scratch.shell(&format!("cd mnt; {script}"));
        assert_eq!(output.split_whitespace().collect::<Vec<_>>().join(" "), expected);
    });
}

#[test]
fn the_umask_applies_and_a_setgid_directory_passes_on_its_group() {
    check(
        "mkdir d; chgrp 7 d; chmod 2777 d; umask 027
         nobody mkdir d/dir; nobody touch d/file; nobody ln -s x d/link; nobody mkfifo d/pipe
         stat -c %a:%u:%g d/*",
        "2750:65534:7 640:65534:7 777:65534:7 640:65534:7",
    );
}

#[test]
fn acls_are_inherited_enforced_and_follow_the_mode() {
    check(
        "mkdir d; setfacl -d -m u:65534:rwx,o::- d; umask 077; echo x >d/file; mkdir d/sub
         stat -c %a d/file d/sub; nobody cat d/file; getfacl -cnd d/sub
         chmod 600 d/file; fails nobody cat d/file; getfacl -cnE d/file
         setfacl --set u::r,g::r,o::- d/file; stat -c %a d/file; getfattr -m - d/file; setfacl -k .",
        "660 770 x user::rwx user:65534:rwx group::r-x mask::rwx other::--- \
         user::rw- user:65534:rwx group::r-x mask::--- other::--- 440",
    );
}

#[test]
fn changing_a_file_takes_its_privileges() {
    check(
        "for change in 'echo x >>f' 'truncate -s 1 f' 'fallocate -l 9000 f' ': >f'; do
             touch f; chmod 6777 f; nobody bash -c \"$change\"; stat -c %a f
         done
         chmod 6777 f; echo x >>f; stat -c %a f; chown 1 f; stat -c %a f
         chmod 2666 f; nobody bash -c 'echo x >>f'; stat -c %a f
         chgrp 7 f; chmod 2666 f; setpriv --reuid=9 --regid=9 --groups=7 bash -c 'echo x >>f'
         stat -c %a f
         setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 f
         echo x >>f; getfattr -m - f",
        "777 777 777 777 6777 777 666 2666",
    );
}

#[test]
fn immutable_and_append_only_bind_even_root() {
    check(
        "mkdir d; echo a >d/f; touch other
         for flag in i a; do
             chattr +$flag d/f
             for change in 'echo >d/f' 'rm -f d/f' 'mv d/f g' 'mv -f other d/f' 'ln d/f g' \
                 'chmod 0 d/f' 'touch -d @5 d/f' 'truncate -s 0 d/f' 'setfattr -n user.x d/f'; do
                 fails bash -c \"$change\"
             done
             if echo $flag 2>/dev/null >>d/f; then cat d/f; fi
             chattr -$flag d/f
         done
         chattr +i d; fails touch d/new; fails rm -f d/f; chattr -i +a +d d; touch d/new
         fails rm -f d/new; lsattr -l d/new; chattr -a d; rm -r d",
        "a a d/new No_Dump",
    );
}

#[test]
fn extended_attributes_reach_64_kib_and_trusted_ones_are_hidden() {
    on_each_file_system(|scratch| {
        scratch.shell("cd mnt; touch f; setfattr -n trusted.t f; fails setfattr -n odd.x f");
        let (path, value) = (scratch.path("mnt/f"), vec![7; 65536]);
        rustix::fs::setxattr(&path, "user.big", &value, rustix::fs::XattrFlags::CREATE).unwrap();
        let mut found = vec![0; 65536];
        assert_eq!(rustix::fs::getxattr(&path, "user.big", &mut found[..9]), Err(Errno::RANGE));
        assert_eq!(rustix::fs::getxattr(&path, "user.big", &mut found[..]), Ok(65536));
        assert_eq!(found, value);
        assert_eq!(scratch.shell("nobody getfattr -m - mnt/f"), "# file: mnt/f\nuser.big\n\n");
    });
}

#[test]
fn root_without_its_capabilities_is_no_administrator() {
    let scratch = Scratch::mounted();
    let listed = scratch.shell(
        "cd mnt; touch f; setfattr -n trusted.x f; setfattr -n user.x f
         limited() { setpriv --bounding-set -sys_admin \"$@\"; }
         fails limited fstrim .; limited getfattr -m - f",
    );
    assert_eq!(listed, "# file: f\nuser.x\n\n");
}

#[test]
fn times_survive_writeback_and_the_mount() {
    let scratch = Scratch::mounted();
    scratch.shell(
        "cd mnt; exec 3>old; echo x >&3; touch -d @-1000.25 old; exec 3>&-
         echo x >late; touch -d @5000000000.5 late; echo x >read; touch -a -d @5 read",
    );
    for (options, read_is_noted) in [("noatime", false), ("relatime", true)] {
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa(&format!("mount img mnt -o {options}")).succeeds();
        assert_eq!(scratch.shell("stat -c %.2Y mnt/old mnt/late"), "-1000.25\n5000000000.50\n");
        scratch.shell("cat mnt/read");
        assert_eq!(scratch.shell("stat -c %X mnt/read") != "5\n", read_is_noted);
    }
    let born = |name| fs::metadata(scratch.path(name)).unwrap().created().unwrap();
    assert!(born("img") - std::time::Duration::from_secs(1) < born("mnt/old"));
}

/// Asking for the birth time takes another request, with its own encoding.
#[test]
fn device_numbers_come_back_whole() {
    check(
        "mknod big c 4000 1000000; stat -c %Hr:%Lr big; stat -c %Hr:%Lr%.0w big",
        "4000:1000000 4000:1000000",
    );
}

#[test]
fn renames_exchange_refuse_and_leave_whiteouts() {
    on_each_file_system(|scratch| {
        scratch.shell("cd mnt; echo a >a; mkdir b");
        let rename = |from: &str, to: &str, flags| {
            let [from, to] = [from, to].map(|name| scratch.path("mnt").join(name));
            rustix::fs::renameat_with(CWD, from, CWD, to, flags)
        };
        assert_eq!(rename("a", "b", RenameFlags::NOREPLACE), Err(Errno::EXIST));
        rename("a", "b", RenameFlags::EXCHANGE).unwrap();
        rename("b", "a/c", RenameFlags::WHITEOUT).unwrap();
        let found = scratch.shell("cd mnt; cat a/c; stat -c '%F %t:%T' b");
        assert_eq!(found, "a\ncharacter special file 0:0\n");
    });
}

#[test]
fn a_file_without_a_name_lives_while_it_is_open() {
    on_each_file_system(|scratch| {
        let free = || rustix::fs::statfs(scratch.path("mnt")).unwrap().f_bfree;
        let (before, flags) = (free(), OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC);
        let file = File::from(rustix::fs::open(scratch.path("mnt"), flags, Mode::RWXU).unwrap());
        file.write_all_at(&vec![1; 8 << 20], 0).unwrap();
        assert_eq!(file.metadata().unwrap().nlink(), 0);
        rustix::fs::linkat(&file, "", CWD, scratch.path("mnt/named"), AtFlags::EMPTY_PATH).unwrap();
        assert_eq!(scratch.shell("stat -c %h:%s mnt/named; rm mnt/named"), "1:8388608\n");
        file.sync_all().unwrap();
        assert!(free() <= before - 2048);
        drop(file);
        eventually(|| free() > before - 100);
    });
}

#[test]
fn seeking_sees_data_that_is_still_cached() {
    on_each_file_system(|scratch| {
        let file = File::create(scratch.path("mnt/sparse")).unwrap();
        file.write_all_at(&[1; 4096], 1 << 20).unwrap();
        assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(0)), Ok(1 << 20));
        assert_eq!(rustix::fs::seek(&file, SeekFrom::Hole(1 << 20)), Ok((1 << 20) + 4096));
        assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(2 << 20)), Err(Errno::NXIO));
    });
}

#[test]
fn a_listing_misses_nothing_while_names_come_and_go() {
    on_each_file_system(|scratch| {
        let dir = scratch.path("mnt");
        let names: BTreeSet<_> =
            (0..1000).map(|n| format!("{n:0width$}", width = n % 256)).collect();
        names.iter().for_each(|name| fs::write(dir.join(name), "").unwrap());
        let mut seen = BTreeSet::new();
        for entry in fs::read_dir(&dir).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            if names.contains(&name) {
                fs::remove_file(dir.join(&name)).unwrap();
                fs::write(dir.join(format!("new{}", seen.len())), "").unwrap();
                assert!(seen.insert(name));
            }
        }
        assert_eq!(seen, names);
        assert_eq!(scratch.shell("rm mnt/new*; ls -f mnt"), ".\n..\n");
        eventually(|| scratch.status()["counters"]["fuse_inodes"] == 0);
    });
}

#[test]
fn threads_may_race_on_the_same_names() {
    on_each_file_system(|scratch| {
        let path = |n: usize| scratch.path(format!("mnt/{}", n % 5));
        let race = |thread: usize| {
            for n in thread..thread + 1000 {
                let outcome = match (n / 5 + thread) % 5 {
                    0 => fs::write(path(n), [1; 9000]),
                    1 => fs::read(path(n)).map(drop),
                    2 => fs::rename(path(n), path(n + 1)),
                    3 => fs::remove_file(path(n)),
                    _ => fs::read_dir(scratch.path("mnt")).map(|entries| entries.for_each(drop)),
                };
                let missing = |error: &std::io::Error| error.kind() == std::io::ErrorKind::NotFound;
                assert!(outcome.as_ref().err().is_none_or(missing), "{outcome:?}");
            }
        };
        thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || race(thread)))));
    });
}

#[test]
fn a_full_volume_says_so_and_recovers() {
    let scratch = Scratch::mounted();
    scratch.shell(
        "cd mnt; (dd if=/dev/zero of=big bs=64K 2>&1 || true) | grep 'writing.*No space'; rm big
         dd if=/dev/zero of=again bs=1M count=100 conv=fsync status=none",
    );
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img").succeeds();
}

#[test]
fn trimming_gives_the_images_space_back() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o nodiscard").succeeds();
    let taken = || fs::metadata(scratch.path("img")).unwrap().blocks() * 512;
    scratch.shell("head -c 64M /dev/urandom >mnt/big; sync mnt/big; rm mnt/big; sync -f mnt");
    let before = taken();
    scratch.shell("fails nobody fstrim mnt; fstrim mnt");
    assert!(taken() < before - (32 << 20));
}

#[test]
fn a_file_handle_outlasts_the_mount_but_not_the_file() {
    #[repr(C)]
    struct FileHandle {
        len: u32,
        kind: i32,
        bytes: [u8; 128],
    }

    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o file_handles").succeeds();
    scratch.shell("mkdir -p mnt/a/b; echo x >mnt/a/b/file");
    let handles = ["mnt/a/b", "mnt/a/b/file"].map(|name| {
        let path = CString::new(scratch.path(name).as_os_str().as_bytes()).unwrap();
        let (mut handle, mut mount_id) = (FileHandle { len: 128, kind: 0, bytes: [0; 128] }, 0);
        let (call, at) = (libc::SYS_name_to_handle_at, libc::AT_FDCWD);
        // SAFETY: the handle has the room that it states.
        let result =
            unsafe { libc::syscall(call, at, path.as_ptr(), &mut handle, &mut mount_id, 0) };
        assert_eq!(result, 0);
        handle
    });
    let reopen = |handle: &FileHandle| {
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("mount img mnt -o file_handles").succeeds();
        let top = File::open(scratch.path("mnt")).unwrap();
        // SAFETY: the kernel filled the handle.
        let fd = unsafe { libc::syscall(libc::SYS_open_by_handle_at, top.as_raw_fd(), handle, 0) };
        // SAFETY: the descriptor is new.
        (fd >= 0).then(|| unsafe { File::from_raw_fd(fd as i32) })
    };
    let dir = reopen(&handles[0]).unwrap();
    let found = fs::read_link(format!("/proc/self/fd/{}", dir.as_raw_fd())).unwrap();
    assert_eq!(found, scratch.path("mnt/a/b"));
    drop(dir);
    assert_eq!(std::io::read_to_string(reopen(&handles[1]).unwrap()).unwrap(), "x\n");
    scratch.shell("rm mnt/a/b/file; touch mnt/a/b/file");
    assert!(reopen(&handles[1]).is_none());
}
