//! The regular files that the kernel has open, in the op log's tables.
//!
//! It knows each by the id of the request that opened it. A file system's own handles need not
//! differ from each other, and a second attempt at the request finds its entry there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rustix::fs::OFlags;
use wappa::sync::Mutex;
use wappa::{Caller, Context, Errno, FileSystem, Handle, Ino, OpenFlags, Result};
use wappa_oplog::Table;

/// One `open` that has not been released.
#[derive(Clone, Copy)]
pub struct OpenFile {
    /// The file.
    pub ino: Ino,
    /// What the file system's `open` returned.
    pub handle: Handle,
    /// How it was opened.
    pub flags: OpenFlags,
    /// Those of [`OpenFile::STATUS`] that it has. Some requests do not repeat them.
    pub status: OFlags,
    /// The kernel does not say who closes a file.
    pub opener: Caller,
}

impl OpenFile {
    /// The flags of `open` that concern only the host. None has a bit of [`OpenFlags`].
    pub const STATUS: OFlags = OFlags::SYNC.union(OFlags::NOATIME);

    /// Tells the file system that it is closed.
    pub fn release(&self, fs: &dyn FileSystem, cx: &Context) {
        let flags = self.flags & (OpenFlags::READ | OpenFlags::WRITE);
        fs.release(&cx.on_behalf_of(self.opener), self.ino, self.handle, flags);
    }

    /// Whether it was opened for writing.
    pub fn is_writable(&self) -> bool {
        self.flags.contains(OpenFlags::WRITE)
    }

    fn can_map_for_writing(&self) -> bool {
        self.flags.contains(OpenFlags::READ | OpenFlags::WRITE)
    }

    fn encode(self) -> [u64; 4] {
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let Caller { uid, gid, pid, .. } = self.opener;
        [
            self.ino.0,
            self.handle.0,
            join(self.flags.bits() | self.status.bits(), pid),
            join(uid, gid),
        ]
    }

    fn decode([ino, handle, flags_and_pid, ids]: [u64; 4]) -> OpenFile {
        let bits = (flags_and_pid >> 32) as u32;
        let flags = OpenFlags::from_bits_truncate(bits);
        let status = OFlags::from_bits_retain(bits) & OpenFile::STATUS;
        let opener = Caller::new((ids >> 32) as u32, ids as u32, flags_and_pid as u32);
        OpenFile { ino: Ino(ino), handle: Handle(handle), flags, status, opener }
    }
}

/// The table of them.
pub struct OpenFiles(Mutex<State>);

struct State {
    files: Table<4>,
    /// A file's number, and someone who has taken locks through it and not closed it since.
    lockers: Table<2>,
    /// The same, by file.
    lock_owners: HashMap<u64, Vec<u64>>,
    users: HashMap<Ino, Users>,
}

#[derive(Default)]
struct Users {
    count: usize,
    writers: usize,
    mappers: usize,
    /// See [`OpenFiles::doubt_size`].
    is_size_doubtful: bool,
    writes: Writes,
}

/// What is known of the writes that the kernel caches for a file, until its last writer leaves.
#[derive(Default)]
pub struct Writes {
    /// No write that was admitted reaches beyond this.
    pub end: u64,
    /// Whether space has been reserved for any of them.
    pub has_reservations: bool,
    /// Whether the next is checked although there is room, as a sample.
    pub is_sampled: bool,
    /// Why one has failed, until a writer has heard of it.
    pub failure: Option<Errno>,
    /// A thread that is known to have the file mapped.
    pub mapper: Option<u32>,
}

/// The kernel scrambles owners, so two pairs all but never meet.
fn locker_key(number: u64, owner: u64) -> u64 {
    (number ^ owner).max(1)
}

impl OpenFiles {
    pub(crate) fn new(files: Table<4>, lockers: Table<2>) -> OpenFiles {
        let (mut lock_owners, mut users) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (_, [number, owner]) in lockers.iter() {
            lock_owners.entry(number).or_default().push(owner);
        }
        for file in files.iter().map(|(_, file)| OpenFile::decode(file)) {
            count_user(&mut users, file);
        }
        OpenFiles(State { files, lockers, lock_owners, users }.into())
    }

    pub(crate) fn insert(&self, number: u64, file: OpenFile) -> Result<()> {
        let state = &mut *self.0.lock();
        if !state.files.insert(number, file.encode()) {
            return Err(Errno::ENOMEM);
        }
        count_user(&mut state.users, file);
        Ok(())
    }

