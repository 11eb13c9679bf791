//! Prometheus's text format, version 0.0.4.

use std::fmt::Display;

use super::{Metrics, Mount, Scheduler};
use crate::facts::Facts;

/// Each family's name after `wappa_`, its type and its help.
const FAMILIES: [(&str, &str, &str); 21] = [
    ("mount_info", "gauge", "What serves the mount. Always 1."),
    ("mount_up", "gauge", "Whether the mount is running."),
    ("volume_info", "gauge", "The volume's label and UUID. Always 1."),
    ("size_bytes", "gauge", "The volume's room for data and metadata."),
    ("free_bytes", "gauge", "What files may still take."),
    ("files", "gauge", "Inodes in use."),
    ("errors_total", "counter", "Errors that the file system has counted, by kind."),
    ("last_scrub_timestamp_seconds", "gauge", "When the last scrub ended."),
    ("last_scrub_damaged", "gauge", "Whether the last scrub found damage."),
    ("upgrades_total", "counter", "Live upgrades of the mount."),
    ("recoveries_total", "counter", "Servers that took over from a dead one."),
    ("last_upgrade_pause_seconds", "gauge", "How long the last upgrade kept calls waiting."),
    ("stat", "untyped", "A count or a level that the file system or its host reports."),
    ("calls_total", "counter", "Calls that have reached the file system."),
    ("call_duration_seconds", "histogram", "How long calls took; in the kernel, a sample."),
    ("scheduler_info", "gauge", "The scheduling policy that runs, or ran last. Always 1."),
    ("scheduler_up", "gauge", "Whether the policy is running."),
    ("scheduler_tasks", "gauge", "Tasks that the policy schedules."),
    ("scheduler_upgrades_total", "counter", "Live upgrades of the policy."),
    ("scheduler_calls_total", "counter", "Calls into the policy."),
    ("scheduler_stale_picks_total", "counter", "Picks of a task that could no longer run there."),
];

type Labels<'a> = [(&'a str, &'a str)];

/// Lines, each with its family. The format wants a family's lines together.
#[derive(Default)]
struct Samples(Vec<(&'static str, String)>);

pub(super) fn text(metrics: &Metrics) -> String {
    let mut samples = Samples::default();
    metrics.mounts.iter().for_each(|mount| samples.add_mount(mount));
    metrics.scheduler.iter().for_each(|scheduler| samples.add_scheduler(scheduler));
    let mut text = String::new();
    for (name, kind, help) in FAMILIES {
        let own = samples.0.iter().filter(|(family, _)| *family == name);
        let lines: String = own.map(|(_, line)| line.as_str()).collect();
        if !lines.is_empty() {
            text += &format!("# HELP wappa_{name} {help}\n# TYPE wappa_{name} {kind}\n{lines}");
        }
    }
    text
}

impl Samples {
    fn add_mount(&mut self, mount: &Mount) {
        let Mount { dir, source, fs, version, host, .. } = mount;
        let dir = ("dir", dir.as_str());
        let info = [dir, ("source", source), ("fs", fs), ("version", version), ("host", host)];
        self.add("mount_info", &info, 1);
        self.add("mount_up", &[dir], u8::from(mount.state == "running"));
        self.add_facts(dir, &mount.facts);
        self.add("upgrades_total", &[dir], mount.upgrades);
        self.add("recoveries_total", &[dir], mount.recoveries);
        self.add("last_upgrade_pause_seconds", &[dir], mount.last_pause_us as f64 / 1e6);
        for (name, value) in &mount.counters {
            self.add("stat", &[dir, ("name", name)], value);
        }
        for calls in &mount.calls {
            let labels = [dir, ("door", calls.door), ("call", &calls.call)];
            let family = "call_duration_seconds";
            self.add("calls_total", &labels, calls.calls);
            let bounded = calls.buckets.iter().map(|it| (seconds(it.under_ns), it.count));
            for (bound, count) in bounded.chain([("+Inf".to_owned(), calls.timed)]) {
                self.add_part(family, "_bucket", &[&labels[..], &[("le", &bound)]].concat(), count);
            }
            self.add_part(family, "_sum", &labels, seconds(calls.sum_ns));
            self.add_part(family, "_count", &labels, calls.timed);
        }
    }

    fn add_facts(&mut self, dir: (&str, &str), facts: &Facts) {
        let [label, uuid] = [&facts.label, &facts.uuid].map(Option::as_deref);
        if label.or(uuid).is_some() {
            let [label, uuid] = [label, uuid].map(Option::unwrap_or_default);
            self.add("volume_info", &[dir, ("label", label), ("uuid", uuid)], 1);
        }
        let scrub = facts.last_scrub.as_ref();
        let gauges = [
            ("size_bytes", facts.size_bytes),
            ("free_bytes", facts.free_bytes),
            ("files", facts.files),
            ("last_scrub_timestamp_seconds", scrub.map(|it| it.unix_seconds)),
            ("last_scrub_damaged", scrub.map(|it| it.damaged.into())),
        ];
        for (family, value) in gauges {
            value.into_iter().for_each(|value| self.add(family, &[dir], value));
        }
        for (kind, count) in &facts.errors {
            self.add("errors_total", &[dir, ("kind", kind)], count);
        }
    }

    fn add_scheduler(&mut self, scheduler: &Scheduler) {
        let Scheduler { policy, version, .. } = scheduler;
        self.add("scheduler_info", &[("policy", policy), ("version", version)], 1);
        self.add("scheduler_up", &[], u8::from(scheduler.state == "running"));
        self.add("scheduler_tasks", &[], scheduler.tasks);
        self.add("scheduler_upgrades_total", &[], scheduler.upgrades);
        self.add("scheduler_calls_total", &[], scheduler.calls);
        self.add("scheduler_stale_picks_total", &[], scheduler.stale_picks);
    }

    fn add(&mut self, family: &'static str, labels: &Labels, value: impl Display) {
        self.add_part(family, "", labels, value);
    }

    fn add_part(&mut self, family: &'static str, part: &str, labels: &Labels, value: impl Display) {
        let label = |(name, text): &(&str, &str)| format!("{name}=\"{}\"", escaped(text));
        let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        self.0.push((family, format!("wappa_{family}{part}{labels} {value}\n")));
    }
}

fn seconds(ns: u64) -> String {
    (ns as f64 / 1e9).to_string()
}

fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
