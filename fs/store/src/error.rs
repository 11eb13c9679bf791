//! Errors that keep their cause.
//!
//! An application gets only an [`Errno`]. So an [`Error`] is logged when it becomes one, with what
//! failed and in which block. When it becomes a [`Failure`] instead, the same text goes to the
//! operator. Lookups and transactions return an `Errno` directly, since it fits in a register and
//! their usual errors, such as `ENOSPC`, need no explanation.

use alloc::string::ToString;
use core::fmt;
use core::panic::Location;

use wappa::{Errno, Failure, log};

use crate::numbers::BlockNumber;

pub(crate) type Result<T, E = Error> = core::result::Result<T, E>;

#[derive(Clone, Copy)]
pub(crate) struct Error {
    /// What the caller gets. The cause may have another number.
    pub errno: Errno,
    cause: Cause,
    is_logged: bool,
}

#[derive(Clone, Copy)]
enum Cause {
    /// The device has failed a request.
    Device(Request, Errno),
    /// A block was read, but has this flaw.
    Damage(BlockNumber, &'static str),
    /// Anything else, such as a lack of memory, and the line of the store that met it.
    Other(Errno, &'static Location<'static>),
}

/// What the device was asked to do.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Read(BlockNumber),
    Write(BlockNumber),
    /// Several writes at once, the first of which is at this block.
    WriteBatch(BlockNumber),
    Flush,
}

impl Error {
    fn new(errno: Errno, cause: Cause) -> Error {
        Error { errno, cause, is_logged: false }
    }

    pub fn device(request: Request, errno: Errno) -> Error {
        Error::new(errno, Cause::Device(request, errno))
    }

    pub fn damage(block: BlockNumber, flaw: &'static str) -> Error {
        Error::new(Errno::EUCLEAN, Cause::Damage(block, flaw))
    }

    /// The same cause, for which the caller gets `errno`.
    pub fn returned_as(self, errno: Errno) -> Error {
        Error { errno, ..self }
    }

    /// Logs the error, unless that was done already or the number says all that is known.
    #[cold]
    pub fn log(self) {
        match self.cause {
            _ if self.is_logged => {}
            Cause::Device(..) => log::error!("{self}"),
            Cause::Damage(..) => log::error!("{self}; unmount and run fsck"),
            Cause::Other(..) => {}
        }
    }

    /// Logs that `what` has failed with this error, and that the store writes no more.
    #[cold]
    pub fn log_as_fatal(self, what: &str) -> Error {
        let outcome = "the volume is read-only until it is mounted again";
        match self.cause {
            Cause::Other(_, location) => {
                log::error!("{what} failed at {location} ({self}); {outcome}")
            }
            _ => log::error!("{what} failed ({self}); {outcome}"),
        }
        Error { is_logged: true, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.cause {
            Cause::Device(request, errno) => write!(f, "cannot {request}: {errno}"),
            Cause::Damage(block, flaw) => write!(f, "block {block} is damaged: {flaw}"),
            Cause::Other(errno, _) => errno.fmt(f),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Request::Read(block) => write!(f, "read block {block}"),
            Request::Write(block) => write!(f, "write block {block}"),
            Request::WriteBatch(block) => write!(f, "write the batch that starts at block {block}"),
            Request::Flush => f.write_str("flush the device"),
        }
    }
}

impl From<Errno> for Error {
    #[track_caller]
    fn from(errno: Errno) -> Error {
        Error::new(errno, Cause::Other(errno, Location::caller()))
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Errno {
        error.log();
        error.errno
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Failure {
        Failure::new(error.errno, error.to_string())
    }
}
