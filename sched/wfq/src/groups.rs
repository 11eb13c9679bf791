//! Turns the weights of groups into weights of tasks, so that each CPU needs only one queue.
//!
//! A group's *load* is the sum of the weights of its runnable tasks and of its children that have a
//! load. Its *share* is its part of its parent's share, by weight, and a task gets its part of the
//! share in the same way. Each CPU samples its tasks every few ticks, adds them to the shared
//! [`Loads`], and keeps the results in its [`Shares`]. So a wake-up seldom takes a shared lock.

use alloc::collections::BTreeMap;

use wappa_sched::{Context, GroupId, SpinLock};

use crate::Wfq;
use crate::time::{VirtualTime, Weight};

pub const SAMPLE_PERIOD_NS: u64 = 16_000_000;
/// Ids are reused while they are being read, so a walk to the root could go round in a circle.
const MAX_DEPTH: usize = 64;

/// The groups that have a load, on all CPUs. Its lock is taken after a queue's.
#[derive(Default)]
pub struct Loads(BTreeMap<GroupId, Load>);

struct Load {
    total: u64,
    /// Where the group is counted, and as what. Its settings may have changed since.
    parent: GroupId,
    weight: u32,
}

impl Loads {
    /// Also brings what is counted for the group and those above it up to date with their settings.
    fn add(&mut self, cx: &Context<Wfq>, mut group: GroupId, mut change: i64) {
        for _ in 0..MAX_DEPTH {
            if group == GroupId::ROOT {
                return;
            }
            let settings = cx.group_settings(group);
            let parent = settings.map_or(GroupId::ROOT, |it| it.parent);
            let load = self.0.entry(group).or_insert(Load { total: 0, parent, weight: 0 });
            load.total = load.total.saturating_add_signed(change);
            let weight = settings.filter(|_| load.total > 0).map_or(0, |it| it.weight);
            change = i64::from(weight) - i64::from(load.weight);
            load.weight = weight;
            let (parent, is_empty) = (load.parent, load.total == 0);
            if is_empty {
                self.0.remove(&group);
            }
            group = parent;
        }
    }

    fn total(&self, group: GroupId) -> u64 {
        self.0.get(&group).map_or(0, |load| load.total)
    }

    /// The weight that all of a group's tasks have together, or would have if one woke.
    fn share(&self, cx: &Context<Wfq>, mut group: GroupId) -> Weight {
        let mut share = Weight::MAX;
        for _ in 0..MAX_DEPTH {
            let Some(settings) = cx.group_settings(group) else { break };
            let weight = u64::from(settings.weight);
            if settings.parent == GroupId::ROOT {
                return Weight::of(settings.weight).part(share.get(), Weight::MAX.get());
            }
            let uncounted = if self.total(group) == 0 { weight } else { 0 };
            share = share.part(weight, self.total(settings.parent) + uncounted);
            group = settings.parent;
        }
        Weight::NORMAL
    }
}

/// What one CPU knows of the groups that have run on it lately.
#[derive(Default)]
pub struct Shares {
    groups: BTreeMap<GroupId, Share>,
    /// Whether this CPU has added to any load.
    is_counted: bool,
}

struct Share {
    weight: Weight,
    /// The group's load, and this CPU's part of it.
    load: u64,
    own_load: u64,
    /// `own_load` as the sample in progress finds it.
    sampled: u64,
    read_at_ns: u64,
    /// The virtual runtime of the group as a whole on this CPU. A task that wakes starts near it.
    /// Otherwise a group could get more than its share by passing its work from task to task.
    vruntime: VirtualTime,
}

impl Share {
    fn new(vruntime: VirtualTime) -> Self {
        Self { weight: Weight::NORMAL, load: 0, own_load: 0, sampled: 0, read_at_ns: 0, vruntime }
    }

    fn read(&mut self, cx: &Context<Wfq>, loads: &Loads, group: GroupId) {
        (self.weight, self.load) = (loads.share(cx, group), loads.total(group));
        self.read_at_ns = cx.now_ns();
    }
}

impl Shares {
    /// The weight of a task in a group other than the root, and the group's virtual runtime here.
    #[inline(never)]
    pub fn admit(
        &mut self,
        cx: &Context<Wfq>,
        loads: &SpinLock<Loads>,
        (group, task_weight): (GroupId, u32),
        floor: VirtualTime,
    ) -> (Weight, VirtualTime) {
        let share = self.groups.entry(group).or_insert(Share::new(floor));
        if share.read_at_ns == 0 || cx.now_ns() > share.read_at_ns + 2 * SAMPLE_PERIOD_NS {
            share.read(cx, &loads.lock(), group);
        }
        share.vruntime = share.vruntime.max(floor);
        (share.weight.part(task_weight.into(), share.load), share.vruntime)
    }

    /// The weight of a task as of the last sample.
    pub fn weight(&self, (group, task_weight): (GroupId, u32)) -> Weight {
        let share = self.groups.get(&group);
        share.map_or(Weight::of(task_weight), |it| it.weight.part(task_weight.into(), it.load))
    }

    #[inline(never)]
    pub fn charge(&mut self, (group, task_weight): (GroupId, u32), ran_ns: u64) {
        if let Some(share) = self.groups.get_mut(&group) {
            let weight = share.weight.part(share.own_load.max(task_weight.into()), share.load);
            share.vruntime = share.vruntime.after(ran_ns, weight);
        }
    }

    pub fn is_counted(&self) -> bool {
        self.is_counted
    }

    /// Replaces this CPU's part of the loads with that of `tasks`. Returns whether any group is
    /// known here. A group whose virtual runtime is not past `floor` is forgotten once it has no task.
    #[inline(never)]
    pub fn sample(
        &mut self,
        cx: &Context<Wfq>,
        loads: &SpinLock<Loads>,
        tasks: impl Iterator<Item = (GroupId, u32)>,
        floor: VirtualTime,
    ) -> bool {
        self.is_counted = false;
        for (group, task_weight) in tasks.filter(|&(group, _)| group != GroupId::ROOT) {
            self.groups.entry(group).or_insert(Share::new(floor)).sampled += u64::from(task_weight);
            self.is_counted = true;
        }
        if self.groups.is_empty() {
            return false;
        }
        let mut loads = loads.lock();
        for (&group, share) in self.groups.iter_mut().filter(|it| it.1.sampled + it.1.own_load > 0)
        {
            loads.add(cx, group, share.sampled as i64 - share.own_load as i64);
            (share.own_load, share.sampled) = (share.sampled, 0);
        }
        self.groups.retain(|_, share| share.own_load > 0 || share.vruntime > floor);
        for (&group, share) in self.groups.iter_mut().filter(|it| it.1.own_load > 0) {
            share.read(cx, &loads, group);
            share.vruntime = share.vruntime.max(floor);
        }
        true
    }
}
