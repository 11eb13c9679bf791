//! `copy_file_range`, which memfs implements and wappafs leaves to the host.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::support::{Scratch, WAPPA};

const MIB: u64 = 1 << 20;

fn create(scratch: &Scratch, name: &str) -> File {
    File::create_new(scratch.path(name)).unwrap()
}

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
            let (from, to) = (create(&scratch, "mnt/from"), create(&scratch, "mnt/to"));
            // The server has not heard of this byte, and so may take the file to be empty.
            from.write_all_at(b"z", 2 * MIB).unwrap();
            to.write_all_at(&[b'x'; 10_000], 0).unwrap();
            assert_eq!(copy(&from, 0, &to, 100, 5000), 5000);
            from.write_all_at(b"abc", MIB).unwrap();
            assert_eq!(copy(&from, MIB, &to, 9999, 2 * MIB), MIB + 1);
            assert_eq!(copy(&to, 9999, &to, 1, 2), 2);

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
