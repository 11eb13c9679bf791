//! The memory of `wappa.ko` that outlives a panic: the journal, and a stateless file system's records.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::{iter, ptr};

use wappa::host::{Record, Records};
use wappa::op::trace::{Entry, Tracer};
use wappa::{Backlog, Errno, Failure, Journal, Result};

use crate::abi;

/// Invariant: the functions are the host's, for a mount that has a journal, and no value leaves
/// that mount.
pub struct Recovery {
    services: &'static abi::RecoveryServices,
    /// Whether the file system has called `resume`.
    has_resumed: AtomicBool,
    /// The bits of the offer's `is_resuming`.
    resumption: u32,
    /// Gets the changes that are redone.
    reporter: Option<Tracer>,
}

/// Calls one of the host's functions, none of which is null.
macro_rules! service {
    ($recovery:ident.$name:ident($($argument:expr),*)) => {
        ($recovery.services.$name.unwrap_unchecked())($($argument),*)
    };
}

impl Recovery {
    pub fn of(offer: &abi::RecoveryOffer, reporter: Option<Tracer>) -> Arc<Recovery> {
        // SAFETY: the table is a constant of `wappa.ko`, which outlives this module.
        let services = unsafe { &*offer.services };
        let resumption = offer.is_resuming;
        Arc::new(Recovery { services, has_resumed: false.into(), resumption, reporter })
    }

    /// Whether the file system keeps its changes here.
    pub fn is_used(&self) -> bool {
        self.has_resumed.load(Relaxed)
    }

    fn list(&self, sequence: u64, changes: &mut [abi::Bytes]) -> Option<usize> {
        // SAFETY: by the invariant; the host fills in no more than so many.
        let count = unsafe { service!(self.resume(sequence, changes.as_mut_ptr(), changes.len())) };
        count.try_into().ok()
    }
}

impl Journal for Recovery {
    fn resume(&self, sequence: u64) -> Result<Backlog, Failure> {
        let gap = || Failure::new(Errno::EUCLEAN, "the journal does not continue the volume's log");
        let mut changes = Vec::new();
        let count = self.list(sequence, &mut changes).ok_or_else(gap)?;
        changes.try_reserve_exact(count).map_err(|_| gap())?;
        changes.resize_with(count, || abi::Bytes { data: ptr::null(), len: 0 });
        self.list(sequence, &mut changes);
        if changes.iter().any(|change| change.data.is_null()) {
            return Err(gap());
        }
        self.has_resumed.store(true, Relaxed);
        if let Some(reporter) = &self.reporter {
            changes.iter().for_each(|change| reporter.write(&Entry::Change(change.get())));
        }
        let mut backlog = Backlog::default();
        backlog.needs_checkpoint = self.resumption & abi::NEEDS_CHECKPOINT != 0;
        backlog.changes = changes.iter().map(|change| change.get().to_vec()).collect();
        Ok(backlog)
    }

    fn keep(&self, sequence: u64, change: &[u8]) {
        // SAFETY: by the invariant; the host copies the bytes.
        unsafe { service!(self.keep(sequence, change.as_ptr(), change.len())) }
    }

    fn durable(&self, sequence: u64) {
        // SAFETY: by the invariant.
        unsafe { service!(self.durable(sequence)) }
    }

    fn dispute(&self, finding: &str) {
        wappa::log::warn!("the shadow disagrees: {finding}");
    }

    fn takes_any_order(&self) -> bool {
        true
    }

    /// Calls are so cheap here that frequent checkpoints would show. But a mount that has panicked is
    /// likely to do so again.
    fn log_bytes(&self) -> u64 {
        if self.resumption == 0 { 8 << 20 } else { 256 << 10 }
    }

    fn is_restoring(&self) -> bool {
        // SAFETY: by the invariant.
        unsafe { service!(self.is_restoring()) }
    }
}

/// The table that uses these holds its lock meanwhile, as the host requires.
impl Records for Recovery {
    fn put(&self, key: u64, Record { kind, numbers, bytes }: Record<&[u8]>) -> Result<()> {
        let bytes = abi::Bytes { data: bytes.as_ptr().cast(), len: bytes.len() };
        // SAFETY: by the invariant; the host copies the record and its bytes.
        unsafe { service!(self.put_record(&abi::Record { key, numbers, bytes, kind })) };
        Ok(())
    }

    fn remove(&self, key: u64) {
        // SAFETY: by the invariant.
        unsafe { service!(self.remove_record(key)) }
    }

    fn all(&self) -> Vec<Record<Vec<u8>>> {
        // SAFETY: by the invariant; a record stays valid until it is replaced or removed.
        let next = |last: *const abi::Record| unsafe { service!(self.next_record(last)).as_ref() };
        let all = iter::successors(next(ptr::null()), |&last| next(last));
        all.map(|it| Record { kind: it.kind, numbers: it.numbers, bytes: it.bytes.get().to_vec() })
            .collect()
    }
}
