//! The rates and latencies of a mount's calls on any host, from two readings of its histograms.

use serde::Serialize;

use super::text::duration;
use crate::metrics::Calls;

/// One kind of call during an interval. The latencies are `None` if no call was timed, and a bound
/// also if it is above the last bucket's.
#[derive(Debug, PartialEq, Serialize)]
pub struct CallRate {
    door: &'static str,
    call: String,
    calls_per_second: f64,
    /// The time within these calls, as a share of the interval. It is above 1 if they overlap.
    busy: f64,
    mean_ns: Option<u64>,
    p50_under_ns: Option<u64>,
    p99_under_ns: Option<u64>,
}

impl CallRate {
    /// The kinds that were called in between, the busiest first.
    pub fn between(earlier: &[Calls], later: &[Calls], seconds: f64) -> Vec<CallRate> {
        let rate = |later: &Calls| {
            let earlier =
                earlier.iter().find(|it| (it.door, &it.call) == (later.door, &later.call));
            let grown =
                |of: &dyn Fn(&Calls) -> u64| of(later).saturating_sub(earlier.map_or(0, of));
            let (calls, timed) = (grown(&|it| it.calls), grown(&|it| it.timed));
            let under_ns = |percent: u64| {
                let rank = (timed * percent).div_ceil(100).max(1);
                let is_enough = |&at: &usize| grown(&|it| it.buckets[at].count) >= rank;
                (0..later.buckets.len()).find(is_enough).map(|at| later.buckets[at].under_ns)
            };
            let mean_ns = grown(&|it| it.sum_ns).checked_div(timed);
            let calls_per_second = calls as f64 / seconds;
            (calls > 0).then(|| CallRate {
                door: later.door,
                call: later.call.clone(),
                calls_per_second,
                busy: calls_per_second * mean_ns.unwrap_or(0) as f64 / 1e9,
                mean_ns,
                p50_under_ns: under_ns(50),
                p99_under_ns: under_ns(99),
            })
        };
        let mut rates: Vec<_> = later.iter().filter_map(rate).collect();
        rates.sort_by(|a, b| b.busy.total_cmp(&a.busy));
        rates
    }

    pub fn table(rates: &[CallRate]) -> Vec<String> {
        let row = |[busy, rate, mean, p50, p99, call]: [&str; 6]| {
            format!("{busy:>5}  {rate:>10}  {mean:>9}  {p50:>9}  {p99:>9}  {call}")
        };
        let line = |it: &CallRate| {
            let [mean, p50, p99] = [it.mean_ns, it.p50_under_ns, it.p99_under_ns]
                .map(|ns| ns.map_or("-".to_owned(), duration));
            let (busy, rate) = (it.busy * 100.0, it.calls_per_second);
            let call = format!("{} {}", it.door, it.call);
            row([&format!("{busy:.0}%"), &format!("{rate:.0}"), &mean, &p50, &p99, &call])
        };
        if rates.is_empty() {
            return vec!["no calls".to_owned()];
        }
        let head = row(["busy", "calls/s", "mean", "p50 <", "p99 <", "call"]);
        [head].into_iter().chain(rates.iter().map(line)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(lines: &[(&str, &str)]) -> Vec<Calls> {
        lines.iter().map(|(call, text)| Calls::parse("kernel", call, text).unwrap()).collect()
    }

    #[test]
    fn a_sample_of_the_interval_stands_for_all_its_calls() {
        let idle = ("sync", "1 9 1 0 0 0 0 0 0 0 0 0 0 0");
        let earlier = calls(&[("lookup", "100 500 5 0 0 0 0 0 0 0 0 0 0 0"), idle]);
        let later = calls(&[
            ("getattr", "2 0 0 0 0 0 0 0 0 0 0 0 0 0"),
            ("lookup", "1100 20000500 5 9 0 0 0 0 0 0 0 0 0 1"),
            idle,
        ]);
        let [lookup, getattr] = &CallRate::between(&earlier, &later, 2.0)[..] else { panic!() };
        assert_eq!((lookup.calls_per_second, lookup.busy), (500.0, 1.0));
        assert_eq!((lookup.p50_under_ns, lookup.p99_under_ns), (Some(4096), None));
        assert_eq!((getattr.mean_ns, getattr.p50_under_ns), (None, None));
    }
}
