//! A network file system's client. `export` has the server, and `docs/guides/netfs.md` the manual.
//!
//! Each call goes to the server as an [`Op`], so this file does little more than forward calls.
//! `start` begins a session, `link` keeps it alive, [`wire`] has the messages, and [`channel`]
//! encrypts them.
//!
//! The client caches nothing itself. Its [`Config`] makes the host write a file back at `close` and
//! read it again after `open`. That gives close-to-open consistency between clients.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod channel;
mod link;
mod start;
pub mod wire;

use alloc::{collections::BTreeSet, sync::Arc, vec::Vec};
use core::ops::ControlFlow;

use wappa::op::{Entry, Op, Reply};
use wappa::{
    Access, Attr, Config, Context, Declaration, DirEntry, Errno, Failure, Fallocate, FileSystem,
    Handle, Handover, Ino, Lock, LockKind, Mount, Name, NewInode, OpenFlags, Options, Rename,
    Result, Seek, SetAttr, Span, StatFs, SyncLevel, Takeover, XattrMode, sync::Mutex,
    worker::Worker,
};

use crate::wire::{MAX_DATA_BYTES, MAX_ITEMS};
use crate::{link::Link, start::Saved};

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<NetFs>("wappa-netfs", env!("CARGO_PKG_VERSION"))
        .untrusted()
        .with_options(&["keyfile", "timeout", "lifetime"]);

/// One mount.
pub struct NetFs {
    link: Arc<Link>,
    config: Config,
    options: Options,
    /// The files on which this mount may hold byte-range locks. For any other file, the unlock at
    /// `close` need not go to the server.
    locked: Mutex<BTreeSet<Ino>>,
    heartbeat: Mutex<Option<Worker>>,
}

impl NetFs {
    fn ask<T: TryFrom<Reply, Error = Errno>>(&self, cx: &Context, op: Op) -> Result<T> {
        self.link.call(cx, op)?.try_into()
    }

    /// Sends a call that releases something, and ignores the result. If it is lost, the server
    /// releases the resource when the session ends.
    fn tell(&self, cx: &Context, op: Op) {
        let _ = self.link.call(cx, op);
    }
}

impl FileSystem for NetFs {
    fn init(_: &Context, mount: &Mount) -> Result<NetFs, Failure> {
        NetFs::begin(mount)
    }

    fn hand_over(&self, _: &Context, handover: &mut Handover) -> Result<(), Failure> {
        let locked = self.locked.lock().iter().copied().collect();
        handover.put(&Saved { session: self.link.session(), config: self.config, locked })
    }

    fn take_over(_: &Context, mount: &Mount, takeover: &Takeover) -> Result<NetFs, Failure> {
        NetFs::resume(mount, start::key(mount)?, takeover.get()?, None)
    }

    fn config(&self) -> Config {
        self.config
    }

    fn remount(&self, _: &Context, _: bool, options: &Options) -> Result<(), Failure> {
        match options.iter().find(|&(name, value)| self.options.get(name) != Some(value)) {
            Some(_) => Err(Failure::new(Errno::EINVAL, "to change netfs's options, mount it anew")),
            None => Ok(()),
        }
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        *self.heartbeat.lock() = None;
        let synced = self.sync(cx, SyncLevel::Durable);
        self.tell(cx, Op::Destroy);
        synced
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.ask(cx, Op::Lookup { dir, name })
    }

    fn parent(&self, cx: &Context, ino: Ino) -> Result<Ino> {
        self.ask(cx, Op::Parent { ino })
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        self.locked.lock().remove(&ino);
        self.tell(cx, Op::Forget { ino });
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        self.ask(cx, Op::Getattr { ino })
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.ask(cx, Op::Setattr { ino, changes: *changes })
    }

    fn readlink(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.ask(cx, Op::Readlink { ino })
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.ask(cx, Op::Mknod { dir, name, new: new.clone() })
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.ask(cx, Op::Mkdir { dir, name, new: new.clone() })
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.ask(cx, Op::Symlink { dir, name, new: new.clone(), target })
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.ask(cx, Op::Tmpfile { dir, new: new.clone() })
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.ask(cx, Op::Link { ino, dir, name })
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.ask(cx, Op::Unlink { dir, name })
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.ask(cx, Op::Rmdir { dir, name })
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        self.ask(cx, Op::Rename(rename.clone()))
    }

