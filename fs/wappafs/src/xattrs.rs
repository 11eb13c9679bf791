//! Extended attributes. An inode may have as many as `listxattr` can list.

use alloc::vec::Vec;
use core::ops::ControlFlow::{Break, Continue};

use wappa::{Context, Errno, Ino, Result, Xattr, XattrMode};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{CHUNK_BYTES, Inode, XattrHead, damaged, keys_from, kind, malformed};
use crate::inodes::{chunk_key, put_chunks};
use crate::volume::Volume;

/// Where an attribute is, or would go.
struct Slot {
    /// `None` if it is absent and its bucket is full.
    key: Option<Key>,
    /// The lengths of its record and of its value, if it is there.
    found: Option<(usize, usize)>,
}

fn next_slot(key: Key) -> Key {
    chunk_key(key, XattrHead::SLOT_INDICES as usize)
}

/// Puts a record at `key`, and returns how many chunks that took.
fn put_record(transaction: &mut Transaction, key: Key, name: &[u8], value: &[u8]) -> Result<usize> {
    let head = XattrHead { name, value_bytes: value.len() };
    if !head.is_valid() {
        return Err(if value.len() > Xattr::MAX_VALUE_BYTES {
            Errno::E2BIG
        } else {
            Errno::ERANGE
        });
    }
    put_chunks(transaction, key, &head.record(value)?);
    Ok(head.record_bytes().div_ceil(CHUNK_BYTES))
}

impl Inode {
    fn list_xattr(&mut self, name: &[u8]) -> Result<()> {
        let bytes = usize::from(self.xattr_list_bytes) + name.len() + 1;
        self.xattr_list_bytes = bytes.try_into().map_err(|_| Errno::ENOSPC)?;
        Ok(())
    }
}

impl Volume {
    pub(crate) fn read_xattr(&self, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        let _lock = self.locks.read(ino);
        let Slot { key: Some(key), found: Some((record_bytes, value_bytes)) } =
            self.find_xattr(ino, name)?
        else {
            return Err(Errno::ENODATA);
        };
        let mut record = self.read_chunks(key, record_bytes)?;
        record.drain(..record_bytes - value_bytes);
        Ok(record)
    }

    pub(crate) fn xattr_names(&self, ino: Ino) -> Result<Vec<u8>> {
        let _lock = self.locks.read(ino);
        let (mut names, expected) = (Vec::new(), usize::from(self.inode(ino)?.xattr_list_bytes));
        names.try_reserve_exact(expected)?;
        let bad_key =
            self.store.scan(Tree::Durable, keys_from(ino.0, kind::XATTR, 0), |key, chunk| {
                if XattrHead::is_at(key) {
                    let fits = |head: &XattrHead| names.len() + head.name.len() < expected;
                    let Some(head) = XattrHead::decode(chunk).filter(fits) else {
                        return Break(key);
                    };
                    names.extend_from_slice(head.name);
                    names.push(0);
                }
                Continue(())
            })?;
        bad_key.map_or(Ok(names), |key| Err(damaged(key, "is malformed, or is one too many")))
    }

    /// Sets an attribute, or removes it if there is no `value`.
    pub(crate) fn change_xattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        let _lock = self.locks.write(ino);
        let (mut inode, slot) = (self.inode(ino)?, self.find_xattr(ino, name)?);
        match (mode, slot.found) {
            (XattrMode::Create, Some(_)) => return Err(Errno::EEXIST),
            (XattrMode::Replace, None) => return Err(Errno::ENODATA),
            (_, None) => inode.list_xattr(name)?,
            (_, Some(_)) => {}
        }
        let key = slot.key.ok_or(Errno::ENOSPC)?;
        let mut transaction = Transaction::new(value.map_or(Need::Removal, |_| Need::Growth));
        let kept = if let Some(value) = value {
            put_record(&mut transaction, key, name, value)?
        } else {
            let rest = inode.xattr_list_bytes.checked_sub(name.len() as u16 + 1);
            inode.xattr_list_bytes =
                rest.ok_or_else(|| damaged(Inode::key(ino), "miscounts its attributes"))?;
            0
        };
        let had = slot.found.map_or(0, |(record_bytes, _)| record_bytes.div_ceil(CHUNK_BYTES));
        (kept..had).for_each(|chunk| transaction.delete(Tree::Durable, chunk_key(key, chunk)));
        inode.attr.ctime = cx.now();
        inode.put(&mut transaction);
        self.apply(cx, &mut transaction)
    }

    /// Gives a new inode the attributes that it is created with.
    #[inline(never)]
    pub(crate) fn put_first_xattrs(
        &self,
        transaction: &mut Transaction,
        inode: &mut Inode,
        xattrs: &[Xattr],
    ) -> Result<()> {
        let mut taken = Vec::with_capacity(xattrs.len());
        for (index, Xattr { name, value }) in xattrs.iter().enumerate() {
            if xattrs[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Errno::EINVAL);
            }
            let bucket = XattrHead::bucket(&self.hasher, inode.attr.ino, name);
            let slots = core::iter::successors(Some(*bucket.start()), |&key| Some(next_slot(key)));
            let vacant =
                slots.take_while(|key| bucket.contains(key)).find(|key| !taken.contains(key));
            let key = vacant.ok_or(Errno::ENOSPC)?;
            put_record(transaction, key, name, value)?;
            inode.list_xattr(name)?;
            taken.push(key);
        }
        Ok(())
    }

    fn find_xattr(&self, ino: Ino, name: &[u8]) -> Result<Slot> {
        let bucket = XattrHead::bucket(&self.hasher, ino, name);
        let mut vacant = *bucket.start();
        let found = self.store.scan(Tree::Durable, bucket.clone(), |key, chunk| {
            if !XattrHead::is_at(key) {
                return Continue(());
            }
            let Some(head) = XattrHead::decode(chunk) else { return Break(Err(key)) };
            if head.name == name {
                return Break(Ok(Slot {
                    key: Some(key),
                    found: Some((head.record_bytes(), head.value_bytes)),
                }));
            }
            if key == vacant {
                vacant = next_slot(key);
            }
            Continue(())
        })?;
        let absent = Slot { key: bucket.contains(&vacant).then_some(vacant), found: None };
        found.unwrap_or(Ok(absent)).map_err(malformed)
    }
}
