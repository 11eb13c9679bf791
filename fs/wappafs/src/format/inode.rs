//! The inode item.

use wappa::{Attr, DeviceNumber, FileType, Ino, InodeFlags, Mode, Subvolume, Timestamp};
use wappa_store::{Key, Transaction, Tree};
use zerocopy::little_endian::{I64, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{
    BLOCK_BYTES, MAX_FILE_BLOCKS, MAX_FILE_BYTES, MAX_INO, MAX_TARGET_BYTES, SubvolumeId, kind,
};

pub(crate) const MAX_LINKS: u32 = i32::MAX as u32;
/// Marks a parent in another subvolume. Others are stored by their local numbers, so that copies can
/// share items.
const FOREIGN: u64 = 1 << 63;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Item {
    mode: U16,
    xattr_list_bytes: U16,
    nlink: U32,
    uid: U32,
    gid: U32,
    flags: U32,
    generation: U32,
    size: U64,
    blocks: U64,
    parent_or_rdev: U64,
    atime: I64,
    mtime: I64,
    ctime: I64,
    btime: I64,
}

const _: () = assert!(size_of::<Item>() == 80);

#[derive(Clone, Copy)]
pub(crate) struct Inode {
    /// `allocated` counts the extents, and not what is pending. `generation` lacks its subvolume's salt.
    pub attr: Attr,
    /// A directory's parent. For a file or a symbolic link, where it was made or last moved to.
    pub parent: Ino,
    /// The length of what `listxattr` returns.
    pub xattr_list_bytes: u16,
}

impl Inode {
    #[inline]
    pub fn key(ino: Ino) -> Key {
        Key::new(ino.0, kind::INODE, 0)
    }

    pub fn new(mut attr: Attr, parent: Ino) -> Inode {
        if attr.mode.is_dir() {
            // Some programs take an empty directory's size for a sign of a special file system.
            attr.size = BLOCK_BYTES;
        }
        Inode { attr, parent, xattr_list_bytes: 0 }
    }

    #[inline]
    pub fn decode(ino: Ino, value: &[u8]) -> Option<Inode> {
        let item = Item::ref_from_bytes(value).ok()?;
        let mut attr = Attr::new(ino, Mode::from_bits(item.mode.get().into())?);
        let extra = item.parent_or_rdev.get();
        let mut parent = match extra {
            1..FOREIGN => Ino(SubvolumeId::of(ino).ino(Ino(0)).0 | extra),
            _ => Ino(extra & !FOREIGN),
        };
        let (size, blocks, nlink) = (item.size.get(), item.blocks.get(), item.nlink.get());
        let is_valid = match attr.mode.file_type() {
            FileType::Regular => size <= MAX_FILE_BYTES && blocks <= MAX_FILE_BLOCKS,
            FileType::Symlink => (1..=MAX_TARGET_BYTES).contains(&size) && blocks == 0,
            FileType::Directory => {
                (1..=MAX_INO).contains(&parent.0)
                    && nlink != 1
                    && (size, blocks) == (BLOCK_BYTES, 0)
            }
            _ => {
                (parent, attr.rdev) = (Ino(0), DeviceNumber(extra.try_into().ok()?));
                (size, blocks) == (0, 0)
            }
        };
        if !is_valid || nlink > MAX_LINKS {
            return None;
        }
        (attr.nlink, attr.size, attr.allocated) = (nlink, size, blocks * BLOCK_BYTES);
        (attr.uid, attr.gid) = (item.uid.get(), item.gid.get());
        attr.flags = InodeFlags::from_bits(item.flags.get())?;
        attr.generation = item.generation.get();
        (attr.atime, attr.mtime) = (Timestamp(item.atime.get()), Timestamp(item.mtime.get()));
        (attr.ctime, attr.btime) = (Timestamp(item.ctime.get()), Timestamp(item.btime.get()));
        Some(Inode { attr, parent, xattr_list_bytes: item.xattr_list_bytes.get() })
    }

    pub fn has_no_links(value: &[u8]) -> bool {
        Item::ref_from_bytes(value).is_ok_and(|item| item.nlink == 0)
    }

    pub fn put(&self, transaction: &mut Transaction) {
        let attr = &self.attr;
        let parent_or_rdev = match attr.mode.file_type() {
            FileType::Directory | FileType::Regular | FileType::Symlink => self.stored_parent(),
            _ => attr.rdev.0.into(),
        };
        let item = Item {
            mode: U16::new(attr.mode.bits() as u16),
            xattr_list_bytes: self.xattr_list_bytes.into(),
            nlink: attr.nlink.into(),
            uid: attr.uid.into(),
            gid: attr.gid.into(),
            flags: (attr.flags & InodeFlags::all()).bits().into(),
            generation: attr.generation.into(),
            size: attr.size.into(),
            blocks: (attr.allocated / BLOCK_BYTES).into(),
            parent_or_rdev: parent_or_rdev.into(),
            atime: attr.atime.0.into(),
            mtime: attr.mtime.0.into(),
            ctime: attr.ctime.0.into(),
            btime: attr.btime.0.into(),
        };
        transaction.put(Tree::Durable, Inode::key(attr.ino), item.as_bytes());
    }

    #[inline]
    fn stored_parent(&self) -> u64 {
        match self.parent {
            parent if SubvolumeId::of(parent) == SubvolumeId::of(self.attr.ino) => {
                Subvolume::local_number(parent)
            }
            Ino(0) => 0,
            parent => parent.0 | FOREIGN,
        }
    }

    pub fn file_type(&self) -> FileType {
        self.attr.mode.file_type()
    }
}
