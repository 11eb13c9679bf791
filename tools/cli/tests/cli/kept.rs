//! What earlier releases wrote and printed; see `docs/reference/compatibility.md`.

use std::fs;

use serde_json::{Value, json};
use wappa_kept::DIR;

use crate::support::Scratch;

/// The names of the files in `dir` that end so, without that end. Each is `RELEASE-SUBJECT`.
fn kept(dir: &str, end: &str) -> Vec<String> {
    let files = fs::read_dir(format!("{DIR}/{dir}")).unwrap();
    let files = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = files.filter_map(|file| Some(file.strip_suffix(end)?.to_owned())).collect();
    assert!(!names.is_empty());
    names
}

#[test]
fn every_kept_image_opens_whole() {
    for name in kept("images", ".img.xz") {
        let (scratch, (_, fs)) = (Scratch::new(), name.split_once('-').unwrap());
        let wappa = |line: &str| scratch.wappa(&format!("{line} --fs {fs}")).succeeds();
        let expected = fs::read_to_string(format!("{DIR}/images/{name}.txt")).unwrap();
        scratch.shell(&format!("xz --decompress <'{DIR}/images/{name}.img.xz' >img"));
        wappa("fsck img");
        // Recovered in memory, recovered on disk, as this version has left it, and converted.
        for (round, options) in ["ro", "noatime", "ro", "ro"].into_iter().enumerate() {
            if round == 3 {
                wappa("tune img --upgrade-format");
            }
            wappa(&format!("mount img mnt -o {options}"));
            let found = scratch.shell(&format!("cd mnt; bash '{DIR}/describe.sh'"));
            assert_eq!(found, expected, "{name}, {options}");
            if fs == "wappafs-prov" {
                let why = scratch.wappa("prov why mnt/copy --json").succeeds();
                let files = &serde_json::from_str::<Value>(&why).unwrap()["files"];
                assert_eq!(*files, json!([scratch.path("mnt/original")]), "{name}, {options}");
            }
            scratch.wappa("umount mnt").succeeds();
            wappa("fsck img --data");
        }
    }
}

#[test]
fn every_kept_trace_of_a_mount_replays() {
    for name in kept("traces", ".trace") {
        let scratch = Scratch::new();
        fs::copy(format!("{DIR}/traces/{name}.trace"), scratch.path("trace")).unwrap();
        assert!(scratch.wappa("replay trace --list").succeeds().contains(r#"from: "original""#));
        assert!(scratch.wappa("replay trace").succeeds().ends_with("as recorded\n"), "{name}");
    }
}

/// A policy may come to choose otherwise, so these are only read.
#[test]
fn every_kept_recording_of_a_scheduler_is_read_whole() {
    for name in kept("traces", ".sched.xz") {
        let scratch = Scratch::new();
        scratch.shell(&format!("xz --decompress <'{DIR}/traces/{name}.sched.xz' >trace"));
        let expected = fs::read_to_string(format!("{DIR}/traces/{name}.lines")).unwrap();
        let calls = scratch.wappa("replay trace --list").succeeds();
        assert_eq!(calls.lines().count().to_string(), expected.trim(), "{name}");
    }
}

/// The path of every key. The counters are each file system's own.
fn keys(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(|it| keys(it, &format!("{path}[]"))).collect(),
        Value::Object(fields) if !path.ends_with(".counters") => {
            let paths = fields.iter().map(|(key, it)| (format!("{path}.{key}"), it));
            paths.flat_map(|(path, it)| [keys(it, &path), vec![path]].concat()).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn the_json_and_the_metrics_match_their_snapshot() {
    let scratch = Scratch::formatted();
    let ask = |line: &str| {
        let answer = scratch.wappa(&format!("{line} --json")).succeeds();
        keys(&serde_json::from_str(&answer).unwrap(), &format!("{line}  "))
    };
    let mut facts = ["doctor", "inspect img", "inspect img --inode 1"].map(ask).concat();
    scratch.wappa("mount img mnt --fs wappafs-prov").succeeds();
    scratch.shell("echo x >mnt/a; cp mnt/a mnt/b");
    let queries = ["prov why mnt/b", "prov impact mnt/a", "prov log mnt", "prov sync mnt copy"];
    facts.extend(
        queries.into_iter().chain(["status mnt", "metrics mnt", "scrub mnt"]).flat_map(ask),
    );
    let metrics = scratch.wappa("metrics mnt").succeeds();
    facts.extend(metrics.lines().filter(|line| line.starts_with("# TYPE")).map(String::from));
    facts.extend(ask("subvolume snapshot mnt mnt/s"));
    scratch.shell("mv mnt/b mnt/moved");
    facts.extend(["subvolume list mnt", "subvolume diff mnt/s mnt"].map(ask).concat());
    facts.extend(ask("upgrade mnt --to wappafs-prov"));
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("mount img mnt --host direct").succeeds();
    let client = wappa_client::Mount::connect(scratch.path("mnt")).unwrap();
    client.create_dir("c").unwrap();
    facts.extend(ask("top mnt --count 1 --interval 10ms"));
    wappa_kept::compare("json", facts);
}
