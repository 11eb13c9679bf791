//! The io_uring rings, and the buffers that the kernel fills through them.
//!
//! There are two rings, because a polled ring cannot do reads through the page cache.
//!
//! Each buffer belongs either to the kernel or to the holder of its one [`Slot`]. Starting a
//! transfer consumes the slot, and only that transfer's completion returns it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use io_uring::{IoUring, cqueue::Entry32, opcode, squeue::Entry128, types::Fd};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::nvme::Namespace;
use crate::{DEPTH, Span};

/// Ownership of one buffer.
pub struct Slot(usize);

impl Slot {
    pub fn index(&self) -> usize {
        self.0
    }
}

pub enum Transfer<'a> {
    Read { file: BorrowedFd<'a>, span: Span, polled: bool },
    Command { namespace: &'a Namespace, span: Span },
}

struct Ring {
    /// NVMe commands need the large entries.
    uring: IoUring<Entry128, Entry32>,
    in_flight: usize,
    /// Whether the kernel left an entry in the submission queue because it was short of memory.
    has_unsubmitted: bool,
}

impl Ring {
    fn new(polled: bool) -> io::Result<Ring> {
        let mut builder = IoUring::builder();
        if polled {
            builder.setup_iopoll();
        }
        Ok(Ring { uring: builder.build(DEPTH as u32)?, in_flight: 0, has_unsubmitted: false })
    }

    /// Submits the queued entries. On a polled ring, this also polls the device once.
    fn enter(&mut self) {
        // What fails stays queued, and is tried again.
        let _ = self.uring.submit();
        self.has_unsubmitted = !self.uring.submission().is_empty();
    }

    fn next_completion(&mut self) -> Option<Entry32> {
        let completion = self.uring.completion().next()?;
        self.in_flight -= 1;
        Some(completion)
    }

    /// Waits for all reads in flight, and returns whether they have completed.
    fn drain(&mut self) -> bool {
        while self.in_flight > 0 {
            match self.uring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return false,
                _ => while self.next_completion().is_some() {},
            }
        }
        true
    }
}

pub struct Rings {
    woken: Ring,
    polled: Option<Ring>,
    /// A private mapping of `DEPTH` buffers, each aligned to a page.
    buffers: NonNull<u8>,
    buffer_bytes: usize,
    /// A stack, so that a light load keeps to the same few pages.
    free: Vec<Slot>,
    /// For each slot, the length of its NVMe command, since such a completion has only a status.
    command_bytes: [Option<usize>; DEPTH],
}

// SAFETY: the mapping is owned, and not tied to a thread.
unsafe impl Send for Rings {}

impl Rings {
    pub fn new(buffer_bytes: usize, can_poll: bool) -> io::Result<Rings> {
        let (woken, polled) = (Ring::new(false)?, can_poll.then(|| Ring::new(true)).transpose()?);
        let buffer_bytes = buffer_bytes.next_multiple_of(rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let buffers = unsafe {
            mmap_anonymous(ptr::null_mut(), DEPTH * buffer_bytes, access, MapFlags::PRIVATE)?
        };
        let buffers = NonNull::new(buffers.cast()).ok_or(Errno::NOMEM)?;
        let free = (0..DEPTH).map(Slot).collect();
        Ok(Rings { woken, polled, buffers, buffer_bytes, free, command_bytes: [None; DEPTH] })
    }

    pub fn take_slot(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    pub fn release(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    pub fn buffer<'a>(&'a self, slot: &'a Slot) -> &'a [u8] {
        // SAFETY: the buffer is within the mapping, and nothing writes it while its slot is held.
        unsafe { std::slice::from_raw_parts(self.address(slot), self.buffer_bytes) }
    }

    /// Starts to fill the slot's buffer from `offset` on.
    pub fn start(&mut self, slot: Slot, offset: usize, transfer: Transfer) {
        let (Transfer::Read { span, .. } | Transfer::Command { span, .. }) = transfer;
        assert!(offset + span.len <= self.buffer_bytes, "a transfer is longer than its buffer");
        let target = self.address(&slot).wrapping_add(offset);
        let (entry, polled, command_bytes) = match transfer {
            Transfer::Read { file, polled, .. } => {
                let read = opcode::Read::new(Fd(file.as_raw_fd()), target, span.len as u32);
                (read.offset(span.address).build().into(), polled, None)
            }
            Transfer::Command { namespace, .. } => {
                (namespace.read(span, target), true, Some(span.len))
            }
        };
        self.command_bytes[slot.0] = command_bytes;
        let ring = self.polled.as_mut().filter(|_| polled).unwrap_or(&mut self.woken);
        // SAFETY: the entry writes only within the slot's buffer, as checked above. Nobody has that
        // slot until the entry completes, and `drop` does not unmap the buffer before then.
        let pushed = unsafe { ring.uring.submission().push(&entry.user_data(slot.0 as u64)) };
        assert!(pushed.is_ok(), "a ring has an entry for each slot");
        ring.in_flight += 1;
        ring.enter();
    }

    pub fn must_poll(&self) -> bool {
        self.woken.has_unsubmitted || self.polled.as_ref().is_some_and(|ring| ring.in_flight > 0)
    }

    pub fn poll(&mut self) {
        if self.woken.has_unsubmitted {
            self.woken.enter();
        }
        if let Some(ring) = self.polled.as_mut().filter(|ring| ring.in_flight > 0) {
            ring.enter();
        }
    }

    /// A transfer that has ended, with the number of bytes that it has read.
    pub fn next_completion(&mut self) -> Option<(Slot, Result<usize, Errno>)> {
        let completion =
            self.woken.next_completion().or_else(|| self.polled.as_mut()?.next_completion())?;
        let slot = Slot(completion.user_data() as usize);
        let result = match (completion.result(), self.command_bytes[slot.0]) {
            (error @ ..0, _) => Err(Errno::from_raw_os_error(-error)),
            (bytes, None) => Ok(bytes as usize),
            (0, Some(bytes)) => Ok(bytes),
            (_nvme_status, Some(_)) => Err(Errno::IO),
        };
        Some((slot, result))
    }

    fn address(&self, slot: &Slot) -> *mut u8 {
        self.buffers.as_ptr().wrapping_add(slot.0 * self.buffer_bytes)
    }
}

impl AsFd for Rings {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.woken.uring.as_fd()
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        // Closing a ring does not wait for its reads, so buffers that may yet be filled are leaked.
        if self.woken.drain() && self.polled.as_mut().is_none_or(Ring::drain) {
            // SAFETY: this is the mapping that `new` made, and no slice or transfer of it is left.
            let _ = unsafe { munmap(self.buffers.as_ptr().cast(), DEPTH * self.buffer_bytes) };
        }
    }
}
