//! Inodes, from creation to deletion.

use alloc::vec::Vec;

use wappa::{
    Attr, DeviceNumber, Errno, FileType, Ino, InodeFlags, Mode, NewInode, Result, SetAttr,
    Timestamp, XattrMode,
};

use crate::change::{Key, MAX_INDEX, field, key, keys_from, keys_of, split};
use crate::data::{EXTENT, MAX_FILE_BYTES};
use crate::subvolumes::{MAX_LOCAL, subvolume};
use crate::{disk::BLOCK_BYTES, draft::Draft};

pub const INODE: u8 = 16;
const TARGET: u8 = 48;
/// Where to look for unused inode numbers.
pub const HINT: Key = key(Ino(0), 0, 0);
const MAX_LINKS: u32 = (1 << 31) - 1;
/// Says that a stored parent lies in another subvolume, and so is a whole inode number.
const FOREIGN: u64 = 1 << 63;

pub fn orphan_key(ino: Ino) -> Key {
    key(Ino(0), 1, ino.0)
}

#[derive(Debug)]
pub struct Inode {
    pub attr: Attr,
    /// The length of `listxattr`'s answer.
    pub names_bytes: u16,
    /// Not stored for a special file, whose device number takes its place.
    pub parent: Ino,
    /// What the generation differs by from the stored one.
    salt: u32,
}

impl Inode {
    pub fn decode(ino: Ino, bytes: &[u8]) -> Option<Inode> {
        let mut attr = Attr::new(ino, Mode::from_bits(field(bytes, 0, 2) as u32)?);
        let [nlink, uid, gid, flags, generation] =
            [4, 8, 12, 16, 20].map(|at| field(bytes, at, 4) as u32);
        (attr.nlink, attr.uid, attr.gid, attr.generation) = (nlink, uid, gid, generation);
        attr.flags = InodeFlags::from_bits_retain(flags);
        let [size, blocks, mut parent] = [24, 32, 40].map(|at| field(bytes, at, 8));
        (attr.size, attr.allocated) = (size, blocks.checked_mul(BLOCK_BYTES)?);
        if is_special(&attr) {
            (attr.rdev, parent) = (DeviceNumber(parent as u32), 0);
        } else if parent >= FOREIGN {
            parent -= FOREIGN;
        } else if parent > 0 {
            parent |= ino.0 & !MAX_LOCAL;
        }
        [attr.atime, attr.mtime, attr.ctime, attr.btime] =
            [48, 56, 64, 72].map(|at| Timestamp(field(bytes, at, 8) as i64));
        let is_valid =
            bytes.len() == 80 && nlink <= MAX_LINKS && size.max(attr.allocated) <= MAX_FILE_BYTES;
        is_valid.then_some(Inode {
            attr,
            names_bytes: field(bytes, 2, 2) as u16,
            parent: Ino(parent),
            salt: 0,
        })
    }

    fn encode(&self) -> Vec<u8> {
        let Attr { nlink, uid, gid, flags, generation, size, allocated, .. } = self.attr;
        let Attr { mode, rdev, atime, mtime, ctime, btime, .. } = self.attr;
        let parent = match self.parent {
            _ if is_special(&self.attr) => rdev.0.into(),
            Ino(0) => 0,
            parent if subvolume(parent) == subvolume(self.attr.ino) => parent.0 & MAX_LOCAL,
            parent => parent.0 | FOREIGN,
        };
        let generation = generation ^ self.salt;
        let mut bytes = [mode.bits() as u16, self.names_bytes].map(u16::to_le_bytes).concat();
        bytes.extend([nlink, uid, gid, flags.bits(), generation].map(u32::to_le_bytes).concat());
        bytes.extend([size, allocated / BLOCK_BYTES, parent].map(u64::to_le_bytes).concat());
        bytes.extend([atime, mtime, ctime, btime].map(|time| time.0.to_le_bytes()).concat());
        bytes
    }

    pub fn add_links(&mut self, links: i32) -> Result<()> {
        let Attr { ino, nlink, .. } = self.attr;
        let sum = nlink.checked_add_signed(links);
        self.attr.nlink = sum.ok_or_else(|| violated!("{ino:?} has too few links"))?;
        if self.attr.nlink <= MAX_LINKS { Ok(()) } else { Err(Errno::EMLINK) }
    }
}

fn is_special(attr: &Attr) -> bool {
    !matches!(attr.mode.file_type(), FileType::Regular | FileType::Directory | FileType::Symlink)
}

