//! How many FUSE requests each call takes. `docs/reference/performance.md` has the same table.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use wappa_os::mount_table;
use wappa_server::control::Server;

use crate::support::Scratch;

const CALLS: u64 = 200;

/// The requests so far, by kind.
pub fn requests(scratch: &Scratch) -> BTreeMap<String, u64> {
    let mount = mount_table::all().unwrap().into_iter().find(|it| it.dir == scratch.path("mnt"));
    let server = Server::of(&mount.unwrap()).unwrap().unwrap();
    let parse = |line: &str| {
        let (name, numbers) = line.strip_prefix("call.")?.split_once('=')?;
        Some((name.to_owned(), numbers.split(' ').next()?.parse().ok()?))
    };
    server.status().lines().filter_map(parse).collect()
}

/// The requests that one of many calls takes, in alphabetical order. Those that no caller waits for are
/// left out.
fn taken_by(scratch: &Scratch, call: impl FnMut(u64)) -> String {
    let before = requests(scratch);
    (0..CALLS).for_each(call);
    let mut after = requests(scratch);
    after.retain(|name, _| !["release", "forget", "batch_forget"].contains(&name.as_str()));
    let each = |(name, count): (String, u64)| {
        let count = count - before.get(&name).unwrap_or(&0);
        vec![name; ((count + CALLS / 2) / CALLS) as usize]
    };
    Vec::from_iter(after.into_iter().flat_map(each)).join(" ")
}

/// For create, stat, rename, unlink, a small file, and a directory's second listing.
fn table(options: &str) -> [String; 6] {
    let scratch = Scratch::new();
    // On a smaller volume the server checks some writes, as many as time allows.
    scratch.wappa("mkfs img --size 64G").succeeds();
    scratch.wappa(&format!("mount img mnt -o {options}")).succeeds();
    let path = |prefix: &str, number: u64| scratch.path(format!("mnt/{prefix}{number}"));
    let list = |number| assert_eq!(fs::read_dir(path("dir", number)).unwrap().count(), 0);
    (0..CALLS).for_each(|number| fs::create_dir(path("dir", number)).unwrap());
    (0..CALLS).for_each(list);
    let write = |it| File::create_new(path("small", it)).unwrap().write_all(&[1; 4096]).unwrap();
    let taken = [
        taken_by(&scratch, |it| drop(File::create_new(path("old", it)).unwrap())),
        // `fs::metadata` asks for the birth time too, which no other answer has.
        taken_by(&scratch, |it| _ = rustix::fs::stat(path("old", it)).unwrap()),
        taken_by(&scratch, |it| fs::rename(path("old", it), path("new", it)).unwrap()),
        taken_by(&scratch, |it| fs::remove_file(path("new", it)).unwrap()),
        taken_by(&scratch, write),
        taken_by(&scratch, list),
    ];
    scratch.wappa("umount mnt").succeeds();
    taken
}

/// Whether each call has taken no more than is allowed. Kernels differ, and a later one may ask less.
#[track_caller]
fn assert_within(taken: [String; 6], allowed: [&str; 6]) {
    for (taken, allowed) in taken.iter().zip(allowed) {
        let mut rest = allowed.split(' ');
        let is_within = taken.split_whitespace().all(|name| rest.any(|it| it == name));
        assert!(is_within, "{taken:?} is more than {allowed:?}");
    }
    assert!(taken[0].contains("create"), "no request was counted");
}

#[test]
fn calls_take_no_more_requests_than_the_kernel_insists_on() {
    let small = "create getxattr lookup write";
    assert_within(
        table("defaults"),
        ["create lookup", "getattr", "lookup rename setattr", "setattr unlink", small, "getattr"],
    );
    assert_within(
        table("write_through"),
        ["create lookup", "", "lookup rename", "unlink", small, "getattr"],
    );
}

#[test]
fn a_direct_read_reaches_the_device_and_sees_cached_writes() {
    #[repr(align(4096))]
    struct Block([u8; 4096]);

    let scratch = Scratch::mounted();
    fs::write(scratch.path("mnt/file"), [7; 64 * 4096]).unwrap();
    let server = scratch.server().as_raw_pid();
    let bytes_read = || -> u64 {
        let counts = fs::read_to_string(format!("/proc/{server}/io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")?.parse().ok()).unwrap()
    };
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).clone();
    let (file, before) = (direct.open(scratch.path("mnt/file")).unwrap(), bytes_read());
    for index in (0..64).chain(0..64) {
        let mut block = Block([0; _]);
        file.read_exact_at(&mut block.0, index * 4096).unwrap();
        assert_eq!(block.0, [7; 4096]);
    }
    assert!(bytes_read() - before >= 128 * 4096, "they were cached, or TMPDIR is not on a disk");
    drop(file);
    scratch.wappa("umount mnt").succeeds();
}
