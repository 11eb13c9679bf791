//! A view: the device as it was right after one checkpoint, for checking a volume that is in use.
//!
//! | Blocks                        | Why they stay as they were                                  |
//! |-------------------------------|-------------------------------------------------------------|
//! | nodes                         | [free space](crate::space) withholds what checkpoints free  |
//! | superblocks and the space map | each is copied to memory before it is overwritten           |
//! | the log                       | it reads as zeros, which ends it at the checkpoint          |
//!
//! A store that cannot write takes no checkpoint. Its view has the real log, and ends when the store
//! starts writing.
//!
//! A view leaves no trace on the disk or in a handover, and never makes a call wait or fail. It is
//! given up instead: when its space is needed, when it takes too much memory, or when its reader has
//! been silent for long. A read asks only afterwards whether the view is still open, so it never
//! returns what was written later.

use alloc::{collections::BTreeMap, vec::Vec};
use core::time::Duration;

use wappa::sync::Mutex;
use wappa::{Errno, Instant, Result};

use crate::Store;
use crate::disk::Disk;
use crate::engine::Engine;
use crate::layout::{BLOCK_BYTES, LOG_START};
use crate::memory::Buffer;
use crate::numbers::BlockNumber;

/// A reader that has been silent for this long counts as dead.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// 64 MiB.
const MAX_COPIES: usize = 16 << 10;

struct View {
    number: u64,
    has_log: bool,
    last_read: Instant,
    copies: BTreeMap<BlockNumber, Buffer>,
    /// A block could not be copied.
    is_broken: bool,
}

impl View {
    fn is_dead(&self) -> bool {
        self.is_broken || self.last_read.elapsed() > MAX_SILENCE
    }
}

/// The open view, if there is one. No other lock is taken while this one is held.
#[derive(Default)]
pub(crate) struct ViewSlot(Mutex<Option<View>>);

impl ViewSlot {
    pub fn is_open(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Copies a block that is about to be overwritten. The caller holds the superblock's lock, so no
    /// view opens meanwhile.
    pub fn preserve(&self, disk: &Disk, block: BlockNumber) {
        if self.0.lock().as_ref().is_none_or(|view| view.copies.contains_key(&block)) {
            return;
        }
        let contents = disk.read_block(block);
        let mut slot = self.0.lock();
        let Some(view) = slot.as_mut() else { return };
        match contents {
            Ok(contents) if view.copies.len() < MAX_COPIES => {
                view.copies.insert(block, contents);
            }
            _ => view.is_broken = true,
        }
    }

    /// Whether a view stays open after the checkpoint that is ending. If not, this closes it.
    pub fn outlives_checkpoint(&self, has_room: bool) -> bool {
        let mut slot = self.0.lock();
        slot.take_if(|view| !has_room || view.has_log || view.is_dead());
        slot.is_some()
    }
}

impl Engine {
    /// Closes the view with this number, or else any, and returns whether there was one.
    fn close_view(&self, number: Option<u64>) -> bool {
        let mut pages = self.pages.exclusive();
        let mut space = self.space.lock();
        let closed =
            self.disk.view.0.lock().take_if(|it| number.is_none_or(|own| own == it.number));
        if closed.is_some() {
            self.free_withheld(&mut pages, &mut space);
            // The worker may have those blocks to discard.
            self.doorbell.ring();
        }
        closed.is_some()
    }

    pub fn give_up_view(&self) {
        if self.disk.view.is_open() {
            self.close_view(None);
        }
    }
}

impl Store {
    /// Serves [`FileSystem::open_view`](wappa::FileSystem::open_view).
    pub fn open_view(&self, number: u64) -> Result<u64> {
        let engine = &self.engine;
        if self.check_writable().is_ok() {
            engine.settle()?;
        }
        let superblock = engine.superblock.lock();
        if engine.disk.view.0.lock().as_ref().is_some_and(|it| it.number != number && !it.is_dead())
        {
            return Err(Errno::EBUSY);
        }
        engine.give_up_view();
        *engine.disk.view.0.lock() = Some(View {
            number,
            has_log: self.check_writable().is_err(),
            last_read: Instant::now(),
            copies: BTreeMap::new(),
            is_broken: false,
        });
        Ok(superblock.layout().blocks * BLOCK_BYTES as u64)
    }

    /// Serves [`FileSystem::read_view`](wappa::FileSystem::read_view).
    pub fn read_view(&self, number: u64, offset: u64) -> Result<Vec<u8>> {
        let (engine, block) = (&self.engine, BlockNumber::new(offset / BLOCK_BYTES as u64));
        let layout = engine.layout();
        if !offset.is_multiple_of(BLOCK_BYTES as u64) || block.get() >= layout.blocks {
            return Err(Errno::EINVAL);
        }
        let mut contents = Vec::new();
        contents.try_reserve_exact(BLOCK_BYTES)?;
        contents.resize(BLOCK_BYTES, 0);
        let outcome = engine.disk.read(block, &mut contents);

        let mut slot = engine.disk.view.0.lock();
        let view = slot.as_mut().filter(|it| it.number == number && !it.is_broken);
        let view = view.ok_or(Errno::ESTALE)?;
        view.last_read = Instant::now();
        if let Some(copy) = view.copies.get(&block) {
            contents.copy_from_slice(copy);
        } else if !view.has_log && (LOG_START..LOG_START + layout.log_blocks).contains(&block) {
            contents.fill(0);
        } else {
            outcome?;
        }
        Ok(contents)
    }

    /// Serves [`FileSystem::close_view`](wappa::FileSystem::close_view).
    pub fn close_view(&self, number: u64) -> Result<()> {
        if self.engine.close_view(Some(number)) { Ok(()) } else { Err(Errno::ESTALE) }
    }
}
