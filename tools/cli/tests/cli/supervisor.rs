//! The death of a supervisor, and its upgrade.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::process::{Signal, kill_process};
use wappa_client::{Mount, Open};

use crate::support::{Scratch, WAPPA, eventually};

const PROCESSES: [&str; 4] =
    ["supervisor_pid", "standby_supervisor_pid", "server_pid", "standby_pid"];

/// Kills a process, and returns when another has its place.
fn replace(scratch: &Scratch, key: &str) {
    let pid = scratch.pid(key);
    kill_process(pid, Signal::KILL).unwrap();
    eventually(|| {
        scratch.status()[key].as_i64().is_some_and(|it| it != i64::from(pid.as_raw_pid()))
    });
}

#[test]
fn any_two_processes_may_die_in_turn() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --host direct -o commit=3600").succeeds();
    let connect = || Mount::connect(scratch.path("mnt")).unwrap();
    let direct = connect().open("direct", Open::new().write().create_new(0o644)).unwrap();
    let (mut plain, mut expected) = (File::create(scratch.path("mnt/plain")).unwrap(), Vec::new());
    for keys in PROCESSES.iter().flat_map(|first| PROCESSES.map(|second| [*first, second])) {
        for key in keys {
            replace(&scratch, key);
            direct.write_all_at(key.as_bytes(), expected.len() as u64).unwrap();
            plain.write_all(key.as_bytes()).unwrap();
            expected.extend(key.bytes());
            assert_eq!(connect().attr("direct").unwrap().size, expected.len() as u64);
        }
    }
    let status = scratch.status();
    assert_eq!([&status["recoveries"], &status["supervisor_recoveries"]], [8, 8]);
    assert_eq!(status["counters"]["direct_declined"], 0);
    drop((direct, plain));
    replace(&scratch, "supervisor_pid");
    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    for name in ["mnt/direct", "mnt/plain"] {
        assert_eq!(fs::read(scratch.path(name)).unwrap(), expected);
    }
}

#[test]
fn a_supervisor_and_its_server_may_die_at_once() {
    let scratch = Scratch::new();
    scratch.shell("mkdir base; echo nameless >base/a");
    scratch.wappa("mount base mnt --fs dirfs").succeeds();
    let file = File::open(scratch.path("mnt/a")).unwrap();
    fs::remove_file(scratch.path("mnt/a")).unwrap();
    for _ in 0..2 {
        let status = scratch.status();
        scratch.shell(&format!("kill -KILL {} {}", status["supervisor_pid"], status["server_pid"]));
        let mut bytes = [0; 8];
        file.sync_all().and_then(|()| file.read_exact_at(&mut bytes, 0)).unwrap();
        assert_eq!(&bytes, b"nameless");
    }
    drop(file);
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn a_server_with_no_standby_outlives_its_supervisor() {
    let scratch = Scratch::new();
    scratch.wappa("mount none mnt --fs memfs").succeeds();
    scratch.shell("echo kept >mnt/a");
    replace(&scratch, "supervisor_pid");
    assert_eq!(scratch.shell("cat mnt/a"), "kept\n");
    kill_process(scratch.pid("supervisor_pid"), Signal::TERM).unwrap();
    eventually(|| !scratch.is_mounted());
}

#[test]
fn an_upgrade_replaces_the_supervisor_too() {
    let scratch = Scratch::formatted();
    scratch.shell(&format!("cp {WAPPA} old; ./old mount img mnt --host direct; mkdir mnt/first"));
    let mount = Mount::connect(scratch.path("mnt")).unwrap();
    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    let status = scratch.status();
    assert_eq!([&status["upgrades"], &status["supervisor_recoveries"]], [1, 0]);
    for key in PROCESSES {
        let program = fs::read_link(format!("/proc/{}/exe", status[key])).unwrap();
        assert_eq!(program, fs::canonicalize(WAPPA).unwrap());
    }
    replace(&scratch, "server_pid");
    mount.create_dir("second").unwrap();
    assert_eq!(scratch.shell("ls mnt"), "first\nsecond\n");
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn the_next_supervisor_completes_an_upgrade_that_was_final() {
    let scratch = Scratch::formatted();
    scratch.shell(&format!("cp {WAPPA} old; WAPPA_FAULTS=accepting ./old mount img mnt"));
    scratch.wappa("upgrade mnt --to wappafs").refuses("supervisor");
    eventually(|| {
        let (status, new) = (scratch.status(), fs::canonicalize(WAPPA).unwrap());
        let program = |key| fs::read_link(format!("/proc/{}/exe", status[key]));
        PROCESSES.into_iter().all(|key| program(key).is_ok_and(|it| it == new))
    });
    replace(&scratch, "supervisor_pid");
    scratch.shell("mkdir mnt/after");
    scratch.wappa("umount mnt").succeeds();
}

/// A stopped standby keeps the supervisor in the recovery.
#[test]
fn a_supervisor_may_die_during_a_recovery() {
    let scratch = Scratch::mounted();
    let status = scratch.status();
    let [supervisor, _, server, standby] = PROCESSES.map(|key| &status[key]);
    scratch.shell(&format!(
        "mkdir mnt/first; kill -STOP {standby}; kill -KILL {server}
         while test -e /proc/{server}; do sleep 0.01; done
         kill -KILL {supervisor}; mkdir mnt/second"
    ));
    assert_eq!(scratch.shell("ls mnt"), "first\nsecond\n");
    scratch.wappa("umount mnt").succeeds();
}

/// memfs hands all its data over, so that many of the deaths come while the server is paused.
#[test]
fn a_supervisor_may_die_during_an_upgrade() {
    for (name, source) in [("memfs", "none"), ("wappafs", "img")] {
        let scratch = Scratch::formatted();
        scratch.wappa(&format!("mount {source} mnt --fs {name} --host direct")).succeeds();
        scratch.shell("seq 1000000 >mnt/a");
        let expected = scratch.digest("mnt/a");
        for round in 0..15 {
            let supervisor = scratch.pid("supervisor_pid").as_raw_pid();
            scratch.shell(&format!(
                "{WAPPA} upgrade mnt --to {name} &>/dev/null &
                 sleep 0.{:03}; kill -KILL {supervisor}; wait; mkdir mnt/{round}",
                round * 4
            ));
        }
        scratch.wappa(&format!("upgrade mnt --to {name}")).succeeds();
        assert_eq!(
            scratch.shell("dd if=mnt/a iflag=direct status=none | cksum"),
            expected.replace(" mnt/a", "")
        );
        assert_eq!(scratch.status()["supervisor_recoveries"], 15);
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
    }
}
