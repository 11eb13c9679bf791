//! One inode: its attributes, its extended attributes and its body.

use alloc::{boxed::Box, collections::BTreeMap, sync::Arc, vec::Vec};

use wappa::{
    Attr, Errno, Fallocate, FileType, Ino, NewInode, Result, Seek, SetAttr, Span, Xattr, XattrMode,
};

use crate::contents::Contents;
use crate::directory::{Child, Directory};
use crate::handover::{SavedBody, SavedInode};
use crate::space::{Charge, Space};

/// The space that is charged for an inode with its first name, and again for each further hard
/// link.
const INODE_BYTES: u64 = 1024;
/// The space that is charged for an extended attribute, besides its name and value.
const XATTR_BYTES: u64 = 96;
const MAX_FILE_BYTES: u64 = i64::MAX as u64;

enum Body {
    File(Contents),
    Directory(Directory),
    Symlink(Box<[u8]>),
    Special,
}

pub struct Inode {
    pub attr: Attr,
    body: Body,
    xattrs: BTreeMap<Box<[u8]>, Box<[u8]>>,
    /// The space charged for the inode itself. A file's contents have their own charge.
    charge: Charge,
}

impl Inode {
    /// Creates an inode whose parent is `dir`. `target` is empty except for a symbolic link.
    pub fn new(space: &Arc<Space>, attr: Attr, dir: Ino, target: &[u8]) -> Result<Inode> {
        let size = target.len() as u64;
        let body = match attr.mode.file_type() {
            FileType::Regular => Body::File(Contents::new(space.charge(0)?)),
            FileType::Directory => Body::Directory(Directory::new(dir)),
            FileType::Symlink => Body::Symlink(target.into()),
            _ => Body::Special,
        };
        let charge = space.charge(INODE_BYTES + size)?;
        let mut inode = Inode { attr, body, xattrs: BTreeMap::new(), charge };
        inode.attr.size = size;
        Ok(inode)
    }

    #[inline(never)]
    pub fn save(&self) -> SavedInode {
        let body = match &self.body {
            Body::File(contents) => SavedBody::File(contents.save()),
            Body::Directory(directory) => SavedBody::Directory(directory.save()),
            Body::Symlink(target) => SavedBody::Symlink(target.to_vec().into()),
            Body::Special => SavedBody::Special,
        };
        let copy = |bytes: &[u8]| bytes.to_vec().into();
        let xattrs = self.xattrs.iter().map(|(name, value)| (copy(name), copy(value))).collect();
        SavedInode { attr: self.attr, xattrs, body }
    }

    #[inline(never)]
    pub fn restore(space: &Arc<Space>, saved: SavedInode) -> Result<Inode> {
        let SavedInode { attr, xattrs, body } = saved;
        let target = if let SavedBody::Symlink(target) = &body { &target[..] } else { &[] };
        let mut inode = Inode::new(space, attr, attr.ino, target)?;
        match (body, &mut inode.body) {
            (SavedBody::File(pages), Body::File(contents)) => contents.restore(pages)?,
            (SavedBody::Directory(saved), Body::Directory(directory)) => directory.restore(saved),
            _ => {}
        }
        let further_links = if attr.mode.is_dir() { 0 } else { attr.nlink.saturating_sub(1) };
        inode.charge.grow(u64::from(further_links) * INODE_BYTES)?;
        xattrs
            .iter()
            .try_for_each(|(name, value)| inode.setxattr(name, value, XattrMode::Either))?;
        inode.attr = attr;
        Ok(inode)
    }

    pub fn as_child(&self) -> Child {
        Child { ino: self.attr.ino, file_type: self.attr.mode.file_type() }
    }

    pub fn directory(&self) -> Result<&Directory> {
        if let Body::Directory(directory) = &self.body {
            Ok(directory)
        } else {
            Err(Errno::ENOTDIR)
        }
    }

