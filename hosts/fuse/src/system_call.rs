//! What `/proc` shows of the system call or page fault behind a request.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};
use wappa::Ino;
use zerocopy::IntoBytes;

use crate::free_space::MAX_WRITE_BYTES;

/// The largest pipe that a user can make by default.
pub const MAX_PIPE_BYTES: u64 = 1 << 20;
const MAX_VECTORS: u64 = 1024;
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SystemCall {
    Write(Write),
    ReadOrSeek,
    /// Another call, a page fault, or a thread that we may not look at.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub place: Place,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    At(u64),
    End,
    Unknown,
}

/// The call in which `thread` waits for us.
pub fn of(thread: u32) -> SystemCall {
    registers(thread).and_then(|it| decode(thread, it)).unwrap_or(SystemCall::Unknown)
}

/// Its number, which is negative for a page fault.
pub fn number(thread: u32) -> Option<i64> {
    describe(thread)?.split(' ').next()?.parse().ok()
}

/// Whether the call is a write with `RWF_NOAPPEND`.
pub fn declines_to_append(thread: u32) -> bool {
    registers(thread).is_some_and(|(number, [.., flags])| {
        number == libc::SYS_pwritev2 && flags as i32 & libc::RWF_NOAPPEND != 0
    })
}

/// The call's number and its arguments.
fn registers(thread: u32) -> Option<(i64, [u64; 6])> {
    parse_registers(&describe(thread)?)
}

fn describe(thread: u32) -> Option<String> {
    thread_local! {
        /// One caller tends to send many requests, and opening its file costs more than reading it.
        static LAST: Cell<Option<(u32, File)>> = const { Cell::new(None) };
    }
    let read = |file: &File| {
        let (mut line, started) = ([0; 256], Instant::now());
        loop {
            let len = file.read_at(&mut line, 0).ok()?;
            // A request can arrive before its sender has gone to sleep.
            if !line.starts_with(b"running") || started.elapsed() > PATIENCE / 10 {
                return String::from_utf8(line[..len].into()).ok();
            }
            thread::yield_now();
        }
    };
    let attempt = |file| read(&file).inspect(|_| LAST.set(Some((thread, file))));
    let known = LAST.take().filter(|(last, _)| *last == thread).and_then(|(_, file)| attempt(file));
    known.or_else(|| attempt(File::open(format!("/proc/{thread}/syscall")).ok()?))
}

fn parse_registers(line: &str) -> Option<(i64, [u64; 6])> {
    let mut words = line.split_whitespace();
    let (number, mut arguments) = (words.next()?.parse().ok()?, [0; 6]);
    for argument in &mut arguments {
        *argument = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
    }
    Some((number, arguments))
}

fn decode(thread: u32, (number, arguments): (i64, [u64; 6])) -> Option<SystemCall> {
    let (thread, [a, b, c, d, e, f]) = (Thread(thread), arguments);
    let (fd, offset, len) = match number {
        libc::SYS_write => (a, None, c),
        libc::SYS_pwrite64 => (a, Some(d), c),
        libc::SYS_writev => (a, None, thread.total_len(b, c)?),
        libc::SYS_pwritev | libc::SYS_pwritev2 => {
            (a, Some(d).filter(|it| *it != u64::MAX), thread.total_len(b, c)?)
        }
        // These write in pieces, and move the offsets only at the end.
        libc::SYS_sendfile => (a, None, d.min(thread.bytes_left(b, thread.offset_at(c)?)?)),
        libc::SYS_copy_file_range | libc::SYS_splice => {
            (c, thread.offset_at(d)?, e.min(thread.bytes_left(a, thread.offset_at(b)?)?))
        }
        libc::SYS_lseek | libc::SYS_read | libc::SYS_pread64 => {
            return Some(SystemCall::ReadOrSeek);
        }
        libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2 => {
            return Some(SystemCall::ReadOrSeek);
        }
        _ => return None,
    };
    let (position, flags) = thread.position_and_flags(fd)?;
    let appends = flags & libc::O_APPEND != 0
        || number == libc::SYS_pwritev2 && f as i32 & libc::RWF_APPEND != 0;
    let place = if appends { Place::End } else { Place::At(offset.unwrap_or(position)) };
    Some(SystemCall::Write(Write { place, len: len.min(MAX_WRITE_BYTES) }))
}

struct Thread(u32);

