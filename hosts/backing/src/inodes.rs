//! The inodes in use. The kernel may know of millions, so only the latest keep a descriptor, and the
//! others are opened again by name.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{OFlags, Statx};
use wappa::host::NameTree;
use wappa::sync::Mutex;
use wappa::{Attr, DeviceNumber, Errno, Ino, Mode, Name, Result, Timestamp};

use crate::{StoreClient, os};

/// The most descriptors to keep for inodes that nobody has open, for each backing directory.
const MAX_CACHED: u64 = 16 << 10;

pub type File = Arc<OwnedFd>;

pub struct Inodes {
    state: Mutex<State>,
    /// The root's device and its number there.
    root: ((u32, u32), u64),
    max_cached: usize,
    store: Option<StoreClient>,
}

struct State {
    tree: NameTree<Inode>,
    /// Those that have got a descriptor, the oldest first.
    cached: VecDeque<Ino>,
}

#[derive(Default)]
struct Inode {
    generation: u32,
    path: Option<File>,
    /// For reading and for writing, while `opens` is not zero.
    data: [Option<File>; 2],
    opens: u32,
    is_stored: bool,
}

impl Inode {
    fn any_file(&self) -> Option<&File> {
        self.path.iter().chain(self.data.iter().flatten()).next()
    }
}

impl Inodes {
    pub fn new(root: OwnedFd, store: Option<StoreClient>) -> Result<Inodes> {
        let (status, generation) = (os::stat(&root, b"")?, os::generation(&root));
        let tree = NameTree::new(Inode { generation, path: Some(root.into()), ..Inode::default() });
        Ok(Inodes {
            state: State { tree, cached: VecDeque::new() }.into(),
            root: ((status.stx_dev_major, status.stx_dev_minor), status.stx_ino),
            max_cached: (os::raise_descriptor_limit() / 8).min(MAX_CACHED) as usize,
            store,
        })
    }

    /// The number for an inode on the root's device.
    pub fn number(&self, ino: u64) -> Ino {
        match ino {
            _ if ino == self.root.1 => Ino::ROOT,
            1 => Ino(self.root.1),
            _ => Ino(ino),
        }
    }

    /// Btrfs repeats its numbers in each subvolume, and tells those apart by the device.
    fn number_of(&self, status: &Statx) -> Ino {
        match (status.stx_dev_major, status.stx_dev_minor) {
            device if device == self.root.0 => self.number(status.stx_ino),
            (_, minor) => Ino(status.stx_ino ^ (u64::from(minor & 0x1fff) | 0x2000) << 48),
        }
    }

    fn attr(&self, status: &Statx, generation: u32) -> Result<Attr> {
        let mode = Mode::from_bits(status.stx_mode.into()).ok_or(Errno::EIO)?;
        let mut attr = Attr::new(self.number_of(status), mode);
        let times = [status.stx_atime, status.stx_mtime, status.stx_ctime, status.stx_btime];
        [attr.atime, attr.mtime, attr.ctime, attr.btime] =
            times.map(|time| Timestamp::from_parts(time.tv_sec, time.tv_nsec));
        (attr.generation, attr.nlink) = (generation, status.stx_nlink);
        (attr.uid, attr.gid) = (status.stx_uid, status.stx_gid);
        (attr.size, attr.allocated) = (status.stx_size, status.stx_blocks.saturating_mul(512));
        attr.rdev =
            DeviceNumber(rustix::fs::makedev(status.stx_rdev_major, status.stx_rdev_minor) as u32);
        Ok(attr)
    }

    pub fn getattr(&self, ino: Ino) -> Result<Attr> {
        let status = os::stat(&*self.file(ino)?, b"")?;
        self.attr(&status, self.state.lock().tree.get(ino).ok_or(Errno::ESTALE)?.generation)
    }

    pub fn parent(&self, ino: Ino) -> Result<Ino> {
        match self.state.lock().tree.name(ino) {
            _ if ino == Ino::ROOT => Ok(ino),
            name => name.map(|(dir, _)| dir).ok_or(Errno::EOPNOTSUPP),
        }
    }