    fn open(&self, cx: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        self.ask(cx, Op::Open { ino, flags })
    }

    fn flush(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<()> {
        self.ask(cx, Op::Flush { ino, handle })
    }

    fn release(&self, cx: &Context, ino: Ino, handle: Handle, flags: OpenFlags) {
        self.tell(cx, Op::Release { ino, handle, flags });
    }

    fn fsync(&self, cx: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.ask(cx, Op::Fsync { ino, data_only })
    }

    fn opendir(&self, cx: &Context, dir: Ino) -> Result<Handle> {
        self.ask(cx, Op::Opendir { dir })
    }

    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        handle: Handle,
        mut position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        loop {
            let limit = MAX_ITEMS as u32;
            let entries: Vec<Entry> = self.ask(cx, Op::Readdir { dir, handle, position, limit })?;
            for entry in &entries {
                let entry = entry.get()?;
                position = entry.next;
                if emit(entry).is_break() {
                    return Ok(());
                }
            }
            if entries.len() < MAX_ITEMS {
                return Ok(());
            }
        }
    }

    fn releasedir(&self, cx: &Context, dir: Ino, handle: Handle) {
        self.tell(cx, Op::Releasedir { dir, handle });
    }

    fn fsyncdir(&self, cx: &Context, dir: Ino, data_only: bool) -> Result<()> {
        self.ask(cx, Op::Fsyncdir { dir, data_only })
    }

    /// Always asks for `Durable`. `Settled` would freeze the volume, which other clients are using.
    fn sync(&self, cx: &Context, _: SyncLevel) -> Result<()> {
        self.ask(cx, Op::Sync(SyncLevel::Durable))
    }

    fn statfs(&self, cx: &Context) -> Result<StatFs> {
        self.ask(cx, Op::Statfs)
    }

    fn getxattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.ask(cx, Op::Getxattr { ino, name })
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.ask(cx, Op::Setxattr { ino, name, value, mode })
    }

    fn listxattr(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.ask(cx, Op::Listxattr { ino })
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.ask(cx, Op::Removexattr { ino, name })
    }

    fn access(&self, cx: &Context, ino: Ino, wanted: Access) -> Result<()> {
        self.ask(cx, Op::Access { ino, wanted })
    }

    fn getlk(&self, cx: &Context, ino: Ino, lock: &Lock) -> Result<Option<Lock>> {
        self.ask(cx, Op::Getlk { ino, lock: *lock })
    }

    fn setlk(&self, cx: &Context, ino: Ino, lock: &Lock) -> Result<()> {
        let op = Op::Setlk { ino, lock: *lock };
        if lock.kind == LockKind::Unlock {
            let may_be_locked = self.locked.lock().contains(&ino);
            return if may_be_locked { self.ask(cx, op) } else { Ok(()) };
        }
        self.locked.lock().insert(ino);
        // The lock's previous holder may have changed the file, so drop the host's cache of it.
        self.ask(cx, op).inspect(|()| self.link.invalidate.inode(ino))
    }

    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.ask(cx, Op::Fallocate { ino, span, how })
    }

    fn read(&self, cx: &Context, ino: Ino, start: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        for part in buffer.chunks_mut(MAX_DATA_BYTES) {
            let (offset, len) = (start.saturating_add(filled as u64), part.len() as u32);
            let data: Vec<u8> = self.ask(cx, Op::Read { ino, offset, len })?;
            part.get_mut(..data.len()).ok_or(Errno::EPROTO)?.copy_from_slice(&data);
            filled += data.len();
            if data.len() < part.len() {
                break;
            }
        }
        Ok(filled)
    }

    fn write(&self, cx: &Context, ino: Ino, mut offset: u64, data: &[u8]) -> Result<()> {
        for data in data.chunks(MAX_DATA_BYTES) {
            self.ask::<()>(cx, Op::Write { ino, offset, data })?;
            offset = offset.saturating_add(data.len() as u64);
        }
        Ok(())
    }

    fn seek(&self, cx: &Context, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        self.ask(cx, Op::Seek { ino, offset, target })
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        self.link.counters(report);
    }
}
