//! Who may touch a slot or a cell when. Nothing here takes a lock, so a side that stops or dies
//! holds nobody up.
//!
//! ```text
//! client   fills the slot ─► ask ─► ring ──────────────────────────► await_answer
//! worker                              └─► take ─► claim ─► serves ─► answer
//! ```
//!
//! A request waits for as long as the slot's two numbers differ. That is all that a server's
//! successor needs in order to find it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Timespec};

/// A futex. The model checker has its own.
pub trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn swap(&self, new: u32, order: Ordering) -> u32;
    fn fetch_or(&self, bits: u32, order: Ordering) -> u32;
    fn replace(&self, old: u32, new: u32, order: Ordering) -> bool;
    /// May return early.
    fn wait(&self, while_equal: u32);
    fn wake(&self);
}

impl Word for AtomicU32 {
    #[inline]
    fn load(&self, order: Ordering) -> u32 {
        self.load(order)
    }

    #[inline]
    fn swap(&self, new: u32, order: Ordering) -> u32 {
        self.swap(new, order)
    }

    #[inline]
    fn fetch_or(&self, bits: u32, order: Ordering) -> u32 {
        self.fetch_or(bits, order)
    }

    #[inline]
    fn replace(&self, old: u32, new: u32, order: Ordering) -> bool {
        self.compare_exchange(old, new, order, Relaxed).is_ok()
    }

    /// A server may die between an answer and its wake-up, or for good.
    fn wait(&self, while_equal: u32) {
        const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        let _ = futex::wait(self, futex::Flags::empty(), while_equal, Some(&PATIENCE));
    }

    fn wake(&self) {
        let _ = futex::wake(self, futex::Flags::empty(), 1);
    }
}

/// A client's way to one worker: a bit for each slot that it wants looked at.
pub struct Doorbell<'a, W = AtomicU32>(pub(crate) &'a W);

/// What a client has yet to do after ringing.
#[derive(Debug, PartialEq, Eq)]
pub enum Rung {
    /// Nothing.
    Heard,
    /// Wake the worker.
    Asleep,
    /// Ring for worker zero, which is never parked.
    Parked,
}

const ASLEEP: u32 = 1 << 31;
const PARKED: u32 = 1 << 30;
const SLOT_BITS: u32 = (1 << crate::SLOTS) - 1;

impl<W: Word> Doorbell<'_, W> {
    /// For the client.
    #[inline]
    pub fn ring(&self, slot: usize) -> Rung {
        match self.0.fetch_or(1 << slot, AcqRel) {
            before if before & PARKED != 0 => Rung::Parked,
            before if before & ASLEEP != 0 => Rung::Asleep,
            _ => Rung::Heard,
        }
    }

    /// For the worker: whether it has to [`take`](Self::take).
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.0.load(Relaxed) & !ASLEEP != 0
    }

    /// For the worker: the slots that were rung for. It counts as awake again.
    #[inline]
    pub fn take(&self) -> u32 {
        if self.needs_attention() { self.0.swap(0, AcqRel) & SLOT_BITS } else { 0 }
    }

    /// For the worker: asks to be woken, and returns whether it may sleep.
    pub fn go_to_sleep(&self) -> bool {
        self.0.fetch_or(ASLEEP, AcqRel) & !ASLEEP == 0
    }

    /// For the worker: sends later callers away, and returns the last slots that it has to serve.
    pub fn park(&self) -> u32 {
        self.0.swap(PARKED, AcqRel) & SLOT_BITS
    }
}

/// The numbers of the last request in a slot and of the last answer. They are even.
pub struct Slot<'a, W = AtomicU32> {
    pub(crate) asked: &'a W,
    pub(crate) answered: &'a W,
}

const WAITING: u32 = 1;

impl<W: Word> Slot<'_, W> {
    /// For the client: publishes the request that it has written, and returns its number.
    #[inline]
    pub fn ask(&self) -> u32 {
        let number = self.asked.load(Relaxed).wrapping_add(2);
        self.asked.swap(number, Release);
        number
    }

    /// The number of the last request that has its answer.
    #[inline]
    pub fn last_answered(&self) -> u32 {
        self.answered.load(Acquire) & !WAITING
    }

    /// For the client: sleeps until there may be an answer.
    pub fn await_answer(&self, number: u32) {
        let before = self.answered.fetch_or(WAITING, Acquire);
        if before & !WAITING != number {
            self.answered.wait(before | WAITING);
        }
    }

    /// The number of the request that waits, if one does.
    pub fn pending(&self) -> Option<u32> {
        Some(self.asked.load(Acquire) & !WAITING).filter(|&it| it != self.last_answered())
    }

    /// For a worker: the number of a request that no other has got. `claimed` is the server's own
    /// word for this slot, and begins as [`last_answered`](Self::last_answered).
    #[inline]
    pub fn claim(&self, claimed: &W) -> Option<u32> {
        let last = claimed.load(Acquire);
        let number = self.asked.load(Acquire) & !WAITING;
        (number != last && claimed.replace(last, number, AcqRel)).then_some(number)
    }

    /// For a worker: publishes the answer that it has written.
    #[inline]
    pub fn answer(&self, number: u32) {
        if self.answered.swap(number, Release) & WAITING != 0 {
            self.answered.wake();
        }
    }
}

/// How many bytes a write cache holds. The server can close it without the client's help.
pub struct Fill<'a, W = AtomicU32>(pub(crate) &'a W);

const CLOSED: u32 = 1 << 31;

impl<W: Word> Fill<'_, W> {
    /// For the server: empties it, and lets the client write.
    pub fn open(&self) {
        self.0.swap(0, Release);
    }

    /// For the client: makes the bytes that it has added count, unless that is too late.
    #[inline]
    pub fn grow(&self, from: usize, to: usize) -> bool {
        self.0.replace(from as u32, to as u32, Release)
    }

    /// For the server: the bytes that count, which is the same however often it asks.
    pub fn close(&self) -> usize {
        ((self.0.fetch_or(CLOSED, Acquire) & !CLOSED) as usize).min(crate::CACHE_BYTES)
    }
}
