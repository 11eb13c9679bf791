//! A small persistent file system. Inodes, names and even data are items in a [`Store`], which
//! provides crash consistency, recovery and live upgrades with almost no code here.
//!
//! `items` defines the keys and values, `names` has the directory operations, and `data` the file
//! contents. For simplicity, one reader-writer lock covers the whole file system.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod data;
mod items;
mod names;

use alloc::{vec, vec::Vec};
use core::ops::ControlFlow::{self, Break};

use wappa::sync::RwLock;
use wappa::{
    Attr, Config, Context, Declaration, DirEntry, Errno, Failure, FileSystem, FileType, Format,
    Grow, Grown, Handle, Handover, Ino, Mode, Mount, Name, NewInode, Options, Rename, Result,
    SetAttr, Start, StatFs, SyncLevel, Takeover,
};
use wappa_store::{Need, Schema, Store, Transaction, Tree::Durable};

use crate::items::{ENTRY, Entry, ORPHAN, keys, put_inode};

const SCHEMA: Schema = Schema::new("tinyfs", 1);

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<TinyFs>(SCHEMA.name, env!("CARGO_PKG_VERSION")).on_device();

struct TinyFs {
    store: Store,
    lock: RwLock<()>,
}

impl FileSystem for TinyFs {
    fn format(cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure> {
        let (mode, owner) = (Mode::new(FileType::Directory, 0o755), cx.caller());
        let mut first = Transaction::new(Need::Growth);
        put_inode(
            &mut first,
            &NewInode::new(mode, owner.uid, owner.gid).attr(Ino::ROOT, cx.now()),
        )?;
        Store::format(cx, mount, &SCHEMA, &how.label, &first)
    }

    fn grow(_: &Context, mount: &Mount, how: &Grow) -> Result<Grown, Failure> {
        Store::grow(mount, &SCHEMA, how)
    }

    fn init(cx: &Context, mount: &Mount) -> Result<TinyFs, Failure> {
        let fs = TinyFs { store: Store::open(cx, mount, &SCHEMA)?, lock: RwLock::new(()) };
        // Erase the files that were unlinked but still open when the volume was last used. Do so
        // only in a real mount: when a server restarts after a crash, they may still be open.
        if mount.start == Start::Mounting && !mount.read_only {
            while let Some(orphan) = fs.first_in(keys(Ino(0), ORPHAN, 0))? {
                fs.erase(cx, Ino(orphan.index()))?;
            }
        }
        Ok(fs)
    }

    fn take_over(_: &Context, mount: &Mount, takeover: &Takeover) -> Result<TinyFs, Failure> {
        Ok(TinyFs { store: Store::take_over(mount, &SCHEMA, takeover)?, lock: RwLock::new(()) })
    }

    fn prepare_handover(&self, _: &Context) -> Result<(), Failure> {
        Ok(self.store.prepare_handover()?)
    }

    fn hand_over(&self, _: &Context, handover: &mut Handover) -> Result<(), Failure> {
        self.store.hand_over(handover)
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        config.max_file_bytes = 1 << 60;
        config
    }

    fn destroy(&self, _: &Context) -> Result<()> {
        self.store.settle()
    }

    fn remount(&self, cx: &Context, read_only: bool, _: &Options) -> Result<(), Failure> {
        self.store.set_read_only(cx, read_only)
    }

    fn shrink(&self, pages: u64) -> u64 {
        self.store.shrink(pages)
    }

    fn sync(&self, _: &Context, _: SyncLevel) -> Result<()> {
        self.store.sync()
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        let (usage, mut stat) = (self.store.usage(), StatFs::default());
        (stat.blocks, stat.blocks_free, stat.blocks_available) =
            (usage.total, usage.free, usage.available);
        Ok(stat)
    }

    fn lookup(&self, _: &Context, dir: Ino, name: Name) -> Result<Attr> {
        let _shared = self.lock.read();
        self.inode(self.find(dir, name)?.map_err(|_| Errno::ENOENT)?.ino)
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        let _alone = self.lock.write();
        if self.inode(ino).is_ok_and(|attr| attr.nlink == 0) {
            // If this fails, the orphan item stays, and the next mount erases the rest.
            let _ = self.erase(cx, ino);
        }
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        self.inode(ino)
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let _alone = self.lock.write();
        let (mut attr, mut change) = (self.inode(ino)?, Transaction::new(Need::Upkeep));
        changes.apply(&mut attr);
        if changes.size.is_some() {
            self.cut_data(cx, &mut change, &mut attr)?;
        }
        put_inode(&mut change, &attr)?;
        self.store.apply(cx, &change).map(|()| attr)
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        let link = self.inode(ino)?;
        let mut target = vec![0; link.size.min(4095) as usize];
        self.read_data(&link, 0, &mut target).map(|_| target)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, dir, name, new, &[])
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, dir, name, new, &[])
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.make(cx, dir, name, new, target)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let _alone = self.lock.write();
        let mut attr = self.inode(ino)?;
        (attr.nlink, attr.ctime) = (attr.nlink.checked_add(1).ok_or(Errno::EMLINK)?, cx.now());
        self.add_name(cx, Transaction::new(Need::Growth), &attr, dir, name)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove_name(cx, dir, name)
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove_name(cx, dir, name)
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        self.move_name(cx, rename)
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        let outcome = self.store.scan(Durable, keys(dir, ENTRY, position), |key, value| {
            let entry = Entry::decode(key, value).and_then(|(entry, name)| {
                Some(DirEntry::new(
                    Name::new(name).ok()?,
                    entry.ino,
                    entry.file_type,
                    key.index() + 1,
                ))
            });
            entry.map_or(Break(Err(Errno::EUCLEAN)), |entry| emit(entry).map_break(Ok))
        })?;
        outcome.unwrap_or(Ok(()))
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let _shared = self.lock.read();
        self.read_data(&self.inode(ino)?, offset, buffer)
    }

    fn write(&self, cx: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        let _alone = self.lock.write();
        self.write_data(cx, &mut self.inode(ino)?, offset, data)
    }
}
