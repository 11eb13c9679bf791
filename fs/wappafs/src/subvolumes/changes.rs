//! Finding the names under which two copies of a subvolume differ. The store passes over the nodes
//! that they share.

use alloc::vec::Vec;

use wappa::{ChangedPaths, Errno, Ino, Name, Result, Subvolume};
use wappa_store::{Key, Tree};

use crate::format::{Entry, Inode, SubvolumeId, kind, malformed};
use crate::volume::Volume;

/// How many entries are read to find one path.
const MOST_ENTRIES: usize = 100_000;

impl Volume {
    /// Serves `next_change`.
    #[inline(never)]
    pub(crate) fn find_change(&self, roots: [Ino; 2], first: u128) -> Result<Option<ChangedPaths>> {
        let [old, new] = roots.map(SubvolumeId::of);
        let are_copies = Subvolume::local_number(roots[0]) == Subvolume::local_number(roots[1]);
        if !are_copies || !self.is_root(roots[0])? || !self.is_root(roots[1])? {
            return Err(Errno::EXDEV);
        }
        let mut next = new.keyspace().key(Key::from_bits(first));
        while let Some(key) = self.store.next_difference(next, old.keyspace())? {
            // All that an inode has after its entries belongs to one change.
            next = match key.kind() {
                ..=kind::ENTRY => Key::from_bits(key.bits() + 1),
                _ => Key::new(key.object(), u8::MAX, Key::MAX_INDEX),
            };
            if let Some(mut change) = self.paths_for(roots, key)? {
                change.next = next.bits();
                return Ok(Some(change));
            }
        }
        Ok(None)
    }

    /// What leads to an item in each subvolume, unless it makes no difference or has no name.
    #[inline(never)]
    fn paths_for(&self, roots: [Ino; 2], key: Key) -> Result<Option<ChangedPaths>> {
        let named = |root| match self.inode(SubvolumeId::of(root).ino(Ino(key.object()))) {
            Err(Errno::ESTALE) => Ok(None),
            inode => inode.map(|it| Some(it).filter(|it| it.attr.nlink > 0)),
        };
        let inodes = [named(roots[0])?, named(roots[1])?];
        let matters = match (key.kind(), &inodes) {
            (kind::ENTRY, _) => true,
            (kind::INODE, [Some(old), Some(new)]) => is_modified(old, new),
            // An inode that only one has shows in the entries that name it.
            (_, [old, new]) => old.is_some() && new.is_some(),
        };
        let (mut paths, mut known) = ([None, None], None);
        for ((path, root), inode) in paths.iter_mut().zip(roots).zip(&inodes) {
            if let Some(ino) = inode.as_ref().filter(|_| matters).map(|it| it.attr.ino) {
                // Most inodes have one path in both, and following that saves searching directories.
                known = known.filter(|it: &Vec<u8>| self.follow(root, it) == Some(ino));
                let way = known.take().or_else(|| self.path_of(ino, root, MOST_ENTRIES));
                let way = known.insert(way.ok_or(Errno::EXDEV)?).clone();
                *path = Some(self.path_to_item(root, ino, way, key)?);
            }
        }
        let [old, new] = paths;
        Ok((old.is_some() || new.is_some()).then(|| ChangedPaths::new(old, new)))
    }

    #[inline(never)]
    fn follow(&self, root: Ino, path: &[u8]) -> Option<Ino> {
        path.split(|&byte| byte == b'/').skip(1).try_fold(root, |dir, name| {
            Some(self.find(dir, Name::new(name).ok()?).ok()?.taken().ok()?.1.ino)
        })
    }

    /// The path of `ino`, with the name under `key` if that is one of its entries.
    fn path_to_item(&self, root: Ino, ino: Ino, mut path: Vec<u8>, key: Key) -> Result<Vec<u8>> {
        if key.kind() == kind::ENTRY {
            let key = SubvolumeId::of(root).keyspace().key(key);
            let name = self.store.get(Tree::Durable, key, |value| {
                let (entry, name) = Entry::decode(key, value).ok_or(key)?;
                Ok(entry.is_local_to(ino).then(|| [b"/", name].concat()))
            })?;
            path.extend(name.transpose().map_err(malformed)?.flatten().unwrap_or_default());
        }
        Ok(path.get(1..).unwrap_or_default().to_vec())
    }
}

/// Whether more than a read or a move has changed the inode.
fn is_modified(old: &Inode, new: &Inode) -> bool {
    let fields = |Inode { attr, .. }: &Inode| {
        (attr.mode, attr.uid, attr.gid, attr.size, attr.mtime, attr.btime, attr.nlink)
    };
    fields(old) != fields(new)
}
