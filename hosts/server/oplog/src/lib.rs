//! The op log: shared memory that the supervisor owns, and the only thing of a dead server's that
//! its successor believes.
//!
//! ```text
//! memory     two copies of everything, each with its checksum; any moment is a safe one to die
//! ring       the changes that are not yet durable, and the `calls` that made them
//! table      maps that are changed in place: references, open files, requests' progress
//! records    names and open files, for a stateless file system
//! in_flight  the requests being served, which the supervisor watches
//! suspects   the requests that may be what kills the servers
//! notes      what a supervisor leaves for the next one, with the descriptors that it has `held`
//! faults     crashes on purpose, in debug builds
//! ```
//!
//! It knows of no transport and no file system. `docs/internals/recovery.md` explains the design.

mod calls;
mod in_flight;
mod memory;
mod notes;
mod records;
mod ring;
mod suspects;
mod table;

pub mod faults;
pub mod held;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use calls::{CallLogger, History, LoggedCall};
pub use held::Held;
pub use in_flight::{InFlight, InFlightRequest, Slot};
pub use notes::Notes;
pub use records::RecordTables;
pub use ring::{Damaged, Ring};
pub use suspects::{Suspects, Treatment};
pub use table::Table;

use memory::{Memory, Region};

/// The words of one copy that lie before the ring.
const HEADER_WORDS: usize = 512;
/// How many tables there are room for.
pub const TABLES: usize = 40;

const RING_START: usize = HEADER_WORDS + in_flight::WORDS;
const TABLES_START: usize = RING_START + ring::WORDS;
const WORDS: usize = TABLES_START + TABLES * table::WORDS;

// Places in the header.
const FAILED: usize = 0;
const ON_DEVICE: usize = 8;
const UNCOMMITTED_SINCE: usize = 16;
const SUSPECTS: usize = HEADER_WORDS - suspects::WORDS;

/// One process's view of a mount's op log. Only one server at a time may change it.
pub struct OpLog {
    memory: Arc<Memory>,
    header: Region,
    /// The changes and calls.
    pub ring: Ring,
    /// The requests being served.
    pub in_flight: InFlight,
    /// The requests that were in flight at several deaths.
    pub suspects: Suspects,
}

impl OpLog {
    /// An empty log. Its memory is taken as it is used.
    pub fn new() -> io::Result<OpLog> {
        let log = OpLog::within(Memory::new(WORDS)?);
        log.ring.format();
        Ok(log)
    }

    /// The log whose descriptor another process has passed on.
    pub fn adopt(file: OwnedFd) -> io::Result<OpLog> {
        Memory::map(file, WORDS).map(OpLog::within)
    }

    fn within(memory: Memory) -> OpLog {
        let memory = Arc::new(memory);
        OpLog {
            header: Region::new(&memory, 0..SUSPECTS),
            suspects: Suspects(Region::new(&memory, SUSPECTS..HEADER_WORDS)),
            in_flight: InFlight::new(Region::new(&memory, HEADER_WORDS..RING_START)),
            ring: Ring::new(Region::new(&memory, RING_START..TABLES_START)),
            memory,
        }
    }

    /// One of the [`TABLES`], with values of `N` words. Each may be taken once.
    pub fn table<const N: usize>(&self, number: usize) -> Table<N> {
        let start = TABLES_START + number * table::WORDS;
        Table::new(Region::new(&self.memory, start..start + table::WORDS))
    }

    /// Says that no successor may write to the volume: it has failed, or was shut down.
    pub fn mark_failed(&self) {
        self.header.store(FAILED, &[1]);
    }

    /// Whether that has been said.
    pub fn has_failed(&self) -> bool {
        self.header.load(FAILED, &mut [0])
    }

    /// Runs `io`. While the device takes its time, nobody is blamed for a hang.
    pub fn on_device<T>(&self, io: impl FnOnce() -> T) -> T {
        self.waiters().fetch_add(1, Relaxed);
        let result = io();
        self.waiters().fetch_sub(1, Relaxed);
        self.in_flight.beat_own();
        result
    }

    /// Whether the server waits for the device.
    pub fn is_on_device(&self) -> bool {
        self.waiters().load(Relaxed) > 0
    }

    /// Clears away a dead server's activity, and returns the requests that it was serving.
    pub fn clear_in_flight(&self) -> Vec<InFlightRequest> {
        self.waiters().store(0, Relaxed);
        self.in_flight.take()
    }

    /// When the oldest change that is not durable was made, by the monotonic clock, or else zero.
    /// It only decides when a successor commits, so it has no checksum.
    #[inline]
    pub fn uncommitted_since_ns(&self) -> &AtomicU64 {
        &self.header.copies()[0][UNCOMMITTED_SINCE]
    }

    fn waiters(&self) -> &AtomicU64 {
        &self.header.copies()[0][ON_DEVICE]
    }
}

impl AsFd for OpLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }
}

/// As a [`Held`] descriptor.
impl Serialize for OpLog {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Held::from(self.as_fd()).serialize(to)
    }
}

impl<'de> Deserialize<'de> for OpLog {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<OpLog, D::Error> {
        OpLog::adopt(Held::<OwnedFd>::deserialize(from)?.into_inner()).map_err(de::Error::custom)
    }
}
