//! The test kit as a transport of the hosts' core, so that a test runs the code that a mount runs.
//!
//! It stands where the kernel stands for FUSE: it holds the references, and sets the times of data.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::op::{Op, Reply};
use wappa::{Attr, Context, Errno, FileSystem, Ino, Name, NewInode, Result};
use wappa_core::{Core, Effect, Header, Holder, Policy, Request, WriteOptions};
use wappa_oplog::OpLog;

use super::Verdict;

pub struct Transport {
    core: Core,
    log: Arc<OpLog>,
    requests: AtomicU64,
}

impl Transport {
    /// Serves a new mount.
    pub fn new(fs: Box<dyn FileSystem>) -> Verdict<Transport> {
        Transport::with_log(fs, OpLog::new().map_err(|error| format!("no op log: {error}"))?.into())
    }

    /// Has `fs` serve the mount from now on. It inherits the references.
    pub fn replace(&mut self, fs: Box<dyn FileSystem>) -> Verdict {
        Transport::with_log(fs, self.log.clone()).map(|successor| *self = successor)
    }

    fn with_log(fs: Box<dyn FileSystem>, log: Arc<OpLog>) -> Verdict<Transport> {
        // There is no VFS to take locks, so the core has to take them all, as on a shared mount.
        let policy = Policy { kernel_caches_writes: true, is_shared: true, ..Policy::default() };
        let core = Core::new(fs, log.clone(), policy, String::new());
        let core = core.map_err(|error| format!("no core: {error}"))?;
        Ok(Transport { core, log, requests: AtomicU64::new(1) })
    }

    /// Calls the file system itself, past the core.
    pub fn with_fs<T>(&self, call: impl FnOnce(&dyn FileSystem) -> T) -> T {
        self.core.with_fs(call).expect("a test never finishes the core")
    }

    /// Makes the call that leads to `op`.
    pub fn call(&self, cx: Context, op: &Op) -> Result<Reply> {
        let (id, ino) = (self.requests.fetch_add(1, Relaxed), Ino(0));
        let header = Header { id, opcode: 0, ino, effect: Effect::Changes, holder: Holder::Kernel };
        self.core.serve(&self.core.begin(header), cx, |request| serve(&request, op))?
    }
}

fn serve(request: &Request, op: &Op) -> Result<Reply> {
    let make = |dir, name: Name, new: &NewInode, target: &[u8]| {
        Ok::<_, Errno>(request.make(&request.getattr(dir)?, name, new, target)?.keep().into())
    };
    let remove = |dir, name, is_dir| {
        request.remove(&request.getattr(dir)?, name, is_dir, |_| Ok::<_, Errno>(()))
    };
    Ok(match *op {
        Op::Lookup { dir, name } => request.lookup(dir, name)?.ok_or(Errno::ENOENT)?.keep().into(),
        Op::Forget { ino } => {
            request.forget(ino, u64::MAX);
            ().into()
        }
        Op::Mknod { dir, name, ref new } | Op::Mkdir { dir, name, ref new } => {
            make(dir, name, new, b"")?
        }
        Op::Symlink { dir, name, ref new, target } => make(dir, name, new, target)?,
        Op::Create { dir, name, ref new, flags } => {
            let (file, handle) =
                request.create(&request.getattr(dir)?, name, new, flags, |_| true)?;
            (file.keep(), handle).into()
        }
        Op::Tmpfile { dir, ref new } => request.tmpfile(&request.getattr(dir)?, new)?.keep().into(),
        Op::Link { ino, dir, name } => request.link(ino, dir, name)?.keep().into(),
        Op::Unlink { dir, name } => remove(dir, name, false)?.into(),
        Op::Rmdir { dir, name } => remove(dir, name, true)?.into(),
        Op::Rename(ref rename) => {
            let (from, to) = (request.getattr(rename.from_dir)?, request.getattr(rename.to_dir)?);
            let admit = |_: &Attr, _: Option<&Attr>| Ok::<_, Errno>(());
            request.rename(rename, [&from, &to], admit).map(drop)?.into()
        }
        // One without a `ctime` stands for the host's own, such as that of an access time.
        Op::Setattr { ino, changes } if changes.ctime.is_some() => {
            request.setattr(ino, changes, Default::default())?.into()
        }
        Op::Setxattr { ino, name, value, mode } => {
            request.setxattr(ino, name, value, mode, true)?.into()
        }
        Op::Removexattr { ino, name } => request.removexattr(ino, name)?.into(),
        Op::Write { ino, offset, data } => {
            let _lock = request.lock_shared(ino);
            let written =
                request.write(&request.getattr(ino)?, offset, data, WriteOptions::default());
            written?.cut_by.map_or(Ok(()), Err)?.into()
        }
        Op::Fallocate { ino, span, how } => request.fallocate(ino, span, how)?.into(),
        Op::Seek { ino, offset, target } => request.seek(ino, offset, target)?.into(),
        // The core has no rules for the rest, or they belong to the mapped data path.
        _ => op.apply(request.fs, request.cx)?,
    })
}
