//! What outlives a server, and what happens when nothing can.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{FlockOperation, RenameFlags, fcntl_lock, flock};
use rustix::process::{Signal, kill_process};

use crate::support::{Scratch, WAPPA, eventually};

fn mounted(environment: &str, arguments: &str) -> Scratch {
    let scratch = Scratch::formatted();
    scratch.shell(&format!("{environment} {WAPPA} mount img mnt {arguments}"));
    scratch
}

fn finish(scratch: &Scratch) {
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img").succeeds();
}

#[test]
fn every_kind_of_death_is_a_pause_and_is_reported() {
    let scratch = mounted("", "-o commit=3600,deadline=0.3");
    let deaths = [
        (Signal::KILL, "SIGKILL"),
        (Signal::SEGV, "SIGSEGV"),
        (Signal::ABORT, "SIGABRT"),
        (Signal::STOP, "it hung for 300ms"),
    ];
    for (count, (signal, cause)) in (1..).zip(deaths) {
        scratch.shell(&format!("echo before >mnt/{count}"));
        scratch.signal_server(signal);
        scratch.shell(&format!("mv mnt/{count} mnt/moved-{count}"));
        let status = scratch.status();
        assert_eq!(status["recoveries"], count);
        assert_eq!(status["counters"]["commits"], 0, "nothing is flushed early");
        let report = status["last_report"].as_str().unwrap();
        let listing = scratch.wappa(&format!("replay {report} --list")).succeeds();
        assert!(listing.contains(cause) && listing.contains("WriteInline"), "{listing}");
        assert!(scratch.wappa(&format!("replay {report}")).succeeds().ends_with("as recorded\n"));
    }
    finish(&scratch);
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("cat mnt/moved-*"), "before\n".repeat(4));
}

#[test]
fn numbers_listings_locks_and_nameless_files_survive() {
    let scratch = mounted("", "");
    scratch.shell("mkdir mnt/dir; touch mnt/dir/{1..3000} mnt/locked; seq 300000 >mnt/nameless");
    finish(&scratch);
    scratch.wappa("mount img mnt").succeeds();
    let number = scratch.shell("touch mnt/new; stat -c %i mnt/new");
    let [locked, nameless] =
        ["mnt/locked", "mnt/nameless"].map(|it| File::open(scratch.path(it)).unwrap());
    fs::remove_file(scratch.path("mnt/nameless")).unwrap();
    flock(&locked, FlockOperation::LockExclusive).unwrap();
    fcntl_lock(&locked, FlockOperation::LockShared).unwrap();
    let mut listing =
        fs::read_dir(scratch.path("mnt/dir")).unwrap().map(|it| it.unwrap().file_name());
    let mut names: Vec<_> = listing.by_ref().take(10).collect();

    scratch.signal_server(Signal::KILL);
    names.extend(listing);
    assert_eq!((names.len(), names.iter().collect::<BTreeSet<_>>().len()), (3000, 3000));
    scratch.shell("fails flock -n mnt/locked true");
    let holder = format!("READ {} ", std::process::id());
    assert!(fs::read_to_string("/proc/locks").unwrap().contains(&holder));
    let mut end = [0; 7];
    nameless.read_exact_at(&mut end, nameless.metadata().unwrap().size() - 7).unwrap();
    assert_eq!(&end, b"300000\n");

    let free = || rustix::fs::statfs(scratch.path("mnt")).unwrap().f_bfree;
    let before = free();
    drop((nameless, locked));
    eventually(|| free() > before + 400);
    finish(&scratch);
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("stat -c %i mnt/new"), number);
}

#[test]
fn what_must_not_be_done_twice_is_done_once() {
    for (seed, options) in (0..).zip(["wappafs", "wappafs -o standby=shadow", "wappafs-prov"]) {
        let scratch =
            mounted(&format!("WAPPA_FAULTS=during,seed={seed}"), &format!("--fs {options}"));
        let path = |name: &str| scratch.path("mnt").join(name);
        ["a", "b"].iter().for_each(|name| fs::write(path(name), name).unwrap());
        for _ in 0..21 {
            let (cwd, exchange) = (rustix::fs::CWD, RenameFlags::EXCHANGE);
            rustix::fs::renameat_with(cwd, path("a"), cwd, path("b"), exchange).unwrap();
            rustix::fs::setxattr(path("a"), "user.x", b"", rustix::fs::XattrFlags::CREATE).unwrap();
            rustix::fs::removexattr(path("a"), "user.x").unwrap();
            fs::hard_link(path("a"), path("c")).unwrap();
            fs::remove_file(path("c")).unwrap();
            fs::create_dir(path("d")).unwrap();
            fs::remove_dir(path("d")).unwrap();
            tempfile::tempfile_in(path("")).unwrap();
        }
        assert!(scratch.status()["recoveries"].as_u64() > Some(150));
        finish(&scratch);
        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell("cd mnt; cat *; stat -c %h . a b"), "ba2\n1\n1\n");
    }
}

