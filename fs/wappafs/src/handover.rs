//! Upgrades. The store carries nearly everything.

use serde::{Deserialize, Serialize};
use wappa::{Failure, Handover, Mount, Start, State, Takeover};
use wappa_store::Store;

use crate::WappaFs;
use crate::extents::Overwrite;
use crate::format::SCHEMA;
use crate::numbers::Numbers;

#[derive(Serialize, Deserialize)]
struct Saved {
    overwrite: Overwrite,
    next_number: (u64, u32),
    owes_sweep: bool,
    has_resumed: bool,
}

impl State for Saved {
    const NAME: &str = SCHEMA.name;
    /// This also counts changes to the items in the scratch tree.
    const VERSION: u32 = 1;
}

impl WappaFs {
    pub(crate) fn save(&self, handover: &mut Handover) -> Result<(), Failure> {
        handover.put(&Saved {
            overwrite: *self.overwrite,
            next_number: self.numbers.next(),
            owes_sweep: *self.owes_sweep.lock(),
            has_resumed: *self.has_resumed,
        })?;
        self.store.hand_over(handover)
    }

    pub(crate) fn restore(mount: &Mount, takeover: &Takeover) -> Result<WappaFs, Failure> {
        let saved: Saved = takeover.get()?;
        let store = Store::take_over(mount, &SCHEMA, takeover)?;
        let start = if saved.has_resumed { Start::Resuming } else { Start::Mounting };
        let fs = WappaFs::new(store, Numbers::from(saved.next_number), saved.overwrite, start);
        *fs.owes_sweep.lock() = saved.owes_sweep;
        Ok(fs)
    }
}
