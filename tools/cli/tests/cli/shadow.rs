//! Bugs that kill every successor, and the shadow that gets round them.

#[expect(dead_code, reason = "the rest is for the server")]
#[path = "../planted/bugs.rs"]
mod bugs;

use std::fs;

use crate::support::{Scratch, WAPPA, example};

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
            let replay =
                scratch.wappa(&format!("replay {report} --fs {}", example("planted").display()));
            assert!(replay.out.contains("never returned"), "{}", replay.out);
            assert!(replay.out.lines().last().unwrap().contains("a planted bug"), "{}", replay.out);
        }
    }
}

#[test]
fn with_no_shadow_each_ends_the_mount_and_leaves_what_was_durable() {
    for (number, bug) in bugs::BUGS.iter().enumerate() {
        println!("bug {number}: {}", bug.script);
        let scratch = Scratch::new();
        mount(&scratch, "PLANTED_ALONE=1", number);
        scratch.shell("echo kept >mnt/durable; sync mnt");
        scratch.run("bash", ["-c", &in_dir("mnt", bug.script)]);
        scratch.wappa("status mnt").refuses("is gone");
        scratch.wappa("umount mnt").succeeds();
        let listing = scratch.shell(&format!("{WAPPA} replay --list state/wappa/*"));
        assert!(listing.contains("recovery has failed: 10 servers in a row"), "{listing}");

        scratch.wappa("fsck img").succeeds();
        scratch.wappa("mount img mnt").succeeds();
        assert_eq!(scratch.shell("cat mnt/durable"), "kept\n");
    }
}
