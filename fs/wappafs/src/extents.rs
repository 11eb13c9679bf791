//! Finding a file's pieces, and giving space to the pending ones. The file's lock is held.

use alloc::vec::Vec;
use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;

use serde::{Deserialize, Serialize};
use wappa::{Context, Ino, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::WappaFs;
use crate::format::{Backing, MAX_FILE_BLOCKS, Piece, damaged, keys_from, kind};
use crate::orphans::STEP_ITEMS;
use crate::spot::{Around, Spot, cut, pending_key, put_pending_blocks};

/// No run is longer, and reserving more would only keep it from others.
const MAX_BORROWED: u64 = 32 << 10;

/// What a write does to blocks that the file has.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Overwrite {
    InPlace,
    /// It goes to new blocks, so that a power cut leaves each block old or new, and never torn.
    /// That holds for preallocated blocks too, which may turn into data at any moment.
    Elsewhere,
}

impl Overwrite {
    /// Whether a write can go straight to `piece`.
    pub fn can_use(self, piece: Piece) -> bool {
        piece.backing.is_placed()
            || self == Overwrite::InPlace && piece.backing.tree() == Tree::Durable
    }
}

impl WappaFs {
    #[inline]
    pub(crate) fn piece(&self, tree: Tree, key: Key, value: &[u8]) -> Option<Piece> {
        let piece = Piece::decode(tree, key, value)?;
        (tree == Tree::Scratch || self.store.holds(piece.run)).then_some(piece)
    }

    pub(crate) fn pending_blocks(&self, ino: Ino) -> Result<u64> {
        let read = |value: &[u8]| value.try_into().map_or(0, u64::from_le_bytes);
        Ok(self.store.get(Tree::Scratch, pending_key(ino), read)?.unwrap_or(0))
    }

    /// For a write in place, or a read, what is pending over an extent is left out.
    #[inline(never)]
    pub(crate) fn spot(&self, ino: Ino, block: u64, overwrite: Overwrite) -> Result<Spot> {
        let (durable, scratch) = Default::default();
        let mut spot = Spot { ino, block, durable, scratch, pending_blocks: 0 };
        if block < MAX_FILE_BLOCKS {
            self.look_around(Tree::Durable, ino, block, &mut spot.durable)?;
        }
        if !spot.durable.at.is_some_and(|piece| overwrite.can_use(piece)) {
            spot.pending_blocks = self.pending_blocks(ino)?;
        }
        if spot.pending_blocks > 0 {
            self.look_around(Tree::Scratch, ino, block, &mut spot.scratch)?;
        }
        Ok(spot)
    }

    /// Cuts `blocks` out of one step's worth of pieces. Returns what went, and whether that is all.
    pub(crate) fn cut_some(
        &self,
        transaction: &mut Transaction,
        tree: Tree,
        ino: Ino,
        blocks: Range<u64>,
    ) -> Result<(Vec<Piece>, bool)> {
        let (mut removed, mut is_all) = (Vec::new(), true);
        self.walk(tree, ino, blocks.start, &mut |piece| {
            if piece.first >= blocks.end || blocks.is_empty() {
                return false;
            }
            is_all = removed.len() < STEP_ITEMS;
            if is_all {
                removed.push(cut(transaction, ino, piece, blocks.clone()));
            }
            is_all
        })?;
        Ok((removed, is_all))
    }

    /// Forgets what is pending in `blocks`. No write is on its way there.
    pub(crate) fn drop_pending(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        let mut pending = self.pending_blocks(ino)?;
        while pending > 0 {
            let mut transaction = Transaction::new(Need::Removal);
            let (removed, is_all) =
                self.cut_some(&mut transaction, Tree::Scratch, ino, blocks.clone())?;
            pending -= removed.iter().map(|piece| piece.blocks()).sum::<u64>();
            put_pending_blocks(&mut transaction, ino, pending);
            self.store.apply(cx, &transaction)?;
            for piece in removed {
                if piece.backing.is_placed() {
                    self.store.unplace(piece.run);
                }
                let shares = if piece.backing == Backing::PlacedAndReserved { 2 } else { 1 };
                self.store.unreserve(shares * piece.blocks());
            }
            if is_all {
                break;
            }
        }
        Ok(())
    }

