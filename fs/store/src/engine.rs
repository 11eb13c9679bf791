//! The state of an open store, which its calls and its background worker share.
//!
//! The small values that decide what is written are [`Guarded`] against stray writes. That shows
//! only in their declarations here, since a guarded value is used like the value itself.
//!
//! Locks, in the order in which they are taken:
//!
//! | Lock                | Protects                          | Held across I/O              |
//! |---------------------|-----------------------------------|------------------------------|
//! | `shares`            | counts of owners, and marks       | yes                          |
//! | `group`             | who leads a commit                | no                           |
//! | `writer`            | writing the log                   | yes; only committers wait    |
//! | `checkpointing`     | the right to take a checkpoint    | yes; only checkpointers wait |
//! | `superblock`        | its next version                  | yes; likewise                |
//! | the discards' turn  | the blocks being discarded        | yes; a full volume waits     |
//! | a view of the pages | the shape of the trees            | no                           |
//! | leaves' latches     | their items; taken by page number | no                           |
//! | `pending`           | the order of transactions         | no                           |
//! | a lane              | the records that wait with a CPU  | no                           |
//! | the ledger's shards | recent claims and releases        | no                           |
//! | `expected`          | the data that commits list        | no                           |
//! | `space`, `live`     | free space; the log's live part   | no                           |
//! | a pool              | the free space that a CPU holds   | no                           |

use alloc::{boxed::Box, sync::Arc};
use core::hash::{Hash, Hasher};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use wappa::guard::{Flag, Guarded, GuardedMutex};
use wappa::{Errno, Instant, Journal, Mount, Result, pages::Pages, sync::Mutex, worker::Bell};

use crate::Tree;
use crate::boundaries::Boundaries;
use crate::cache::{Limits, Reclaim};
use crate::census::Census;
use crate::disk::Disk;
use crate::error::Error;
use crate::grow::GrowingLayout;
use crate::log::{Expected, GroupCommit, Lanes, Ledger, ListedObjects, Live, Pending, Postponed};
use crate::memory::{self, Staging};
use crate::numbers::TransactionNumber;
use crate::shares::Shares;
use crate::space::{Discards, Pools, Space};
use crate::superblock::{Schema, SuperblockBuffer};
use crate::tree::Trees;

const DEFAULT_COMMIT_INTERVAL_MS: u64 = 5000;

pub(crate) struct Engine {
    pub disk: Disk,
    pub layout: GrowingLayout,
    /// What the nodes' checksums start from.
    pub seed: Guarded<u32>,
    pub limits: Guarded<Limits>,
    pub state: State,
    pub pages: Arc<Pages>,
    pub trees: Guarded<Trees>,
    pub journal: Guarded<HostJournal>,
    /// While this is not zero, nothing is evicted.
    pub pins: AtomicU32,
    pub reclaim: Reclaim,
    pub group: GroupCommit,
    /// The right to write the log, and the blocks in which a commit is built.
    pub writer: GuardedMutex<Staging>,
    /// Changes only under `writer`, and no other lock is taken while this one is held.
    pub postponed: Mutex<Guarded<Option<Postponed>>>,
    /// A [group](crate::group) holds it while it takes locks that come earlier in the order. That is
    /// safe because all other changes wait meanwhile, which lockdep could not tell, so it has no class.
    pub checkpointing: Mutex<()>,
    pub superblock: Mutex<SuperblockBuffer>,
    pub checkpoints: AtomicU64,
    /// The last transaction that this instance has made durable.
    pub durable: AtomicU64,
    pub pending: CacheAligned<GuardedMutex<Pending>>,
    pub lanes: Lanes,
    pub ledger: Ledger,
    pub boundaries: Boundaries,
    pub shares: Box<Shares>,
    /// False if the scratch tree is known to be empty, which saves looking there.
    pub has_scratch: Flag,
    /// Whether a [group](crate::group) keeps checkpoints from being taken.
    pub is_grouping: Flag,
    pub expected: Mutex<Expected>,
    /// Changes only under `expected`.
    pub listed_objects: ListedObjects,
    /// Whether the volume's version lets a commit list data.
    pub lists_data: Flag,
    pub space: CacheAligned<GuardedMutex<Space>>,
    pub pools: Pools,
    pub live: GuardedMutex<Live>,
    pub discards: Discards,
    pub census: Box<Census>,
    /// A copy from the superblock, so that reading it need not wait for a checkpoint.
    pub newest_uuid: Mutex<[u8; 16]>,
    pub doorbell: Bell,
    pub commit_interval_ms: AtomicU64,
    /// When a handover was last announced.
    pub handover_announced: Mutex<Option<Instant>>,
}

