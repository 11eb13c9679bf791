//! The connection to a running guest: its three streams, its console and the control line.
//!
//! The other end is `scripts/supervise.sh`. On the control line, one line at a time:
//!
//! ```text
//! guest: started        the command is about to run
//! guest: exit STATUS    it has ended, and END_MARK is on its way down both output streams
//! host:  close STREAM   nobody reads this stream any more; let the command get SIGPIPE
//! host:  explain        time is up; log the blocked tasks and power off
//! host:  off            all output has arrived; power off
//! ```
//!
//! The guest waits for `off` because QEMU drops whatever a slow reader has not yet taken.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::qemu::Running;

/// Ends an output stream. No text holds its first byte, so text is never held back as a possible
/// start of it.
pub const END_MARK: &[u8] = b"\xfe\x91\x07\xd3\x5a\xc0\x1b\xe8\x66\xaf\x12\xf5\x8c\x39\xb4\x7d";

/// How long a guest may take to power off before it is killed.
const GRACE: Duration = Duration::from_secs(10);

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Ending {
    /// The command ended with this status.
    Exited(u8),
    TimedOut,
    /// QEMU ended before the command did.
    Stopped,
}

pub struct Report {
    pub ending: Ending,
    pub kernel_log: String,
    pub qemu_status: ExitStatus,
    pub qemu_log: String,
}

enum Event {
    Exited(u8),
    StreamEnded,
    ReaderLeft(&'static str),
    QemuEnded,
}

/// Serves the guest until QEMU is gone. `boot_log` is what its console has printed so far.
pub fn run_to_end(running: Running, boot_log: &[u8], timeout: Option<Duration>) -> Result<Report> {
    let Running { mut qemu, qemu_log, console, stdin, stdout, stderr, control } = running;
    let (sender, events) = mpsc::channel();
    thread::scope(|scope| {
        let kernel_log = scope.spawn(|| read_text(boot_log.chain(console)));
        let qemu_log = scope.spawn(|| read_text(qemu_log));
        scope.spawn(|| {
            // An input that cannot be read is, for the command, one that has ended.
            let _ = forward_input(&stdin);
            stdin.shutdown(Shutdown::Write)
        });
        scope.spawn(|| forward_output("stdout", stdout, io::stdout(), &sender));
        scope.spawn(|| forward_output("stderr", stderr, io::stderr(), &sender));
        scope.spawn(|| listen(&control, &sender));

        let ending = await_ending(&events, &control, timeout);
        if !await_power_off(&events, &control, ending) {
            qemu.kill()?;
        }
        Ok(Report {
            ending,
            qemu_status: qemu.wait()?,
            kernel_log: kernel_log.join().unwrap_or_default(),
            qemu_log: qemu_log.join().unwrap_or_default(),
        })
    })
}

fn await_ending(
    events: &Receiver<Event>,
    control: &UnixStream,
    timeout: Option<Duration>,
) -> Ending {
    let start = Instant::now();
    let (mut status, mut open_streams) = (None, 2);
    loop {
        let left = timeout.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
        match events.recv_timeout(left) {
            Ok(Event::Exited(code)) => status = Some(code),
            Ok(Event::StreamEnded) => open_streams -= 1,
            Ok(Event::ReaderLeft(stream)) => {
                open_streams -= 1;
                request(control, &format!("close {stream}"));
            }
            Ok(Event::QemuEnded) | Err(RecvTimeoutError::Disconnected) => return Ending::Stopped,
            Err(RecvTimeoutError::Timeout) => return Ending::TimedOut,
        }
        if let (Some(status), 0) = (status, open_streams) {
            return Ending::Exited(status);
        }
    }
}

/// Asks the guest to power off, which flushes its console, and returns whether it did.
fn await_power_off(events: &Receiver<Event>, control: &UnixStream, ending: Ending) -> bool {
    match ending {
        Ending::Stopped => return true,
        Ending::Exited(_) => request(control, "off"),
        Ending::TimedOut => request(control, "explain"),
    }
    std::iter::from_fn(|| events.recv_timeout(GRACE).ok()).any(|it| matches!(it, Event::QemuEnded))
}

fn request(mut control: &UnixStream, line: &str) {
    // This fails only if QEMU has ended, which `listen` reports.
    let _ = control.write_all(format!("{line}\n").as_bytes());
}

fn listen(control: &UnixStream, events: &Sender<Event>) {
    let lines = BufReader::new(control).lines().map_while(Result::ok);
    let exits = lines.filter_map(|line| line.strip_prefix("exit ")?.parse().ok());
    for event in exits.map(Event::Exited).chain([Event::QemuEnded]) {
        let _ = events.send(event);
    }
}

fn read_text(mut source: impl Read) -> String {
    let mut bytes = Vec::new();
    // What came before an error is still worth showing.
    let _ = source.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Copies our standard input to the guest until either ends. It never blocks in a read, which
/// would outlive the guest and take input meant for the caller.
fn forward_input(mut guest: &UnixStream) -> io::Result<()> {
    let stdin = io::stdin();
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let mut ready = [PollFd::new(&stdin, PollFlags::IN), PollFd::new(&guest, PollFlags::IN)];
        retry_on_intr(|| poll(&mut ready, None))?;
        // Reading the terminal from the background would stop this process.
        let in_background = rustix::termios::tcgetpgrp(&stdin)
            .is_ok_and(|foreground| foreground != rustix::process::getpgrp());
        if in_background || !ready[1].revents().is_empty() {
            return Ok(());
        }
        match retry_on_intr(|| rustix::io::read(&stdin, &mut buffer[..]))? {
            0 => return Ok(()),
            count => guest.write_all(&buffer[..count])?,
        }
    }
}

fn forward_output(
    name: &'static str,
    mut guest: UnixStream,
    to: impl Write,
    events: &Sender<Event>,
) {
    let _ = events.send(match copy_until_mark(&mut guest, to) {
        Ok(()) => Event::StreamEnded,
        Err(_) => Event::ReaderLeft(name),
    });
    // Whatever a daemon still prints must not block it.
    let _ = io::copy(&mut guest, &mut io::sink());
}

/// Copies bytes as they come, up to [`END_MARK`] or the end. Only a failure to write is an error.
fn copy_until_mark(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut pending = Vec::new();
    loop {
        let count = match from.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return to.write_all(&pending).and_then(|()| to.flush()),
            Ok(count) => count,
        };
        pending.extend_from_slice(&buffer[..count]);
        let may_be_mark = |&at: &usize| pending[at..].iter().zip(END_MARK).all(|(a, b)| a == b);
        let output = (0..pending.len()).find(may_be_mark).unwrap_or(pending.len());
        to.write_all(&pending[..output])?;
        to.flush()?;
        pending.drain(..output);
        if pending.starts_with(END_MARK) {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_ends_at_the_mark_wherever_reads_split_it() {
        let output = [b"text", &END_MARK[..5], b"more", &END_MARK[..1]].concat();
        let stream = [&output, END_MARK, b"from a daemon"].concat();
        for split in 0..stream.len() {
            let mut copied = Vec::new();
            copy_until_mark(stream[..split].chain(&stream[split..]), &mut copied).unwrap();
            assert_eq!(copied, output, "split at {split}");
        }
    }

    #[test]
    fn a_stream_that_is_cut_short_loses_nothing() {
        let stream = [b"text", &END_MARK[..5]].concat();
        let mut copied = Vec::new();
        copy_until_mark(&stream[..], &mut copied).unwrap();
        assert_eq!(copied, stream);
    }
}
