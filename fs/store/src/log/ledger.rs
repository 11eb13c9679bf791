//! Keeps a transaction out of the log if the space map could not take its claims and releases.
//!
//! The map meets them only at the next checkpoint. By then they would be durable, and the volume
//! would need a repair. Between two checkpoints a block is claimed at most once and released at
//! most once, since a released one is not free before the next.

use alloc::collections::BTreeMap;

use wappa::pages::View;
use wappa::{Errno, Result, log};

use crate::engine::Engine;
use crate::transaction::SpaceChange;
use crate::{Run, Transaction, memory};

/// What transactions have claimed and released since the last checkpoint or upgrade.
#[derive(Default)]
pub(crate) struct Ledger {
    claimed: Runs,
    released: Runs,
}

/// The ends of runs by their starts, each with the sum of the two. A stray write must not get a
/// transaction refused.
#[derive(Default)]
struct Runs(BTreeMap<u64, [u64; 2]>);

impl Runs {
    fn overlaps(&self, run: Run) -> bool {
        self.0.range(..run.end()).next_back().is_some_and(|(start, &[end, sum])| {
            memory::verify("the ledger", || start.wrapping_add(end) == sum);
            end > run.first().get()
        })
    }

    fn add(&mut self, run: Run) {
        let (start, end) = (run.first().get(), run.end());
        match self.0.range_mut(..start).next_back() {
            Some((_, before)) if before[0] == start => {
                *before = before.map(|it| it.wrapping_add(end - start))
            }
            _ => _ = self.0.insert(start, [end, start + end]),
        }
    }
}

impl Engine {
    /// # Panics
    ///
    /// If a block is claimed twice, which takes a bug. Damaged items can cause a wrong release.
    #[inline(never)]
    pub fn check_space_changes(&self, view: &View, transaction: &Transaction) -> Result<()> {
        let ledger = self.ledger.lock();
        for change in transaction.claims_and_releases() {
            let run @ Run { start, len } = change.run();
            if matches!(change, SpaceChange::Claim(_)) {
                assert!(!ledger.claimed.overlaps(run), "{len} blocks at {start} are claimed twice");
            } else if ledger.released.overlaps(run) || self.space.lock().has_free_in(view, run) {
                log::error!(
                    "some of {len} blocks at {start} are freed twice; unmount and run fsck"
                );
                return Err(Errno::EUCLEAN);
            }
        }
        Ok(())
    }

    /// For a transaction that has passed that check, with `pending` locked since.
    #[inline(never)]
    pub fn note_space_changes(&self, transaction: &Transaction) {
        let mut ledger = self.ledger.lock();
        for change in transaction.claims_and_releases() {
            match change {
                SpaceChange::Claim(run) => ledger.claimed.add(run),
                SpaceChange::Release(run) => ledger.released.add(run),
            }
        }
    }
}
