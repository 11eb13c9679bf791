//! What a mount is doing, from two readings of its counters. `calls` is for every host, and the rest
//! for the direct host.
//!
//! The serialised types are what `wappa status --json` and `wappa top --json` print.

mod calls;
mod reading;
mod text;

use serde::Serialize;

pub use self::calls::CallRate;
use self::reading::Histogram;
pub use self::reading::{Reading, is_itemised};

/// The server itemises only so many clients.
const MOST_CLIENTS: usize = 32;

#[derive(Serialize)]
pub struct Activity {
    /// What the rates were taken over.
    seconds: f64,
    requests_per_second: f64,
    declined_per_second: f64,
    moves_per_second: f64,
    connected_clients: u64,
    open_files: u64,
    /// None if there was no request.
    latency_under_ns: Option<Percentiles>,
    workers: Vec<Worker>,
    /// The busiest first.
    clients: Vec<Client>,
}

/// Upper bounds of the time that a request spends in the server.
#[derive(Debug, PartialEq, Serialize)]
struct Percentiles {
    p50: u64,
    p99: u64,
    p999: u64,
    max: u64,
}

#[derive(Serialize)]
struct Worker {
    number: u64,
    clients: u64,
    #[serde(flatten)]
    work: Work,
}

#[derive(Serialize)]
struct Client {
    pid: u64,
    /// None if this user cannot see the process.
    command: Option<String>,
    worker: u64,
    #[serde(flatten)]
    work: Work,
}

#[derive(Serialize)]
struct Work {
    /// Since the server started.
    requests: u64,
    requests_per_second: f64,
    /// The share of a CPU that those took in the server.
    busy: f64,
}

impl Activity {
    pub fn between(earlier: &Reading, later: &Reading) -> Activity {
        let seconds = later.taken.duration_since(earlier.taken).as_secs_f64();
        let rate = |name: &str| later.get(name).saturating_sub(earlier.get(name)) as f64 / seconds;
        let work = |item: &str| Work {
            requests: later.get(&format!("{item}_requests")),
            requests_per_second: rate(&format!("{item}_requests")),
            busy: rate(&format!("{item}_busy_ns")) / 1e9,
        };
        let worker = |number| Worker {
            number,
            clients: later.get(&format!("worker_{number}_clients")),
            work: work(&format!("worker_{number}")),
        };
        let client = |pid| Client {
            pid,
            command: u32::try_from(pid).ok().and_then(wappa_os::process::name),
            worker: later.get(&format!("client_{pid}_worker")),
            work: work(&format!("client_{pid}")),
        };

        // One that joins a full list may have made its requests at any time, so it has no rate yet.
        let known: Vec<_> = earlier.pids().collect();
        let has_rate = |pid: &u64| known.len() < MOST_CLIENTS || known.contains(pid);
        let mut clients: Vec<_> = later.pids().filter(has_rate).map(client).collect();
        clients.sort_by(|a, b| b.work.busy.total_cmp(&a.work.busy));
        Activity {
            seconds,
            requests_per_second: rate("requests"),
            declined_per_second: rate("declined"),
            moves_per_second: rate("moves"),
            connected_clients: later.get("clients"),
            open_files: later.get("open_files"),
            latency_under_ns: Percentiles::of(&later.latencies_since(Some(earlier))),
            workers: (0..later.get("workers")).map(worker).collect(),
            clients,
        }
    }

    /// With the latencies of all requests since the server of `reading` started.
    pub fn with_all_latencies(self, reading: &Reading) -> Activity {
        Activity { latency_under_ns: Percentiles::of(&reading.latencies_since(None)), ..self }
    }
}

impl Percentiles {
    fn of(histogram: &Histogram) -> Option<Percentiles> {
        let all: u64 = histogram.values().sum();
        let at = |thousandths: u64| {
            let (rank, mut seen) = ((all * thousandths).div_ceil(1000).max(1), 0);
            histogram.iter().find_map(|(&under_ns, count)| {
                seen += count;
                (seen >= rank).then_some(under_ns)
            })
        };
        Some(Percentiles { p50: at(500)?, p99: at(990)?, p999: at(999)?, max: at(1000)? })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Two seconds between these counters.
    fn activity(readings: [&str; 2]) -> Activity {
        let [earlier, mut later] = readings.map(|counters| {
            let lines = counters.split(' ').map(|counter| format!("counter.direct_{counter}\n"));
            let counters: String = lines.collect();
            Reading::of(&format!("host=direct\n{counters}")).unwrap()
        });
        later.taken = earlier.taken + Duration::from_secs(2);
        Activity::between(&earlier, &later)
    }

    #[test]
    fn rates_and_latencies_are_those_of_the_interval() {
        let activity = activity([
            "requests=50 worker_0_busy_ns=7 latency_under_512=50",
            "requests=1050 workers=1 worker_0_busy_ns=500000007 worker_1_requests=9 \
                 client_7_busy_ns=1 client_7_requests=10 client_8_busy_ns=2 client_8_requests=20 \
                 latency_under_512=50 latency_under_2048=990 latency_under_16384=9 \
                 latency_under_131072=1",
        ]);
        assert_eq!(activity.requests_per_second, 500.0);
        assert_eq!(Vec::from_iter(activity.workers.iter().map(|it| it.work.busy)), [0.25]);
        let rates = activity.clients.iter().map(|it| (it.pid, it.work.requests_per_second));
        assert_eq!(Vec::from_iter(rates), [(8, 10.0), (7, 5.0)]);
        let expected = Percentiles { p50: 2048, p99: 2048, p999: 16384, max: 131_072 };
        assert_eq!(activity.latency_under_ns, Some(expected));
    }

    #[test]
    fn a_count_that_has_fallen_gives_no_rate() {
        assert_eq!(activity(["requests=900", "requests=10"]).requests_per_second, 0.0);
    }

    #[test]
    fn an_idle_interval_has_no_latencies() {
        assert_eq!(activity(["latency_under_512=4"; 2]).latency_under_ns, None);
    }
}