#[test]
fn a_call_that_the_shadow_lacks_is_left_to_the_next_server() {
    let scratch = mounted("WAPPA_FAULTS=during", "-o standby=shadow");
    scratch.shell("PATH=$PATH:/usr/sbin; fstrim mnt");
    assert_ne!(scratch.status()["shadow_recoveries"], 0);
    finish(&scratch);
}

/// The rename waits for a write that kills the server, in a call that no signal can end.
#[test]
fn a_death_while_the_kernel_writes_back_is_recovered() {
    let scratch = mounted("WAPPA_FAULTS=during", "-o deadline=0");
    fs::write(scratch.path("mnt/config"), "old").unwrap();
    let new = File::create(scratch.path("mnt/new")).unwrap();
    new.write_all_at(b"new", 0).unwrap();
    fs::rename(scratch.path("mnt/new"), scratch.path("mnt/config")).unwrap();
    drop(new);
    assert_eq!(scratch.shell("cat mnt/config"), "new");
    finish(&scratch);
}

#[test]
fn a_dead_standby_an_upgrade_and_a_replaced_program_change_nothing() {
    let scratch = Scratch::formatted();
    scratch.shell(&format!("cp {WAPPA} own; ./own mount img mnt; rm own; mkdir mnt/first"));
    kill_process(scratch.pid("standby_pid"), Signal::KILL).unwrap();
    scratch.signal_server(Signal::KILL);
    scratch.shell("mkdir mnt/second");
    assert_eq!(
        scratch.shell(&format!("cat /proc/{}/comm", scratch.status()["server_pid"])),
        "own\n"
    );
    scratch.wappa("upgrade mnt --to wappafs-prov").succeeds();
    scratch.shell("mkdir mnt/third");
    scratch.signal_server(Signal::KILL);
    let status = scratch.status();
    assert_eq!((&status["fs"], &status["recoveries"]), (&"wappafs-prov".into(), &2.into()));
    finish(&scratch);
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("ls mnt"), "first\nsecond\nthird\n");
}

#[test]
fn a_standby_that_hangs_or_cannot_start_only_delays() {
    let scratch = mounted("", "-o deadline=0.2,commit=3600");
    scratch.shell("mkdir mnt/first");
    kill_process(scratch.pid("standby_pid"), Signal::STOP).unwrap();
    scratch.signal_server(Signal::KILL);
    let status = scratch.status();
    let [supervisor, standby, server] =
        ["supervisor_pid", "standby_pid", "server_pid"].map(|key| &status[key]);
    scratch.shell(&format!(
        "prlimit --pid {supervisor} --nofile=8:; kill -KILL {standby} {server}; sleep 0.5
         prlimit --pid {supervisor} --nofile=1024:; rmdir mnt/first"
    ));
    finish(&scratch);
}

#[test]
fn a_long_request_is_no_hang() {
    let scratch = Scratch::new();
    scratch.wappa("mkfs img --size 4T").succeeds();
    scratch.wappa("mount img mnt -o deadline=0.3").succeeds();
    scratch.shell("fstrim mnt");
    assert_eq!(scratch.status()["recoveries"], 0);
}

#[test]
fn a_death_during_an_unmount_loses_nothing() {
    let scratch = mounted("WAPPA_FAULTS=during", "-o commit=3600");
    scratch.shell("mkdir mnt/recent");
    kill_process(scratch.pid("supervisor_pid"), Signal::TERM).unwrap();
    scratch.shell("flock img true");
    assert!(!scratch.is_mounted());
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("ls mnt"), "recent\n");
}

#[test]
fn lineage_goes_through_a_crash() {
    let scratch = mounted("", "--fs wappafs-prov");
    let server = scratch.status()["server_pid"].clone();
    scratch.shell(&format!(
        "echo in >mnt/input; read -r line <mnt/input; kill -KILL {server}; echo $line >mnt/output"
    ));
    assert!(scratch.wappa("prov why mnt/output --json").succeeds().contains("input"));
}

#[test]
fn the_log_is_bounded_and_empties_at_a_commit() {
    let scratch = mounted("", "-o commit=3600");
    let log_bytes = || scratch.status()["counters"]["op_log_bytes"].as_u64().unwrap();
    let file = File::create(scratch.path("mnt/file")).unwrap();
    for round in 0..40 {
        // A call that is large beside its change.
        (0..2000).for_each(|time| file.set_len(round + time % 2).unwrap());
        assert!(log_bytes() <= 5 << 20);
    }
    assert_ne!(scratch.status()["counters"]["commits"], 0);
    file.sync_all().unwrap();
    assert_eq!(log_bytes(), 0);
}

