//! The requests that a server is serving. The supervisor sees from them that it hangs, and which
//! request has been there at each of its deaths. Nothing depends on their being right.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::memory::Region;

const SEATS: usize = 128;
/// A cache line.
const SEAT_WORDS: usize = 8;
pub const WORDS: usize = SEATS * SEAT_WORDS;

// Places in a seat.
const REQUEST: usize = 0;
const OPCODE: usize = 1;
const INO: usize = 2;
const FORGETTING: usize = 3;
const PULSE: usize = 4;
const ENDED: usize = 5;

thread_local! {
    /// Which seat this thread has.
    static OWN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// A request that is being served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flight {
    /// What its door knows it by. Never zero.
    pub request: u64,
    /// What is asked, in the door's terms.
    pub opcode: u32,
    /// The inode that it is about.
    pub ino: u64,
    /// The inode that it has the file system forget, or zero.
    pub forgetting: u64,
    /// It changes whenever the request gets on.
    pub pulse: u64,
}

/// All the seats.
pub struct Flights(Region);

/// The place of one request, until this is dropped.
pub struct Seat<'a>(&'a [AtomicU64; SEAT_WORDS]);

fn bump(word: &AtomicU64) {
    word.store(word.load(Relaxed).wrapping_add(1), Relaxed);
}

impl Flights {
    pub(crate) fn new(region: Region) -> Flights {
        Flights(region)
    }

    fn seats(&self) -> &[[AtomicU64; SEAT_WORDS]] {
        self.0.copies()[0].as_chunks().0
    }

    /// Shows a request, if there is a free seat.
    pub fn board(&self, request: u64, opcode: u32, ino: u64) -> Option<Seat<'_>> {
        let (seats, first) = (self.seats(), wappa::sync::lane() % SEATS);
        let take = |&index: &usize| {
            seats[index][REQUEST].compare_exchange(0, request, Relaxed, Relaxed).is_ok()
        };
        OWN.set((first..SEATS).chain(0..first).find(take));
        let seat = &seats[OWN.get()?];
        seat[OPCODE].store(opcode.into(), Relaxed);
        seat[INO].store(ino, Relaxed);
        bump(&seat[PULSE]);
        Some(Seat(seat))
    }

    /// Says that this thread's request, if it has one, is getting on.
    pub(crate) fn pulse_own(&self) {
        OWN.get().iter().for_each(|&index| bump(&self.seats()[index][PULSE]));
    }

    /// Whether this thread is serving a request.
    pub fn has_own(&self) -> bool {
        OWN.get().is_some()
    }

    /// The requests that are shown.
    pub fn list(&self) -> Vec<Flight> {
        let flight = |seat: &[AtomicU64; _]| {
            let [request, opcode, ino, forgetting, pulse] =
                [REQUEST, OPCODE, INO, FORGETTING, PULSE].map(|place| seat[place].load(Relaxed));
            (request != 0).then_some(Flight {
                request,
                opcode: opcode as u32,
                ino,
                forgetting,
                pulse,
            })
        };
        self.seats().iter().filter_map(flight).collect()
    }

    /// A number that changes whenever a request has ended.
    pub fn ended(&self) -> u64 {
        self.seats().iter().fold(0, |sum, seat| sum.wrapping_add(seat[ENDED].load(Relaxed)))
    }

    pub(crate) fn take(&self) -> Vec<Flight> {
        let flights = self.list();
        for seat in self.seats() {
            seat[FORGETTING].store(0, Relaxed);
            seat[REQUEST].store(0, Relaxed);
        }
        flights
    }
}

impl Seat<'_> {
    /// Says that a long request is getting on.
    pub fn pulse(&self) {
        bump(&self.0[PULSE]);
    }

    /// Runs `forget`. No kernel repeats that request, so a successor has to.
    pub fn forgetting<T>(&self, ino: u64, forget: impl FnOnce() -> T) -> T {
        self.0[FORGETTING].store(ino, Relaxed);
        let result = forget();
        self.0[FORGETTING].store(0, Relaxed);
        self.pulse();
        result
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        OWN.set(None);
        bump(&self.0[ENDED]);
        self.0[REQUEST].store(0, Relaxed);
    }
}
