//! Every state that the model went through, and what a power cut may leave of them.
//!
//! The metadata must be that of one state: none before the last that a sync covered, and none after
//! the change that was under way. A file's data is not ordered like that, so each byte may be from
//! any state since the file was last synced.

use std::collections::BTreeSet;
use std::sync::Arc;

use wappa::{Features, FileType, Ino};

use super::bytes::{Bytes, PAGE, between};
use super::survey::Survey;
use super::tree::{Node, Tree, difference};
use super::{Verdict, volume::Volume};

/// What a call has declared durable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Nothing,
    /// An inode's contents and size.
    Data(Ino),
    /// All of an inode.
    Inode(Ino),
    Everything,
}

struct State {
    tree: Tree,
    /// How many events the disk had recorded when this state was reached.
    position: usize,
    durability: Durability,
}

pub struct History(Vec<State>);

impl History {
    /// A history that starts with a durable `tree`.
    pub fn new(tree: &Tree) -> History {
        History(vec![State { tree: tree.clone(), position: 0, durability: Durability::Everything }])
    }

    pub fn push(&mut self, tree: &Tree, position: usize, durability: Durability) {
        self.0.push(State { tree: tree.clone(), position, durability });
    }

    /// Judges a volume that was recovered from a power cut after `position` events, and returns
    /// its model. With `eager_zeros`, a truncate's zeros may show although the truncate does not.
    pub fn judge(
        &self,
        volume: &Volume,
        root: Ino,
        position: usize,
        eager_zeros: bool,
    ) -> Verdict<Tree> {
        let done = self.0.partition_point(|state| state.position <= position);
        let possible = &self.0[..self.0.len().min(done + 1)];
        let floor = (0..done).map(|index| self.covered_by(index)).max().unwrap_or(0);
        let survey = volume.survey(root)?;
        let fits = |index: &usize| expect_names(&possible[*index].tree, &survey).is_ok();
        let Some(newest) = (floor..possible.len()).rfind(fits) else {
            ensure!(!(0..floor).any(|index| fits(&index)), "changes that were synced are lost");
            let oldest = expect_names(&possible[floor].tree, &survey).err().unwrap_or_default();
            bail!("the metadata is no prefix of what happened; against the synced state: {oldest}");
        };
        let oldest = (floor..=newest).find(fits).unwrap_or(newest);
        // A change of size may take several commits, so the next state's counts too.
        let sizing = &possible[oldest..possible.len().min(newest + 2)];

        let mut tree = possible[newest].tree.clone();
        tree.nodes.retain(|ino, _| survey.inodes.contains_key(ino));
        for (ino, node) in tree.nodes.clone() {
            if node.meta.file_type() != FileType::Regular {
                continue;
            }
            let covers = |state: &State| match state.durability {
                Durability::Data(synced) | Durability::Inode(synced) => synced == ino,
                durability => durability == Durability::Everything,
            };
            let synced = self.0[..done].iter().rposition(covers).unwrap_or(0);
            let mut versions: Vec<_> = lives(&possible[synced..], &node).map(|n| &n.data).collect();
            versions.dedup_by(|a, b| Arc::ptr_eq(a, b));
            let found = volume.contents(ino, versions.iter().flat_map(|v| v.pages()).collect())?;
            let sizes: BTreeSet<_> = lives(sizing, &node).map(|node| node.meta.attr.size).collect();
            let (size, id) = (found.size(), node.id);
            let plausible = sizes.first() <= Some(&size) && Some(&size) <= sizes.last();
            ensure!(plausible, "{id:?} has {size} bytes, but had only these sizes: {sizes:?}");
            expect_mixture(&versions, &found, eager_zeros)
                .map_err(|why| format!("{id:?}: {why}"))?;
            if volume.offers(Features::COPY_ON_WRITE) {
                let torn = torn_block(&versions, &found, volume.config.block_bytes.into());
                ensure!(torn.is_none(), "{id:?}: the block at {} is torn", torn.unwrap_or(0));
            }
            tree.meta_mut(ino).attr.size = size;
            *tree.data_mut(ino) = found;
        }
        volume.forget_survey(&survey, root)?;
        Ok(tree)
    }

