//! `wappa umount`.
//!
//! The system call neither reports a failed final sync nor always waits for the image, so this
//! does both around it.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use wappa_fuse::Unmount;
use wappa_server::control::Server;
use wappa_server::loop_device;
use wappa_server::mount_table::{self, Entry};

use crate::{kernel, prov};

/// How long to wait for others to let go, such as a mount namespace that is on its way out.
const PATIENCE: Duration = Duration::from_secs(10);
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
    prov::await_tracker(&mount);
    if kernel::status_file(&mount).exists() {
        return leave_kernel(&mount);
    }
    match Server::of(&mount)? {
        Some(server) => leave_server(&mount, server),
        None if has_lost_its_server(&mount) => {
            wappa_fuse::unmount(&dir, Unmount::Detach).map_err(|error| refusal(&dir, &error))
        }
        None => bail!("{shown} is a mount of {}, not Wappa's; use `umount`", mount.fs_type),
    }
}

pub fn has_lost_its_server(mount: &Entry) -> bool {
    let answer = || rustix::fs::statfs(&mount.dir);
    mount.fuse_owner.is_some() && matches!(answer(), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

fn leave_server(mount: &Entry, server: Server) -> Result<()> {
    let dir = &mount.dir;
    let last = !is_mounted_twice(mount)?;
    // The kernel knows nothing of those.
    if last
        && crate::status::field(server.status(), "counter.direct_open_files")
            .is_some_and(|it| it != "0")
    {
        return Err(refusal(dir, &Errno::BUSY.into()));
    }
    // This is for a server that goes on. One that ends syncs and reports by itself.
    let synced = sync(dir);
    wappa_fuse::unmount(dir, Unmount::IfIdle).map_err(|error| refusal(dir, &error))?;
    if !last {
        return synced.with_context(|| format!("{} is unmounted, but not synced", dir.display()));
    }
    // By now another mount may have the same device number.
    let pid = |server: &Server| crate::status::field(server.status(), "supervisor_pid");
    await_release(dir, || Ok(Server::of(mount)?.is_none_or(|again| pid(&again) != pid(&server))))?;
    server.wait().with_context(|| format!("{} is unmounted", dir.display()))
}

fn leave_kernel(mount: &Entry) -> Result<()> {
    let dir = &mount.dir;
    let last = !is_mounted_twice(mount)?;
    let image = loop_device::backing_file(&mount.device).and_then(|path| File::open(path).ok());
    let synced = sync(dir);
    rustix::mount::unmount(dir, UnmountFlags::NOFOLLOW)
        .map_err(|errno| refusal(dir, &errno.into()))?;
    if last {
        // The lock goes when the loop device does. One that the user set up holds none.
        await_release(dir, || match &image {
            Some(image) => Ok(!matches!(image.try_lock_shared(), Err(TryLockError::WouldBlock))),
            None => Ok(!kernel::status_file(mount).exists() || is_mounted_again(mount)?),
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
    let started = Instant::now();
    while !released()? {
        ensure!(
            started.elapsed() < PATIENCE,
            "{} is unmounted here, but another mount namespace still has the volume; end that one",
            dir.display()
        );
        thread::sleep(RETRY);
    }
    Ok(())
}

fn refusal(dir: &Path, error: &io::Error) -> anyhow::Error {
    let shown = dir.display();
    match error.kind() {
        io::ErrorKind::ResourceBusy => {
            anyhow!("{shown} is busy; end what uses it (`fuser -vm` lists that) and try again")
        }
        io::ErrorKind::PermissionDenied => anyhow!("only root can unmount {shown}; use sudo"),
        _ => anyhow!("cannot unmount {shown}: {error}"),
    }
}
