//! Which workers run, and which of them has each open file.
//!
//! Any worker can serve any request, so moving a file to another worker only changes one number.
//! That matters only to CPU caches and to the load. The file's clients are redirected at their next request.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use rustix::event::{EventfdFlags, eventfd};
use wappa::Ino;
use wappa::sync::{Condvar, Mutex, RwLock};

use crate::counters::Counters;
use crate::stalls::Heartbeat;

pub struct WorkerPool {
    pub workers: Box<[WorkerState]>,
    /// The first so many run.
    active: AtomicUsize,
    files: RwLock<HashMap<Ino, Placed>>,
    /// Written to when the workers have something to look at besides the rings.
    pub wakeup: OwnedFd,
    has_ended: AtomicBool,
    manager_sleeps: AtomicBool,
    /// For parked workers and the manager.
    sleep: (Mutex<()>, Condvar),
    /// Whether a blocking thread has the manager's housekeeping.
    pub is_housekeeping: AtomicBool,
    pub moves: AtomicU64,
    pub added: AtomicU64,
    pub parked: AtomicU64,
}

/// What one worker shows to others.
#[derive(Default)]
#[repr(align(128))]
pub struct WorkerState {
    pub counters: Counters,
    pub load: Mutex<Load>,
    pub heartbeat: Heartbeat,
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

impl WorkerPool {
    pub fn new(most: usize, active: usize) -> io::Result<WorkerPool> {
        Ok(WorkerPool {
            workers: (0..most).map(|_| WorkerState::default()).collect(),
            active: active.into(),
            files: RwLock::default(),
            wakeup: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            has_ended: false.into(),
            manager_sleeps: false.into(),
            sleep: (Mutex::default(), Condvar::new()),
            is_housekeeping: false.into(),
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
        self.wake_all();
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn end(&self) {
        self.has_ended.store(true, SeqCst);
        self.wake_all();
    }

    pub fn wake_workers(&self) {
        // Its counter takes 2^64 of these.
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn wake_all(&self) {
        self.wake_workers();
        let _sleep = self.sleep.0.lock();
        self.sleep.1.notify_all();
    }

    pub fn sleep_while(&self, condition: impl Fn() -> bool) {
        let mut sleep = self.sleep.0.lock();
        while condition() && !self.has_ended() {
            self.sleep.1.wait(&mut sleep);
        }
    }

    /// For the manager, which need not tick on an idle mount.
    pub fn sleep_until_request(&self, is_idle: impl Fn() -> bool) {
        self.manager_sleeps.store(true, SeqCst);
        self.sleep_while(|| self.manager_sleeps.load(SeqCst) && is_idle());
    }

    #[inline]
    pub fn wake_manager(&self) {
        if self.manager_sleeps.load(SeqCst) && self.manager_sleeps.swap(false, SeqCst) {
            let _sleep = self.sleep.0.lock();
            self.sleep.1.notify_all();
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