#[test]
fn counts_and_the_commit_interval_carry_on() {
    let scratch = mounted("", "-o commit=2");
    scratch.shell("mkdir mnt/first; sync mnt");
    let counter = |name: &str| scratch.status()["counters"][name].as_u64().unwrap();
    let (commits, requests) = (counter("commits"), counter("fuse_requests"));
    scratch.shell("mkdir mnt/second");
    // No server lives for the interval, unless the machine stalls.
    eventually(|| {
        scratch.shell("sleep 0.2");
        let is_committed = counter("op_log_bytes") == 0;
        scratch.signal_server(Signal::KILL);
        is_committed
    });
    assert!(counter("commits") >= commits && counter("fuse_requests") > requests);
    finish(&scratch);
}

/// Some of the deaths come when a `FORGET` has been read, which the kernel does not send again.
#[test]
fn deleted_files_give_their_space_back_whatever_a_death_interrupts() {
    let scratch = mounted("WAPPA_FAULTS=during", "");
    let inodes = || scratch.status()["counters"]["fuse_inodes"].as_u64().unwrap();
    scratch.shell("for n in {1..40}; do : >mnt/$n; rm mnt/$n; done");
    eventually(|| {
        scratch.shell("sleep 0.2");
        inodes() == 0
    });
    finish(&scratch);
}

#[test]
fn so_do_those_of_a_stateless_file_system() {
    let scratch = Scratch::new();
    scratch.shell(&format!("mkdir base; WAPPA_FAULTS=during {WAPPA} mount base mnt --fs dirfs"));
    scratch.shell("for n in {1..40}; do : >mnt/$n; rm mnt/$n; done");
    eventually(|| {
        scratch.shell("sleep 0.2");
        scratch.status()["counters"]["fuse_inodes"] == 0
    });
    let descriptors =
        scratch.shell(&format!("ls -l /proc/{}/fd", scratch.status()["supervisor_pid"]));
    assert!(!descriptors.lines().any(|it| it.contains("base/")), "{descriptors}");
    scratch.wappa("umount mnt").succeeds();
}

/// Zeroes the start of the ring in these halves of the op log.
fn spoil_log(scratch: &Scratch, halves: &[u64]) {
    let files = fs::read_dir(format!("/proc/{}/fd", scratch.status()["supervisor_pid"])).unwrap();
    let is_log = |path: &_| fs::read_link(path).unwrap().to_str().unwrap().contains("wappa-oplog");
    let path = files.map(|it| it.unwrap().path()).find(is_log).unwrap();
    let log = File::options().write(true).open(path).unwrap();
    let half_bytes = log.metadata().unwrap().len() / 2;
    halves.iter().for_each(|half| log.write_all_at(&[0; 8192], half * half_bytes + 12288).unwrap());
}

#[test]
fn one_copy_of_the_log_is_enough_and_with_none_the_last_commit_stands() {
    for halves in [&[0][..], &[1], &[0, 1]] {
        let scratch = mounted("", "-o commit=3600");
        scratch.shell("mkdir mnt/durable; sync mnt; mkdir mnt/recent");
        let server = scratch.server();
        spoil_log(&scratch, halves);
        kill_process(server, Signal::KILL).unwrap();
        if halves.len() == 2 {
            scratch.wappa("status mnt").refuses("is gone");
            let report = scratch.shell(&format!("{WAPPA} replay --list state/wappa/*"));
            assert!(
                report.contains("recovery has failed") && report.contains("lost in both copies")
            );
        }
        finish(&scratch);
        scratch.wappa("mount img mnt").succeeds();
        let expected = if halves.len() == 2 { "durable\n" } else { "durable\nrecent\n" };
        assert_eq!(scratch.shell("ls mnt"), expected);
    }
}

#[test]
fn bad_options_are_refused() {
    let scratch = Scratch::formatted();
    let refusals = [
        ("standby=maybe", "on, off or shadow"),
        ("deadline=-1", "0.1 seconds or more"),
        ("deadline=nan", "0.1 seconds or more"),
        ("reports=", "name a directory"),
        ("reports=mnt/reports", "the mount itself"),
        ("standby=shadow --host kernel", "for --host fuse"),
        ("standby=on --foreground", "has no standby"),
    ];
    for (options, words) in refusals {
        scratch.wappa(&format!("mount img mnt -o {options}")).refuses(words);
    }
    scratch.wappa("mount none mnt --fs memfs -o standby=on").refuses("has no standby");
    assert!(!scratch.is_mounted());
}
