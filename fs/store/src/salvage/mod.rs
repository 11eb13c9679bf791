//! Building a consistent store from whatever can be read from a damaged one.
//!
//! Damaged nodes are cut out. The leaves that were below a damaged branch are found again by their
//! own checksums, among the blocks that the space map has in use. The log is replayed as far as it
//! goes, and the space map and the counts of owners are rebuilt from the tree.
//!
//! All that happens in memory, and ends in one checkpoint which overwrites nothing that was read.
//! So an interrupted salvage finds the same when it is run again.

mod leaves;

use alloc::{sync::Arc, vec::Vec};

use wappa::{Context, Errno, Failure, Mount, Report};
use zerocopy::FromZeros;

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::log::Replay;
use crate::shares::{Count, Tally};
use crate::space::Need;
use crate::space::map::Basis;
use crate::superblock::{self, Schema, Stale};
use crate::transaction::SpaceChange;
use crate::tree::{Bounds, Root, Step, Trees};
use crate::walk::{BlockSet, Visit, WalkEvent};
use crate::{Key, Run, Transaction, Tree, open};

/// Says which claimed blocks an item holds.
pub(crate) type RunOf<'a> = &'a dyn Fn(Key, &[u8]) -> Option<Run>;

struct Salvage<'a> {
    engine: Arc<Engine>,
    report: &'a mut Report,
    run_of: RunOf<'a>,
    /// The blocks that the new space map starts from.
    used: BlockSet,
    /// Those of them that are nodes below a mark. Unsharing one does not release it here.
    marked: Vec<Run>,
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
        lost.push(Step::first(Root::new_zeroed()));
    }
    let root = contents.as_ref().ok().map(|(root, contents)| (*root, contents.page()));
    let trees = Trees::create(&mut mount.pages.exclusive(), root)?;
    let engine = Engine::assemble(mount, schema, disk, superblock, trees, Basis::Nothing)?;

    engine.shares.stop_counting();
    let (used, marked) = Default::default();
    let mut salvage = Salvage { engine, report, run_of, used, marked };
    let data = salvage.cut_out_damage(&mut lost)?;
    if !lost.is_empty() {
        salvage.search(&lost, &data)?;
    }
    if let Err(error) = salvage.engine.replay(Replay::ItemsOnly) {
        let damage = as_damage(error)?;
        salvage.report.mended(format_args!("{damage}; the changes from there on are lost"));
    }
    salvage.drop_impossible_items()?;
    salvage.count_owners()?;
    salvage.claim_all()?;
    Ok(salvage.engine.start_writing(cx, found.stale)?)
}

/// A lack of memory says nothing about the volume, so nothing may be given up for it.
fn as_damage(error: Error) -> Result<Error> {
    if error.errno == Errno::ENOMEM { Err(Errno::ENOMEM.into()) } else { Ok(error) }
}

impl Salvage<'_> {
    /// Adds to `lost` the branches whose leaves may still be found, and returns the blocks that are data.
    fn cut_out_damage(&mut self, lost: &mut Vec<Step>) -> Result<BlockSet> {
        let (mut damaged, mut data) = (Vec::new(), BlockSet::default());
        let mut nodes = Vec::new();
        self.engine.walk(&mut |event| match event {
            WalkEvent::Node(step, visit) => {
                nodes.extend((visit == Visit::First).then_some((step.child, step.keyspace)));
            }
            WalkEvent::Item { key, value, .. } => {
                (self.run_of)(key, value)
                    .filter(|&run| self.engine.layout().holds(run))
                    .map(|run| data.add(run));
            }
            WalkEvent::Damage(step, damage) => {
                nodes.pop_if(|(node, _)| node.is_same_node(step.child));
                damaged.push((*step, damage));
            }
        })?;
        for (node, keyspace) in nodes.into_iter().filter(|(node, _)| node.is_on_disk()) {
            if !self.used.add(node.run()) {
                return Err(Error::damage(node.block(), "it is in the tree twice"));
            }
            self.marked.extend(keyspace.map(|_| node.run()));
        }
        for (step, damage) in damaged {
            let Bounds { low, high } = step.bounds;
            if step.level == 0 {
                let high = high.unwrap_or(Key::MAX);
                self.report.mended(format_args!("{damage}; items {low:?} to {high:?} are lost"));
            } else {
                self.report.mended(format_args!("{damage}; it was a branch"));
                lost.push(step);
            }
            self.engine.replace_damaged(low)?;
        }
        Ok(data)
    }

    /// Drops the old counts, and the items whose blocks cannot be theirs.
    fn drop_impossible_items(&mut self) -> Result<()> {
        let (engine, mut impossible, mut outdated) = (&self.engine, Vec::new(), Vec::new());
        let shares = engine.shares_object();
        engine.walk(&mut |event| match event {
            WalkEvent::Item { key, .. } if shares.is_some_and(|it| it.keys().contains(&key)) => {
                outdated.push(key);
            }
            WalkEvent::Item { key, value, .. } => {
                let is_impossible =
                    |&run: &Run| !engine.layout().holds(run) || self.used.has_any(run);
                match (self.run_of)(key, value) {
                    Some(run) if is_impossible(&run) => impossible.push(key),
                    Some(run) if shares.is_none() => _ = self.used.add(run),
                    _ => {}
                }
            }
            WalkEvent::Damage(_, error) => error.log(),
            WalkEvent::Node(..) => {}
        })?;
        for key in outdated {
            self.delete(key)?;
        }
        for key in impossible {
            self.report
                .mended(format_args!("item {key:?} had blocks that are not its own, and is lost"));
            self.delete(key)?;
        }
        Ok(())
    }

    /// Adds the items' blocks to `used`, and counts the owners of those and of the marked nodes.
    fn count_owners(&mut self) -> Result<()> {
        let Some(shares) = self.engine.shares_object() else { return Ok(()) };
        if !self.marked.is_empty() {
            self.engine.put_anchor(None, Need::Recovery)?;
        }
        let (mut owners, mut kept) = (Tally::default(), BlockSet::default());
        self.engine.walk(&mut |event| match event {
            WalkEvent::Node(step, visit) if step.keyspace.is_some() && visit != Visit::Below => {
                kept.add(step.child.run());
                owners.add(step.child.run(), 1);
            }
            WalkEvent::Item { key, value, is_owner: true } => {
                (self.run_of)(key, value).inspect(|&run| owners.add(run, 1));
            }
            _ => {}
        })?;
        for &run in self.marked.iter().filter(|&&run| !kept.has_any(run)) {
            let mut transaction = Transaction::new(Need::Recovery);
            transaction.release(run);
            self.apply(&transaction)?;
        }
        for (run, owners) in owners.runs() {
            self.used.insert(run);
            if owners > 1 {
                let mut transaction = Transaction::new(Need::Recovery);
                shares.put_count(&mut transaction, Count { run, owners: owners as u32 });
                self.apply(&transaction)?;
            }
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
