//! Comparing an inode with its copy. A write moves a shared block, so no data has to be read.

use alloc::vec::Vec;
use core::ops::ControlFlow::Break;

use wappa::{Difference, FileType, Ino, Result, Span, Subvolume};
use wappa_store::{Key, Tree};

use crate::format::{BLOCK_BYTES, Backing, Inode, keys_from, kind};
use crate::volume::Volume;

impl Volume {
    /// Serves `compare`. It takes no lock, so a file that is changing may seem to differ or not.
    #[inline(never)]
    pub(crate) fn difference(&self, old: Ino, new: Ino, offset: u64) -> Result<Difference> {
        let (a, b, mut difference) = (self.inode(old)?, self.inode(new)?, Difference::default());
        let origin =
            |it: &Inode| (Subvolume::local_number(it.attr.ino), it.attr.btime, it.file_type());
        difference.is_unrelated = origin(&a) != origin(&b);
        if difference.is_unrelated {
            return Ok(difference);
        }
        let metadata = |it: &Inode| (it.attr.mode, it.attr.uid, it.attr.gid, it.xattr_list_bytes);
        difference.metadata = metadata(&a) != metadata(&b)
            || a.xattr_list_bytes > 0 && self.items_differ(old, new, kind::XATTR)?;
        (difference.mtime, difference.size) =
            (a.attr.mtime != b.attr.mtime, a.attr.size != b.attr.size);
        if b.file_type() == FileType::Regular {
            difference.data = self.first_unshared(&a, &b, offset)?;
        }
        Ok(difference)
    }

    fn first_unshared(&self, old: &Inode, new: &Inode, offset: u64) -> Result<Option<Span>> {
        // A truncation leaves the last block shared, with bytes that only the longer file has.
        let tail =
            if old.attr.size < new.attr.size { old.attr.size / BLOCK_BYTES } else { u64::MAX };
        let (old, new, size) = (old.attr.ino, new.attr.ino, new.attr.size);
        let mut block = offset / BLOCK_BYTES;
        while block < size.div_ceil(BLOCK_BYTES) && offset < size {
            let [(a, a_end), (b, b_end)] = [self.data_at(old, block)?, self.data_at(new, block)?];
            let differs_inline = block == 0 && self.items_differ(old, new, kind::INLINE)?;
            let end = if differs_inline { 1 } else { a_end.min(b_end) };
            let end = if block < tail { end.min(tail) } else { end };
            if a != b || differs_inline || block == tail && b.is_some() {
                let start = (block * BLOCK_BYTES).max(offset);
                return Ok(Some(Span::new(
                    start,
                    end.saturating_mul(BLOCK_BYTES).min(size) - start,
                )));
            }
            block = end;
        }
        Ok(None)
    }

    /// The device's block that has a file's data there, if any does, and where that extent or hole
    /// ends.
    fn data_at(&self, ino: Ino, block: u64) -> Result<(Option<u64>, u64)> {
        let mut found = (None, u64::MAX);
        self.walk(Tree::Durable, ino, block, &mut |extent| {
            let address = extent.within(block..u64::MAX).run.start;
            found = match extent.first <= block {
                true => {
                    (Some(address).filter(|_| extent.backing == Backing::Written), extent.end())
                }
                false => (None, extent.first),
            };
            false
        })?;
        Ok(found)
    }

    fn items_differ(&self, old: Ino, new: Ino, kind: u8) -> Result<bool> {
        let next = |ino: Ino, first| -> Result<Option<(u64, Vec<u8>)>> {
            let keys = keys_from(ino.0, kind, first);
            self.store.scan(Tree::Durable, keys, |key, value| Break((key.index(), value.to_vec())))
        };
        let mut first = 0;
        loop {
            match (next(old, first)?, next(new, first)?) {
                (a, b) if a != b => return Ok(true),
                (Some((index, _)), _) if index < Key::MAX_INDEX => first = index + 1,
                _ => return Ok(false),
            }
        }
    }
}
