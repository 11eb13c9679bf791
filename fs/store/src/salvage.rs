//! Building a consistent store from whatever can be read from a damaged one.
//!
//! Damaged nodes are cut out. The leaves that were below a damaged branch are found again by their
//! own checksums, among the blocks that the space map has in use. The log is replayed as far as it
//! goes, and the space map is rebuilt from the items.
//!
//! All that happens in memory, and ends in one checkpoint which overwrites nothing that was read.
//! So an interrupted salvage finds the same when it is run again.

use alloc::{sync::Arc, vec::Vec};

use wappa::{Context, Errno, Failure, Mount, Report};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::BLOCK_BYTES;
use crate::log::Replay;
use crate::memory::Buffer;
use crate::numbers::BlockNumber;
use crate::shares::{Count, SharesObject, Tally};
use crate::space::map::{Basis, Part};
use crate::space::{MapEntry, Need};
use crate::superblock::{self, Schema, Stale};
use crate::transaction::SpaceChange;
use crate::tree::{Bounds, Node, Trees};
use crate::walk::{self, BlockSet, WalkEvent};
use crate::{Key, Run, Transaction, Tree, open};

/// How many blocks the search for leaves reads at once.
const SEARCH_BLOCKS: usize = 256;

/// Says which claimed blocks an item holds.
pub(crate) type RunOf<'a> = &'a dyn Fn(Key, &[u8]) -> Option<Run>;

struct Salvage<'a> {
    engine: Arc<Engine>,
    report: &'a mut Report,
    run_of: RunOf<'a>,
    /// The blocks that the new space map starts from.
    used: BlockSet,
}

pub(crate) fn salvage(
    cx: &Context,
    mount: &Mount,
    schema: &Schema,
    report: &mut Report,
    run_of: RunOf,
) -> Result<(), Failure> {
    let disk = open::disk(mount)?;
    let found = superblock::find_any(&disk, schema)?;
    found.superblock.check_writable(schema)?;
    if let Some(Stale { block, is_damaged: true }) = found.stale {
        report.mended(format_args!("the superblock in block {block} was restored from its copy"));
    }
    let (superblock, mut lost) = (found.superblock, Vec::new());
    let contents = open::read_root(&disk, &superblock);
    if let Err(error) = contents {
        let damage = as_damage(error)?;
        report.mended(format_args!("{damage}; it was the root"));
        lost.push(Bounds::ALL);
    }
    let root = contents.as_ref().ok().map(|(root, contents)| (*root, contents.page()));
    let trees = Trees::create(&mut mount.pages.exclusive(), root)?;
    let engine = Engine::assemble(mount, disk, superblock, trees, Basis::Nothing)?;

    let mut salvage = Salvage { engine, report, run_of, used: BlockSet::default() };
    let data = salvage.cut_out_damage(&mut lost)?;
    if !lost.is_empty() {
        salvage.search(&lost, &data)?;
    }
    if let Err(error) = salvage.engine.replay(Replay::ItemsOnly) {
        let damage = as_damage(error)?;
        salvage.report.mended(format_args!("{damage}; the changes from there on are lost"));
    }
    salvage.account_for_items(schema)?;
    salvage.claim_all()?;
    Ok(salvage.engine.start_writing(cx, found.stale)?)
}

/// A lack of memory says nothing about the volume, so nothing may be given up for it.
fn as_damage(error: Error) -> Result<Error> {
    if error.errno == Errno::ENOMEM { Err(Errno::ENOMEM.into()) } else { Ok(error) }
}

