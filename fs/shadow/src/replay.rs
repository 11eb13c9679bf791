//! Catching up with the backlog, and checking each call in it by making it again.
//!
//! A call is tried on the state that it found, with the numbers and blocks that it chose. If the
//! trial's changes differ, they may take the place of the recorded ones. The later calls are then
//! tried on the corrected state, and so are corrected too where they have carried the mistake on.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{format, string::String, vec, vec::Vec};
use core::{fmt::Debug, mem};

use wappa::op::{Message, Op, Record, Reply};
use wappa::{Backlog, CompletedCall, Context, Errno, FileSystem, Ino, Result, Span};

use crate::Shadow;
use crate::change::{FIRST_PRIVATE_KEY, Key, Run, Transaction, inserted, split};
use crate::checksums::{CHECKSUMS, FIRST_INTENT};
use crate::inode::{INODE, Inode, orphan_key};
use crate::{space::Placer, subvolumes::SUBVOLUME};

/// What the volume is after [`Shadow::catch_up`].
#[derive(Clone, Copy, PartialEq)]
pub enum CatchUp {
    AsRecorded,
    Corrected,
    /// It is of no use: a change that cannot be corrected was built on one that has been.
    Mixed,
}

/// How a call differs from its trial.
struct Finding {
    text: String,
    /// What it should have changed, if that can still take the place of what it did.
    correction: Option<Transaction>,
}

/// Whether a call's arguments decide the item. The backlog has no data, and so no checksums.
fn is_judged(key: Key) -> bool {
    (orphan_key(Ino(0))..FIRST_INTENT).contains(&key)
        && !matches!(split(key).1, CHECKSUMS | SUBVOLUME)
}

fn judged_keys(transaction: &Transaction) -> impl Iterator<Item = Key> {
    transaction.items.keys().copied().filter(|&key| is_judged(key))
}

fn inodes(transaction: &Transaction) -> impl Iterator<Item = Ino> {
    judged_keys(transaction).map(|key| split(key).0).filter(|ino| ino.0 != 0)
}

fn is_replayed(op: &Op) -> bool {
    use Op::*;
    matches!(op, Mknod { .. } | Mkdir { .. } | Symlink { .. } | Create { .. } | Tmpfile { .. })
        || matches!(op, Link { .. } | Unlink { .. } | Rmdir { .. } | Rename(_) | Forget { .. })
        || matches!(op, Setattr { .. } | Setxattr { .. } | Removexattr { .. })
        || matches!(op, Fallocate { .. } | Written { .. })
}

#[inline(never)]
fn change(backlog: &Backlog, index: usize) -> Result<Transaction> {
    let bytes = backlog.changes.get(index).ok_or_else(|| violated!("change {index} is missing"))?;
    Transaction::decode(bytes)
}

/// A call's changes as one, unless another call changed its inodes after `start`, while it was
/// under way. Then it did not work on any one state.
#[inline(never)]
fn undisturbed(backlog: &Backlog, call: &CompletedCall, start: usize) -> Option<Transaction> {
    let (mut own, mut others) = (Transaction::default(), BTreeSet::new());
    for index in start..=*call.changes.last()? {
        let change = change(backlog, index).ok()?;
        match call.changes.binary_search(&index) {
            Ok(_) => own.append(change),
            Err(_) => others.extend(inodes(&change)),
        }
    }
    let is_disturbed = inodes(&own).any(|ino| others.contains(&ino));
    (!is_disturbed).then_some(own)
}

impl Shadow {
    pub(crate) fn catch_up(
        &self,
        cx: &Context,
        backlog: &Backlog,
        may_correct: bool,
    ) -> Result<CatchUp> {
        let touches_inode =
            |&index: &usize| change(backlog, index).is_ok_and(|it| inodes(&it).next().is_some());
        let start = |call: &CompletedCall| call.changes.iter().copied().find(touches_inode);
        let calls: BTreeMap<_, _> = inserted(backlog.calls.iter().map(|call| (start(call), call)));
        // The changes of the calls that are right or corrected, and those of the latter.
        let (mut checked, mut replaced) = (BTreeSet::<usize>::new(), BTreeSet::<usize>::new());
        let (mut corrected_inodes, mut outcome) = (BTreeSet::new(), CatchUp::AsRecorded);
        for index in 0..backlog.changes.len() {
            // A call that cannot be judged is passed over, so that the mount is still served.
            if let Some(call) = calls.get(&Some(index))
                && let Ok(record) = Record::decode(&call.record)
                && record.result.is_ok()
                && is_replayed(&record.op)
                && let Some(own) = undisturbed(backlog, call, index)
                && let Ok(finding) = self.judge(cx, record.clone(), &own)
            {
                let steps = call.changes.iter().filter(|&&it| it >= index);
                if let Some(Finding { text, correction }) = finding {
                    self.journal.dispute(&format!("{}: {text}", brief(&record.op)));
                    if let Some(correction) = correction.filter(|_| may_correct) {
                        corrected_inodes.extend(inodes(&own).chain(inodes(&correction)));
                        checked.extend(steps.clone());
                        replaced.extend(steps);
                        self.state.lock().volume.apply(correction);
                        if outcome == CatchUp::AsRecorded {
                            outcome = CatchUp::Corrected;
                        }
                    }
                } else if outcome != CatchUp::AsRecorded {
                    checked.extend(steps);
                }
            }
            let mut change = change(backlog, index)?;
            if replaced.contains(&index) {
                change.items.retain(|&key, _| !is_judged(key));
                (change.claims, change.releases) = Default::default();
            } else if !checked.contains(&index)
                && inodes(&change).any(|ino| corrected_inodes.contains(&ino))
            {
                outcome = CatchUp::Mixed;
            }
            self.state.lock().volume.apply(change);
        }
        Ok(outcome)
    }

