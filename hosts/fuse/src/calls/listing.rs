//! Listing directories.
//!
//! `.` and `..` take the first two positions, so an application's positions are the file system's
//! plus two.

use std::ops::ControlFlow;

use rustix::fs::OFlags;
use wappa::{Access, Errno, FileType, Handle, Ino, Result};

use super::Call;
use crate::abi::{self, Dirent, EntryOut, OpenOut, ReadIn, ReleaseIn};
use crate::connection::MAX_DATA_BYTES;
use crate::reply::Answer;

const DOTS: u64 = 2;
const ALIGNMENT: usize = 8;

/// Takes a name, its inode and type, and the position after it.
pub type Emit<'a> = dyn FnMut(&[u8], Ino, FileType, u64) -> ControlFlow<()> + 'a;

/// The entries that fit one answer. The file system's callback may not call back into it, so their
/// attributes have to wait until it has returned.
struct Batch {
    entries: Vec<Dirent>,
    /// Their names, one after another.
    names: Vec<u8>,
    room: usize,
    bytes_before_name: usize,
}

impl Batch {
    fn add(&mut self, name: &[u8], ino: Ino, file_type: FileType, next: u64) -> ControlFlow<()> {
        let bytes = (self.bytes_before_name + name.len()).next_multiple_of(ALIGNMENT);
        let Some(room) = self.room.checked_sub(bytes) else { return ControlFlow::Break(()) };
        self.room = room;
        let (namelen, r#type) = (name.len() as u32, file_type as u32);
        self.entries.push(Dirent { ino: ino.0, off: next, namelen, r#type });
        self.names.extend_from_slice(name);
        ControlFlow::Continue(())
    }
}

impl Call<'_> {
    pub(super) fn opendir(&self) -> Result<OpenOut> {
        self.check_access(Access::READ)?;
        let open_flags = match self.session.config.entry_lifetime {
            None if !self.settings().is_shared => abi::FOPEN_CACHE_DIR | abi::FOPEN_KEEP_CACHE,
            _ => 0,
        };
        Ok(OpenOut { fh: self.fs.opendir(self.cx, self.ino)?.0, open_flags, _backing_id: 0 })
    }

    pub(super) fn releasedir(&self, release: ReleaseIn) -> Result<()> {
        self.fs.releasedir(self.cx, self.ino, Handle(release.fh));
        Ok(())
    }

    pub(super) fn readdir(&self, read: ReadIn, with_attrs: bool, out: &mut Answer) -> Result<()> {
        let mut batch = Batch {
            entries: Vec::new(),
            names: Vec::new(),
            room: MAX_DATA_BYTES.min(read.size as usize),
            bytes_before_name: size_of::<Dirent>()
                + usize::from(with_attrs) * size_of::<EntryOut>(),
        };
        let _listing = self.session.inode_locks.shared(self.ino);
        self.list(Handle(read.fh), read.offset, &mut |name, ino, file_type, next| {
            batch.add(name, ino, file_type, next)
        })?;

        let mut names = &batch.names[..];
        for entry in &batch.entries {
            let name = names.split_off(..entry.namelen as usize).ok_or(Errno::EIO)?;
            if with_attrs {
                // Without attributes the kernel takes no reference, and looks the name up if need be.
                let held = (entry.off > DOTS).then(|| self.hold_numbered(Ino(entry.ino)).ok());
                out.put(&held.flatten().map(|attr| self.entry_out(&attr)).unwrap_or_default())?;
            }
            out.put(entry)?;
            out.put(name)?;
            out.put(&[0u8; ALIGNMENT][..name.len().next_multiple_of(ALIGNMENT) - name.len()])?;
        }
        if read.offset == 0 && !OFlags::from_bits_retain(read.flags).contains(OFlags::NOATIME) {
            self.note_access(true);
        }
        Ok(())
    }

    pub(crate) fn list(&self, handle: Handle, position: u64, add: &mut Emit) -> Result<()> {
        if position < 1 && add(b".", self.ino, FileType::Directory, 1).is_break() {
            return Ok(());
        }
        if position < DOTS {
            let parent = match self.fs.parent(self.cx, self.ino) {
                Err(Errno::EOPNOTSUPP) => self.ino,
                parent => parent?,
            };
            if add(b"..", parent, FileType::Directory, DOTS).is_break() {
                return Ok(());
            }
        }
        self.fs.readdir(self.cx, self.ino, handle, position.saturating_sub(DOTS), &mut |entry| {
            let next = entry.next.saturating_add(DOTS);
            add(entry.name.as_bytes(), entry.ino, entry.file_type, next)
        })
    }
}
