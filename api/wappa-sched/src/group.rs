//! Groups of tasks, which are the cgroups that have the CPU controller.

use serde::{Deserialize, Serialize};

/// Identifies a group while it exists. Ids are small, and are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct GroupId(pub u32);

impl GroupId {
    /// The top of the hierarchy, which has no settings.
    pub const ROOT: GroupId = GroupId(0);
}

/// A group's settings. They can change at any time, and no event tells of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// The group above it.
    pub parent: GroupId,
    /// Its weight among the parent's tasks and groups, on the scale of
    /// [`Task::weight`](crate::Task::weight). A `cpu.weight` of 100 is 1024, and `cpu.idle` is 3.
    pub weight: u32,
    /// Its `cpu.max`. The host enforces that, by putting the group's tasks to sleep.
    pub limit: Option<Limit>,
}

/// The most CPU time that the tasks in and below a group may have together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limit {
    /// The CPU time in each period.
    pub quota_ns: u64,
    /// The length of a period.
    pub period_ns: u64,
}
