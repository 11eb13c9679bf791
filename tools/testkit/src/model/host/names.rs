//! The steps that change names.

use fastrand::Rng;
use wappa::op::Op;
use wappa::{
    Attr, DeviceNumber, Errno, Features, FileType, Handle, Ino, InodeFlags, Mode, NewInode,
    OpenFlags, Rename, RenameMode, Xattr,
};

use super::Host;
use crate::model::bytes::{EVERYTHING, pattern};
use crate::model::volume::failed;
use crate::model::{At, Id, Label, Verdict, survey::name, tree::Meta};

impl Host<'_> {
    pub(super) fn make(&mut self, id: Id, at: At, file_type: FileType, variety: u32) -> Verdict {
        let new = self.new_inode(file_type, variety);
        let target_len = [1, 30, 200, 1000, 4095][variety as usize % 5];
        let target =
            &pattern(variety.into(), if file_type == FileType::Symlink { target_len } else { 0 });
        self.at(at, |host, dir, bytes| {
            if host.model.tree.find(id).is_some() || host.lookup(dir, bytes)?.is_some() {
                return Ok(());
            }
            let (name, flags) = (name(bytes)?, OpenFlags::WRITE);
            let made = match (file_type, new.clone()) {
                (FileType::Regular, new) if variety % 2 == 1 => {
                    let made =
                        host.attempt::<(Attr, Handle)>(&Op::Create { dir, name, new, flags })?;
                    made.inspect(|(attr, handle)| {
                        _ = host.caches.open.insert(attr.ino, vec![*handle])
                    })
                    .map(|(attr, _)| attr)
                }
                (FileType::Directory, new) => host.attempt(&Op::Mkdir { dir, name, new })?,
                (FileType::Symlink, new) => {
                    host.attempt(&Op::Symlink { dir, name, new, target })?
                }
                (_, new) => host.attempt(&Op::Mknod { dir, name, new })?,
            };
            if let Some(attr) = made {
                host.admit(id, Meta::new(attr, &new, target, host.model.now))?;
                host.point(dir, bytes, Some(attr.ino));
                host.model.tree.meta(attr.ino).expect_attr(attr)?;
            }
            host.settle(&[dir])?;
            host.lookup(dir, bytes)?.map_or(Ok(()), |ino| host.close(ino))
        })
    }

    pub(super) fn tmpfile(&mut self, id: Id) -> Verdict {
        if self.model.tree.find(id).is_some() {
            return Ok(());
        }
        let (dir, new) = (self.model.root, self.new_inode(FileType::Regular, id.0));
        let op = Op::Tmpfile { dir, new: new.clone() };
        let attr: Attr = match self.call_once(&op) {
            Ok(Some(attr)) => attr,
            Ok(None) | Err(Errno::EOPNOTSUPP) => return Ok(()),
            Err(Errno::ENOSPC) if self.volume.rig.fills => return Ok(()),
            Err(errno) => return Err(failed(&op, errno)),
        };
        let mut meta = Meta::new(attr, &new, &[], self.model.now);
        meta.attr.nlink = 0;
        meta.expect_attr(attr)?;
        self.admit(id, meta)?;
        self.caches.linkable.insert(attr.ino);
        self.settle(&[dir, attr.ino])?;
        self.open(attr.ino)
    }

    pub(super) fn link(&mut self, ino: Ino, at: At) -> Verdict {
        let attr = self.model.tree.meta(ino).attr;
        if attr.mode.is_dir() || attr.nlink == 0 && !self.caches.linkable.contains(&ino) {
            return Ok(());
        }
        self.at(at, |host, dir, bytes| {
            if host.lookup(dir, bytes)?.is_some() {
                return Ok(());
            }
            let op = Op::Link { ino, dir, name: name(bytes)? };
            if host.model.tree.are_apart(ino, dir) {
                host.refuse(&op, Errno::EXDEV)?;
            } else if let Some(attr) = host.attempt(&op)? {
                host.caches.linkable.remove(&ino);
                host.model.tree.meta_mut(ino).attr.nlink += 1;
                host.point(dir, bytes, Some(ino));
                host.model.tree.meta(ino).expect_attr(attr)?;
            }
            host.settle(&[dir, ino])?;
            host.lookup(dir, bytes).map(drop)
        })
    }

    pub(super) fn remove(&mut self, dir: Ino, bytes: &[u8]) -> Verdict {
        let Some(ino) = self.lookup(dir, bytes)? else { return Ok(()) };
        let (name, is_dir) = (name(bytes)?, self.model.tree.is_dir(ino));
        let op = if is_dir { Op::Rmdir { dir, name } } else { Op::Unlink { dir, name } };
        if !self.model.tree.meta(ino).entries.is_empty() {
            self.refuse(&op, Errno::ENOTEMPTY)?;
        } else if self.request::<()>(&op)?.is_some() {
            self.point(dir, bytes, None);
            self.model.tree.drop_link(ino);
        }
        self.settle(&[dir, ino])?;
        self.lookup(dir, bytes).map(drop)
    }

    pub(super) fn rename(
        &mut self,
        from: At,
        to: At,
        mode: RenameMode,
        whiteout: Option<Id>,
    ) -> Verdict {
        let whiteout = whiteout.filter(|&id| {
            let offered = self.volume.offers(Features::WHITEOUT) && mode != RenameMode::Exchange;
            offered && self.model.tree.find(id).is_none()
        });
        self.at(from, |host, from_dir, from| {
            host.at(to, |host, to_dir, to| {
                let mut rename = Rename::new(from_dir, name(from)?, to_dir, name(to)?);
                rename.mode = mode;
                let new = NewInode::new(Mode::new(FileType::CharDevice, 0), 7, 8);
                rename.whiteout = whiteout.map(|_| new);
                host.move_name(&rename, whiteout)?;
                host.lookup(from_dir, from).and(host.lookup(to_dir, to)).map(drop)
            })
        })
    }

    fn move_name(&mut self, rename: &Rename, whiteout: Option<Id>) -> Verdict {
        let Rename { from_dir, to_dir, mode, .. } = *rename;
        let (from, to) = (rename.from.as_bytes(), rename.to.as_bytes());
        let Some(moved) = self.lookup(from_dir, from)? else { return Ok(()) };
        let other = self.lookup(to_dir, to)?;
        let tree = &self.model.tree;
        let allowed = match (other, mode) {
            (None, RenameMode::Exchange) | (Some(_), RenameMode::NoReplace) => false,
            (Some(other), _) if other == moved || tree.is_under(from_dir, other) => false,
            (Some(other), RenameMode::Replace) => tree.is_dir(other) == tree.is_dir(moved),
            _ => true,
        };
        if !allowed || tree.is_under(to_dir, moved) {
            return Ok(());
        }
        let (victim, mut left) =
            if mode == RenameMode::Exchange { (None, other) } else { (other, None) };
        if victim.is_some() {
            self.clean(moved, EVERYTHING)?;
        }
        let op = Op::Rename(rename.clone());
        let tree = &self.model.tree;
        let stays = |ino, dir| tree.are_apart(from_dir, to_dir) && !tree.are_apart(ino, dir);
        if stays(moved, from_dir) || left.is_some_and(|other| stays(other, to_dir)) {
            self.refuse(&op, Errno::EXDEV)?;
        } else if victim.is_some_and(|victim| !self.model.tree.meta(victim).entries.is_empty()) {
            self.refuse(&op, Errno::ENOTEMPTY)?;
        } else if self.attempt::<()>(&op)?.is_some() {
            if let (Some(id), Some(new)) = (whiteout, &rename.whiteout) {
                let attr: Attr = self.must(&Op::Lookup { dir: from_dir, name: rename.from })?;
                self.admit(id, Meta::new(attr, new, &[], self.model.now))?;
                left = Some(attr.ino);
            }
            self.point(from_dir, from, left);
            self.point(to_dir, to, Some(moved));
            victim.into_iter().for_each(|victim| self.model.tree.drop_link(victim));
        }
        self.settle(&[from_dir, to_dir, moved, other.unwrap_or(moved)])
    }

    fn new_inode(&self, file_type: FileType, variety: u32) -> NewInode {
        if variety == 0 {
            return NewInode::new(Mode::new(file_type, 0o755), 0, 0);
        }
        let mut rng = Rng::with_seed(variety.into());
        let mut new = NewInode::new(Mode::new(file_type, rng.u16(..)), rng.u32(..), rng.u32(..));
        if let FileType::CharDevice | FileType::BlockDevice = file_type {
            new.rdev = DeviceNumber(rng.u32(..));
        }
        if self.volume.offers(Features::INODE_FLAGS) && rng.bool() {
            new.flags = InodeFlags::NOATIME;
        }
        if self.volume.offers(Features::XATTRS) && rng.u8(..4) == 0 {
            for label in 4..rng.u32(5..8) {
                let value = pattern(rng.u64(..), [0, 28, 500, 5000][rng.usize(..4)]);
                new.xattrs.push(Xattr { name: Label(label).bytes("user."), value });
            }
        }
        new
    }

    /// Adds a new inode to the model.
    fn admit(&mut self, id: Id, meta: Meta) -> Verdict {
        let Attr { ino, generation, .. } = meta.attr;
        ensure!(ino.0 != 0 && !self.model.tree.nodes.contains_key(&ino), "{ino:?} is in use");
        let repeated = self.caches.ended.get(&ino) == Some(&generation);
        ensure!(!(repeated && self.volume.offers(Features::EXPORT)), "{ino:?} kept its generation");
        self.model.tree.insert(id, meta);
        self.caches.held.insert(ino);
        Ok(())
    }

    pub(super) fn point(&mut self, dir: Ino, name: &[u8], new: Option<Ino>) {
        self.model.tree.point(dir, name, new, self.model.now);
        if let Some(listing) = self.caches.listings.get_mut(&dir) {
            listing.excuse(name);
        }
    }
}
