//! Finding the leaves that were below a damaged branch.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::ops::ControlFlow::Break;

use super::{Salvage, as_damage};
use crate::error::{Error, Result};
use crate::layout::BLOCK_BYTES;
use crate::memory::Buffer;
use crate::numbers::BlockNumber;
use crate::space::map::Part;
use crate::space::{MapEntry, Need};
use crate::tree::{Node, Step};
use crate::walk::{self, BlockSet, Visit, WalkEvent};
use crate::{Run, Transaction, Tree};

/// How many blocks the search reads at once.
const SEARCH_BLOCKS: usize = 256;

impl Salvage<'_> {
    /// Puts back the items of the leaves that belong in `lost`.
    pub(super) fn search(&mut self, lost: &[Step], data: &BlockSet) -> Result<()> {
        let (engine, mut candidates) = (self.engine.clone(), self.leaves_with_lost_owners()?);
        let (entry, generation) = {
            let superblock = engine.superblock.lock();
            (superblock.map, superblock.generation)
        };
        let mut list = |group, entry: MapEntry| {
            if entry.used() > 0 {
                let mut bitmap = engine.map().read(Part::Bitmap(group), entry)?;
                for known in [&self.used, data].into_iter().filter_map(|blocks| blocks.group(group))
                {
                    bitmap.iter_mut().zip(known).for_each(|(byte, known)| *byte &= !known);
                }
                candidates.extend(walk::runs(group, bitmap.page(), SEARCH_BLOCKS));
            }
            Ok(())
        };
        let mut damages = Vec::new();
        engine.map().for_each_group(entry, &mut list, &mut damages);
        for error in damages {
            let damage = as_damage(error)?;
            self.report.mended(format_args!("{damage}; leaves in its part of the volume are lost"));
        }

        let (mut buffer, mut found) = (Buffer::zeroed(SEARCH_BLOCKS)?, BTreeSet::new());
        for run in candidates {
            let buffer = &mut buffer[..run.len as usize * BLOCK_BYTES];
            let all_read = engine.disk.read(run.first(), buffer).is_ok();
            for (block, page) in run.blocks().zip(buffer.as_chunks_mut().0) {
                if !all_read && engine.disk.read(block, page).map_err(Error::log).is_err() {
                    continue;
                }
                let node = Node::of_mut(page);
                // A younger leaf was written by a salvage that was interrupted.
                let age = node.unseal(*engine.seed).and_then(|seal| seal.age(generation));
                found.extend(age.filter(|_| node.level() == 0).map(|age| (age, block)));
            }
        }
        let mut adopted = 0;
        for (_, block) in found {
            adopted += u64::from(self.adopt(block, lost)?);
        }
        self.report.mended(format_args!("{adopted} leaves were found again below the damage"));
        Ok(())
    }

    /// The leaves that can still be reached, below the nodes that have fewer owners than are counted.
    fn leaves_with_lost_owners(&self) -> Result<Vec<Run>> {
        let (mut owners, mut short_of_owners) = (BTreeMap::new(), BTreeSet::new());
        self.engine.walk(&mut |event| {
            if let WalkEvent::Node(step, Visit::First | Visit::Again) = event {
                *owners.entry(step.child.block()).or_insert(0) += 1;
            }
        })?;
        for (block, seen) in owners {
            if self.engine.owners(block).is_ok_and(|counted| counted > seen) {
                short_of_owners.insert(block);
            }
        }
        let (mut leaves, mut top) = (Vec::new(), None);
        self.engine.walk(&mut |event| {
            if let WalkEvent::Node(step, _) = event {
                let is_top = short_of_owners.contains(&step.child.block());
                top = top.filter(|&level| step.level < level).or(is_top.then_some(step.level));
                leaves.extend(top.filter(|_| step.level == 0).map(|_| step.child.run()));
            }
        })?;
        Ok(leaves)
    }

    /// Puts a leaf's items wherever they were lost, and returns whether that is anywhere.
    ///
    /// A shared leaf has the keys of the keyspace that wrote it, which may have a newer one by now.
    /// So the newest come first, and a leaf that overlaps one of those is left out.
    fn adopt(&mut self, block: BlockNumber, lost: &[Step]) -> Result<bool> {
        let (engine, mut is_adopted) = (self.engine.clone(), false);
        let is_one_node = lost.windows(2).all(|pair| pair[0].child.is_same_node(pair[1].child));
        for step in lost {
            let mut page = engine.disk.read_block(block)?;
            let leaf = Node::of_mut(page.page_mut());
            // With two damaged branches, a leaf could land in a keyspace that never had it.
            let keyspace = step.keyspace.or(step.bounds.keyspace()).filter(|_| is_one_node);
            keyspace.inspect(|&keyspace| leaf.move_into(keyspace));
            if leaf.verify(0, step.bounds, engine.layout()).is_err() {
                continue;
            }
            let (mut transaction, mut is_taken) = (Transaction::new(Need::Recovery), false);
            if let Some(last) = leaf.len().checked_sub(1) {
                engine.scan(Tree::Durable, leaf.key(0)..=leaf.key(last), &mut |_, _| {
                    is_taken = true;
                    Break(())
                })?;
            }
            for slot in (0..leaf.len()).filter(|_| !is_taken) {
                transaction.put(Tree::Durable, leaf.key(slot), leaf.value(slot));
            }
            if self.used.add(Run::at(block, 1)) {
                transaction.release(Run::at(block, 1));
            }
            self.apply(&transaction)?;
            is_adopted |= !is_taken;
        }
        Ok(is_adopted)
    }
}
