//! Errors: a number for applications, and a sentence for operators.

use alloc::string::{String, ToString};
use core::fmt;

use serde::{Deserialize, Serialize};

/// The result of a file system call.
pub type Result<T, E = Errno> = core::result::Result<T, E>;

/// A Linux error number, from 1 to 511.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "i32", into = "i32")]
pub struct Errno(core::num::NonZeroU16);

macro_rules! errnos {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        impl Errno {
            $(#[doc = $text] pub const $name: Errno = Errno::new($code);)*

            fn describe(self) -> Option<(&'static str, &'static str)> {
                match self.code() {
                    $($code => Some((stringify!($name), $text)),)*
                    _ => None,
                }
            }
        }
    };
}

errnos! {
    EPERM = 1, "operation not permitted";
    ENOENT = 2, "no such file or directory";
    EINTR = 4, "interrupted";
    EIO = 5, "input/output error";
    ENXIO = 6, "no such device or address";
    E2BIG = 7, "value too large";
    EBADF = 9, "bad file handle";
    EAGAIN = 11, "try again";
    ENOMEM = 12, "out of memory";
    EACCES = 13, "permission denied";
    EBUSY = 16, "busy";
    EEXIST = 17, "already exists";
    EXDEV = 18, "not on the same file system";
    ENODEV = 19, "no such device";
    ENOTDIR = 20, "not a directory";
    EISDIR = 21, "is a directory";
    EINVAL = 22, "invalid argument";
    EMFILE = 24, "too many open files";
    ENOTTY = 25, "unknown ioctl";
    EFBIG = 27, "file too large";
    ENOSPC = 28, "no space left";
    EROFS = 30, "read-only file system";
    EMLINK = 31, "too many links";
    EPIPE = 32, "connection closed";
    ERANGE = 34, "out of range";
    EDEADLK = 35, "would deadlock";
    ENAMETOOLONG = 36, "name too long";
    ENOLCK = 37, "no locks available";
    ENOSYS = 38, "not implemented";
    ENOTEMPTY = 39, "directory not empty";
    ELOOP = 40, "too many levels of symbolic links";
    ENODATA = 61, "no such attribute";
    EPROTO = 71, "protocol error";
    EOVERFLOW = 75, "value out of range for its type";
    EILSEQ = 84, "name is not valid text";
    EOPNOTSUPP = 95, "not supported";
    EADDRINUSE = 98, "address in use";
    EADDRNOTAVAIL = 99, "address not available";
    ENETUNREACH = 101, "network unreachable";
    ECONNRESET = 104, "connection reset";
    ENOTCONN = 107, "not connected";
    ETIMEDOUT = 110, "timed out";
    ECONNREFUSED = 111, "connection refused";
    EHOSTUNREACH = 113, "host unreachable";
    EINPROGRESS = 115, "call is waiting";
    ESTALE = 116, "stale file handle";
    EUCLEAN = 117, "damaged metadata";
    EDQUOT = 122, "quota exceeded";
}

impl Errno {
    /// The error with this number. A number that applications must never see becomes `EIO`.
    pub const fn new(code: i32) -> Errno {
        match core::num::NonZeroU16::new(code as u16) {
            Some(number) if code > 0 && code < 512 => Errno(number),
            _ => Errno::new(5),
        }
    }

    /// The positive number.
    pub const fn code(self) -> i32 {
        self.0.get() as i32
    }
}

impl From<i32> for Errno {
    fn from(code: i32) -> Errno {
        Errno::new(code)
    }
}

impl From<Errno> for i32 {
    fn from(errno: Errno) -> i32 {
        errno.code()
    }
}

impl From<alloc::collections::TryReserveError> for Errno {
    fn from(_: alloc::collections::TryReserveError) -> Errno {
        Errno::ENOMEM
    }
}

/// An error that has no number becomes `EIO`.
#[cfg(not(target_os = "none"))]
impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Errno {
        error.raw_os_error().map_or(Errno::EIO, Errno::new)
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.describe() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "Errno({})", self.code()),
        }
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.describe() {
            Some((_, text)) => f.write_str(text),
            None => write!(f, "error {}", self.code()),
        }
    }
}

impl core::error::Error for Errno {}

/// Why a volume could not be mounted, formatted or checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    errno: Errno,
    message: String,
}

impl Failure {
    /// `message` is one line that names the cause and the next step.
    pub fn new(errno: Errno, message: impl Into<String>) -> Failure {
        Failure { errno, message: message.into() }
    }

    /// What the system call returns.
    pub fn errno(&self) -> Errno {
        self.errno
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Failure {
        Failure::new(errno, errno.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl core::error::Error for Failure {}
