//! `wappa subvolume` and `wappa try`, on the hosts in user space.

use std::{fs, path::Path};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Scratch, WAPPA, eventually};

/// Has a copy of the command and of the shared checks, which an ordinary user can reach.
fn prepared(host: &str) -> Scratch {
    let (scratch, tests) =
        (Scratch::formatted(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests"));
    scratch.wappa(&format!("mount img mnt --host {host} -o allow_other")).succeeds();
    scratch.shell(&format!(
        "mkdir -m 777 bin out; cp {WAPPA} bin; cat {tests}/guest/lib.sh {tests}/suites/subvolumes.sh >checks"
    ));
    scratch
}

fn check(host: &str, prefix: &str, function: &str) {
    let scratch = prepared(host);
    scratch.shell(&format!(
        "export OUT=$PWD/out PATH=$PWD/bin:$PATH; mkdir mnt/home; chown 65534:65534 mnt/home
         {prefix} bash -euo pipefail -c '. checks; cd mnt/home; {function}'"
    ));
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img --data").succeeds();
}

#[test]
fn an_ordinary_user_copies_sends_and_restores() {
    check("fuse", "nobody", "check_copies");
}

#[test]
fn an_ordinary_user_tries_commands() {
    check("fuse", "nobody", "check_trials");
}

#[test]
fn the_direct_host_does_the_same() {
    for function in ["check_copies", "check_trials"] {
        check("direct", &format!("{WAPPA} run --"), function);
    }
}

/// The first rounds have no hard links and no pipes, so that only the changed names are listed.
#[test]
fn random_changes_arrive_whole_when_they_are_sent_or_kept() {
    let (scratch, mut rng) = (prepared("fuse"), fastrand::Rng::with_seed(22));
    let mut script = String::from(
        "PATH=$PWD/bin:$PATH; cd mnt; wappa subvolume create work; mkdir received
         mkdir -p work/{0..3}/{0..3}; touch work/{0..3}/{0..3}/file{0..40}
         show() { (cd $1; find . -printf '%p %y %m %n %s %T@ %l\\n' | sort); }
         wappa subvolume snapshot work s0; wappa subvolume send s0 | wappa subvolume receive received
         wappa subvolume fork s0 twin; export -f show\n",
    );
    for round in 1..=16 {
        script += "change() {\n";
        for _ in 0..25 {
            let mut path = || {
                let names: Vec<_> =
                    (0..rng.usize(1..=3)).map(|_| rng.u8(..4).to_string()).collect();
                names.join("/")
            };
            let (a, b) = (path(), path());
            let change = match rng.u8(..if round > 10 { 14 } else { 11 }) {
                0 | 1 => format!("seq {} >>{a}", rng.u32(..3000)),
                2 => format!("echo more >>{a}/file7"),
                3 | 4 => format!("mv -T {a} {b}"),
                5 => format!("rm -r {a}/0"),
                6 => format!("mkdir {a}"),
                7 => format!("chmod {:o} {a}", 0o700 + rng.u32(..64)),
                8 => format!("ln -sT absent/target {a}"),
                9 => format!("truncate -cs {} {a}", rng.u32(..9000)),
                10 => format!("mv {a}/file9 {b}/file8"),
                11 => format!("ln -T {a}/file7 {b}"),
                12 => format!("mkfifo {a}/pipe"),
                _ => format!("chmod 600 {a}/pipe"),
            };
            script += &format!("{{ {change}; }} 2>/dev/null || true\n");
        }
        script += &format!(
            "}}
             (cd work; change); export -f change
             wappa try twin --keep -- bash -c 'cd twin; change; show . >../../expected' 2>/dev/null
             diff -I '^[.] ' ../expected <(show twin); diff -r --no-dereference -x pipe work twin
             wappa subvolume snapshot work s{round}
             wappa subvolume send s{round} --since s{} | wappa subvolume receive received
             diff <(show work) <(show received/s{round})
             diff -r --no-dereference -x pipe work received/s{round}\n",
            round - 1
        );
    }
    scratch.shell(&script);
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img --data").succeeds();
}

#[test]
fn a_copy_gives_no_access() {
    let scratch = prepared("fuse");
    scratch.shell(
        "PATH=$PWD/bin:$PATH; cd mnt; mkdir -p own/secret theirs closed/own; echo x >own/secret/file
         chmod 700 own/secret closed; chown 65534 own closed/own
         wappa subvolume create own/roots; wappa subvolume create own/secret/hidden
         fails nobody wappa subvolume fork theirs own/fork
         fails nobody wappa subvolume fork closed/own own/fork
         fails nobody wappa subvolume fork own theirs/fork
         fails nobody wappa subvolume delete own/roots
         fails nobody wappa subvolume limit own/roots 1M
         nobody wappa subvolume snapshot own own/copy
         fails nobody cat own/copy/secret/file
         fails nobody wappa subvolume send own/copy >/dev/null
         wappa subvolume fork own/copy own/fork; touch own/fork/secret/new
         [[ $(nobody wappa subvolume diff own/copy own/fork 2>&1) != *new* ]]
         [[ $(nobody wappa subvolume list own) != *hidden* && $(wappa subvolume list own) == *hidden* ]]",
    );
}

#[test]
fn each_command_has_json_and_names_the_cause_of_a_failure() {
    let scratch = Scratch::mounted();
    let json = |line: &str| -> Value {
        serde_json::from_str(&scratch.wappa(&format!("subvolume {line} --json")).succeeds())
            .unwrap()
    };
    assert_eq!(json("create mnt/v")["read_only"], false);
    scratch.shell("echo 1 >mnt/v/a; echo 2 >mnt/v/b; mkdir mnt/plain");
    assert_eq!(json("snapshot mnt/v mnt/s")["read_only"], true);
    assert_eq!(json("limit mnt/v 1G")["limit_bytes"], 1 << 30);
    scratch.shell("cd mnt/v; mv a c; sed -i s/2/3/ b");
    let changes = json!([{ "kind": "changed", "path": "b" }, { "kind": "renamed", "path": "c", "from": "a" }]);
    assert_eq!(json("diff mnt/s mnt/v")["changes"], changes);
    assert_eq!(json("restore mnt/v mnt/s")["limit_bytes"], 1 << 30);
    let list = json("list mnt");
    let paths: Vec<_> =
        list["subvolumes"].as_array().unwrap().iter().map(|it| &it["path"]).collect();
    assert_eq!(paths, ["mnt", "mnt/s", "mnt/v"]);
    for (line, words) in [
        ("create mnt/v", "name is taken"),
        ("create here", "not on a Wappa mount"),
        ("create mnt/s/inner", "would change a snapshot"),
        ("fork mnt/v there", "different mounts"),
        ("fork mnt/v/a mnt/file", "Not a directory"),
        ("delete mnt/plain", "plain directory"),
        ("delete mnt", "top of a mount"),
        ("limit mnt 1G", "volume's root"),
        ("restore mnt/s mnt/v", "is a snapshot"),
        ("send mnt/v", "is no snapshot"),
        ("receive mnt", "empty or cut short"),
    ] {
        scratch.wappa(&format!("subvolume {line}")).refuses(words);
    }
    assert_eq!(json("delete mnt/s"), json!({ "path": "mnt/s" }));
    assert_eq!(scratch.wappa("try mnt/v --discard -- false").status, Some(1));
    assert_eq!(scratch.wappa("try mnt/v --discard -- no-such-program").status, Some(127));
}

#[test]
fn a_mounted_volume_of_format_1_gains_subvolumes_and_its_root_can_be_restored() {
    let scratch = Scratch::new();
    scratch.wappa("mkfs img --size 64M --format 1").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    scratch.shell("seq 100000 >mnt/a; mkdir mnt/d; cp mnt/a mnt/d/b");
    scratch.wappa("subvolume snapshot mnt mnt/s").refuses("tune --upgrade-format");
    scratch.wappa("tune mnt --upgrade-format").succeeds();
    scratch.wappa("subvolume snapshot mnt mnt/s").succeeds();
    scratch.shell("rm -r mnt/d; truncate -s 5000 mnt/a; mkdir mnt/c");
    scratch.wappa("subvolume restore mnt mnt/c").refuses("part of the tree");
    scratch.wappa("subvolume restore mnt mnt/s").succeeds();
    scratch.shell("diff -r -x s mnt mnt/s; seq 100000 | cmp - mnt/d/b");
}

#[test]
fn the_top_of_a_mount_is_restored_whole_or_not_at_all() {
    let scratch = prepared("fuse");
    scratch.shell(
        "export OUT=$PWD/out PATH=$PWD/bin:$PATH; . checks; cd mnt; fill; wappa subvolume snapshot . s
         state . >$OUT/first; exec 3<a/b/c/deep; change
         wappa subvolume create empty; mkdir extra; wappa subvolume create extra/inner
         state . >$OUT/second
         refused 'extra/inner is a subvolume' wappa subvolume restore . s
         diff $OUT/second <(state .)
         rm -r extra; state . >$OUT/second
         refused 'nothing was changed: that name is taken' wappa subvolume restore . s
         diff $OUT/second <(state .)
         rmdir empty; mkdir -p .wappa-staging-1/left; wappa subvolume restore . s
         diff $OUT/first <(state .)
         [[ /dev/fd/3 -ef a/b/c/deep && ! -e .wappa-staging-1 && -z $(wappa subvolume diff s . | grep -v ^changed) ]]",
    );
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img --data").succeeds();
}

#[test]
fn keeping_changes_gives_no_right_to_move_a_name() {
    let scratch = prepared("fuse");
    scratch.shell(
        "export PATH=$PWD/bin:$PATH; . checks; mkdir -p mnt/home/roots; cd mnt/home; chown 65534 .
         echo old >roots/file; chmod 666 roots/file; echo old >own; chown 65534 own
         refused 'nothing was changed' nobody wappa try . --keep -- sh -c 'echo new >own; echo new >roots/file'
         same contents \"$(cat own roots/file | uniq)\" old",
    );
}

#[test]
fn a_write_between_the_last_check_and_the_move_is_not_lost() {
    let scratch = prepared("fuse");
    // The list of moves is stored by `lsetxattr`, after the check.
    scratch.shell(
        "export PATH=$PWD/bin:$PATH; . checks; mkdir -p mnt/home/gone; cd mnt/home
         is_stopped() { grep -qs 'stopped by SIGSTOP' ../../log; }
         race() {
             mkdir -p gone; echo old >file; rm -f ../../log
             strace -DD -o ../../log -e trace=lsetxattr -e inject=lsetxattr:signal=STOP:when=1 \
                 wappa try . --keep -- sh -c 'echo ours >file; rmdir gone' 2>../../said &
             eventually is_stopped
             eval \"$1\"; kill -CONT $!; fails wait $!; eval \"$2\"
             grep -q 'as it was replaced' ../../said; same ours $(<file) ours
             grep -rq theirs .wappa-replaced-*; rm -r .wappa-*
         }
         race 'echo theirs >>file' :
         race 'echo theirs >gone/new' :
         race 'echo theirs >new; mv new file' :
         race 'exec 3>>file' 'echo theirs >&3; exec 3>&-'",
    );
}

#[test]
fn copies_outlive_a_crash_of_the_server() {
    let scratch = Scratch::mounted();
    scratch.shell("mkdir mnt/d; seq 100000 >mnt/d/a; cp mnt/d/a mnt/d/b");
    scratch.wappa("subvolume snapshot mnt/d mnt/s").succeeds();
    scratch.wappa("subvolume fork mnt/s mnt/f").succeeds();
    scratch.wappa("subvolume delete mnt/f").succeeds();
    scratch.signal_server(Signal::KILL);
    fs::write(scratch.path("mnt/d/a"), "new").unwrap();
    eventually(|| scratch.status()["recoveries"] == 1);
    scratch.shell("seq 100000 | cmp - mnt/s/a; [[ ! -e mnt/f ]]");
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img --data").succeeds();
}

#[test]
fn the_commands_of_the_guide_work() {
    let guide = include_str!("../../../../docs/guides/subvolumes.md");
    let blocks = guide.split("```sh\n").skip(1).filter_map(|it| it.split("```").next());
    let scratch = Scratch::new();
    let (bin, script) = (Path::new(WAPPA).with_file_name(""), blocks.collect::<String>());
    let shown = scratch.shell(&format!("PATH={}:$PATH; exec 2>&1; {script}", bin.display()));
    let changes = ["\nadded    output", "wappa: removed  Makefile", "wappa: added    output"];
    assert!(changes.iter().all(|line| shown.contains(line)), "{shown}");
}

#[test]
fn a_restore_moves_no_subvolume_through_a_symbolic_link() {
    let scratch = prepared("fuse");
    scratch.shell(
        "PATH=$PWD/bin:$PATH; cd mnt; mkdir tree other; ln -s ../other tree/a; wappa subvolume snapshot tree s
         rm tree/a; mkdir -p tree/a/b; wappa subvolume create tree/a/b/inner
         fails wappa subvolume restore tree s; rmdir other; [[ -d $(echo .wappa-replaced-*/a/b/inner) ]]",
    );
}

#[test]
fn the_work_of_a_command_stays_if_it_cannot_be_compared() {
    let scratch = prepared("fuse");
    scratch.shell(
        "PATH=$PWD/bin:$PATH; cd mnt; mkdir own; chown 65534:65534 own; cd own
         fails nobody wappa try --keep -- sh -c 'echo result >file; mkdir closed; touch closed/file; chmod 0 closed'
         [[ $(cat .wappa-try-*/file) == result ]]",
    );
}
