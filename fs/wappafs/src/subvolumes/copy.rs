//! Copying a plain directory into a subvolume that is being built, while nothing else changes.

use alloc::vec::Vec;
use core::mem;
use core::ops::ControlFlow::{Break, Continue};

use wappa::{Context, Errno, Ino, Name, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{BLOCK_BYTES, Backing, Entry, Inode, SubvolumeId, keys_from, kind, malformed};
use crate::volume::Volume;

/// A transaction is applied once it has this much.
const BATCH_BYTES: usize = 8 << 10;
/// What is read in one go, of a directory's entries or a file's extents.
const BATCH_ITEMS: usize = 64;

struct Copier<'a> {
    fs: &'a Volume,
    cx: Context<'a>,
    id: SubvolumeId,
    transaction: Transaction,
    /// The directories whose entries have been copied, but not they themselves.
    waiting: Vec<Ino>,
}

impl Volume {
    /// Returns the copy's root, which is still to be put.
    #[inline(never)]
    pub(super) fn copy_tree(&self, cx: &Context, source: Ino, id: SubvolumeId) -> Result<Inode> {
        self.directory(source)?;
        let cx = cx.carrying(&[]);
        self.resolve_doubts(&cx, SubvolumeId::of(source).inos())?;
        let (transaction, waiting) = (Transaction::new(Need::Growth), Vec::new());
        let mut copier = Copier { fs: self, cx, id, transaction, waiting };
        let root = copier.directory(source)?;
        while let Some(dir) = copier.waiting.pop() {
            copier.directory(dir)?.put(&mut copier.transaction);
        }
        copier.flush().map(|()| root)
    }
}

impl Copier<'_> {
    /// Copies all of a directory but its subdirectories and its inode, which it returns.
    #[inline(never)]
    fn directory(&mut self, dir: Ino) -> Result<Inode> {
        let mut copy = self.fs.directory(dir)?;
        self.items(&mut copy)?;
        copy.attr.nlink = 2;
        let mut position = Some(0);
        while let Some(first) = position {
            let mut entries = Vec::new();
            position = self.entries(dir, first, &mut entries)?;
            for (key, entry) in entries {
                let inode = self.fs.named(key, entry)?;
                if entry.is_dir() {
                    copy.attr.nlink += 1;
                    self.waiting.try_reserve(1)?;
                    self.waiting.push(entry.ino);
                } else {
                    self.file(inode, dir)?;
                }
            }
            self.flush_if_full()?;
        }
        Ok(copy)
    }

    /// Copies some entries, and lists them in `copied` in the order in which their inodes lie. Returns
    /// where the next ones start.
    fn entries(
        &mut self,
        dir: Ino,
        first: u64,
        copied: &mut Vec<(Key, Entry)>,
    ) -> Result<Option<u64>> {
        let stop = self.fs.store.scan(
            Tree::Durable,
            keys_from(dir.0, kind::ENTRY, first),
            |key, value| {
                let decoded = Entry::decode(key, value)
                    .and_then(|(it, name)| Some((it, Name::new(name).ok()?)));
                match decoded {
                    None => return Break(Err(key)),
                    Some(_) if copied.len() == BATCH_ITEMS => return Break(Ok(key.index())),
                    Some((entry, _)) if !entry.is_local_to(dir) => {}
                    Some((entry, name)) => {
                        let copy = Entry { ino: self.id.ino(entry.ino), ..entry };
                        copy.put(&mut self.transaction, self.id.keyspace().key(key), name);
                        copied.insert(
                            copied.partition_point(|it| it.1.ino < entry.ino),
                            (key, entry),
                        );
                    }
                }
                Continue(())
            },
        )?;
        stop.transpose().map_err(malformed)
    }

    /// Copies anything but a directory, or counts one more link to its copy.
    #[inline(never)]
    fn file(&mut self, mut inode: Inode, dir: Ino) -> Result<()> {
        let has_other_names = inode.attr.nlink > 1;
        match has_other_names.then(|| self.fs.inode(self.id.ino(inode.attr.ino))) {
            Some(Ok(copy)) => inode = copy,
            None | Some(Err(Errno::ESTALE)) => {
                (inode.parent, inode.attr.nlink) = (dir, 0);
                self.items(&mut inode)?;
            }
            Some(Err(errno)) => return Err(errno),
        }
        inode.attr.nlink += 1;
        inode.put(&mut self.transaction);
        if has_other_names { self.flush() } else { self.flush_if_full() }
    }

    /// Copies an inode's items apart from its entries, and turns `inode` into its copy.
    #[inline(never)]
    fn items(&mut self, inode: &mut Inode) -> Result<()> {
        let (ino, is_dir) = (inode.attr.ino, inode.attr.mode.is_dir());
        let last = Key::new(ino.0, if is_dir { kind::XATTR } else { u8::MAX }, Key::MAX_INDEX);
        // A truncation may be unfinished, and checksums go with their blocks.
        if inode.attr.allocated > 0 {
            let _lock = self.fs.locks.write(ino);
            self.fs.clear_excess(&self.cx, ino, u64::MAX)?;
        }
        (inode.attr.ino, inode.parent) = (self.id.ino(ino), self.id.ino(inode.parent));
        inode.attr.allocated = 0;

        let (mut next, mut extents) = (Some(Key::new(ino.0, kind::XATTR, 0)), Vec::new());
        while let Some(first) = next {
            let stop = self.fs.store.scan(Tree::Durable, first..=last, |key, value| {
                if self.transaction.bytes() > 2 * BATCH_BYTES || extents.len() == BATCH_ITEMS {
                    return Break(Ok(key));
                }
                if key.kind() != kind::EXTENT {
                    self.transaction.put(Tree::Durable, self.id.keyspace().key(key), value);
                    return Continue(());
                }
                let Some(extent) = self.fs.decode_extent(Tree::Durable, key, value) else {
                    return Break(Err(key));
                };
                extents.push(extent);
                Continue(())
            })?;
            next = stop.transpose().map_err(malformed)?;
            for data in extents.drain(..).filter(|it| it.backing == Backing::Written) {
                data.put(&mut self.transaction, inode.attr.ino);
                self.transaction.share(data.run);
                inode.attr.allocated += data.blocks() * BLOCK_BYTES;
            }
            self.flush_if_full()?;
        }
        Ok(())
    }

    fn flush_if_full(&mut self) -> Result<()> {
        if self.transaction.bytes() < BATCH_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let transaction = mem::replace(&mut self.transaction, Transaction::new(Need::Growth));
        self.fs.store.apply(&self.cx, &transaction)
    }
}
