//! The direct host's counters at one moment.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::status;

const PREFIX: &str = "counter.direct_";

/// Counts of requests, by a bound on their nanoseconds.
pub type Histogram = BTreeMap<u64, u64>;

#[derive(Clone)]
pub struct Reading {
    pub taken: Instant,
    /// By their names without the prefix.
    counters: BTreeMap<String, u64>,
}

impl Reading {
    /// None unless `description` is that of a direct mount.
    pub fn of(description: &str) -> Option<Reading> {
        let counter = |(key, value): (&str, &str)| {
            Some((key.strip_prefix(PREFIX)?.to_owned(), value.parse().ok()?))
        };
        (status::field(description, "host")? == "direct").then(|| Reading {
            taken: Instant::now(),
            counters: status::fields(description).filter_map(counter).collect(),
        })
    }

    /// A counter that is left out is zero.
    pub fn get(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    /// Of the clients that have counters.
    pub fn pids(&self) -> impl Iterator<Item = u64> {
        let pid =
            |name: &str| name.strip_prefix("client_")?.strip_suffix("_requests")?.parse().ok();
        self.counters.keys().filter_map(move |name| pid(name))
    }

    pub fn latencies_since(&self, earlier: Option<&Reading>) -> Histogram {
        let bucket = |(name, count): (&String, &u64)| {
            let under_ns = name.strip_prefix("latency_under_")?.parse().ok()?;
            Some((under_ns, count.saturating_sub(earlier.map_or(0, |it| it.get(name)))))
        };
        self.counters.iter().filter_map(bucket).collect()
    }
}

/// Whether `key` of a description is about one worker, one client or one range of latencies.
pub fn is_itemised(key: &str) -> bool {
    let is_item =
        |name: &str| ["worker_", "client_", "latency_"].iter().any(|it| name.starts_with(it));
    key.strip_prefix(PREFIX).is_some_and(is_item)
}
