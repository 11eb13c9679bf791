//! Listing directories.

use std::ops::ControlFlow;

use rustix::fs::OFlags;
use wappa::{Access, Errno, Features, FileType, Handle, Ino, Name, Result};
use wappa_core::Reference;

use super::Call;
use crate::abi::{self, EntryOut, OpenOut, ReadIn, ReleaseIn, structures};
use crate::connection::MAX_DATA_BYTES;
use crate::reply::Answer;

structures! {
    Dirent = fuse_dirent { ino: u64, off: u64, namelen: u32, r#type: u32 }
}

const ALIGNMENT: usize = 8;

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
        if self.session.connection.settings.skips_opendir() {
            // The kernel never asks again, and sends no `RELEASEDIR` either.
            return Err(Errno::ENOSYS);
        }
        self.request.check_access(self.ino, Access::READ)?;
        let open_flags = match self.core().config.entry_lifetime {
            None if !self.is_shared() => abi::FOPEN_CACHE_DIR | abi::FOPEN_KEEP_CACHE,
            _ => 0,
        };
        Ok(OpenOut { fh: self.fs.opendir(self.cx, self.ino)?.0, open_flags, backing_id: 0 })
    }

    pub(super) fn releasedir(&self, release: ReleaseIn) -> Result<()> {
        self.fs.releasedir(self.cx, self.ino, Handle(release.fh));
        Ok(())
    }

    /// Unless inode numbers last, one from a listing may mean nothing until its name is looked up.
    fn find_listed(&self, name: &[u8], ino: Ino) -> Option<Reference<'_>> {
        match self.request.has(Features::EXPORT) {
            true => self.request.lookup_number(ino).ok(),
            false => self.request.lookup(self.ino, Name::new(name).ok()?).ok()?,
        }
    }

    pub(super) fn readdir(&self, read: ReadIn, with_attrs: bool, out: &mut Answer) -> Result<()> {
        let mut batch = Batch {
            entries: Vec::new(),
            names: Vec::new(),
            room: MAX_DATA_BYTES.min(read.size as usize),
            bytes_before_name: size_of::<Dirent>()
                + usize::from(with_attrs) * size_of::<EntryOut>(),
        };
        let _lock = self.request.lock_shared(self.ino);
        let add = &mut |name: &[u8], ino, file_type, next| batch.add(name, ino, file_type, next);
        match self.session.connection.settings.skips_opendir() {
            true => self.request.open_and_list(self.ino, read.offset, add)?,
            false => self.request.list(self.ino, Handle(read.fh), read.offset, add)?,
        }

        let mut names = &batch.names[..];
        for entry in &batch.entries {
            let name = names.split_off(..entry.namelen as usize).ok_or(Errno::EIO)?;
            if with_attrs {
                // Without attributes the kernel takes no reference, and looks the name up if need be.
                let is_dots = matches!(name, b"." | b"..");
                let found = (!is_dots).then(|| self.find_listed(name, Ino(entry.ino)));
                out.put(&found.flatten().map(|it| self.entry_out(&it.keep())).unwrap_or_default())?;
            }
            out.put(entry)?;
            out.put(name)?;
            out.put(&[0u8; ALIGNMENT][..name.len().next_multiple_of(ALIGNMENT) - name.len()])?;
        }
        if read.offset == 0 && !OFlags::from_bits_retain(read.flags).contains(OFlags::NOATIME) {
            self.request.note_access(self.ino, true);
        }
        Ok(())
    }
}
