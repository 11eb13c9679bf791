//! `copy_file_range`, for which memfs copies and wappafs shares blocks.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};

use crate::support::{Scratch, WAPPA};

const MIB: u64 = 1 << 20;

/// Copies in as many calls as it takes, and returns how much there was.
fn copy(from: &File, mut from_offset: u64, to: &File, mut offset: u64, len: u64) -> u64 {
    let mut copied = 0;
    loop {
        let (rest, offsets) =
            ((len - copied) as usize, (Some(&mut from_offset), Some(&mut offset)));
        match rustix::fs::copy_file_range(from, offsets.0, to, offsets.1, rest).unwrap() {
            0 => return copied,
            more => copied += more as u64,
        }
    }
}

#[test]
fn a_copy_has_the_writes_that_are_still_cached_in_both_files() {
    for source in ["img", "none --fs memfs"] {
        for host in ["fuse", "direct"] {
            let scratch = Scratch::formatted();
            scratch.wappa(&format!("mount {source} mnt --host {host}")).succeeds();
            let from = File::create_new(scratch.path("mnt/from")).unwrap();
            let to = File::create(scratch.path("mnt/to")).unwrap();
            // The server has not heard of this byte, and so may take the file to be empty.
            from.write_all_at(b"z", 2 * MIB).unwrap();
            to.write_all_at(&[b'x'; 10_000], 0).unwrap();
            assert_eq!(copy(&from, 0, &to, 100, 5000), 5000);
            from.write_all_at(b"abc", MIB).unwrap();
            assert_eq!(copy(&from, MIB, &to, 9999, 2 * MIB), MIB + 1);
            assert_eq!(copy(&File::open(scratch.path("mnt/to")).unwrap(), 9999, &to, 1, 2), 2);

            let mut expected = vec![b'x'; 9999];
            expected[100..5100].fill(0);
            expected[1..3].copy_from_slice(b"ab");
            expected.extend([&b"abc"[..], &vec![0; MIB as usize - 3], b"z"].concat());
            assert!(fs::read(scratch.path("mnt/to")).unwrap() == expected, "{source}, {host}");
        }
    }
}

#[test]
fn the_call_reaches_the_file_system_from_a_program() {
    for (host, prefix) in [("fuse", String::new()), ("direct", format!("{WAPPA} run --"))] {
        let scratch = Scratch::new();
        scratch.wappa(&format!("mount none mnt --fs memfs --host {host}")).succeeds();
        let script = "truncate -s 4M mnt/a; echo data >>mnt/a; cat mnt/a >mnt/b; cmp mnt/a mnt/b";
        scratch.shell(&format!("{prefix} bash -ec '{script}'"));
        // Reading and writing would have filled the hole.
        assert_eq!(fs::metadata(scratch.path("mnt/b")).unwrap().blocks(), 8, "{host}");
    }
}

#[test]
fn a_copy_to_a_synchronous_file_is_synced() {
    let scratch = Scratch::new();
    scratch.wappa("mount none mnt --fs memfs --record trace").succeeds();
    fs::write(scratch.path("mnt/from"), b"data").unwrap();
    let from = File::open(scratch.path("mnt/from")).unwrap();
    let mut how = File::options();
    let to = how.write(true).create_new(true).custom_flags(libc::O_DSYNC);
    assert_eq!(copy(&from, 0, &to.open(scratch.path("mnt/to")).unwrap(), 0, 4), 4);
    drop(from);
    scratch.wappa("umount mnt").succeeds();
    let calls = scratch.wappa("replay trace --list").succeeds();
    let after_copy = calls.split_once("CopyFileRange").unwrap().1;
    assert!(after_copy.split_once("Release").unwrap().0.contains("Fsync"), "{calls}");
}

/// The kernel would drop the rest of the page, into which a mapping may be storing.
#[test]
fn a_part_of_a_page_that_may_be_mapped_is_left_to_the_kernel() {
    let scratch = Scratch::new();
    scratch.wappa("mount none mnt --fs memfs").succeeds();
    let [from, to] = ["mnt/from", "mnt/to"].map(|it| File::create_new(scratch.path(it)).unwrap());
    from.set_len(8192).unwrap();
    let blocks_after_copying = |len| {
        assert_eq!(copy(&from, 0, &to, 0, len), len);
        to.sync_all().unwrap();
        to.metadata().unwrap().blocks()
    };
    assert_eq!([8192, 100].map(blocks_after_copying), [0, 8]);
}
