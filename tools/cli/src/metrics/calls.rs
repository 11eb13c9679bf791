//! The latencies of one kind of call, which every host keeps in the same buckets.

use std::fs;

use serde::Serialize;
use wappa_os::mount_table;

use crate::activity::Reading;
use crate::{kernel, status};

/// How many have a bound. One more holds the rest.
const BOUNDED_BUCKETS: usize = 11;

#[derive(Serialize)]
pub struct Calls {
    /// The transport: `fuse`, `direct` or `kernel`. The name is that of the JSON key and of the label.
    pub door: &'static str,
    pub call: String,
    pub calls: u64,
    /// How many of them the next two cover.
    pub timed: u64,
    pub sum_ns: u64,
    pub buckets: Vec<Bucket>,
}

#[derive(Serialize)]
pub struct Bucket {
    pub under_ns: u64,
    /// It includes the buckets before.
    pub count: u64,
}

impl Calls {
    /// Each kind of call that the mount has had, sorted by transport and name.
    pub fn all(mount: &mount_table::Entry, description: &str) -> Vec<Calls> {
        let on_fuse =
            |(key, value): (&str, _)| Calls::parse("fuse", key.strip_prefix("call.")?, value);
        let in_kernel = |file: fs::DirEntry| {
            let text = fs::read_to_string(file.path()).ok()?;
            Calls::parse("kernel", file.file_name().to_str()?, &text)
        };
        let mut calls: Vec<_> = status::fields(description).filter_map(on_fuse).collect();
        calls.extend(Reading::of(description).as_ref().map(Calls::direct));
        let files = fs::read_dir(kernel::status_file(mount).with_file_name("calls"));
        calls.extend(files.into_iter().flatten().flatten().filter_map(in_kernel));
        calls.sort_by(|a, b| (a.door, &a.call).cmp(&(b.door, &b.call)));
        calls
    }

    /// Reads a host's `CALLS SUM_NS BUCKET...`, unless there have been no calls.
    pub fn parse(door: &'static str, call: &str, text: &str) -> Option<Calls> {
        let numbers = text.split_whitespace().map(|word| word.parse().ok());
        let numbers = numbers.collect::<Option<Vec<u64>>>()?;
        let &[calls @ (1..), sum_ns, ref counts @ ..] = &numbers[..] else { return None };
        let counts: Vec<_> = (0..).map(bound_ns).zip(counts.iter().copied()).collect();
        (counts.len() == BOUNDED_BUCKETS + 1)
            .then(|| Calls::new(door, call, calls, sum_ns, &counts))
    }

    /// The direct host does not tell its requests apart, and has finer buckets.
    fn direct(reading: &Reading) -> Calls {
        let counts: Vec<_> = reading.latencies_since(None).into_iter().collect();
        let calls = counts.iter().map(|&(_, count)| count).fold(0, u64::saturating_add);
        Calls::new("direct", "any", calls, reading.get("latency_sum_ns"), &counts)
    }

    /// `counts` are by a bound on their nanoseconds.
    fn new(
        door: &'static str,
        call: &str,
        calls: u64,
        sum_ns: u64,
        counts: &[(u64, u64)],
    ) -> Calls {
        let up_to = |limit: u64| {
            let within = counts.iter().filter(|&&(bound, _)| bound <= limit);
            within.map(|&(_, count)| count).fold(0, u64::saturating_add)
        };
        let bucket = |under_ns| Bucket { under_ns, count: up_to(under_ns) };
        let buckets = (0..BOUNDED_BUCKETS).map(bound_ns).map(bucket).collect();
        Calls { door, call: call.to_owned(), calls, timed: up_to(u64::MAX), sum_ns, buckets }
    }
}

fn bound_ns(bucket: usize) -> u64 {
    if bucket < BOUNDED_BUCKETS { 1024 << (2 * bucket) } else { u64::MAX }
}
