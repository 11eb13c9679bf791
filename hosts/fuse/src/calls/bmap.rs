//! Where a file's blocks lie on the device, for `FIBMAP` and for swap files.
//!
//! `swapon` asks for every block, from the first on, and the kernel then writes to them without the
//! server. Those writes would contradict any checksum, so all but the header becomes unwritten, and
//! the header loses its checksum.

use wappa::{Completion, Errno, Extent, Fallocate, Features, Result, Span, Subvolume};

use super::Call;
use crate::abi::structures;
use crate::system_call;

structures! {
    BmapIn = fuse_bmap_in { block: u64, blocksize: u32, _pad: u32 }
    BmapOut = fuse_bmap_out { block: u64 }
}

const SWAP_SIGNATURE: &[u8; 10] = b"SWAPSPACE2";

impl Call<'_> {
    /// Block zero stands for "none".
    pub(super) fn bmap(&self, bmap: BmapIn) -> Result<BmapOut> {
        let block_bytes = u64::from(bmap.blocksize).max(1);
        let offset = bmap.block.checked_mul(block_bytes).ok_or(Errno::EINVAL)?;
        if offset >= self.core().config.max_file_bytes {
            return Ok(BmapOut { block: 0 });
        }
        let call = self.caller_of_bmap(offset)?;
        let is_for_swap = call == Some(libc::SYS_swapon);
        let _lock = self.request.lock_shared(self.ino);
        // A caller that cannot be seen may be about to write there.
        let is_known = is_for_swap || call == Some(libc::SYS_ioctl) || !self.has_swap_header()?;
        let mapping = self.fs.map(self.cx, self.ino, Span::new(offset, 1))?;
        let start = match mapping.extent {
            Extent::Written(start) => Some(start),
            Extent::Unwritten(start) if is_for_swap => Some(start),
            _ => None,
        };
        let skipped = offset.saturating_sub(mapping.span.offset);
        let start = start.filter(|_| (is_known || !mapping.checksums) && mapping.device == 0);
        Ok(BmapOut { block: start.map_or(0, |start| start.saturating_add(skipped) / block_bytes) })
    }

    /// The system call that is asking, for which this gets the file ready.
    fn caller_of_bmap(&self, offset: u64) -> Result<Option<i64>> {
        let asker = (self.cx.caller().pid, self.ino);
        if offset > 0 && *self.session.last_swapon.lock() == Some(asker) {
            return Ok(Some(libc::SYS_swapon));
        }
        self.session.collect_cached_writes_of(self.ino);
        let call = system_call::number(asker.0);
        if call == Some(libc::SYS_swapon) && offset == 0 {
            self.prepare_for_swap()?;
            *self.session.last_swapon.lock() = Some(asker);
        }
        Ok(call)
    }

    fn has_swap_header(&self) -> Result<bool> {
        let mut signature = [0; SWAP_SIGNATURE.len()];
        let offset = rustix::param::page_size() - signature.len();
        self.fs.read(self.cx, self.ino, offset as u64, &mut signature)?;
        Ok(signature == *SWAP_SIGNATURE)
    }

    fn prepare_for_swap(&self) -> Result<()> {
        let page_bytes = rustix::param::page_size() as u64;
        let size = self.attr()?.size / page_bytes * page_bytes;
        // A block counts as shared until the loss of its other owners is durable.
        self.request.await_forgets();
        self.fs.fsync(self.cx, self.ino, false)?;
        if let Some(reason) = self.obstacle_to_swap(size)? {
            log::error!("cannot swap to inode {}: {reason}", self.ino.0);
            return Err(Errno::EINVAL);
        }
        if size > page_bytes {
            let pages = Span::new(page_bytes, size - page_bytes);
            self.request.fallocate(self.ino, pages, Fallocate::Zero { keep_size: true })?;
            let header = Span::new(0, page_bytes);
            if self.fs.map(self.cx, self.ino, header)?.checksums {
                self.fs.overwrite(self.cx, self.ino, header)?;
                self.fs.written(self.cx, self.ino, &Completion::new(header, 0))?;
            }
            self.request.attempt.unlock();
        }
        self.fs.fsync(self.cx, self.ino, false)
    }

    fn obstacle_to_swap(&self, size: u64) -> Result<Option<&'static str>> {
        if self.request.has(Features::COPY_ON_WRITE) {
            return Ok(Some("this mount may move its blocks"));
        }
        if Subvolume::number_of(self.ino) != 0 {
            return Ok(Some("it lies in a subvolume, which could be deleted meanwhile"));
        }
        let (_lock, mut offset) = (self.request.lock_shared(self.ino), 0);
        while offset < size {
            let mapping = self.fs.map(self.cx, self.ino, Span::new(offset, size - offset))?;
            if !matches!(mapping.extent, Extent::Written(_) | Extent::Unwritten(_)) {
                return Ok(Some("it has holes; make it with fallocate"));
            }
            if mapping.shared {
                return Ok(Some("it shares blocks with a copy; make it anew"));
            }
            offset = mapping.span.end().max(offset + 1);
        }
        Ok(None)
    }
}
