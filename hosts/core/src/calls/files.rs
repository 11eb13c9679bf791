//! Opening regular files.

use rustix::fs::OFlags;
use wappa::{Access, Errno, Features, Handle, Ino, OpenFlags, Result, posix};

use crate::{OpenFile, Request};

/// The kernel's own flag for the open of an `execve`.
const FMODE_EXEC: OFlags = OFlags::from_bits_retain(0x20);

/// What the flags of `open` mean to a file system.
#[inline]
pub fn open_flags(bits: u32) -> OpenFlags {
    let given = OFlags::from_bits_retain(bits);
    let mut flags = match given & OFlags::ACCMODE {
        OFlags::RDONLY => OpenFlags::READ,
        OFlags::WRONLY => OpenFlags::WRITE,
        OFlags::RDWR => OpenFlags::READ | OpenFlags::WRITE,
        // Mode 3 is only for ioctls, and a read-only mount allows it.
        _ => OpenFlags::empty(),
    };
    flags.set(OpenFlags::APPEND, given.contains(OFlags::APPEND));
    flags.set(OpenFlags::DIRECT, given.contains(OFlags::DIRECT));
    flags.set(OpenFlags::EXECUTE, given.contains(FMODE_EXEC));
    flags
}

impl Request<'_> {
    /// Checks what the kernel's own checks of an `open` leave out.
    pub fn check_open(&self, ino: Ino, flags: OpenFlags) -> Result<()> {
        if flags.contains(OpenFlags::WRITE) {
            posix::may_open(&self.getattr(ino)?, flags)?;
        }
        if flags.contains(OpenFlags::EXECUTE)
            && self.core.direct().is_some_and(|direct| direct.has_writer(ino))
        {
            return Err(Errno::new(libc::ETXTBSY));
        }
        self.check_access(ino, Request::access_of(flags))
    }

    /// The rights that an `open` with these flags needs.
    #[inline]
    pub fn access_of(flags: OpenFlags) -> Access {
        let mut wanted = Access::empty();
        wanted.set(Access::READ, flags & (OpenFlags::READ | OpenFlags::EXECUTE) == OpenFlags::READ);
        wanted.set(Access::WRITE, flags.contains(OpenFlags::WRITE));
        wanted.set(Access::EXECUTE, flags.contains(OpenFlags::EXECUTE));
        wanted
    }

    /// Lets the file system refuse what the permissions allow.
    #[inline]
    pub fn check_access(&self, ino: Ino, wanted: Access) -> Result<()> {
        if self.has(Features::ACCESS) { self.fs.access(self.cx, ino, wanted) } else { Ok(()) }
    }

    /// Opens a file, unless an earlier attempt has entered it among the kernel's open files.
    pub fn open_once(&self, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        let (files, number) = (&self.core.open_files, self.attempt.id());
        match self.attempt.is_resent().then(|| files.get(number)) {
            Some(Ok(file)) => {
                files.remove(number, file);
                Ok(file.handle)
            }
            _ => self.fs.open(self.cx, ino, flags),
        }
    }

    /// Enters a file among the kernel's open files, under the request's id, or else closes it.
    /// `bits` are the flags of its `open`.
    pub fn add_open_file(&self, ino: Ino, handle: Handle, bits: u32) -> Result<u64> {
        let (number, status) =
            (self.attempt.id(), OFlags::from_bits_retain(bits) & OpenFile::STATUS);
        let file = OpenFile { status, ..self.open_file(ino, handle, open_flags(bits)) };
        self.core
            .open_files
            .insert(number, file)
            .inspect_err(|_| file.release(self.fs, self.cx))?;
        Ok(number)
    }

    pub(super) fn open_file(&self, ino: Ino, handle: Handle, flags: OpenFlags) -> OpenFile {
        OpenFile { ino, handle, flags, status: OFlags::empty(), opener: self.cx.caller() }
    }
}
