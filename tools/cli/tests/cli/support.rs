//! A scratch directory that cleans up its mounts, and ways to run programs in it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use wappa_fuse::Unmount;
use wappa_os::mount_table;

pub const WAPPA: &str = env!("CARGO_BIN_EXE_wappa");
const TIMEOUT: Duration = Duration::from_secs(120);

/// A child that one test forks has another's open files for a moment, and keeps its mount busy.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Holds an empty directory `mnt`. Programs run with it as their working directory.
pub struct Scratch {
    dir: tempfile::TempDir,
    /// Dropping this tells the watchdog that the test is over.
    _running: mpsc::Sender<()>,
    _exclusive: MutexGuard<'static, ()>,
}

pub struct Outcome {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!((self.status, self.err.as_str()), (Some(0), ""), "{}", self.out);
        self.out
    }

    /// It failed, with one line that holds `words`. Returns the status.
    #[track_caller]
    pub fn refuses(self, words: &str) -> i32 {
        assert!(self.err.starts_with("wappa: ") && self.err.contains(words), "{:?}", self.err);
        assert_eq!((self.err.lines().count(), self.out.as_str()), (1, ""), "{}", self.err);
        self.status.filter(|&status| status != 0).unwrap()
    }
}

impl Scratch {
    pub fn new() -> Scratch {
        assert!(rustix::process::geteuid().is_root(), "these tests mount, and need root");
        let _exclusive = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(dir.path().join("mnt")).unwrap();
        let ((_running, over), top) = (mpsc::channel(), dir.path().to_owned());
        thread::spawn(move || {
            if over.recv_timeout(TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
                abort_mounts(&top);
            }
        });
        Scratch { dir, _running, _exclusive }
    }

    /// With an empty wappafs in `img`.
    pub fn formatted() -> Scratch {
        let scratch = Scratch::new();
        scratch.wappa("mkfs img --size 256M").succeeds();
        scratch
    }

    /// With an empty wappafs in `img`, mounted on `mnt`.
    pub fn mounted() -> Scratch {
        let scratch = Scratch::formatted();
        scratch.wappa("mount img mnt").succeeds();
        scratch
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs `wappa` with the words of `line`.
    pub fn wappa(&self, line: &str) -> Outcome {
        self.run(WAPPA, line.split(' '))
    }

    pub fn run(
        &self,
        program: impl AsRef<OsStr>,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Outcome {
        let mut command = Command::new("timeout");
        command.arg(TIMEOUT.as_secs().to_string()).arg(program).args(arguments);
        finish(self.spawn(command))
    }

    /// Runs a script that stops at the first failure, and returns its output. `nobody CMD...` runs
    /// a command as an ordinary user, and `fails CMD...` one that must fail.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let prelude = r#"nobody() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }
            fails() { if "$@" 2>/dev/null; then echo "allowed: $*" >&2; exit 1; fi; }
            umask 022; export LC_ALL=C;"#;
        self.run("bash", ["-euo", "pipefail", "-c", &format!("{prelude} {script}")]).succeeds()
    }

    /// Starts `wappa mount --foreground` with more words, and waits until it serves `mnt`.
    pub fn serve(&self, line: &str) -> Child {
        let mut command = Command::new(WAPPA);
        command.args(["mount", "--foreground"]).args(line.split(' '));
        let server = self.spawn(command);
        eventually(|| self.wappa("status mnt").status == Some(0));
        server
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.wappa("status mnt --json").succeeds()).unwrap()
    }

    /// The process that the status names under `key`.
    pub fn pid(&self, key: &str) -> Pid {
        Pid::from_raw(self.status()[key].as_i64().unwrap() as i32).unwrap()
    }

    pub fn server(&self) -> Pid {
        self.pid("server_pid")
    }

    pub fn signal_server(&self, signal: Signal) {
        kill_process(self.server(), signal).unwrap();
    }

    pub fn is_mounted(&self) -> bool {
        mount_table::all().unwrap().iter().any(|mount| mount.dir.starts_with(self.dir.path()))
    }

    /// Identifies a file's length and contents.
    pub fn digest(&self, name: &str) -> String {
        self.shell(&format!("cksum {name}"))
    }

    fn spawn(&self, mut command: Command) -> Child {
        command.env("XDG_STATE_HOME", self.path("state"));
        command.current_dir(&self.dir).stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        abort_mounts(self.dir.path());
        if thread::panicking() {
            let last_report =
                format!("{WAPPA} replay --list $(ls state/wappa/* | tail -n 1) | tail");
            println!("{}", self.run("sh", ["-c", &last_report]).out);
        }
    }
}

/// Whoever waits for these mounts gets an error, and their servers end.
fn abort_mounts(top: &Path) {
    for mount in mount_table::all().unwrap().iter().rev().filter(|it| it.dir.starts_with(top)) {
        wappa_fuse::unmount(&mount.dir, Unmount::Abort).unwrap();
    }
}

/// A server program among the workspace's examples.
pub fn example(name: &str) -> PathBuf {
    let program = Path::new(WAPPA).with_file_name("examples").join(name);
    assert!(program.exists(), "build it first: cargo build --workspace --example {name}");
    program
}

pub fn finish(child: Child) -> Outcome {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome { status: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `test` on a fresh mount of each built-in file system.
pub fn on_each_file_system(test: impl Fn(&Scratch)) {
    for line in ["mount img mnt", "mount none mnt --fs memfs"] {
        println!("{line}");
        let scratch = Scratch::formatted();
        scratch.wappa(line).succeeds();
        test(&scratch);
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
    }
}
