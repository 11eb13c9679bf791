//! A backing directory. Each call is passed to `module/backing.c`, in the form in which the host
//! makes the same call.

use alloc::{sync::Arc, vec, vec::Vec};
use core::ffi::c_void;
use core::ops::ControlFlow;
use core::ptr;

use wappa::{
    Attr, BackingFile, Config, Context, DeviceNumber, DirEntry, Directory, Errno, Failure,
    Fallocate, FileSystem, FileType, Handle, Handover, Ino, Mode, Mount, Name, NewInode, Rename,
    RenameMode, Result, Seek, SetAttr, Span, StatFs, SyncLevel, Timestamp, Xattr, XattrMode,
};

use crate::abi;

const LISTING_BYTES: usize = 4000;
/// Nearly every extended attribute and target of a symbolic link fits.
const SMALL_VALUE_BYTES: usize = 256;

unsafe extern "C" {
    safe fn wappa_directory_count() -> u32;
    fn wappa_directory_call(index: u32, op: u32, ino: u64, args: *mut c_void) -> i64;
}

/// The mount's directories. A module that never calls this also loads into an older `wappa.ko`.
pub fn all() -> Vec<Directory> {
    (0..wappa_directory_count()).map(|index| Directory::new(Arc::new(Backing(index)))).collect()
}

/// Invariant: the mount has a directory with this index, and no value leaves its mount.
struct Backing(u32);

fn bytes(slice: &[u8]) -> abi::Bytes {
    abi::Bytes { data: slice.as_ptr().cast(), len: slice.len() }
}

fn buffer<T>(slice: &mut [T]) -> abi::Buffer {
    abi::Buffer { data: slice.as_mut_ptr().cast(), len: size_of_val(slice) }
}

fn entry(name: &[u8]) -> abi::Entry {
    let (inode, attr) = (ptr::null(), ptr::null_mut());
    abi::Entry { name: bytes(name), target: bytes(&[]), linked: 0, inode, attr }
}

/// Has `fill` write attributes, and converts them.
fn attr_from(fill: impl FnOnce(&mut abi::Attr) -> Result<u64>) -> Result<Attr> {
    // SAFETY: it consists of integers.
    let mut given: abi::Attr = unsafe { core::mem::zeroed() };
    fill(&mut given)?;
    let mut attr = Attr::new(Ino(given.ino), Mode::from_bits(given.mode).ok_or(Errno::EIO)?);
    [attr.atime, attr.mtime, attr.ctime] = given.times.map(Timestamp);
    (attr.btime, attr.size, attr.allocated) = (Timestamp(given.btime), given.size, given.allocated);
    (attr.generation, attr.nlink, attr.rdev) =
        (given.generation, given.nlink, DeviceNumber(given.rdev));
    (attr.uid, attr.gid) = (given.uid, given.gid);
    Ok(attr)
}

/// Has `fill` write a value, into a large buffer only if need be.
fn value_from(fill: impl Fn(abi::Buffer) -> Result<u64>) -> Result<Vec<u8>> {
    for room in [SMALL_VALUE_BYTES, Xattr::MAX_VALUE_BYTES] {
        let mut value = vec![0; room];
        match fill(buffer(&mut value)).map(|len| len as usize) {
            Ok(len) if len <= room => return Ok(value[..len].to_vec()),
            Ok(_) | Err(Errno::ERANGE) => {}
            Err(errno) => return Err(errno),
        }
    }
    Err(Errno::E2BIG)
}

impl Backing {
    /// Every caller in this file passes the type that `abi.h` gives for `op`, made of its own
    /// borrowed arguments.
    fn call<T>(&self, op: u32, ino: Ino, args: &mut T) -> Result<u64> {
        // SAFETY: by that and the invariant. The host keeps no pointer after the call.
        let result = unsafe { wappa_directory_call(self.0, op, ino.0, ptr::from_mut(args).cast()) };
        u64::try_from(result).map_err(|_| Errno::new(result.wrapping_neg() as i32))
    }

