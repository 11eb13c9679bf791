//! The regular files that the kernel has open. It knows each by a number of ours, since a file
//! system's own handles need not differ from each other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde::{Deserialize, Serialize};
use wappa::sync::Mutex;
use wappa::{Caller, Context, Errno, FileSystem, Handle, Ino, OpenFlags, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenFile {
    pub ino: Ino,
    pub handle: Handle,
    pub flags: OpenFlags,
    /// The kernel does not say who closes a file.
    pub opener: Caller,
    /// Who has taken locks through this file, and not closed it since.
    pub lock_owners: Vec<u64>,
}

impl OpenFile {
    pub fn release(&self, fs: &dyn FileSystem, cx: &Context) {
        let flags = self.flags & (OpenFlags::READ | OpenFlags::WRITE);
        fs.release(&cx.on_behalf_of(self.opener), self.ino, self.handle, flags);
    }

    fn is_writable(&self) -> bool {
        self.flags.contains(OpenFlags::WRITE)
    }
}

#[derive(Default)]
pub struct OpenFiles(Mutex<Table>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table {
    files: HashMap<u64, OpenFile>,
    last_number: u64,
    writers: HashMap<Ino, Writers>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Writers {
    count: usize,
    /// The size of a writeback that found no room, until a writer has heard of it.
    lacked_bytes: Option<u64>,
}

impl From<Table> for OpenFiles {
    fn from(table: Table) -> OpenFiles {
        OpenFiles(table.into())
    }
}

impl OpenFiles {
    pub fn save(&self) -> Table {
        self.0.lock().clone()
    }

    pub fn insert(&self, file: OpenFile) -> u64 {
        let table = &mut *self.0.lock();
        if file.is_writable() {
            table.writers.entry(file.ino).or_default().count += 1;
        }
        table.last_number += 1;
        table.files.insert(table.last_number, file);
        table.last_number
    }

    pub fn with<T>(&self, number: u64, visit: impl FnOnce(&mut OpenFile) -> T) -> Result<T> {
        self.0.lock().files.get_mut(&number).map(visit).ok_or(Errno::EBADF)
    }

    pub fn remove(&self, number: u64) -> Result<OpenFile> {
        let mut table = self.0.lock();
        let file = table.files.remove(&number).ok_or(Errno::EBADF)?;
        if let (true, Entry::Occupied(mut writers)) =
            (file.is_writable(), table.writers.entry(file.ino))
        {
            writers.get_mut().count -= 1;
            if writers.get().count == 0 {
                writers.remove();
            }
        }
        Ok(file)
    }

    pub fn remove_all(&self) -> impl Iterator<Item = OpenFile> {
        std::mem::take(&mut *self.0.lock()).files.into_values()
    }

    /// Whether the kernel may hold data or times of this file that we have not seen. It writes both
    /// back at the last close.
    pub fn has_writers(&self, ino: Ino) -> bool {
        self.0.lock().writers.contains_key(&ino)
    }

    pub fn being_written(&self) -> Vec<Ino> {
        self.0.lock().writers.keys().copied().collect()
    }

    pub fn note_lack_of_space(&self, ino: Ino, bytes: u64) {
        if let Some(writers) = self.0.lock().writers.get_mut(&ino) {
            writers.lacked_bytes = Some(bytes);
        }
    }

    /// Takes that note, if the file with this number is one of the writers.
    pub fn take_lack_of_space(&self, number: u64) -> Option<u64> {
        let mut table = self.0.lock();
        let ino = table.files.get(&number).filter(|file| file.is_writable())?.ino;
        table.writers.get_mut(&ino)?.lacked_bytes.take()
    }

    pub fn count(&self) -> usize {
        self.0.lock().files.len()
    }
}
