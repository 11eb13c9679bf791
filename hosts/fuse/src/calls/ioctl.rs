//! The ioctls that every file system shares. The others go to the file system.

use rustix::ioctl::opcode;
use wappa::{Errno, Features, Ino, InodeFlags, OpenFlags, Result, Span, host};
use wappa_core::callers;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Call;
use crate::abi::{FUSE_IOCTL_DIR, structures};
use crate::descriptor::CallersFile;
use crate::reply::Answer;
use crate::request::Body;

structures! {
    IoctlIn = fuse_ioctl_in {
        fh: u64, flags: u32, cmd: u32, _arg: u64, in_size: u32, out_size: u32
    }
    IoctlOut = fuse_ioctl_out { result: u32, _rest: [u32; 3] }
}

const FS_IOC_GETFLAGS: u32 = opcode::read::<usize>(b'f', 1);
const FS_IOC_SETFLAGS: u32 = opcode::write::<usize>(b'f', 2);
const FS_IOC_FSGETXATTR: u32 = opcode::read::<Fsxattr>(b'X', 31);
const FS_IOC_FSSETXATTR: u32 = opcode::write::<Fsxattr>(b'X', 32);
const FITRIM: u32 = opcode::read_write::<TrimRange>(b'X', 121);
const FS_IOC_SHUTDOWN: u32 = opcode::read::<u32>(b'X', 125);

/// A command has 14 bits for the size of its argument.
const MAX_ARGUMENT_BYTES: usize = (1 << 14) - 1;