impl Draft<'_> {
    pub fn inode(&self, ino: Ino) -> Result<Inode> {
        let salt = self.salt(ino)?;
        let in_range = (1..=MAX_INDEX).contains(&ino.0);
        let bytes = self.get(key(ino, INODE, 0))?.filter(|_| in_range).ok_or(Errno::ESTALE)?;
        let inode = Inode::decode(ino, &bytes);
        let mut inode = inode.ok_or_else(|| violated!("{ino:?} is malformed"))?;
        (inode.attr.generation, inode.salt) = (inode.attr.generation ^ salt, salt);
        Ok(inode)
    }

    pub fn inode_of_type(&self, ino: Ino, file_type: FileType) -> Result<Inode> {
        let inode = self.inode(ino)?;
        require!(inode.attr.mode.file_type() == file_type, "{ino:?} is no {file_type:?}");
        Ok(inode)
    }

    pub fn save(&mut self, inode: &Inode) {
        self.put(key(inode.attr.ino, INODE, 0), &inode.encode());
    }

    /// Changes an inode and its `ctime`. It is an orphan for as long as it has no links.
    pub fn touch(
        &mut self,
        ino: Ino,
        change: impl FnOnce(&mut Inode) -> Result<()>,
    ) -> Result<Attr> {
        let mut inode = self.inode(ino)?;
        let had_links = inode.attr.nlink > 0;
        change(&mut inode)?;
        inode.attr.ctime = self.cx.now();
        match (had_links, inode.attr.nlink > 0) {
            (true, false) => self.put(orphan_key(ino), &[]),
            (false, true) => self.delete(orphan_key(ino))?,
            _ => {}
        }
        self.save(&inode);
        Ok(inode.attr)
    }

    /// Makes an inode that counts its one name, which the caller adds. Only a link has a `target`.
    pub fn make_inode(&mut self, parent: Ino, new: &NewInode, target: &[u8]) -> Result<Attr> {
        self.room()?;
        let mut attr = new.attr(self.take_number(parent)?, self.cx.now());
        let salt = self.salt(parent)?;
        attr.generation = self.cx.random() as u32 ^ salt;
        attr.size = if new.mode.is_dir() { BLOCK_BYTES } else { target.len() as u64 };
        self.save(&Inode { attr, names_bytes: 0, parent, salt });
        self.put_chunks(key(attr.ino, TARGET, 0), target);
        for xattr in &new.xattrs {
            self.setxattr(attr.ino, &xattr.name, &xattr.value, XattrMode::Either)?;
        }
        self.made = Some(attr);
        Ok(attr)
    }

    /// An unused number in the subvolume of `dir`.
    fn take_number(&mut self, dir: Ino) -> Result<Ino> {
        let mut number = field(&self.get(HINT)?.unwrap_or_default(), 0, 8);
        let base = dir.0 & !MAX_LOCAL;
        // The overlay also knows the inodes that were deleted lately.
        let is_taken = |number: u64| -> Result<bool> {
            let keys = keys_of(Ino(base | number));
            let is_recent = self.volume.overlay.range(keys.clone()).next().is_some();
            Ok(!(2..=MAX_LOCAL).contains(&number) || is_recent || self.first(keys)?.is_some())
        };
        while self.placer.recorded.is_none() && is_taken(number)? {
            number = if number < MAX_LOCAL { number + 1 } else { 2 };
        }
        let ino = Ino(self.cx.fresh(base | number));
        let is_unused =
            (base + 2..=base + MAX_LOCAL).contains(&ino.0) && self.first(keys_of(ino))?.is_none();
        require!(is_unused, "{ino:?} cannot be a new inode's number");
        self.put(HINT, &(ino.0 - base + 1).to_le_bytes());
        Ok(ino)
    }

    pub fn readlink(&self, ino: Ino) -> Result<Vec<u8>> {
        let size = self.inode_of_type(ino, FileType::Symlink)?.attr.size;
        let target = self.join_chunks(keys_from(ino, TARGET, 0))?;
        require!(target.len() as u64 == size, "{ino:?} has a target of the wrong length");
        Ok(target)
    }

    pub fn setattr(&mut self, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        if changes.size.is_some() {
            self.finish_truncation(ino, u64::MAX)?;
        }
        let mut inode = if changes.size.is_some() { self.file(ino)? } else { self.inode(ino)? };
        let old_size = inode.attr.size;
        changes.apply(&mut inode.attr);
        match changes.size {
            Some(size) if size > MAX_FILE_BYTES => return Err(Errno::EFBIG),
            Some(size) if size <= old_size => self.truncate(&mut inode)?,
            _ => self.save(&inode),
        }
        Ok(inode.attr)
    }

    /// Erases an inode that has no links. Its own item goes last, so that it stays an orphan.
    pub fn forget(&mut self, ino: Ino) -> Result<()> {
        if self.inode(ino)?.attr.nlink > 0 {
            return Ok(());
        }
        let (own, last) = (key(ino, INODE, 0), *keys_of(ino).end());
        for (key, value) in self.scan(own + 1..=last).collect::<Result<Vec<_>>>()? {
            if split(key).1 == EXTENT {
                let run = self.decode_extent(key, &value)?.run();
                self.step.releases.push(run);
            }
            self.delete(key)?;
            self.pause()?;
        }
        self.delete(own)?;
        self.delete(orphan_key(ino))
    }
}