impl Salvage<'_> {
    /// Adds to `lost` the keys that may still be found, and returns the blocks that are data.
    fn cut_out_damage(&mut self, lost: &mut Vec<Bounds>) -> Result<BlockSet> {
        let (mut damaged, mut data) = (Vec::new(), BlockSet::default());
        let mut nodes = Vec::new();
        self.engine.walk(&mut |event| match event {
            WalkEvent::Node(step) => nodes.push(step.child.block),
            WalkEvent::Item(key, value) => {
                (self.run_of)(key, value)
                    .filter(|&run| self.engine.layout().holds(run))
                    .map(|run| data.add(run));
            }
            WalkEvent::Damage(step, damage) => {
                nodes.pop();
                damaged.push((*step, damage));
            }
        })?;
        for block in nodes.into_iter().filter(|&block| block != BlockNumber::NONE) {
            if !self.used.add(Run::at(block, 1)) {
                return Err(Error::damage(block, "it is in the tree twice"));
            }
        }
        for (step, damage) in damaged {
            let Bounds { low, high } = step.bounds;
            if step.level == 0 {
                let high = high.unwrap_or(Key::MAX);
                self.report.mended(format_args!("{damage}; items {low:?} to {high:?} are lost"));
            } else {
                self.report.mended(format_args!("{damage}; it was a branch"));
                lost.push(step.bounds);
            }
            self.engine.replace_damaged(low)?;
        }
        Ok(data)
    }

    /// Puts back the items of the leaves that belong in `lost`.
    fn search(&mut self, lost: &[Bounds], data: &BlockSet) -> Result<()> {
        let (engine, mut candidates) = (self.engine.clone(), Vec::new());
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

        let (mut buffer, mut found) = (Buffer::zeroed(SEARCH_BLOCKS)?, 0);
        for run in candidates {
            let buffer = &mut buffer[..run.len as usize * BLOCK_BYTES];
            let all_read = engine.disk.read(run.first(), buffer).is_ok();
            for (block, page) in run.blocks().zip(buffer.as_chunks_mut().0) {
                if !all_read && engine.disk.read(block, page).map_err(Error::log).is_err() {
                    continue;
                }
                let node = Node::of_mut(page);
                // A younger leaf was written by a salvage that was interrupted.
                let is_current = node
                    .unseal(*engine.seed)
                    .is_some_and(|seal| seal.is_from_no_later_than(generation));
                if is_current
                    && lost.iter().any(|&bounds| node.verify(0, bounds, engine.layout()).is_ok())
                {
                    self.adopt(block, node)?;
                    found += 1;
                }
            }
        }
        self.report.mended(format_args!("{found} leaves were found again below the damage"));
        Ok(())
    }

    fn adopt(&mut self, block: BlockNumber, leaf: &Node) -> Result<()> {
        let mut transaction = Transaction::new(Need::Recovery);
        (0..leaf.len())
            .for_each(|slot| transaction.put(Tree::Durable, leaf.key(slot), leaf.value(slot)));
        self.used.add(Run::at(block, 1));
        transaction.release(Run::at(block, 1));
        self.apply(&transaction)
    }

    /// Adds the items' blocks to `used`, counts their owners anew, and drops the items whose blocks
    /// cannot be theirs.
    fn account_for_items(&mut self, schema: &Schema) -> Result<()> {
        let shares = schema.shares_object.map(SharesObject).filter(|_| self.engine.can_share());
        let (mut impossible, mut outdated, mut owners) = (Vec::new(), Vec::new(), Tally::default());
        self.engine.walk(&mut |event| match event {
            WalkEvent::Item(key, _) if shares.is_some_and(|it| it.keys().contains(&key)) => {
                outdated.push(key);
            }
            WalkEvent::Item(key, value) => match (self.run_of)(key, value) {
                Some(run) if !self.engine.layout().holds(run) || self.used.has_any(run) => {
                    impossible.push(key);
                }
                Some(run) if shares.is_some() => owners.add(run, 1),
                Some(run) => _ = self.used.add(run),
                None => {}
            },
            WalkEvent::Damage(_, error) => error.log(),
            WalkEvent::Node(_) => {}
        })?;
        for key in outdated {
            self.delete(key)?;
        }
        for (run, owners) in owners.runs() {
            self.used.add(run);
            if let Some(shares) = shares.filter(|_| owners > 1) {
                let mut transaction = Transaction::new(Need::Recovery);
                shares.put_count(&mut transaction, Count { run, owners: owners as u32 });
                self.apply(&transaction)?;
            }
        }
        for key in impossible {
            self.report
                .mended(format_args!("item {key:?} had blocks that are not its own, and is lost"));
            self.delete(key)?;
        }
        Ok(())
    }

    fn delete(&self, key: Key) -> Result<()> {
        let mut transaction = Transaction::new(Need::Recovery);
        transaction.delete(Tree::Durable, key);
        self.apply(&transaction)
    }

    fn claim_all(&self) -> Result<()> {
        let engine = &self.engine;
        for run in self.used.runs() {
            engine.place_exactly(run)?;
            let mut view = engine.pages.exclusive();
            let mut pending = engine.pending.lock();
            pending.make_room_for_space_changes(&mut view, 1)?;
            pending.add_space_change(&view, SpaceChange::Claim(run));
        }
        if engine.space.lock().is_overcommitted() { Err(Errno::ENOSPC.into()) } else { Ok(()) }
    }

    /// Applies a change without giving it a number, since the log may still need that number.
    fn apply(&self, transaction: &Transaction) -> Result<()> {
        let sequence = self.engine.pending.lock().sequence;
        self.engine.apply(None, transaction)?;
        self.engine.pending.lock().continue_after(sequence);
        Ok(())
    }
}
