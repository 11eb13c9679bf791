//! The tracker's control socket. Queries use it to make the tracker catch up, and root to stop it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use wappa_prov::tracker::{TrackerRequest, tracker_socket};

/// How long to wait for a client's request, so that a silent client cannot stall the tracker.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
/// The lock is tried several times, since the tracker of an earlier mount of the device may still
/// be exiting.
const LOCK_TRIES: u32 = 20;

pub struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
    _lock: File,
}

pub struct Client(UnixStream);

impl ControlSocket {
    pub fn listen(device: u64) -> Result<ControlSocket> {
        let path = tracker_socket(device);
        let dir = path.parent().context("the socket has no directory")?;
        if DirBuilder::new().create(dir).is_ok() {
            fs::set_permissions(dir, Permissions::from_mode(0o755))?;
        }
        let lock = File::create(path.with_extension("lock"))
            .with_context(|| format!("cannot write in {}", dir.display()))?;
        lock.set_permissions(Permissions::from_mode(0o600))?;
        let is_ours = (0..LOCK_TRIES)
            .any(|_| lock.try_lock().inspect_err(|_| thread::sleep(REQUEST_TIMEOUT / 4)).is_ok());
        ensure!(
            is_ours,
            "the mount has a tracker that does not answer; end that wappa-track first"
        );
        // A tracker that was killed has left its socket behind.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(ControlSocket { listener, path, _lock: lock })
    }

    /// Waits until a request arrives, `other` is readable, or the timeout passes.
    pub fn wait(
        &self,
        other: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> Result<Option<(TrackerRequest, Client)>> {
        let watched = [self.listener.as_fd()].into_iter().chain(other);
        let mut watched: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut watched, timeout.map(TryInto::try_into).transpose()?.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {
                Ok(if watched[0].revents().is_empty() { None } else { self.accept() })
            }
            Err(errno) => Err(errno.into()),
        }
    }

    fn accept(&self) -> Option<(TrackerRequest, Client)> {
        let (mut client, mut byte) = (self.listener.accept().ok()?.0, [0]);
        client
            .set_read_timeout(Some(REQUEST_TIMEOUT))
            .and_then(|()| client.read_exact(&mut byte))
            .ok()?;
        let is_root = rustix::net::sockopt::socket_peercred(&client).ok()?.uid.is_root();
        let request = [TrackerRequest::CatchUp, TrackerRequest::Stop]
            .into_iter()
            .find(|&request| [request as u8] == byte)?;
        (request == TrackerRequest::CatchUp || is_root).then_some((request, Client(client)))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Client {
    pub fn confirm(mut self, request: TrackerRequest) {
        // The client may have timed out and gone.
        let _ = self.0.write_all(&[request as u8]);
    }
}
