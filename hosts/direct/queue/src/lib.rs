//! A worker's own queue of reads from the device, over io_uring.
//!
//! A read takes the best [`Route`] that is open to it. If it fails there it takes the next, so only
//! an error of the last route reaches the caller. A route that the kernel refuses is closed for good.
//!
//! The server writes through the page cache, and every route must see those writes. The kernel
//! writes dirty pages out before a read with `O_DIRECT`. It does no such thing for an NVMe command,
//! so that route is taken only where the page cache has nothing that the device lacks.

mod device;
mod nvme;
mod rings;
mod sysfs;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;

use crate::device::Device;
use crate::rings::{Rings, Slot};

/// The longest read that a queue takes.
pub const MAX_READ_BYTES: usize = 256 << 10;
/// How many reads can be under way.
pub const DEPTH: usize = 32;

/// A way to the device. They are listed from the best to the last resort.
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

/// Bytes of the device.
#[derive(Clone, Copy, Default)]
struct Span {
    address: u64,
    len: usize,
}

/// A read that is under way.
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

/// Reads from one device into buffers of its own, for one thread.
///
/// Its descriptor is readable when completions wait, unless [`Queue::must_poll`]. A completion may
/// also end that thread's sleep with `EINTR`.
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

    /// Starts a read of any alignment, past the page cache if `bypass`.
    ///
    /// False if the queue is full, or the read is empty, too long or not within the device.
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

    /// Whether something is under way that will not wake a sleeper.
    pub fn must_poll(&self) -> bool {
        self.rings.must_poll()
    }

    fn start(&mut self, slot: Slot, tag: u64, wanted: Span, best: Route) {
        let (route, span) = self.device.route(wanted, best);
        let skipped = (wanted.address - span.address) as usize;
        self.reads[slot.index()] = Some(Read { tag, wanted, route, skipped, filled: 0 });
        self.rings.start(slot, 0, self.device.transfer(route, span));
    }

    /// Ends `read`, carries on with it, or sends it by the next route.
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

/// Whether `error` speaks of the route, and not of one read.
fn is_refusal(error: Errno) -> bool {
    matches!(error, Errno::OPNOTSUPP | Errno::INVAL | Errno::NOTTY | Errno::ACCESS | Errno::PERM)
}
