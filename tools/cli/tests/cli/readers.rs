//! Mounts that cannot write share their image.

use std::fs::File;
use std::io::ErrorKind;

use crate::support::{Scratch, WAPPA, example};

#[test]
fn read_only_mounts_share_an_image_and_keep_writers_out() {
    let scratch = Scratch::mounted();
    scratch.shell("echo kept >mnt/file; umount mnt; mkdir direct third");
    scratch.wappa("mount img mnt -o ro").succeeds();
    scratch.wappa("mount img direct -o ro --host direct").succeeds();
    assert_eq!(scratch.shell("cat mnt/file direct/file"), "kept\nkept\n");
    scratch.wappa("fsck img").succeeds();
    scratch.shell(&format!("chmod 644 img; cp {WAPPA} .; nobody ./wappa inspect img"));
    scratch.wappa("umount mnt").succeeds();
    for line in ["mount img third", "mkfs img --force", "fsck img --repair", "grow img --size 1G"] {
        scratch.wappa(line).refuses("already mounted at");
    }
    scratch.wappa("umount direct").succeeds();
    scratch.wappa("mount img third").succeeds();
}

#[test]
fn a_file_system_that_cannot_write_is_read_only_with_no_option() {
    let scratch = Scratch::new();
    // Not even root can open the image for writing there.
    scratch.shell(
        "mkdir media direct; mount -t tmpfs none media; printf %512s text >media/img
        mount -o remount,ro media",
    );
    for (dir, words) in [("mnt", "--host fuse"), ("direct", "--host direct -o rw")] {
        let line = format!("mount media/img {dir} --fs {} {words}", example("archive").display());
        scratch.wappa(&line).succeeds();
        scratch
            .shell(&format!("cmp media/img {dir}/file; grep \"$PWD/{dir} .* ro,\" /proc/mounts"));
        let opened = File::options().append(true).open(scratch.path(dir).join("file"));
        assert_eq!(opened.unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    }
    assert_eq!(scratch.status()["access"], "ro");
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("umount direct").succeeds();
}
