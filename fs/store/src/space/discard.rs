//! Discarding free blocks, on request or soon after a checkpoint has freed them.
//!
//! Only a block that is free is ever discarded, so no crash can bring back a state that uses it. It
//! is taken in its group's bitmap meanwhile, so nobody writes to it. It still counts as free, so no
//! reservation fails for its sake, and whoever finds no other block waits for the `turn`.
//!
//! The backlog only says where to look. A crash forgets it, which loses nothing but the discards.

use alloc::collections::BTreeMap;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;

use serde::{Deserialize, Serialize};
use wappa::pages::Page;
use wappa::sync::Mutex;
use wappa::{Errno, Failure, Handover, Instant, Mount, Options, State, Takeover};

use super::{Space, bitmap};
use crate::Store;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::{GROUP_BLOCKS, Run};
use crate::numbers::BlockNumber;

/// The backlog has a bit for each chunk of this many blocks.
const CHUNK_BLOCKS: u64 = 64;
/// The chunks of one word are discarded in one step: 16 MiB.
const WORD_BLOCKS: u64 = CHUNK_BLOCKS * u64::BITS as u64;
/// Shorter free runs are left alone. Most are nodes' blocks, which are soon used again.
const LEAST_BLOCKS: u64 = 8;
/// How long freed blocks wait, since a busy volume uses them again at once.
const DELAY: Duration = Duration::from_secs(1);
/// After each step the device is left alone for this many times as long as the step took.
const REST_FACTOR: u32 = 4;

#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    is_on: bool,
    is_paused: bool,
    words: BTreeMap<u64, u64>,
}

impl State for Saved {
    const NAME: &str = "wappa-store-discards";
    const VERSION: u32 = 1;
}

#[derive(Default)]
struct Backlog {
    /// The chunks in which blocks were freed, by the index of their word. No word is zero.
    words: BTreeMap<u64, u64>,
    /// The next step comes this long after that moment.
    rest: Option<(Instant, Duration)>,
    is_paused: bool,
}

/// Names a lock's class for lockdep.
#[derive(Default)]
pub(crate) struct Discarding;

pub(crate) struct Discards {
    is_on: AtomicBool,
    /// What the mount's options and device ask for. A remount may have changed it.
    is_on_at_start: bool,
    has_worker: bool,
    /// Is held while blocks are being discarded.
    pub turn: Mutex<Discarding>,
    /// No other lock is taken while this one is held.
    backlog: Mutex<Backlog>,
}

impl Discards {
    pub fn new(mount: &Mount) -> Discards {
        // A tool that works on an image, as a repair does, leaves what it frees as it is.
        let is_usual = mount.background && mount.device().is_ok_and(|device| device.is_sparse());
        let is_on = Store::discard_option(&mount.options).ok().flatten().unwrap_or(is_usual);
        let (turn, backlog) = Default::default();
        Discards {
            is_on: is_on.into(),
            is_on_at_start: is_on,
            has_worker: mount.background,
            turn,
            backlog,
        }
    }

    pub fn hand_over(&self, handover: &mut Handover) -> Result<(), Failure> {
        let (is_on, backlog) = (self.is_on.load(Relaxed), self.backlog.lock());
        let (is_paused, words) = (backlog.is_paused, backlog.words.clone());
        if is_on == self.is_on_at_start && words.is_empty() {
            return Ok(());
        }
        handover.offer(&Saved { is_on, is_paused, words })
    }

    pub fn take_over(&self, takeover: &Takeover) -> Result<(), Failure> {
        if takeover.has::<Saved>() {
            let Saved { is_on, is_paused, words } = takeover.get()?;
            self.is_on.store(is_on, Relaxed);
            *self.backlog.lock() = Backlog { words, rest: None, is_paused };
        }
        Ok(())
    }
}

impl Store {
    /// What the last of the mount options `discard` and `nodiscard` asks for. With neither, a store
    /// discards what it frees if its device [is sparse](wappa::block::BlockDevice::is_sparse).
    pub fn discard_option(options: &Options) -> Result<Option<bool>, Failure> {
        match options.iter().rfind(|(name, _)| matches!(*name, "discard" | "nodiscard")) {
            None => Ok(None),
            // These are Btrfs's values. Every discard here is asynchronous.
            Some((name, "" | "async" | "sync")) => Ok(Some(name == "discard")),
            Some(_) => Err(Failure::new(Errno::EINVAL, "mount option discard takes no value")),
        }
    }

    /// Sets whether the blocks that are freed from now on are discarded.
    pub fn set_discards(&self, is_on: bool) {
        self.engine.discards.is_on.store(is_on, Relaxed);
        if !is_on {
            self.engine.discards.backlog.lock().words.clear();
        }
    }

    /// Serves [`FileSystem::thaw`](wappa::FileSystem::thaw).
    pub fn thaw(&self) {
        self.engine.resume_discards();
    }
}

impl Engine {
    /// Whether so much waits to be freed that a checkpoint should come early.
    pub fn has_much_to_discard(&self) -> bool {
        self.discards.is_on.load(Relaxed)
            && self.all_pending(&self.pages.shared()).released >= WORD_BLOCKS / 4
    }