    /// The backing file system sees to ACLs and labels, so only a layer's attributes are set.
    #[inline(never)]
    fn make(
        &self,
        cx: &Context,
        op: u32,
        dir: Ino,
        given: abi::Entry,
        new: &NewInode,
    ) -> Result<Attr> {
        let (mode, rdev, xattrs) = (new.mode.bits(), new.rdev.0, ptr::null_mut());
        let inode = &abi::NewInode {
            xattrs,
            xattr_count: 0,
            mode,
            uid: new.uid,
            gid: new.gid,
            rdev,
            flags: 0,
        };
        let attr = attr_from(|attr| self.call(op, dir, &mut abi::Entry { inode, attr, ..given }))?;
        for Xattr { name, value } in Directory::own_xattrs(new) {
            self.setxattr(cx, attr.ino, name, value, XattrMode::Either)?;
        }
        Ok(attr)
    }
}

impl FileSystem for Backing {
    fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
        Err(Errno::EINVAL.into())
    }

    fn config(&self) -> Config {
        Directory::standard_config()
    }

    fn hand_over(&self, _: &Context, _: &mut Handover) -> Result<(), Failure> {
        Ok(())
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        attr_from(|attr| self.call(abi::GETATTR, ino, attr))
    }

    fn lookup(&self, _: &Context, dir: Ino, name: Name) -> Result<Attr> {
        attr_from(|attr| {
            self.call(abi::LOOKUP, dir, &mut abi::Entry { attr, ..entry(name.as_bytes()) })
        })
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        let mut parent = 0u64;
        self.call(abi::PARENT, ino, &mut parent).map(|_| Ino(parent))
    }

    fn forget(&self, _: &Context, ino: Ino) {
        let _ = self.call(abi::FORGET, ino, &mut ());
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        const HEADER_BYTES: usize = size_of::<abi::Dirent>();
        let mut words = vec![0u64; LISTING_BYTES / 8];
        let mut listing =
            abi::Listing { entries: buffer(&mut words), handle: 0, position, more: 1 };
        while listing.more != 0 {
            let len = self.call(abi::READDIR, dir, &mut listing)? as usize;
            let mut rest = listing.entries.get().get(..len).ok_or(Errno::EIO)?;
            while let Some((header, after)) = rest.split_at_checked(HEADER_BYTES) {
                // SAFETY: these are the bytes of one, and it consists of integers.
                let header = unsafe { header.as_ptr().cast::<abi::Dirent>().read_unaligned() };
                let name_len = header.name_len as usize;
                let name = Name::new(after.get(..name_len).ok_or(Errno::EIO)?);
                rest = after.get(name_len.next_multiple_of(8)..).unwrap_or_default();
                if let (Ok(name), Some(file_type)) =
                    (name, FileType::from_d_type(header.file_type as u8))
                    && emit(DirEntry::new(name, Ino(header.ino), file_type, header.next)).is_break()
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        value_from(|mut buffer| self.call(abi::READLINK, ino, &mut buffer))
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        let mut given =
            abi::Statfs { blocks: 0, blocks_free: 0, blocks_available: 0, files: 0, files_free: 0 };
        self.call(abi::STATFS, Ino::ROOT, &mut given)?;
        let mut usage = StatFs::default();
        (usage.blocks, usage.blocks_free) = (given.blocks, given.blocks_free);
        (usage.blocks_available, usage.files, usage.files_free) =
            (given.blocks_available, given.files, given.files_free);
        Ok(usage)
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (data, len) = (buffer.as_mut_ptr().cast(), buffer.len());
        self.call(abi::READ, ino, &mut abi::Transfer { offset, data, len }).map(|len| len as usize)
    }

    fn write(&self, _: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        let (len, data) = (data.len(), data.as_ptr().cast_mut().cast());
        self.call(abi::WRITE, ino, &mut abi::Transfer { offset, data, len }).map(drop)
    }

    fn seek(&self, _: &Context, ino: Ino, mut offset: u64, target: Seek) -> Result<u64> {
        self.call(
            if target == Seek::Data { abi::SEEK_DATA } else { abi::SEEK_HOLE },
            ino,
            &mut offset,
        )
    }

    fn fallocate(&self, _: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        let (kind, keep_size) = match how {
            Fallocate::Allocate { keep_size } => (0, keep_size),
            Fallocate::Zero { keep_size } => (abi::FALLOC_ZERO, keep_size),
            Fallocate::Punch => (abi::FALLOC_PUNCH, true),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let detail = (kind | if keep_size { abi::FALLOC_KEEP_SIZE } else { 0 }).into();
        self.call(
            abi::FALLOCATE,
            ino,
            &mut abi::Range { offset: span.offset, len: span.len, detail },
        )
        .map(drop)
    }

    fn backing_file(&self, _: &Context, ino: Ino, _: Handle) -> Result<Option<BackingFile>> {
        Ok(Some(BackingFile { directory: self.0, ino }))
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let SetAttr { permissions, uid, gid, size, atime, mtime, .. } = *changes;
        let given = [
            (permissions.is_some(), abi::SET_MODE),
            (uid.is_some(), abi::SET_UID),
            (gid.is_some(), abi::SET_GID),
            (size.is_some(), abi::SET_SIZE),
            (atime.is_some(), 1 << abi::ATIME),
            (mtime.is_some(), 1 << abi::MTIME),
        ];
        let mut changes = abi::Changes {
            size: size.unwrap_or(0),
            times: [atime, mtime, None].map(|time| time.unwrap_or_default().0),
            valid: given.iter().filter(|it| it.0).map(|it| it.1).sum(),
            mode: permissions.unwrap_or(0).into(),
            uid: uid.unwrap_or(0),
            gid: gid.unwrap_or(0),
            flags: 0,
        };
        self.call(abi::SETATTR, ino, &mut changes).and_then(|_| self.getattr(cx, ino))
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, abi::MKNOD, dir, entry(name.as_bytes()), new)
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, abi::MKDIR, dir, entry(name.as_bytes()), new)
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.make(
            cx,
            abi::SYMLINK,
            dir,
            abi::Entry { target: bytes(target), ..entry(name.as_bytes()) },
            new,
        )
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.make(cx, abi::TMPFILE, dir, entry(&[]), new)
    }

    fn link(&self, _: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let given = entry(name.as_bytes());
        attr_from(|attr| {
            self.call(abi::LINK, dir, &mut abi::Entry { linked: ino.0, attr, ..given })
        })
    }

    fn unlink(&self, _: &Context, dir: Ino, name: Name) -> Result<()> {
        self.call(abi::UNLINK, dir, &mut entry(name.as_bytes())).map(drop)
    }

    fn rmdir(&self, _: &Context, dir: Ino, name: Name) -> Result<()> {
        self.call(abi::RMDIR, dir, &mut entry(name.as_bytes())).map(drop)
    }

    fn rename(&self, _: &Context, rename: &Rename) -> Result<()> {
        let mode = match rename.mode {
            RenameMode::Replace => abi::RENAME_REPLACE,
            RenameMode::NoReplace => abi::RENAME_NOREPLACE,
            RenameMode::Exchange => abi::RENAME_EXCHANGE,
        };
        let (from, to) = (bytes(rename.from.as_bytes()), bytes(rename.to.as_bytes()));
        let mut args =
            abi::Rename { from, to, to_dir: rename.to_dir.0, whiteout: ptr::null(), mode };
        self.call(abi::RENAME, rename.from_dir, &mut args).map(drop)
    }

    fn fsync(&self, _: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.call(abi::FSYNC, ino, &mut u64::from(data_only)).map(drop)
    }

    fn fsyncdir(&self, _: &Context, dir: Ino, data_only: bool) -> Result<()> {
        self.call(abi::FSYNCDIR, dir, &mut u64::from(data_only)).map(drop)
    }

    fn sync(&self, _: &Context, _: SyncLevel) -> Result<()> {
        self.call(abi::SYNC, Ino::ROOT, &mut ()).map(drop)
    }

    fn getxattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        match value_from(|value| {
            self.call(abi::GETXATTR, ino, &mut abi::Query { name: bytes(name), value })
        }) {
            // The host asks for ACLs even if the backing file system has none.
            Err(Errno::EOPNOTSUPP) => Err(Errno::ENODATA),
            outcome => outcome,
        }
    }

    fn listxattr(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        value_from(|mut buffer| self.call(abi::LISTXATTR, ino, &mut buffer))
    }

    fn setxattr(
        &self,
        _: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let mode = match mode {
            XattrMode::Either => abi::XATTR_EITHER,
            XattrMode::Create => abi::XATTR_CREATE,
            XattrMode::Replace => abi::XATTR_REPLACE,
        };
        self.call(
            abi::SETXATTR,
            ino,
            &mut abi::Xattr { name: bytes(name), value: bytes(value), mode },
        )
        .map(drop)
    }

    fn removexattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.call(abi::REMOVEXATTR, ino, &mut bytes(name)).map(drop)
    }
}
