//! One attempt at a request. If its server dies, the next server gets the request again.
//!
//! A request that had changed nothing simply runs again. Before one makes its first change, it
//! leaves a mark in the op log, so that a later attempt knows to look whether the work is done.

use std::cell::{Cell, RefCell};

use wappa::sync::Mutex;
use wappa::{Ino, Recorder};
use wappa_oplog::{Slot, Table};

use crate::inode_locks::HeldLocks;
use crate::suspects::Isolation;
use crate::waits::Parking;
use crate::{Core, Holder};

/// Set in the id of a request that an earlier server may have begun. FUSE uses the same bit.
pub const RESENT: u64 = 1 << 63;

/// What each request had got to at its last change, by its id.
pub type Marks = Mutex<Table<3>>;

/// What a transport knows of a request before it is served.
#[derive(Clone, Copy)]
pub struct Header {
    /// Never zero, and never used again on this mount. It may have [`RESENT`] set.
    pub id: u64,
    /// The FUSE opcode of this or a similar request, for crash reports.
    pub opcode: u32,
    /// The inode that it is about, for crash reports, or zero.
    pub ino: Ino,
    /// What it may do to the volume.
    pub effect: Effect,
    /// Who gets the references that it takes.
    pub holder: Holder,
}

/// What a request may do to the volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It changes nothing that has to be committed soon.
    Reads,
    /// It changes names, attributes or data.
    Changes,
    /// It makes changes durable.
    Syncs,
}

/// What an earlier attempt has left.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    /// See [`Request::leave_note`](crate::Request::leave_note).
    pub note: u64,
    /// The last numbers that the file system had drawn.
    pub chosen: [u64; 2],
}

/// Lasts until the request has been answered. Dropping it releases the request's locks.
pub struct Attempt<'a> {
    pub(crate) core: &'a Core,
    pub(crate) header: Header,
    /// There is one only if the request has changed something already.
    pub(crate) earlier: Option<Mark>,
    pub(crate) locks: HeldLocks,
    /// There is none unless the transport can park the request.
    pub(crate) parking: RefCell<Option<Parking>>,
    pub(crate) protected_caller: Cell<Option<u32>>,
    pub(crate) slot: Option<Slot<'a>>,
    /// For a suspect. It is dropped after the slot, so that only one suspect is in flight.
    _isolation: Option<Isolation<'a>>,
    must_fail: bool,
    mark: Cell<Mark>,
    pub(crate) is_marked: Cell<bool>,
}

impl<'a> Attempt<'a> {
    #[inline]
    pub(crate) fn new(core: &'a Core, header: Header) -> Attempt<'a> {
        let id = header.id & !RESENT;
        let (must_fail, isolation) = core.admit(header.id);
        let earlier = (id != header.id).then(|| core.marks.lock().get(id)).flatten();
        let earlier = earlier.map(|[note, chosen @ ..]| Mark { note, chosen });
        Attempt {
            core,
            header,
            earlier,
            locks: HeldLocks::default(),
            parking: None.into(),
            protected_caller: None.into(),
            slot: core.log.in_flight.register(id, header.opcode, header.ino.0),
            _isolation: isolation,
            must_fail,
            mark: earlier.unwrap_or_default().into(),
            is_marked: earlier.is_some().into(),
        }
    }

    /// The same in every attempt.
    #[inline]
    pub fn id(&self) -> u64 {
        self.header.id & !RESENT
    }

    /// Whether an earlier server may have begun the request.
    #[inline]
    pub fn is_resent(&self) -> bool {
        self.header.id & RESENT != 0
    }

    /// Whether the request has killed so many servers that the file system must not get it again.
    #[inline]
    pub fn must_fail(&self) -> bool {
        self.must_fail
    }

    /// Says that the caller has the answer, and will not ask again.
    #[inline]
    pub fn end(&self) {
        if self.is_marked.take() {
            self.core.marks.lock().remove(self.id());
        }
    }

    #[inline]
    pub(crate) fn set_note(&self, note: u64) {
        self.mark.set(Mark { note, ..self.mark.get() });
    }

    /// Runs `work`, after which the inode may have to be forgotten. Nobody sends that request
    /// again, so if the server dies meanwhile, its successor forgets the inode.
    #[inline]
    pub(crate) fn forgetting<T>(&self, ino: Ino, work: impl FnOnce() -> T) -> T {
        match &self.slot {
            Some(slot) => slot.forgetting(ino.0, work),
            None => work(),
        }
    }
}

impl Drop for Attempt<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unlock();
    }
}

impl Recorder for Attempt<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        let Mark { note, chosen: [_, last] } = self.mark.get();
        self.mark.set(Mark { note, chosen: [last, proposed] });
        proposed
    }

    fn publish(&self, _: u64) {
        let Mark { note, chosen: [a, b] } = self.mark.get();
        self.is_marked.set(self.core.marks.lock().insert(self.id(), [note, a, b]));
        self.slot.iter().for_each(Slot::beat);
    }
}
