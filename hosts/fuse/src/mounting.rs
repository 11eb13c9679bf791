//! Making and removing the mount: root by system call, everyone else through `fusermount3`.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{major, minor};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{getegid, geteuid};

use crate::connection::MAX_DATA_BYTES;

const DEVICE: &str = "/dev/fuse";
const HELPER: &str = "fusermount3";

/// The flags that the helper takes. It adds `nosuid` and `nodev` itself, and the server is what
/// keeps access times.
const HELPER_FLAGS: [(MountFlags, &str); 6] = [
    (MountFlags::RDONLY, "ro"),
    (MountFlags::NOEXEC, "noexec"),
    (MountFlags::NOSYMFOLLOW, "nosymfollow"),
    (MountFlags::SYNCHRONOUS, "sync"),
    (MountFlags::DIRSYNC, "dirsync"),
    (MountFlags::NOATIME, "noatime"),
];

/// The mount to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MountRequest {
    /// The file system's name. The mount's type is `fuse.NAME` or `fuseblk.NAME`.
    pub name: String,
    /// What the mount table shows as the source.
    pub source: PathBuf,
    /// The directory to mount on.
    pub dir: PathBuf,
    /// The flags that every Linux file system takes.
    pub flags: MountFlags,
    /// SELinux's options, such as `context=`.
    pub labels: Vec<String>,
    /// Whether other users may enter an ordinary user's mount. Root's is always open to them.
    pub allow_other: bool,
    /// Whether it is going to have a [direct transport](wappa_core::DirectTransport) too.
    pub is_shared: bool,
    /// Whether file handles are to work even where that breaks overlayfs.
    pub wants_handles: bool,
    /// Whether each `write` is to reach the server before it returns.
    pub writes_through: bool,
    /// For root, a block device to claim and to name as the source. Only then does the kernel pass
    /// `sync` on, and wait for the server at unmount.
    pub block_device: Option<PathBuf>,
}

impl MountRequest {
    /// A writable mount with no block device.
    pub fn new(name: &str, source: &Path, dir: &Path) -> MountRequest {
        MountRequest {
            name: name.to_owned(),
            source: source.to_owned(),
            dir: dir.to_owned(),
            flags: MountFlags::empty(),
            labels: Vec::new(),
            allow_other: false,
            is_shared: false,
            wants_handles: false,
            writes_through: false,
            block_device: None,
        }
    }

    /// Fails if this machine has no FUSE for this user. It is worth knowing before touching a volume.
    pub fn check(&self) -> Result<()> {
        open_device().map(drop)
    }

    /// Mounts, and returns the descriptor on which the first request waits.
    pub(crate) fn attach(&self) -> Result<OwnedFd> {
        let attached = if geteuid().is_root() { self.by_system_call() } else { self.by_helper() };
        attached.with_context(|| format!("cannot mount on {}", self.dir.display()))
    }

    /// FUSE reads 128 KiB ahead, a fraction of what disks get, and only root can raise that.
    pub(crate) fn raise_readahead(&self) -> io::Result<()> {
        let Some(device) = &self.block_device else { return Ok(()) };
        let number = fs::metadata(device)?.rdev();
        let bdi = format!("/sys/class/bdi/{}:{}-fuseblk", major(number), minor(number));
        fs::write(bdi + "/read_ahead_kb", (MAX_DATA_BYTES >> 10).to_string())
    }

    fn by_system_call(&self) -> Result<OwnedFd> {
        let device = open_device()?;
        let mut options = format!(
            "fd={},rootmode=40000,user_id=0,group_id={},default_permissions,allow_other",
            device.as_raw_fd(),
            getegid().as_raw()
        );
        options.extend(self.labels.iter().map(|label| format!(",{label}")));
        let (source, family) = match &self.block_device {
            Some(block_device) => {
                options += ",blksize=4096";
                (block_device, "fuseblk")
            }
            None => (&self.source, "fuse"),
        };
        let (fs_type, options) = (format!("{family}.{}", self.name), CString::new(options)?);
        match rustix::mount::mount(source, &self.dir, fs_type, self.flags, options.as_c_str()) {
            Ok(()) => Ok(device),
            Err(rustix::io::Errno::PERM) => {
                Err(anyhow!("this process may not mount; a container needs CAP_SYS_ADMIN for that"))
            }
            Err(errno) => Err(errno.into()),
        }
    }

    fn by_helper(&self) -> Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut helper = Command::new(HELPER);
        helper.arg("-o").arg(self.helper_options()).arg("--").arg(&self.dir);
        helper.env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs));
        run(helper)?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut passed = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut passed, flags)?;
        let device = passed.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        device.with_context(|| format!("{HELPER} passed no descriptor"))
    }

    fn helper_options(&self) -> OsString {
        let flags = HELPER_FLAGS.iter().filter(|(flag, _)| self.flags.contains(*flag));
        let words = flags.map(|(_, word)| *word).chain(self.allow_other.then_some("allow_other"));
        let words = words.chain(self.labels.iter().map(String::as_str));
        let words: String = words.map(|word| format!("{word},")).collect();
        let mut options =
            format!("{words}default_permissions,subtype={},fsname=", self.name).into_bytes();
        for &byte in self.source.as_os_str().as_bytes() {
            options.extend(matches!(byte, b',' | b'\\').then_some(b'\\'));
            options.push(byte);
        }
        OsString::from_vec(options)
    }
}

fn open_device() -> Result<OwnedFd> {
    let error = match File::options().read(true).write(true).open(DEVICE) {
        Ok(device) => return Ok(device.into()),
        Err(error) => error,
    };
    Err(match error.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!(
                "this user may not open {DEVICE}; mount as root, or give it its usual mode, 0666"
            )
        }
        _ => anyhow!(
            "cannot open {DEVICE}: {error}; run `modprobe fuse`, or pass the device to the container"
        ),
    })
}

/// How hard to unmount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unmount {
    /// Fails with [`io::ErrorKind::ResourceBusy`] if the mount is in use.
    IfIdle,
    /// Takes the mount out of the tree. Open files keep it alive.
    Detach,
    /// The same, and never waits for the server.
    Abort,
}

/// Unmounts the FUSE mount on `dir`.
pub fn unmount(dir: &Path, how: Unmount) -> io::Result<()> {
    if geteuid().is_root() {
        let flags = match how {
            Unmount::IfIdle => UnmountFlags::empty(),
            Unmount::Detach => UnmountFlags::DETACH,
            Unmount::Abort => UnmountFlags::DETACH | UnmountFlags::FORCE,
        };
        return Ok(rustix::mount::unmount(dir, flags | UnmountFlags::NOFOLLOW)?);
    }
    let mut helper = Command::new(HELPER);
    helper.arg(if how == Unmount::IfIdle { "-u" } else { "-uz" }).arg("--").arg(dir);
    run(helper)
}

fn run(mut helper: Command) -> io::Result<()> {
    let output = helper.env("LC_ALL", "C").output().map_err(|error| {
        io::Error::other(format!("cannot run {HELPER} ({error}); install the package fuse3"))
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match complaint.trim_end() {
        _ if output.status.success() => Ok(()),
        busy if busy.ends_with("resource busy") => Err(io::ErrorKind::ResourceBusy.into()),
        complaint => Err(io::Error::other(complaint.to_owned())),
    }
}
