//! From a request of `wappa.ko` to a method of the trait.
//!
//! This file alone knows which arguments go with which operation. The functions that it calls are
//! kept out of line, so that a call's stack holds only the frame of its own.

mod files;
mod inodes;
mod mounts;
mod names;
mod repeated;
mod upgrades;

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::ffi::c_void;

use wappa::{
    Access, Caller, Context, Declaration, Directory, Errno, FileSystem, Handle, Ino, OpenFlags,
    Result, Seek, Span, SyncLevel, Timestamp, pages::Pages,
};

use self::repeated::{Earlier, Marker};
use crate::abi::{self, Request};
use crate::caller::Current;

/// What a module serves.
pub struct Module {
    declaration: &'static Declaration,
    directories: fn() -> Vec<Directory>,
}

impl Module {
    /// Being a constant, it links the code for backing directories only where that is needed.
    pub const fn of(declaration: &'static Declaration) -> Module {
        let directories = match declaration.max_directories() {
            0 => Vec::new,
            _ => crate::directory::all,
        };
        Module { declaration, directories }
    }
}

/// What `wappa_instance.rust` points to.
struct Instance {
    fs: Box<dyn FileSystem>,
    pages: Arc<Pages>,
}

/// What the host offers to an instance that starts. An older host offers less.
struct Offer<'a> {
    recovery: Option<&'a mut abi::RecoveryOffer>,
    report: Option<&'static abi::ReportServices>,
}

/// What every operation on a running file system has.
struct Call<'a> {
    fs: &'a dyn FileSystem,
    cx: &'a Context<'a>,
    ino: Ino,
}

/// Serves one request, and returns its result or the negated error number.
///
/// # Safety
///
/// `request` is as `module/abi.h` describes it. Its instance, if the operation needs one, came from
/// this module's `INIT` or `TAKE_OVER`, and is dropped only after every other call has ended.
pub unsafe fn call(module: &'static Module, request: *mut c_void) -> i64 {
    // SAFETY: the caller's promise.
    match unsafe { serve(module, request.cast()) } {
        Ok(result) => result.try_into().unwrap_or(-i64::from(Errno::EOVERFLOW.code())),
        Err(errno) => -i64::from(errno.code()),
    }
}

