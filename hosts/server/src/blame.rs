//! Finding the request that kills one server after another, so that it alone fails.
//!
//! Each death counts against every request in flight. From its second on a request is a suspect,
//! and servers run one suspect at a time. The innocent ones then end, and the count of the cause
//! goes on rising.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use wappa_oplog::{InFlightRequest, Treatment};

const DEATHS_TO_SUSPECT: u32 = 2;
const CRASHES_TO_FAIL: u32 = 4;
/// `SIGKILL` comes from outside, so it takes more to blame a request for it.
const KILLS_TO_FAIL: u32 = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Blame(HashMap<u64, Count>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Count {
    deaths: u32,
    fails: bool,
}

impl Blame {
    /// Drops the counts of the requests that have ended. During a recovery that cannot be told,
    /// since a suspect is not in flight while it waits for another.
    pub fn keep_only(&mut self, in_flight: &[InFlightRequest]) {
        self.0.retain(|id, _| in_flight.iter().any(|it| it.request == *id));
    }

    /// Counts a death against a request that is not in flight, but continues the work of one.
    pub fn add(&mut self, id: u64) {
        self.0.entry(id).or_insert(Count { deaths: 1, fails: false });
    }

    /// Counts a death, and returns the request that is to fail for it, if any.
    pub fn count(
        &mut self,
        in_flight: &[InFlightRequest],
        was_killed: bool,
    ) -> Option<InFlightRequest> {
        in_flight.iter().for_each(|it| self.0.entry(it.request).or_default().deaths += 1);
        let limit = if was_killed { KILLS_TO_FAIL } else { CRASHES_TO_FAIL };
        let is_due = |it: &&InFlightRequest| {
            self.0.get(&it.request).is_some_and(|it| it.deaths >= limit && !it.fails)
        };
        // A suspect that waits for the kernel's writes lets another run, and that one is the cause.
        let waits = |it: &&InFlightRequest| wappa_fuse::waits_for_others(it.opcode);
        let cause = *in_flight.iter().filter(is_due).min_by_key(waits)?;
        self.0.entry(cause.request).or_default().fails = true;
        // These deaths are explained. A slow request must not add them to those of the next bad call.
        self.0.retain(|_, count| count.fails);
        Some(cause)
    }

    /// The highest count among these requests.
    pub fn most_deaths(&self, in_flight: &[InFlightRequest]) -> u32 {
        in_flight.iter().filter_map(|it| Some(self.0.get(&it.request)?.deaths)).max().unwrap_or(0)
    }

    /// Those with the most deaths come first.
    pub fn suspects(&self) -> Vec<(u64, Treatment)> {
        let mut all = Vec::from_iter(self.0.iter().filter(|it| it.1.deaths >= DEATHS_TO_SUSPECT));
        all.sort_by_key(|(_, count)| Reverse(count.deaths));
        let treatment = |fails| if fails { Treatment::Fail } else { Treatment::Isolate };
        all.into_iter().map(|(&id, count)| (id, treatment(count.fails))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RENAME: u32 = 12;
    const WRITE: u32 = 16;

    fn request(request: u64, opcode: u32) -> InFlightRequest {
        InFlightRequest { request, opcode, ino: 1, forgetting: 0, heartbeat: 0 }
    }

    #[test]
    fn the_write_fails_and_not_the_rename_that_waits_for_it() {
        let (mut blame, both) = (Blame::default(), [request(2, RENAME), request(4, WRITE)]);
        (1..CRASHES_TO_FAIL).for_each(|_| assert_eq!(blame.count(&both, false), None));
        assert_eq!(blame.count(&both, false), Some(both[1]));
        let suspects = HashMap::from_iter(blame.suspects());
        assert_eq!(suspects, HashMap::from([(4, Treatment::Fail)]));
    }

    #[test]
    fn a_slow_request_outlasts_a_bad_call_that_is_repeated() {
        let (mut blame, slow) = (Blame::default(), request(2, WRITE));
        for bad in [4, 6, 8].map(|id| request(id, WRITE)) {
            (0..DEATHS_TO_SUSPECT).for_each(|_| assert_eq!(blame.count(&[slow, bad], false), None));
            assert_eq!([(); 2].map(|()| blame.count(&[bad], false)), [None, Some(bad)]);
        }
    }

    #[test]
    fn a_slow_request_outlasts_more_kills_than_crashes() {
        let (mut blame, slow) = (Blame::default(), [request(2, WRITE)]);
        (1..KILLS_TO_FAIL).for_each(|_| assert_eq!(blame.count(&slow, true), None));
        assert_eq!(blame.count(&slow, true), Some(slow[0]));
    }
}
