//! `mount`, `umount` and `status`, and the life of a server.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::support::{Scratch, WAPPA, eventually, finish};

#[test]
fn files_outlast_the_mount_and_the_image_is_free_at_once() {
    let scratch = Scratch::mounted();
    scratch
        .shell("mkdir tree; for n in $(seq 200); do seq $((n * n)) >tree/$n; done; cp -a tree mnt");
    scratch.wappa("umount mnt").succeeds();
    File::open(scratch.path("img")).unwrap().try_lock().unwrap();
    scratch.wappa("mount img mnt -o cache=1M,commit=1 -o noatime").succeeds();
    scratch.shell("diff -r tree mnt/tree");
}

#[test]
fn the_systems_own_umount_also_waits_for_the_server() {
    let scratch = Scratch::mounted();
    scratch.shell("echo kept >mnt/file; umount mnt; cp img copy; flock -w 10 img true");
    scratch.wappa("mount copy mnt").succeeds();
    assert_eq!(scratch.shell("cat mnt/file"), "kept\n");
}

#[test]
fn a_read_only_mount_writes_nothing() {
    let scratch = Scratch::mounted();
    scratch.shell("echo kept >mnt/file; umount mnt");
    let before = scratch.digest("img") + &scratch.shell("stat -c %y img");
    scratch.wappa("mount img mnt -o ro").succeeds();
    assert_eq!(scratch.shell("ls mnt; cat mnt/file; fails touch mnt/new"), "file\nkept\n");
    scratch.wappa("umount mnt").succeeds();
    assert_eq!(scratch.digest("img") + &scratch.shell("stat -c %y img"), before);
}

#[test]
fn a_bad_mount_gets_one_line_and_changes_nothing() {
    let scratch = Scratch::formatted();
    let before = scratch.digest("img");
    let cases = [
        ("img mnt -o colour=red", "unknown mount option \"colour\""),
        ("img mnt -o colour --host kernel", "unknown mount option \"colour\""),
        ("img mnt -o colour --foreground", "unknown mount option \"colour\""),
        ("img mnt -o commit=soon", "commit"),
        ("img mnt -o norecovery", "add ro"),
        ("img mnt -o cache=lots", "cache=lots"),
        ("img nowhere", "nowhere does not exist"),
        ("img img", "not a directory"),
        ("nothing mnt", "nothing does not exist"),
        ("img mnt --host cloud", "cloud"),
        ("img mnt --host kernel --foreground", "--foreground"),
        ("img mnt --fs ./img", "cannot run"),
    ];
    for (words, cause) in cases {
        scratch.wappa(&format!("mount {words}")).refuses(cause);
        assert!(!scratch.is_mounted());
    }
    assert_eq!(scratch.digest("img"), before);
}

#[test]
fn an_image_is_mounted_only_once() {
    let scratch = Scratch::mounted();
    scratch.shell("mkdir other");
    scratch.wappa("mount img other").refuses("already mounted at");
    scratch.wappa("mount img other -o ro").refuses("already mounted at");
}

#[test]
fn a_busy_mount_stays() {
    let scratch = Scratch::mounted();
    let mut file = File::create(scratch.path("mnt/file")).unwrap();
    scratch.wappa("umount mnt").refuses("is busy");
    file.write_all(b"still here").unwrap();
    file.sync_all().unwrap();
    drop(file);
    scratch.wappa("umount mnt/").succeeds();
}

#[test]
fn only_a_wappa_mount_is_unmounted_or_described() {
    let scratch = Scratch::mounted();
    scratch.shell("mkdir mnt/dir other; mount -t tmpfs none other");
    scratch.wappa("umount mnt/dir").refuses("nothing is mounted on");
    scratch.wappa("umount missing").refuses("cannot find missing");
    scratch.wappa("umount other").refuses("not Wappa's");
    scratch.wappa("status other").refuses("not on a Wappa mount");
}

#[test]
fn the_server_stays_for_a_second_mount_of_the_same_volume() {
    let scratch = Scratch::mounted();
    scratch.shell("mkdir other; mount --bind mnt other");
    scratch.wappa("umount mnt").succeeds();
    scratch.shell("echo alive >other/file");
    scratch.wappa("umount other").succeeds();
    scratch.wappa("fsck img").succeeds();
}

#[test]
fn status_describes_the_mount() {
    let scratch = Scratch::formatted();
    let server = scratch.serve("img mnt");
    scratch.shell("mkdir mnt/dir");
    let status = scratch.status();
    assert_eq!((&status["fs"], &status["host"]), (&"wappafs".into(), &"fuse".into()));
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(status["server_pid"], server.id());
    assert_eq!((&status["upgrades"], &status["recoveries"]), (&0.into(), &0.into()));
    assert!(status["counters"]["fuse_requests"].as_u64() > Some(0));
    assert!(scratch.wappa("status mnt/dir").succeeds().contains("wappafs"));
    scratch.wappa("umount mnt").succeeds();
    finish(server).succeeds();
}

#[test]
fn awkward_paths_work_and_stay_text() {
    let scratch = Scratch::new();
    let names: [&[u8]; 2] = ["a b,c\\040 \"ü\"\n日本".as_bytes(), b"-\xff,ro"];
    for name in names.map(OsStr::from_bytes) {
        let (dir, image) = (scratch.path(name), scratch.path(name).with_added_extension("img"));
        fs::create_dir(&dir).unwrap();
        let wappa = |words: &str, paths: &[&std::path::PathBuf]| {
            let words = words.split(' ').map(OsStr::new);
            scratch.run(WAPPA, words.chain(paths.iter().map(|path| path.as_os_str())))
        };
        assert_eq!(wappa("mkfs --size 64M", &[&image]).succeeds().lines().count(), 1);
        wappa("mount", &[&image, &dir]).succeeds();
        fs::write(dir.join(name), "content").unwrap();
        wappa("mount", &[&image, &dir]).refuses("already mounted at");
        let status: Value =
            serde_json::from_str(&wappa("status --json", &[&dir]).succeeds()).unwrap();
        assert_eq!(status["dir"], *dir.to_string_lossy());
        assert_eq!(status["source"], *image.to_string_lossy());
        wappa("umount", &[&dir]).succeeds();
        wappa("fsck", &[&image]).succeeds();
    }
}

#[test]
fn a_signal_unmounts_cleanly_even_with_a_file_open() {
    let scratch = Scratch::formatted();
    for (signal, busy) in [(Signal::INT, false), (Signal::TERM, true)] {
        let server = scratch.serve("img mnt");
        let pid = scratch.server();
        let mut file = File::create(scratch.path("mnt/file")).unwrap();
        write!(file, "{signal:?}").unwrap();
        let still_open = busy.then_some(file);
        kill_process(pid, signal).unwrap();
        assert_eq!(finish(server).status, Some(0));
        assert!(!scratch.is_mounted());
        drop(still_open);

        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell("cat mnt/file"), format!("{signal:?}"));
        scratch.wappa("umount mnt").succeeds();
    }
}

#[test]
fn an_idle_server_has_no_thread_running() {
    let scratch = Scratch::new();
    scratch.wappa("mount none mnt --fs memfs").succeeds();
    scratch.shell("seq 100000 >mnt/file; sync mnt/file");
    let threads = format!("cat /proc/{}/task/*/status", scratch.status()["server_pid"]);
    let activity = || scratch.shell(&format!("{threads} | grep -e ^State -e ctxt_switches"));
    eventually(|| {
        let before = activity();
        scratch.shell("sleep 0.3");
        !before.contains("running") && activity() == before
    });
}
