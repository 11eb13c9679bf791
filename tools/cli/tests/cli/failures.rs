//! A mount that fails stays in place, says why, and can be cleared.

use std::fs::{self, File};
use std::io::Write;
use std::thread;

use rustix::process::{Signal, kill_process};

use crate::support::{Scratch, WAPPA, eventually, example, finish};

/// What `wappa_mount_up` says of `mnt`, which must be the same when all mounts are asked for.
fn is_up(scratch: &Scratch) -> bool {
    let start = format!("wappa_mount_up{{dir=\"{}\"}} ", scratch.path("mnt").display());
    let [alone, among_all] = ["metrics mnt", "metrics"].map(|line| {
        let text = scratch.wappa(line).succeeds();
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap() == "1"
    });
    assert_eq!(alone, among_all);
    alone
}

/// The standby is stopped first, or it would fork in between.
fn kill_both_supervisors(scratch: &Scratch) {
    let [standby, supervisor] =
        ["standby_supervisor_pid", "supervisor_pid"].map(|it| scratch.pid(it));
    for (pid, signal) in
        [(standby, Signal::STOP), (supervisor, Signal::KILL), (standby, Signal::KILL)]
    {
        kill_process(pid, signal).unwrap();
    }
}

/// One lookup of `meet` waits for ever, and one of `panic` panics.
fn mount_quirky(options: &str) -> Scratch {
    let scratch = Scratch::new();
    let quirky = example("quirky");
    scratch.wappa(&format!("mount none mnt --fs {} -o {options}", quirky.display())).succeeds();
    scratch
}

#[test]
fn the_supervisor_maps_no_op_log_and_its_servers_go_first() {
    let scratch = Scratch::formatted();
    scratch.shell(&format!("choom -n 100 -- {WAPPA} mount img mnt; mkdir mnt/{{1..500}}"));
    let read =
        |key, file| fs::read_to_string(format!("/proc/{}/{file}", scratch.status()[key])).unwrap();
    let status = read("supervisor_pid", "status");
    let shared = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    assert!(shared.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 512, "{shared}");
    let score = |key| read(key, "oom_score_adj").trim().parse::<i32>().unwrap();
    for server in ["server_pid", "standby_pid"] {
        assert!(score(server) > score("supervisor_pid") && score(server) >= 100);
    }
}

#[test]
fn without_both_supervisors_a_mount_saves_its_files_and_gives_errors() {
    for host in ["fuse", "direct"] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount img mnt -o commit=3600 --host {host}")).succeeds();
        let mut file = File::create(scratch.path("mnt/open")).unwrap();
        file.write_all(b"cached").unwrap();
        kill_both_supervisors(&scratch);
        eventually(|| rustix::fs::statfs(scratch.path("mnt")).is_err());

        assert!(fs::write(scratch.path("mnt/later"), "lost").is_err());
        scratch.wappa("status mnt").refuses("has failed");
        assert!(!is_up(&scratch));
        scratch.wappa("umount mnt").succeeds();
        drop(file);
        assert_eq!(scratch.shell("ls mnt"), "");
        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell("cat mnt/*"), "cached");
    }
}

#[test]
fn a_volume_that_cannot_commit_has_failed() {
    let scratch = Scratch::new();
    scratch.shell("mkdir small; mount -t tmpfs -o size=8M none small");
    scratch.wappa("mkfs small/img --size 64M").succeeds();
    scratch.wappa("mount small/img mnt -o commit=3600").succeeds();
    assert!(is_up(&scratch));
    scratch.shell("fails cp /dev/zero small/filler; mkdir mnt/{1..500}; fails sync mnt");
    assert_eq!(scratch.status()["state"], "failed");
    assert!(!is_up(&scratch));
    scratch.wappa("umount mnt").refuses("final sync failed");
}

#[test]
fn the_panic_of_a_server_with_no_standby_is_kept() {
    let scratch = mount_quirky("rw");
    assert!(fs::metadata(scratch.path("mnt/panic")).is_err());
    scratch.wappa("status mnt").refuses("asked for it");
    assert!(!is_up(&scratch));
    scratch.wappa("umount mnt").succeeds();
    let listing = scratch.shell(&format!("{WAPPA} replay --list state/wappa/*"));
    assert!(listing.contains("server.rs") && listing.contains("in flight"), "{listing}");

    // That report is not taken for the next mount's.
    scratch.wappa("mount none mnt --fs memfs").succeeds();
    kill_both_supervisors(&scratch);
    eventually(|| rustix::fs::statfs(scratch.path("mnt")).is_err());
    scratch.wappa("status mnt").refuses("its server is gone; clear");
}

#[test]
fn a_server_with_no_standby_that_hangs_is_reported_and_umount_ends_it() {
    let scratch = mount_quirky("rw");
    scratch.shell("mkdir other mnt/dir");
    scratch.wappa(&format!("mount none other --fs {}", example("quirky").display())).succeeds();
    // A hang in the top directory keeps the last sync from ending.
    let callers = ["mnt/dir/meet", "other/meet"].map(|name| {
        let path = scratch.path(name);
        thread::spawn(|| fs::metadata(path).is_err())
    });
    eventually(|| {
        scratch.shell("sleep 1");
        ["status mnt", "status other"].iter().all(|it| scratch.wappa(it).out.contains(" stuck\n"))
    });
    assert!(!is_up(&scratch));
    scratch.shell("echo still served >mnt/file");
    let outcome = scratch.wappa("umount mnt");
    assert!(outcome.status == Some(0) && outcome.err.contains("it hung"), "{}", outcome.err);
    scratch.wappa("umount other").refuses("recent changes may be lost");
    assert!(callers.into_iter().all(|it| it.join().unwrap()) && !scratch.is_mounted());
}

#[test]
fn a_deadline_that_is_given_holds_without_a_standby() {
    let scratch = mount_quirky("deadline=0.3");
    assert!(fs::metadata(scratch.path("mnt/meet")).is_err());
    scratch.wappa("status mnt").refuses("it hung for 300ms");
    scratch.wappa("umount mnt").succeeds();

    let quirky = example("quirky");
    let server = scratch.serve(&format!("none mnt --fs {} -o deadline=0.3", quirky.display()));
    assert!(fs::metadata(scratch.path("mnt/meet")).is_err());
    finish(server).refuses("it hung for 300ms");
    scratch.wappa("umount mnt").succeeds();
}
