//! The exported file system. The server is its host, so it must keep the host's side of the trait's
//! contract.
//!
//! Each client's own host locks inodes only against that client's other calls. So the server adds
//! one reader-writer lock, which is coarser than the contract requires. Calls that change names or
//! attributes, and `forget`, take it exclusively, and all others take it shared. It also keeps the
//! checks in `rules` true until the call is made.
//!
//! A session holds a reference to each inode that it has named or been told of, until it sends
//! `forget`. The file system gets `forget` when the last session has dropped its reference.

use netfs::wire::{Removal, SessionId};
use wappa::op::{Op, Reply};
use wappa::sync::{Mutex, RwLock};
use wappa::{
    Attr, Caller, Config, Context, Declaration, Errno, Failure, Features, FileSystem, FileType,
    Ino, Mount, Name, OpenFlags, Result,
};

use crate::references::{Opened, References, SessionReferences};

pub struct Export {
    pub fs: Box<dyn FileSystem>,
    pub config: Config,
    pub read_only: bool,
    call_lock: RwLock<()>,
    /// Never held during a call into the file system.
    pub references: Mutex<References>,
}

/// One call of one session.
pub struct Call<'a> {
    pub export: &'a Export,
    pub cx: &'a Context<'a>,
    session: SessionId,
    /// The names that this call is going to remove or move, with the types of their files.
    leaving: Vec<(Removal, FileType)>,
}

pub fn own_context() -> Context<'static> {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    Context::current(Caller::new(uid.as_raw(), gid.as_raw(), std::process::id()))
}

fn changes_metadata(op: &Op) -> bool {
    use Op::*;
    matches!(op, Mknod { .. } | Mkdir { .. } | Symlink { .. } | Tmpfile { .. } | Link { .. })
        || matches!(op, Unlink { .. } | Rmdir { .. } | Rename(_) | Fallocate { .. })
        || matches!(op, Setattr { .. } | Setxattr { .. } | Removexattr { .. })
}

fn writes(op: &Op) -> bool {
    match op {
        Op::Open { flags, .. } => flags.contains(OpenFlags::WRITE),
        _ => matches!(op, Op::Write { .. }) || changes_metadata(op),
    }
}

impl Export {
    pub fn new(declaration: &Declaration, mount: &Mount) -> Result<Export, Failure> {
        let fs = wappa::streamed(declaration.init(&own_context(), mount)?, mount)?;
        let (config, read_only) = (fs.config(), mount.read_only);
        wappa::host::check_recorder(&*fs, &own_context(), read_only)?;
        Ok(Export {
            fs,
            config,
            read_only,
            call_lock: RwLock::default(),
            references: Mutex::default(),
        })
    }

    pub fn unmount(self) -> Result<()> {
        self.fs.destroy(&own_context())
    }

    pub fn call(&self, session: SessionId, cx: &Context, op: &Op) -> Result<Reply> {
        if self.read_only && writes(op) {
            return Err(Errno::EROFS);
        }
        let runs_alone = changes_metadata(op) || matches!(op, Op::Forget { .. });
        let _guard =
            if runs_alone { Ok(self.call_lock.write()) } else { Err(self.call_lock.read()) };
        let mut call = Call { export: self, cx, session, leaving: Vec::new() };
        let result = call.check(op).and_then(|is_needed| match is_needed {
            true => call.make(op),
            false => Ok(Reply::Done(())),
        });
        call.finish(result.is_ok());
        result
    }

    /// Closes all the open files of a session that has ended, and drops its references.
    pub fn release_all(&self, session: SessionId) {
        let (_guard, cx) = (self.call_lock.write(), &own_context());
        let left = self.references.lock().remove(session);
        left.into_iter().for_each(|(ino, opened)| self.drop_reference(cx, ino, opened));
    }

    fn drop_reference(&self, cx: &Context, ino: Ino, opened: Vec<Opened>) {
        opened.into_iter().for_each(|opened| self.close(cx, ino, opened));
        if !self.references.lock().is_held(ino) {
            self.fs.forget(cx, ino);
        }
    }

    fn close(&self, cx: &Context, ino: Ino, opened: Opened) {
        match opened {
            Opened::File(handle, flags) => self.fs.release(cx, ino, handle, flags),
            Opened::Directory(handle) => self.fs.releasedir(cx, ino, handle),
        }
    }
}

