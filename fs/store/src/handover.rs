//! Passing an open store to the next version of the code.
//!
//! The trees, the unwritten records and the open bitmaps lie in the host's pages and stay there.
//! What passes is where they are, which takes the same few kilobytes however much they hold.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use wappa::{Errno, Failure, Instant, Mount, Result, State};
use zerocopy::IntoBytes;

use crate::engine::Engine;
use crate::log::{Live, Mark, Pending};
use crate::memory::{Buffer, CheckedPage};
use crate::space::{SavedSpace, Space, map::Basis};
use crate::superblock::{Schema, Stale, SuperblockBuffer};
use crate::tree::Trees;

#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    #[serde(with = "serde_bytes")]
    superblock: Vec<u8>,
    pub stale: Option<Stale>,
    writable: bool,
    trees: Trees,
    pending: Pending,
    saved_space: SavedSpace,
    #[serde(with = "serde_bytes")]
    map_root: Vec<u8>,
    live_log: [[u8; size_of::<Mark>()]; 2],
    commit_interval_ms: u64,
    counters: [u64; 5],
}

impl State for Saved {
    const NAME: &str = "wappa-store";
    /// This also counts changes to what the pages hold.
    const VERSION: u32 = 1;
}

impl Engine {
    /// Does the long work now, so that the handover need not wait for it.
    pub fn prepare_handover(&self) -> Result<()> {
        let announce = || *self.handover_announced.lock() = Some(Instant::now());
        announce();
        self.give_up_view();
        let is_filling = self.commit_is_filling(&self.pending.lock());
        if is_filling || self.has_postponed_commit() {
            self.commit()?
        } else {
            drop(self.writer.lock())
        }
        self.checkpoint_if(|| self.log_is_filling() || self.evaluate(Engine::needs_checkpoint))?;
        let mut view = self.pages.exclusive();
        let mut pending = self.all_pending(&view);
        self.end_boundaries(&mut view, &mut pending);
        announce();
        Ok(())
    }

    #[inline(never)]
    pub fn save(&self, stale: Option<Stale>) -> Result<Saved, Failure> {
        let failed = |errno| Failure::new(errno, "the volume has failed; unmount it");
        let (writable, live) = (self.state.needs_writing().map_err(failed)?, *self.live.lock());
        if self.has_postponed_commit() {
            return Err(Failure::new(Errno::EIO, "the device has just failed a write; try again"));
        }
        self.give_up_view();
        let (saved_space, map_root) = self.all_space(&self.pages.shared()).save();
        let mut pending = self.all_pending(&self.pages.shared()).clone();
        pending.after_data |= self.expected.lock().is_waiting();
        Ok(Saved {
            superblock: self.superblock.lock().as_bytes().to_vec(),
            stale,
            writable,
            trees: *self.trees,
            pending,
            saved_space,
            map_root,
            live_log: [live.start, live.end].map(|mark| zerocopy::transmute!(mark)),
            commit_interval_ms: self.commit_interval_ms.load(Relaxed),
            counters: self.totals().map(|total| total.load(Relaxed)),
        })
    }

    /// Touches neither the pages nor the device.
    #[inline(never)]
    pub fn restore(mount: &Mount, schema: &Schema, saved: Saved) -> Result<Arc<Engine>, Failure> {
        let disk = crate::open::disk(mount)?;
        let superblock =
            SuperblockBuffer::handed_over(block_of(&saved.superblock)?, schema, disk.blocks())?;
        if saved.writable {
            superblock.check_writable(schema)?;
        }
        let mut space = Space::new(superblock.layout(), block_of(&saved.map_root)?, Basis::OldMap);
        space.restore(saved.saved_space);
        let engine = Engine::new(mount, schema, disk, superblock, saved.trees, space);
        let [start, end] = saved.live_log.map(|mark| zerocopy::transmute!(mark));
        *engine.live.lock() = Live { start, end };
        *engine.pending.lock() = saved.pending;
        engine.has_scratch.store(true, Relaxed);
        engine.commit_interval_ms.store(saved.commit_interval_ms, Relaxed);
        engine.totals().iter().zip(saved.counters).for_each(|(total, it)| total.store(it, Relaxed));
        engine.state.set_writable(saved.writable)?;
        Ok(engine)
    }
}

fn block_of(bytes: &[u8]) -> Result<CheckedPage> {
    let mut block = Buffer::zeroed(1)?;
    block.get_mut(..bytes.len()).ok_or(Errno::EPROTO)?.copy_from_slice(bytes);
    Ok(block.into())
}
