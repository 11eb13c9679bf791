//! A write that has succeeded is kept, and is what the next read sees.

use std::fs::{self, File};
use std::io::{IoSlice, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;

use rustix::fs::FallocateFlags;

use crate::support::{Scratch, WAPPA, example};

const MIB: usize = 1 << 20;

fn run(scratch: &Scratch, script: &str) -> Vec<u64> {
    let (writer, checks) = (example("writer"), include_str!("../writer/checks.sh"));
    let output = scratch.shell(&format!("WRITER={}\n{checks}\n{script}", writer.display()));
    output.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn free_bytes(scratch: &Scratch) -> u64 {
    let usage = rustix::fs::statvfs(scratch.path("mnt")).unwrap();
    usage.f_bavail * usage.f_frsize
}

fn remount(scratch: &Scratch) {
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img").succeeds();
    scratch.wappa("mount img mnt").succeeds();
}

fn create(scratch: &Scratch, name: &str) -> File {
    File::options().read(true).write(true).create_new(true).open(scratch.path(name)).unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: std::io::Result<T>, errno: i32) {
    assert_eq!(outcome.unwrap_err().raw_os_error(), Some(errno));
}

#[test]
fn a_full_volume_has_all_that_it_accepted_and_no_room_left() {
    for operands in ["4k", "1000 oflag=append conv=notrunc", "1M"] {
        let scratch = Scratch::mounted();
        // Most of the volume goes first, so that small writes end soon.
        scratch.shell("fallocate -l 200M mnt/ballast");
        let accepted = run(&scratch, &format!("fill mnt/f {operands}"));
        assert!(free_bytes(&scratch) < MIB as u64 + 65536, "{operands}");
        remount(&scratch);
        assert_eq!(run(&scratch, "stored mnt/f"), accepted, "{operands}");
    }
}

#[test]
fn writers_that_began_with_room_lose_nothing() {
    let scratch = Scratch::new();
    scratch.wappa("mkfs img --size 512M").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    let script = "touch mnt/d mnt/note{1..50}
         fill mnt/a 64k >a & fill mnt/b 16M >b & fill mnt/c 5000 oflag=append >c; wait
         fill mnt/d 4k >d; notes=0
         for name in $(seq 50); do echo x 2>/dev/null >mnt/note$name && ((++notes)) || true; done
         cat a b c d; echo $notes";
    let accepted = run(&scratch, script);
    remount(&scratch);
    let script = "for name in a b c d; do stored mnt/$name; done
         stored <(cat mnt/note* 2>/dev/null)";
    assert_eq!(run(&scratch, script), accepted);
}

#[test]
fn one_write_that_is_larger_than_an_empty_volume_is_refused() {
    let scratch = Scratch::mounted();
    let (mut file, data) = (create(&scratch, "mnt/f"), vec![0; 300 * MIB]);
    file.write_all(b"header").unwrap();
    assert_fails(file.write(&data), libc::ENOSPC);
    file.sync_all().unwrap();
    assert_eq!(file.metadata().unwrap().len(), 6);

    let write = |name| {
        let mut file = create(&scratch, name);
        (file.write_all(&data[..100 * MIB]).is_ok(), file.sync_all().is_ok())
    };
    let outcomes = thread::scope(|scope| {
        let threads = ["mnt/a", "mnt/b", "mnt/c"].map(|name| scope.spawn(move || write(name)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(outcomes.iter().all(|(_, is_kept)| *is_kept), "{outcomes:?}");
    assert!(outcomes.iter().any(|(is_accepted, _)| *is_accepted), "{outcomes:?}");
}

#[test]
fn appenders_to_one_file_lose_nothing_when_the_volume_fills() {
    let scratch = Scratch::mounted();
    let script = "fallocate -l $(($(stat -f -c '%a * %S' mnt) - 2000000)) mnt/ballast
         for round in 1 2 3 4 5 6; do
             : >mnt/log
             for name in a b c d; do fill mnt/log 30000 oflag=append conv=notrunc >$name & done; wait
             dd if=mnt/log iflag=nocache count=0 status=none
             echo $(($(cat a b c d | paste -sd+) - $(stored mnt/log)))
         done";
    assert_eq!(run(&scratch, script), [0; 6]);
}

#[test]
fn a_copy_needs_only_the_space_that_it_takes() {
    let scratch = Scratch::mounted();
    let script = "printf xxxxx >small; touch mnt/copy; head -c 64K /dev/zero >mnt/spare
         fill mnt/ballast 64k >/dev/null; fill mnt/rest 4k >/dev/null; : >mnt/spare
         cp small mnt/copy; stored mnt/copy";
    assert_eq!(run(&scratch, script), [5]);
}

#[test]
fn a_server_that_may_not_look_at_its_callers_loses_nothing() {
    let scratch = Scratch::formatted();
    scratch.shell(&format!("setpriv --bounding-set -sys_ptrace {WAPPA} mount img mnt"));
    let mut file = create(&scratch, "mnt/f");
    run(&scratch, "fallocate -l 200M mnt/ballast; fill mnt/rest 64k");
    assert_fails(file.write_all(&[0; MIB]), libc::ENOSPC);
}

#[test]
fn a_full_volume_refuses_only_what_needs_space() {
    let scratch = Scratch::mounted();
    let [mut large, mut sparse, preallocated] =
        ["mnt/large", "mnt/sparse", "mnt/preallocated"].map(|name| create(&scratch, name));
    sparse.set_len(MIB as u64).unwrap();
    let len = free_bytes(&scratch) - 11 * MIB as u64;
    rustix::fs::fallocate(&preallocated, FallocateFlags::empty(), 0, len).unwrap();
    let data = vec![7; 24 * MIB];
    assert_fails(large.write(&data), libc::ENOSPC);
    assert_fails(large.write_vectored(&[&data[..1], &data].map(IoSlice::new)), libc::ENOSPC);
    assert!(free_bytes(&scratch) > 10 * MIB as u64);

    run(&scratch, "fill mnt/rest 4k");
    assert_fails(sparse.write_at(b"x", 8192), libc::ENOSPC);
    preallocated.write_all_at(&data, 4096).unwrap();
    let mut hole = Vec::new();
    sparse.read_to_end(&mut hole).unwrap();
    assert_eq!((hole, sparse.seek(SeekFrom::End(0)).unwrap()), (vec![0; MIB], MIB as u64));
    preallocated.sync_all().unwrap();
    drop((large, sparse, preallocated));
    remount(&scratch);
    assert!(fs::read(scratch.path("mnt/preallocated")).unwrap()[4096..].starts_with(&data));
}

#[test]
fn a_store_that_finds_no_room_fails_at_its_page_fault() {
    for host in ["fuse", "direct"] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount img mnt --host {host}")).succeeds();
        let script = "fallocate -l 200M mnt/ballast; touch mnt/f; ulimit -c 0; status=0
             { $WRITER map mnt/f 30000 >pages; } 2>/dev/null || status=$?
             echo $status $(tail -n 1 pages)";
        let [status, pages] = run(&scratch, script)[..] else { panic!("no figures") };
        assert_eq!(status, 128 + libc::SIGBUS as u64, "{host}");
        assert!(pages > 5000, "{host}");
        remount(&scratch);
        assert_eq!(run(&scratch, "stored mnt/f"), [pages * 4096], "{host}");
    }
}

#[test]
fn scattered_stores_take_little_more_room_than_their_pages() {
    let scratch = Scratch::mounted();
    scratch.shell("fallocate -l 200M mnt/ballast");
    let (file, len) = (create(&scratch, "mnt/sparse"), 1000 * MIB);
    file.set_len(len as u64).unwrap();
    let (null, access) = (std::ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let pages = unsafe { libc::mmap(null, len, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    assert_ne!(pages, libc::MAP_FAILED);
    for offset in (0..len).step_by(2 * MIB) {
        // Checked first, since a store that finds no room would end all tests.
        assert!(free_bytes(&scratch) > 8 * MIB as u64, "the space is gone at {offset}");
        // SAFETY: it lies within the mapping.
        unsafe { pages.cast::<u8>().add(offset).write_volatile(1) };
    }
    // SAFETY: nothing refers to the mapping.
    unsafe { libc::munmap(pages, len) };
    file.sync_all().unwrap();
}

#[test]
fn a_file_system_that_cannot_reserve_loses_nothing_either() {
    let scratch = Scratch::new();
    scratch.wappa("mount none mnt --fs memfs -o size=8M").succeeds();
    let script = "fill mnt/f 10000; dd if=mnt/f iflag=nocache count=0 status=none; stored mnt/f";
    let [accepted, stored] = run(&scratch, script)[..] else { panic!("no figures") };
    assert!(accepted > 7 * MIB as u64 && stored == accepted, "{accepted} {stored}");
}

#[test]
fn an_open_file_that_becomes_immutable_can_only_be_read() {
    for host in ["fuse", "direct"] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount img mnt --host {host}")).succeeds();
        let mut file = create(&scratch, "mnt/f");
        file.write_all(b"before").unwrap();
        scratch.shell("chattr +i mnt/f");
        assert_fails(file.write(b"during"), libc::EPERM);
        assert_eq!(file.read(&mut [0; 100]).unwrap(), 0);
        scratch.shell("chattr -i mnt/f");
        file.write_all(b", after").unwrap();
        drop(file);
        remount(&scratch);
        assert_eq!(fs::read(scratch.path("mnt/f")).unwrap(), b"before, after", "{host}");
    }
}

#[test]
fn an_append_only_file_cannot_be_overwritten_by_clearing_the_flag_of_its_descriptor() {
    for host in ["fuse", "direct"] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount img mnt --host {host}")).succeeds();
        scratch.shell("printf a >mnt/f; chattr +a mnt/f");
        let mut file = File::options().append(true).open(scratch.path("mnt/f")).unwrap();
        file.write_all(b"b").unwrap();
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty()).unwrap();
        assert_fails(file.write_at(b"c", 0), libc::EPERM);
        assert_eq!(fs::read(scratch.path("mnt/f")).unwrap(), b"ab", "{host}");
    }
}

#[test]
fn a_direct_clients_cached_writes_go_before_another_takes_the_space() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --host direct").succeeds();
    let ballast = create(&scratch, "mnt/ballast");
    let client = wappa_client::Mount::connect(scratch.path("mnt")).unwrap();
    let file = client.open("f", wappa_client::Open::new().write().create(0o644)).unwrap();
    (0..40).for_each(|block| file.write_all_at(&[b'x'; 4096], block * 4096).unwrap());
    assert!(rustix::fs::fallocate(&ballast, FallocateFlags::empty(), 0, 1 << 30).is_err());
    file.sync_all().unwrap();
    assert_eq!(run(&scratch, "stored mnt/f"), [40 * 4096]);
}

#[test]
fn a_process_reads_its_own_writes_beside_any_other() {
    let library = format!("{WAPPA} run --");
    for (host, ours, others) in [
        ("fuse", "", ""),
        ("direct", "", ""),
        ("direct", &*library, ""),
        ("direct", "", &*library),
        ("direct", &*library, &*library),
    ] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount img mnt --host {host}")).succeeds();
        let script = format!("own_writes mnt 8000 '{ours}' '{others}'");
        assert_eq!(run(&scratch, &script), [0, 0, 0], "{host}: {script}");
    }
}

#[test]
fn it_also_does_where_cached_data_expires() {
    let scratch = Scratch::new();
    scratch.run(example("quirky"), ["mount", "none", "mnt", "-o", "expire"]).succeeds();
    assert_eq!(run(&scratch, "own_writes mnt 8000"), [0, 0, 0]);
}

#[test]
fn a_later_file_never_looks_older() {
    for host in ["fuse", "direct"] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount img mnt --host {host}")).succeeds();
        let mut outside = create(&scratch, "outside");
        let time = |file: &File| file.metadata().map(|it| (it.mtime(), it.mtime_nsec())).unwrap();
        let mut times = Vec::new();
        for number in 0..500 {
            outside.write_all(b"x").unwrap();
            times.push(time(&outside));
            let mut inside = create(&scratch, &format!("mnt/{number}"));
            times.push(time(&inside));
            inside.write_all(b"x").unwrap();
            times.push(time(&inside));
        }
        assert!(times.is_sorted(), "{host}");
    }
}

#[test]
fn a_mount_that_does_not_hear_of_sync_commits_when_it_is_idle() {
    let scratch = Scratch::formatted();
    // Without loop devices the mount has the type `fuse`, as an ordinary user's does. A copy of the
    // image is what `sync` would save.
    let script = format!(
        "mount --bind /dev/null /dev/loop-control; mkdir copied
         {WAPPA} mount img mnt -o commit=3600; trap '{WAPPA} umount mnt' EXIT
         findmnt -no FSTYPE mnt; echo kept >mnt/f
         for try in $(seq 100); do
             cp img copy; {WAPPA} mount copy copied 2>/dev/null || continue
             found=$(cat copied/f 2>/dev/null || true); {WAPPA} umount copied
             if [[ $found ]]; then echo $found; break; fi
         done"
    );
    let output = scratch.run("unshare", ["--mount", "bash", "-ec", &script]).succeeds();
    assert_eq!(output, "fuse.wappafs\nkept\n");
}
