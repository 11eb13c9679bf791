//! Appending to a backing file. Others may append to it behind the mount, so only the backing file
//! system can choose the offset.

use std::io::IoSlice;
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::{self, ReadWriteFlags, pwritev2, retry_on_intr};
use wappa::{Attr, BackingFile, Errno, Result, posix};
use wappa_os::process::fd_path;

use crate::{Request, WriteOptions};

/// How much others can have appended between a look at the size and the append that follows it.
const MAX_OVERTAKEN_BYTES: usize = 16 << 20;

impl Request<'_> {
    /// Like [`write`](Self::write), at the end of `backing`, or without one at the end that `file` has.
    /// Returns how many bytes it has stored.
    pub fn append(
        &self,
        file: &Attr,
        backing: Option<&BackingFile>,
        data: &[u8],
        how: WriteOptions,
    ) -> Result<usize> {
        posix::may_extend(file)?;
        // The note is one more than the size before the first attempt.
        let mut done = match self.note_from_last_attempt() {
            Some(note @ 1..) => self.appended_earlier(file, note - 1, data)?,
            _ => {
                self.leave_note(file.size + 1);
                0
            }
        };
        let Some(backing) = backing else {
            return Ok(done + self.write(file, file.size, &data[done..], how)?.len as usize);
        };
        self.note_change(file, how.drops_privileges)?;
        // The file system, which would leave the mark, hears nothing of this change.
        self.cx.publish(0);
        if done < data.len() {
            let appended = append_to(backing, &data[done..]);
            done += appended.map_err(|errno| Errno::new(errno.raw_os_error()))?;
        }
        self.finish_write(file, how).map(|()| done)
    }

    /// How much of `data` a dead server has appended to a file that had `size` bytes.
    #[cold]
    fn appended_earlier(&self, file: &Attr, size: u64, data: &[u8]) -> Result<usize> {
        let grown = file.size.saturating_sub(size) as usize;
        let mut tail = vec![0; grown.min(MAX_OVERTAKEN_BYTES + data.len())];
        let len = self.fs.read(&self.cx.without_parking(), file.ino, size, &mut tail)?;
        Ok(part_in(&tail[..len], size as usize, data, rustix::param::page_size()))
    }
}

fn append_to(file: &BackingFile, data: &[u8]) -> io::Result<usize> {
    let data = [IoSlice::new(data)];
    let append = |fd| retry_on_intr(|| pwritev2(fd, &data, 0, ReadWriteFlags::APPEND));
    match append(file.as_fd()) {
        // A backing file need not be open for writing.
        Err(io::Errno::BADF) => {
            let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
            let reopened = rustix::fs::open(fd_path(file), flags, Mode::empty())?;
            retry_on_intr(|| io::writev(&reopened, &data))
        }
        outcome => outcome,
    }
}

/// How much of `data` is in `tail`, which lies at `offset`. A kill cuts a write at the end of a page.
fn part_in(tail: &[u8], offset: usize, data: &[u8], page_bytes: usize) -> usize {
    if data.is_empty() || tail.windows(data.len()).any(|it| it == data) {
        return data.len();
    }
    let common = tail.iter().zip(data).take_while(|(found, own)| found == own).count();
    common.saturating_sub((offset + common) % page_bytes)
}

#[cfg(test)]
mod tests {
    use super::part_in;

    #[test]
    fn a_dead_servers_append_is_told_from_those_of_others() {
        let found = |tail: &str| part_in(tail.as_bytes(), 6, b"our line", 4);
        assert_eq!(["", "other", "o"].map(found), [0; 3]);
        assert_eq!(["our line", "other our line other"].map(found), [8; 2]);
        assert_eq!(["ou", "our li", "our linked"].map(found), [2, 6, 6]);
    }
}
