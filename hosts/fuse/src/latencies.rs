//! How long the server takes over each kind of request.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::calls::{op, opcode_name};

/// Bucket `n` is for less than 1024 × 4^`n` ns, and the last for the rest. The kernel host and
/// `wappa metrics` have the same ones.
const BUCKETS: usize = 12;

#[derive(Default)]
struct Histogram {
    sum_ns: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
}

pub struct Latencies(Box<[Histogram]>);

impl Latencies {
    pub fn new() -> Latencies {
        let highest = op::ALL.iter().map(|it| it.1).max().unwrap_or(0);
        Latencies((0..=highest).map(|_| Histogram::default()).collect())
    }

    #[inline]
    pub fn time<T>(&self, opcode: u32, serve: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let outcome = serve();
        let ns = started.elapsed().as_nanos() as u64;
        if let Some(histogram) = self.0.get(opcode as usize) {
            histogram.sum_ns.fetch_add(ns, Relaxed);
            histogram.buckets[bucket(ns)].fetch_add(1, Relaxed);
        }
        outcome
    }

    /// A line `call.NAME=CALLS SUM_NS BUCKET...` for each kind that has come.
    pub fn describe(&self) -> String {
        let line = |(opcode, histogram): (u32, &Histogram)| {
            let buckets = histogram.buckets.each_ref().map(|count| count.load(Relaxed));
            let calls = buckets.into_iter().fold(0, u64::wrapping_add);
            let (name, sum_ns) =
                (opcode_name(opcode).to_lowercase(), histogram.sum_ns.load(Relaxed));
            let buckets = buckets.map(|count| count.to_string()).join(" ");
            (calls > 0).then(|| format!("call.{name}={calls} {sum_ns} {buckets}\n"))
        };
        (0..).zip(&self.0).filter_map(line).collect()
    }
}

fn bucket(ns: u64) -> usize {
    let bits = u64::BITS - (ns >> 10).leading_zeros();
    (bits.div_ceil(2) as usize).min(BUCKETS - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bucket_reaches_four_times_as_far() {
        let times = [0, 1023, 1024, 4095, 4096, (1 << 30) - 1, 1 << 30, u64::MAX];
        assert_eq!(times.map(bucket), [0, 0, 1, 1, 2, 10, 11, 11]);
    }
}
