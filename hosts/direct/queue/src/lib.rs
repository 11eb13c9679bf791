//! A worker's own queue of reads from the device, over io_uring, and a [`Writer`] for NVMe drives.
//!
//! A read takes the best [`Route`] that is available. If it fails there, it is retried on the next
//! route, so only an error on the last route reaches the caller. A route that the kernel refuses is
//! not tried again.
//!
//! The server mostly writes through the page cache, and every route must see those writes. The kernel
//! writes dirty pages out before a read with `O_DIRECT`, but not before an NVMe command. So that
//! route is taken only for ranges with no dirty pages.

mod device;
mod nvme;
mod rings;
mod sysfs;
#[cfg(test)]
mod tests;
mod writer;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;

use crate::device::Device;
pub use crate::device::is_cached;
use crate::rings::{Rings, Slot};
pub use crate::writer::Writer;

/// The longest read that a queue takes.
pub const MAX_READ_BYTES: usize = 256 << 10;
/// How many reads can be in flight.
pub const DEPTH: usize = 32;

/// A way to read from the device. The variants are listed from the best to the last resort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// An NVMe command, which skips the block layer. It is polled if the device allows.
    Passthrough,
    /// `O_DIRECT`, on a hardware queue that raises no interrupts.
    Polled,
    /// `O_DIRECT`.
    Direct,
    /// Through the page cache.
    Cached,
}

impl Route {
    /// Every route, the best first.
    pub const ALL: [Route; 4] = [Route::Passthrough, Route::Polled, Route::Direct, Route::Cached];

    /// One word in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Route::Passthrough => "passthrough",
            Route::Polled => "polled",
            Route::Direct => "direct",
            Route::Cached => "cached",
        }
    }
}

/// A range of bytes on the device.
#[derive(Clone, Copy, Default)]
struct Span {
    address: u64,
    len: usize,
}

impl Span {
    fn lies_within(self, bytes: u64) -> bool {
        self.address.checked_add(self.len as u64).is_some_and(|end| end <= bytes)
    }
}

/// A read that is in flight.
#[derive(Clone, Copy)]
struct Read {
    tag: u64,
    wanted: Span,
    route: Route,
    /// Where the wanted bytes start in the buffer, after those that alignment has added.
    skipped: usize,
    /// How much of the buffer is filled.
    filled: usize,
}

/// A queue of reads from one device into its own buffers, for one thread.
///
/// Its descriptor becomes readable when completions are pending, unless [`Queue::must_poll`] is
/// true. A completion may also interrupt the thread's sleep with `EINTR`.
pub struct Queue {
    rings: Rings,
    device: Device,
    /// By slot.
    reads: [Option<Read>; DEPTH],
    /// By route.
    served: [u64; Route::ALL.len()],
}

impl Queue {
    /// A queue for an image file or a block device that is open without `O_DIRECT`.
    ///
    /// It fails where io_uring is switched off.
    pub fn new(device: &File) -> io::Result<Queue> {
        let device = Device::probe(device)?;
        let rings = Rings::new(MAX_READ_BYTES + 2 * device.block_bytes(), device.can_poll())?;
        Ok(Queue { rings, device, reads: [None; DEPTH], served: [0; _] })
    }

    /// The name of the best route that is open.
    pub fn kind(&self) -> &'static str {
        self.device.best_route().name()
    }

    /// How many reads have succeeded by `route`.
    pub fn served(&self, route: Route) -> u64 {
        self.served[route as usize]
    }

    /// Starts a read of any alignment, bypassing the page cache if `bypass` is set.
    ///
    /// Returns false if the queue is full, or the read is empty, too long or not within the device.
    pub fn read(&mut self, tag: u64, address: u64, len: usize, bypass: bool) -> bool {
        let wanted = Span { address, len };
        if !(1..=MAX_READ_BYTES).contains(&len) || !self.device.contains(wanted) {
            return false;
        }
        let Some(slot) = self.rings.take_slot() else { return false };
        self.start(slot, tag, wanted, if bypass { Route::Passthrough } else { Route::Cached });
        true
    }

    /// Gives `each` the tag and the outcome of every read that has ended. It never waits, and makes
    /// no system call unless [`Queue::must_poll`] or a read has to be tried again.
    pub fn complete(&mut self, each: &mut dyn FnMut(u64, io::Result<&[u8]>)) {
        self.rings.poll();
        while let Some((slot, result)) = self.rings.next_completion() {
            match self.reads[slot.index()].take() {
                Some(read) => self.advance(slot, read, result, each),
                None => self.rings.release(slot),
            }
        }
    }

    /// Whether a read is in flight whose completion will not wake a sleeping thread.
    pub fn must_poll(&self) -> bool {
        self.rings.must_poll()
    }

    fn start(&mut self, slot: Slot, tag: u64, wanted: Span, best: Route) {
        let (route, span) = self.device.route(wanted, best);
        let skipped = (wanted.address - span.address) as usize;
        self.reads[slot.index()] = Some(Read { tag, wanted, route, skipped, filled: 0 });
        self.rings.start(slot, 0, self.device.transfer(route, span));
    }

    /// Handles a completion: finishes `read`, continues it after a short transfer, or retries it on
    /// the next route.
    fn advance(
        &mut self,
        slot: Slot,
        mut read: Read,
        result: Result<usize, Errno>,
        each: &mut dyn FnMut(u64, io::Result<&[u8]>),
    ) {
        let Read { tag, wanted, route, skipped, .. } = read;
        read.filled += result.unwrap_or(0);
        if read.filled >= skipped + wanted.len {
            self.served[route as usize] += 1;
            each(tag, Ok(&self.rings.buffer(&slot)[skipped..][..wanted.len]));
            return self.rings.release(slot);
        }
        if let Some(&next) = Route::ALL.get(route as usize + 1) {
            if result.is_err_and(is_refusal) {
                self.device.close(route);
            }
            return self.start(slot, tag, wanted, next);
        }
        let error = match result {
            Ok(0) => io::ErrorKind::UnexpectedEof.into(),
            Ok(_) | Err(Errno::INTR) => {
                let address = wanted.address + read.filled as u64;
                let rest = Span { address, len: wanted.len - read.filled };
                self.reads[slot.index()] = Some(read);
                return self.rings.start(slot, read.filled, self.device.transfer(route, rest));
            }
            Err(error) => error.into(),
        };
        each(tag, Err(error));
        self.rings.release(slot);
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.rings.as_fd()
    }
}

/// Whether `error` means that the route does not work, as opposed to one read having failed.
fn is_refusal(error: Errno) -> bool {
    matches!(error, Errno::OPNOTSUPP | Errno::INVAL | Errno::NOTTY | Errno::ACCESS | Errno::PERM)
}
