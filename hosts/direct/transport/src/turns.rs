//! The locks that the VFS would hold, for both doors. Whoever changes an inode recalls its leases by
//! taking its turn.

use std::time::{Duration, Instant};

use wappa::Ino;
use wappa::sync::{Mutex, ReadGuard, RwLock, WriteGuard};
use wappa_ring::Board;

const STRIPES: usize = 4096;
/// A rename's two directories and two inodes, and [`MOVES`].
const MOST: usize = 5;
const CESSION: Duration = Duration::from_millis(250);

/// The turn that moves between directories take, so that they run one at a time.
pub const MOVES: Ino = Ino(0);

pub struct Turns {
    pub board: Board,
    /// Whoever follows a path holds it shared, and whoever moves, removes or restricts a directory
    /// exclusively.
    pub shape: RwLock<()>,
    stripes: Box<[RwLock<()>]>,
    /// The directories that are left to the kernel, and since when.
    ceded: Mutex<Vec<(Ino, Instant)>>,
}

/// The right to change some inodes.
pub struct Change<'a> {
    turns: &'a Turns,
    /// Each with the lock, unless another has the same.
    held: [Option<(Ino, Option<WriteGuard<'a, ()>>)>; MOST],
}

/// Inodes with one place on the board have one stripe.
fn stripe(ino: Ino) -> usize {
    usize::from(Board::place(ino)) % STRIPES
}

impl Turns {
    pub fn new(board: Board) -> Turns {
        Turns {
            board,
            shape: RwLock::new(()),
            ceded: Mutex::default(),
            stripes: (0..STRIPES).map(|_| RwLock::new(())).collect(),
        }
    }

    pub fn cede(&self, dir: Ino) {
        self.ceded.lock().push((dir, Instant::now()));
    }

    #[inline]
    pub fn is_any_ceded(&self, dirs: &[Ino]) -> bool {
        let mut ceded = self.ceded.lock();
        ceded.retain(|(_, since)| since.elapsed() < CESSION);
        ceded.iter().any(|(dir, _)| dirs.contains(dir))
    }

    /// The caller has no other turn.
    #[inline]
    pub fn read(&self, ino: Ino) -> ReadGuard<'_, ()> {
        self.stripes[stripe(ino)].read()
    }

    /// Likewise. It takes the first [`MOST`] inodes.
    #[inline]
    pub fn change(&self, inodes: &[Ino]) -> Change<'_> {
        let (mut sorted, len) = ([MOVES; MOST], inodes.len().min(MOST));
        sorted[..len].copy_from_slice(&inodes[..len]);
        sorted[..len].sort_unstable_by_key(|&ino| stripe(ino));
        let mut change = Change { turns: self, held: [const { None }; MOST] };
        sorted[..len].iter().for_each(|&ino| _ = change.add(ino, |lock| Some(lock.write())));
        change
    }
}

impl<'a> Change<'a> {
    /// Adds an inode, if that takes no waiting. Waiting out of order could deadlock.
    #[inline]
    pub fn try_add(&mut self, ino: Ino) -> bool {
        self.add(ino, RwLock::try_write)
    }

    #[inline]
    fn add(
        &mut self,
        ino: Ino,
        lock: impl FnOnce(&'a RwLock<()>) -> Option<WriteGuard<'a, ()>>,
    ) -> bool {
        let is_locked = self.held.iter().flatten().any(|(other, _)| stripe(*other) == stripe(ino));
        let Some(vacant) = self.held.iter_mut().find(|it| it.is_none()) else { return false };
        let guard = if is_locked { None } else { lock(&self.turns.stripes[stripe(ino)]) };
        if is_locked || guard.is_some() {
            self.turns.board.begin_change(ino);
            *vacant = Some((ino, guard));
        }
        vacant.is_some()
    }
}

impl Drop for Change<'_> {
    #[inline]
    fn drop(&mut self) {
        self.held.iter().flatten().for_each(|(ino, _)| self.turns.board.end_change(*ino));
    }
}

impl wappa_fuse::Turn for Held<'_> {}

/// What one request holds until it has been answered. The fields are dropped in this order.
#[derive(Default)]
pub struct Held<'a> {
    pub change: Option<Change<'a>>,
    pub read: Option<ReadGuard<'a, ()>>,
    pub following: Option<ReadGuard<'a, ()>>,
    pub reshaping: Option<WriteGuard<'a, ()>>,
}
