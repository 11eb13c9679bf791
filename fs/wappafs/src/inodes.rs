//! Reading and changing inodes, and the chunked values that belong to them.

use alloc::vec::Vec;
use core::ops::ControlFlow;

use wappa::{Attr, Context, Errno, FileType, Ino, Result, SetAttr};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{BLOCK_BYTES, CHUNK_BYTES, Inode, MAX_INO, damaged, kind, malformed};
use crate::subvolumes::Salt;
use crate::volume::Volume;

/// The key `count` chunks after `first`.
pub(crate) fn chunk_key(first: Key, count: usize) -> Key {
    Key::from_bits(first.bits() + count as u128)
}

pub(crate) fn put_chunks(transaction: &mut Transaction, first: Key, bytes: &[u8]) {
    for (number, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
        transaction.put(Tree::Durable, chunk_key(first, number), chunk);
    }
}

impl Volume {
    /// Fails with `ESTALE` if there is no such inode.
    pub(crate) fn inode(&self, ino: Ino) -> Result<Inode> {
        if !(Ino::ROOT.0..=MAX_INO).contains(&ino.0) {
            return Err(Errno::ESTALE);
        }
        let key = Inode::key(ino);
        let found = self.store.get(Tree::Durable, key, |value| Inode::decode(ino, value))?;
        found.ok_or(Errno::ESTALE)?.ok_or_else(|| malformed(key))
    }

    pub(crate) fn regular_file(&self, ino: Ino) -> Result<Inode> {
        let inode = self.inode(ino)?;
        match inode.file_type() {
            FileType::Regular => Ok(inode),
            FileType::Directory => Err(Errno::EISDIR),
            _ => Err(Errno::EINVAL),
        }
    }

    /// The attributes as the host sees them, with the pending blocks. The caller holds the lock.
    pub(crate) fn attributes(&self, inode: &Inode, salt: Salt) -> Result<Attr> {
        let mut attr = self.salted(inode.attr, salt)?;
        if inode.file_type() == FileType::Regular {
            attr.allocated += self.pending_blocks(attr.ino)? * BLOCK_BYTES;
        }
        // Archivers take a file with no blocks for one that is all holes.
        if inode.file_type() == FileType::Regular && attr.allocated == 0 && attr.size > 0 {
            attr.allocated = self.inline_bytes(attr.ino)?.next_multiple_of(512);
        }
        Ok(attr)
    }

    pub(crate) fn change_attributes(
        &self,
        cx: &Context,
        ino: Ino,
        changes: &SetAttr,
    ) -> Result<Attr> {
        let _lock = self.locks.write(ino);
        if changes.size.is_some() {
            self.clear_excess(cx, ino, u64::MAX)?;
        }
        let mut inode =
            if changes.size.is_some() { self.regular_file(ino) } else { self.inode(ino) }?;
        let old_size = inode.attr.size;
        changes.apply(&mut inode.attr);
        if changes.size.is_some() {
            self.resize(cx, &mut inode, old_size)?;
        } else {
            let mut transaction = Transaction::new(Need::Upkeep);
            inode.put(&mut transaction);
            self.apply(cx, &mut transaction)?;
        }
        self.attributes(&inode, Salt::TOP)
    }

    pub(crate) fn link_target(&self, ino: Ino) -> Result<Vec<u8>> {
        let inode = self.inode(ino)?;
        if inode.file_type() != FileType::Symlink {
            return Err(Errno::EINVAL);
        }
        self.read_chunks(Key::new(ino.0, kind::TARGET, 0), inode.attr.size as usize)
    }

    /// The `len` bytes that `put_chunks` stored from `first`.
    pub(crate) fn read_chunks(&self, first: Key, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len)?;
        let last = chunk_key(first, len.saturating_sub(1) / CHUNK_BYTES);
        self.store.scan(Tree::Durable, first..=last, |key, chunk| {
            let expected = chunk_key(first, bytes.len() / CHUNK_BYTES);
            if key != expected || chunk.len() != CHUNK_BYTES.min(len - bytes.len()) {
                return ControlFlow::Break(());
            }
            bytes.extend_from_slice(chunk);
            ControlFlow::Continue(())
        })?;
        if bytes.len() == len {
            Ok(bytes)
        } else {
            Err(damaged(first, "has a chunk that is missing or out of place"))
        }
    }
}
