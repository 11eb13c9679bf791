//! From each kind of request to a call of the core, and from its result to an answer. `table` lists
//! them, and each of the other files has the handlers of one subject, with their structures.
//!
//! The kernel has checked permissions, types and rename loops by the time that a request arrives.
//! Beyond decoding, the work here is to keep the kernel's caches right. A node id is an inode number.

mod admission;
mod attributes;
mod bmap;
mod creation;
mod data;
mod files;
mod handles;
mod ioctl;
mod listing;
mod locks;
mod names;
mod reservation;
mod table;
mod xattrs;

use wappa::{Attr, Context, Errno, FileSystem, Ino, Result};
use wappa_core::{Core, OpenFiles, Request, Watcher};

use self::handles::HANDLES;
pub use self::table::{Kind, op, opcode_name, waits_for_others};
use crate::abi::{self, GetattrIn};
use crate::reply::Answer;
use crate::request::Body;
use crate::{Session, system_call};

#[cfg(test)]
pub const STRUCTURES: &[&[abi::Layout]] = &[
    attributes::STRUCTURES,
    bmap::STRUCTURES,
    creation::STRUCTURES,
    data::STRUCTURES,
    files::STRUCTURES,
    ioctl::STRUCTURES,
    listing::STRUCTURES,
    locks::STRUCTURES,
    names::STRUCTURES,
    xattrs::STRUCTURES,
];

/// The number of the open file that a request on a file's data comes through.
pub fn file_number(opcode: u32, mut body: Body) -> Option<u64> {
    match opcode {
        op::READ | op::WRITE | op::FSYNC | op::FALLOCATE | op::LSEEK => body.take().ok(),
        op::SETATTR => {
            let set: attributes::SetattrIn = body.take().ok()?;
            (set.valid & abi::FATTR_FH != 0).then_some(set.fh)
        }
        _ => None,
    }
}

/// One request being served.
pub struct Call<'a> {
    pub session: &'a Session,
    pub request: Request<'a>,
    /// The request's.
    pub fs: &'a dyn FileSystem,
    /// Likewise.
    pub cx: &'a Context<'a>,
    /// The inode that it is about; for a name, the directory.
    pub ino: Ino,
}

impl Call<'_> {
    pub fn run(&self, opcode: u32, body: Body, out: &mut Answer) -> Result<()> {
        if self.core().is_shut_down() && !op::is(opcode, Kind::Teardown) {
            return Err(Errno::EIO);
        }
        if self.ino == HANDLES && !matches!(opcode, op::FORGET | op::BATCH_FORGET) {
            return self.among_handles(opcode, body, out);
        }
        if self.is_shared() && op::is(opcode, Kind::Examines) {
            self.look_for_watcher(opcode, body);
            // No direct request may overtake the answer.
            self.request.lock_shared(self.ino).keep();
        }
        self.dispatch(opcode, body, out)
    }

    /// The kernel checks permissions before it adds a watch, and asks for attributes to do so.
    fn look_for_watcher(&self, opcode: u32, mut body: Body) {
        let has_no_file = |getattr: GetattrIn| getattr.getattr_flags & abi::FUSE_GETATTR_FH == 0;
        let thread = self.cx.caller().pid;
        if opcode == op::GETATTR
            && body.take().is_ok_and(has_no_file)
            && let Some(direct) = self.core().direct()
            && let Some(watcher) = Watcher::behind(thread, system_call::number(thread))
        {
            direct.note_watcher(&self.request, self.ino, watcher);
        }
    }

    fn attr(&self) -> Result<Attr> {
        self.request.getattr(self.ino)
    }

    fn core(&self) -> &Core {
        self.request.core
    }

    fn caches_writes(&self) -> bool {
        self.core().policy.kernel_caches_writes
    }

    fn is_shared(&self) -> bool {
        self.core().policy.is_shared
    }

    fn open_files(&self) -> &OpenFiles {
        &self.core().open_files
    }
}
