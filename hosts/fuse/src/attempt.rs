//! One attempt at a request. If its server dies, the kernel sends the request to the next.
//!
//! A request that had changed nothing simply runs again. Before one makes its first change, it
//! leaves a mark in the op log, so that a later attempt knows to look whether the work is done.

use std::cell::Cell;

use wappa::sync::Mutex;
use wappa::{Ino, Recorder};
use wappa_oplog::{Seat, Table};

use crate::abi::{FUSE_UNIQUE_RESEND, InHeader, op};
use crate::connection::Connection;

/// What a request had got to at its last change, by its id.
pub type Marks = Mutex<Table<3>>;

/// What an earlier attempt has left.
#[derive(Clone, Copy)]
pub struct Mark {
    /// See [`Attempt::note`].
    pub noted: Ino,
    /// The last numbers that the file system had drawn.
    pub chosen: [u64; 2],
}

pub struct Attempt<'a> {
    /// As the kernel has it, which tells whether the request was sent before.
    pub unique: u64,
    /// There is one only if the request has changed something already.
    pub earlier: Option<Mark>,
    marks: &'a Marks,
    seat: Option<Seat<'a>>,
    mark: Cell<Mark>,
    is_marked: Cell<bool>,
}

impl<'a> Attempt<'a> {
    pub fn begin(connection: &'a Connection, header: &InHeader) -> Attempt<'a> {
        let (id, marks) = (header.unique & !FUSE_UNIQUE_RESEND, &connection.marks);
        let earlier = (id != header.unique).then(|| marks.lock().get(id)).flatten();
        let earlier = earlier.map(|[noted, chosen @ ..]| Mark { noted: Ino(noted), chosen });
        // Waiting for a lock is no hang, and kills nobody.
        let board = || connection.log.flights.board(id, header.opcode, header.nodeid);
        Attempt {
            unique: header.unique,
            earlier,
            marks,
            seat: (header.opcode != op::SETLKW).then(board).flatten(),
            mark: earlier.unwrap_or(Mark { noted: Ino(0), chosen: [0; 2] }).into(),
            is_marked: earlier.is_some().into(),
        }
    }

    /// The same in every attempt, and never again on this mount.
    pub fn id(&self) -> u64 {
        self.unique & !FUSE_UNIQUE_RESEND
    }

    pub fn is_resent(&self) -> bool {
        self.unique != self.id()
    }

    /// Leaves an inode's number for a later attempt, with the next change.
    pub fn note(&self, ino: Ino) {
        self.mark.set(Mark { noted: ino, ..self.mark.get() });
    }

    /// Runs `forget` where a successor sees it.
    pub fn forgetting<T>(&self, ino: Ino, forget: impl FnOnce() -> T) -> T {
        match &self.seat {
            Some(seat) => seat.forgetting(ino.0, forget),
            None => forget(),
        }
    }

    /// The kernel has the answer, and will not ask again.
    pub fn end(self) {
        if self.is_marked.get() {
            self.marks.lock().remove(self.id());
        }
    }
}

impl Recorder for Attempt<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        let Mark { noted, chosen: [_, last] } = self.mark.get();
        self.mark.set(Mark { noted, chosen: [last, proposed] });
        proposed
    }

    fn publish(&self, _: u64) {
        let Mark { noted, chosen: [a, b] } = self.mark.get();
        self.is_marked.set(self.marks.lock().insert(self.id(), [noted.0, a, b]));
        self.seat.iter().for_each(Seat::pulse);
    }
}
