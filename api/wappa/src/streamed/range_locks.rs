//! Locks on ranges of files, granted in the order in which they were asked for.

use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

use crate::Ino;
use crate::sync::{Condvar, Mutex};

const SHARDS: u64 = 64;
pub(super) const WHOLE_FILE: Range<u64> = 0..u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Read,
    Change,
}

struct Request {
    ticket: u64,
    /// `None` stands for all the files of a shard.
    ino: Option<Ino>,
    bytes: Range<u64>,
    purpose: Purpose,
}

impl Request {
    fn conflicts_with(&self, other: &Request) -> bool {
        self.ino.zip(other.ino).is_none_or(|(own, other)| own == other)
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

/// A held range. A thread holds one in a shard at most, and takes shards in order, so these locks
/// cannot deadlock.
pub(super) struct RangeGuard<'a> {
    shard: &'a Shard,
    ticket: u64,
}

impl RangeLocks {
    pub fn new() -> RangeLocks {
        RangeLocks((0..SHARDS).map(|_| Shard::default()).collect())
    }

    pub fn take(&self, ino: Ino, bytes: Range<u64>, purpose: Purpose) -> RangeGuard<'_> {
        self.take_in(ino.0 % SHARDS, Some(ino), bytes, purpose)
    }

    /// Locks two whole files for a change.
    pub fn take_both(&self, a: Ino, b: Ino) -> [Option<RangeGuard<'_>>; 2] {
        let take = |shard, ino| Some(self.take_in(shard, ino, WHOLE_FILE, Purpose::Change));
        let [a, b] = [a, b].map(|ino| (ino.0 % SHARDS, Some(ino)));
        match a.0 == b.0 {
            true => [take(a.0, None), None],
            false => [a.min(b), a.max(b)].map(|(shard, ino)| take(shard, ino)),
        }
    }

    /// Keeps changes out of all files.
    pub fn take_all(&self) -> Vec<RangeGuard<'_>> {
        (0..SHARDS).map(|shard| self.take_in(shard, None, WHOLE_FILE, Purpose::Read)).collect()
    }

    #[inline]
    fn take_in(
        &self,
        shard: u64,
        ino: Option<Ino>,
        bytes: Range<u64>,
        purpose: Purpose,
    ) -> RangeGuard<'_> {
        let shard = &self.0[shard as usize];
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
