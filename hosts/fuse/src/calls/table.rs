//! The table of FUSE requests: each one's opcode, its [`Kind`]s, and its handler.

use wappa::{Errno, Result};

use super::Call;
use crate::reply::Answer;
use crate::request::Body;

/// What the server has to know of a request before it looks inside.
#[derive(Clone, Copy)]
pub enum Kind {
    /// It changes the volume.
    Changes,
    /// It makes changes durable.
    Syncs,
    /// If the kernel caches writes, the kernel sets the times for it.
    KernelStamps,
    /// It may have the kernel write a file back, and wait for that.
    Collects,
    /// It reads a directory's names or an inode's attributes.
    Examines,
    /// It can be served again from the start, so it may be parked while a call waits.
    Parks,
    /// It takes no answer, and the kernel never sends it again.
    Silent,
    /// It takes this to let go of a mount, so it is served even after a shutdown.
    Teardown,
}

macro_rules! requests {
    (|$call:ident, $body:ident, $out:ident|
     $($name:ident = $value:literal $(since $minor:literal)? $([$($kind:ident),*])? => $handler:expr,)*
    ) => {
        /// The opcodes.
        pub mod op {
            use super::Kind;

            $(pub const $name: u32 = $value;)*

            /// Each with its name, and the protocol version that has added it.
            pub const ALL: &[(&str, u32, u32)] = &[$((stringify!($name), $value, 0 $(+ $minor)?)),*];

            #[inline]
            pub fn is(opcode: u32, kind: Kind) -> bool {
                let kinds: u8 = match opcode {
                    $($name => 0 $($(| 1 << Kind::$kind as u8)*)?,)*
                    _ => 0,
                };
                kinds & 1 << kind as u8 != 0
            }
        }

        impl Call<'_> {
            #[inline]
            pub(super) fn dispatch(&self, opcode: u32, mut $body: Body, $out: &mut Answer) -> Result<()> {
                let $call = self;
                match opcode {
                    $(op::$name => $handler,)*
                    // The kernel then does without, or falls back to requests that we know.
                    _ => Err(Errno::ENOSYS),
                }
            }
        }
    };
}

requests! {
    |call, body, out|
    // The first comes before the session, and the session serves the second itself.
    INIT = 26 => Err(Errno::ENOSYS),
    DESTROY = 38 => Err(Errno::ENOSYS),

    LOOKUP = 1 [Examines, Parks] => out.put(&call.lookup(body.string()?)?),
    FORGET = 2 [Silent, Teardown] => call.forget(body.take()?),
    BATCH_FORGET = 42 [Silent, Teardown] => call.forget_batch(body),
    LINK = 13 [Changes] => out.put(&call.link(body.take()?, body.name()?)?),
    UNLINK = 10 [Changes] => call.remove(body.name()?, false),
    RMDIR = 11 [Changes] => call.remove(body.name()?, true),
    RENAME = 12 [Changes, Collects] => call.rename(body),
    RENAME2 = 45 [Changes, Collects] => call.rename2(body),

    MKNOD = 8 [Changes] => out.put(&call.mknod(body)?),
    MKDIR = 9 [Changes] => out.put(&call.mkdir(body)?),
    SYMLINK = 6 [Changes] => out.put(&call.symlink(body)?),
    CREATE = 35 [Changes] => call.create(body, out),
    TMPFILE = 51 since 37 [Changes] => call.tmpfile(body, out),

    GETATTR = 3 [Collects, Examines, Teardown, Parks] => out.put(&call.getattr(body.take()?)?),
    STATX = 52 since 39 [Examines, Teardown, Parks] => out.put(&call.statx()?),
    SETATTR = 4 [Changes, KernelStamps, Collects] => out.put(&call.attr_out(&call.setattr(&body.take()?)?)),
    READLINK = 5 [Parks] => out.put(&call.readlink()?[..]),
    STATFS = 17 [Teardown, Parks] => out.put(&call.statfs()?),

    OPEN = 14 [Parks] => out.put(&call.open(body.take()?)?),
    FLUSH = 25 [Parks] => call.flush(body.take()?),
    RELEASE = 18 [Teardown] => call.release(body.take()?),
    FSYNC = 20 [Syncs, Parks] => call.fsync(body.take()?),
    POLL = 40 [Parks] => out.put(&call.poll(body.take()?)?),
    FSYNCDIR = 30 [Syncs, Parks] => call.fsyncdir(body.take()?),
    SYNCFS = 50 since 34 [Collects] => call.syncfs(),

    READ = 15 [Parks] => call.read(body.take()?, out),
    WRITE = 16 [Changes, KernelStamps] => out.put(&call.write(body)?),
    FALLOCATE = 43 [Changes, KernelStamps, Collects] => call.fallocate(body.take()?),
    COPY_FILE_RANGE = 47 [Changes, KernelStamps, Collects] =>
        out.put(&call.copy_file_range(body.take()?)?),
    LSEEK = 46 [Collects] => out.put(&call.seek(body.take()?)?),
    BMAP = 37 => out.put(&call.bmap(body.take()?)?),

    OPENDIR = 27 [Parks] => out.put(&call.opendir()?),
    READDIR = 28 [Examines, Parks] => call.readdir(body.take()?, false, out),
    READDIRPLUS = 44 [Parks] => call.readdir(body.take()?, true, out),
    RELEASEDIR = 29 [Teardown] => call.releasedir(body.take()?),

    GETXATTR = 22 [Parks] => call.getxattr(body, out),
    LISTXATTR = 23 [Parks] => call.listxattr(body.take()?, out),
    SETXATTR = 21 [Changes] => call.setxattr(body),
    REMOVEXATTR = 24 [Changes] => call.removexattr(body.string()?),

    GETLK = 31 => out.put(&call.getlk(&body.take()?)?),
    SETLK = 32 => call.setlk(&body.take()?),
    SETLKW = 33 => call.setlk(&body.take()?),
    INTERRUPT = 36 [Silent, Teardown] => call.interrupt(body.take()?),

    IOCTL = 39 [Changes, Collects] => call.ioctl(body, out),
}

/// What the protocol calls an opcode.
pub fn opcode_name(opcode: u32) -> &'static str {
    op::ALL.iter().find(|it| it.1 == opcode).map_or("unknown", |it| it.0)
}

/// Whether a request of this kind may have the kernel write a file back, and wait for that.
pub fn waits_for_others(opcode: u32) -> bool {
    op::is(opcode, Kind::Collects)
}