impl Call<'_> {
    /// The attributes of an inode that the client names, to which the session then holds a
    /// reference. The client may send any number.
    pub fn inode(&self, ino: Ino) -> Result<Attr> {
        if ino == Ino(0) {
            return Err(Errno::ESTALE);
        }
        self.export.fs.getattr(self.cx, ino).inspect(|_| self.with_references(|it| it.hold(ino)))
    }

    /// Looks up a name that this call is going to remove or move, and notes it for `finish`. The
    /// client's own view of the name may be out of date.
    pub fn victim(&mut self, dir: Ino, name: Name) -> Result<Option<Attr>> {
        let attr = match self.export.fs.lookup(self.cx, dir, name) {
            Err(Errno::ENOENT) => return Ok(None),
            found => found?,
        };
        let removal = Removal { ino: attr.ino, dir, name: name.as_bytes().to_vec() };
        self.leaving.push((removal, attr.mode.file_type()));
        Ok(Some(attr))
    }

    /// Makes a call that has passed its checks, and translates between the client's handles and the
    /// file system's.
    fn make(&self, op: &Op) -> Result<Reply> {
        let (export, fs, cx) = (self.export, &*self.export.fs, self.cx);
        let reply = match *op {
            Op::Open { ino, flags } => {
                self.with_references(|it| it.check_room())?;
                let mode = flags & (OpenFlags::READ | OpenFlags::WRITE);
                let opened = Opened::File(fs.open(cx, ino, flags)?, mode);
                self.with_references(|it| it.add(ino, opened)).into()
            }
            Op::Opendir { dir } => {
                self.with_references(|it| it.check_room())?;
                let opened = Opened::Directory(fs.opendir(cx, dir)?);
                self.with_references(|it| it.add(dir, opened)).into()
            }
            Op::Flush { ino, handle } => match self.with_references(|it| it.get(ino, handle))? {
                Opened::File(..) if !export.config.features.contains(Features::FLUSH) => ().into(),
                Opened::File(handle, _) => Op::Flush { ino, handle }.apply(fs, cx)?,
                Opened::Directory(_) => return Err(Errno::EISDIR),
            },
            Op::Readdir { dir, handle, position, limit } => {
                let Opened::Directory(handle) = self.with_references(|it| it.get(dir, handle))?
                else {
                    return Err(Errno::ENOTDIR);
                };
                Op::Readdir { dir, handle, position, limit }.apply(fs, cx)?
            }
            Op::Release { ino, handle, .. } | Op::Releasedir { dir: ino, handle } => {
                export.close(cx, ino, self.with_references(|it| it.take(ino, handle))?);
                Reply::Done(())
            }
            Op::Forget { ino } => {
                export.drop_reference(
                    cx,
                    ino,
                    self.with_references(|it| it.drop_reference(ino)).ok_or(Errno::ESTALE)?,
                );
                Reply::Done(())
            }
            Op::Getlk { ino, lock } => {
                export.references.lock().conflict(self.session, ino, lock).into()
            }
            Op::Setlk { ino, lock } => {
                export.references.lock().set_lock(self.session, ino, lock)?.into()
            }
            Op::Getattr { ino } => self.inode(ino)?.into(),
            _ => op.apply(fs, cx)?,
        };
        if let Reply::Attr(attr) = &reply {
            self.with_references(|it| it.hold(attr.ino));
        }
        Ok(reply)
    }

    /// Tells the other sessions of the removed names, and releases the inodes that `victim` looked
    /// up.
    ///
    /// Only regular files are announced, since they are what takes space. A late invalidation of a
    /// directory could also disturb a new directory of the same name in a client's cache.
    fn finish(mut self, has_succeeded: bool) {
        for (removal, file_type) in &self.leaving {
            if has_succeeded && *file_type == FileType::Regular {
                self.export.references.lock().announce(removal, self.session);
            }
        }
        self.leaving.dedup_by_key(|(removal, _)| removal.ino);
        self.leaving
            .iter()
            .for_each(|(it, _)| self.export.drop_reference(self.cx, it.ino, Vec::new()));
    }

    fn with_references<T>(&self, act: impl FnOnce(&mut SessionReferences) -> T) -> T {
        act(self.export.references.lock().of(self.session))
    }
}