unsafe fn serve(module: &'static Module, given: *mut Request) -> Result<u64> {
    // SAFETY: the caller's promise, by which a request with such a bit is a longer one.
    let (request, handle, mark) = unsafe {
        let (has, longer) = (|bit| (*given).op & bit != 0, given.cast::<abi::MarkedRequest>());
        let handle = has(abi::HAS_HANDLE).then(|| Handle((*longer).file.handle));
        (&*given, handle, has(abi::HAS_MARK).then(|| &mut (*longer).mark))
    };
    let (op, declaration) = (request.op & !(abi::HAS_HANDLE | abi::HAS_MARK), module.declaration);
    /// The arguments, as the type that the operation takes.
    macro_rules! args {
        ($($type:ty)?) => {
            // SAFETY: the host passes that type, and lends it to this call alone.
            unsafe { &mut *request.args.cast$(::<$type>)?() }
        };
    }
    let nothing = |()| 0;

    let caller = Caller::new(request.uid, request.gid, request.pid);
    let cx =
        Context::new(caller, Timestamp(request.now)).witnessed_by(&Current).with_handle(handle);
    let earlier = mark.as_deref().and_then(Earlier::of);
    let marker = mark.map(Marker::new);
    let cx = &marker.as_ref().map_or(cx, |marker| cx.recorded_by(marker));
    let instance = request.instance.cast::<Instance>();
    match op {
        abi::DESCRIBE => return Ok(mounts::describe(declaration, args!())),
        abi::INIT | abi::TAKE_OVER => {
            let features = args!(abi::Start).config.features;
            let mut offer = Offer { recovery: None, report: None };
            if features & abi::HOST_REPORTS != 0 {
                let services = args!(abi::ReportedStart).services;
                // SAFETY: the table is a constant of `wappa.ko`, which outlives this module.
                offer.report = unsafe { services.as_ref() };
            }
            let start = match features & abi::HOST_RECOVERY {
                0 => args!(),
                _ => {
                    let abi::RecoverableStart { start, offer: recovery } = args!();
                    offer.recovery = Some(recovery);
                    start
                }
            };
            let begin = if op == abi::INIT { mounts::init } else { upgrades::take_over };
            return begin(module, cx, start, offer).map(nothing);
        }
        abi::DROP => {
            // SAFETY: `init` made this box, and nothing else uses it any more.
            drop(unsafe { Box::from_raw(instance) });
            return Ok(0);
        }
        _ => {}
    }

    // SAFETY: every other operation has a live instance.
    let instance = unsafe { &*instance };
    let (fs, ino) = (&*instance.fs, Ino(request.ino));
    let call = &Call { fs, cx, ino };
    if let Some(earlier) = earlier {
        let is_done = match op {
            abi::MKNOD..=abi::RMDIR => earlier.has_changed_name(call, op, args!())?,
            abi::RENAME => repeated::has_renamed(call, args!())?,
            // Only the file system knows whether its command can be given twice.
            abi::IOCTL => return Err(Errno::EINTR),
            _ => false,
        };
        if is_done {
            return Ok(0);
        }
        earlier.may_run()?;
    }
    let outcome = match op {
        abi::PREPARE => upgrades::prepare(call, args!()),
        abi::HAND_OVER => upgrades::hand_over(instance, cx, args!()),
        abi::ACCEPT => {
            let handover = args!();
            // SAFETY: the host accepts what the predecessor has just handed over, and then ends it.
            unsafe { upgrades::accept(instance, handover) }
        }
        abi::REMOUNT => mounts::remount(declaration, call, args!()),
        abi::DESTROY => fs.destroy(cx),
        abi::SYNC => fs.sync(cx, SyncLevel::Durable),
        abi::SETTLE => fs.sync(cx, SyncLevel::Settled),
        abi::STATFS => mounts::statfs(call, args!()),
        abi::TRIM => return mounts::trim(call, args!()),
        abi::SHRINK => return Ok(fs.shrink(*args!(u64))),
        abi::COUNTERS => return Ok(mounts::counters(call, args!())),

        abi::LOOKUP => names::lookup(call, args!()),
        op @ abi::MKNOD..=abi::TMPFILE => names::make(call, op, args!()),
        op @ abi::LINK..=abi::RMDIR => names::relink(call, op, args!()),
        abi::RENAME => names::rename(call, args!()),
        abi::READDIR => return names::readdir(call, args!()),
        abi::PARENT => fs.parent(cx, ino).map(|parent| *args!() = parent.0),

        abi::GETATTR => inodes::getattr(call, args!()),
        abi::SETATTR => inodes::setattr(call, args!()),
        abi::READLINK => return Ok(args!(abi::Buffer).offer(&fs.readlink(cx, ino)?)),
        abi::LISTXATTR => return Ok(args!(abi::Buffer).offer(&fs.listxattr(cx, ino)?)),
        abi::GETXATTR => return inodes::getxattr(call, args!()),
        abi::SETXATTR if earlier.is_some() => repeated::setxattr(call, args!()),
        abi::REMOVEXATTR if earlier.is_some() => repeated::removexattr(call, args!()),
        abi::SETXATTR => inodes::setxattr(call, args!()),
        abi::REMOVEXATTR => fs.removexattr(cx, ino, args!(abi::Bytes).get()),
        abi::ACCESS => fs.access(cx, ino, Access::from_bits_truncate(*args!(u64) as u32)),

        abi::OPEN => {
            let flags = OpenFlags::from_bits_truncate(*args!(u64) as u32);
            fs.open(cx, ino, flags).map(|handle| *args!() = handle.0)
        }
        abi::OPENDIR => fs.opendir(cx, ino).map(|handle| *args!() = handle.0),
        abi::FLUSH => fs.flush(cx, ino, Handle(*args!())),
        abi::FSYNC => fs.fsync(cx, ino, *args!(u64) != 0),
        abi::FSYNCDIR => fs.fsyncdir(cx, ino, *args!(u64) != 0),
        abi::CACHING => return files::caching(call, Handle(*args!())),
        abi::POLL => return fs.poll(cx, ino, Handle(*args!())).map(|ready| ready.bits().into()),
        abi::BACKING_FILE => return files::backing_file(call, args!()),
        abi::GETLK => files::getlk(call, args!()),
        abi::SETLK => files::setlk(call, args!()),
        abi::IOCTL => return files::ioctl(call, args!()),

        abi::READ => return files::read(call, args!()),
        abi::WRITE => files::write(call, args!()),
        abi::SEEK_DATA => return fs.seek(cx, ino, *args!(), Seek::Data),
        abi::SEEK_HOLE => return fs.seek(cx, ino, *args!(), Seek::Hole),
        abi::FALLOCATE => files::fallocate(call, args!()),
        abi::COPY_FILE_RANGE => {
            let abi::Copy { from, from_offset, len, offset } = *args!();
            let copied =
                fs.copy_file_range(cx, Ino(from), Span::new(from_offset, len), ino, offset);
            return copied.map(|copied| copied.min(len));
        }
        abi::SHARE_RANGE => {
            let abi::Copy { from, from_offset, len, offset } = *args!();
            fs.share_range(cx, Ino(from), Span::new(from_offset, len), ino, offset)
        }
        op @ abi::MAP..=abi::ALLOCATE => files::map(call, op, args!()),
        abi::UNRESERVE => fs.unreserve(cx, ino, files::span(args!())),
        op @ (abi::WRITTEN | abi::WRITE_FAILED) => files::written(call, op, args!()),
        abi::CHECKSUMS => files::checksums(call, args!()),
        abi::MISMATCH => files::mismatch(call, args!()),
        abi::OVERWRITE => fs.overwrite(cx, ino, files::span(args!())),
        abi::WRITE_INLINE => return files::write_inline(call, args!()),

        infallible => {
            match infallible {
                abi::SHUTDOWN => fs.shutdown(cx),
                abi::FORGET => fs.forget(cx, ino),
                abi::THAW => fs.thaw(cx),
                abi::RELEASE => files::release(call, args!()),
                abi::RELEASEDIR => fs.releasedir(cx, ino, Handle(*args!())),
                _ => return Err(Errno::ENOSYS),
            }
            Ok(())
        }
    };
    outcome.map(nothing)
}
