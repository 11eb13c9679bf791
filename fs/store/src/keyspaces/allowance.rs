//! The room that is set aside for unsharing, so that a deletion or a write that was accepted never
//! lacks it.
//!
//! A copy gives both keyspaces an *allowance* of one block for each of their nodes, and each node that
//! is unshared uses one up. Growth leaves the allowances of all writable keyspaces free. Keyspaces that
//! descend from one another are a *family*, whose last member shares nothing and loses its allowance.
//!
//! Keyspace zero always keeps its item. Where that is missing, as after a salvage, the allowances are
//! counted anew.

use alloc::vec::Vec;
use core::ops::ControlFlow::{Break, Continue};

use serde::{Deserialize, Serialize};
use wappa::{Context, Failure, Handover, Result, State, Takeover};

use crate::engine::Engine;
use crate::shares::{Allowance, Item, SharesObject, malformed};
use crate::tree::{MAX_CHILDREN, Step};
use crate::{Key, Keyspace, Need, Transaction, Tree};

/// A copy reads at most so many of the lowest branches, and takes the other absent ones to be full.
const MAX_COUNTED_BRANCHES: u32 = 8;
/// The family of all keyspaces whose allowances were counted anew.
const UNKNOWN_FAMILY: u64 = u64::MAX;
const FIRST: Keyspace = Keyspace::of(0);

#[derive(Serialize, Deserialize)]
struct Saved {
    allowances: u64,
}

impl State for Saved {
    const NAME: &str = "wappa-store-allowances";
    const VERSION: u32 = 1;
}

impl Engine {
    /// Comes before a copy, which fails here if there is no room for its allowances. The caller holds
    /// the lock of the counts, as for all changes of allowances.
    #[inline(never)]
    pub(super) fn grant_allowances(
        &self,
        cx: &Context,
        from: Keyspace,
        to: Keyspace,
    ) -> Result<()> {
        let old = self.allowance(from)?.filter(|old| old.family != 0);
        let nodes = match old {
            Some(old) if self.shares.is_read_only(from) => old.nodes,
            _ => self.count_nodes(from, false)?,
        };
        let new = Allowance { family: old.map_or(to.first_object() + 1, |it| it.family), nodes };
        self.set_allowances(Some(cx), Need::Growth, &[(from, new), (to, new)])
    }

    /// Comes after an erasure.
    #[inline(never)]
    pub(super) fn end_allowance(&self, cx: &Context, erased: Keyspace) -> Result<()> {
        let Some(own) = self.allowance(erased)? else { return Ok(()) };
        let (mut relatives, mut last) = (0, erased);
        self.for_each_allowance(&mut |keyspace, other| {
            if other.family == own.family && keyspace != erased {
                (relatives, last) = (relatives + 1, keyspace);
            }
        })?;
        let ended = [erased, last].map(|keyspace| (keyspace, Allowance::default()));
        self.set_allowances(Some(cx), Need::Removal, &ended[..if relatives == 1 { 2 } else { 1 }])
    }

    /// Makes the transaction take one node from the keyspace's allowance, and returns whether it does.
    #[inline(never)]
    pub(super) fn use_allowance(
        &self,
        transaction: &mut Transaction,
        own: Keyspace,
    ) -> Result<bool> {
        let old = self.allowance(own)?.filter(|it| it.nodes > 0 && !self.shares.is_read_only(own));
        let Some((object, old)) = self.shares_object().zip(old) else { return Ok(false) };
        object.put_allowance(transaction, own, Allowance { nodes: old.nodes - 1, ..old });
        Ok(true)
    }

    /// Tells the free space of the allowances. It comes before the first transaction of a mount.
    #[inline(never)]
    pub fn load_allowances(&self, cx: &Context) -> Result<()> {
        let Some(object) = self.shares_object() else { return Ok(()) };
        let _unchanged = self.shares.lock();
        let mut has_anchor = false;
        self.get(Tree::Durable, object.marker(), &mut |_| has_anchor = true)?;
        if has_anchor {
            self.count_missing_allowances(cx)?;
        }
        let mut sum = 0;
        self.for_each_allowance(&mut |keyspace, it| sum += self.blocks_for(keyspace, it))?;
        self.space.lock().allowances = sum;
        Ok(())
    }

    pub fn hand_allowances_over(&self, handover: &mut Handover) -> Result<(), Failure> {
        let allowances = self.space.lock().allowances;
        if allowances == 0 { Ok(()) } else { handover.offer(&Saved { allowances }) }
    }

    pub fn take_allowances_over(&self, takeover: &Takeover) -> Result<(), Failure> {
        if takeover.has::<Saved>() {
            self.space.lock().allowances = takeover.get::<Saved>()?.allowances;
        }
        Ok(())
    }

