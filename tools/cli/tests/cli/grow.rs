//! `grow`.

use crate::support::Scratch;

#[test]
fn a_full_volume_takes_more_once_it_has_grown() {
    for fs in ["wappafs", "wappafs-prov"] {
        let scratch = Scratch::new();
        let wappa = |line: &str| scratch.wappa(&format!("{line} --fs {fs}")).succeeds();
        wappa("mkfs img --size 16M");
        wappa("mount img mnt");
        scratch.shell("seq 500000 >small; seq 4000000 >big; cp small mnt; fails cp big mnt/part");
        scratch.wappa("umount mnt").succeeds();
        assert_eq!(wappa("grow img --size 20M"), "img: grew the volume from 16 MiB to 20 MiB\n");
        scratch.shell("truncate -s 100G img");
        assert_eq!(wappa("grow img"), "img: grew the volume from 20 MiB to 100 GiB\n");
        assert!(wappa("grow img").contains("100 GiB already"));
        wappa("mount img mnt");
        scratch.shell("cp big mnt; cmp big mnt/big; cmp small mnt/small");
        scratch.wappa("umount mnt").succeeds();
        wappa("fsck img");
    }
}

#[test]
fn a_refused_grow_changes_nothing() {
    let scratch = Scratch::mounted();
    scratch.wappa("grow img --size 1G").refuses("already mounted");
    scratch.wappa("umount mnt").succeeds();
    scratch.shell("cp img cut; truncate -s 200M cut; truncate -s 32M zeros");
    let facts = || scratch.shell("stat -c '%s %y' img cut zeros; ls");
    let before = facts();
    for (line, cause) in [
        ("img --size 255M", "cannot shrink"),
        ("img --size 0", "cannot shrink"),
        ("img --size 33T", "at most 32 TiB"),
        ("img --size +1G", "like 512M"),
        ("img --fs memfs", "no disk"),
        ("cut --size 1G", "truncated"),
        ("zeros --size 1G", "no wappafs file system"),
        ("missing --size 1G", "does not exist"),
    ] {
        scratch.wappa(&format!("grow {line}")).refuses(cause);
    }
    assert_eq!(facts(), before);
}

#[test]
fn an_image_without_holes_gets_none() {
    let scratch = Scratch::new();
    let is_sparse = || scratch.shell("echo $(( $(stat -c '%b * %B < %s' img) ))") == "1\n";
    scratch.wappa("mkfs img --size 16M").succeeds();
    scratch.wappa("grow img --size 20M").succeeds();
    assert!(is_sparse());
    scratch.shell("fallocate -l 20M img");
    scratch.wappa("grow img --size 32M").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    scratch.wappa("grow mnt --size 48M").succeeds();
    scratch.shell("seq 3000000 >mnt/big; sync mnt/big; rm mnt/big");
    scratch.wappa("umount mnt").succeeds();
    assert!(!is_sparse());
}