impl Thread {
    fn position_and_flags(&self, fd: u64) -> Option<(u64, i32)> {
        let facts = fs::read_to_string(format!("/proc/{}/fdinfo/{}", self.0, fd as u32)).ok()?;
        let fact = |key| Some(facts.lines().find_map(|line| line.strip_prefix(key))?.trim());
        fact("pos:")?.parse().ok().zip(i32::from_str_radix(fact("flags:")?, 8).ok())
    }

    /// The most that a copy can take from `fd`.
    fn bytes_left(&self, fd: u64, offset: Option<u64>) -> Option<u64> {
        // The file may be one of ours, so the kernel must answer from its cache.
        let (path, how) = (format!("/proc/{}/fd/{}", self.0, fd as u32), AtFlags::STATX_DONT_SYNC);
        let source = statx(CWD, path, how, StatxFlags::TYPE | StatxFlags::SIZE).ok()?;
        if !FileType::from_raw_mode(source.stx_mode.into()).is_file() {
            return Some(MAX_PIPE_BYTES);
        }
        let offset = offset.or_else(|| Some(self.position_and_flags(fd)?.0))?;
        Some(source.stx_size.saturating_sub(offset))
    }

    /// The offset at an address that may be null.
    fn offset_at(&self, address: u64) -> Option<Option<u64>> {
        if address == 0 { Some(None) } else { self.words(address, 1).map(|mut it| it.pop()) }
    }

    /// Adds up the lengths in an array of `iovec`.
    fn total_len(&self, address: u64, count: u64) -> Option<u64> {
        let words = self.words(address, 2 * count.min(MAX_VECTORS))?;
        Some(words.into_iter().skip(1).step_by(2).fold(0, u64::saturating_add))
    }

    fn words(&self, address: u64, count: u64) -> Option<Vec<u64>> {
        let mut words = vec![0u64; count as usize];
        let memory = File::open(format!("/proc/{}/mem", self.0)).ok()?;
        memory.read_exact_at(words.as_mut_bytes(), address).ok().map(|()| words)
    }
}

/// Whether the thread's process can store into this file through a mapping. It is on the device `MAJOR:MINOR`.
pub fn maps_for_writing(thread: u32, device: &str, ino: Ino) -> bool {
    // Reading the list can wait for a lock that the page fault holds until we answer.
    let (sender, receiver) = mpsc::channel();
    let read = move || sender.send(fs::read(format!("/proc/{thread}/maps")).unwrap_or_default());
    if thread::Builder::new().spawn(read).is_err() {
        return true;
    }
    let Ok(maps) = receiver.recv_timeout(PATIENCE) else { return true };
    String::from_utf8_lossy(&maps).lines().any(|line| is_writable_mapping(line, device, ino))
}

fn is_writable_mapping(line: &str, device: &str, ino: Ino) -> bool {
    let numbers = |device: &str, radix| {
        let (major, minor) = device.split_once(':')?;
        u32::from_str_radix(major, radix).ok().zip(u32::from_str_radix(minor, radix).ok())
    };
    let fields: Vec<_> = line.split_whitespace().take(5).collect();
    let [_, rights, _, mapped_device, mapped_ino] = fields[..] else { return false };
    rights.ends_with('s')
        && rights.contains('w')
        && mapped_ino.parse() == Ok(ino.0)
        && numbers(mapped_device, 16) == numbers(device, 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_thread_in_a_system_call_has_registers() {
        let line = "18 0x3 0x7ffd10 0x1000 0x2000 0x0 0x0 0x7ffd00 0x7f1234\n";
        assert_eq!(parse_registers(line), Some((18, [3, 0x7ffd10, 0x1000, 0x2000, 0, 0])));
        for line in ["running\n", "-1 0x7ffd00 0x7f1234\n", ""] {
            assert_eq!(parse_registers(line), None);
        }
    }

    #[test]
    fn a_mapping_counts_if_it_is_shared_writable_and_of_this_file() {
        let line = |rights, ino| format!("7f00-7f10 {rights} 00000000 00:2f {ino}   /mnt/a b");
        let counts = |line: String| is_writable_mapping(&line, "0:47", Ino(12));
        let lines = [line("rw-s", 12), line("r--s", 12), line("rw-p", 12), line("rw-s", 13)];
        assert_eq!(lines.map(counts), [true, false, false, false]);
    }
}
