//! Checking a whole store: every node, and the space map against who uses what.

use alloc::vec::Vec;

use wappa::pages::Page;
use wappa::{Report, Result};

use crate::engine::Engine;
use crate::layout::{BLOCK_BYTES, Layout};
use crate::numbers::BlockNumber;
use crate::space::map::{self, Part};
use crate::survey::{Blocks, Sight};
use crate::transaction::Grant;
use crate::{Key, Run};

/// A check under way.
pub struct Audit<'a> {
    /// Where problems go.
    pub report: &'a mut Report,
    layout: Layout,
    /// The blocks that someone was seen to use.
    seen: Blocks,
}

impl Audit<'_> {
    /// Notes that the item under `key` holds claimed blocks.
    pub fn uses(&mut self, key: Key, run: Run) {
        let (start, len) = (run.start, run.len);
        if !self.layout.holds(run) {
            self.report
                .problem(format_args!("item {key:?} has {len} impossible blocks at {start}"));
        } else if !self.seen.add(run) {
            self.report
                .problem(format_args!("item {key:?} shares some of {len} blocks at {start}"));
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
        let mut audit = Audit { report, layout: *self.layout, seen: Blocks::default() };
        self.survey(&mut |sight| match sight {
            Sight::Node(step) => {
                let block = step.child.block;
                if step.child.is_on_disk() && !audit.seen.add(Run::at(block, 1)) {
                    audit.report.problem(format_args!("the node in block {block} shares it"));
                }
            }
            Sight::Item(key, value) => visit(&mut audit, key, value),
            Sight::Damage(_, damage) => audit.report.problem(format_args!("{damage}")),
        })?;
        self.audit_space(&mut audit)
    }

    fn audit_space(&self, audit: &mut Audit) -> Result<()> {
        let grants = self.grants_so_far();
        let entry = self.superblock.lock().map;
        let mut damages = Vec::new();
        let mut compare = |group, entry: map::MapEntry| {
            let own = &grants[grants.partition_point(|grant| grant.run().group() < group)..];
            let own = &own[..own.partition_point(|grant| grant.run().group() == group)];
            if !entry.is_blank() || !own.is_empty() || audit.seen.group(group).is_some() {
                let mut recorded = self.map().read(Part::Bitmap(group), entry)?;
                own.iter().try_for_each(|&grant| map::apply(recorded.page_mut(), grant))?;
                audit.compare(group, recorded.page());
            }
            Ok(())
        };
        self.map().for_each_group(entry, &mut compare, &mut damages);
        damages.iter().for_each(|damage| audit.report.problem(format_args!("{damage}")));
        Ok(())
    }

    /// The grants since the checkpoint, sorted.
    fn grants_so_far(&self) -> Vec<Grant> {
        let view = self.pages.shared();
        let mut grants = self.gathered.lock().copy_grants(&view);
        map::sort(&mut grants);
        grants.iter().collect()
    }
}
