//! Turning one transaction's shares and releases into changes of the counts.

use alloc::{collections::BTreeMap, vec::Vec};

use wappa::{Errno, Result};

use super::items::{Count, SharesObject, between};
use crate::{Run, Transaction};

/// The counts that a transaction touches, by their last blocks.
#[derive(Default)]
pub(super) struct Recount {
    pub stored: BTreeMap<u64, Count>,
    /// The blocks that are left with one owner.
    pub unshared: Vec<Run>,
}

impl Recount {
    /// Puts the changes into `transaction`. `stored` has every count that overlaps the runs.
    pub fn plan(
        &mut self,
        object: SharesObject,
        transaction: &mut Transaction,
        shared: &[Run],
        released: &[Run],
    ) -> Result<()> {
        let mut counts = self.stored.clone();
        let changes = shared.iter().map(|run| (run, 1)).chain(released.iter().map(|run| (run, -1)));
        for (&run, change) in changes {
            for (part, _) in Count::split(&counts, run).collect::<Vec<_>>() {
                match take(&mut counts, part).checked_add_signed(change).ok_or(Errno::EMLINK)? {
                    0 => transaction.release(part),
                    1 => self.unshared.push(part),
                    owners => _ = counts.insert(part.end() - 1, Count { run: part, owners }),
                }
            }
        }
        for (_, &old) in self.stored.iter().filter(|(last, _)| !counts.contains_key(last)) {
            object.delete_count(transaction, old);
        }
        for (_, &new) in counts.iter().filter(|(last, new)| self.stored.get(last) != Some(new)) {
            object.put_count(transaction, new);
        }
        Ok(())
    }
}

/// Cuts `part` out of the one count that holds it, if any does, and returns its number of owners.
fn take(counts: &mut BTreeMap<u64, Count>, part: Run) -> u32 {
    let holder = counts.range(part.start..).next().map(|(_, count)| *count);
    let Some(Count { run, owners }) = holder.filter(|it| it.run.start <= part.start) else {
        return 1;
    };
    counts.remove(&(run.end() - 1));
    let rests = [between(run.start, part.start), between(part.end(), run.end())];
    counts.extend(rests.into_iter().flatten().map(|run| (run.end() - 1, Count { run, owners })));
    owners
}