impl Engine {
    #[inline(never)]
    pub fn new(
        mount: &Mount,
        schema: &Schema,
        disk: Disk,
        superblock: SuperblockBuffer,
        trees: Trees,
        space: Space,
    ) -> Arc<Engine> {
        let mut pending = Pending::default();
        pending.continue_after(superblock.sequence);
        Arc::new(Engine {
            discards: Discards::new(mount),
            census: Census::new(superblock.census, superblock.sequence),
            newest_uuid: Mutex::new(superblock.newest_uuid()),
            disk,
            layout: GrowingLayout::new(superblock.layout()),
            seed: Guarded::new(superblock.seed()),
            limits: Guarded::new(Limits::for_cache(mount.cache_bytes)),
            state: Default::default(),
            pages: mount.pages.clone(),
            trees: Guarded::new(trees),
            journal: HostJournal::of(mount),
            pins: 0.into(),
            reclaim: Default::default(),
            group: Default::default(),
            writer: Default::default(),
            postponed: Mutex::new(Guarded::new(None)),
            checkpointing: Default::default(),
            checkpoints: 0.into(),
            durable: 0.into(),
            pending: CacheAligned(GuardedMutex::new(pending)),
            lanes: Default::default(),
            ledger: Default::default(),
            boundaries: Default::default(),
            shares: Shares::new(schema),
            has_scratch: Flag::new(false),
            is_grouping: Flag::new(false),
            expected: Default::default(),
            listed_objects: Default::default(),
            lists_data: Flag::new(superblock.lists_data()),
            space: CacheAligned(GuardedMutex::new(space)),
            pools: Default::default(),
            live: GuardedMutex::new(Live { start: superblock.log, end: superblock.log }),
            superblock: Mutex::new(superblock),
            doorbell: Default::default(),
            commit_interval_ms: DEFAULT_COMMIT_INTERVAL_MS.into(),
            handover_announced: Default::default(),
        })
    }

    #[inline]
    pub fn may_have_items(&self, tree: Tree) -> bool {
        tree == Tree::Durable || self.has_scratch.load(Relaxed)
    }

    /// The last transaction.
    pub fn sequence(&self) -> TransactionNumber {
        self.all_pending(&self.pages.shared()).sequence
    }

    /// The counters that run for as long as the mount.
    pub fn totals(&self) -> [&AtomicU64; 5] {
        let Disk { flushes, blocks_read, blocks_written, .. } = &self.disk;
        [&self.group.started, &self.checkpoints, flushes, blocks_read, blocks_written]
    }
}

/// The host's journal, if it has one. It is guarded because a stray write of zeros would otherwise
/// turn it into `None` unnoticed.
pub(crate) struct HostJournal(Option<Arc<dyn Journal>>);

impl HostJournal {
    pub fn of(mount: &Mount) -> Guarded<HostJournal> {
        Guarded::new(HostJournal(mount.journal.clone()))
    }

    #[inline]
    pub fn as_ref(&self) -> Option<&dyn Journal> {
        self.0.as_deref()
    }
}

impl Hash for HostJournal {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.is_some().hash(hasher);
    }
}

/// Gives a busy lock its own cache line, so that it does not slow the readers of nearby fields.
#[repr(align(64))]
pub(crate) struct CacheAligned<T>(pub T);

impl<T> core::ops::Deref for CacheAligned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

// The states are in rising order, and differ in so many bits that a stray write is unlikely to turn
// one into another.
const READ_ONLY: u32 = 0x1d6b_52c7;
const WRITABLE: u32 = 0x4ea1_9738;
const FAILED: u32 = 0x83dc_e95a;
const SHUT_DOWN: u32 = 0xf417_2ca5;

/// Whether the store may write. It starts read-only. Once it has failed it never writes again,
/// since later writes could depend on one that the device has lost.
pub(crate) struct State(AtomicU32);

impl Default for State {
    fn default() -> State {
        State(READ_ONLY.into())
    }
}

impl State {
    #[inline]
    fn get(&self) -> u32 {
        let state = self.0.load(SeqCst);
        memory::verify("the store's state", || {
            matches!(state, WRITABLE | READ_ONLY | FAILED | SHUT_DOWN)
        });
        state
    }

    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        match self.get() {
            WRITABLE => Ok(()),
            SHUT_DOWN => Err(Errno::EIO),
            _ => Err(Errno::EROFS),
        }
    }

    /// Whether there can be anything to make durable, or `EIO` if that is now impossible.
    pub fn needs_writing(&self) -> Result<bool> {
        match self.get() {
            READ_ONLY => Ok(false),
            WRITABLE => Ok(true),
            _ => Err(Errno::EIO),
        }
    }

    pub fn set_writable(&self, writable: bool) -> Result<()> {
        let new = if writable { WRITABLE } else { READ_ONLY };
        let change = |old| (old <= WRITABLE).then_some(new);
        self.0.fetch_update(SeqCst, SeqCst, change).map(drop).map_err(|_| Errno::EIO)
    }

    #[cold]
    pub fn fail(&self, what: &str, mut error: Error) -> Error {
        if self.0.fetch_max(FAILED, SeqCst) < FAILED {
            error = error.log_as_fatal(what);
        }
        error.returned_as(if error.errno == Errno::EUCLEAN { Errno::EUCLEAN } else { Errno::EIO })
    }

    pub fn shut_down(&self) {
        self.0.store(SHUT_DOWN, SeqCst);
    }
}
