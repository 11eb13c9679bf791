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

fn answer(scratch: &Scratch, script: &str) -> Value {
    serde_json::from_str(&scratch.shell(&format!("cd mnt; {script} --json"))).unwrap()
}

/// The names of the answer's files.
fn files(scratch: &Scratch, query: &str) -> String {
    let answer = answer(scratch, &format!("{WAPPA} prov {query}"));
    let paths = answer["files"].as_array().unwrap().iter();
    Vec::from_iter(paths.map(|it| it.as_str().unwrap().rsplit('/').next().unwrap())).join(" ")
}

#[test]
fn an_answer_can_be_narrowed() {
    let scratch = recording();
    let since = scratch.shell(
        "cd mnt; mkdir src; echo 1 | tee src/a other >/dev/null; cp src/a b; sleep 0.05
        date -u +%FT%T.%3NZ; sleep 0.05; cp b c; sort c other -o d",
    );
    assert_eq!(files(&scratch, "why d"), "b c other a");
    assert_eq!(files(&scratch, "why d --depth 1"), "c other");
    assert_eq!(files(&scratch, "why d --depth 2"), "b c other");
    assert_eq!(files(&scratch, "impact src/a --depth 2"), "b c");
    assert_eq!(files(&scratch, "why d --path src --path ./other"), "other a");
    assert_eq!(files(&scratch, "why d --path src --depth 2"), "");
    assert_eq!(files(&scratch, &format!("why d --since {}", since.trim())), "c");
    assert_eq!(files(&scratch, &format!("impact src/a --since {}", since.trim())), "c d");
    let tree = scratch.wappa("prov why mnt/d --path mnt/src").succeeds();
    assert!(tree.contains("─ mnt/src/a\n") && !tree.contains("other"), "{tree}");
    let log = scratch.wappa(&format!("prov log mnt --since {}", since.trim())).succeeds();
    assert!(log.contains("create   mnt/c") && !log.contains("create   mnt/b"), "{log}");
    scratch.wappa("prov why mnt/d --since soon").refuses("such as 10m");
    scratch.wappa("prov why mnt/d --depth 0").refuses("--depth");
}

