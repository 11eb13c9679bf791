//! Listing a directory.
//!
//! The entries come from the server even if the descriptor is the kernel's. The kernel then keeps
//! only the position.

use std::mem::offset_of;
use std::os::fd::RawFd;

use libc::dirent64;
use rustix::fs::SeekFrom;
use wappa_client::raw::Entry;

use crate::arguments::Buffer;
use crate::{Failure, Result, descriptors, locked, only_if, process};

const NAME_OFFSET: usize = offset_of!(dirent64, d_name);

/// Entries that the server has sent, and that the program has not read yet.
#[derive(Default)]
pub struct Listing {
    /// The directory's position before the first of them.
    position: u64,
    /// `dirent64` records, from `start` on.
    records: Vec<u8>,
    start: usize,
    is_last: bool,
}

pub fn read(fd: RawFd, buffer: &Buffer) -> Result<usize> {
    // Do not refresh the mount table here. That opens a descriptor, which would show up in a
    // listing of `/proc/self/fd`.
    let (process, file) = (process::shared()?, descriptors::borrow(fd)?);
    only_if(fd >= 0 && !process.mounts.have_changed())?;
    let base = process.base(fd)?;
    // If another thread promotes the descriptor meanwhile, the position is carried over to the
    // kernel's file.
    let seek = |offset: u64, whence| match descriptors::is_placeholder(fd) {
        true => process.with_file(fd, |dir| dir.seek(offset as i64, whence)).map(|it| it as u64),
        false if whence == libc::SEEK_CUR => rustix::fs::tell(file).or_decline(),
        false => rustix::fs::seek(file, SeekFrom::Start(offset)).or_decline(),
    };
    process.with_place(fd, b".", |link, place| {
        let listing = &mut *locked(base.listing.lock());
        let position = seek(0, libc::SEEK_CUR)?;
        if position != listing.position
            || listing.start == listing.records.len() && !listing.is_last
        {
            let mut new = Listing { position, ..Listing::default() };
            new.is_last = link.client.list(place, position, &mut |entry| new.push(&entry))?.1;
            *listing = new;
        }
        let (records, next) = listing.take_up_to(buffer.len());
        only_if(!records.is_empty() || listing.start == listing.records.len() && listing.is_last)?;
        let len = records.len();
        if len > 0 {
            buffer.fill(|bytes| {
                bytes[..len].copy_from_slice(records);
                Ok(())
            })?;
            seek(next, libc::SEEK_SET)?;
            (listing.start, listing.position) = (listing.start + len, next);
        } else {
            // A later call may find new names.
            *listing = Listing::default();
        }
        Ok(len)
    })
}

impl Listing {
    fn push(&mut self, entry: &Entry) {
        let len = (NAME_OFFSET + entry.name.len() + 1).next_multiple_of(8);
        let end = self.records.len() + len;
        self.records.reserve(len);
        self.records.extend(entry.ino.to_ne_bytes());
        self.records.extend(entry.next.to_ne_bytes());
        self.records.extend((len as u16).to_ne_bytes());
        self.records.push(entry.file_type as u8);
        self.records.extend(entry.name);
        self.records.extend([0; 8]);
        self.records.truncate(end);
    }

    /// The whole records that fit, and the position after them.
    fn take_up_to(&self, room: usize) -> (&[u8], u64) {
        let (rest, mut len, mut next) = (&self.records[self.start..], 0, self.position);
        while let Some(header) = rest[len..].first_chunk::<24>() {
            let [_, position, tail] =
                [0, 1, 2].map(|word| u64::from_ne_bytes(header.as_chunks().0[word]));
            if len + usize::from(tail as u16) > room {
                break;
            }
            (len, next) = (len + usize::from(tail as u16), position);
        }
        (&rest[..len], next)
    }
}
