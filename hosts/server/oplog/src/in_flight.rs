//! The requests that a server is serving. The supervisor sees from them that it hangs, and which
//! request has been there at each of its deaths. Nothing depends on their being right.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use crate::memory::Region;

const SLOTS: usize = 128;
/// A cache line.
const SLOT_WORDS: usize = 8;
pub const WORDS: usize = SLOTS * SLOT_WORDS;

// Places in a slot.
const REQUEST: usize = 0;
const OPCODE: usize = 1;
const INO: usize = 2;
const FORGETTING: usize = 3;
const HEARTBEAT: usize = 4;
const ENDED: usize = 5;

thread_local! {
    /// Which slot this thread has.
    static OWN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// A request that is being served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InFlightRequest {
    /// What its transport knows it by. Never zero.
    pub request: u64,
    /// What is asked, as a FUSE opcode.
    pub opcode: u32,
    /// The inode that it is about.
    pub ino: u64,
    /// The inode that it has the file system forget, or zero.
    pub forgetting: u64,
    /// It changes whenever the request makes progress.
    pub heartbeat: u64,
}

/// All the slots.
pub struct InFlight(Region);

/// The place of one request, until this is dropped.
pub struct Slot<'a>(&'a [AtomicU64; SLOT_WORDS]);

fn bump(word: &AtomicU64) {
    word.store(word.load(Relaxed).wrapping_add(1), Relaxed);
}

impl InFlight {
    pub(crate) fn new(region: Region) -> InFlight {
        InFlight(region)
    }

    fn slots(&self) -> &[[AtomicU64; SLOT_WORDS]] {
        self.0.copies()[0].as_chunks().0
    }

    /// Shows a request, if there is a free slot.
    pub fn register(&self, request: u64, opcode: u32, ino: u64) -> Option<Slot<'_>> {
        let (slots, first) = (self.slots(), wappa::sync::lane() % SLOTS);
        let take = |&index: &usize| {
            slots[index][REQUEST].compare_exchange(0, request, Acquire, Relaxed).is_ok()
        };
        OWN.set((first..SLOTS).chain(0..first).find(take));
        let slot = &slots[OWN.get()?];
        slot[OPCODE].store(opcode.into(), Relaxed);
        slot[INO].store(ino, Relaxed);
        bump(&slot[HEARTBEAT]);
        Some(Slot(slot))
    }

    /// Says that this thread's request, if it has one, is making progress.
    pub(crate) fn beat_own(&self) {
        OWN.get().iter().for_each(|&index| bump(&self.slots()[index][HEARTBEAT]));
    }

    /// Whether this thread is serving a request.
    pub fn has_own(&self) -> bool {
        OWN.get().is_some()
    }

    /// The requests that are shown.
    pub fn list(&self) -> Vec<InFlightRequest> {
        let read = |slot: &[AtomicU64; _]| {
            let [request, opcode, ino, forgetting, heartbeat] =
                [REQUEST, OPCODE, INO, FORGETTING, HEARTBEAT]
                    .map(|place| slot[place].load(Relaxed));
            (request != 0).then_some(InFlightRequest {
                request,
                opcode: opcode as u32,
                ino,
                forgetting,
                heartbeat,
            })
        };
        self.slots().iter().filter_map(read).collect()
    }

    /// A number that changes whenever a request has ended.
    pub fn ended(&self) -> u64 {
        self.slots().iter().fold(0, |sum, slot| sum.wrapping_add(slot[ENDED].load(Relaxed)))
    }

    pub(crate) fn take(&self) -> Vec<InFlightRequest> {
        let requests = self.list();
        for slot in self.slots() {
            slot[FORGETTING].store(0, Relaxed);
            slot[REQUEST].store(0, Relaxed);
        }
        requests
    }
}

impl Slot<'_> {
    /// Says that a long request is making progress.
    pub fn beat(&self) {
        bump(&self.0[HEARTBEAT]);
    }

    /// Runs `forget`. No kernel repeats that request, so a successor has to.
    pub fn forgetting<T>(&self, ino: u64, forget: impl FnOnce() -> T) -> T {
        self.0[FORGETTING].store(ino, Relaxed);
        let result = forget();
        self.0[FORGETTING].store(0, Relaxed);
        self.beat();
        result
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        OWN.set(None);
        bump(&self.0[ENDED]);
        self.0[REQUEST].store(0, Release);
    }
}
