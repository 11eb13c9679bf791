//! Reading an open file.

use std::io;
use std::sync::Arc;

use rustix::io::{Errno, ReadWriteFlags, preadv2};
use wappa::posix::AtimePolicy;
use wappa::{Attr, Extent, OpenFlags, Span};
use wappa_ring::{Answer, DATA_BYTES, Result};

use super::fetches::Fetch;
use super::{Call, Scratch, Served, require};
use crate::handles::Opened;

impl Call<'_> {
    pub(super) fn read(
        &mut self,
        file: &Arc<Opened>,
        offset: u64,
        len: u32,
        scratch: &mut Scratch,
    ) -> Result<Served<Answer>> {
        require(file.flags.contains(OpenFlags::READ) && len as usize <= DATA_BYTES)?;
        self.check_unwatched(file.ino)?;
        let _lock = self.request.lock_shared(file.ino);
        require(!self.request.core.open_files.has_writers(file.ino))?;
        let attr = self.fs.getattr(self.cx, file.ino)?;
        let counts_every_read = self.note_read(file, &attr);
        // Nothing changes while the lock is held.
        self.since = self.transport.leases.now();
        let lease = self.lease(file.ino).filter(|_| !counts_every_read);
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
            && let Some(address) = self.locate(file, offset, &mut len)?
        {
            let bypass = file.flags.contains(OpenFlags::DIRECT);
            let cached = match bypass {
                true => Err(io::ErrorKind::WouldBlock.into()),
                false => data.read_cached(device, address, len),
            };
            match (cached, &mut scratch.fetches) {
                (Ok(len @ 1..), _) => return Ok(Served::Answered(answer(len))),
                (Err(error), Some(fetches)) if error.kind() == io::ErrorKind::WouldBlock => {
                    let fetch = Fetch::new(self, file, answer(len));
                    let is_queued = fetches.start(fetch, address, len, bypass);
                    return Ok(if is_queued { Served::Queued } else { Served::WouldWait });
                }
                _ => {}
            }
        }
        let buffer = scratch.buffer(len as u32)?;
        let len = self.fs.read(self.cx, file.ino, offset, buffer)?.min(len);
        data.copy_from(0, &buffer[..len]);
        // A file system whose sizes are only a guess may have less.
        Ok(Served::Answered(if len == 0 {
            Answer::Read { len: 0, is_at_end: true, lease: None }
        } else {
            answer(len)
        }))
    }

    /// Whether a write needs the rest of a block that only the device has.
    pub(super) fn has_to_fetch_edges(&self, file: &Opened, span: Span, size: u64) -> bool {
        let Some(device) = self.transport.mapped_device.get() else { return false };
        let block_bytes = u64::from(self.request.core.config.block_bytes);
        let is_cold = |block| {
            self.locate(file, block, &mut 1).ok().flatten().is_some_and(|address| {
                let byte = &mut [0];
                preadv2(device, &mut [io::IoSliceMut::new(byte)], address, ReadWriteFlags::NOWAIT)
                    == Err(Errno::AGAIN)
            })
        };
        let [head, foot] = [span.offset, span.end()].map(|edge| {
            let block = edge - edge % block_bytes;
            (block < edge && block < size).then_some(block)
        });
        head.is_some_and(is_cold) || foot != head && foot.is_some_and(is_cold)
    }

    /// Where the data is on the device, if it is there. `len` is cut down to one extent.
    fn locate(&self, file: &Opened, offset: u64, len: &mut usize) -> Result<Option<u64>> {
        let mapping = self.fs.map(self.cx, file.ino, Span::new(offset, *len as u64))?;
        if !(mapping.span.offset..mapping.span.end()).contains(&offset) {
            return Ok(None);
        }
        *len = (mapping.span.end() - offset).min(*len as u64) as usize;
        Ok(match mapping.extent {
            Extent::Written(start) if mapping.device == 0 => {
                start.checked_add(offset - mapping.span.offset)
            }
            _ => None,
        })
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