    /// The first thing in which a call differs from its trial. It fails if it cannot tell.
    #[inline(never)]
    fn judge(
        &self,
        cx: &Context,
        mut record: Record,
        own: &Transaction,
    ) -> Result<Option<Finding>> {
        // Which blocks move or become free then depends on counts that the shadow does not read.
        let may_share = self.view(cx, |draft| draft.may_share())?;
        if may_share && matches!(record.op, Op::Written { .. } | Op::Fallocate { .. }) {
            return Err(Errno::EOPNOTSUPP);
        }
        let before = |key| self.view(cx, |draft| draft.get(key));
        // A layer may have chosen numbers too, so the new inode is taken from the changes.
        for (&key, value) in own.items.range(..FIRST_PRIVATE_KEY) {
            if let (ino, INODE, _) = split(key)
                && let Some(inode) = value.as_ref().and_then(|value| Inode::decode(ino, value))
                && before(key)?.is_none()
            {
                record.context.chosen = vec![ino.0, inode.attr.generation.into()];
            }
        }
        let (mut result, mut trial) = self.repeat_call(&record, own);
        if let (Ok(Reply::Attr(ours)), Ok(Reply::Attr(theirs))) = (&mut result, &record.result) {
            // wappafs also counts the blocks that are on their way.
            ours.allocated = ours.allocated.max(theirs.allocated);
        }
        let mut text = None;
        for key in judged_keys(own).chain(judged_keys(&trial)) {
            let after =
                |it: &Transaction| it.items.get(&key).cloned().map_or_else(|| before(key), Ok);
            let (theirs, ours) = (after(own)?, after(&trial)?);
            if theirs != ours {
                text = Some(format!("it left {}", contrast_items(key, theirs, ours)));
                break;
            }
        }
        let [theirs, ours] = [own, &trial].map(|it| (joined(&it.claims), joined(&it.releases)));
        if text.is_none() && theirs != ours && !may_share {
            text = Some(format!("it claimed and released {theirs:?}, not {ours:?}"));
        }
        // The caller has heard that it succeeded, and its data lies in the blocks that it claimed.
        let is_replaceable = text.is_some() && result.is_ok() && theirs.0 == ours.0 && !may_share;
        // A correction has no checksums, so the call must have changed all that the trial has.
        let is_checksum = |key: &&Key| **key < FIRST_INTENT && split(**key).1 == CHECKSUMS;
        let is_replaceable = is_replaceable
            && trial.items.keys().filter(is_checksum).all(|key| own.items.contains_key(key));
        if result != record.result {
            text = Some(format!("it returned {}", contrast(&record.result, &result)));
        }
        trial.items.retain(|&key, _| is_judged(key));
        Ok(text.map(|text| Finding { text, correction: is_replaceable.then_some(trial) }))
    }

    fn repeat_call(&self, record: &Record, own: &Transaction) -> (Result<Reply>, Transaction) {
        let recorded = Some(own.claims.iter().cloned().collect());
        let has_moved_data = !own.releases.is_empty();
        self.state.lock().placer = Placer { recorded, has_moved_data, ..Placer::default() };
        let (result, _) = record.context.replay(&drop, |cx| {
            let Op::Written { ino, completion } = record.op else {
                return record.op.apply(self, cx);
            };
            // Placing changes no item, so it is not in the backlog.
            let (mut offset, end) = (completion.span.offset, completion.span.end());
            while offset < end {
                let span = Span::new(offset, end - offset);
                offset = self.allocate(&cx.carrying(&[]), ino, span)?.span.end();
            }
            self.change(cx, |draft| {
                draft.written(ino, &completion)?;
                draft.follow_zeroing(ino, completion.span, &own.items).map(Reply::from)
            })
        });
        (result, mem::take(&mut self.state.lock().trial))
    }
}

/// The same blocks, in the fewest runs.
fn joined(runs: &[Run]) -> Vec<Run> {
    let mut runs = runs.to_vec();
    runs.sort_unstable_by_key(|run| run.start);
    let rows = runs.chunk_by(|a, b| a.end == b.start);
    rows.filter_map(|row| Some(row.first()?.start..row.last()?.end)).collect()
}

fn contrast_items(key: Key, theirs: Option<Vec<u8>>, ours: Option<Vec<u8>>) -> String {
    let (ino, kind, index) = split(key);
    let decode = |value: &Vec<u8>| Inode::decode(ino, value).filter(|_| kind == INODE);
    let difference = match [&theirs, &ours].map(|it| it.as_ref().and_then(decode)) {
        [Some(theirs), Some(ours)] => contrast(&theirs, &ours),
        _ => format!("{}, not {}", brief(&theirs), brief(&ours)),
    };
    format!("item {kind}/{index:#x} of {ino:?} with {difference}")
}

/// The first field in which two values differ.
fn contrast(theirs: &dyn Debug, ours: &dyn Debug) -> String {
    let (theirs, ours) = (format!("{theirs:?}"), format!("{ours:?}"));
    let differing = theirs.split(", ").zip(ours.split(", ")).find(|(a, b)| a != b);
    let (theirs, ours) = differing.unwrap_or((&theirs, &ours));
    format!("{theirs}, not {ours}")
}

fn brief(value: &dyn Debug) -> String {
    format!("{value:?}").chars().take(200).collect()
}
