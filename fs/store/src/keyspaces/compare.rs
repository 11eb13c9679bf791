//! Finding where two keyspaces differ, without reading the nodes that they share.

use arrayvec::ArrayVec;
use wappa::Result;
use wappa::pages::{PageId, View};

use crate::engine::Engine;
use crate::numbers::BlockNumber;
use crate::tree::{MAX_ROOT_LEVEL, Node, Step};
use crate::{Key, Keyspace, Store, Tree};

/// What one look at both keyspaces finds.
enum Finding {
    EqualUntil(Key),
    Differs(Key),
    /// A node on the way to this key has to be loaded.
    Absent(Key),
}

impl Store {
    /// The first key from `first` on, in the keyspace of that, under which `other` does not have the
    /// same durable item. Items that change meanwhile may be found or not.
    pub fn next_difference(&self, first: Key, other: Keyspace) -> Result<Option<Key>> {
        let (engine, keys) = (&*self.engine, Keyspace::of(first.object()).keys());
        let (mut next, mut loads) = (first.max(keys.start), engine.loads());
        while next < keys.end {
            match engine.compare_at(next, other) {
                Finding::EqualUntil(end) => (next, loads) = (end, engine.loads()),
                Finding::Differs(key) => return Ok(Some(key)),
                Finding::Absent(key) => engine.load(key, &mut loads)?,
            }
        }
        Ok(None)
    }
}

impl Engine {
    #[inline(never)]
    fn compare_at(&self, key: Key, other: Keyspace) -> Finding {
        let (view, own) = (self.pages.shared(), Keyspace::of(key.object()));
        let mut path = ArrayVec::<(BlockNumber, Key), { MAX_ROOT_LEVEL + 2 }>::new();
        let ours = self.trees.descend(&view, Tree::Durable, key, |step| {
            // A neighbour's marked node may cover the key too.
            if step.keyspace == Some(own) {
                path.push((step.child.block(), own.bound(step.bounds.high, own)));
            }
        });
        let end_of_same = |step: &Step| {
            let is_same = |it: &&(BlockNumber, Key)| it.0 == step.child.block();
            path.iter().find(is_same).filter(|_| step.keyspace == Some(other)).map(|it| it.1)
        };
        let theirs = self
            .trees
            .find(&view, Tree::Durable, other.key(key), |step| end_of_same(step).is_some());
        let end = own.bound(theirs.bounds.high, other);
        if let Some(own_end) = end_of_same(&theirs) {
            return Finding::EqualUntil(end.min(own_end));
        }
        let end = end.min(own.bound(ours.bounds.high, own));
        match (ours.child.resident(), theirs.child.resident()) {
            (Some(a), Some(b)) => compare_leaves(&view, [a, b], key, end, other),
            // The lower of two absent nodes may yet turn up below the higher.
            (None, None) if theirs.level > ours.level => Finding::Absent(other.key(key)),
            (None, _) => Finding::Absent(key),
            (_, None) => Finding::Absent(other.key(key)),
        }
    }
}

/// Compares the items from `first` to `end`, for which these are the two leaves.
fn compare_leaves(
    view: &View,
    [a, b]: [PageId; 2],
    first: Key,
    end: Key,
    other: Keyspace,
) -> Finding {
    let own = Keyspace::of(first.object());
    // Latches are taken in the order of their pages, and each only once.
    let (low, high) = (view.read(a.min(b)), (a != b).then(|| view.read(a.max(b))));
    let leaf = |page| Node::of(high.as_ref().filter(|_| page != a.min(b)).unwrap_or(&low));
    let items = |page, keyspace: Keyspace| {
        let (leaf, end) = (leaf(page), keyspace.bound(Some(end), own));
        let start = leaf.search(keyspace.key(first)).unwrap_or_else(|index| index);
        let indices = (start..leaf.len()).take_while(move |&index| leaf.key(index) < end);
        indices.map(move |index| (own.key(leaf.key(index)), leaf.value(index)))
    };
    let (mut ours, mut theirs) = (items(a, own), items(b, other));
    loop {
        match (ours.next(), theirs.next()) {
            (None, None) => return Finding::EqualUntil(end),
            (a, b) if a == b => {}
            (a, b) => {
                return Finding::Differs(a.iter().chain(&b).map(|it| it.0).fold(end, Key::min));
            }
        }
    }
}
