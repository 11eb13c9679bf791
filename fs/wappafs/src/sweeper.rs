//! The sweeper, which removes the intents of [overwrites](crate::overwrites) that are over, and
//! computes the checksums of doubtful regions again. It also erases deleted subvolumes.

use core::mem;
use core::ops::{ControlFlow::Break, RangeInclusive};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;

use wappa::sync::{Mutex, MutexGuard};
use wappa::worker::Bell;
use wappa::{Caller, Context, Ino, Instant, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::data::touched;
use crate::format::Region;
use crate::volume::Volume;

/// An intent goes when its region has been idle for one to two of these. That is longer than the
/// kernel waits between two writebacks of a busy file.
const INTERVAL: Duration = Duration::from_secs(40);

#[derive(Default)]
pub(crate) struct Sweeper {
    pub bell: Bell,
    /// Whether nothing may be written in the background, as during a freeze.
    is_paused: AtomicBool,
    /// Is held by whoever sweeps or scrubs.
    progress: Mutex<Progress>,
}

#[derive(Default)]
pub(crate) struct Progress {
    /// Where the present sweep goes on.
    next: Option<Key>,
    last_sweep: Option<Instant>,
}

/// Which intents a sweep removes, if no overwrite is in flight.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sweep {
    /// Those of regions that have been idle since the last sweep.
    Idle,
    /// All but the doubtful ones, which would take long.
    Quick,
}

impl Sweeper {
    pub fn resume(&self) {
        self.is_paused.store(false, Relaxed);
        self.bell.ring();
    }

    /// Waits for the present step, and allows no other.
    pub fn pause(&self) {
        let _progress = self.lock();
        self.is_paused.store(true, Relaxed);
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Relaxed)
    }

    pub fn lock(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock()
    }
}

impl Volume {
    /// The worker's step: deals with one region, and returns how long the worker may sleep.
    pub(crate) fn sweep_step(&self) -> Option<Duration> {
        // Whoever adds a subvolume goes first, since all changes wait meanwhile.
        drop(self.subvolumes.gate.read());
        let mut progress = self.sweeper.lock();
        if self.sweeper.is_paused() || !self.has_checksums() || self.store.check_writable().is_err()
        {
            return None;
        }
        // After a failure the subvolume stays dead, and the next deletion or mount tries again.
        if self.erase_step(&Context::current(Caller::default())) == Ok(true) {
            return Some(Duration::ZERO);
        }
        let from = progress.next.take();
        let region = self.next_intent(from.unwrap_or(*Region::KEYS.start())).ok().flatten();
        let rest = progress.last_sweep.and_then(|last| INTERVAL.checked_sub(last.elapsed()));
        match (from, region) {
            (None, None) => None,
            (None, Some(_)) if rest.is_some() => rest,
            (Some(_), None) => {
                progress.last_sweep = Some(Instant::now());
                Some(INTERVAL)
            }
            (_, Some(region)) => {
                // After a failure the intent stays, and the next sweep tries again.
                let _ =
                    self.sweep_region(&Context::current(Caller::default()), region, Sweep::Idle);
                progress.next = Some(after(region));
                Some(Duration::ZERO)
            }
        }
    }

    /// Deals with all regions.
    pub(crate) fn sweep_intents(&self, cx: &Context, sweep: Sweep) -> Result<()> {
        if !self.has_checksums() || self.store.check_writable().is_err() {
            return Ok(());
        }
        let (_progress, mut from) = (self.sweeper.lock(), *Region::KEYS.start());
        while let Some(region) = self.next_intent(from)? {
            self.sweep_region(cx, region, sweep)?;
            from = after(region);
        }
        Ok(())
    }

    /// Ends the doubt about the regions of these files, so that their checksums can be copied. The
    /// caller holds the sweeper's lock.
    pub(crate) fn resolve_doubts(&self, cx: &Context, inos: RangeInclusive<Ino>) -> Result<()> {
        let mut from = Region::of(*inos.start(), 0).0;
        while let Some(region) = self.next_intent(from)?.filter(|it| inos.contains(&it.ino())) {
            if self.is_doubtful(region)? {
                self.sweep_region(cx, region, Sweep::Idle)?;
            }
            from = after(region);
        }
        Ok(())
    }

    pub(crate) fn has_intents(&self, ino: Ino) -> Result<bool> {
        Ok(self.next_intent(Region::of(ino, 0).0)?.is_some_and(|region| region.ino() == ino))
    }

    fn next_intent(&self, from: Key) -> Result<Option<Region>> {
        self.store.scan(Tree::Durable, from..=*Region::KEYS.end(), |key, _| Break(Region(key)))
    }

    fn sweep_region(&self, cx: &Context, region: Region, sweep: Sweep) -> Result<()> {
        if self.is_doubtful(region)? {
            if sweep == Sweep::Quick {
                return Ok(());
            }
            self.recompute(cx, region)?;
        }
        let mut shard = self.intents.lock(region);
        let is_needed = shard.get_mut(&region.0).is_some_and(|intent| {
            intent.change(|it| {
                it.is_doubtful = false;
                mem::take(&mut it.is_recent) && sweep == Sweep::Idle || it.is_busy()
            })
        });
        if !is_needed {
            let mut transaction = Transaction::new(Need::Removal);
            transaction.delete(Tree::Durable, region.0);
            transaction.after_data();
            self.store.apply(cx, &transaction)?;
            shard.remove(&region.0);
        }
        Ok(())
    }

    /// Makes a doubtful region's checksums agree with the device.
    fn recompute(&self, cx: &Context, region: Region) -> Result<()> {
        let ino = region.ino();
        let found = self.renew_checksums(cx, ino, region.blocks())?;
        // These could not be read, which may pass.
        let _lock = self.locks.write(ino);
        found.damaged.iter().try_for_each(|&(_, span)| self.drop_checksums(cx, ino, touched(span)))
    }
}

fn after(region: Region) -> Key {
    Key::from_bits(region.0.bits() + 1)
}
