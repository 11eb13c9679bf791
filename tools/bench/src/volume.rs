//! A subject's volume for one trial: mounting it, making it finish its work, and unmounting it.

use std::ffi::{CString, c_int};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Advice;
use rustix::io::Errno;
use rustix::ioctl::{NoArg, Opcode, ioctl, opcode};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::device::Device;
use crate::direct::DirectMount;
use crate::inputs::Inputs;
use crate::job::Job;
use crate::options::Host;
use crate::program;
use crate::store::{BUCKET, REGION};
use crate::subject::{Kind, ORDERED, Subject};

const FIFREEZE: Opcode = opcode::read_write::<c_int>(b'X', 119);
const FITHAW: Opcode = opcode::read_write::<c_int>(b'X', 120);

const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(2);

/// One mount, with what it takes to end it.
enum Mount {
    Kernel(PathBuf),
    /// In the kernel, on the files of another mount.
    Stacked(PathBuf),
    Wappa(PathBuf),
    Peer(PathBuf, Child),
}

pub struct Volume<'a> {
    subject: &'a Subject,
    device: &'a Device,
    host: Host,
    inputs: &'a Inputs<'a>,
    /// Holds `top`, and `lower` for a subject that stands on another. It is never removed
    /// recursively, since a mount might have stayed.
    scratch: PathBuf,
    mounts: Vec<Mount>,
    /// For the next direct mount.
    pub direct_options: Vec<String>,
    /// Whether the next mount of a bucket has its requests delayed.
    pub is_delayed: bool,
    /// The supervisor of the last direct mount, which this process has adopted.
    supervisor: Option<Pid>,
}

impl<'a> Volume<'a> {
    /// Formats `device` and mounts it.
    pub fn create(
        subject: &'a Subject,
        device: &'a Device,
        host: Host,
        inputs: &'a Inputs<'a>,
    ) -> Result<Self> {
        subject.format(device)?;
        let scratch = tempfile::Builder::new().prefix("wappa-bench.").tempdir()?.keep();
        let mut volume = Self {
            subject,
            device,
            host,
            inputs,
            scratch,
            mounts: Vec::new(),
            direct_options: Vec::new(),
            is_delayed: false,
            supervisor: None,
        };
        fs::create_dir(volume.top())?;
        fs::create_dir(volume.lower())?;
        volume.mount()?;
        Ok(volume)
    }

    pub fn top(&self) -> PathBuf {
        self.scratch.join("top")
    }

    /// None unless this is one of Wappa's subjects on the direct host.
    pub fn direct(&self) -> Option<DirectMount> {
        let is_direct = self.host == Host::Direct && self.subject.file_system().is_some();
        is_direct.then(|| DirectMount(self.top()))
    }

    /// Waits for the supervisor of a direct mount that has ended, so that its CPU time is counted.
    pub fn reap(&mut self) -> Result<()> {
        if let Some(supervisor) = self.supervisor.take_if(|_| self.mounts.is_empty()) {
            waitpid(Some(supervisor), WaitOptions::empty())
                .context("cannot await the supervisor")?;
        }
        Ok(())
    }

    /// Where recoveries leave their reports.
    fn state(&self) -> PathBuf {
        self.scratch.join("state")
    }

    fn lower(&self) -> PathBuf {
        self.scratch.join("lower")
    }

    /// Makes everything durable and ends all deferred work. [`Self::resume`] must follow.
    ///
    /// A freeze does that. FUSE has none, so beside FUSE subjects everyone is unmounted instead.
    pub fn settle(&mut self) -> Result<()> {
        let top = File::open(self.top())?;
        rustix::fs::syncfs(&top).context("cannot sync")?;
        match self.host {
            _ if self.subject.is_volatile() => Ok(()),
            // What is deferred lies in the ext4, and overlayfs cannot freeze.
            Host::Kernel if self.subject.is_stacked() => {
                freeze_and_thaw(&File::open(self.lower())?)
            }
            Host::Kernel => freeze_and_thaw(&top),
            _ => {
                drop(top);
                self.unmount()
            }
        }
    }

    /// Formats the volume again, and mounts it.
    pub fn renew(&mut self) -> Result<()> {
        self.unmount()?;
        self.subject.format(self.device)?;
        self.is_delayed = false;
        self.mount()
    }

