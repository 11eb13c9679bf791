//! Checking a whole store: every node, and the space map against the blocks in use.

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::ControlFlow::Continue;

use wappa::pages::Page;
use wappa::{Report, Result};

use crate::engine::Engine;
use crate::layout::{BLOCK_BYTES, Layout};
use crate::numbers::BlockNumber;
use crate::shares::{Count, Item, Tally};
use crate::space::map::{self, Part};
use crate::transaction::SpaceChange;
use crate::tree::Step;
use crate::walk::{BlockSet, Visit, WalkEvent};
use crate::{Key, Run, Tree};

/// A check under way.
pub struct Audit<'a> {
    /// Where problems go.
    pub report: &'a mut Report,
    layout: Layout,
    /// The blocks that someone was seen to use.
    seen: BlockSet,
    /// The counts of owners, by their last blocks.
    counts: BTreeMap<u64, Count>,
    /// The owners that shared blocks were seen to have, less those that are counted.
    surplus: Tally,
    /// Whether the present item was counted as an owner already, in another keyspace.
    is_repeated: bool,
}

impl Audit<'_> {
    /// Notes that the item under `key` holds claimed blocks.
    pub fn uses(&mut self, key: Key, run: Run) {
        let (start, len) = (run.start, run.len);
        if !self.layout.holds(run) {
            self.report
                .problem(format_args!("item {key:?} has {len} impossible blocks at {start}"));
            return;
        }
        if !self.is_repeated && !self.add_owner(run) {
            self.report
                .problem(format_args!("item {key:?} shares some of {len} blocks at {start}"));
        }
    }

    /// Returns false if some of the blocks have another owner, and no count.
    fn add_owner(&mut self, run: Run) -> bool {
        let mut is_right = true;
        for (part, count) in Count::split(&self.counts, run) {
            match count {
                Some(_) => self.surplus.add(part, 1),
                None => is_right &= self.seen.add(part),
            }
        }
        is_right
    }

    fn visit_node(&mut self, step: &Step) {
        let (block, run) = (step.child.block(), step.child.run());
        let is_counted = Count::split(&self.counts, run).any(|(_, count)| count.is_some());
        if !self.add_owner(run) || is_counted && step.keyspace.is_none() {
            self.report.problem(format_args!("the node in block {block} shares it"));
        }
    }

    /// Checks one of the store's own items. All counts are known already.
    fn visit_own(&mut self, key: Key, value: &[u8]) {
        match Item::decode(self.layout, key, value) {
            Some(Item::Count(count)) => {
                self.surplus.add(count.run, -i64::from(count.owners));
                if !self.seen.add(count.run) {
                    self.report.problem(format_args!("item {key:?} counts blocks that are taken"));
                }
            }
            Some(Item::Anchor | Item::Allowance(..)) => {}
            Some(Item::Deferred(run)) => self.uses(key, run),
            None => self.report.problem(format_args!("item {key:?} is malformed")),
        }
    }

    /// How many blocks have been accounted for.
    pub fn blocks_seen(&self) -> u64 {
        self.seen.count
    }

    fn compare(&mut self, group: u64, recorded: &Page) {
        let seen = self.seen.group(group).unwrap_or(&[0; BLOCK_BYTES]);
        let differences = [
            ("in use but recorded as free", seen, recorded),
            ("recorded as in use but unused", recorded, seen),
        ];
        for (what, more, fewer) in differences {
            let extra = || more.iter().zip(fewer).map(|(more, fewer)| more & !fewer);
            if let Some((index, byte)) = (0..).zip(extra()).find(|(_, byte)| *byte != 0) {
                let first =
                    BlockNumber::in_group(group, index * 8 + byte.trailing_zeros() as usize);
                let count: u32 = extra().map(u8::count_ones).sum();
                self.report.problem(format_args!("{count} blocks from {first} on are {what}"));
            }
        }
    }
}

impl Engine {
    pub fn audit(
        &self,
        report: &mut Report,
        visit: &mut dyn FnMut(&mut Audit, Key, &[u8]),
    ) -> Result<()> {
        let (seen, counts, surplus, is_repeated) = Default::default();
        let mut audit = Audit { report, layout: self.layout(), seen, counts, surplus, is_repeated };
        let shares = self.shares_object();
        if let Some(shares) = shares {
            // The walk reports any damage that ends this early.
            let _ = self.scan(Tree::Durable, shares.keys(), &mut |key, value| {
                if let Some(Item::Count(count)) = Item::decode(audit.layout, key, value) {
                    audit.counts.insert(count.last(), count);
                }
                Continue(())
            });
        }
        self.walk(&mut |event| match event {
            WalkEvent::Node(step, visit) if step.child.is_on_disk() && visit != Visit::Below => {
                audit.visit_node(step);
            }
            WalkEvent::Node(..) => {}
            WalkEvent::Item { key, value, is_owner } => {
                audit.is_repeated = !is_owner;
                match shares.is_some_and(|it| it.keys().contains(&key)) {
                    true => audit.visit_own(key, value),
                    false => visit(&mut audit, key, value),
                }
            }
            WalkEvent::Damage(_, damage) => audit.report.problem(format_args!("{damage}")),
        })?;
        for (Run { start, len }, _) in audit.surplus.runs() {
            audit
                .report
                .problem(format_args!("the owners of {len} blocks at {start} are miscounted"));
        }
        self.audit_space(&mut audit)
    }

    fn audit_space(&self, audit: &mut Audit) -> Result<()> {
        let space_changes = self.pending_space_changes();
        let entry = self.superblock.lock().map;
        let mut damages = Vec::new();
        let mut compare = |group, entry: map::MapEntry| {
            let own = &space_changes
                [space_changes.partition_point(|change| change.run().group() < group)..];
            let own = &own[..own.partition_point(|change| change.run().group() == group)];
            if !entry.is_blank() || !own.is_empty() || audit.seen.group(group).is_some() {
                let mut recorded = self.map().read(Part::Bitmap(group), entry)?;
                own.iter().try_for_each(|&change| map::apply(recorded.page_mut(), change))?;
                audit.compare(group, recorded.page());
            }
            Ok(())
        };
        self.map().for_each_group(entry, &mut compare, &mut damages);
        damages.iter().for_each(|damage| audit.report.problem(format_args!("{damage}")));
        Ok(())
    }

    /// The space changes since the checkpoint, sorted.
    fn pending_space_changes(&self) -> Vec<SpaceChange> {
        let view = self.pages.shared();
        let mut space_changes = self.all_pending(&view).copy_space_changes(&view);
        map::sort(&mut space_changes);
        space_changes.iter().collect()
    }
}
