//! Extended attributes. They lie in buckets as names do, but a slot has room for 256 chunks.

use alloc::vec::Vec;

use wappa::{Errno, Ino, Result, Xattr, XattrMode};

use crate::change::{Key, field, key, keys_from, take};
use crate::{draft::Draft, names::SLOTS};

const XATTR: u8 = 32;
const CHUNKS: Key = 256;

/// The name in an attribute's first chunk, and what follows it.
fn split_name(mut bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let len = field(take(&mut bytes, 5)?, 4, 1);
    Ok((take(&mut bytes, len)?, bytes))
}

impl Draft<'_> {
    /// The key of the attribute's first chunk, or else that of a vacant slot.
    fn find_xattr(&self, ino: Ino, name: &[u8]) -> Result<Result<Key, Option<Key>>> {
        self.inode(ino)?;
        let (first, mut vacant) = (key(ino, XATTR, self.hash(name) >> 20 << 12), None);
        for key in (0..SLOTS).map(|slot| first + slot * CHUNKS) {
            match self.get(key)? {
                Some(chunk) if split_name(&chunk)?.0 == name => return Ok(Ok(key)),
                Some(_) => {}
                None => vacant = vacant.or(Some(key)),
            }
        }
        Ok(Err(vacant))
    }

    pub fn getxattr(&self, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        let first = self.find_xattr(ino, name)?.or(Err(Errno::ENODATA))?;
        let bytes = self.join_chunks(first..=first + CHUNKS - 1)?;
        let (_, value) = split_name(&bytes)?;
        require!(value.len() as u64 == field(&bytes, 0, 4), "{first:#x} has the wrong length");
        Ok(value.into())
    }

    pub fn listxattr(&self, ino: Ino) -> Result<Vec<u8>> {
        let (expected, mut names) = (self.inode(ino)?.names_bytes, Vec::new());
        for item in self.scan(keys_from(ino, XATTR, 0)) {
            let (key, chunk) = item?;
            if key.is_multiple_of(CHUNKS) {
                names.extend(split_name(&chunk)?.0.iter().chain(&[0]));
            }
        }
        require!(names.len() == expected.into(), "{ino:?} miscounts its attributes' names");
        Ok(names)
    }

    pub fn setxattr(&mut self, ino: Ino, name: &[u8], value: &[u8], mode: XattrMode) -> Result<()> {
        if !(1..=Xattr::MAX_NAME_BYTES).contains(&name.len()) {
            return Err(Errno::ERANGE);
        }
        if value.len() > Xattr::MAX_VALUE_BYTES {
            return Err(Errno::E2BIG);
        }
        let first = match (self.find_xattr(ino, name)?, mode) {
            (Ok(_), XattrMode::Create) => return Err(Errno::EEXIST),
            (Err(_), XattrMode::Replace) => return Err(Errno::ENODATA),
            (Ok(first), _) => self.removexattr(ino, name).map(|()| first)?,
            (Err(vacant), _) => vacant.ok_or(Errno::ENOSPC)?,
        };
        self.room()?;
        let value_len = (value.len() as u32).to_le_bytes();
        self.put_chunks(first, &[&value_len[..], &[name.len() as u8], name, value].concat());
        self.count_name(ino, name.len() as i16 + 1, Errno::ENOSPC)
    }

    pub fn removexattr(&mut self, ino: Ino, name: &[u8]) -> Result<()> {
        let first = self.find_xattr(ino, name)?.or(Err(Errno::ENODATA))?;
        for (key, _) in self.scan(first..=first + CHUNKS - 1).collect::<Result<Vec<_>>>()? {
            self.delete(key)?;
        }
        self.count_name(ino, -(name.len() as i16 + 1), Errno::EUCLEAN)
    }

    fn count_name(&mut self, ino: Ino, bytes: i16, overflow: Errno) -> Result<()> {
        self.touch(ino, |inode| {
            inode.names_bytes = inode.names_bytes.checked_add_signed(bytes).ok_or(overflow)?;
            Ok(())
        })?;
        Ok(())
    }
}