    /// A descriptor of an inode, which may allow no reading or writing.
    pub fn file(&self, sought: Ino) -> Result<File> {
        let mut lost = Vec::new();
        let mut file = loop {
            let (state, ino) =
                (self.state.lock(), lost.last().map_or(sought, |(_, _, dir, _)| *dir));
            let Some(inode) = state.tree.get(ino) else {
                drop(state);
                return self.stored(ino);
            };
            if let Some(file) = inode.any_file() {
                break file.clone();
            }
            let name = state.tree.name(ino).filter(|_| lost.len() < NameTree::<()>::MAX_DEPTH);
            let (dir, name) = name.ok_or(Errno::ESTALE)?;
            lost.push((ino, inode.generation, dir, name.to_vec()));
        };
        for (ino, generation, dir, name) in lost.into_iter().rev() {
            let found = match os::open_path(&file, &name) {
                Err(Errno::ENOENT) => None,
                found => Some(found?),
            };
            let is_same = |it: &OwnedFd| {
                os::stat(it, b"").is_ok_and(|it| self.number_of(&it) == ino)
                    && os::generation(it) == generation
            };
            let state = &mut *self.state.lock();
            file = match (found.filter(is_same), state.tree.get(ino).and_then(Inode::any_file)) {
                // A rename that has overtaken this call has opened it first.
                (_, Some(file)) => file.clone(),
                (Some(found), None) => self.cache(state, ino, found.into()),
                (None, None) => {
                    state.tree.unlink(dir, &name);
                    return Err(Errno::ESTALE);
                }
            };
        }
        Ok(file)
    }

    /// A file with no name that an earlier server had open.
    fn stored(&self, ino: Ino) -> Result<File> {
        let file = self.store.as_ref().and_then(|store| store.fetch(ino)).ok_or(Errno::ESTALE)?;
        let (generation, file) = (os::generation(&file), File::new(file));
        let path = Some(file.clone());
        self.state.lock().tree.enter(ino, || Inode {
            generation,
            path,
            is_stored: true,
            ..Inode::default()
        });
        Ok(file)
    }

    fn cache(&self, state: &mut State, ino: Ino, file: File) -> File {
        state.tree.get_mut(ino).into_iter().for_each(|inode| inode.path = Some(file.clone()));
        state.cached.push_back(ino);
        if state.cached.len() > self.max_cached
            && let Some(oldest) = state.cached.pop_front()
            && state.tree.name(oldest).is_some()
        {
            state.tree.get_mut(oldest).into_iter().for_each(|inode| inode.path = None);
        }
        file
    }

    pub fn lookup(&self, dir: Ino, name: Name) -> Result<Attr> {
        let (parent, name) = (self.file(dir)?, name.as_bytes());
        // While an inode has a descriptor, its number cannot go to another.
        let known = {
            let tree = &self.state.lock().tree;
            let inode = tree.child(dir, name).and_then(|ino| Some((ino, tree.get(ino)?)));
            inode.and_then(|(ino, inode)| Some((ino, inode.generation, inode.any_file()?.clone())))
        };
        if let Some((ino, generation, _file)) = known
            && let Ok(status) = os::stat(&parent, name)
            && self.number_of(&status) == ino
        {
            self.state.lock().tree.enter(ino, || Inode { generation, ..Inode::default() });
            return self.attr(&status, generation);
        }
        self.enter(Some((dir, name)), os::open_path(&parent, name)?, false)
    }

    /// Enters an inode that has been found or made. With `is_open`, it is open for reading and
    /// writing, until `release`.
    pub fn enter(&self, place: Option<(Ino, &[u8])>, file: OwnedFd, is_open: bool) -> Result<Attr> {
        let attr = self.attr(&os::stat(&file, b"")?, os::generation(&file))?;
        let (state, file) = (&mut *self.state.lock(), File::new(file));
        let inode = state.tree.enter(attr.ino, Inode::default);
        if inode.generation != attr.generation {
            *inode = Inode { generation: attr.generation, ..Inode::default() };
        }
        if is_open {
            (inode.opens, inode.data) = (inode.opens + 1, [Some(file.clone()), Some(file)]);
        } else if inode.path.is_none() {
            self.cache(state, attr.ino, file);
        }
        place.into_iter().for_each(|(dir, name)| _ = state.tree.link(dir, name, attr.ino));
        Ok(attr)
    }

