//! `mkfs --from`.

use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, mkdirat, openat, symlinkat};

use crate::support::{Scratch, WAPPA};

/// Makes one of everything in the current directory.
pub const EVERYTHING: &str = r#"
    mkdir -p dir/sub empty shared; seq 20000 >dir/numbers; echo hello >dir/sub/small; touch nothing
    ln dir/numbers link; ln -s dir/numbers symlink; ln -P symlink symlink2
    ln -s "$(printf '%04000d' 7)" far
    mkfifo pipe; mknod char c 1 3; mknod block b 259 70000
    echo start >sparse; echo middle | dd of=sparse bs=1 seek=5000000 status=none; truncate -s 9M sparse
    touch $'new\nline' $'\xff\xfe' 'Grüße' -- -n "$(printf '%0255d' 1)"
    chown -h 1234:5678 dir/numbers symlink pipe; chmod 6751 dir/numbers; chmod 3777 shared; chmod 0 empty
    setfattr -n user.colour -v blue dir/numbers; setfattr -n user.empty dir
    setfattr -n user.long -v "$(printf '%03000d' 5)" nothing; setfattr -h -n trusted.mark -v 0x00ff symlink
    setfacl -m u:42:rw dir/sub/small pipe; setfacl -d -m g:43:rx shared
    chown 7:8 .; chmod 750 .; setfattr -n user.top -v 1 .
    find . -exec touch -h -d '2001-02-03 04:05:06.789012345 UTC' {} +; touch -m -d '1960-01-01 UTC' nothing
"#;

/// Prints all that a copy must keep of the current directory.
pub const DESCRIPTION: &str = r#"
    find . -print0 | sort -z | while IFS= read -r -d '' path; do
        stat -c "$(printf %q "$path" | sed 's/\\/\\\\/g') %f %u:%g %t,%T %.9Y" "$path"
        [ -d "$path" ] || stat -c '  %h links, %s bytes' "$path"
        [ ! -L "$path" ] || readlink "$path" | cksum
        [ -L "$path" ] || [ ! -f "$path" ] || cksum <"$path"
        getfattr -h -d -m '^(user|trusted|system.posix)' -e hex "$path" | sed '/^#/d; /^$/d' | sort | cksum
    done
"#;

#[test]
fn everything_in_a_tree_arrives() {
    let scratch = Scratch::new();
    // What the temporary directory lies on may not keep it all.
    scratch.shell("mkdir tree");
    scratch.wappa("mount none tree --fs memfs").succeeds();
    scratch.shell(&format!("cd tree; {EVERYTHING}"));
    drop(std::os::unix::net::UnixListener::bind(scratch.path("tree/socket")).unwrap());
    let expected = scratch.shell(&format!("cd tree; {DESCRIPTION}"));
    for (fs, options) in [("wappafs", "data=cow"), ("wappafs-prov", "commit=1")] {
        let line = format!("mkfs img --force --size 16M --from tree --fs {fs} -o {options}");
        scratch.wappa(&line).succeeds();
        scratch.wappa(&format!("fsck img --fs {fs}")).succeeds();
        scratch.wappa(&format!("mount img mnt --fs {fs}")).succeeds();
        assert_eq!(scratch.shell(&format!("cd mnt; {DESCRIPTION}")), expected);
        scratch.shell("[ mnt/link -ef mnt/dir/numbers ]; [ $(stat -c %b mnt/sparse) -lt 1000 ]");
        scratch.wappa("umount mnt").succeeds();
    }
    scratch.wappa("umount tree").succeeds();
}

#[test]
fn a_tree_may_be_deeper_than_a_path_and_than_the_limit_of_open_files() {
    let scratch = Scratch::new();
    scratch.shell("mkdir tree");
    scratch.wappa("mount none tree --fs memfs").succeeds();
    let mut dir = OwnedFd::from(File::open(scratch.path("tree")).unwrap());
    for _ in 0..3000 {
        mkdirat(&dir, "deeper", Mode::RWXU).unwrap();
        dir = openat(&dir, "deeper", OFlags::CLOEXEC, Mode::empty()).unwrap();
    }
    symlinkat("bottom", dir, "last").unwrap();
    scratch.shell(&format!("touch tree/later; ulimit -n 32; {WAPPA} mkfs img --from tree"));
    scratch.wappa("mount img mnt").succeeds();
    let found = scratch.shell("find mnt -type l -printf '%d %l\n'; ls mnt");
    assert_eq!(found, "3001 bottom\ndeeper\nlater\n");
}

#[test]
fn an_ordinary_user_can_do_it_with_what_they_can_read() {
    let scratch = Scratch::new();
    scratch.shell(&format!(
        "cp {WAPPA} wappa; mkdir -m 777 out; mkdir -p tree/a; mkdir -m 444 tree/closed; echo x >tree/a/f
         nobody ./wappa mkfs out/img --from tree --size 16M; chmod 600 tree/a/f"
    ));
    let before = scratch.digest("out/img");
    for image in ["out/img", "out/new"] {
        let user = ["--reuid=65534", "--regid=65534", "--clear-groups"];
        let line = ["./wappa", "mkfs", image, "--force", "--from", "tree"];
        scratch.run("setpriv", user.iter().chain(&line)).refuses("tree/a/f: Permission denied");
    }
    assert_eq!((scratch.digest("out/img"), scratch.shell("ls out")), (before, "img\n".into()));
    scratch.wappa("mount out/img mnt").succeeds();
    assert_eq!(scratch.shell("cat mnt/a/f; stat -c %u mnt/a/f"), "x\n0\n");
}

#[test]
fn a_failure_leaves_no_half_made_image() {
    let scratch = Scratch::formatted();
    scratch
        .shell("mkdir big tight holder; seq 3000000 >big/f; seq 2000000 >tight/f; ln img holder");
    let facts = || scratch.shell("stat -c '%s %y' img; ls . mnt");
    let before = facts();
    for (words, cause) in [
        ("--from missing", "missing: No such file"),
        ("--from big/f", "Not a directory"),
        ("--from .", "it is the image"),
        ("--from big --size 16M", "give a larger --size"),
        ("--from big -o colour", "unknown mount option"),
        ("-o commit=1", "--from"),
    ] {
        scratch.wappa(&format!("mkfs mnt/new {words}")).refuses(cause);
        scratch.wappa(&format!("mkfs img --force {words}")).refuses(cause);
    }
    scratch.wappa("mkfs img --force --from holder").refuses("it is the image");
    scratch.wappa("mkfs mnt/new --from tight --size 16M").refuses("is full");
    assert_eq!(facts(), before);
    scratch.wappa("mkfs img --force --from tight --size 16M").refuses("img is erased");
    scratch.shell("cmp img <(head -c 16M /dev/zero)");
}
