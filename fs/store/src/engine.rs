//! The state of an open store, which its calls and its background worker share.
//!
//! The small values that decide what is written are [`Guarded`] against stray writes. That shows
//! only in their declarations here, since a guarded value is used like the value itself.
//!
//! Locks, in the order in which they are taken:
//!
//! | Lock             | Guards                          | Held across I/O                |
//! |------------------|---------------------------------|--------------------------------|
//! | `group`          | who leads a commit              | no                             |
//! | `writer`         | writing the log                 | yes; only committers wait      |
//! | `superblock`     | taking a checkpoint             | yes; only checkpointers wait   |
//! | a view           | the shape of the trees          | no                             |
//! | leaves' latches  | their items; by page number     | no                             |
//! | `gathered`       | the order of transactions       | no                             |
//! | `space`, `live`  | free space; the log's extent    | no                             |

use alloc::sync::Arc;
use core::hash::{Hash, Hasher};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use wappa::guard::{Guarded, GuardedMutex};
use wappa::{Errno, Instant, Journal, Mount, Result, pages::Pages, sync::Mutex, worker::Bell};

use crate::cache::{Limits, Reclaim};
use crate::disk::Disk;
use crate::error::Error;
use crate::layout::Layout;
use crate::log::{Gathered, GroupCommit, Live};
use crate::memory::{self, Staging};
use crate::space::Space;
use crate::superblock::Sealed;
use crate::tree::Trees;

const DEFAULT_COMMIT_INTERVAL_MS: u64 = 5000;

pub(crate) struct Engine {
    pub disk: Disk,
    pub layout: Guarded<Layout>,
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
    pub superblock: Mutex<Sealed>,
    pub checkpoints: AtomicU64,
    pub gathered: OwnLine<GuardedMutex<Gathered>>,
    pub space: OwnLine<GuardedMutex<Space>>,
    pub live: GuardedMutex<Live>,
    pub bell: Bell,
    pub commit_interval_ms: AtomicU64,
    /// When a handover was last announced.
    pub lull: Mutex<Option<Instant>>,
}

impl Engine {
    #[inline(never)]
    pub fn new(
        mount: &Mount,
        disk: Disk,
        superblock: Sealed,
        trees: Trees,
        space: Space,
    ) -> Arc<Engine> {
        let mut gathered = Gathered::default();
        gathered.go_on_after(superblock.sequence);
        Arc::new(Engine {
            disk,
            layout: Guarded::new(superblock.layout()),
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
            checkpoints: 0.into(),
            gathered: OwnLine(GuardedMutex::new(gathered)),
            space: OwnLine(GuardedMutex::new(space)),
            live: GuardedMutex::new(Live { start: superblock.log, end: superblock.log }),
            superblock: Mutex::new(superblock),
            bell: Default::default(),
            commit_interval_ms: DEFAULT_COMMIT_INTERVAL_MS.into(),
            lull: Default::default(),
        })
    }

    /// The counters that run for as long as the mount.
    pub fn totals(&self) -> [&AtomicU64; 5] {
        let Disk { flushes, blocks_read, blocks_written, .. } = &self.disk;
        [&self.group.started, &self.checkpoints, flushes, blocks_read, blocks_written]
    }
}

/// The host's journal, if it has one. Zeros would pass for none.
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

/// Keeps a lock that every writer takes from slowing the readers of its neighbours.
#[repr(align(64))]
pub(crate) struct OwnLine<T>(pub T);

impl<T> core::ops::Deref for OwnLine<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

// Rising, and so far apart that a stray write does not make one of another.
const READ_ONLY: u32 = 0x1d6b_52c7;
const WRITABLE: u32 = 0x4ea1_9738;
const FAILED: u32 = 0x83dc_e95a;
const SHUT_DOWN: u32 = 0xf417_2ca5;

/// Whether the store may write. It starts read-only. Once it has failed it never writes again,
/// since a device that has lost one write makes every later one a lie.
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
