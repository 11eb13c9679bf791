//! From the calls on inodes to the calls on paths.

use alloc::collections::BTreeMap;
use alloc::{string::String, sync::Arc, vec::Vec};
use core::ops::ControlFlow;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::PathFileSystem;
use super::inodes::{Inodes, usual_number};
use crate::abilities::Abilities;
use crate::sync::Mutex;
use crate::{
    Attr, Caching, Config, Context, DirEntry, Errno, Failure, Features, FileSystem, FileType,
    Handle, Ino, Instant, Mount, Name, NewInode, OpenFlags, Rename, RenameMode, Result, SetAttr,
    StatFs, XattrMode,
};

/// The [`FileSystem`] that a [`PathFileSystem`] makes. This is the type to declare.
pub struct ByPath<F: PathFileSystem> {
    fs: F,
    inodes: Inodes,
    files: Mutex<OpenFiles<F::File>>,
    listings: Mutex<BTreeMap<u64, Arc<Mutex<Listing>>>>,
    last_handle: AtomicU64,
}

/// By inode and handle.
type OpenFiles<File> = BTreeMap<(Ino, u64), (OpenFlags, Arc<File>)>;

/// The pages that an open directory has fetched. A position is an index into their entries.
#[derive(Default)]
struct Listing {
    entries: Vec<(String, FileType)>,
    next_page: Option<String>,
    is_complete: bool,
    has_been_read: bool,
}

impl<F: PathFileSystem> ByPath<F> {
    fn new_handle(&self) -> u64 {
        self.last_handle.fetch_add(1, Relaxed) + 1
    }

    fn file(&self, ino: Ino, handle: Handle) -> Result<Arc<F::File>> {
        self.files.lock().get(&(ino, handle.0)).map(|(_, file)| file.clone()).ok_or(Errno::EBADF)
    }

    /// The call's own file if that has this access, or else any of the inode's that has.
    fn any_file(&self, cx: &Context, ino: Ino, access: OpenFlags) -> Option<Arc<F::File>> {
        let (own, files) = (cx.handle(), self.files.lock());
        let own = own.and_then(|handle| files.get(&(ino, handle.0)));
        let others = files.range((ino, 0)..=(ino, u64::MAX)).map(|(_, file)| file);
        let mut fitting = own.into_iter().chain(others).filter(|(flags, _)| flags.contains(access));
        fitting.next().map(|(_, file)| file.clone())
    }

    /// Makes a call on an open file. The host may move cached data after the last was closed.
    fn with_file<T>(
        &self,
        cx: &Context,
        ino: Ino,
        access: OpenFlags,
        call: impl FnOnce(&Context, &str, &F::File) -> Result<T>,
    ) -> Result<T> {
        let path = self.inodes.path(ino)?;
        if let Some(file) = self.any_file(cx, ino, access) {
            return call(cx, &path.text, &file);
        }
        let cx = &cx.without_parking();
        let file = self.fs.open(cx, path.named()?, access)?;
        let result = call(cx, &path.text, &file);
        let flushed = self.fs.flush(cx, &path.text, &file);
        self.fs.release(cx, &path.text, &file);
        flushed.and(result)
    }

    fn make(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        call: impl FnOnce(&str) -> Result<()>,
    ) -> Result<Attr> {
        let parent = self.inodes.path(dir)?;
        let path = parent.join(name)?;
        self.inodes.expire(dir, name);
        call(&path)?;
        // An inode that had this name is another file.
        self.inodes.lock().unlink(dir, name.as_bytes());
        Ok(self.inodes.enter(dir, name, self.fs.getattr(cx, &path)?, Instant::now()))
    }

    fn remove(&self, dir: Ino, name: Name, call: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let parent = self.inodes.path(dir)?;
        self.inodes.moving(&[(dir, name)], || {
            self.inodes.expire(dir, name);
            call(&parent.join(name)?)
                .inspect(|()| _ = self.inodes.lock().unlink(dir, name.as_bytes()))
        })
    }

    /// Notes a change of an inode, whose cached attributes are then either right or expired.
    fn note_change(&self, ino: Ino, is_exact: bool, change: impl FnOnce(&mut Attr)) {
        let tree = &mut *self.inodes.lock();
        if let Some(inode) = tree.get_mut(ino) {
            change(&mut inode.attr);
            inode.fetched = inode.fetched.filter(|_| is_exact);
        }
        if let Some((dir, name)) = tree.name(ino) {
            let name = String::from_utf8_lossy(name).into_owned();
            tree.get_mut(dir).into_iter().for_each(|dir| _ = dir.listed.remove(&name));
        }
    }