    /// The last state whose metadata the durability of state `index` covers.
    fn covered_by(&self, index: usize) -> usize {
        let (ino, data_only) = match self.0[index].durability {
            Durability::Nothing => return 0,
            Durability::Everything => return index,
            Durability::Data(ino) => (ino, true),
            Durability::Inode(ino) => (ino, false),
        };
        let Some(synced) = self.0[index].tree.nodes.get(&ino) else { return 0 };
        let same = |node: &Node| {
            let (then, now) = (&node.meta, &synced.meta);
            let data_same = then.attr.size == now.attr.size && then.entries == now.entries;
            node.id == synced.id && if data_only { data_same } else { then == now }
        };
        let differs = |state: &State| !state.tree.nodes.get(&ino).is_some_and(|node| same(node));
        // Nobody can ask for a file with no name after a power cut.
        let changed =
            self.0[..index].iter().rposition(differs).filter(|_| synced.meta.attr.nlink > 0);
        changed.map_or(0, |before| before + 1)
    }
}

/// What `node` was in each of the states in which it lived.
fn lives<'a>(states: &'a [State], node: &Node) -> impl Iterator<Item = &'a Arc<Node>> {
    let nodes = states.iter().filter_map(|state| state.tree.nodes.get(&node.meta.attr.ino));
    nodes.filter(|other| other.id == node.id)
}

/// Compares all that has a name, but for the sizes and contents of regular files.
pub fn expect_names(tree: &Tree, survey: &Survey) -> Verdict {
    for (ino, found) in &survey.inodes {
        tree.nodes
            .get(ino)
            .ok_or_else(|| format!("{ino:?} should not exist"))?
            .meta
            .expect(found)?;
    }
    match difference(&tree.private, &survey.private) {
        Some(key) => bail!("the private item {key:#x} is wrong"),
        None => Ok(()),
    }
}

/// Checks that each byte of `found` is what the file held there in one of its `versions`, oldest
/// first. Where the file has grown, its zeros may show in place of the data that followed.
pub fn expect_mixture(versions: &[&Arc<Bytes>], found: &Bytes, eager_zeros: bool) -> Verdict {
    for index in found.pages() {
        let (page, start) = (found.page(index), index * PAGE);
        let len = PAGE.min(found.size() - start);
        let has_page = |v: &&Arc<Bytes>| v.size() >= start + len && v.page(index) == page;
        if versions.iter().any(has_page) {
            continue;
        }
        let pages: Vec<_> = versions.iter().map(|v| (v.size(), v.page(index))).collect();
        for (at, (offset, &byte)) in (start..start + len).zip(page).enumerate() {
            let held = pages.iter().any(|&(size, page)| size > offset && page[at] == byte);
            let grew = || {
                let mut later = pages.iter().skip_while(|&&(size, _)| size > offset).peekable();
                later.peek().is_some() && (eager_zeros || later.any(|&(size, _)| size > offset))
            };
            if !(held || byte == 0 && grew()) {
                let reaching = pages.iter().filter(|(size, _)| *size > offset);
                let mut expected: Vec<_> = reaching.map(|(_, page)| page[at]).collect();
                expected.dedup();
                bail!("byte {offset} is {byte:#04x}, and not one of {expected:02x?}");
            }
        }
    }
    Ok(())
}

/// The offset of a block of `found` that is not, as a whole, one of its `versions`.
fn torn_block(versions: &[&Arc<Bytes>], found: &Bytes, block_bytes: u64) -> Option<u64> {
    let offsets = |page: u64| (page * PAGE..(page + 1) * PAGE).step_by(block_bytes as usize);
    found.pages().flat_map(offsets).find(|&offset| {
        let span = between(offset, found.size().min(offset + block_bytes));
        let block = found.read(span);
        versions.iter().all(|version| version.read(span) != block)
    })
}
