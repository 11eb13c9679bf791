//! The versions that leases rest on. The server writes them, and every client may read them.
//!
//! A lease is a version that was seen. Recalling it is a store, which needs no help from its holder.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::fs::{Mode, OFlags};
use rustix::mm::ProtFlags;
use serde::{Deserialize, Serialize};
use wappa::Ino;

use crate::mapping::{Mapping, Shared};

/// No lease has this version.
const CHANGING: u64 = u64::MAX;

#[repr(C)]
struct Layout {
    /// Changes with the place or the permissions of any directory, on which every path depends.
    paths: AtomicU64,
    _line: [AtomicU64; 15],
    clock: AtomicU64,
    _rest: [AtomicU64; 15],
    /// The clock at the end of the last change of any inode with this place.
    versions: [AtomicU64; 1 << u16::BITS],
}

// SAFETY: it holds only atomics.
unsafe impl Shared for Layout {}

/// The right to go on believing what was learnt of one inode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    place: u16,
    version: u64,
    paths: u64,
}

/// One side's view of the versions. In a client, the methods that change them fault.
pub struct LeaseTable(Mapping<Layout>);

impl LeaseTable {
    /// A new lease table's file, and the same for clients, who cannot open it again for writing.
    pub fn create() -> io::Result<(OwnedFd, OwnedFd)> {
        let file = Mapping::<Layout>::create("wappa-leases")?;
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let for_clients = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        Ok((file, for_clients))
    }

    /// Maps it for a server.
    pub fn map(file: impl AsFd) -> io::Result<LeaseTable> {
        Mapping::new(file, ProtFlags::READ | ProtFlags::WRITE).map(LeaseTable)
    }

    /// Maps it for a client.
    pub fn watch(file: impl AsFd) -> io::Result<LeaseTable> {
        Mapping::new(file, ProtFlags::READ).map(LeaseTable)
    }

    /// Where an inode's version is. Numbers come in runs, which thus share cache lines.
    #[inline]
    pub const fn place(ino: Ino) -> u16 {
        (ino.0 ^ ino.0 >> 16 ^ ino.0 >> 32 ^ ino.0 >> 48) as u16
    }

    /// The moment, for [`grant`](Self::grant).
    #[inline]
    pub fn now(&self) -> u64 {
        self.0.get().clock.load(SeqCst)
    }

    /// A lease on what has been read of an inode since the moment `since`, unless it has changed
    /// meanwhile. No path may have changed.
    #[inline]
    pub fn grant(&self, ino: Ino, since: u64) -> Option<Lease> {
        let (version, paths) = (self.version(ino).load(SeqCst), self.0.get().paths.load(SeqCst));
        (version <= since).then_some(Lease { place: LeaseTable::place(ino), version, paths })
    }

    /// Whether a lease still holds.
    #[inline]
    pub fn is_valid(&self, lease: &Lease) -> bool {
        let Layout { paths, versions, .. } = self.0.get();
        versions[usize::from(lease.place)].load(SeqCst) == lease.version
            && paths.load(SeqCst) == lease.paths
    }

    /// Recalls an inode's leases, and grants none until [`end_change`](Self::end_change). Only one
    /// thread at a time may be changing a place.
    #[inline]
    pub fn begin_change(&self, ino: Ino) {
        self.version(ino).store(CHANGING, SeqCst);
        // A client that reads a part of the change must find its lease recalled afterwards.
        fence(Release);
    }

    /// Lets leases be granted again.
    #[inline]
    pub fn end_change(&self, ino: Ino) {
        self.version(ino).store(self.0.get().clock.fetch_add(1, SeqCst) + 1, SeqCst);
    }

    /// Ends the changes that a dead server has begun.
    pub fn end_all_changes(&self) {
        let Layout { clock, versions, .. } = self.0.get();
        let changing = versions.iter().filter(|version| version.load(SeqCst) == CHANGING);
        changing.for_each(|version| version.store(clock.fetch_add(1, SeqCst) + 1, SeqCst));
    }

    /// Recalls an inode's leases after a change that others may overlap.
    pub fn note_change(&self, ino: Ino) {
        self.version(ino).fetch_max(self.0.get().clock.fetch_add(1, SeqCst) + 1, SeqCst);
    }

    /// Recalls every lease.
    pub fn recall_all(&self) {
        self.0.get().paths.fetch_add(1, SeqCst);
        fence(Release);
    }

    #[inline]
    fn version(&self, ino: Ino) -> &AtomicU64 {
        &self.0.get().versions[usize::from(LeaseTable::place(ino))]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_ends_with_the_start_of_a_change_and_none_is_granted_across_one() {
        let (file, for_clients) = LeaseTable::create().unwrap();
        let (server, client) =
            (LeaseTable::map(file).unwrap(), LeaseTable::watch(&for_clients).unwrap());
        let (ino, before) = (Ino(7), server.now());
        let lease = server.grant(ino, before).unwrap();
        server.note_change(Ino(8));
        assert!(client.is_valid(&lease));
        server.begin_change(ino);
        server.note_change(ino);
        assert!(!client.is_valid(&lease) && server.grant(ino, server.now()).is_none());
        server.end_change(ino);
        assert!(!client.is_valid(&lease) && server.grant(ino, before).is_none());
        let lease = server.grant(ino, server.now()).unwrap();
        server.recall_all();
        assert!(!client.is_valid(&lease));
        assert!(LeaseTable::map(&for_clients).is_err());
    }
}