    pub(super) fn discard_later(&self, run: Run) {
        if !self.discards.is_on.load(Relaxed) {
            return;
        }
        let mut backlog = self.discards.backlog.lock();
        if backlog.words.is_empty() {
            backlog.rest = Some((Instant::now(), DELAY));
        }
        // Its free neighbours may have been too few to discard until now.
        let (first, end) = (run.start.saturating_sub(LEAST_BLOCKS), run.end() + LEAST_BLOCKS);
        for chunk in first / CHUNK_BLOCKS..end.div_ceil(CHUNK_BLOCKS) {
            let bits = u64::from(u64::BITS);
            *backlog.words.entry(chunk / bits).or_default() |= 1 << (chunk % bits);
        }
    }

    /// Waits for the present step, and allows no other. With no worker, it does all that is left.
    pub fn pause_discards(&self) {
        if !self.discards.has_worker {
            self.discard_all();
        }
        let _turn = self.discards.turn.lock();
        self.discards.backlog.lock().is_paused = true;
    }

    pub(super) fn resume_discards(&self) {
        let has_work = {
            let mut backlog = self.discards.backlog.lock();
            backlog.is_paused = false;
            !backlog.words.is_empty()
        };
        if has_work {
            self.doorbell.ring();
        }
    }

    /// Works on the backlog if that is due, and returns how long the worker may sleep.
    pub fn discard_step(&self) -> Option<Duration> {
        let _turn = self.discards.turn.lock();
        {
            let backlog = self.discards.backlog.lock();
            if backlog.is_paused || backlog.words.is_empty() {
                return None;
            }
            let left = backlog.rest.and_then(|(since, rest)| rest.checked_sub(since.elapsed()));
            if left.is_some() {
                return left;
            }
        }
        let started = Instant::now();
        self.discard_word();
        let rest = started.elapsed() * REST_FACTOR;
        self.discards.backlog.lock().rest = Some((Instant::now(), rest));
        Some(rest)
    }

    pub fn discard_all(&self) {
        let _turn = self.discards.turn.lock();
        while self.discard_word() {}
    }

    /// Takes a word from the backlog, and returns whether there was one. The caller has the turn.
    fn discard_word(&self) -> bool {
        // The allocator refills the lowest blocks first, so the highest stay free the longest.
        let Some((index, mut word)) = self.discards.backlog.lock().words.pop_last() else {
            return false;
        };
        let block =
            |chunk: u32| BlockNumber::new(index * WORD_BLOCKS + u64::from(chunk) * CHUNK_BLOCKS);
        while word != 0 {
            let first = word.trailing_zeros();
            let end = first + (word >> first).trailing_ones();
            word &= u64::MAX.checked_shl(end).unwrap_or(0);
            // The device has logged its error, and would fail the rest too.
            if self.discard_free(block(first)..block(end), LEAST_BLOCKS).is_err() {
                self.discards.backlog.lock().words.clear();
                break;
            }
        }
        true
    }

    /// Discards the free runs of at least `least` blocks in `blocks`, and counts their blocks.
    pub fn trim(&self, blocks: Range<BlockNumber>, least: u64) -> Result<u64> {
        let end = blocks.end.min(BlockNumber::new(self.layout().blocks));
        let (mut next, mut trimmed) = (blocks.start, 0);
        drop(self.all_space(&self.pages.shared()));
        while next < end {
            let group_end = BlockNumber::in_group(next.group() + 1, 0);
            let _turn = self.discards.turn.lock();
            trimmed += self.discard_free(next..group_end.min(end), least)?;
            next = group_end;
        }
        Ok(trimmed)
    }

    /// The same within one group. The caller has the turn.
    fn discard_free(&self, blocks: Range<BlockNumber>, least: u64) -> Result<u64> {
        if blocks.start.get() >= self.layout().blocks {
            return Ok(0);
        }
        let (index, mut bit) = (blocks.start.group(), blocks.start.bit());
        let limit = if blocks.end.group() == index { blocks.end.bit() } else { bitmap::BITS };
        let (least, mut discarded) = (least.clamp(1, GROUP_BLOCKS) as usize, 0);
        loop {
            self.state.check_writable()?;
            let choose = |page: &Page| {
                let bits = bitmap::find_clear(page, bit, least, bitmap::BITS)?;
                Some(bits.start..bits.end.min(limit)).filter(|bits| bits.len() >= least)
            };
            let count_as_free = |space: &mut Space, run: Run| space.free += u64::from(run.len);
            let Some(run) = self.take_from(index, choose, count_as_free)? else {
                return Ok(discarded);
            };
            let outcome = self.disk.discard(run);
            let view = self.pages.shared();
            self.space.lock().put_back(&view, run);
            match outcome {
                Ok(()) => discarded += u64::from(run.len),
                Err(Errno::EBUSY) => {}
                Err(errno) => return Err(errno.into()),
            }
            bit = run.bits().end;
        }
    }
}
