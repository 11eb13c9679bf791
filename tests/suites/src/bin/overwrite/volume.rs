//! An image, its mount, and the processes that serve it.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// The cache is the smallest, so that nodes are evicted and checkpoints run in the background.
const OPTIONS: &str = "cache=256K,deadline=0.3";
/// A mount that takes longer over one case has failed. No deadline runs while the server waits for its
/// device, which other tests may be keeping busy.
const PATIENCE: Duration = Duration::from_secs(30);

/// A process, by a descriptor that cannot come to mean another.
pub struct Process {
    pid: i32,
    handle: OwnedFd,
}

impl Process {
    fn open(pid: &str) -> Result<Process> {
        let pid = pid.parse()?;
        let handle = pidfd_open(Pid::from_raw(pid).context("no process")?, PidfdFlags::empty())?;
        Ok(Process { pid, handle })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(0)
    }

    pub fn kill(&self) {
        // It fails if the process has ended already.
        let _ = pidfd_send_signal(&self.handle, Signal::KILL);
        self.ends_within(PATIENCE.as_secs() as i64);
    }

    /// The oldest first.
    fn children(&self) -> Vec<Process> {
        let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid));
        let listed = listed.ok().filter(|_| !self.has_ended()).unwrap_or_default();
        listed.split_whitespace().flat_map(Process::open).collect()
    }

    /// The children go first, since they would carry on without their supervisor.
    fn kill_with_children(&self) {
        let _ = pidfd_send_signal(&self.handle, Signal::STOP);
        self.children().iter().chain([self]).for_each(Process::kill);
    }

    fn ends_within(&self, seconds: i64) -> bool {
        let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
        poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&timeout)) == Ok(1)
    }
}

pub struct Volume {
    dir: PathBuf,
    mounted: Option<Mounted>,
}

struct Mounted {
    supervisor: Process,
    standby_supervisor: i32,
    /// To a thread that kills the mount's processes if it hears nothing, which ends any system call.
    heartbeat: Sender<()>,
}

fn field<'a>(status: &'a str, key: &str) -> Result<&'a str> {
    let (_, rest) = status.split_once(&format!("\"{key}\":")).context("the status is short")?;
    Ok(rest.split([',', '}']).next().unwrap_or(rest).trim())
}

impl Volume {
    pub fn format(dir: &Path) -> Result<Volume> {
        let volume = Volume { dir: dir.into(), mounted: None };
        fs::create_dir_all(volume.mount_point())?;
        volume.wappa(&["mkfs", "--force", "--size", "160M", "image"])?;
        Ok(volume)
    }

    pub fn mount_point(&self) -> PathBuf {
        self.dir.join("mnt")
    }

    pub fn mount(&mut self) -> Result<()> {
        let _ = fs::remove_dir_all(self.dir.join("reports"));
        self.wappa(&["mount", "-o", OPTIONS, "-o", "reports=reports", "image", "mnt"])?;
        let status = self.wappa(&["status", "--json", "mnt"])?;
        let open = || Process::open(field(&status, "supervisor_pid")?);
        let (supervisor, watched, (heartbeat, beats)) = (open()?, open()?, mpsc::channel());
        thread::spawn(move || {
            let silence =
                std::iter::repeat_with(|| beats.recv_timeout(PATIENCE)).find_map(Result::err);
            if silence == Some(RecvTimeoutError::Timeout) {
                eprintln!("a mount has hung for good");
                watched.kill_with_children();
            }
        });
        let standby_supervisor = field(&status, "standby_supervisor_pid")?.parse()?;
        self.mounted = Some(Mounted { supervisor, standby_supervisor, heartbeat });
        Ok(())
    }

    /// The process that has answered the last call. Its standby is younger.
    pub fn server(&self) -> Result<Process> {
        let Mounted { supervisor, standby_supervisor, heartbeat } =
            self.mounted.as_ref().context("not mounted")?;
        let _ = heartbeat.send(());
        supervisor
            .children()
            .into_iter()
            .find(|it| it.pid != *standby_supervisor)
            .context("there is no server")
    }

    /// What the newest report says of deaths.
    pub fn last_deaths(&self) -> Vec<String> {
        let reports = fs::read_dir(self.dir.join("reports")).into_iter().flatten().flatten();
        let newest = reports.max_by_key(|it| it.metadata().and_then(|it| it.modified()).ok());
        let report = newest.and_then(|it| fs::read(it.path()).ok()).unwrap_or_default();
        let texts = report.split(|byte| !(b' '..=b'~').contains(byte)).flat_map(str::from_utf8);
        texts.filter(|text| text.contains(" has ")).take(4).map(String::from).collect()
    }

    pub fn is_alive(&self) -> bool {
        rustix::fs::statvfs(self.mount_point()).is_ok()
            && self.mounted.as_ref().is_some_and(|mounted| !mounted.supervisor.has_ended())
    }

    pub fn unmount(&mut self) -> Result<()> {
        // Another job's child has this job's open files from its fork until its exec.
        let mut outcome = self.wappa(&["umount", "mnt"]);
        for _ in 0..20 {
            if outcome.is_err() && self.is_alive() {
                thread::sleep(Duration::from_millis(100));
                outcome = self.wappa(&["umount", "mnt"]);
            }
        }
        outcome.map(|_| self.mounted = None)
    }

    /// Ends the mount as a crash would.
    pub fn abort(&mut self) {
        if let Some(mounted) = self.mounted.take() {
            mounted.supervisor.kill_with_children();
            // The supervisor may have done this.
            let _ = unmount(self.mount_point(), UnmountFlags::FORCE | UnmountFlags::DETACH);
        }
    }

    pub fn check(&self) -> Result<()> {
        self.wappa(&["fsck", "image"]).map(drop)
    }

    fn wappa(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", "60", "wappa"]).args(arguments).current_dir(&self.dir);
        let output = command.output()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "wappa {} failed: {}", arguments[0], said.trim());
        Ok(said)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.abort();
        let _ = fs::remove_file(self.dir.join("image"));
    }
}