#[test]
fn a_long_answer_begins_with_its_sources_and_commands() {
    let scratch = recording();
    let why = scratch.shell(&format!(
        r"cd mnt; mkdir -p lib/deep; touch lib/deep/{{1..300}}; echo 1 >$'in\e'; sed -i s/1/2/ in*
        cp in* gone; cp gone kept; cat lib/deep/* kept >out; rm gone; {WAPPA} prov why out"
    ));
    let start = "out\nSources:\n  in\\x1b\n  lib/deep/  [300 files]\nCommands:\n  $ cat  [";
    assert!(why.starts_with(start) && why.lines().count() < 20, "{why}");
    assert!(why.contains("  $ cp  [2 times, "), "{why}");
    assert!(why.contains("Intermediate files:\n  kept\nLeft out: 1 deleted file."), "{why}");
    assert!(scratch.wappa("prov why mnt/out --format tree").succeeds().lines().count() > 300);
    let impact = scratch.wappa("prov impact mnt/kept --format summary").succeeds();
    assert!(impact.contains("Results:\n  mnt/out\n"), "{impact}");
}

#[test]
fn a_compilers_output_says_how_to_reach_its_source() {
    let scratch = recording();
    scratch.shell("cd mnt; echo 'int main() {}' >a.c; gcc a.c -o a; TMPDIR=$PWD gcc a.c -o b");
    let why = scratch.wappa("prov why mnt/a").succeeds();
    assert!(why.contains("No input of ld is known") && why.contains("TMPDIR"), "{why}");
    assert!(files(&scratch, "why b").contains("a.c"));
}

#[test]
fn an_incremental_build_is_up_to_date_until_a_source_changes() {
    let scratch = recording();
    let build = |edit: &str| {
        let cargo = env!("CARGO");
        scratch.shell(&format!(
            "cd mnt; {edit}; CARGO_INCREMENTAL=1 '{cargo}' build -q --offline --target-dir target"
        ));
        let outcome = scratch.wappa("prov remake --dry-run mnt/target/debug/hello");
        assert!(outcome.err.ends_with("is up to date.\n"), "{edit}: {}", outcome.err);
    };
    build(
        r#"mkdir src; printf '%s\n' [package] 'name="hello"' 'edition="2021"' >Cargo.toml
        echo 'mod m; fn main() { m::f() }' >src/main.rs; echo 'pub fn f() { print!("1") }' >src/m.rs"#,
    );
    ["sed -i s/1/2/ src/m.rs", "echo >>src/main.rs", "sed -i s/2/3/ src/m.rs"]
        .into_iter()
        .for_each(build);

    scratch.shell("echo >>mnt/src/m.rs");
    let outcome = scratch.wappa("prov remake --dry-run mnt/target/debug/hello");
    assert!(outcome.err.contains("cannot remake") && outcome.err.len() < 1000, "{}", outcome.err);
}

#[test]
fn a_file_that_its_program_did_not_look_at_again_stays_out_of_date() {
    let scratch = recording();
    scratch.shell(
        "cd mnt; echo 1 | tee a b header >/dev/null; cat a header >a.o; cat b header >b.o
        echo 2 >header; cat b header >b.o; cat a.o b.o >all",
    );
    let outcome = scratch.wappa("prov remake --dry-run mnt/all");
    assert!(outcome.err.contains("cannot remake mnt/a.o"), "{}", outcome.err);
}

#[test]
fn a_user_is_told_of_hidden_files_only_where_root_sees_more() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --fs wappafs-prov -o allow_other").succeeds();
    scratch.shell(&format!(
        "cp {WAPPA} .; cd mnt; mkdir -m 700 private; mkdir -m 777 shared
        tee a b saved private/secret <<<1 >/dev/null; cp private/secret leaked
        cp a plain; cp b private/copy; cp saved old; sed -i s/1/2/ saved
        nobody sh -c 'cd shared; cp ../a own; cp own mine; rm own'
        cp a shared/theirs; nobody cp shared/theirs shared/borrowed; rm shared/theirs"
    ));
    let queries = [
        ("why plain", false),
        ("why shared/mine", false),
        ("impact plain", false),
        ("why leaked", true),
        ("why shared/borrowed", true),
        ("impact b", true),
        ("impact saved", true),
    ];
    for (query, lacks) in queries {
        let [user, root] =
            ["nobody", ""].map(|who| answer(&scratch, &format!("{who} ../wappa prov {query}")));
        assert_eq!(user["gaps"].to_string().contains("hidden"), lacks, "{query}: {user}");
        assert_eq!(user["nodes"] != root["nodes"], lacks, "{query}: {user} {root}");
    }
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

#[test]
fn lineage_goes_on_through_copies_of_a_subvolume_and_sync_sees_them() {
    let scratch = recording();
    let wappa = |line: &str| scratch.shell(&format!("cd mnt; {WAPPA} {line}"));
    wappa("subvolume create work");
    scratch.shell("cd mnt/work; echo a >first; echo b >second; cp first made");
    synced(&scratch);
    wappa("subvolume snapshot work snapshot");
    scratch.shell("cd mnt/work; cp second made");
    wappa("subvolume fork snapshot fork");
    wappa("subvolume delete snapshot");
    let answer = wappa("prov why fork/made --format tree");
    assert!(answer.contains("work/made") && answer.contains("work/first"), "{answer}");
    assert!(!answer.contains("second") && !answer.contains("older than"), "{answer}");
    assert!(wappa("prov impact work/first --format tree").contains("work/made"));
    synced(&scratch);
    assert_copied(&scratch);
    wappa("subvolume delete fork");
    synced(&scratch);
    assert_copied(&scratch);
}
