//! The system calls that need more than a line.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, OnceLock};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit, umask};
use rustix::thread::{
    CapabilitiesSecureBits, CapabilitySet, capabilities, capabilities_secure_bits,
    set_capabilities, set_capabilities_secure_bits,
};
use wappa::{Errno, NewInode, Result};
use wappa_os::process::fd_path;

/// Turns rustix's error into Wappa's.
pub trait OrErrno<T> {
    fn or_errno(self) -> Result<T>;
}

impl<T> OrErrno<T> for rustix::io::Result<T> {
    fn or_errno(self) -> Result<T> {
        self.map_err(|error| Errno::new(error.raw_os_error()))
    }
}

pub fn open_path(dir: &OwnedFd, name: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
    rustix::fs::openat2(dir, name, flags, Mode::empty(), resolve).or_errno()
}

pub fn open_dir(dir: &OwnedFd) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::open(fd_path(dir), flags, Mode::empty()).or_errno()
}

/// Keeps a change of permissions apart from the passing one that [`reopen`] makes.
static PERMISSIONS: Mutex<()> = Mutex::new(());

pub fn chmod(file: &OwnedFd, mode: Mode) -> Result<()> {
    let _alone = PERMISSIONS.lock();
    rustix::fs::chmod(fd_path(file), mode).or_errno()
}

/// Opens a regular file. The host has checked the caller's rights, which may rest on an earlier
/// `open`, so the permissions of the mounter's own file do not stand in the way.
pub fn reopen(file: &OwnedFd, access: OFlags) -> Result<OwnedFd> {
    let path = fd_path(file);
    let open = || rustix::fs::open(&path, access | OFlags::CLOEXEC, Mode::empty()).or_errno();
    let refused = match open() {
        Err(errno @ Errno::EACCES) => errno,
        outcome => return outcome,
    };
    let _alone = PERMISSIONS.lock();
    let old = Mode::from_raw_mode(stat(file, b"")?.stx_mode.into());
    rustix::fs::chmod(&path, old | Mode::RUSR | Mode::WUSR).map_err(|_| refused)?;
    let opened = open();
    rustix::fs::chmod(&path, old).or_errno().and(opened)
}

/// The status of a name in `file`, or with the empty name its own.
pub fn stat(file: &OwnedFd, name: &[u8]) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    rustix::fs::statx(file, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME).or_errno()
}

/// A number that differs between the inodes that have had one inode number, or zero if the file
/// system has no file handles. `backing_inodes.c` computes the same in the kernel.
pub fn generation(file: &OwnedFd) -> u32 {
    const WORDS: usize = libc::MAX_HANDLE_SZ as usize / 4;
    /// `struct file_handle`.
    #[repr(C)]
    struct FileHandle {
        bytes: u32,
        kind: i32,
        words: [u32; WORDS],
    }
    let mut handle = FileHandle { bytes: 4 * WORDS as u32, kind: 0, words: [0; WORDS] };
    let (fd, mut mount_id) = (file.as_raw_fd(), 0);
    // SAFETY: the handle has room for the bytes that it says, and the other pointers are valid.
    let status = unsafe {
        let handle = (&raw mut handle).cast();
        libc::name_to_handle_at(fd, c"".as_ptr(), handle, &raw mut mount_id, libc::AT_EMPTY_PATH)
    };
    let words = handle.words.iter().take(if status == 0 { handle.bytes as usize / 4 } else { 0 });
    words.fold(0, |hash: u32, &word| hash.wrapping_mul(31).wrapping_add(word))
}

/// Runs `make` so that what it makes has all its permissions. The caller's umask has been applied
/// already, and a `chmod` afterwards might meet another file under that name.
fn without_umask<T>(new: &NewInode, make: impl FnOnce() -> T) -> T {
    static UMASK: OnceLock<Mode> = OnceLock::new();
    thread_local!(static HAS_OWN_UMASK: Cell<bool> = const { Cell::new(false) });
    // The file system may make files of its own on other threads.
    if !HAS_OWN_UMASK.replace(true) {
        // SAFETY: this takes no pointer, and leaves the descriptors shared.
        unsafe { libc::unshare(libc::CLONE_FS) };
    }
    let usual = *UMASK.get_or_init(|| {
        let usual = umask(Mode::empty());
        umask(usual);
        usual
    });
    if !usual.intersects(Mode::from_raw_mode(new.mode.permissions().into())) {
        return make();
    }
    umask(Mode::empty());
    let made = make();
    umask(usual);
    made
}

/// Runs `make` so that what it makes has its owner and its permissions from the start. Only root
/// can set the owner, and anyone else's files are their own.
pub fn as_owner<T>(new: &NewInode, make: impl FnOnce() -> rustix::io::Result<T>) -> Result<T> {
    let make = || without_umask(new, make);
    thread_local! {
        static OWN_IDS: (u32, u32) = (geteuid().as_raw(), getegid().as_raw());
        static KEEPS_RIGHTS: Cell<bool> = const { Cell::new(false) };
    }
    let own = OWN_IDS.with(|ids| *ids);
    if own.0 != 0 || own == (new.uid, new.gid) {
        return make().or_errno();
    }
    // The caller may owe its rights to a group that this thread is not in.
    if !KEEPS_RIGHTS.replace(true) {
        let keep =
            |bits| set_capabilities_secure_bits(bits | CapabilitiesSecureBits::NO_SETUID_FIXUP);
        let _ = capabilities_secure_bits().and_then(keep);
    }
    // SAFETY: these calls take no pointer, and change only this thread.
    let switch = |(uid, gid)| unsafe { (libc::setfsuid(uid), libc::setfsgid(gid)) };
    switch((new.uid, new.gid));
    let made = make();
    switch(own);
    made.or_errno()
}

/// Makes disk quotas hold for this thread and those that it starts, though they are root's.
pub fn obey_quotas() -> Result<()> {
    let mut sets = capabilities(None).or_errno()?;
    sets.effective.remove(CapabilitySet::SYS_RESOURCE);
    set_capabilities(None, sets).or_errno()
}

/// Raises the limit on descriptors as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
