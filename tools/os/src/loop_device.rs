//! Loop devices, which let the kernel mount an image file.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64, LOOP_SET_CAPACITY,
    loop_config, loop_info64,
};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Ioctl, IoctlOutput, NoArg, Opcode, Setter, ioctl};

/// A loop device leaves out what its file has beyond a multiple of this.
pub const LOOP_SECTOR_BYTES: u64 = 512;

/// How often another process may take the free device first.
const ATTEMPTS: usize = 64;

/// The name of a device that carries no I/O.
const PLACEHOLDER: &[u8] = b"wappa-placeholder";

/// An open loop device. It detaches itself once it is neither open nor mounted.
pub struct LoopDevice {
    path: PathBuf,
    _open: File,
}

impl LoopDevice {
    /// Attaches `image`. The device shares that open file, and so keeps its lock. It is read-only
    /// if the file is.
    pub fn attach(image: &File) -> Result<LoopDevice> {
        Self::named(image, b"")
    }

    /// Attaches `image` only because a `fuseblk` mount must name a block device. Such a device does
    /// not count as using the image: the server's lock says whether that is so.
    pub fn placeholder(image: &File) -> Result<LoopDevice> {
        Self::named(image, PLACEHOLDER)
    }

    /// The device's node.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn named(image: &File, name: &[u8]) -> Result<LoopDevice> {
        let control = File::open("/dev/loop-control").context("cannot open /dev/loop-control")?;
        // SAFETY: the structure holds only integers.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        config.fd = image.as_raw_fd().cast_unsigned();
        config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
        config.info.lo_file_name[..name.len()].copy_from_slice(name);
        for _ in 0..ATTEMPTS {
            // SAFETY: this is the control device, whose command `GetFree` describes.
            let number = unsafe { ioctl(&control, GetFree) }.context("no loop device is free")?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let open = File::options().read(true).write(true).open(&path);
            let open = open.with_context(|| format!("cannot open {}", path.display()))?;
            // SAFETY: `LOOP_CONFIGURE` reads one `loop_config`.
            match unsafe { ioctl(&open, Setter::<LOOP_CONFIGURE, _>::new(config)) } {
                // Some kernels mount no device that is open for writing.
                Ok(()) => return Ok(LoopDevice { _open: File::open(&path)?, path }),
                Err(Errno::BUSY) => {}
                Err(error) => bail!("cannot set up {}: {error}", path.display()),
            }
        }
        bail!("other programs keep taking the free loop devices; try again")
    }
}

struct GetFree;

// SAFETY: the command takes no argument, and its result is the device's number.
unsafe impl Ioctl for GetFree {
    type Output = IoctlOutput;

    const IS_MUTATING: bool = false;

    fn opcode(&self) -> Opcode {
        LOOP_CTL_GET_FREE
    }

    fn as_ptr(&mut self) -> *mut std::ffi::c_void {
        std::ptr::null_mut()
    }

    unsafe fn output_from_ptr(
        number: IoctlOutput,
        _: *mut std::ffi::c_void,
    ) -> rustix::io::Result<IoctlOutput> {
        Ok(number)
    }
}

/// The file behind the block device `MAJOR:MINOR`, if that is a loop device.
pub fn backing_file(device: &str) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStringExt;

    let mut path = fs::read(format!("/sys/dev/block/{device}/loop/backing_file")).ok()?;
    path.pop_if(|last| *last == b'\n');
    Some(std::ffi::OsString::from_vec(path).into())
}

/// The image file of a mount in the kernel, behind the loop device that came with the mount.
pub struct LoopedImage {
    device: File,
    /// The image, open for writing.
    pub file: File,
}

impl LoopedImage {
    /// The image behind the block device `MAJOR:MINOR`. There is none if that is no loop device, or
    /// one that was set up by hand, which counts as any other device.
    pub fn behind(device: &str) -> Result<Option<LoopedImage>> {
        let Some(path) = backing_file(device) else { return Ok(None) };
        let name = fs::read_link(format!("/sys/dev/block/{device}"))?;
        let node = Path::new("/dev").join(name.file_name().unwrap_or_default());
        let info = status(&node).with_context(|| format!("cannot ask {}", node.display()))?;
        if info.lo_flags & LO_FLAGS_AUTOCLEAR as u32 == 0 || info.lo_offset | info.lo_sizelimit != 0
        {
            return Ok(None);
        }
        let shown = path.display();
        let found =
            fs::metadata(&path).with_context(|| format!("cannot find its image {shown}"))?;
        if !found.is_file() {
            return Ok(None);
        }
        let file = File::options().write(true).open(&path);
        let file = file.with_context(|| format!("cannot open its image {shown}"))?;
        let identity = file.metadata().map(|it| (it.dev(), it.ino()))?;
        ensure!(identity == (info.lo_device, info.lo_inode), "{shown} is no longer its image");
        Ok(Some(LoopedImage { device: File::open(&node)?, file }))
    }

    /// Has the loop device take the file's present length.
    pub fn resize_device(&self) -> io::Result<()> {
        // SAFETY: `LOOP_SET_CAPACITY` takes no argument.
        Ok(unsafe { ioctl(&self.device, NoArg::<LOOP_SET_CAPACITY>::new()) }?)
    }
}

/// A loop device that is attached to an image.
pub(crate) struct Attachment {
    pub node: PathBuf,
    /// `MAJOR:MINOR`.
    pub device: String,
    pub is_placeholder: bool,
    pub is_read_only: bool,
}

/// The loop devices that are attached to `image`, under any of its names.
pub(crate) fn attachments(image: &fs::Metadata) -> Vec<Attachment> {
    let examine = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok().filter(|entry| entry.path().join("loop").exists())?;
        let device = fs::read_to_string(entry.path().join("dev")).ok()?.trim().to_owned();
        let node = Path::new("/dev").join(entry.file_name());
        // Only root can ask the device, which knows the file even after its name is gone.
        let (identity, is_placeholder) = match status(&node) {
            Some(info) => {
                ((info.lo_device, info.lo_inode), info.lo_file_name.starts_with(PLACEHOLDER))
            }
            None => {
                let file = fs::metadata(backing_file(&device)?).ok()?;
                ((file.dev(), file.ino()), false)
            }
        };
        let ours = identity == (image.dev(), image.ino());
        let is_read_only = fs::read(entry.path().join("ro")).is_ok_and(|it| it == b"1\n");
        ours.then_some(Attachment { node, device, is_placeholder, is_read_only })
    };
    fs::read_dir("/sys/block").into_iter().flatten().filter_map(examine).collect()
}

fn status(node: &Path) -> Option<loop_info64> {
    let open = File::open(node).ok()?;
    // SAFETY: `LOOP_GET_STATUS64` fills one `loop_info64`.
    unsafe { ioctl(&open, Getter::<LOOP_GET_STATUS64, loop_info64>::new()) }.ok()
}
