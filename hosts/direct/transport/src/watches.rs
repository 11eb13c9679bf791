//! The inodes that inotify or fanotify may be watching. Only the kernel sends their events, so calls
//! on these, and on the files in them, are declined.
//!
//! An inode is marked when a watch may be coming, and the mark is checked against `/proc` later.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use wappa::Ino;
use wappa::sync::{Mutex, RwLock};
use wappa_core::{Core, Request, Watcher};

use crate::Transport;

/// Far longer than the kernel takes to add a watch.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Watches {
    marks: RwLock<HashMap<Ino, Mark>>,
    has_any: AtomicBool,
    last_review: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Suspected(Instant),
    /// It holds until that process ends.
    Confirmed(u32),
    /// Nobody can tell when it ends.
    Permanent,
}

/// The handle table keeps marks among the handles, under the client number zero.
fn key(ino: Ino) -> u64 {
    u64::from((ino.0 ^ ino.0 >> 32) as u32).max(1)
}

pub fn is_key_of_mark(key: u64) -> bool {
    key >> 32 == 0
}

impl Watches {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(SeqCst)
    }

    #[inline]
    pub fn has(&self, ino: Ino) -> bool {
        self.has_any() && self.marks.read().contains_key(&ino)
    }

    pub fn needs_review(&self) -> bool {
        self.has_any() && self.last_review.lock().is_none_or(|it| it.elapsed() > REVIEW_EVERY)
    }
}

impl Transport {
    /// The request holds no lock.
    pub(crate) fn mark_watched(&self, request: &Request, ino: Ino, watcher: Watcher) {
        if self.set_mark(ino, watcher == Watcher::Hidden) {
            request.lock_tree();
            self.leases.recall_all();
            self.recall_all(request.fs);
            request.attempt.unlock();
        }
    }

    pub(crate) fn restore_mark(&self, [ino, is_permanent, _]: [u64; 3]) {
        self.set_mark(Ino(ino), is_permanent != 0);
    }

    /// Returns whether it is new.
    fn set_mark(&self, ino: Ino, is_permanent: bool) -> bool {
        let mut marks = self.watches.marks.write();
        let old = marks.get(&ino).copied();
        let is_permanent = is_permanent || old == Some(Mark::Permanent);
        marks.insert(
            ino,
            if is_permanent { Mark::Permanent } else { Mark::Suspected(Instant::now()) },
        );
        self.watches.has_any.store(true, SeqCst);
        let entry = [ino.0, is_permanent.into(), 0];
        match old {
            None => _ = self.handle_table.add(key(ino), entry),
            Some(_) => self.handle_table.replace(key(ino), entry),
        }
        old.is_none()
    }

    /// Removes the marks that no watch stands behind. A watcher that has ended may have left its
    /// watches to a child.
    pub(crate) fn review_marks(&self, core: &Core) {
        *self.watches.last_review.lock() = Some(Instant::now());
        let mut is_alive = HashMap::new();
        let mut due = self.watches.marks.read().clone();
        due.retain(|_, mark| match *mark {
            Mark::Suspected(since) => since.elapsed() > REVIEW_EVERY,
            Mark::Confirmed(pid) => !*is_alive
                .entry(pid)
                .or_insert_with(|| fs::exists(format!("/proc/{pid}")).unwrap_or(true)),
            Mark::Permanent => false,
        });
        if due.is_empty() {
            return;
        }
        let watched = core.watched_inodes();
        core.gate.inside(|| {
            let mut marks = self.watches.marks.write();
            due.retain(|ino, mark| marks.get(ino) == Some(mark));
            for ino in due.into_keys() {
                match watched.get(&ino) {
                    Some(&pid) => _ = marks.insert(ino, Mark::Confirmed(pid)),
                    None => _ = marks.remove(&ino).inspect(|_| self.handle_table.remove(key(ino))),
                }
            }
            self.watches.has_any.store(!marks.is_empty(), SeqCst);
        });
    }
}