    /// The file with this number, or `EBADF`.
    pub fn get(&self, number: u64) -> Result<OpenFile> {
        self.0.lock().files.get(number).map(OpenFile::decode).ok_or(Errno::EBADF)
    }

    /// Returns what was known of the writes, if no writer is left.
    pub fn remove(&self, number: u64, file: OpenFile) -> Option<Writes> {
        let state = &mut *self.0.lock();
        for owner in state.lock_owners.remove(&number).unwrap_or_default() {
            state.lockers.remove(locker_key(number, owner));
        }
        state.files.remove(number);
        let Entry::Occupied(mut entry) = state.users.entry(file.ino) else { return None };
        let users = entry.get_mut();
        users.count -= 1;
        users.writers -= usize::from(file.is_writable());
        users.mappers -= usize::from(file.can_map_for_writing());
        let writes = (users.writers == 0).then(|| std::mem::take(&mut users.writes));
        if users.count == 0 {
            entry.remove();
        }
        writes
    }

    pub(crate) fn all(&self) -> Vec<(u64, OpenFile)> {
        self.0.lock().files.iter().map(|(number, file)| (number, OpenFile::decode(file))).collect()
    }

    /// Notes who has taken a byte-range lock through an open file.
    pub fn add_lock_owner(&self, number: u64, owner: u64) -> Result<()> {
        self.get(number)?;
        let state = &mut *self.0.lock();
        let owners = state.lock_owners.entry(number).or_default();
        if !owners.contains(&owner) {
            if !state.lockers.insert(locker_key(number, owner), [number, owner]) {
                return Err(Errno::ENOLCK);
            }
            owners.push(owner);
        }
        Ok(())
    }

    /// Notes that an owner has closed the file, and so lost its locks.
    pub fn remove_lock_owner(&self, number: u64, owner: u64) {
        let state = &mut *self.0.lock();
        if let Some(owners) = state.lock_owners.get_mut(&number) {
            owners.retain(|&other| other != owner);
            state.lockers.remove(locker_key(number, owner));
        }
    }

    /// Who may still hold locks through an open file.
    pub fn lock_owners(&self, number: u64) -> Vec<u64> {
        self.0.lock().lock_owners.get(&number).cloned().unwrap_or_default()
    }

    /// Whether the kernel may hold data or times of this file that we have not seen. It writes both
    /// back at the last close.
    pub fn has_writers(&self, ino: Ino) -> bool {
        self.0.lock().users.get(&ino).is_some_and(|users| users.writers > 0)
    }

    /// Whether the file is open in a way that allows stores through a mapping.
    pub fn may_be_mapped(&self, ino: Ino) -> bool {
        self.0.lock().users.get(&ino).is_some_and(|users| users.mappers > 0)
    }

    /// Whether the kernel has the file open.
    pub fn is_open(&self, ino: Ino) -> bool {
        self.0.lock().users.contains_key(&ino)
    }

    /// The answer to a `LINK` or `CREATE` sets the kernel's size of a file whose writes it does not
    /// cache, even if an append has overtaken that answer.
    pub fn doubt_size(&self, ino: Ino) {
        self.0.lock().users.entry(ino).and_modify(|users| users.is_size_doubtful = true);
    }

    /// Whether [`doubt_size`](Self::doubt_size) has been called since the file was opened.
    pub fn is_size_doubtful(&self, ino: Ino) -> bool {
        self.0.lock().users.get(&ino).is_some_and(|users| users.is_size_doubtful)
    }

    /// The files that have writers.
    pub fn being_written(&self) -> Vec<Ino> {
        self.0.lock().users.iter().filter(|(_, it)| it.writers > 0).map(|(&ino, _)| ino).collect()
    }

    /// Gives `None` if the file has no writer.
    pub fn with_writes<T>(&self, ino: Ino, look: impl FnOnce(&mut Writes) -> T) -> Option<T> {
        let state = &mut *self.0.lock();
        state.users.get_mut(&ino).filter(|it| it.writers > 0).map(|it| look(&mut it.writes))
    }

    /// How many files are open.
    pub fn count(&self) -> usize {
        self.0.lock().files.iter().count()
    }
}

fn count_user(users: &mut HashMap<Ino, Users>, file: OpenFile) {
    let users = users.entry(file.ino).or_default();
    users.count += 1;
    users.writers += usize::from(file.is_writable());
    users.mappers += usize::from(file.can_map_for_writing());
}
