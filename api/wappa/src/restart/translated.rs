//! The file system, behind the host's numbers and handles. Results still have its own.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::ops::{ControlFlow, RangeInclusive};

use super::table::{OpenFile, Step, Table};
use crate::fs::translate_calls;
use crate::sync::Mutex;
use crate::{
    Access, Attr, BackingFile, Caching, ChangedPaths, Checksum, Completion, Config, Context,
    CopyOptions, Difference, DirEntry, Errno, Failure, Fallocate, FileSystem, Handle, Handover,
    Ino, Lock, Mapping, Mount, Moves, Name, NewInode, OpenFlags, Options, Ready, Rename, Result,
    Scrubbed, Seek, SetAttr, Span, StatFs, Subvolume, SyncLevel, Tune, XattrMode,
};

pub struct Translated {
    pub fs: Box<dyn FileSystem>,
    pub table: Arc<Mutex<Table>>,
    /// The table then holds no inodes.
    pub numbers_last: bool,
}

impl Translated {
    /// The file system's own number for an inode, or `ESTALE` if that cannot be found again.
    #[inline(never)]
    pub fn own_number(&self, cx: &Context, sought: Ino) -> Result<Ino> {
        if self.numbers_last {
            return Ok(sought);
        }
        loop {
            let step = self.table.lock().next_step(sought)?;
            match step {
                Step::Found(own) => return Ok(own),
                Step::LookUp { ino, dir, own_dir, name } => {
                    let found = match self.fs.lookup(cx, own_dir, Name::new(&name)?) {
                        Err(Errno::ENOENT) => None,
                        found => Some(found?),
                    };
                    let mut table = self.table.lock();
                    found.map(|attr| table.recognize(ino, &attr)).transpose()?;
                    // Another call may have found it meanwhile, and moved it.
                    if table.old_number(ino).is_some() && table.child(dir, &name) == Some(ino) {
                        table.unlink(dir, &name);
                    }
                }
                Step::Ask { ino, old } => {
                    // If that number has a name, only a generation tells that it is the same file.
                    let attr = self.fs.getattr(cx, old)?;
                    let may_be_another = attr.nlink != 0 && attr.generation == 0;
                    if may_be_another || !self.table.lock().recognize(ino, &attr)? {
                        return Err(Errno::ESTALE);
                    }
                }
            }
        }
    }

    /// The file system's own handle for an open file or directory.
    #[inline(never)]
    pub fn own_handle(&self, cx: &Context, handle: Handle) -> Result<Handle> {
        let file = *self.table.lock().file(handle)?;
        if let Some(own) = file.own {
            return Ok(own);
        }
        let (own_ino, cx) = (self.own_number(cx, file.ino)?, &cx.with_handle(None));
        let opened = match file.flags {
            Some(flags) => self.fs.open(cx, own_ino, flags)?,
            None => self.fs.opendir(cx, own_ino)?,
        };
        let earlier = self.table.lock().file(handle).map(|file| {
            let earlier = file.own;
            file.own.get_or_insert(opened);
            earlier
        });
        // Another call may have opened or closed it meanwhile.
        if earlier != Ok(None) {
            self.close(cx, OpenFile { own: Some(opened), ..file });
        }
        earlier.map(|earlier| earlier.unwrap_or(opened))
    }

    /// Closes a file in the file system, if it is open there.
    pub fn close(&self, cx: &Context, file: OpenFile) {
        let Some(own) = file.own else { return };
        match (self.own_number(cx, file.ino), file.flags) {
            (Ok(ino), Some(flags)) => {
                self.fs.release(cx, ino, own, flags & (OpenFlags::READ | OpenFlags::WRITE));
            }
            (Ok(ino), None) => self.fs.releasedir(cx, ino, own),
            (Err(_), _) => {}
        }
    }

    fn own_context<'a>(&self, cx: &Context<'a>) -> Result<Context<'a>> {
        let own = cx.given_handle().map(|handle| self.own_handle(cx, handle));
        Ok(cx.with_handle(own.transpose()?))
    }

    /// Says that the request may change something from here on, so that a successor looks whether
    /// it has.
    pub fn mark_request(cx: &Context) {
        cx.publish(0);
    }
}

impl FileSystem for Translated {
    fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
        Err(Failure::new(Errno::EINVAL, "only a host can restart a file system"))
    }

    translate_calls!();
}
