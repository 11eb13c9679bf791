//! Locks on ranges of files, granted in the order in which they were asked for.

use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

use crate::Ino;
use crate::sync::{Condvar, Mutex};

const SHARDS: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Read,
    Change,
}

struct Request {
    ticket: u64,
    ino: Ino,
    bytes: Range<u64>,
    purpose: Purpose,
}

impl Request {
    fn conflicts_with(&self, other: &Request) -> bool {
        self.ino == other.ino
            && (self.purpose == Purpose::Change || other.purpose == Purpose::Change)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

/// The requests that hold or wait, oldest first: at most one for each thread.
#[derive(Default)]
struct Queue {
    requests: Vec<Request>,
    tickets: u64,
    waiting: usize,
}

impl Queue {
    fn blocks(&self, ticket: u64) -> bool {
        let earlier = self.requests.partition_point(|request| request.ticket < ticket);
        let (earlier, rest) = self.requests.split_at(earlier);
        rest.first().is_some_and(|own| earlier.iter().any(|other| other.conflicts_with(own)))
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    queue: Mutex<Queue>,
    released: Condvar,
}

pub(super) struct RangeLocks(Box<[Shard]>);

/// A held range. A thread holds one at a time, so these locks cannot deadlock.
pub(super) struct RangeGuard<'a> {
    shard: &'a Shard,
    ticket: u64,
}

impl RangeLocks {
    pub fn new() -> RangeLocks {
        RangeLocks((0..SHARDS).map(|_| Shard::default()).collect())
    }

    pub fn take(&self, ino: Ino, bytes: Range<u64>, purpose: Purpose) -> RangeGuard<'_> {
        let shard = &self.0[(ino.0 % SHARDS) as usize];
        let mut queue = shard.queue.lock();
        queue.tickets += 1;
        let ticket = queue.tickets;
        queue.requests.push(Request { ticket, ino, bytes, purpose });
        while queue.blocks(ticket) {
            queue.waiting += 1;
            shard.released.wait(&mut queue);
            queue.waiting -= 1;
        }
        RangeGuard { shard, ticket }
    }

    /// Waits until every range that is held or wanted now has been released.
    pub fn drain(&self) {
        for shard in &self.0 {
            let mut queue = shard.queue.lock();
            let last = queue.tickets;
            while queue.requests.first().is_some_and(|oldest| oldest.ticket <= last) {
                queue.waiting += 1;
                shard.released.wait(&mut queue);
                queue.waiting -= 1;
            }
        }
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        let mut queue = self.shard.queue.lock();
        queue.requests.retain(|request| request.ticket != self.ticket);
        if queue.waiting > 0 {
            self.shard.released.notify_all();
        }
    }
}