    pub fn resume(&mut self) -> Result<()> {
        if self.mounts.is_empty() { self.mount() } else { Ok(()) }
    }

    /// Empties every cache of this volume, and of no other.
    pub fn remount(&mut self) -> Result<()> {
        if self.subject.is_volatile() {
            return Ok(());
        }
        self.unmount()?;
        self.mount()
    }

    pub fn unmount(&mut self) -> Result<()> {
        while let Some(mount) = self.mounts.pop() {
            match mount {
                Mount::Kernel(dir) => detach(&dir).and_then(|()| self.await_release())?,
                Mount::Stacked(dir) => detach(&dir)?,
                Mount::Wappa(dir) => drop(program::run(program::wappa()?.arg("umount").arg(dir))?),
                Mount::Peer(dir, mut server) => {
                    detach(&dir)?;
                    let status = server.wait()?;
                    ensure!(status.success(), "{} ended badly ({status})", self.subject.name);
                }
            }
        }
        Ok(())
    }

    /// A mount namespace that was made meanwhile keeps a copy of the mount for as long as it lasts.
    fn await_release(&self) -> Result<()> {
        let started = Instant::now();
        while !self.device.is_free() {
            ensure!(started.elapsed() < TIMEOUT, "another mount namespace still has the volume");
            thread::sleep(RETRY);
        }
        Ok(())
    }

    fn mount(&mut self) -> Result<()> {
        self.device.forget_cache()?;
        let (device, top, lower) = (self.device.path(), self.top(), self.lower());
        if self.subject.is_stacked() {
            self.mount_in_kernel("ext4", ORDERED, self.lower())?;
        }
        match self.subject.kind {
            Kind::Ext4(options) => self.mount_in_kernel("ext4", options, top),
            Kind::Xfs => self.mount_in_kernel("xfs", "", top),
            Kind::Btrfs => self.mount_in_kernel("btrfs", "nodiscard", top),
            Kind::Tmpfs => self.mount_in_kernel("tmpfs", "", top),
            Kind::Wappafs(name, options) if self.host == Host::Kernel => {
                self.mount_in_kernel(name, &format!("nodiscard,{options}"), top)
            }
            Kind::Wappafs(name, options) => {
                self.mount_wappa(program::wappa()?, name, device, options)
            }
            Kind::Null => {
                self.start(program::wappa()?.arg("bench").arg(Job::NullServer(top).argument()?))
            }
            Kind::Fuse2fs => {
                self.start(program::command("fuse2fs")?.arg(device).arg(top).arg("-f"))
            }
            Kind::Bindfs => self.start(program::command("bindfs")?.arg("-f").args([lower, top])),
            Kind::PassthroughHp => self
                .start(program::command("passthrough_hp")?.arg("--foreground").args([lower, top])),
            Kind::Overlayfs => self.mount_overlay(),
            Kind::Dirfs => self.mount_wappa(program::wappa()?, "dirfs", &lower, ""),
            Kind::FuseZip => self
                .start(program::command("fuse-zip")?.args(["-r", "-f"]).args([self.zip()?, top])),
            Kind::Zipfs => self.mount_wappa(program::wappa()?, "zipfs", &self.zip()?, "ro"),
            Kind::Rclone => {
                let mut rclone = self.inputs.store()?.rclone("mount", self.is_delayed)?;
                // Without this, it makes one more request for each file's time.
                self.start(rclone.arg(top).args(["--use-server-modtime", "--cache-dir"]).arg(lower))
            }
            Kind::Objectfs => {
                let (store, mut wappa) = (self.inputs.store()?, program::wappa()?);
                store.admit(&mut wappa);
                let (endpoint, spool) = (store.endpoint(self.is_delayed), lower.display());
                let options = format!("endpoint={endpoint},region={REGION},spool={spool}");
                self.mount_wappa(wappa, "objectfs", format!("s3://{BUCKET}").as_ref(), &options)
            }
        }
    }

    /// The archive on the ext4, where it is put if it is missing. None of it is cached.
    fn zip(&self) -> Result<PathBuf> {
        let path = self.lower().join("tree.zip");
        if !path.exists() {
            fs::copy(self.inputs.sources()?.zip(), &path).context("cannot copy the archive")?;
            let file = File::open(&path)?;
            file.sync_all()?;
            rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
        }
        Ok(path)
    }