    /// A descriptor of a regular file that allows reading, or writing.
    pub fn data(&self, ino: Ino, to_write: bool) -> Result<File> {
        let slot = usize::from(to_write);
        if let Some(file) = self.state.lock().tree.get(ino).and_then(|it| it.data[slot].clone()) {
            return Ok(file);
        }
        let access = if to_write { OFlags::WRONLY } else { OFlags::RDONLY };
        let file = File::new(os::reopen(&*self.file(ino)?, access)?);
        if let Some(inode) = self.state.lock().tree.get_mut(ino).filter(|it| it.opens > 0) {
            inode.data[slot] = Some(file.clone());
        }
        Ok(file)
    }

    /// Any descriptor of a regular file that allows more than `O_PATH` does.
    pub fn any_data(&self, ino: Ino) -> Result<File> {
        let writer = self.state.lock().tree.get(ino).and_then(|inode| inode.data[1].clone());
        writer.map_or_else(|| self.data(ino, false), Ok)
    }

    pub fn open(&self, ino: Ino, to_write: bool) -> Result<()> {
        self.file(ino)?;
        self.state.lock().tree.get_mut(ino).ok_or(Errno::ESTALE)?.opens += 1;
        self.data(ino, to_write).map(drop).inspect_err(|_| self.release(ino))
    }

    pub fn release(&self, ino: Ino) {
        let mut state = self.state.lock();
        let Some(inode) = state.tree.get_mut(ino) else { return };
        inode.opens = inode.opens.saturating_sub(1);
        let closed = (inode.opens == 0).then(|| std::mem::take(&mut inode.data));
        // Closing a file may take long.
        drop(state);
        drop(closed);
    }

    /// Holds on to an inode that is about to lose a name, or that has none.
    pub fn pin(&self, ino: Ino, is_open_soon: bool) -> Result<()> {
        let file = self.file(ino)?;
        let state = &mut *self.state.lock();
        let Some(inode) = state.tree.get_mut(ino) else { return Ok(()) };
        if let Some(store) = self.store.as_ref().filter(|_| is_open_soon || inode.opens > 0) {
            store.keep(ino, &file);
            inode.is_stored = true;
        }
        self.cache(state, ino, file);
        Ok(())
    }

    /// Runs `change`, which removes a name.
    pub fn remove(&self, dir: Ino, name: &[u8], change: impl FnOnce() -> Result<()>) -> Result<()> {
        let victim = self.state.lock().tree.child(dir, name);
        victim.into_iter().for_each(|ino| _ = self.pin(ino, false));
        change().inspect(|()| _ = self.state.lock().tree.unlink(dir, name))
    }

    /// Runs `change`, which moves a name or swaps two.
    pub fn rename(
        &self,
        [from, to]: [(Ino, &[u8]); 2],
        is_exchange: bool,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let [moved, displaced] =
            [from, to].map(|(dir, name)| self.state.lock().tree.child(dir, name));
        // Until the tree has the new name, the inode must not be sought under the old one.
        // Counting as open, it keeps the descriptors that it has.
        let moved = moved.filter(|&ino| {
            self.state.lock().tree.get_mut(ino).map(|inode| inode.opens += 1).is_some()
        });
        moved.into_iter().for_each(|ino| _ = self.file(ino));
        displaced.into_iter().for_each(|ino| _ = self.pin(ino, false));
        let outcome = change().inspect(|()| self.state.lock().tree.rename(from, to, is_exchange));
        moved.into_iter().for_each(|ino| self.release(ino));
        outcome
    }

    pub fn forget(&self, ino: Ino) {
        let removed = self.state.lock().tree.forget(ino);
        for (ino, inode, _) in removed {
            self.store.iter().filter(|_| inode.is_stored).for_each(|store| store.release(ino));
        }
    }
}
