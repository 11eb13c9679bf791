//! `wappa prov` without the tracker, whose tests need the guest.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::thread;

use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::{Value, json};

use crate::support::{Outcome, Scratch, WAPPA};

fn recording() -> Scratch {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --fs wappafs-prov").succeeds();
    scratch
}

fn sync(scratch: &Scratch, line: &str) -> Outcome {
    let state = format!("XDG_STATE_HOME={}", scratch.path("state").display());
    scratch.run("env", [&state, WAPPA, "prov", "sync"].into_iter().chain(line.split(' ')))
}

fn synced(scratch: &Scratch) -> Value {
    serde_json::from_str(&sync(scratch, "mnt copy --json").succeeds()).unwrap()
}

#[track_caller]
fn assert_copied(scratch: &Scratch) {
    scratch.shell(
        r"diff -r --no-dereference mnt copy
        list() { find $1 -printf '%P %y %m %U %T@\n' | sort; }; diff <(list mnt) <(list copy)",
    );
}

/// Most of these fail, since their paths are chosen blindly.
fn change_at_random(top: &Path, rng: &mut Rng) -> io::Result<()> {
    let mut path = || {
        (0..rng.u8(1..4))
            .fold(top.to_owned(), |it, _| it.join(rng.choice(["a", "b", "c"]).unwrap()))
    };
    let (one, other) = (path(), path());
    match rng.u8(..12) {
        0..3 => fs::create_dir(one),
        3 => fs::write(one, rng.u64(..).to_le_bytes()),
        4 => File::options().append(true).open(one)?.write_all(b"more"),
        5 => fs::hard_link(one, other),
        6 => symlink("../a", one),
        7 => fs::set_permissions(one, Permissions::from_mode(rng.u32(..0o1000))),
        8 => fs::remove_file(&one).or_else(|_| fs::remove_dir(one)),
        9 => Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?),
        _ => fs::rename(one, other),
    }
}

#[test]
fn a_copy_follows_any_changes_without_a_rescan() {
    let (scratch, mut rng) = (recording(), Rng::with_seed(1));
    let top = scratch.path("mnt/top");
    fs::create_dir(&top).unwrap();
    assert_eq!(synced(&scratch)["rescanned"], true);
    for round in 0..60 {
        let mut change = |count| (0..count).for_each(|_| _ = change_at_random(&top, &mut rng));
        if round % 4 == 3 {
            thread::scope(|scope| {
                scope.spawn(|| change(400));
                synced(&scratch);
            });
        } else {
            change(40);
        }
        assert_eq!(synced(&scratch)["rescanned"], false);
        assert_copied(&scratch);
    }
}

#[test]
fn a_sync_looks_only_at_what_has_changed() {
    let scratch = recording();
    scratch
        .shell("mkdir mnt/dir; touch mnt/dir/{1..200}; truncate -s 1G mnt/sparse; mkfifo mnt/pipe");
    let mut log = File::create(scratch.path("mnt/log")).unwrap();
    assert_eq!(synced(&scratch)["skipped"], 1);
    assert_eq!(
        scratch.shell("stat -c '%s %b' copy/sparse; rm mnt/{sparse,pipe}"),
        "1073741824 0\n"
    );
    log.write_all(b"still open").unwrap();
    scratch.shell("mv mnt/dir mnt/moved; echo new >mnt/moved/7");
    let expected = json!({ "copied": 2, "moved": 1, "removed": 1, "examined": 6, "skipped": 0, "rescanned": false });
    assert_eq!(synced(&scratch), expected);
    drop(log);

    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    scratch.shell("rm mnt/moved/8; echo unrecorded >mnt/moved/9");
    scratch.wappa("upgrade mnt --to wappafs-prov").succeeds();
    let outcome = synced(&scratch);
    assert_eq!((&outcome["rescanned"], &outcome["removed"]), (&json!(true), &json!(1)));
    assert_copied(&scratch);
}

#[test]
fn a_sync_overwrites_nothing_unasked() {
    let scratch = recording();
    scratch.shell("mkdir precious; echo mine >precious/file");
    sync(&scratch, "mnt precious").refuses("--force");
    sync(&scratch, "mnt mnt/inner").refuses("lies in the other");
    sync(&scratch, "precious copy").refuses("no provenance");
    assert_eq!(scratch.shell("cat precious/file; ls mnt; fails ls copy"), "mine\n");
    sync(&scratch, "mnt precious --force").succeeds();
    assert_eq!(scratch.shell("ls precious"), "");
}

#[test]
fn names_stay_text_in_every_form() {
    let scratch = recording();
    let input = scratch.path(OsStr::from_bytes(b"mnt/a\n\x1b[2J\"];<&\\\xff"));
    fs::write(&input, "text").unwrap();
    scratch.shell("cp mnt/a* mnt/b");
    let answer = |line: &str| scratch.wappa(&format!("prov {line}")).succeeds();
    let shown = r#"mnt/a\n\x1b[2J"];<&\\\xff"#;
    assert!(answer("why mnt/b").contains(&format!("└─ {shown}\n")));
    assert!(answer("log mnt").contains(&format!("create   {shown}  [")));
    assert!(answer("graph mnt").contains(r#"label="mnt/a\\n\\x1b[2J\"];<&amp;\\\\\\xff"];"#));

    let parsed = |line| serde_json::from_str::<Value>(&answer(line)).unwrap();
    let path = format!(
        "{}/a\n\x1b[2J\"];<&\\\\xff",
        scratch.path("mnt").canonicalize().unwrap().display()
    );
    assert_eq!(parsed("why mnt/b --json")["files"], json!([path]));
    assert_eq!(parsed("log mnt --json")["events"][0]["path"], path);
    let document = parsed("why mnt/b --format prov-json");
    let used = document["used"].as_object().unwrap().values().next().unwrap();
    assert_eq!(document["entity"][used["prov:entity"].as_str().unwrap()]["prov:label"], path);
    assert_eq!(document["activity"][used["prov:activity"].as_str().unwrap()]["prov:label"], "cp");
}

#[test]
fn a_query_says_what_is_wrong() {
    let scratch = Scratch::mounted();
    scratch.wappa("prov why mnt/none").refuses("cannot find mnt/none");
    scratch.wappa("prov log mnt").refuses("--to wappafs-prov");
    scratch.wappa("upgrade mnt --to wappafs-prov").succeeds();
    scratch.wappa("prov why mnt").refuses("is a directory");
    scratch.wappa("prov untrack mnt").refuses("has no tracker");
    scratch.wappa("prov why").refuses("wappa prov");
}
