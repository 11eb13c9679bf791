//! Logs, `metrics` and `doctor`.

use std::os::unix::net::UnixDatagram;

use serde_json::{Value, json};

use crate::support::{Scratch, WAPPA};

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item[key] == value).unwrap()
}

/// Runs a script in a mount namespace whose `/dev` has only `null` and what the script adds.
fn with_own_devices(scratch: &Scratch, script: &str) -> String {
    let script = format!("mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; {script}");
    scratch.run("unshare", ["--mount", "sh", "-ec", &script]).succeeds()
}

#[test]
fn a_mount_in_the_background_logs_to_the_system_log() {
    let scratch = Scratch::new();
    let log = UnixDatagram::bind(scratch.path("log")).unwrap();
    let script = format!(
        "mknod /dev/fuse c 10 229; ln -s $PWD/log /dev/log
         {WAPPA} mount none mnt --fs memfs; {WAPPA} upgrade mnt --to memfs; {WAPPA} umount mnt"
    );
    with_own_devices(&scratch, &script);
    log.set_nonblocking(true).unwrap();
    let (mut lines, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(len) = log.recv(&mut buffer) {
        lines.push(String::from_utf8_lossy(&buffer[..len]).into_owned());
    }
    for words in ["]: none: mounted at /", "]: none: upgraded to memfs"] {
        let is_it = |line: &String| line.starts_with("<30>memfs[") && line.contains(words);
        assert!(lines.iter().any(is_it), "{words}: {lines:?}");
    }
}

#[test]
fn metrics_count_and_time_each_call() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --host direct").succeeds();
    scratch.shell("mkdir mnt/{1..7}");
    let client = wappa_client::Mount::connect(scratch.path("mnt")).unwrap();
    client.create_dir("8").unwrap();
    let metrics = json(&scratch.wappa("metrics mnt mnt/1 --json").succeeds());
    let [mount] = &metrics["mounts"].as_array().unwrap()[..] else { panic!("{metrics}") };
    assert!(mount["host"] == "direct" && mount["counters"]["transactions"].as_u64() > Some(7));
    let mkdir = find(&mount["calls"], "call", "mkdir");
    assert!(mkdir["calls"] == 7 && mkdir["timed"] == 7 && mkdir["sum_ns"] != 0, "{mkdir}");
    assert_eq!(find(&mount["calls"], "door", "direct")["buckets"][0]["under_ns"], 1024);
    assert!(scratch.status().get("call.mkdir").is_none());
    scratch.wappa("metrics .").refuses("not on a Wappa mount");
}

#[test]
fn status_and_metrics_describe_the_volume() {
    let scratch = Scratch::mounted();
    scratch.run(WAPPA, ["tune", "mnt", "--label", "a\nstate=b"]).succeeds();
    let status = scratch.status();
    let sizes = format!("{} {}\n", status["size_bytes"], status["free_bytes"]);
    assert_eq!(scratch.shell("df -B 1 --output=size,avail mnt | tail -n 1 | xargs"), sizes);
    let uuid = format!("ID_FS_UUID={}\n", status["uuid"].as_str().unwrap());
    assert!(scratch.wappa("probe img").succeeds().contains(&uuid));
    assert_eq!((&status["label"], &status["state"]), (&json!("a\nstate=b"), &json!("running")));
    assert_eq!((&status["errors"]["checksum"], &status["last_scrub"]), (&json!(0), &Value::Null));

    scratch.wappa("scrub mnt").succeeds();
    scratch.wappa("umount mnt").succeeds();
    scratch.wappa("mount img mnt --host direct").succeeds();
    let mount = &json(&scratch.wappa("metrics mnt --json").succeeds())["mounts"][0];
    assert!(mount["uuid"] == status["uuid"] && mount["last_scrub"]["damaged"] == false, "{mount}");
    let text = scratch.wappa("status mnt").succeeds();
    assert!(text.contains(" a\\nstate=b\n") && text.contains("Z, no damage\n"), "{text}");
    scratch.wappa("umount mnt").succeeds();

    scratch.wappa("mount none mnt --fs memfs").succeeds();
    assert_eq!(scratch.status().get("uuid"), Some(&Value::Null));
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn every_mount_is_listed_once_and_its_name_stays_text() {
    let scratch = Scratch::new();
    let text = scratch.shell(&format!(
        r#"dir=$'a"}} 1\n\\\xff'; mkdir "$dir"; {WAPPA} mount none "$dir" --fs memfs
           mount --bind "$dir" mnt; mkdir mnt/one; {WAPPA} metrics"#
    ));
    let dir = format!(r#"dir="{}a\"}} 1\n\\\\xff""#, scratch.path("").display());
    let labels = format!(r#"{dir},door="fuse",call="mkdir""#);
    for line in [
        format!("wappa_mount_up{{{dir}}} 1"),
        format!("wappa_calls_total{{{labels}}} 1"),
        format!("wappa_call_duration_seconds_bucket{{{labels},le=\"+Inf\"}} 1"),
        "# TYPE wappa_call_duration_seconds histogram".to_owned(),
    ] {
        assert_eq!(text.lines().filter(|it| *it == line).count(), 1, "{line}\n{text}");
    }
    assert!(!text.contains(scratch.path("mnt").to_str().unwrap()));
}

#[test]
fn the_doctor_names_what_is_missing() {
    let scratch = Scratch::new();
    let verdict = |text: String, name| find(&json(&text)["hosts"], "name", name).clone();
    assert_eq!(verdict(scratch.wappa("doctor --json").succeeds(), "fuse")["ready"], true);

    let text = with_own_devices(&scratch, &format!("{WAPPA} doctor"));
    assert!(text.contains("fuse        not ready\n  missing: there is no /dev/fuse;"), "{text}");
    assert!(text.contains("recovery    not ready\n  missing: it needs what fuse lacks"), "{text}");

    let script = format!("cp {WAPPA} .; nobody env PATH=/nowhere ./wappa doctor --json");
    let text = scratch.shell(&script);
    for (name, words) in [("fuse", "fuse3"), ("kernel", "sudo"), ("lab", "install Rust")] {
        let verdict = verdict(text.clone(), name);
        assert!(verdict["ready"] == false && verdict["missing"].to_string().contains(words));
    }
}
