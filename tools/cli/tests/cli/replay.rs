//! Recording a mount, and running its calls again.

use std::fs;

use rustix::process::Signal;

use crate::support::{Scratch, example};

const WORK: &str = "mkdir -p mnt/a/b; seq 100000 >mnt/a/big; ln mnt/a/big mnt/link; sync mnt
    mv mnt/a/b mnt/c; ln -s link mnt/soft; cat mnt/soft >/dev/null; truncate -s 9000 mnt/link
    touch mnt/c/{1..200}; ls -l mnt/c >/dev/null; rm -r mnt/c mnt/old";

/// The trace is of a volume that held something before, and that has gone since.
fn recorded(file_system: &str) -> Scratch {
    let scratch = Scratch::new();
    let image = if file_system == "memfs" { "none" } else { "img" };
    if image == "img" {
        scratch.wappa(&format!("mkfs img --size 256M --fs {file_system}")).succeeds();
        scratch.wappa(&format!("mount img mnt --fs {file_system}")).succeeds();
        scratch.shell("mkdir mnt/old; touch mnt/old/{1..300}");
        scratch.wappa("umount mnt").succeeds();
    }
    scratch.wappa(&format!("mount {image} mnt --fs {file_system} --record trace")).succeeds();
    scratch.shell(&format!("mkdir -p mnt/old; {WORK}"));
    scratch.wappa("umount mnt").succeeds();
    scratch.shell("rm -f img");
    scratch
}

#[test]
fn a_trace_repeats_without_its_image() {
    for file_system in ["wappafs", "wappafs-prov", "memfs"] {
        let said = recorded(file_system).wappa("replay trace").succeeds();
        let calls = said.lines().last().unwrap().strip_suffix(" calls went as recorded");
        assert!(calls.unwrap().parse::<u32>().unwrap() > 1000, "{said}");
    }
    let tinyfs = example("tinyfs").display().to_string();
    let scratch = recorded(&tinyfs);
    scratch.wappa("replay trace").refuses("with --fs");
    scratch.wappa(&format!("replay trace --fs {tinyfs}")).succeeds();
}

#[test]
fn a_trace_goes_on_through_a_crash_and_an_upgrade() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --record trace").succeeds();
    // As if the server had died in the middle of an entry.
    scratch.shell(r"mkdir mnt/old; sleep 0.1; printf '\xff\0\0\0 torn' >>trace");
    scratch.signal_server(Signal::KILL);
    scratch.wappa("upgrade mnt --to wappafs").succeeds();
    scratch.shell(WORK);
    scratch.wappa("umount mnt").succeeds();
    let said = scratch.wappa("replay trace").succeeds();
    assert!(said.contains("SIGKILL") && said.ends_with("as recorded\n"), "{said}");
}

#[test]
fn a_replay_stops_at_the_first_difference() {
    let scratch = recorded("wappafs");
    let replay = scratch.wappa("replay trace --fs memfs");
    assert_eq!(replay.status, Some(1));
    let lines: Vec<_> = replay.out.lines().collect();
    assert!(lines[1].starts_with("call 1 differs: Getattr"), "{}", replay.out);
    assert!(lines[2].starts_with("  recorded: ") && lines[3].starts_with("  replayed: "));
}

#[test]
fn gdb_runs_the_replay() {
    let scratch = recorded("wappafs");
    let commands = r"printf 'rbreak move_name\nrun\nbacktrace\n'";
    let wappa = crate::support::WAPPA;
    let said = scratch.shell(&format!("{commands} | {wappa} replay trace --gdb 2>&1"));
    assert!(said.contains("move_name") && said.contains("for_each_call"), "{said}");
}

#[test]
fn bad_traces_are_explained() {
    let scratch = recorded("wappafs");
    let whole = fs::read(scratch.path("trace")).unwrap();
    fs::write(scratch.path("short"), &whole[..whole.len() - 1]).unwrap();
    assert!(scratch.wappa("replay short").succeeds().contains("in the middle of an entry"));
    let spoil = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 2;
        fs::write(scratch.path("bad"), bytes).unwrap();
        scratch.wappa("replay bad")
    };
    spoil(0).refuses("is not a trace");
    spoil(11).refuses("a later release");
    spoil(22).refuses("damaged at byte 12");
    scratch.wappa("replay missing").refuses("cannot open");
    scratch.wappa("mount none mnt --fs memfs --record trace").refuses("exists");
    scratch.wappa("mount none mnt --fs memfs -o size=0 --record new").refuses("size");
    assert!(fs::read(scratch.path("trace")).unwrap() == whole && !scratch.path("new").exists());
}
