//! Bugs that kill every successor, and the shadow that gets round them.

#[expect(dead_code, reason = "the rest is for the server")]
#[path = "../planted/bugs.rs"]
mod bugs;

use std::fs;

use rustix::process::Signal;

use crate::support::{Scratch, WAPPA, eventually, example};

/// All that a script has left, but for times and the sizes of directories.
const SURVEY: &str = r"find . -type d -printf '%p %m %n\n' -o -printf '%p %y %m %n %s %l\n' | sort
    find . -type f -exec cksum {} + | sort; getfattr -Rdh . | sort";

fn mount(scratch: &Scratch, environment: &str, bug: usize) {
    let program = example("planted");
    scratch.wappa("mkfs img --size 256M --force").succeeds();
    let options = format!("bug={bug},deadline=0.2,commit=3600");
    let line =
        format!("{environment} {WAPPA} mount img mnt --fs {} -o {options}", program.display());
    scratch.shell(&line);
}

fn in_dir(dir: &str, script: &str) -> String {
    format!("cd {dir}; {{ {script}; }} 2>&1")
}

#[test]
fn the_shadow_gets_round_each_planted_bug() {
    assert_eq!(bugs::BUGS.len(), 25);
    for (number, bug) in bugs::BUGS.iter().enumerate() {
        println!("bug {number}: {}", bug.script);
        let scratch = Scratch::new();
        fs::create_dir(scratch.path("plain")).unwrap();
        let expected = scratch.shell(&in_dir("plain", bug.script));
        mount(&scratch, "", number);
        assert_eq!(scratch.shell(&in_dir("mnt", bug.script)), expected);
        let status = scratch.status();
        assert_ne!(status["shadow_recoveries"], 0);
        let report = status["last_report"].as_str().unwrap();
        let listing = scratch.wappa(&format!("replay --list {report}")).succeeds();
        assert!(listing.contains("the shadow takes over") && !listing.contains("disagrees"));

        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell(&in_dir("mnt", SURVEY)), scratch.shell(&in_dir("plain", SURVEY)));
        scratch.wappa("umount mnt").succeeds();

        if matches!(bug.blow, bugs::Blow::Panic | bugs::Blow::PanicAfterwards) {
            // When the same crash comes again, the shadow takes over at once and no call is recorded.
            let first = scratch.shell("ls state/wappa/recovery-* | sed -n 1p");
            let (first, program) = (first.trim(), example("planted"));
            let replay = scratch.wappa(&format!("replay {first} --fs {}", program.display()));
            assert!(replay.out.contains("never returned"), "{}", replay.out);
            assert!(replay.out.lines().last().unwrap().contains("a planted bug"), "{}", replay.out);
        }
    }
}

/// Each strikes whenever the same change is made, redone or stored.
#[test]
fn the_shadow_gets_round_bugs_in_the_tree_the_log_and_the_allocator() {
    let trigger = "setfattr -n user.a -v 'planted bug' old";
    let blocks = "head -c 52K /dev/zero | tr '\\0' a | dd of=new bs=52K iflag=fullblock oflag=direct status=none";
    for (bug, script, needs_death) in [
        ("put", trigger, false),
        ("split", "touch {1..100}; rm {1..50}", false),
        ("pack", trigger, false),
        ("commit", &format!("{trigger}; sync old"), false),
        ("replay", &format!("{trigger}; sync old"), true),
        ("place", blocks, false),
        ("claim", blocks, true),
    ] {
        println!("bug {bug}");
        let (scratch, program) = (Scratch::formatted(), example("planted"));
        let options = format!("--fs {} -o store_bug={bug},commit=3600", program.display());
        scratch.shell(&format!("mkdir plain; {WAPPA} mount img mnt {options}"));
        for dir in ["plain", "mnt"] {
            assert_eq!(scratch.shell(&in_dir(dir, &format!("seq 9999 >old; {script}"))), "");
        }
        if needs_death {
            scratch.signal_server(Signal::KILL);
        }
        scratch.shell("mkdir mnt/after plain/after");
        scratch.wappa("umount mnt").succeeds();
        let reports =
            scratch.shell(&format!("for it in state/wappa/*; do {WAPPA} replay --list $it; done"));
        assert!(reports.contains("the shadow takes over") && !reports.contains("EIO"), "{reports}");
        scratch.wappa("fsck img --data").succeeds();
        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell(&in_dir("mnt", SURVEY)), scratch.shell(&in_dir("plain", SURVEY)));
        scratch.wappa("umount mnt").succeeds();
    }
}

#[test]
fn a_layers_wrong_change_is_not_kept() {
    let (scratch, program) = (Scratch::formatted(), example("planted"));
    let options = format!("--fs {} -o wrong,standby=shadow,commit=3600", program.display());
    scratch.wappa(&format!("mount img mnt {options}")).succeeds();
    let made = scratch.shell("umask 077; mkdir mnt/wrong mnt/wrong/later; stat -c %a mnt/wrong");
    assert_eq!(made, "777\n");
    scratch.signal_server(Signal::KILL);
    scratch.shell("mkdir mnt/after");
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("fsck img").succeeds();
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("stat -c %a mnt/wrong mnt/wrong/later"), "700\n700\n");
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn with_no_shadow_each_fails_only_its_own_call() {
    for (number, bug) in bugs::BUGS.iter().enumerate() {
        println!("bug {number}: {}", bug.script);
        let scratch = Scratch::new();
        mount(&scratch, "PLANTED_ALONE=1", number);
        scratch.shell("mkdir mnt/own; echo before >mnt/before");
        scratch.run("bash", ["-c", &in_dir("mnt/own", bug.script)]);
        // The kernel sends some requests when the program has ended.
        eventually(|| scratch.status()["recoveries"] != 0);
        scratch.shell("echo after >mnt/after");
        // This call's work is done when it panics, so its second attempt has nothing to do.
        if !bug.script.contains("fallocate") {
            assert_ne!(scratch.status()["failed_requests"], 0);
        }
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell("cat mnt/before mnt/after"), "before\nafter\n");
    }
}

#[test]
fn a_bad_call_fails_again_and_again_beside_programs_that_notice_nothing() {
    let script = r#"
        for n in 1 2 3; do
            mkdir mnt/$n
            until test -e enough; do mkdir mnt/$n/a; seq 3000 >mnt/$n/a/b; sync mnt/$n/a/b; rm -r mnt/$n/a; done &
            loops[n]=$!
        done
        trap "touch enough" EXIT
        for n in 1 2 3; do
            mkdir mnt/$(printf %0255d $n) 2>error && exit 1
            grep -q "Input/output error" error
        done
        touch enough
        for loop in "${loops[@]}"; do wait $loop; done"#;
    for (environment, host) in [
        ("PLANTED_ALONE=1", "fuse"),
        ("PLANTED_ALONE=1", "direct"),
        ("PLANTED_TWICE=1", "fuse"),
        ("PLANTED_TWICE=1", "direct"),
    ] {
        let (scratch, program) = (Scratch::formatted(), example("planted"));
        let options = format!("--fs {} -o bug=1 --host {host}", program.display());
        scratch.shell(&format!("ulimit -c 0; {environment} {WAPPA} mount img mnt {options}"));
        scratch.run(WAPPA, ["run", "--", "bash", "-euc", script]).succeeds();
        let status = scratch.status();
        assert_eq!(status["failed_requests"], 3);
        assert_eq!(status["shadow_recoveries"] == 0, environment.contains("ALONE"));
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
    }
}