    fn mount_overlay(&mut self) -> Result<()> {
        let mut options = Vec::new();
        for name in ["lowerdir", "upperdir", "workdir"] {
            let dir = self.lower().join(name);
            fs::create_dir_all(&dir)?;
            options.push(format!("{name}={}", dir.display()));
        }
        let options = CString::new(options.join(","))?;
        rustix::mount::mount("overlay", self.top(), "overlay", MountFlags::empty(), &*options)
            .context("cannot mount overlayfs")?;
        self.mounts.push(Mount::Stacked(self.top()));
        Ok(())
    }

    /// Mounts through `command`, which is `wappa`.
    fn mount_wappa(
        &mut self,
        mut command: Command,
        name: &str,
        source: &Path,
        options: &str,
    ) -> Result<()> {
        self.reap()?;
        let direct = self.direct();
        let server = self.inputs.server.as_deref().filter(|_| self.subject.example().is_some());
        let all = self.direct_options.iter().map(String::as_str).chain([options]);
        let options = all.filter(|it| !it.is_empty()).collect::<Vec<_>>().join(",");
        command.env("XDG_STATE_HOME", self.state()).args(["mount", "-o", &options]);
        command.arg("--fs").arg(server.unwrap_or(name.as_ref()));
        command.args((self.host == Host::Kernel).then_some("--host=kernel"));
        command.args(direct.as_ref().map(|_| "--host=direct"));
        program::run(command.arg(source).arg(self.top()))?;
        self.mounts.push(Mount::Wappa(self.top()));
        let Some(direct) = direct else { return Ok(()) };
        self.supervisor = direct.supervisor()?;
        direct.await_client()
    }

    fn mount_in_kernel(&mut self, fs_type: &str, options: &str, dir: PathBuf) -> Result<()> {
        let (device, options) = (self.device.path(), CString::new(options)?);
        rustix::mount::mount(device, &dir, fs_type, MountFlags::empty(), options.as_c_str())
            .with_context(|| format!("cannot mount {} as {fs_type}", device.display()))?;
        self.mounts.push(Mount::Kernel(dir));
        Ok(())
    }

    /// Starts a FUSE server that stays in the foreground, and waits for its mount.
    fn start(&mut self, command: &mut Command) -> Result<()> {
        let (name, top, started) = (self.subject.name, self.top(), Instant::now());
        let bare = fs::metadata(&top)?.dev();
        let server = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let mut server = server.with_context(|| format!("cannot run {name}"))?;
        while !fs::metadata(&top).is_ok_and(|metadata| metadata.dev() != bare) {
            if server.try_wait()?.is_some() || started.elapsed() > TIMEOUT {
                server.kill()?;
                bail!("{name} did not mount ({}); leave it out with --only", server.wait()?);
            }
            thread::sleep(RETRY);
        }
        self.mounts.push(Mount::Peer(top, server));
        Ok(())
    }
}

impl Drop for Volume<'_> {
    fn drop(&mut self) {
        // Errors are ignored here. A caller that cares about them has called `unmount`.
        while self.unmount().is_err() {}
        let _ = fs::remove_dir_all(self.state());
        for dir in [self.top(), self.lower(), self.scratch.clone()] {
            let _ = fs::remove_dir(dir);
        }
    }
}

fn detach(dir: &Path) -> Result<()> {
    let started = Instant::now();
    loop {
        match rustix::mount::unmount(dir, UnmountFlags::empty()) {
            // The server or the loop device of a mount above may let go of its files a moment later.
            Err(Errno::BUSY) if started.elapsed() < TIMEOUT => thread::sleep(RETRY),
            outcome => return outcome.with_context(|| format!("cannot unmount {}", dir.display())),
        }
    }
}

fn freeze_and_thaw(top: &File) -> Result<()> {
    // SAFETY: despite its number, the command neither reads nor writes its argument.
    unsafe { ioctl(top, NoArg::<FIFREEZE>::new()) }.context("cannot freeze")?;
    // SAFETY: likewise.
    unsafe { ioctl(top, NoArg::<FITHAW>::new()) }.context("cannot thaw")
}
