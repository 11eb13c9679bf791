//! Virtual time, and the weights that set its pace.

use core::cmp::Ordering;
use core::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use wappa_sched::Task;

/// A task's weight with ten more binary digits, since a group's is divided among its tasks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Weight(u32);

impl Weight {
    pub const NORMAL: Self = Self::of(Task::NORMAL_WEIGHT);
    pub const MAX: Self = Self(u32::MAX);
    const MIN: u64 = 64;

    pub const fn of(task_weight: u32) -> Self {
        Self(task_weight << 10)
    }

    pub fn get(self) -> u64 {
        self.0.into()
    }

    /// A fraction of it, which is never more than the whole.
    pub fn part(self, numerator: u64, denominator: u64) -> Self {
        let part = self.get().saturating_mul(numerator) / denominator.max(numerator).max(1);
        Self(part.max(Self::MIN) as u32)
    }
}

/// Nanoseconds of CPU time, as a task of normal weight would count them.
///
/// The lightest task makes it wrap round within two weeks, so only differences have a meaning.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualTime(pub u64);

impl VirtualTime {
    /// What this becomes when a task of `weight` runs for `ran_ns`.
    pub fn after(self, ran_ns: u64, weight: Weight) -> Self {
        let scaled_ns = ran_ns.saturating_mul(Weight::NORMAL.get()) / weight.get();
        Self(self.0.wrapping_add(scaled_ns))
    }

    /// The virtual time in which tasks with this sum of weights run for `ran_ns` together.
    pub fn span(ran_ns: u64, total_weight: u64) -> i64 {
        (ran_ns * Weight::NORMAL.get() / total_weight.max(1)).cast_signed()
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
        let after = before.after(10, Weight::NORMAL.part(1, 2));
        assert!(before < after);
        assert_eq!([after - before, before - after], [20, -20]);
    }
}
