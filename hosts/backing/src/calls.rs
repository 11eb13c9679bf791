//! The calls of a backing directory.

use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, Gid, OFlags, RawDir, RenameFlags, SeekFrom, Timespec,
    Timestamps, Uid, XattrFlags,
};
use rustix::io::{self, retry_on_intr};
use wappa::{
    Attr, BackingFile, Config, Context, DirEntry, Directory, Errno, Failure, Fallocate, FileSystem,
    FileType, Handle, Handover, Ino, Mount, Name, NewInode, OpenFlags, Rename, RenameMode, Result,
    Seek, SetAttr, Span, StatFs, SyncLevel, Timestamp, Xattr, XattrMode,
};
use wappa_os::process::fd_path;

use crate::StoreClient;
use crate::inodes::Inodes;
use crate::os::{self, OrErrno};

/// ext4 ends a listing at the greatest position, to which the host has to add two.
const END_OF_LISTING: u64 = i64::MAX as u64 - 2;
const LISTING_BYTES: usize = 8 << 10;
/// Nearly every extended attribute fits.
const SMALL_VALUE_BYTES: usize = 512;

pub struct Backing(Inodes);

fn permissions(bits: u16) -> fs::Mode {
    fs::Mode::from_raw_mode(bits.into())
}

/// Makes a call that fills a buffer, with a large one only if need be.
fn read_value(call: impl Fn(&mut Vec<u8>) -> io::Result<usize>) -> Result<Vec<u8>> {
    let attempt = |bytes| {
        let mut value = Vec::with_capacity(bytes);
        call(&mut value).map(|_| value).or_errno()
    };
    match attempt(SMALL_VALUE_BYTES) {
        Err(Errno::ERANGE) => attempt(Xattr::MAX_VALUE_BYTES),
        outcome => outcome,
    }
}

impl Backing {
    pub fn new(root: OwnedFd, store: Option<StoreClient>) -> Result<Backing> {
        Inodes::new(root, store).map(Backing)
    }

    fn make(
        &self,
        cx: &Context,
        (dir, name): (Ino, Name),
        new: &NewInode,
        call: impl FnOnce(&OwnedFd, &[u8]) -> io::Result<()>,
    ) -> Result<Attr> {
        let (parent, name) = (self.0.file(dir)?, name.as_bytes());
        os::as_owner(new, || call(&parent, name))?;
        self.complete(
            cx,
            self.0.enter(Some((dir, name)), os::open_path(&parent, name)?, false)?,
            new,
        )
    }

    /// Gives a new inode a layer's extended attributes. The backing file system has seen to ACLs
    /// and labels.
    fn complete(&self, cx: &Context, attr: Attr, new: &NewInode) -> Result<Attr> {
        for Xattr { name, value } in Directory::own_xattrs(new) {
            self.setxattr(cx, attr.ino, name, value, XattrMode::Either)?;
        }
        Ok(attr)
    }

    fn remove(&self, dir: Ino, name: Name, flags: AtFlags) -> Result<()> {
        let (parent, name) = (self.0.file(dir)?, name.as_bytes());
        self.0.remove(dir, name, || fs::unlinkat(&*parent, name, flags).or_errno())
    }

    fn set_times(&self, cx: &Context, file: &OwnedFd, changes: &SetAttr) -> Result<()> {
        let spec = |time: Option<Timestamp>| match time.map(Timestamp::to_parts) {
            Some((tv_sec, nanos)) => Timespec { tv_sec, tv_nsec: nanos.into() },
            None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        };
        let set = |last_access, last_modification| {
            let times = Timestamps { last_access, last_modification };
            fs::utimensat(CWD, fd_path(file), &times, AtFlags::empty()).or_errno()
        };
        let is_touch = |time: Option<Timestamp>| {
            time.is_some_and(|it| it.0.abs_diff(cx.now().0) < 1_000_000_000)
        };
        match set(spec(changes.atime), spec(changes.mtime)) {
            // Whoever may write a file may set both times to the present, but only by this name.
            Err(Errno::EPERM) if is_touch(changes.atime) && is_touch(changes.mtime) => {
                let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
                set(now, now)
            }
            outcome => outcome,
        }
    }
}

