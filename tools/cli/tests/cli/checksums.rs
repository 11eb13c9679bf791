//! Checksums of file data on the hosts in user space, with `scrub`, `tune` and `fsck --data`.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use serde_json::{Value, json};

use crate::support::{Scratch, WAPPA};

/// Fills the second block of the file that `damage` damages.
const MARKER: &str = "the second block";

fn contents() -> Vec<u8> {
    [vec![1; 4096], MARKER.repeat(256).into(), vec![3; 5000]].concat()
}

fn damage(scratch: &Scratch) {
    let found = scratch.shell(&format!("grep -obUa -m1 '{MARKER}' img | sed -n 1p"));
    let offset = found.split(':').next().unwrap().parse().unwrap();
    let image = fs::File::options().write(true).open(scratch.path("img")).unwrap();
    image.write_all_at(b"!", offset).unwrap();
}

fn with_a_damaged_file(format: u32, before_damage: impl Fn(&Scratch)) -> Scratch {
    let scratch = Scratch::new();
    scratch.wappa(&format!("mkfs img --size 32M --format {format}")).succeeds();
    scratch.wappa("mount img mnt").succeeds();
    fs::write(scratch.path("mnt/a b"), contents()).unwrap();
    scratch.shell("mkdir mnt/d; ln 'mnt/a b' mnt/d/link; sync 'mnt/a b'");
    before_damage(&scratch);
    if scratch.is_mounted() {
        scratch.wappa("umount mnt").succeeds();
    }
    damage(&scratch);
    scratch
}

#[test]
fn damage_gives_eio_on_both_transports() {
    let scratch = with_a_damaged_file(2, |_| ());
    for (host, runner) in [("fuse", String::new()), ("direct", format!("'{WAPPA}' run -- "))] {
        scratch.wappa(&format!("mount img mnt --host {host}")).succeeds();
        for flags in ["", "iflag=direct"] {
            let dd = format!("{runner}dd if=mnt/d/link bs=4096 count=1 status=none {flags}");
            let script =
                format!("for n in 0 1 2 3; do {{ {dd} skip=$n || true; }} 2>&1 | wc -c; done");
            let error = "dd: error reading 'mnt/d/link': Input/output error\n".len();
            assert_eq!(scratch.shell(&script), format!("4096\n{error}\n4096\n904\n"), "{dd}");
        }
        assert!(scratch.status()["counters"]["checksum_errors"].as_u64() > Some(0));
        scratch.wappa("umount mnt").succeeds();
    }
}

#[test]
fn scrub_and_fsck_name_the_damaged_file() {
    let scratch = with_a_damaged_file(2, |scratch| {
        assert_eq!(scratch.wappa("scrub mnt").succeeds(), "mnt: no damage in 16 KiB of data\n");
    });
    scratch.wappa("fsck img").succeeds();
    let checked = scratch.wappa("fsck img --data");
    assert!(checked.out.starts_with(r#""/a b" (inode "#));
    assert!(checked.out.contains("is damaged in bytes 4096 to 8191"));
    assert_eq!(checked.status, Some(4));

    scratch.wappa("mount img mnt -o ro").succeeds();
    let scrubbed = scratch.wappa("scrub mnt --json");
    let mut found = serde_json::from_str::<Value>(&scrubbed.out).unwrap()["damaged"].take();
    found[0]["paths"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    let (paths, range) = (["mnt/a b", "mnt/d/link"], json!({ "offset": 4096, "bytes": 4096 }));
    let paths = paths.map(|path| scratch.path(path));
    let ino = fs::metadata(&paths[0]).unwrap().ino();
    assert_eq!(found, json!([{ "inode": ino, "paths": paths, "ranges": [range] }]));
    assert_eq!(scrubbed.status, Some(4));
    assert_eq!(scratch.status()["last_scrub"]["damaged"], true);
    scratch.wappa("scrub mnt/d").refuses("is no mount point");
    scratch.wappa("tune mnt --label x").refuses("read-only");
    scratch.wappa("umount mnt").succeeds();

    assert_eq!(scratch.wappa("fsck img --data --repair").status, Some(1));
    scratch.wappa("fsck img --data").succeeds();
}

#[test]
fn a_volume_of_the_first_format_gains_checksums_mounted_or_not() {
    for target in ["mnt", "img"] {
        let scratch = with_a_damaged_file(1, |scratch| {
            assert!(scratch.wappa("scrub mnt").succeeds().contains("16 KiB has no checksums"));
            if target == "img" {
                scratch.wappa("tune img --upgrade-format").refuses("mounted");
                scratch.wappa("umount mnt").succeeds();
            }
            let tune = |line: &str| scratch.wappa(&format!("tune {target} {line}"));
            assert!(tune("--upgrade-format").succeeds().contains("converted to"));
            assert!(tune("--upgrade-format -L été").succeeds().contains("already has"));
            tune(&format!("--label {}", "x".repeat(65))).refuses("too long");
        });
        let checked = scratch.wappa("fsck img --data");
        assert!(
            checked.out.contains("is damaged") && checked.out.contains("été"),
            "{}",
            checked.out
        );
    }
}

#[test]
fn what_cannot_be_scrubbed_or_made_is_refused() {
    let scratch = Scratch::new();
    scratch.wappa("mkfs img --format 3").refuses("there is no format 3");
    scratch.wappa("mount none mnt --fs memfs").succeeds();
    scratch.wappa("scrub mnt").refuses("cannot do that");
    scratch.wappa("tune mnt --upgrade-format").refuses("cannot do that");
    scratch.wappa("umount mnt").succeeds();
}
