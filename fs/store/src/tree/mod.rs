//! The B+trees in memory, and the way down them.
//!
//! Branches are stable pages and leaves are latched ones. So any thread with a shared view can find
//! a leaf and change it, and only the exclusive view changes a tree's shape.
//!
//! Each checkpoint starts a new *epoch*. A node of the durable tree is in one of four states:
//!
//! | State    | Reference holds | Node's epoch | To change it                     |
//! |----------|-----------------|--------------|----------------------------------|
//! | absent   | a block         |              | load it                          |
//! | clean    | block and page  | older        | release the block                |
//! | frozen   | a page          | older        | copy it: a checkpoint writes it  |
//! | writable | a page          | the present  | change it in place               |
//!
//! The parent of a writable node is writable, and that of a frozen one is not clean. A root is
//! never absent. The scratch tree's nodes are writable for ever. A node below a [marked](relink)
//! reference is absent or clean.

mod batch;
mod edit;
mod evict;
mod node;
mod relink;

pub(crate) use batch::NodeBatch;
pub(crate) use edit::Editor;
pub(crate) use node::{CAPACITY, Child, MAX_CHILDREN, Node, SLOT_BYTES};
pub(crate) use relink::{Obstacle, Relink};

use serde::{Deserialize, Serialize};
use wappa::Result;
use wappa::pages::{Exclusive, Kind, Page, PageId, View};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{Key, Keyspace, Tree};

/// The highest root that a volume may have; 32 TiB of nodes need six levels.
pub(crate) const MAX_ROOT_LEVEL: usize = 8;
const SCRATCH_EPOCH: u64 = u64::MAX;

/// The keys from `low` up to, but not including, `high`.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub low: Key,
    pub high: Option<Key>,
}

impl Bounds {
    pub const ALL: Bounds = Bounds { low: Key::MIN, high: None };

    pub fn contains(self, key: Key) -> bool {
        self.low <= key && self.high.is_none_or(|high| key < high)
    }

    /// The keyspace that has all these keys, if one does.
    pub fn keyspace(self) -> Option<Keyspace> {
        let keyspace = Keyspace::of(self.low.object());
        self.high.filter(|&high| high <= keyspace.keys().end).map(|_| keyspace)
    }

    /// The part that a branch with these bounds gives to one child.
    #[inline]
    pub fn of_child(self, branch: &Node, index: usize) -> Bounds {
        let low = if index == 0 { self.low } else { branch.key(index) };
        let high = if index + 1 < branch.len() { Some(branch.key(index + 1)) } else { self.high };
        Bounds { low, high }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Root {
    pub child: Child,
    pub level: U32,
}

/// The trees' roots and shared state. The counts are of the durable tree's nodes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct TreeHeader {
    pub roots: [Root; 2],
    pub epoch: U64,
    pub clean: U32,
    pub frozen: U32,
    pub writable: U32,
    /// The hand of the eviction clock: the key at which the next sweep starts.
    hand: U128,
    unused: [u8; 52],
}

impl TreeHeader {
    #[inline]
    pub fn of(page: &Page) -> &TreeHeader {
        let headers: &[TreeHeader; 32] = zerocopy::transmute_ref!(page);
        &headers[0]
    }

    pub fn of_mut(page: &mut Page) -> &mut TreeHeader {
        let headers: &mut [TreeHeader; 32] = zerocopy::transmute_mut!(page);
        &mut headers[0]
    }

    pub fn cached(&self) -> usize {
        (self.clean + self.frozen + self.writable).get() as usize
    }
}

/// A node on the way to a key.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub child: Child,
    pub level: usize,
    pub bounds: Bounds,
    /// The branch that refers to it, and the index there.
    pub parent: Option<(PageId, usize)>,
    /// What the highest marked reference on the way says.
    pub keyspace: Option<Keyspace>,
}

impl Step {
    pub fn first(root: Root) -> Step {
        let level = root.level.get() as usize;
        Step { child: root.child, level, bounds: Bounds::ALL, parent: None, keyspace: None }
    }

    /// The step to a child of this step's node, which is `branch` in `page`.
    #[inline]
    fn down(self, page: PageId, branch: &Node, index: usize) -> Step {
        let (child, bounds) = (branch.child(index), self.bounds.of_child(branch, index));
        let (parent, keyspace) = (Some((page, index)), self.keyspace.or(child.keyspace()));
        Step { child, level: self.level - 1, bounds, parent, keyspace }
    }
}

/// Both trees, by the page of their [`TreeHeader`].
#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub(crate) struct Trees(pub PageId);

pub(crate) fn page_kind(level: usize) -> Kind {
    if level == 0 { Kind::Latched } else { Kind::Stable }
}

impl Trees {
    /// Makes an empty scratch tree, and a durable tree from `root` or else an empty one.
    pub fn create(view: &mut Exclusive, root: Option<(Root, &Page)>) -> Result<Trees> {
        view.reserve(3)?;
        let mut header = TreeHeader::new_zeroed();
        header.epoch = 1.into();
        let mut empty = |epoch| {
            let page = view.alloc(Kind::Latched);
            Node::of_mut(view.page_mut(page)).reset(0, epoch);
            Root { child: Child::dirty(page), level: U32::ZERO }
        };
        header.roots[Tree::Scratch as usize] = empty(SCRATCH_EPOCH);
        header.roots[Tree::Durable as usize] = if let Some((mut root, contents)) = root {
            let page = view.alloc(page_kind(root.level.get() as usize));
            view.page_mut(page).copy_from_slice(contents);
            root.child.page = page.get().into();
            header.clean += 1;
            root
        } else {
            header.writable += 1;
            empty(header.epoch.get())
        };
        let page = view.alloc(Kind::Stable);
        *TreeHeader::of_mut(view.page_mut(page)) = header;
        Ok(Trees(page))
    }

    pub fn header(self, view: &View) -> TreeHeader {
        *TreeHeader::of(&view.read(self.0))
    }

    pub fn header_mut<'a>(self, view: &'a mut Exclusive) -> &'a mut TreeHeader {
        TreeHeader::of_mut(view.page_mut(self.0))
    }

    #[inline(always)]
    pub fn epoch(self, view: &View) -> u64 {
        TreeHeader::of(&view.read(self.0)).epoch.get()
    }

    #[inline(always)]
    pub fn root(self, view: &View, tree: Tree) -> Root {
        TreeHeader::of(&view.read(self.0)).roots[tree as usize]
    }

    pub fn is_empty(self, view: &View, tree: Tree) -> bool {
        let root = self.root(view, tree).child.resident();
        root.is_some_and(|page| Node::of(&view.read(page)).len() == 0)
    }

    /// The leaf for `key`, unless a node on the way is absent.
    #[inline]
    pub fn leaf(self, view: &View, tree: Tree, key: Key) -> Option<PageId> {
        let Root { mut child, level } = self.root(view, tree);
        for _ in 0..level.get() {
            let page = view.read(child.resident()?);
            let branch = Node::of(&page);
            child = branch.child(branch.route(key));
        }
        child.resident()
    }

    /// Goes towards `key`, calling `visit` with each node. It ends at the leaf or at an absent
    /// node.
    pub fn descend(self, view: &View, tree: Tree, key: Key, mut visit: impl FnMut(&Step)) -> Step {
        let mut step = Step::first(self.root(view, tree));
        loop {
            visit(&step);
            let Some(id) = step.child.resident().filter(|_| step.level > 0) else { return step };
            let page = view.read(id);
            let branch = Node::of(&page);
            step = step.down(id, branch, branch.route(key));
        }
    }
}
