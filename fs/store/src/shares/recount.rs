//! Turning a transaction's shares and releases into changes of the counts.
//!
//! One run may span thousands of counts, and a step must be short and work on a full volume. So the
//! rest of a release is *deferred*: an item stands for the owner until a later step counts it off.
//! Shares are counted ahead in the same way, as deferred releases which the transaction then cancels.

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use wappa::{Context, Errno, Result};

use super::items::{Count, Item, SharesObject, between};
use super::{Unshared, malformed};
use crate::engine::Engine;
use crate::{Need, Run, Transaction, Tree};

/// How many counts the releases of one step change. Each may lie in a leaf of its own.
const MAX_RELEASED_COUNTS: usize = 24;
/// The same for its shares.
const MAX_SHARED_COUNTS: usize = 128;

impl Engine {
    /// Applies the transaction with the counts that it changes, unless
    /// [`apply_edits`](Self::apply_edits) declines. Returns whether it has deferred a release.
    #[inline(never)]
    pub fn recount(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
        asked: &Transaction,
    ) -> Result<Option<bool>> {
        let (mut shared, mut ahead) = (asked.shares().collect(), 0..0);
        let outcome = self
            .share_ahead(cx, unshared, asked.need, &mut shared, &mut ahead)
            .and_then(|()| self.recount_rest(cx, unshared, asked, &shared, ahead.clone()));
        if !ahead.is_empty() && !matches!(outcome, Ok(Some(_))) {
            while self.release_first(cx, unshared) == Ok(true) {}
        }
        outcome
    }

    /// Counts the first deferred release, and returns whether there was one.
    #[inline(never)]
    pub(super) fn release_first(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
    ) -> Result<bool> {
        let Some(object) = self.shares_object() else { return Ok(false) };
        let Some((key, item)) = self.first_item(object.deferred())? else { return Ok(false) };
        let Item::Deferred(run) = item else { return Err(malformed(key)) };
        let mut transaction = Transaction::unlogged(Need::Removal, None);
        transaction.delete(Tree::Durable, key);
        transaction.release(run);
        self.recount_rest(cx, unshared, &transaction, &[], 0..0).map(|_| true)
    }

    /// Counts the start of `shared` until the rest fits in one step. `ahead` gets the indices of the
    /// deferred releases that make up for that.
    #[inline(never)]
    fn share_ahead(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
        need: Need,
        shared: &mut Vec<Run>,
        ahead: &mut Range<u64>,
    ) -> Result<()> {
        let object = self.shares_object().ok_or(Errno::EOPNOTSUPP)?;
        loop {
            let mut recount = Recount::default();
            let [now, later] = self.load_counts(object, shared, MAX_SHARED_COUNTS, &mut recount)?;
            if later.is_empty() {
                return Ok(());
            }
            let mut transaction = Transaction::unlogged(need, None);
            recount.plan(object, &mut transaction, &now, &[])?;
            let indices = self.defer(object, &mut transaction, &now)?;
            self.apply_recounted(cx, unshared, &mut transaction, &recount)?;
            *ahead = if ahead.is_empty() { indices } else { ahead.start..indices.end };
            *shared = later;
        }
    }

    #[inline(never)]
    fn recount_rest(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
        asked: &Transaction,
        shared: &[Run],
        ahead: Range<u64>,
    ) -> Result<Option<bool>> {
        let object = self.shares_object().ok_or(Errno::EOPNOTSUPP)?;
        let (mut transaction, mut recount) = (asked.without_owner_changes(), Recount::default());
        self.load_counts(object, shared, usize::MAX, &mut recount)?;
        let (releases, most) = (asked.releases().collect::<Vec<_>>(), MAX_RELEASED_COUNTS);
        let [now, later] = self.load_counts(object, &releases, most, &mut recount)?;
        recount.plan(object, &mut transaction, shared, &now)?;
        ahead.for_each(|index| transaction.delete(Tree::Durable, object.deferred_key(index)));
        self.defer(object, &mut transaction, &later)?;
        let is_applied = self.apply_recounted(cx, unshared, &mut transaction, &recount)?;
        Ok(is_applied.then_some(!later.is_empty()))
    }

    fn apply_recounted(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
        transaction: &mut Transaction,
        recount: &Recount,
    ) -> Result<bool> {
        let is_first = recount.has_changes && !self.shares.has_marked.load(Relaxed);
        if let Some(object) = self.shares_object().filter(|_| is_first) {
            transaction.put(Tree::Scratch, object.marker(), &[]);
        }
        if !self.apply_edits(cx, transaction)? {
            return Ok(false);
        }
        if is_first {
            self.shares.has_marked.store(true, Relaxed);
            self.shares.is_in_use.store(true, SeqCst);
        }
        if !recount.unshared.is_empty() && cx.is_some() {
            unshared.add(&recount.unshared, self.sequence().get(), self.durable.load(SeqCst));
        }
        Ok(true)
    }

    /// Loads up to `more` of the counts that overlap `runs`. Returns the parts of those for which that
    /// is all of them, and the other parts.
    #[inline(never)]
    fn load_counts(
        &self,
        object: SharesObject,
        runs: &[Run],
        more: usize,
        recount: &mut Recount,
    ) -> Result<[Vec<Run>; 2]> {
        let (most, mut now, mut later) =
            (more.saturating_add(recount.stored.len()), Vec::new(), Vec::new());
        for run in runs {
            let mut end = Ok(run.end());
            self.scan(Tree::Durable, object.counts_from(run.start), &mut |key, value| {
                match Item::decode(self.layout(), key, value) {
                    Some(Item::Count(count)) if count.run.start >= run.end() => {}
                    Some(Item::Count(count)) if recount.stored.len() >= most => {
                        end = Ok(count.run.start.max(run.start));
                    }
                    Some(Item::Count(count)) => {
                        recount.stored.insert(count.last(), count);
                        return Continue(());
                    }
                    _ => end = Err(key),
                }
                Break(())
            })?;
            let end = end.map_err(malformed)?;
            now.extend(between(run.start, end));
            later.extend(between(end, run.end()));
        }
        Ok([now, later])
    }

    /// Puts deferred releases after those that there are, and returns their indices.
    fn defer(
        &self,
        object: SharesObject,
        transaction: &mut Transaction,
        runs: &[Run],
    ) -> Result<Range<u64>> {
        let mut next = 0;
        if !runs.is_empty() {
            self.scan(Tree::Durable, object.deferred(), &mut |key, _| {
                next = key.index() + 1;
                Continue(())
            })?;
        }
        (next..).zip(runs).for_each(|(index, &run)| object.put_deferred(transaction, index, run));
        Ok(next..next + runs.len() as u64)
    }
}

/// The counts that a transaction touches, by their last blocks.
#[derive(Default)]
struct Recount {
    stored: BTreeMap<u64, Count>,
    /// The blocks that are left with one owner.
    unshared: Vec<Run>,
    has_changes: bool,
}

impl Recount {
    /// Puts the changes into `transaction`. `stored` has every count that overlaps the runs.
    fn plan(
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
        self.has_changes = counts != self.stored;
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
