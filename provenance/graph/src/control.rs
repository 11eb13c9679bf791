//! The client side of the layer's control ioctl, and of the tracker's control socket.

use std::fs::{self, File};
use std::io::{self, Error, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;
use rustix::ioctl::{Updater, ioctl};
use serde::Deserialize;
use wappa_provenance::event::FileId;
use wappa_provenance::protocol::{BUFFER_BYTES, COMMAND, Identities, MAX_INODES, Page, Request};

const TRACKER_TIMEOUT: Duration = Duration::from_secs(20);

type Buffer = [u8; BUFFER_BYTES];

/// An open directory of a mount, on which the control ioctl is called. While it exists, the mount
/// cannot be unmounted.
pub struct Control {
    dir: File,
    buffer: Box<Buffer>,
    /// The mount's root directory.
    pub top: PathBuf,
    /// The mount's device number.
    pub device: u64,
}

pub(crate) fn not_found(path: &Path, error: Error) -> Error {
    Error::new(error.kind(), format!("cannot find {}: {error}", path.display()))
}

impl Control {
    /// Opens the mount that holds `path`, and checks that it has a record.
    pub fn open(path: &Path) -> io::Result<Control> {
        let real = path.canonicalize().map_err(|error| not_found(path, error))?;
        let device = fs::metadata(&real)?.dev();
        let is_inside =
            |it: &&Path| fs::metadata(it).is_ok_and(|metadata| metadata.dev() == device);
        let dirs: Vec<_> =
            real.ancestors().take_while(is_inside).filter(|it| it.is_dir()).collect();
        let shown = path.display();
        let (Some(top), Some(dir)) = (dirs.last(), dirs.iter().find_map(|it| File::open(it).ok()))
        else {
            let message = format!("you may not list any directory above {shown} on its mount");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        };
        let mut control = Control { dir, buffer: Box::new([0; _]), top: top.into(), device };
        match control.read(u64::MAX).map(drop) {
            Ok(()) => Ok(control),
            Err(error) => Err(match Errno::from_io_error(&error) {
                Some(Errno::NOTTY | Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => Error::new(
                    ErrorKind::Unsupported,
                    format!(
                        "{shown} is on a mount with no provenance; on wappafs, turn it on with \
                         `wappa upgrade DIR --to wappafs-prov`, and for any other directory use \
                         `wappa mount DIR MNT --fs dirfs-prov`"
                    ),
                ),
                Some(Errno::PROTO) => Error::other("the record is of a later release; use that"),
                _ => {
                    Error::new(error.kind(), format!("cannot read the record of {shown}: {error}"))
                }
            }),
        }
    }

    /// Reads one page of events, beginning at `position`.
    pub fn read(&mut self, position: u64) -> io::Result<Page<'_>> {
        self.ask(&Request::Read(position))
    }

    /// Adds the tracker's events.
    pub fn append(&mut self, events: &[u8]) -> io::Result<()> {
        self.ask(&Request::Append(events))
    }

    /// Returns the identity of the file that now has each inode number, or `None` where there is no
    /// such file or this user may not read it.
    pub(crate) fn identify(&mut self, inodes: &[u64]) -> io::Result<Vec<Option<FileId>>> {
        let mut all = Vec::new();
        for some in inodes.chunks(MAX_INODES) {
            all.extend(self.ask::<Identities>(&Request::Identify(some.into()))?);
        }
        Ok(all)
    }

    fn ask<'a, T: Deserialize<'a>>(&'a mut self, request: &Request) -> io::Result<T> {
        postcard::to_slice(request, &mut *self.buffer).map_err(Error::other)?;
        // SAFETY: the command gives the size of this buffer, and any bytes are valid in it.
        let call =
            || unsafe { ioctl(&self.dir, Updater::<COMMAND, Buffer>::new(&mut self.buffer)) };
        rustix::io::retry_on_intr(call)?;
        postcard::from_bytes(&*self.buffer).map_err(Error::other)
    }
}

/// A one-byte request to a tracker. The tracker echoes the byte once it has stored all the events
/// that it has seen.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum TrackerRequest {
    /// Only store the events. The tracker then keeps the mount closed for a moment, so that an
    /// unmount can follow.
    CatchUp = b'c',
    /// Store the events and exit. Only root may ask for this.
    Stop = b's',
}

/// Where the tracker of the mount with this device number listens.
pub fn tracker_socket(device: u64) -> PathBuf {
    format!("/run/wappa/track-{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).into()
}

/// Sends a request to the mount's tracker. Returns false if there is no tracker, or it did not
/// confirm.
pub fn ask_tracker(device: u64, request: TrackerRequest) -> bool {
    let exchange = || {
        let (mut tracker, mut answer) = (UnixStream::connect(tracker_socket(device))?, [0]);
        tracker.set_read_timeout(Some(TRACKER_TIMEOUT))?;
        tracker.write_all(&[request as u8])?;
        tracker.read_exact(&mut answer).map(|()| answer)
    };
    exchange().is_ok_and(|answer| answer == [request as u8])
}