    #[inline(never)]
    fn fetch_page(&self, cx: &Context, dir: Ino, listing: &mut Listing) -> Result<()> {
        let path = self.inodes.path(dir)?;
        let page = self.fs.readdir(cx, path.named()?, listing.next_page.as_deref())?;
        let (fetched, mut tree) = (Instant::now(), self.inodes.lock());
        let listed = &mut tree.get_mut(dir).ok_or(Errno::ESTALE)?.listed;
        if listing.next_page.is_none() {
            listed.clear();
        }
        for (name, attr) in page.entries {
            if Name::new(name.as_bytes()).is_ok() {
                listing.entries.push((name.clone(), attr.mode.file_type()));
                listed.insert(name, (attr, fetched));
            }
        }
        (listing.is_complete, listing.next_page) = (page.next.is_none(), page.next);
        Ok(())
    }

    /// What is cached about a name that is in use, or else what its listing has said.
    #[inline(never)]
    fn cached(&self, dir: Ino, name: Name) -> Option<(Attr, Instant)> {
        let mut tree = self.inodes.lock();
        let listed = tree.get_mut(dir)?.listed.remove(str::from_utf8(name.as_bytes()).ok()?);
        let cached = match tree.child(dir, name.as_bytes()).and_then(|ino| tree.get(ino)) {
            // A listing may have been made before a change, and so can only confirm what is known.
            Some(inode) => match (listed, inode.fetched?) {
                (Some((attr, listed)), fetched)
                    if Attr { ino: inode.attr.ino, ..attr } == inode.attr =>
                {
                    (attr, listed.max(fetched))
                }
                (Some((_, listed)), fetched) if listed > fetched => return None,
                (_, fetched) => (inode.attr, fetched),
            },
            None => listed?,
        };
        Some(cached).filter(|(_, fetched)| self.inodes.is_fresh(*fetched))
    }
}

impl<F: PathFileSystem> FileSystem for ByPath<F> {
    fn init(cx: &Context, mount: &Mount) -> Result<Self, Failure> {
        let fs = F::init(cx, mount)?;
        let inodes = Inodes::new(fs.config().attr_lifetime);
        let (files, listings, last_handle) = Default::default();
        Ok(ByPath { fs, inodes, files, listings, last_handle })
    }

    fn abilities() -> Abilities {
        super::abilities_of::<F>()
    }

    fn config(&self) -> Config {
        let mut config = self.fs.config();
        config.features &= Features::XATTRS;
        config.features |= Features::OPEN_FILES | Features::FLUSH | Features::OWN_TIMES;
        config
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        let path = self.inodes.path(ino)?;
        let cached = self.inodes.lock().get(ino).map(|inode| (inode.attr, inode.fetched));
        let (cached, fetched) = cached.ok_or(Errno::ESTALE)?;
        if path.text.is_empty() {
            return Ok(Attr { nlink: 0, ..cached });
        } else if fetched.is_some_and(|it| self.inodes.is_fresh(it)) {
            return Ok(cached);
        }
        let attr = match self.fs.getattr(cx, &path.text) {
            Ok(attr) if attr.mode.file_type() == cached.mode.file_type() => Attr { ino, ..attr },
            // Someone else has removed or replaced it.
            Ok(_) | Err(Errno::ENOENT) => return Err(Errno::ESTALE),
            Err(errno) => return Err(errno),
        };
        if let Some(inode) = self.inodes.lock().get_mut(ino).filter(|it| it.attr == cached) {
            (inode.attr, inode.fetched) = (attr, Some(Instant::now()));
        }
        Ok(attr)
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        if let Some((attr, fetched)) = self.cached(dir, name) {
            return Ok(self.inodes.enter(dir, name, attr, fetched));
        }
        let parent = self.inodes.path(dir)?;
        let attr = self.fs.getattr(cx, &parent.join(name).map_err(|_| Errno::ENOENT)?)?;
        Ok(self.inodes.enter(dir, name, attr, Instant::now()))
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        Ok(self.inodes.lock().name(ino).map_or(ino, |(dir, _)| dir))
    }

    fn forget(&self, _: &Context, ino: Ino) {
        self.inodes.lock().forget(ino);
    }

    fn opendir(&self, _: &Context, _: Ino) -> Result<Handle> {
        let handle = self.new_handle();
        self.listings.lock().insert(handle, Arc::default());
        Ok(Handle(handle))
    }

