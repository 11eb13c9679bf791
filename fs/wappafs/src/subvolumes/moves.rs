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
        let mut made = 0;
        let outcome = {
            let (_gate, _sweeper) = (subvolumes.gate.write(), self.sweeper.lock());
            subvolumes.is_building.store(true, Relaxed);
            subvolumes.moves.fetch_add(1, SeqCst);
            let outcome =
                self.store.atomically(|group| self.move_or_undo(cx, group, &list, &mut made));
            subvolumes.moves.fetch_add(1, SeqCst);
            subvolumes.is_building.store(false, Relaxed);
            outcome
        };
        // A lookup that was answered before the moves may have filled the host's cache since.
        list[..made].iter().for_each(|it| self.announce_move(it));
        outcome?
    }

    fn announce_move(&self, it: &Move) {
        [it.from, it.to].into_iter().for_each(|(dir, name)| self.subvolumes.announce(dir, name));
    }

    /// Waits for a list of moves that is under way, and returns what `has_moved_since` takes.
    #[inline]
    pub(crate) fn await_moves(&self) -> u64 {
        let count = self.subvolumes.moves.load(SeqCst);
        if count.is_multiple_of(2) {
            return count;
        }
        let _gate = self.subvolumes.gate.read();
        self.subvolumes.moves.load(SeqCst)
    }

    #[inline]
    pub(crate) fn has_moved_since(&self, count: u64) -> bool {
        self.subvolumes.moves.load(SeqCst) != count
    }

    /// The outer result is that of the undoing.
    fn move_or_undo(
        &self,
        cx: &Context,
        group: &Group,
        list: &[Move],
        made: &mut usize,
    ) -> Result<Result<()>> {
        for next in list {
            if let Err(errno) = self.move_one(cx, group, next, Need::Rearrangement) {
                for &Move { ino, from, to } in list[..*made].iter().rev() {
                    self.move_one(cx, group, &Move { ino, from: to, to: from }, Need::Removal)?;
                }
                return Ok(Err(errno));
            }
            *made += 1;
            // Lookups wait, so the host shows no old name beside a new one.
            self.announce_move(next);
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
