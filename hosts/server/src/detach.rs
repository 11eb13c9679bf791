//! Moving a server into the background.
//!
//! The command runs itself again, and waits. The second process shares its standard input and error
//! until the mount is up, so a key can be piped in, and a failure to start is reported like any other.
//! Then it says so with one byte on standard output, and lets go of the terminal.

use std::env;
use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

const MARK: &str = "WAPPA_DETACHED";
const READY: u8 = 0;

/// Whether this is the second process.
pub fn is_detached() -> bool {
    env::var_os(MARK).is_some()
}

/// Starts the second process, and returns when it serves or has failed.
pub fn spawn() -> Result<ExitCode> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(MARK, "1");
    let server = command.stdout(Stdio::piped()).spawn();
    let mut server = server.context("cannot start the server")?;
    let output = io::BufReader::new(server.stdout.take().context("the server has no output")?);
    if output.bytes().map_while(Result::ok).any(|byte| byte == READY) {
        return Ok(ExitCode::SUCCESS);
    }
    let status = server.wait()?;
    match status.code() {
        Some(code @ 1..=255) => Ok(ExitCode::from(code as u8)),
        _ => {
            bail!("the server died while starting ({status}); run it with --foreground to see why")
        }
    }
}

/// Lets the first process return.
pub fn announce_ready() -> io::Result<()> {
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    // This fails only in a group's leader, which has left its caller's group already.
    let _ = rustix::process::setsid();
    env::set_current_dir("/")?;
    dup2_stdin(&nothing)?;
    dup2_stderr(&nothing)?;
    // The mount is of use even if nobody waits for it any more.
    let _ = io::stdout().write_all(&[READY]).and_then(|()| io::stdout().flush());
    Ok(dup2_stdout(&nothing)?)
}
