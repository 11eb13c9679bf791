//! Which workers run, and which of them has each open file.
//!
//! Any thread can serve any request, so this is only about caches and load, and a file moves by one
//! store. Its clients are redirected at their next request.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use rustix::event::{EventfdFlags, eventfd};
use wappa::Ino;
use wappa::sync::{Condvar, Mutex, RwLock};

use crate::counters::Counters;
use crate::relief::Pulse;

pub struct Crew {
    pub posts: Box<[Post]>,
    /// The first so many run.
    active: AtomicUsize,
    files: RwLock<HashMap<Ino, Placed>>,
    /// Written to when the workers have something to look at besides the rings.
    pub nudge: OwnedFd,
    has_ended: AtomicBool,
    manager_sleeps: AtomicBool,
    /// For parked workers and the manager.
    rest: (Mutex<()>, Condvar),
    /// Whether a waiter has the manager's chores.
    pub has_chores: AtomicBool,
    pub moves: AtomicU64,
    pub added: AtomicU64,
    pub parked: AtomicU64,
}

/// What one worker shows to others.
#[derive(Default)]
#[repr(align(128))]
pub struct Post {
    pub counters: Counters,
    pub load: Mutex<Load>,
    pub pulse: Pulse,
}

/// Since the manager last looked.
#[derive(Default)]
pub struct Load {
    /// The requests and their nanoseconds, by client, and by file unless the call was by name.
    pub flows: HashMap<(u32, Option<Ino>), (u32, u64)>,
    /// The sum of how many others were waiting behind each.
    pub behind: u64,
}

struct Placed {
    worker: usize,
    handles: usize,
}

impl Crew {
    pub fn new(most: usize, active: usize) -> io::Result<Crew> {
        Ok(Crew {
            posts: (0..most).map(|_| Post::default()).collect(),
            active: active.into(),
            files: RwLock::default(),
            nudge: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            has_ended: false.into(),
            manager_sleeps: false.into(),
            rest: (Mutex::default(), Condvar::new()),
            has_chores: false.into(),
            moves: 0.into(),
            added: 0.into(),
            parked: 0.into(),
        })
    }

    #[inline]
    pub fn active(&self) -> usize {
        self.active.load(SeqCst)
    }

    pub fn set_active(&self, count: usize) {
        self.active.store(count, SeqCst);
        self.rouse();
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn end(&self) {
        self.has_ended.store(true, SeqCst);
        self.rouse();
    }

    pub fn nudge(&self) {
        // Its counter takes 2^64 of these.
        let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }

    fn rouse(&self) {
        self.nudge();
        let _rest = self.rest.0.lock();
        self.rest.1.notify_all();
    }

    pub fn rest_while(&self, condition: impl Fn() -> bool) {
        let mut rest = self.rest.0.lock();
        while condition() && !self.has_ended() {
            self.rest.1.wait(&mut rest);
        }
    }

    /// For the manager, which need not tick on an idle mount.
    pub fn rest_until_request(&self, is_idle: impl Fn() -> bool) {
        self.manager_sleeps.store(true, SeqCst);
        self.rest_while(|| self.manager_sleeps.load(SeqCst) && is_idle());
    }

    #[inline]
    pub fn wake_manager(&self) {
        if self.manager_sleeps.load(SeqCst) && self.manager_sleeps.swap(false, SeqCst) {
            let _rest = self.rest.0.lock();
            self.rest.1.notify_all();
        }
    }

    /// The worker that has a file, if that one runs.
    #[inline]
    pub fn owner(&self, ino: Ino) -> Option<usize> {
        self.files.read().get(&ino).map(|it| it.worker).filter(|&it| it < self.active())
    }

    /// Whether any client has a handle of it.
    pub fn has(&self, ino: Ino) -> bool {
        self.files.read().contains_key(&ino)
    }

    /// Counts a handle. The first one decides.
    pub fn place(&self, ino: Ino, worker: usize) {
        self.files.write().entry(ino).or_insert(Placed { worker, handles: 0 }).handles += 1;
    }

    pub fn displace(&self, ino: Ino) {
        match self.files.write().entry(ino) {
            Entry::Occupied(placed) if placed.get().handles == 1 => drop(placed.remove()),
            entry => drop(entry.and_modify(|placed| placed.handles -= 1)),
        }
    }

    /// Asks `choose` for the new worker of each file.
    pub fn move_files(&self, choose: impl Fn(Ino, usize) -> usize) {
        for (&ino, placed) in self.files.write().iter_mut() {
            let from = placed.worker;
            placed.worker = choose(ino, from);
            self.moves.fetch_add((placed.worker != from).into(), Relaxed);
        }
    }
}