    /// Reserves for one more write at the spot, up to `end` at most, and returns how many blocks.
    pub(crate) fn promise(&self, cx: &Context, spot: &Spot, end: u64) -> Result<u64> {
        let blocks = self.store.reserve((spot.end(end) - spot.block).min(Piece::MAX_BLOCKS))?;
        let new = spot.scratch.at.map_or(Piece::promise(spot.block, blocks), |placed| Piece {
            backing: Backing::PlacedAndReserved,
            ..placed.within(spot.block..spot.block + blocks)
        });
        self.put_pending(cx, spot, new).inspect_err(|_| self.store.unreserve(blocks))?;
        Ok(blocks)
    }

    /// The spot's target, which is placed first if a write cannot go there yet. That ends at `end`,
    /// except that a promise for a write in place is placed whole, to keep the file in one piece.
    #[inline(never)]
    pub(crate) fn place(
        &self,
        cx: &Context,
        spot: &Spot,
        end: u64,
        overwrite: Overwrite,
    ) -> Result<Piece> {
        let asked = spot.end(end) - spot.block;
        // Blocks that are reserved just for this call, and the most to place.
        let (borrowed, wanted) = match spot.target() {
            Some(piece) if overwrite.can_use(piece) => return Ok(piece),
            Some(piece) if piece.backing == Backing::Reserved => {
                (0, if overwrite == Overwrite::InPlace { piece.blocks() } else { asked })
            }
            _ => {
                let borrowed = self.store.reserve(asked.min(MAX_BORROWED))?;
                (borrowed, borrowed)
            }
        };
        let placed = self.store.place(wanted, spot.goal()).and_then(|run| {
            let new = Piece { first: spot.block, run, backing: Backing::Placed };
            self.put_pending(cx, spot, new).inspect_err(|_| self.store.unplace(run))?;
            Ok(new)
        });
        self.store.unreserve(borrowed.saturating_sub(placed.map_or(0, Piece::blocks)));
        placed
    }

    fn put_pending(&self, cx: &Context, spot: &Spot, new: Piece) -> Result<()> {
        let mut transaction = Transaction::new(Need::Growth);
        spot.put_pending(&mut transaction, new);
        self.store.apply(cx, &transaction)
    }

    pub(crate) fn look_around(
        &self,
        tree: Tree,
        ino: Ino,
        block: u64,
        around: &mut Around,
    ) -> Result<()> {
        self.walk(tree, ino, block.saturating_sub(1), &mut |piece| {
            let place = match piece {
                _ if piece.end() <= block => &mut around.before,
                _ if piece.first <= block => &mut around.at,
                _ => &mut around.after,
            };
            *place = Some(piece);
            around.after.is_none()
        })
    }

    /// Shows `visit` the pieces that end after `block`, for as long as it returns true.
    pub(crate) fn walk(
        &self,
        tree: Tree,
        ino: Ino,
        block: u64,
        visit: &mut dyn FnMut(Piece) -> bool,
    ) -> Result<()> {
        let mut previous_end = 0;
        let bad_key =
            self.store.scan(tree, keys_from(ino.0, kind::EXTENT, block), |key, value| {
                let Some(piece) =
                    self.piece(tree, key, value).filter(|it| it.first >= previous_end)
                else {
                    return Break(Some(key));
                };
                previous_end = piece.end();
                if visit(piece) { Continue(()) } else { Break(None) }
            })?;
        let flaw = "is malformed, or overlaps the one before it";
        bad_key.flatten().map_or(Ok(()), |key| Err(damaged(key, flaw)))
    }
}
