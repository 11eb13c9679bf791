//! Keeps a mount's counts from falling back when a new server counts from zero.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A counter does not say whether it is a count or a level, so these are the counts that Wappa's
/// hosts and its store have.
const HOST_COUNTS: [&str; 9] = [
    "call.",
    "counter.fuse_requests",
    "counter.direct_requests",
    "counter.direct_declined",
    "counter.direct_passed_on",
    "counter.direct_moves",
    "counter.direct_workers_",
    "counter.direct_reads_",
    "counter.direct_latency_",
];
const STORE_COUNTS: [&str; 5] =
    ["commits", "checkpoints", "flushes", "metadata_blocks_read", "metadata_blocks_written"];

type Counts = BTreeMap<String, Vec<u64>>;

#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    /// What earlier servers had counted.
    earlier: Counts,
    /// What was last reported, which includes that.
    reported: Counts,
}

fn is_of_host(key: &str) -> bool {
    HOST_COUNTS.iter().any(|it| key.starts_with(it))
        || key.starts_with("counter.direct_worker_") && !key.ends_with("_clients")
}

fn is_count(key: &str) -> bool {
    let is_of_file_system = |name: &str| name.ends_with("_errors") || STORE_COUNTS.contains(&name);
    is_of_host(key) || key.strip_prefix("counter.").is_some_and(is_of_file_system)
}

impl Totals {
    /// Adds the earlier servers' counts to a server's lines of `key=value`.
    pub fn add_to(&mut self, status: &str) -> String {
        let (mut text, mut missing) = (String::new(), self.earlier.clone());
        let mut report = |text: &mut String, key: &str, numbers: Vec<u64>| {
            *text += &format!(
                "{key}={}\n",
                Vec::from_iter(numbers.iter().map(u64::to_string)).join(" ")
            );
            self.reported.insert(key.into(), numbers);
        };
        for line in status.lines() {
            let Some((key, value)) = line.split_once('=').filter(|it| is_count(it.0)) else {
                text += &format!("{line}\n");
                continue;
            };
            let mut earlier = missing.remove(key).unwrap_or_default().into_iter();
            let own = value.split(' ').map(|it| it.parse::<u64>().unwrap_or(0));
            report(
                &mut text,
                key,
                own.map(|it| it.wrapping_add(earlier.next().unwrap_or(0))).collect(),
            );
        }
        missing.into_iter().for_each(|(key, numbers)| report(&mut text, &key, numbers));
        text
    }

    pub fn note_recovery(&mut self) {
        self.earlier.clone_from(&self.reported);
    }

    /// A file system passes its own counts on in an upgrade.
    pub fn note_upgrade(&mut self) {
        self.earlier.extend(self.reported.clone().into_iter().filter(|it| is_of_host(&it.0)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_go_on_and_levels_do_not() {
        let mut totals = Totals::default();
        totals.add_to("call.read=2 90\ncall.open=1 5\ncounter.commits=3\ncounter.fuse_threads=4\n");
        totals.note_recovery();
        assert_eq!(
            totals.add_to("call.read=1 10\ncounter.commits=1\ncounter.fuse_threads=1\n"),
            "call.read=3 100\ncounter.commits=4\ncounter.fuse_threads=1\ncall.open=1 5\n"
        );
        totals.note_upgrade();
        assert_eq!(
            totals.add_to("counter.commits=1\n"),
            "counter.commits=4\ncall.open=1 5\ncall.read=3 100\n"
        );
    }
}