impl FileSystem for Backing {
    fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
        Err(Failure::new(Errno::EINVAL, "only a host can open a backing directory"))
    }

    fn config(&self) -> Config {
        Directory::standard_config()
    }

    fn hand_over(&self, _: &Context, _: &mut Handover) -> Result<(), Failure> {
        Ok(())
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        self.0.getattr(ino)
    }

    fn lookup(&self, _: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.0.lookup(dir, name)
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        self.0.parent(ino)
    }

    fn forget(&self, _: &Context, ino: Ino) {
        self.0.forget(ino);
    }

    /// The positions are the backing file system's, so they outlast this process.
    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        if position >= END_OF_LISTING {
            return Ok(());
        }
        let opened = os::open_dir(&*self.0.file(dir)?)?;
        if position != 0 {
            fs::seek(&opened, SeekFrom::Start(position)).or_errno()?;
        }
        let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES];
        let mut entries = RawDir::new(&opened, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry.or_errno()?;
            let Ok(name) = Name::new(entry.file_name().to_bytes()) else { continue };
            let mode = match entry.file_type() {
                fs::FileType::Unknown => {
                    os::stat(&opened, name.as_bytes()).map_or(0, |it| it.stx_mode.into())
                }
                known => known.as_raw_mode(),
            };
            let Some(file_type) = FileType::from_d_type((mode >> 12) as u8) else { continue };
            let next = entry.next_entry_cookie().min(END_OF_LISTING);
            if emit(DirEntry::new(name, self.0.number(entry.ino()), file_type, next)).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(&*self.0.file(ino)?, "", Vec::new()).or_errno()?.into_bytes())
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        let found = fs::fstatvfs(&*self.0.file(Ino::ROOT)?).or_errno()?;
        let blocks = |count: u64| {
            count.saturating_mul(found.f_frsize) / u64::from(self.config().block_bytes)
        };
        let mut usage = StatFs::default();
        [usage.blocks, usage.blocks_free, usage.blocks_available] =
            [found.f_blocks, found.f_bfree, found.f_bavail].map(blocks);
        (usage.files, usage.files_free) = (found.f_files, found.f_ffree);
        Ok(usage)
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (file, mut len) = (self.0.data(ino, false)?, 0);
        while len < buffer.len() {
            match retry_on_intr(|| io::pread(&*file, &mut buffer[len..], offset + len as u64))
                .or_errno()?
            {
                0 => break,
                got => len += got,
            }
        }
        Ok(len)
    }

    fn write(&self, _: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        let (file, mut len) = (self.0.data(ino, true)?, 0);
        while len < data.len() {
            len += retry_on_intr(|| io::pwrite(&*file, &data[len..], offset + len as u64))
                .or_errno()?;
        }
        Ok(())
    }

    fn seek(&self, _: &Context, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        let from =
            if target == Seek::Data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
        fs::seek(&*self.0.any_data(ino)?, from).or_errno()
    }

    fn copy_file_range(
        &self,
        _: &Context,
        from: Ino,
        span: Span,
        to: Ino,
        mut offset: u64,
    ) -> Result<u64> {
        let (source, target) = (self.0.data(from, false)?, self.0.data(to, true)?);
        let Span { offset: mut start, len, .. } = span;
        let copied = fs::copy_file_range(
            &*source,
            Some(&mut start),
            &*target,
            Some(&mut offset),
            len as usize,
        );
        copied.map(|copied| copied as u64).or_errno()
    }

    fn fallocate(&self, _: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        let (mut flags, keep_size) = match how {
            Fallocate::Allocate { keep_size } => (FallocateFlags::empty(), keep_size),
            Fallocate::Zero { keep_size } => (FallocateFlags::ZERO_RANGE, keep_size),
            Fallocate::Punch => (FallocateFlags::PUNCH_HOLE, true),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        flags.set(FallocateFlags::KEEP_SIZE, keep_size);
        fs::fallocate(&*self.0.data(ino, true)?, flags, span.offset, span.len).or_errno()
    }

    fn backing_file(&self, _: &Context, ino: Ino, _: Handle) -> Result<Option<BackingFile>> {
        self.0.any_data(ino).map(|file| Some(file.into()))
    }

    /// The owner comes first, since changing it may take the setuid bit.
    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let file = self.0.file(ino)?;
        if changes.uid.or(changes.gid).is_some() {
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            fs::chownat(&*file, "", uid, gid, AtFlags::EMPTY_PATH).or_errno()?;
        }
        if let Some(bits) = changes.permissions {
            os::chmod(&file, permissions(bits))?;
        }
        if let Some(size) = changes.size {
            fs::ftruncate(&*self.0.data(ino, true)?, size).or_errno()?;
        }
        if changes.atime.or(changes.mtime).is_some() {
            self.set_times(cx, &file, changes)?;
        }
        self.0.getattr(ino)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        let (file_type, bits) =
            (fs::FileType::from_raw_mode(new.mode.bits()), new.mode.permissions());
        self.make(cx, (dir, name), new, |dir, name| {
            fs::mknodat(dir, name, file_type, permissions(bits), new.rdev.0.into())
        })
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        let mode = permissions(new.mode.permissions());
        self.make(cx, (dir, name), new, |dir, name| fs::mkdirat(dir, name, mode))
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.make(cx, (dir, name), new, |dir, name| fs::symlinkat(target, dir, name))
    }

    fn create(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        _: OpenFlags,
    ) -> Result<(Attr, Handle)> {
        let (parent, name) = (self.0.file(dir)?, name.as_bytes());
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let mode = permissions(new.mode.permissions());
        let file = os::as_owner(new, || fs::openat(&*parent, name, flags, mode))?;
        let attr = self.0.enter(Some((dir, name)), file, true)?;
        let completed = self.complete(cx, attr, new).inspect_err(|_| self.0.release(attr.ino));
        Ok((completed?, Handle::default()))
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        let (parent, flags) = (self.0.file(dir)?, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC);
        let mode = permissions(new.mode.permissions());
        let file = os::as_owner(new, || fs::openat(&*parent, ".", flags, mode))?;
        // It may be linked and then run, which a descriptor for writing would prevent.
        let path = fs::open(fd_path(&file), OFlags::PATH | OFlags::CLOEXEC, fs::Mode::empty());
        let attr = self.0.enter(None, path.or_errno()?, false)?;
        self.0.pin(attr.ino, true)?;
        self.complete(cx, attr, new)
    }

    fn link(&self, _: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let (file, parent) = (self.0.file(ino)?, self.0.file(dir)?);
        fs::linkat(CWD, fd_path(&*file), &*parent, name.as_bytes(), AtFlags::SYMLINK_FOLLOW)
            .or_errno()?;
        self.0.lookup(dir, name)
    }

    fn unlink(&self, _: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(dir, name, AtFlags::empty())
    }

    fn rmdir(&self, _: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(dir, name, AtFlags::REMOVEDIR)
    }

    fn rename(&self, _: &Context, rename: &Rename) -> Result<()> {
        let flags = match rename.mode {
            RenameMode::Replace => RenameFlags::empty(),
            RenameMode::NoReplace => RenameFlags::NOREPLACE,
            RenameMode::Exchange => RenameFlags::EXCHANGE,
        };
        let (old_dir, new_dir) = (self.0.file(rename.from_dir)?, self.0.file(rename.to_dir)?);
        let (from, to) = (rename.from.as_bytes(), rename.to.as_bytes());
        let change = || fs::renameat_with(&*old_dir, from, &*new_dir, to, flags).or_errno();
        let names = [(rename.from_dir, from), (rename.to_dir, to)];
        self.0.rename(names, rename.mode == RenameMode::Exchange, change)
    }

    fn open(&self, _: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        self.0.open(ino, flags.contains(OpenFlags::WRITE)).map(|()| Handle::default())
    }

    fn release(&self, _: &Context, ino: Ino, _: Handle, _: OpenFlags) {
        self.0.release(ino);
    }

    fn fsync(&self, _: &Context, ino: Ino, data_only: bool) -> Result<()> {
        let file = self.0.any_data(ino)?;
        if data_only { fs::fdatasync(&*file) } else { fs::fsync(&*file) }.or_errno()
    }

    fn fsyncdir(&self, _: &Context, dir: Ino, _: bool) -> Result<()> {
        fs::fsync(os::open_dir(&*self.0.file(dir)?)?).or_errno()
    }

    fn sync(&self, _: &Context, _: SyncLevel) -> Result<()> {
        fs::syncfs(os::open_dir(&*self.0.file(Ino::ROOT)?)?).or_errno()
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        self.sync(cx, SyncLevel::Settled)
    }

    fn getxattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        let file = self.0.file(ino)?;
        match read_value(|value| fs::getxattr(fd_path(&*file), name, spare_capacity(value))) {
            // The host asks for ACLs even if the backing file system has none.
            Err(Errno::EOPNOTSUPP) => Err(Errno::ENODATA),
            outcome => outcome,
        }
    }

    fn listxattr(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        let file = self.0.file(ino)?;
        read_value(|names| fs::listxattr(fd_path(&*file), spare_capacity(names)))
    }

    fn setxattr(
        &self,
        _: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let flags = match mode {
            XattrMode::Either => XattrFlags::empty(),
            XattrMode::Create => XattrFlags::CREATE,
            XattrMode::Replace => XattrFlags::REPLACE,
        };
        fs::setxattr(fd_path(&*self.0.file(ino)?), name, value, flags).or_errno()
    }

    fn removexattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        fs::removexattr(fd_path(&*self.0.file(ino)?), name).or_errno()
    }
}
