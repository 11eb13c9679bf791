//! Upgrades. The store carries nearly everything.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use wappa::{Failure, Handover, Mount, Start, State, Takeover};
use wappa_store::Store;

use crate::extents::Overwrite;
use crate::format::SCHEMA;
use crate::numbers::Numbers;
use crate::overwrites::Intent;
use crate::volume::Volume;

#[derive(Serialize, Deserialize)]
struct Saved {
    overwrite: Overwrite,
    next_number: (u64, u32),
    needs_sweep: bool,
    has_resumed: bool,
}

impl State for Saved {
    const NAME: &str = SCHEMA.name;
    /// This also counts changes to the items in the scratch tree.
    const VERSION: u32 = 1;
}

/// Is there only while work is under way that the first release knows nothing of. That release can
/// take over at any other time.
#[derive(Serialize, Deserialize)]
struct Unfinished {
    may_have_excess: bool,
}

impl State for Unfinished {
    const NAME: &str = "wappafs-unfinished";
    /// This also counts changes to the leases.
    const VERSION: u32 = 1;
}

/// Is there if the volume has checksums.
#[derive(Serialize, Deserialize)]
struct Checked {
    is_sweeper_paused: bool,
    checksum_errors: u64,
    intents: Vec<(u128, Intent)>,
}

impl State for Checked {
    const NAME: &str = "wappafs-checksums";
    const VERSION: u32 = 1;
}

impl Volume {
    pub(crate) fn save(&self, handover: &mut Handover) -> Result<(), Failure> {
        handover.put(&Saved {
            overwrite: *self.overwrite,
            next_number: self.numbers.next(),
            needs_sweep: *self.needs_sweep.lock(),
            has_resumed: *self.has_resumed,
        })?;
        let may_have_excess = self.may_have_excess.load(Relaxed);
        if may_have_excess || self.has_leases()? {
            handover.put(&Unfinished { may_have_excess })?;
        }
        if self.has_checksums() {
            let checksum_errors = self.checksum_errors.load(Relaxed);
            handover.put(&Checked {
                is_sweeper_paused: self.sweeper.is_paused(),
                checksum_errors,
                intents: self.intents.save(),
            })?;
        }
        self.store.hand_over(handover)
    }

    pub(crate) fn restore(mount: &Mount, takeover: &Takeover) -> Result<Arc<Volume>, Failure> {
        let saved: Saved = takeover.get()?;
        let store = Store::take_over(mount, &SCHEMA, takeover)?;
        let start = if saved.has_resumed { Start::Resuming } else { Start::Mounting };
        let numbers = Numbers::from(saved.next_number);
        let fs = Volume::new(mount, store, numbers, saved.overwrite, start)?;
        if takeover.has::<Unfinished>() {
            fs.may_have_excess.store(takeover.get::<Unfinished>()?.may_have_excess, Relaxed);
        }
        if takeover.has::<Checked>() {
            let Checked { is_sweeper_paused, checksum_errors, intents } = takeover.get()?;
            fs.intents.restore(intents);
            fs.checksum_errors.store(checksum_errors, Relaxed);
            if is_sweeper_paused {
                fs.sweeper.pause();
            }
        }
        *fs.needs_sweep.lock() = saved.needs_sweep;
        Ok(fs)
    }
}