    pub fn directory_mut(&mut self) -> Result<&mut Directory> {
        match &mut self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(Errno::ENOTDIR),
        }
    }

    pub fn target(&self) -> Result<&[u8]> {
        if let Body::Symlink(target) = &self.body { Ok(target) } else { Err(Errno::EINVAL) }
    }

    pub fn add_link(&mut self) -> Result<()> {
        let nlink = self.attr.nlink.checked_add(1).ok_or(Errno::EMLINK)?;
        self.charge.grow(if nlink > 1 { INODE_BYTES } else { 0 })?;
        self.attr.nlink = nlink;
        Ok(())
    }

    pub fn drop_link(&mut self) {
        self.attr.nlink = if self.attr.mode.is_dir() { 0 } else { self.attr.nlink - 1 };
        self.charge.shrink(if self.attr.nlink > 0 { INODE_BYTES } else { 0 });
    }

    pub fn setattr(&mut self, changes: &SetAttr) -> Result<Attr> {
        if let Some(size) = changes.size {
            let freed = if size > self.attr.size { 0 } else { u64::MAX };
            self.change_contents(size, |contents| {
                contents.punch(Span::new(size, freed));
                Ok(())
            })?;
        }
        changes.apply(&mut self.attr);
        Ok(self.attr)
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let len = self.attr.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        self.contents()?.read(offset, &mut buffer[..len]);
        Ok(len)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let end = if data.is_empty() { 0 } else { offset.saturating_add(data.len() as u64) };
        self.change_contents(end, |contents| contents.write(offset, data))
    }

    pub fn fallocate(&mut self, span: Span, how: Fallocate) -> Result<()> {
        let (keep_size, zero) = match how {
            Fallocate::Allocate { keep_size } => (keep_size, false),
            Fallocate::Zero { keep_size } => (keep_size, true),
            Fallocate::Punch => (true, false),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        self.change_contents(if keep_size { 0 } else { span.end() }, |contents| {
            match how {
                Fallocate::Punch => contents.punch(span),
                _ => contents.allocate(span)?,
            }
            if zero {
                contents.zero(span);
            }
            Ok(())
        })
    }

    pub fn seek(&self, offset: u64, target: Seek) -> Result<u64> {
        let (contents, size) = (self.contents()?, self.attr.size);
        match target {
            _ if offset >= size => Err(Errno::ENXIO),
            Seek::Data => contents.next_data(offset).filter(|&at| at < size).ok_or(Errno::ENXIO),
            Seek::Hole => Ok(contents.next_hole(offset).min(size)),
        }
    }

    fn contents(&self) -> Result<&Contents> {
        if let Body::File(contents) = &self.body { Ok(contents) } else { Err(Errno::EINVAL) }
    }

    /// Applies `change` to a regular file's contents, and then extends the file to `size` if it is
    /// shorter.
    fn change_contents(
        &mut self,
        size: u64,
        change: impl FnOnce(&mut Contents) -> Result<()>,
    ) -> Result<()> {
        let Body::File(contents) = &mut self.body else { return Err(Errno::EINVAL) };
        if size > MAX_FILE_BYTES {
            return Err(Errno::EFBIG);
        }
        change(contents)?;
        self.attr.size = self.attr.size.max(size);
        self.attr.allocated = contents.allocated_bytes();
        Ok(())
    }

    pub fn getxattr(&self, name: &[u8]) -> Result<Vec<u8>> {
        self.xattrs.get(name).map(|value| value.to_vec()).ok_or(Errno::ENODATA)
    }

    pub fn listxattr(&self) -> Vec<u8> {
        self.xattrs.keys().flat_map(|name| name.iter().copied().chain([0])).collect()
    }

    pub fn inherit_xattrs(&mut self, new: &NewInode) -> Result<()> {
        let mut xattrs = new.xattrs.iter();
        xattrs.try_for_each(|xattr| self.setxattr(&xattr.name, &xattr.value, XattrMode::Either))
    }

    pub fn setxattr(&mut self, name: &[u8], value: &[u8], mode: XattrMode) -> Result<()> {
        let old_cost = match (self.xattrs.get(name), mode) {
            (Some(_), XattrMode::Create) => return Err(Errno::EEXIST),
            (None, XattrMode::Replace) => return Err(Errno::ENODATA),
            (Some(old), _) => xattr_cost(name, old),
            (None, _) => {
                // The list of all names must stay small enough for `listxattr` to return it.
                let listed: usize = self.xattrs.keys().map(|name| name.len() + 1).sum();
                if listed + name.len() >= Xattr::MAX_VALUE_BYTES {
                    return Err(Errno::ENOSPC);
                }
                0
            }
        };
        let new_cost = xattr_cost(name, value);
        self.charge.grow(new_cost.saturating_sub(old_cost))?;
        self.charge.shrink(old_cost.saturating_sub(new_cost));
        self.xattrs.insert(name.into(), value.into());
        Ok(())
    }

    pub fn removexattr(&mut self, name: &[u8]) -> Result<()> {
        let value = self.xattrs.remove(name).ok_or(Errno::ENODATA)?;
        self.charge.shrink(xattr_cost(name, &value));
        Ok(())
    }
}

fn xattr_cost(name: &[u8], value: &[u8]) -> u64 {
    XATTR_BYTES + (name.len() + value.len()) as u64
}
