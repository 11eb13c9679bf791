//! Listing directories.
//!
//! `.` and `..` take the first two positions, so an application's positions are the file system's
//! plus two.

use std::ops::ControlFlow;

use wappa::{Errno, FileType, Handle, Ino, Result};

use crate::Request;

const DOTS: u64 = 2;

/// Takes a name, its inode and type, and the position after it.
pub type Emit<'a> = dyn FnMut(&[u8], Ino, FileType, u64) -> ControlFlow<()> + 'a;

impl Request<'_> {
    /// Lists an open directory from `position`, until `emit` breaks or the entries end.
    pub fn list(&self, dir: Ino, handle: Handle, position: u64, emit: &mut Emit) -> Result<()> {
        let _lock = self.lock_shared(dir);
        if position < 1 && emit(b".", dir, FileType::Directory, 1).is_break() {
            return Ok(());
        }
        if position < DOTS {
            let parent = match self.fs.parent(self.cx, dir) {
                Err(Errno::EOPNOTSUPP) => dir,
                parent => parent?,
            };
            if emit(b"..", parent, FileType::Directory, DOTS).is_break() {
                return Ok(());
            }
        }
        self.fs.readdir(self.cx, dir, handle, position.saturating_sub(DOTS), &mut |entry| {
            let next = entry.next.saturating_add(DOTS);
            emit(entry.name.as_bytes(), entry.ino, entry.file_type, next)
        })
    }

    /// Likewise, and opens the directory only for as long as that takes.
    pub fn open_and_list(&self, dir: Ino, position: u64, emit: &mut Emit) -> Result<()> {
        let _lock = self.lock_shared(dir);
        let handle = self.fs.opendir(self.cx, dir)?;
        let listed = self.list(dir, handle, position, emit);
        self.fs.releasedir(self.cx, dir, handle);
        listed
    }
}
