//! The steps that change attributes, extended attributes and the private storage.

use fastrand::Rng;
use wappa::op::Op;
use wappa::{Errno, Features, Ino, InodeFlags, PrivateChange, SetAttr, Timestamp, XattrMode};

use super::Host;
use crate::model::bytes::pattern;
use crate::model::{
    Label, Verdict,
    survey::private_key,
    volume::{Route, failed},
};

impl Host<'_> {
    /// Bytes that no other step writes.
    pub(super) fn fresh_bytes(&self, len: u64) -> Vec<u8> {
        pattern(self.model.now.0 as u64, len)
    }

    pub(super) fn change(&mut self, ino: Ino, variety: u32) -> Verdict {
        let (mut rng, mut changes) = (Rng::with_seed(variety.into()), SetAttr::default());
        let mut maybe = || (rng.u8(..3) == 0).then(|| rng.u64(..));
        changes.permissions = maybe().map(|bits| bits as u16 & 0o7777);
        [changes.uid, changes.gid] = [maybe(), maybe()].map(|id| Some(id? as u32));
        [changes.atime, changes.mtime] = [maybe(), maybe()].map(|ns| Some(Timestamp(ns? as i64)));
        changes.ctime = maybe().is_none().then_some(self.model.now);
        // With these the core would refuse most later steps, or make each of them durable.
        let protections = InodeFlags::IMMUTABLE | InodeFlags::APPEND;
        let usable = InodeFlags::all() - protections - InodeFlags::SYNC - InodeFlags::DIRSYNC;
        changes.flags = maybe()
            .map(|bits| InodeFlags::from_bits_truncate(bits as u32) & usable)
            .filter(|_| self.volume.offers(Features::INODE_FLAGS));
        let Some(attr) = self.request(&Op::Setattr { ino, changes })? else {
            return self.settle(&[ino]);
        };
        changes.apply(&mut self.model.tree.meta_mut(ino).attr);
        self.model.tree.meta(ino).expect_attr(attr)?;
        self.settle(&[ino])
    }

    pub(super) fn set_xattr(
        &mut self,
        ino: Ino,
        label: Label,
        len: u32,
        mode: XattrMode,
    ) -> Verdict {
        if !self.volume.offers(Features::XATTRS) {
            return Ok(());
        }
        let (name, value) = (&label.bytes("user."), &self.fresh_bytes(len.into()));
        let op = Op::Setxattr { ino, name, value, mode };
        match (self.model.tree.meta(ino).xattrs.contains_key(name), mode) {
            (true, XattrMode::Create) => self.refuse(&op, Errno::EEXIST)?,
            (false, XattrMode::Replace) => self.refuse(&op, Errno::ENODATA)?,
            _ if self.attempt::<()>(&op)?.is_none() => {}
            _ => {
                let meta = self.model.tree.meta_mut(ino);
                meta.xattrs.insert(name.clone(), value[..].into());
                meta.attr.ctime = self.model.now;
            }
        }
        self.expect_xattr(ino, name)
    }

    pub(super) fn remove_xattr(&mut self, ino: Ino, label: Label) -> Verdict {
        if !self.volume.offers(Features::XATTRS) {
            return Ok(());
        }
        let name = &label.bytes("user.");
        let op = Op::Removexattr { ino, name };
        if !self.model.tree.meta(ino).xattrs.contains_key(name) {
            self.refuse(&op, Errno::ENODATA)?;
        } else if self.request::<()>(&op)?.is_some() {
            let meta = self.model.tree.meta_mut(ino);
            meta.xattrs.remove(name);
            meta.attr.ctime = self.model.now;
        }
        self.expect_xattr(ino, name)
    }

    fn expect_xattr(&mut self, ino: Ino, name: &[u8]) -> Verdict {
        self.settle(&[ino])?;
        let op = Op::Getxattr { ino, name };
        let Some(value) = self.model.tree.meta(ino).xattrs.get(name) else {
            return self.refuse(&op, Errno::ENODATA);
        };
        let found: Vec<u8> = self.must(&op)?;
        ensure!(found == **value, "{ino:?} has the wrong value for {}", name.escape_ascii());
        Ok(())
    }

    /// Removes what takes space although the root is empty.
    pub fn strip_root(&mut self) -> Verdict {
        let root = self.model.root;
        for name in self.model.tree.meta(root).xattrs.clone().keys() {
            self.remove_xattr(root, Label::of(name))?;
        }
        let keys: Vec<u128> = self.model.tree.private.keys().copied().collect();
        keys.into_iter().try_for_each(|key| self.private(key as u32, None))
    }

    /// Commits an item by itself, or with an odd key, together with a change of the root.
    pub(super) fn private(&mut self, key: u32, len: Option<u32>) -> Verdict {
        if !self.volume.offers(Features::PRIVATE_STORAGE) {
            return Ok(());
        }
        let (root, now, mut changes) = (self.model.root, self.model.now, SetAttr::default());
        changes.ctime = (key % 2 == 1).then_some(now);
        let op = changes.ctime.map_or(Op::PrivateCommit, |_| Op::Setattr { ino: root, changes });
        let (key, value) = (private_key(root, key), len.map(|len| self.fresh_bytes(len.into())));
        let private = [PrivateChange::new(key, value.as_deref())];
        match self.volume.call_once(now, Route::Straight(&private), &op) {
            None => {}
            Some(Err(Errno::ENOSPC)) if self.volume.rig.fills && value.is_some() => {}
            Some(Err(errno)) => return Err(failed(&op, errno)),
            Some(Ok(_)) => {
                changes.apply(&mut self.model.tree.meta_mut(root).attr);
                self.model.tree.private.remove(&key);
                self.model.tree.private.extend(value.map(|value| (key, value.into())));
            }
        }
        ensure!(self.volume.private(root)? == self.model.tree.private, "wrong private storage");
        self.settle(&[root])
    }
}
