//! What lets a file system outlive a crash of its server, or a panic in the kernel.

use alloc::vec::Vec;

use crate::Failure;

/// Memory of the host's that holds each change until it is durable.
///
/// A file system that uses it is recovered: when it crashes, a successor runs `init` with
/// [`Start::Resuming`](crate::Start::Resuming) and redoes what the volume lacks. The store does all
/// of this for a file system that is built on it. Either way, these must hold:
///
/// - All that a call has done when it returns is with the device or in a change that was kept.
/// - A name is added, removed or moved by one change. Any other call that is cut short between its
///   changes is completed by making it again.
/// - A [`Handle`](crate::Handle) means the same to the successor, and so does a lock that the file
///   system keeps itself.
/// - Blocks that `allocate` calls [written](crate::Extent::Written) are the file's by a change that
///   was kept. Others, and reservations, need not last: the host asks the successor again.
pub trait Journal: Send + Sync {
    /// Says, from `init`, that the volume holds the changes up to `sequence`, and asks for the rest.
    fn resume(&self, sequence: u64) -> Result<Backlog, Failure>;

    /// Keeps the next change, as bytes from which a successor can redo it. Call this after
    /// [`Context::publish`](crate::Context::publish), in the order of the numbers, and before the
    /// change is visible or can be committed. It does not block or call back, and ignores a change
    /// that is being redone.
    fn keep(&self, sequence: u64, change: &[u8]);

    /// Says that the changes up to `sequence` are durable. A host that is short of room calls `sync`
    /// to bring this about.
    fn durable(&self, sequence: u64);

    /// For a shadow: puts into the recovery's report that a completed call should have gone otherwise.
    fn dispute(&self, finding: &str);

    /// Whether threads may call `keep` side by side, and so out of order. Then nothing that can
    /// panic or wait may come between numbering a change and keeping it. If this turns false, the
    /// changes after the next `prepare_handover` must be in order.
    fn takes_any_order(&self) -> bool {
        false
    }

    /// About how much of the volume's own log a successor should have to read, while applications
    /// wait. A shorter log costs more checkpoints.
    fn log_bytes(&self) -> u64 {
        768 << 10
    }

    /// Whether the host is making again the reservations that the predecessor had granted. They
    /// should succeed even on a volume that refuses new ones.
    fn is_restoring(&self) -> bool {
        false
    }
}

/// What a dead server had done beyond what the volume holds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Backlog {
    /// The changes, in order and with no gap. If they were [kept out of order](Journal::takes_any_order),
    /// one that had a number but was not yet kept is empty. Its number must not be given again.
    pub changes: Vec<Vec<u8>>,
    /// For a shadow: the calls that have returned, and all of whose changes are here.
    pub calls: Vec<CompletedCall>,
    /// For a shadow: the file system keeps dying as it redoes or stores its changes. If the shadow
    /// can, it should write them to the volume during `init`, and call [`Journal::durable`].
    pub needs_checkpoint: bool,
}

/// A call in a [`Backlog`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CompletedCall {
    /// The encoded [`Record`](crate::op::Record). The data of a `Write` or an `Ioctl` is zeros.
    pub record: Vec<u8>,
    /// Its changes, as rising indices into [`Backlog::changes`].
    pub changes: Vec<usize>,
}
