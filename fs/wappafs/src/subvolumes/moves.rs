//! Making a list of renames as one, while nothing else changes and no name is looked up.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use wappa::{Context, Errno, Move, Moves, Rename, RenameMode, Result};
use wappa_store::{Group, Need};

use crate::volume::Volume;

impl Volume {
    /// Serves `move_all`.
    #[inline(never)]
    pub(crate) fn move_names(&self, cx: &Context, moves: Moves) -> Result<()> {
        self.check_can_share()?;
        let (cx, subvolumes, mut list) = (&cx.carrying(&[]), &self.subvolumes, Vec::new());
        for next in moves.iter() {
            list.try_reserve(1)?;
            list.push(next?);
        }
        let announce = || {
            let places = list.iter().flat_map(|it| [it.from, it.to]);
            places.for_each(|(dir, name)| subvolumes.announce(dir, name));
        };
        let outcome = {
            let (_gate, _sweeper) = (subvolumes.gate.write(), self.sweeper.lock());
            subvolumes.is_building.store(true, Relaxed);
            subvolumes.is_moving.store(true, SeqCst);
            // From here on the host finds neither an old name in its cache nor a new one too early.
            announce();
            let outcome = self.store.atomically(|group| self.move_or_undo(cx, group, &list));
            subvolumes.is_moving.store(false, SeqCst);
            subvolumes.is_building.store(false, Relaxed);
            outcome
        };
        announce();
        outcome?
    }

    /// Waits for a list of renames that is under way.
    #[inline]
    pub(crate) fn await_moves(&self) {
        if self.subvolumes.is_moving.load(SeqCst) {
            drop(self.subvolumes.gate.read());
        }
    }

    /// The outer result is that of the undoing.
    fn move_or_undo(&self, cx: &Context, group: &Group, list: &[Move]) -> Result<Result<()>> {
        for (index, next) in list.iter().enumerate() {
            if let Err(errno) = self.move_one(cx, group, next, Need::Rearrangement) {
                for &Move { ino, from, to } in list[..index].iter().rev() {
                    self.move_one(cx, group, &Move { ino, from: to, to: from }, Need::Removal)?;
                }
                return Ok(Err(errno));
            }
        }
        Ok(Ok(()))
    }

    #[inline(never)]
    fn move_one(&self, cx: &Context, group: &Group, it: &Move, need: Need) -> Result<()> {
        let mut rename = Rename::new(it.from.0, it.from.1, it.to.0, it.to.1);
        rename.mode = RenameMode::NoReplace;
        self.check_changeable(rename.from_dir).and(self.check_changeable(rename.to_dir))?;
        if self.find(rename.from_dir, rename.from)?.taken()?.1.ino != it.ino {
            return Err(Errno::EAGAIN);
        }
        self.move_name(cx, &rename, |transaction| {
            transaction.set_need(need);
            group.apply(transaction)
        })
    }
}
