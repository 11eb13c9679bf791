//! Watching a guest until its command starts. Nothing has used the disks before that, so a boot
//! that the emulator has spoilt can be tried again.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};

use super::kernel_log;

#[derive(Debug, PartialEq)]
pub enum Boot {
    /// The command has started, or QEMU has ended for a reason that is worth reporting.
    Over,
    /// On a busy host an emulated kernel now and then hangs while it sets up its clocks.
    Hung,
    /// With a thread for each CPU, QEMU 7.2 may run a breakpoint that the kernel has patched away.
    Mispatched,
}

/// Moves the console's text to `log` meanwhile, since QEMU drops what nobody takes.
pub fn watch(
    control: &UnixStream,
    mut console: &UnixStream,
    log: &mut Vec<u8>,
    patience: Duration,
) -> Result<Boot> {
    let (began, mut buffer) = (Instant::now(), [0; 4096]);
    loop {
        let left = patience.saturating_sub(began.elapsed());
        let mut ready =
            [control, console].map(|it| PollFd::from_borrowed_fd(it.as_fd(), PollFlags::IN));
        let timeout = left.try_into()?;
        if left.is_zero() || retry_on_intr(|| poll(&mut ready, Some(&timeout)))? == 0 {
            return Ok(Boot::Hung);
        }
        if let Ok((1.., _)) = recv(control, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            return Ok(Boot::Over);
        }
        match console.read(&mut buffer) {
            Ok(count @ 1..) => log.extend_from_slice(&buffer[..count]),
            _ if is_mispatched(log) => return Ok(Boot::Mispatched),
            _ => return Ok(Boot::Over),
        }
    }
}

fn is_mispatched(log: &[u8]) -> bool {
    let text = String::from_utf8_lossy(log);
    let lines: Vec<_> = text.lines().collect();
    kernel_log::first_fault(&lines).is_some_and(|fault| fault.headline.starts_with("Oops: int3"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Watches a QEMU that prints `text` a byte at a time, as its serial port does, and then ends.
    fn watch_guest(text: &'static str, starts_first: bool) -> (Boot, String) {
        let (control, mut far_control) = UnixStream::pair().unwrap();
        let (console, mut far_console) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            far_control.write_all(if starts_first { b"started\n" } else { b"" })?;
            text.bytes().try_for_each(|byte| far_console.write_all(&[byte]))
        });
        let mut log = Vec::new();
        let boot = watch(&control, &console, &mut log, Duration::from_secs(600)).unwrap();
        (boot, String::from_utf8(log).unwrap())
    }

    #[test]
    fn a_stray_breakpoint_spoils_the_boot_only_before_the_command() {
        let oops = "[    1.588244] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI\n";
        assert_eq!(watch_guest(oops, false).0, Boot::Mispatched);
        assert_eq!(watch_guest(oops, true).0, Boot::Over);
    }

    #[test]
    fn a_breakpoint_does_not_hide_an_earlier_fault() {
        assert_eq!(watch_guest("[ 1.0] BUG: first\n[ 1.5] Oops: int3\n", false).0, Boot::Over);
    }

    #[test]
    fn another_fault_is_kept_whole_however_long() {
        let text = "Oops: general protection fault\n".repeat(100).leak();
        assert_eq!(watch_guest(text, false), (Boot::Over, text.to_owned()));
    }

    #[test]
    fn silence_is_a_hang() {
        let ((control, _far), (console, _other)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let boot = watch(&control, &console, &mut Vec::new(), Duration::from_millis(1));
        assert_eq!(boot.unwrap(), Boot::Hung);
    }
}
