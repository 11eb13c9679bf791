//! `grow`, `tune` and `fsck` of a mount, discards and `df -i`, through crashes and upgrades.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::support::{Scratch, WAPPA, eventually};

const UUID: &str = "01234567-89ab-cdef-0123-456789abcdef";

fn finish(scratch: &Scratch) {
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img --data").succeeds();
}

/// Replaces the server with the standby, which has started before anything else happened.
fn crash(scratch: &Scratch) {
    let recoveries = scratch.status()["recoveries"].as_u64().unwrap();
    scratch.signal_server(Signal::KILL);
    eventually(|| scratch.status()["recoveries"] == recoveries + 1);
}

fn allocated_mib(scratch: &Scratch) -> u64 {
    fs::metadata(scratch.path("img")).unwrap().blocks() >> 11
}

#[test]
fn a_mount_grows_and_its_successors_use_the_new_space() {
    for options in ["--host fuse", "--host direct", "-o standby=shadow"] {
        let scratch = Scratch::new();
        scratch.wappa("mkfs img --size 16M").succeeds();
        scratch.wappa(&format!("mount img mnt {options}")).succeeds();
        scratch.shell("seq 3000000 >big; fails cp big mnt/part; rm mnt/part");
        let grown = scratch.wappa("grow mnt --size 48M").succeeds();
        assert_eq!(grown, "mnt: grew the volume from 16 MiB to 48 MiB\n");
        scratch.shell("cp big mnt/first");
        crash(&scratch);
        scratch.shell("truncate -s 1G img");
        assert!(scratch.wappa("grow mnt").succeeds().ends_with("48 MiB to 1 GiB\n"));
        scratch.wappa("upgrade mnt --to wappafs").succeeds();
        assert!(scratch.wappa("grow mnt").succeeds().contains("1 GiB already"));
        assert!(scratch.status()["size_bytes"].as_u64() > Some(1000 << 20));
        scratch.shell("cat big big >mnt/second; echo 3 >>mnt/second");
        finish(&scratch);
        scratch.wappa("mount img mnt").succeeds();
        scratch.shell("cmp big mnt/first; (cat big big; echo 3) | cmp - mnt/second");
    }
}

#[test]
fn a_refused_job_leaves_the_mount_as_it_is() {
    let scratch = Scratch::mounted();
    scratch.shell("mkdir mnt/dir part");
    let facts = || (scratch.shell("stat -c %s img"), scratch.status()["uuid"].clone());
    let before = facts();
    for (line, cause) in [
        ("grow mnt --size 255M", "cannot shrink"),
        ("grow mnt --size 33T", "cannot be that large"),
        ("grow mnt/dir --size 1G", "no mount point"),
        ("tune mnt --uuid 0123", "32 hexadecimal digits"),
        ("tune mnt --uuid 00000000-0000-0000-0000-000000000000", "not all zeros"),
        ("fsck mnt --repair", "unmount it"),
        ("fsck mnt --data", "wappa scrub"),
    ] {
        scratch.wappa(line).refuses(cause);
    }
    scratch.shell(&format!(
        "cp {WAPPA} wappa; mount --bind mnt/dir part
         for job in 'grow --size 1G' 'tune --uuid random' fsck; do
             fails nobody ./wappa $job mnt; fails setpriv --bounding-set=-sys_admin ./wappa $job mnt
             fails ./wappa $job part
         done; umount part"
    ));
    assert_eq!(facts(), before);
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("mount img mnt -o ro").succeeds();
    scratch.wappa("grow mnt --size 1G").refuses("read-only");
    scratch.wappa("tune mnt --uuid random").refuses("read-only");
    scratch.wappa("fsck mnt").succeeds();
    assert_eq!(facts(), before);
}

#[test]
fn a_new_uuid_shows_at_once_and_lasts() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o standby=shadow").succeeds();
    let is_tuned = || scratch.status()["uuid"] == UUID && scratch.status()["label"] == "$(a)";
    scratch.wappa(&format!("tune mnt --label $(a) --uuid {}", UUID.to_uppercase())).succeeds();
    assert!(is_tuned());
    crash(&scratch);
    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    assert!(is_tuned());
    finish(&scratch);
    assert!(scratch.wappa("inspect img").succeeds().contains(UUID));

    let said = scratch.wappa("tune img --uuid random").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    let uuid = scratch.status()["uuid"].as_str().unwrap().to_owned();
    assert!(uuid != UUID && said == format!("img: its UUID is now {uuid}\n"), "{said}");
}

#[test]
fn a_busy_mount_is_clean_and_a_damaged_one_is_not() {
    let scratch = Scratch::mounted();
    scratch.shell(&format!(
        "mkdir mnt/kept; touch mnt/kept/file-{{1..2000}}-needle
         while [[ ! -e stop ]]; do
             mkdir mnt/dir; seq 9000 | tee mnt/dir/{{1..50}} >/dev/null; fstrim mnt; rm -r mnt/dir
         done &
         trap 'touch stop; wait' EXIT
         for _ in {{1..5}}; do {WAPPA} fsck mnt | grep -q '^mnt: clean'; done"
    ));
    eventually(|| scratch.wappa("fsck mnt").succeeds().contains("clean; 2002 inodes"));
    // The mount has this leaf in its cache, so only a check of the disk can notice.
    scratch.shell(
        "for at in $(grep -abo file-1000-needle img | cut -d: -f1); do
             printf X | dd of=img bs=1 seek=$at conv=notrunc status=none
         done",
    );
    let found = scratch.wappa("fsck mnt");
    assert!(found.status == Some(4) && found.out.contains("checksum is wrong"), "{}", found.out);
}

#[test]
fn a_sparse_image_gives_deleted_space_back() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o commit=1").succeeds();
    scratch.shell("seq 3000000 >big; for name in a b c; do cp big mnt/$name; done; sync mnt/*");
    assert!(allocated_mib(&scratch) > 64);
    scratch.shell("rm mnt/a");
    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    eventually(|| allocated_mib(&scratch) < 48);
    scratch.shell("rm mnt/c");
    finish(&scratch);
    assert!(allocated_mib(&scratch) < 26);
}

#[test]
fn the_options_override_what_the_image_suggests() {
    for (make, options, gives_back) in [
        ("truncate -s", "nodiscard", false),
        ("fallocate -l", "rw", false),
        ("fallocate -l", "discard", true),
    ] {
        let scratch = Scratch::new();
        scratch.shell(&format!("{make} 32M img"));
        scratch.wappa("mkfs img").succeeds();
        scratch.wappa(&format!("mount img mnt -o {options}")).succeeds();
        scratch.shell("seq 3000000 >mnt/big; sync mnt/big; rm mnt/big");
        finish(&scratch);
        assert_eq!(allocated_mib(&scratch) < 16, gives_back, "{make} {options}");
    }
}

#[test]
fn df_counts_the_files() {
    let scratch = Scratch::mounted();
    let used = || scratch.shell("df --output=iused mnt | tail -n 1").trim().to_owned();
    scratch.shell("mkdir mnt/dir; touch mnt/dir/{1..100}; ln mnt/dir/1 mnt/link");
    assert_eq!(used(), "102");
    crash(&scratch);
    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    assert_eq!(scratch.status()["files"], 102);
    scratch.shell("rm -r mnt/dir");
    eventually(|| used() == "2");
    finish(&scratch);
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(used(), "2");
}