    /// Gives each keyspace that has marked nodes an allowance for those, unless that was done before.
    #[inline(never)]
    pub(super) fn count_missing_allowances(&self, cx: &Context) -> Result<()> {
        let (Some(object), None) = (self.shares_object(), self.allowance(FIRST)?) else {
            return Ok(());
        };
        let (mut found, mut next) = (Vec::new(), Some(FIRST));
        while let Some(keyspace) = next {
            let nodes = self.count_nodes(keyspace, true)?;
            let family = if nodes > 0 { UNKNOWN_FAMILY } else { 0 };
            found.try_reserve(1)?;
            found.push((keyspace, Allowance { family, nodes }));
            next = self.keyspace_after(object, keyspace)?;
        }
        // Keyspace zero comes last, since its item says that this is done.
        let mut wanted = found.iter().rev().filter(|it| it.1.nodes > 0 || it.0 == FIRST);
        wanted.try_for_each(|&it| self.set_allowances(Some(cx), Need::Removal, &[it]))
    }

    /// The next one that has an item, and can be copied.
    fn keyspace_after(&self, object: SharesObject, last: Keyspace) -> Result<Option<Keyspace>> {
        let mut next = None;
        self.scan(Tree::Durable, last.keys().end..=Key::MAX, &mut |key, _| {
            next = Some(Keyspace::of(key.object()));
            Break(())
        })?;
        Ok(next.filter(|next| next.keys().end < object.marker()))
    }

    fn allowance(&self, keyspace: Keyspace) -> Result<Option<Allowance>> {
        let Some(object) = self.shares_object() else { return Ok(None) };
        let (key, mut found) = (object.allowance_key(keyspace), None);
        self.get(Tree::Durable, key, &mut |value| found = Some(Allowance::decode(value)))?;
        found.map(|it| it.ok_or_else(|| malformed(key))).transpose()
    }

    fn for_each_allowance(&self, visit: &mut dyn FnMut(Keyspace, Allowance)) -> Result<()> {
        let (Some(object), mut bad_key) = (self.shares_object(), None) else { return Ok(()) };
        self.scan(Tree::Durable, object.allowances(), &mut |key, value| {
            let Some(Item::Allowance(keyspace, it)) = Item::decode(self.layout(), key, value)
            else {
                bad_key = Some(key);
                return Break(());
            };
            visit(keyspace, it);
            Continue(())
        })?;
        bad_key.map_or(Ok(()), |key| Err(malformed(key)))
    }

    /// The new allowances count already against the transaction that stores them.
    fn set_allowances(
        &self,
        cx: Option<&Context>,
        need: Need,
        changes: &[(Keyspace, Allowance)],
    ) -> Result<()> {
        let Some(object) = self.shares_object() else { return Ok(()) };
        let (mut transaction, before) =
            (Transaction::unlogged(need, None), self.space.lock().allowances);
        let mut after = before;
        for &(keyspace, new) in changes {
            let old = self.allowance(keyspace)?.unwrap_or_default();
            after = after.saturating_sub(self.blocks_for(keyspace, old));
            after += self.blocks_for(keyspace, new);
            match new.family {
                0 if keyspace != FIRST => {
                    transaction.delete(Tree::Durable, object.allowance_key(keyspace));
                }
                _ => object.put_allowance(&mut transaction, keyspace, new),
            }
        }
        self.space.lock().allowances = after.max(before);
        let check = || {
            self.reclaiming(|| self.all_space(&self.pages.shared()).reserve(1, 0, need)).map(drop)
        };
        let outcome = if after > before && need == Need::Growth { check() } else { Ok(()) };
        let outcome = outcome.and_then(|()| self.apply_edits(cx, &transaction));
        self.space.lock().allowances = if outcome.is_ok() { after } else { before };
        outcome.map(drop)
    }

    fn blocks_for(&self, keyspace: Keyspace, allowance: Allowance) -> u64 {
        if self.shares.is_read_only(keyspace) { 0 } else { allowance.nodes }
    }

    /// At most how many nodes the keyspace has, or else how many marked ones.
    #[inline(never)]
    fn count_nodes(&self, own: Keyspace, only_marked: bool) -> Result<u64> {
        let (keys, mut next, mut nodes, mut loaded) = (own.keys(), own.keys().start, 0, 0);
        while next < keys.end {
            let step = self.reach(next, |step| step.level <= 1)?;
            let counts_all = !only_marked || step.keyspace == Some(own);
            let is_inside = step.bounds.keyspace() == Some(own);
            loaded += u32::from(step.child.resident().is_none());
            let is_skipped = step.child.resident().is_none() && loaded > MAX_COUNTED_BRANCHES;
            let leaves = match step {
                Step { level: 0, .. } => 0,
                _ if counts_all && is_skipped => MAX_CHILDREN,
                _ => self.with_node(next, 1, |branch| {
                    let counts = |&index: &usize| {
                        let bounds = step.bounds.of_child(branch, index);
                        let overlaps =
                            bounds.low < keys.end && bounds.high.is_none_or(|it| keys.start < it);
                        counts_all && overlaps || branch.child(index).keyspace() == Some(own)
                    };
                    match counts_all && is_inside {
                        true => branch.children(),
                        false => (0..branch.children()).filter(counts).count(),
                    }
                })?,
            };
            // Two more pay for the branch, and for its part of those above it.
            nodes += if leaves > 0 { leaves as u64 + 2 } else { 0 };
            next = own.bound(step.bounds.high, own);
        }
        Ok(nodes)
    }
}