    fn releasedir(&self, _: &Context, _: Ino, handle: Handle) {
        self.listings.lock().remove(&handle.0);
    }

    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        handle: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        let listing = self.listings.lock().get(&handle.0).cloned().ok_or(Errno::EBADF)?;
        let listing = &mut *listing.lock();
        if position == 0 && listing.has_been_read {
            *listing = Listing::default();
        }
        let mut index = usize::try_from(position).unwrap_or(usize::MAX);
        while index < listing.entries.len() || !listing.is_complete {
            let Some((name, file_type)) = listing.entries.get(index) else {
                self.fetch_page(cx, dir, listing)?;
                continue;
            };
            let name = name.as_bytes();
            let ino = self.inodes.lock().child(dir, name).unwrap_or(usual_number(dir, name));
            index += 1;
            if emit(DirEntry::new(Name::new(name)?, ino, *file_type, index as u64)).is_break() {
                break;
            }
        }
        listing.has_been_read = true;
        Ok(())
    }

    fn readlink(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.fs.readlink(cx, self.inodes.path(ino)?.named()?)
    }

    fn statfs(&self, cx: &Context) -> Result<StatFs> {
        self.fs.statfs(cx)
    }

    fn open(&self, cx: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        let file = Arc::new(self.fs.open(cx, self.inodes.path(ino)?.named()?, flags)?);
        let handle = self.new_handle();
        self.files.lock().insert((ino, handle), (flags, file));
        Ok(Handle(handle))
    }

    fn caching(&self, _: &Context, ino: Ino, handle: Handle) -> Result<Caching> {
        Ok(self.fs.caching(&*self.file(ino, handle)?))
    }

    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let read =
            |cx: &Context, path: &str, file: &_| self.fs.read(cx, path, file, offset, buffer);
        self.with_file(cx, ino, OpenFlags::READ, read)
    }

    fn write(&self, cx: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        let write =
            |cx: &Context, path: &str, file: &_| self.fs.write(cx, path, file, offset, data);
        let outcome = self.with_file(cx, ino, OpenFlags::WRITE, write);
        self.note_change(ino, outcome.is_ok(), |attr| {
            let end = outcome.map_or(0, |()| offset + data.len() as u64);
            (attr.size, attr.mtime, attr.ctime) = (attr.size.max(end), cx.now(), cx.now());
        });
        outcome
    }

    fn flush(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<()> {
        self.fs.flush(cx, &self.inodes.path(ino)?.text, &*self.file(ino, handle)?)
    }

    fn fsync(&self, cx: &Context, ino: Ino, _: bool) -> Result<()> {
        self.with_file(cx, ino, OpenFlags::empty(), |cx, path, file| self.fs.fsync(cx, path, file))
    }

    fn release(&self, cx: &Context, ino: Ino, handle: Handle, _: OpenFlags) {
        let file = self.files.lock().remove(&(ino, handle.0));
        if let (Some((_, file)), Ok(path)) = (file, self.inodes.path(ino)) {
            self.fs.release(cx, &path.text, &file);
        }
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let file = changes.size.and_then(|_| self.any_file(cx, ino, OpenFlags::WRITE));
        let outcome = self.fs.setattr(cx, &self.inodes.path(ino)?.text, file.as_deref(), changes);
        self.note_change(ino, false, |attr| outcome.into_iter().for_each(|()| changes.apply(attr)));
        outcome.and_then(|()| self.getattr(cx, ino))
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, dir, name, |path| self.fs.mknod(cx, path, new))
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, dir, name, |path| self.fs.mkdir(cx, path, new))
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.make(cx, dir, name, |path| self.fs.symlink(cx, path, new, target))
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(dir, name, |path| self.fs.unlink(cx, path))
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(dir, name, |path| self.fs.rmdir(cx, path))
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        let Rename { from_dir, from, to_dir, to, mode, .. } = *rename;
        let [old_parent, new_parent] = self.inodes.paths([from_dir, to_dir])?;
        let names = [(from_dir, from), (to_dir, to)];
        self.inodes.moving(&names, || {
            names.into_iter().for_each(|(dir, name)| self.inodes.expire(dir, name));
            self.fs.rename(cx, &old_parent.join(from)?, &new_parent.join(to)?, mode)?;
            let [from, to] = names.map(|(dir, name)| (dir, name.as_bytes()));
            self.inodes.lock().rename(from, to, mode == RenameMode::Exchange);
            Ok(())
        })
    }

    fn getxattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.fs.getxattr(cx, self.inodes.path(ino)?.named().map_err(|_| Errno::ENODATA)?, name)
    }

    fn listxattr(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.fs.listxattr(cx, self.inodes.path(ino)?.named()?)
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.fs.setxattr(cx, self.inodes.path(ino)?.named()?, name, value, mode)
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.fs.removexattr(cx, self.inodes.path(ino)?.named()?, name)
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        self.fs.destroy(cx)
    }
}
