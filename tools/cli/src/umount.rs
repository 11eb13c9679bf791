//! `wappa umount`.
//!
//! The system call neither reports a failed final sync nor always waits for the image, so this
//! does both around it.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use wappa_fuse::Unmount;
use wappa_os::mount_table::{self, Entry};
use wappa_os::{loop_device, report};
use wappa_server::control::Server;

use crate::kernel;
use crate::status::{self, has_lost_its_server};

/// How long to wait for others to let go, such as a mount namespace that is on its way out.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server that hangs gets to save what it has.
const LAST_SYNC_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Args {
    /// The directory that the volume is mounted on.
    dir: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let shown = args.dir.display();
    let (mount, dir) = mount_table::holding(&args.dir)?;
    ensure!(mount.dir == dir, "nothing is mounted on {shown}; `findmnt` lists the mounts");
    wappa_prov_commands::await_tracker(&mount);
    if kernel::status_file(&mount).exists() {
        return unmount_kernel(&mount);
    }
    match Server::of(&mount)? {
        Some(server) => unmount_server(&mount, server),
        None if has_lost_its_server(&mount) => clear(&mount),
        // A server whose supervisor has just died is still saving what it has.
        None if status::has_built_in_type(&mount) => {
            let has_ended = wait_until(|| Ok(has_lost_its_server(&mount)))?;
            ensure!(has_ended, "the supervisor of {shown} is out of reach; use `umount`");
            clear(&mount)
        }
        None => bail!("{shown} is a mount of {}, not Wappa's; use `umount`", mount.fs_type),
    }
}

/// Removes a mount that has failed, whoever still uses it.
fn clear(mount: &Entry) -> Result<()> {
    let source = loop_device::backing_file(&mount.device).unwrap_or(mount.source.clone());
    let image = Some(source).filter(|it| it.is_absolute() && it.is_file());
    let image = image.and_then(|path| File::open(path).ok());
    wappa_fuse::unmount(&mount.dir, Unmount::Detach)
        .map_err(|error| unmount_error(&mount.dir, &error))?;
    // A lock that outlasts this wait is another mount's.
    wait_until(|| Ok(!image.as_ref().is_some_and(is_locked))).map(drop)
}

fn is_locked(image: &File) -> bool {
    matches!(image.try_lock_shared(), Err(TryLockError::WouldBlock))
}

fn unmount_server(mount: &Entry, server: Server) -> Result<()> {
    let dir = &mount.dir;
    let last = !is_mounted_twice(mount)?;
    let is_stuck = server.field("state") == Some("stuck");
    // The kernel does not know of files that are open through the direct host, and would not refuse.
    if last && !is_stuck && server.field("counter.direct_open_files").is_some_and(|it| it != "0") {
        return Err(unmount_error(dir, &Errno::BUSY.into()));
    }
    // The sync matters if the server stays or is killed. A server that exits syncs and reports by
    // itself.
    let ((done, syncing), top) = (mpsc::channel(), dir.clone());
    thread::Builder::new().spawn(move || done.send(sync(&top)))?;
    let early = is_stuck.then(|| syncing.recv_timeout(LAST_SYNC_TIMEOUT).ok()).flatten();
    let mut announcer = Server::of(mount)?;
    announcer.iter_mut().for_each(Server::announce_unmount);
    let synced = early.map_or_else(|| syncing.recv(), Ok)?;
    if Server::of(mount)?.is_none() && has_lost_its_server(mount) {
        let cause = server.wait().err().map(|cause| format!(" ({cause})")).unwrap_or_default();
        clear(mount)?;
        let message = format!("{} is unmounted, and its server was ended{cause}", dir.display());
        ensure!(synced.is_ok(), "{message} before it could sync, so recent changes may be lost");
        report::say(format!("{message} after a last sync"));
        return Ok(());
    }
    wappa_fuse::unmount(dir, Unmount::IfIdle).map_err(|error| unmount_error(dir, &error))?;
    if !last {
        return synced.with_context(|| format!("{} is unmounted, but not synced", dir.display()));
    }
    // By now another mount may have the same device number.
    let is_another = |now: Server| !now.is_of_same_mount(&server);
    await_release(dir, || Ok(Server::of(mount)?.is_none_or(is_another)))?;
    server.wait().with_context(|| format!("{} is unmounted", dir.display()))
}

fn unmount_kernel(mount: &Entry) -> Result<()> {
    let dir = &mount.dir;
    let last = !is_mounted_twice(mount)?;
    let image = loop_device::backing_file(&mount.device).and_then(|path| File::open(path).ok());
    let synced = sync(dir);
    rustix::mount::unmount(dir, UnmountFlags::NOFOLLOW)
        .map_err(|errno| unmount_error(dir, &errno.into()))?;
    if last {
        // The lock goes when the loop device does. One that the user set up holds none.
        await_release(dir, || {
            let has_ended = !kernel::status_file(mount).exists() || is_mounted_again(mount)?;
            Ok(has_ended && !image.as_ref().is_some_and(is_locked))
        })?;
    }
    synced.map_err(|error| {
        anyhow!(
            "{} is unmounted: the final sync failed ({error}), so recent changes may be lost; \
             run `wappa fsck`",
            dir.display()
        )
    })
}

fn sync(dir: &Path) -> io::Result<()> {
    let top = File::open(dir)?;
    rustix::fs::syncfs(&top)?;
    top.sync_all()
}

fn mounts_of(mount: &Entry) -> Result<usize> {
    Ok(mount_table::all()?.iter().filter(|other| other.device == mount.device).count())
}

fn is_mounted_twice(mount: &Entry) -> Result<bool> {
    Ok(mounts_of(mount)? > 1)
}

fn is_mounted_again(mount: &Entry) -> Result<bool> {
    Ok(mounts_of(mount)? > 0)
}

fn await_release(dir: &Path, released: impl Fn() -> Result<bool>) -> Result<()> {
    ensure!(
        wait_until(released)?,
        "{} is unmounted here, but another mount namespace still has the volume; end that one",
        dir.display()
    );
    Ok(())
}

/// Returns whether it came true in time.
fn wait_until(condition: impl Fn() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() >= RELEASE_TIMEOUT {
            return Ok(false);
        }
        thread::sleep(RETRY);
    }
    Ok(true)
}

fn unmount_error(dir: &Path, error: &io::Error) -> anyhow::Error {
    let shown = dir.display();
    match error.kind() {
        io::ErrorKind::ResourceBusy => {
            anyhow!("{shown} is busy; end what uses it (`fuser -vm` lists that) and try again")
        }
        io::ErrorKind::PermissionDenied => anyhow!("only root can unmount {shown}; use sudo"),
        _ => anyhow!("cannot unmount {shown}: {error}"),
    }
}
