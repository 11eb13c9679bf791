//! Virtual time.

use core::cmp::Ordering;
use core::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use wappa_sched::Task;

/// Nanoseconds of CPU time, as a task of normal weight would count them.
///
/// The lightest task makes it wrap round within two years, so only differences have a meaning.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualTime(u64);

impl VirtualTime {
    /// What this becomes when a task of `weight` runs for `ran_ns`.
    pub fn after(self, ran_ns: u64, weight: u32) -> Self {
        let scaled_ns = ran_ns.saturating_mul(Task::NORMAL_WEIGHT.into()) / u64::from(weight);
        Self(self.0.wrapping_add(scaled_ns))
    }
}

impl Add<i64> for VirtualTime {
    type Output = Self;

    fn add(self, ns: i64) -> Self {
        Self(self.0.wrapping_add_signed(ns))
    }
}

impl Sub for VirtualTime {
    type Output = i64;

    fn sub(self, other: Self) -> i64 {
        self.0.wrapping_sub(other.0).cast_signed()
    }
}

impl Ord for VirtualTime {
    fn cmp(&self, other: &Self) -> Ordering {
        (*self - *other).cmp(&0)
    }
}

impl PartialOrd for VirtualTime {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_outlasts_the_wrap() {
        let before = VirtualTime(u64::MAX - 5);
        let after = before.after(10, Task::NORMAL_WEIGHT / 2);
        assert!(before < after);
        assert_eq!([after - before, before - after], [20, -20]);
    }
}
