//! What would hold a worker up.

use std::fs::File;
use std::thread;

use rustix::fs::{Advice, fadvise};

use super::*;
use crate::support::example;

#[test]
fn a_worker_that_is_held_up_keeps_nobody_else_waiting() {
    let (scratch, quirky) = (Scratch::new(), example("quirky"));
    let options = "--host direct -o workers=1,leases=off";
    scratch.wappa(&format!("mount none mnt --fs {} {options}", quirky.display())).succeeds();
    let [one, other] = [(); 2].map(|()| Client::connect(&scratch.path("mnt")).unwrap());
    for pair in [[&one, &other], [&one, &one]] {
        thread::scope(|scope| {
            for client in pair {
                scope.spawn(|| assert_eq!(client.stat(at("meet")), os_error(libc::ENOENT)));
            }
        });
    }
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn a_write_that_needs_a_block_from_the_device_is_passed_on() {
    const STRIDE: u64 = 1 << 20;
    let direct = Direct::mount("", "-o leases=off");
    let file = direct.create("a", b"");
    for round in 0..20 {
        file.write_at(&[1; 8192], round * STRIDE).unwrap();
    }
    file.sync(false).unwrap();
    let image = File::open(direct.scratch.path("img")).unwrap();
    let (before, mut bytes) = (direct.counter("passed_on"), [0; 4]);
    for round in 0..20 {
        fadvise(&image, 0, None, Advice::DontNeed).unwrap();
        assert_eq!(file.write_at(&[2; 2], round * STRIDE + 4095), Ok(2));
        assert_eq!((file.read_at(&mut bytes, round * STRIDE + 4094), bytes), (Ok(4), [1, 2, 2, 1]));
    }
    assert!(direct.counter("passed_on") > before, "none was, or TMPDIR is not on a disk");
    drop(file);
    direct.finish();
}

#[test]
fn an_fsync_is_passed_on_only_if_others_use_the_worker() {
    let direct = Direct::mount("", "-o workers=1,leases=off");
    let file = direct.create("a", b"text");
    let other = Client::connect(&direct.scratch.path("mnt")).unwrap();
    let passed_on_after = |between: &dyn Fn()| {
        for _ in 0..10 {
            between();
            file.sync(false).unwrap();
        }
        direct.counter("passed_on")
    };
    assert_eq!(passed_on_after(&|| ()), 0);
    assert!(passed_on_after(&|| _ = other.stat(at("a")).unwrap()) > 0);
    drop(file);
    direct.finish();
}