/// The bits that the flags have in `Fsxattr`.
const XFLAGS: [(InodeFlags, u32); 5] = [
    (InodeFlags::IMMUTABLE, 0x08),
    (InodeFlags::APPEND, 0x10),
    (InodeFlags::SYNC, 0x20),
    (InodeFlags::NOATIME, 0x40),
    (InodeFlags::NODUMP, 0x80),
];

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fsxattr {
    xflags: u32,
    _extent_size: u32,
    _extents: u32,
    project: u32,
    _rest: [u32; 3],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TrimRange {
    start: u64,
    len: u64,
    min_len: u64,
}

fn load<T: FromBytes>(argument: &[u8]) -> Result<T> {
    T::read_from_prefix(argument).map(|(value, _)| value).map_err(|_| Errno::EINVAL)
}

fn store(argument: &mut [u8], value: impl IntoBytes + Immutable) -> Result<()> {
    value.write_to_prefix(argument).map_err(|_| Errno::EINVAL)
}

impl Call<'_> {
    pub(super) fn ioctl(&self, mut body: Body, out: &mut Answer) -> Result<()> {
        let IoctlIn { fh, flags, cmd, in_size, out_size, .. } = body.take()?;
        let mut argument = body.bytes(in_size as usize)?.to_vec();
        let len = in_size.max(out_size) as usize;
        if len > MAX_ARGUMENT_BYTES {
            return Err(Errno::EINVAL);
        }
        argument.resize(len, 0);
        let mut result = 0;
        match cmd {
            FS_IOC_GETFLAGS => store(&mut argument, self.inode_flags()?.bits())?,
            FS_IOC_SETFLAGS => {
                let flags = InodeFlags::from_bits(load(&argument)?);
                self.set_inode_flags(flags.ok_or(Errno::EOPNOTSUPP)?)?;
            }
            FS_IOC_FSGETXATTR => store(&mut argument, self.fsxattr()?)?,
            FS_IOC_FSSETXATTR => self.set_fsxattr(&load(&argument)?)?,
            FITRIM => {
                let trimmed = self.trim(load(&argument)?)?;
                store(&mut argument, trimmed)?;
            }
            FS_IOC_SHUTDOWN => self.shut_down()?,
            host::HAS_WRITER => result = self.has_writer(Ino(load(&argument)?)).into(),
            _ if self.core().direct().is_some_and(|it| it.ioctl(self.ino, cmd, &mut argument)) => {}
            // Only the file system knows what it would mean to do this twice.
            _ if self.request.is_resumed() => return Err(Errno::EINTR),
            host::CHANGE_SUBVOLUME => self.change_subvolume(fh, flags, &mut argument)?,
            _ => {
                if cmd == host::MAINTAIN {
                    self.require_administrator()?;
                }
                let file = self.callers_file(fh, flags)?;
                result = host::ioctl(self.fs, self.cx, &file, self.ino, cmd, &mut argument)?;
            }
        }
        out.put(&IoctlOut { result, ..IoctlOut::default() })?;
        out.put(&argument[..out_size as usize])
    }

    /// A snapshot has all that programs have written, and its name shows as soon as this returns.
    fn change_subvolume(&self, fh: u64, request_flags: u32, argument: &mut [u8]) -> Result<()> {
        let file = self.callers_file(fh, request_flags)?;
        self.session.collect_cached_writes();
        // Clients write out their caches when all space might be needed.
        self.core().direct().iter().for_each(|direct| direct.make_room(&self.request, u64::MAX));
        self.request.await_forgets();
        host::ioctl(self.fs, self.cx, &file, self.ino, host::CHANGE_SUBVOLUME, argument)?;
        // A file that has come under a limit is watched from its next write on.
        self.open_files()
            .being_written()
            .into_iter()
            .for_each(|ino| self.session.expire_attributes(ino));
        self.session.pool.depend_on_others(|| self.session.notifier.finish());
        Ok(())
    }

    fn has_writer(&self, ino: Ino) -> bool {
        self.open_files().has_writers(ino)
            || self.core().direct().is_some_and(|direct| direct.has_writer(ino))
    }

    fn callers_file(&self, fh: u64, request_flags: u32) -> Result<CallersFile<'_>> {
        let is_dir = request_flags & FUSE_IOCTL_DIR != 0;
        let flags = if is_dir { OpenFlags::READ } else { self.open_files().get(fh)?.flags };
        let (device, thread) = (&self.core().device_number, self.cx.caller().pid);
        Ok(CallersFile { device, thread, ino: self.ino, flags })
    }

    fn inode_flags(&self) -> Result<InodeFlags> {
        if self.request.has(Features::INODE_FLAGS) {
            Ok(self.attr()?.flags)
        } else {
            Err(Errno::ENOTTY)
        }
    }

    /// The kernel has checked the caller's right to this.
    fn set_inode_flags(&self, flags: InodeFlags) -> Result<()> {
        self.inode_flags()?;
        // Dropping the pages also makes the next store through a mapping fault.
        if flags.intersects(InodeFlags::IMMUTABLE | InodeFlags::APPEND) {
            self.session.collect_cached_writes_of(self.ino);
        }
        self.request.set_flags(self.ino, flags)?;
        self.session.expire_attributes(self.ino);
        Ok(())
    }

    fn fsxattr(&self) -> Result<Fsxattr> {
        let flags = self.inode_flags()?;
        let xflags = XFLAGS.iter().filter(|(flag, _)| flags.contains(*flag)).map(|it| it.1).sum();
        Ok(Fsxattr { xflags, ..Fsxattr::default() })
    }

    fn set_fsxattr(&self, wanted: &Fsxattr) -> Result<()> {
        let (mut flags, mut unknown) = (self.inode_flags()?, wanted.xflags);
        for (flag, bit) in XFLAGS {
            flags.set(flag, wanted.xflags & bit != 0);
            unknown &= !bit;
        }
        if unknown != 0 || wanted.project != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        self.set_inode_flags(flags)
    }

    fn trim(&self, range: TrimRange) -> Result<TrimRange> {
        self.require_administrator()?;
        let len = self.fs.trim(self.cx, Span::new(range.start, range.len), range.min_len)?;
        Ok(TrimRange { len, ..range })
    }

    /// The command is declared as one that reads, so the kernel does not pass on its argument, which
    /// says whether to commit first. Committing is right for every value.
    fn shut_down(&self) -> Result<()> {
        self.require_administrator()?;
        self.request.shut_down(self.ino);
        Ok(())
    }

    /// That is root with its capabilities, or the ordinary user who mounted.
    fn require_administrator(&self) -> Result<()> {
        let caller = self.cx.caller();
        let is_owner = caller.uid != 0 && caller.uid == rustix::process::geteuid().as_raw();
        let allowed = is_owner || callers::is_administrator(caller);
        if allowed { Ok(()) } else { Err(Errno::EPERM) }
    }
}
