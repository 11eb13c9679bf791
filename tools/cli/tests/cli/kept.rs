//! What earlier releases wrote and printed; see `docs/compatibility.md`.

use std::fs;

use serde_json::Value;
use wappa_kept::DIR;

use crate::support::{Scratch, WAPPA};

#[test]
fn every_kept_image_opens_whole() {
    let files = fs::read_dir(format!("{DIR}/images")).unwrap();
    let files: Vec<_> =
        files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    let names: Vec<_> = files.iter().filter_map(|file| file.strip_suffix(".img.xz")).collect();
    assert!(names.len() >= 2);
    for name in names {
        let (scratch, (_, fs)) = (Scratch::new(), name.split_once('-').unwrap());
        let wappa = |line: &str| scratch.wappa(&format!("{line} --fs {fs}")).succeeds();
        let expected = fs::read_to_string(format!("{DIR}/images/{name}.txt")).unwrap();
        scratch.shell(&format!("xz --decompress <'{DIR}/images/{name}.img.xz' >img"));
        wappa("fsck img");
        // Recovered in memory, recovered on disk, and as this version has left it.
        for options in ["ro", "noatime", "ro"] {
            wappa(&format!("mount img mnt -o {options}"));
            let found =
                scratch.shell(&format!("bash '{DIR}/image.sh' describe '{WAPPA}' {fs} mnt"));
            assert_eq!(found, expected, "{name}, {options}");
            scratch.wappa("umount mnt").succeeds();
            wappa("fsck img");
        }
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
    facts.extend(["status mnt", "metrics mnt"].map(ask).concat());
    let metrics = scratch.wappa("metrics mnt").succeeds();
    facts.extend(metrics.lines().filter(|line| line.starts_with("# TYPE")).map(String::from));
    facts.extend(ask("upgrade mnt --to wappafs-prov"));
    wappa_kept::compare("json", facts);
}
