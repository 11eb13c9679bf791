//! `wappa top`, and the direct host's part of `wappa status`.

use serde_json::Value;

use crate::support::{Scratch, WAPPA};

/// Runs `script` while a shell under `wappa run`, which calls itself `"a\eb`, keeps writing a file.
fn beside_a_client(scratch: &Scratch, script: &str) -> String {
    scratch.shell(&format!(
        r#"wappa() {{ timeout 60 {WAPPA} "$@"; }}
        {WAPPA} run -- bash -c 'printf "\"a\033b" >/proc/$$/comm
            while [[ ! -e stop ]]; do : >mnt/file; [[ -e started ]] || : >started; done' &
        trap ': >stop; wait; rm stop started' EXIT
        until [[ -e started ]]; do kill -0 $!; sleep 0.01; done
        {script}"#
    ))
}

fn direct_mount() -> Scratch {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt --host direct -o workers=2,leases=off").succeeds();
    scratch
}

#[test]
fn status_lists_the_workers_and_the_clients() {
    let scratch = direct_mount();
    let status = beside_a_client(&scratch, "wappa status mnt --json");
    let status: Value = serde_json::from_str(&status).unwrap();
    let (direct, positive) = (&status["direct"], |it: &Value| it.as_u64().is_some_and(|it| it > 0));
    assert_eq!(status["host"], "direct");
    assert_eq!(direct["workers"].as_array().unwrap().len(), 2, "{status}");
    assert_eq!(direct["clients"][0]["command"], "\"a\x1bb", "{status}");
    assert!(positive(&direct["clients"][0]["requests"]), "{status}");
    assert!(positive(&direct["latency_under_ns"]["p99"]), "{status}");

    let text = beside_a_client(&scratch, "wappa status mnt");
    let hosts = text.lines().filter_map(|line| line.strip_prefix("host ")).map(str::trim);
    assert_eq!(Vec::from_iter(hosts), ["direct"]);
    assert!(text.contains("latency: p50 < ") && text.contains(r#"  "a\u{1b}b"#), "{text}");
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn top_reports_until_its_count_or_its_reader_ends() {
    let scratch = direct_mount();
    let text = beside_a_client(&scratch, "wappa top mnt --interval 20ms --count 3");
    assert_eq!(text.matches("mnt: wappafs, running\n").count(), 3, "{text}");
    assert!(text.contains(r#""a\u{1b}b"#) && !text.contains('\x1b'), "{text}");

    let first_busy = r#"wappa top mnt --interval 20ms --json | grep -m 1 '"p50":'"#;
    let report: Value = serde_json::from_str(&beside_a_client(&scratch, first_busy)).unwrap();
    assert!(report["seconds"].as_f64().unwrap() >= 0.02, "{report}");

    let on_a_terminal =
        format!("script -qec '{WAPPA} top mnt --interval 20ms --count 2' /dev/null");
    assert_eq!(scratch.shell(&on_a_terminal).matches("\x1b[H").count(), 2);
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn top_shows_the_calls_of_a_fuse_mount() {
    let scratch = Scratch::mounted();
    let busy = |options: &str| {
        scratch.shell(&format!(
            "while [[ ! -e stop ]]; do mkdir mnt/dir; rmdir mnt/dir; done &
            trap ': >stop; wait; rm stop' EXIT
            {WAPPA} top mnt --interval 20ms {options} | grep -m 1 mkdir"
        ))
    };
    let report: Value = serde_json::from_str(&busy("--json")).unwrap();
    let mkdir =
        report["calls"].as_array().unwrap().iter().find(|it| it["call"] == "mkdir").unwrap();
    assert!(
        mkdir["calls_per_second"].as_f64() > Some(0.0) && mkdir["mean_ns"].is_u64(),
        "{report}"
    );
    assert!(busy("--count 1000").ends_with("  fuse mkdir\n"));
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn top_needs_a_mount_and_a_sensible_interval() {
    let scratch = Scratch::mounted();
    scratch.wappa("top .").refuses("not on a Wappa mount");
    scratch.wappa("top mnt --interval 0s").refuses("at least 10ms");
    assert!(scratch.status().get("direct").is_none());
    scratch.wappa("umount mnt").succeeds();
}
