//! The inodes, and the calls that change their names.
//!
//! Each call first does whatever can fail, so that a failure changes nothing. An inode that loses
//! its last name may still be open, so it stays until the host calls `forget`.

use alloc::{boxed::Box, collections::BTreeMap, sync::Arc};

use wappa::sync::{ReadGuard, RwLock, WriteGuard};
use wappa::{
    Attr, Context, Errno, FileType, Ino, Mode, Name, NewInode, Rename, RenameMode, Result,
};

use crate::directory::Child;
use crate::handover::SavedTree;
use crate::inode::Inode;
use crate::space::Space;

pub struct Tree {
    inodes: BTreeMap<Ino, Box<RwLock<Inode>>>,
    /// Numbers are never used twice in a mount.
    next_ino: u64,
    /// The generation of every inode. It is random, so that a file handle from an earlier mount is
    /// recognised as stale.
    generation: u32,
    space: Arc<Space>,
}

impl Tree {
    /// A tree with only a root, which belongs to the caller.
    pub fn new(cx: &Context, space: Arc<Space>) -> Result<Tree> {
        let generation = cx.random() as u32;
        let mut tree = Tree { inodes: BTreeMap::new(), next_ino: Ino::ROOT.0, generation, space };
        let (mode, owner) = (Mode::new(FileType::Directory, 0o755), cx.caller());
        tree.add_inode(cx, Ino::ROOT, &NewInode::new(mode, owner.uid, owner.gid), &[])?;
        Ok(tree)
    }

    pub fn save(&self) -> SavedTree {
        let inodes = self.inodes.values().map(|inode| inode.read().save()).collect();
        let Tree { next_ino, generation, .. } = *self;
        SavedTree { limit_bytes: self.space.limit_bytes(), next_ino, generation, inodes }
    }

    pub fn restore(saved: SavedTree, space: Arc<Space>) -> Result<Tree> {
        let mut inodes = BTreeMap::new();
        for inode in saved.inodes {
            inodes.insert(inode.attr.ino, Box::new(RwLock::new(Inode::restore(&space, inode)?)));
        }
        Ok(Tree { inodes, next_ino: saved.next_ino, generation: saved.generation, space })
    }

    pub fn read(&self, ino: Ino) -> Result<ReadGuard<'_, Inode>> {
        Ok(self.inodes.get(&ino).ok_or(Errno::ESTALE)?.read())
    }

    pub fn write(&self, ino: Ino) -> Result<WriteGuard<'_, Inode>> {
        Ok(self.inodes.get(&ino).ok_or(Errno::ESTALE)?.write())
    }

    pub fn find(&self, dir: Ino, name: Name) -> Result<Option<Child>> {
        Ok(self.read(dir)?.directory()?.get(name))
    }

    pub fn make(
        &mut self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.check_vacant(dir, name)?;
        let child = self.add_inode(cx, dir, new, target)?;
        self.point(cx, dir, name, Some(child))?;
        Ok(self.get_mut(child.ino)?.attr)
    }

    pub fn make_unnamed(&mut self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        let child = self.add_inode(cx, dir, new, &[])?;
        let inode = self.get_mut(child.ino)?;
        inode.drop_link();
        Ok(inode.attr)
    }

    pub fn link(&mut self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.check_vacant(dir, name)?;
        let inode = self.get_mut(ino)?;
        inode.add_link()?;
        let child = inode.as_child();
        self.point(cx, dir, name, Some(child))?;
        Ok(self.get_mut(ino)?.attr)
    }

    /// Serves both `unlink` and `rmdir`, since the host has checked the type.
    pub fn remove(&mut self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        let child = self.find(dir, name)?.ok_or(Errno::ENOENT)?;
        self.check_removable(child)?;
        self.point(cx, dir, name, None)?;
        self.drop_link(cx, child)
    }

    pub fn rename(&mut self, cx: &Context, rename: &Rename) -> Result<()> {
        let moved = self.find(rename.from_dir, rename.from)?.ok_or(Errno::ENOENT)?;
        let (victim, mut left_behind) = match (self.find(rename.to_dir, rename.to)?, rename.mode) {
            (Some(_), RenameMode::NoReplace) => return Err(Errno::EEXIST),
            (None, RenameMode::Exchange) => return Err(Errno::ENOENT),
            (other, RenameMode::Exchange) => (None, other),
            (other, _) => (other, None),
        };
        victim.map_or(Ok(()), |victim| self.check_removable(victim))?;
        if let Some(whiteout) = &rename.whiteout {
            left_behind = Some(self.add_inode(cx, rename.from_dir, whiteout, &[])?);
        }
        self.point(cx, rename.from_dir, rename.from, left_behind)?;
        self.point(cx, rename.to_dir, rename.to, Some(moved))?;
        victim.map_or(Ok(()), |victim| self.drop_link(cx, victim))
    }

    /// Removes an inode and returns it, so that the caller can free its memory after releasing the
    /// tree's lock.
    pub fn evict(&mut self, ino: Ino) -> Option<Box<RwLock<Inode>>> {
        self.inodes.remove(&ino)
    }

    fn get_mut(&mut self, ino: Ino) -> Result<&mut Inode> {
        Ok(self.inodes.get_mut(&ino).ok_or(Errno::ESTALE)?.get_mut())
    }

    fn check_vacant(&self, dir: Ino, name: Name) -> Result<()> {
        self.find(dir, name)?.map_or(Ok(()), |_| Err(Errno::EEXIST))
    }

    fn check_removable(&self, child: Child) -> Result<()> {
        match self.read(child.ino)?.directory() {
            Ok(directory) if !directory.is_empty() => Err(Errno::ENOTEMPTY),
            _ => Ok(()),
        }
    }

    fn add_inode(
        &mut self,
        cx: &Context,
        dir: Ino,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Child> {
        let mut attr = new.attr(Ino(cx.fresh(self.next_ino)), cx.now());
        attr.generation = self.generation;
        let mut inode = Box::new(RwLock::new(Inode::new(&self.space, attr, dir, target)?));
        inode.get_mut().inherit_xattrs(new)?;
        let child = inode.get_mut().as_child();
        self.next_ino = self.next_ino.max(child.ino.0 + 1);
        self.inodes.insert(child.ino, inode);
        Ok(child)
    }

    /// Makes a name refer to `new`, or removes it. Also updates link counts, times and the child's
    /// parent.
    fn point(&mut self, cx: &Context, dir: Ino, name: Name, new: Option<Child>) -> Result<()> {
        let inode = self.get_mut(dir)?;
        let directory = inode.directory_mut()?;
        let old = directory.get(name);
        match new {
            Some(child) => directory.set(name, child),
            None => directory.remove(name)?,
        }
        let is_dir = |child: Child| child.file_type == FileType::Directory;
        inode.attr.nlink += u32::from(new.is_some_and(is_dir));
        inode.attr.nlink -= u32::from(old.is_some_and(is_dir));
        (inode.attr.mtime, inode.attr.ctime) = (cx.now(), cx.now());
        if let Some(child) = new {
            let inode = self.get_mut(child.ino)?;
            inode.attr.ctime = cx.now();
            if let Ok(directory) = inode.directory_mut() {
                directory.parent = dir;
            }
        }
        Ok(())
    }

    fn drop_link(&mut self, cx: &Context, child: Child) -> Result<()> {
        let inode = self.get_mut(child.ino)?;
        inode.drop_link();
        inode.attr.ctime = cx.now();
        Ok(())
    }
}
