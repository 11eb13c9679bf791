//! Reading an open file.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::io::{ReadWriteFlags, preadv2};
use wappa::posix::AtimePolicy;
use wappa::{Attr, Errno, OpenFlags, Span};
use wappa_ring::{Answer, DATA_BYTES, Lease, Result};

use super::fetches::Fetch;
use super::{Call, Scratch, Served, require};
use crate::handles::Opened;

/// Fills `buffer` from the device's page cache, or fails with `WouldBlock`.
fn read_cached(device: &File, address: u64, buffer: &mut [u8]) -> io::Result<()> {
    let wanted = buffer.len();
    let len = preadv2(device, &mut [io::IoSliceMut::new(buffer)], address, ReadWriteFlags::NOWAIT)?;
    if len == wanted { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

impl Call<'_> {
    pub(super) fn read(
        &mut self,
        file: &Arc<Opened>,
        offset: u64,
        len: u32,
        scratch: &mut Scratch,
    ) -> Result<Served<Answer>> {
        require(file.flags.contains(OpenFlags::READ) && len as usize <= DATA_BYTES)?;
        let _lock = self.request.lock_shared(file.ino);
        let (attr, lease) = self.begin_read(file)?;
        let answer = |len: usize| Answer::Read {
            len: len as u32,
            is_at_end: offset + len as u64 >= attr.size,
            lease,
        };
        let mut len = attr.size.saturating_sub(offset).min(len.into()) as usize;
        if len == 0 {
            return Ok(Served::Answered(answer(0)));
        }

        let data = self.client.ring.data(self.ticket.slot);
        if let Some(device) = self.transport.mapped_device.get()
            && let Some(located) = self.locate(file.ino, Span::new(offset, len as u64))?
        {
            len = located.wanted.len();
            let bypass = file.flags.contains(OpenFlags::DIRECT);
            let cached = if bypass {
                Err(io::ErrorKind::WouldBlock.into())
            } else if located.checksums.is_empty() {
                data.read_cached(device, located.address, len)
            } else {
                // The client could change its own memory, and must see no more than it asked for.
                let blocks = scratch.buffer(located.len as u32)?;
                read_cached(device, located.address, blocks).map(|()| {
                    located
                        .verified(blocks)
                        .inspect(|it| data.copy_from(0, it))
                        .map_or(0, <[u8]>::len)
                })
            };
            match (cached, &mut scratch.fetches) {
                (Ok(len @ 1..), _) => return Ok(Served::Answered(answer(len))),
                (Err(error), Some(fetches)) if error.kind() == io::ErrorKind::WouldBlock => {
                    let is_queued =
                        fetches.start(Fetch::new(self, file, located, answer(len)), bypass);
                    return Ok(if is_queued { Served::Queued } else { Served::WouldWait });
                }
                _ => {}
            }
        }
        let buffer = scratch.buffer(len as u32)?;
        let read = self.fs.read(self.cx, file.ino, offset, buffer);
        // The damage may lie past what the program needs. The kernel tries each page by itself.
        require(read != Err(Errno::EIO))?;
        let len = read?.min(len);
        data.copy_from(0, &buffer[..len]);
        // A file system whose sizes are only a guess may have less.
        Ok(Served::Answered(if len == 0 {
            Answer::Read { len: 0, is_at_end: true, lease: None }
        } else {
            answer(len)
        }))
    }

    /// Returns the attributes, and a lease on the data. The request holds the file's lock shared.
    pub(super) fn begin_read(&mut self, file: &Opened) -> Result<(Attr, Option<Lease>)> {
        self.check_unwatched(file.ino)?;
        require(!self.request.core.open_files.has_writers(file.ino))?;
        let attr = self.fs.getattr(self.cx, file.ino)?;
        let counts_every_read = self.note_read(file, &attr);
        // Nothing changes while the lock is held.
        self.since = self.transport.leases.now();
        Ok((attr, self.lease(file.ino).filter(|_| !counts_every_read)))
    }

    /// Whether a write needs the rest of a block that only the device has.
    pub(super) fn has_to_fetch_edges(&self, file: &Opened, span: Span, size: u64) -> bool {
        let Some(device) = self.transport.mapped_device.get() else { return false };
        let block_bytes = u64::from(self.request.core.config.block_bytes);
        let is_cold = |block| {
            self.locate(file.ino, Span::new(block, 1)).ok().flatten().is_some_and(|located| {
                read_cached(device, located.address, &mut [0])
                    .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            })
        };
        let [head, foot] = [span.offset, span.end()].map(|edge| {
            let block = edge - edge % block_bytes;
            (block < edge && block < size).then_some(block)
        });
        head.is_some_and(is_cold) || foot != head && foot.is_some_and(is_cold)
    }

    /// Sets the access time if that is due, and returns whether the next read has to as well.
    fn note_read(&self, file: &Opened, attr: &Attr) -> bool {
        let policy = self.request.core.policy.atime(false);
        if file.no_atime || !self.client.peer.may_write {
            return false;
        }
        if policy.is_due(attr, self.cx.now()) {
            self.request.note_access(file.ino, false);
        }
        policy == AtimePolicy::Always
    }
}
