//! Reading file data in order to check it.

use alloc::{format, string::String, vec};
use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;

use wappa::{Checksum, Context, Errno, Ino, Result, Scrubbed, Span};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{BLOCK_BYTES, Backing, Checksums, MAX_INO, Region, SubvolumeId, kind};
use crate::volume::Volume;

/// How much is read at a time: the largest allocation that cannot fail in the kernel. It divides
/// the blocks of an item of checksums.
const READ_BLOCKS: u64 = 32;
/// One step of a scrub makes about this many reads.
const STEP_READS: usize = 64;
/// A search for the next extent gives up after this many other items, to keep a step short.
const SEARCH_ITEMS: usize = 1024;
/// A search for a file's name gives up after this many entries.
const NAME_SEARCH_ENTRIES: usize = 100_000;
/// Ends the header of a swap file. The host drops that block's checksum, since hibernation writes to it.
const SWAP_SIGNATURE: &[u8] = b"SWAPSPACE2";

impl Volume {
    /// Serves `scrub`. If the volume can be written, this also adds the checksums that are missing.
    pub(crate) fn scrub_step(&self, cx: &Context, position: u128) -> Result<Scrubbed> {
        let _progress = self.sweeper.lock();
        let may_write = self.has_checksums()
            && !self.sweeper.is_paused()
            && self.store.check_writable().is_ok();
        let (mut found, mut next) = (Scrubbed::default(), Some(Key::from_bits(position)));
        for _ in 0..STEP_READS {
            let has_room = found.damaged.len() + READ_BLOCKS as usize <= Scrubbed::MAX_DAMAGED;
            let Some(from) = next.filter(|_| has_room) else { break };
            next = match self.next_extent(from)? {
                Some(key) if !self.is_in_live_subvolume(Ino(key.object()))? => {
                    Some(SubvolumeId::of(Ino(key.object())).next_key())
                }
                Some(key) if key.kind() == kind::EXTENT => {
                    let ino = Ino(key.object());
                    let is_begun = (from.object(), from.kind()) == (ino.0, kind::EXTENT);
                    let blocks = if is_begun { from.index() } else { 0 }..u64::MAX;
                    Some(match self.check_some(cx, ino, blocks, may_write, &mut found)? {
                        Some(block) => Key::new(ino.0, kind::EXTENT, block),
                        None => Key::new(ino.0 + 1, 0, 0),
                    })
                }
                other => other,
            };
        }
        found.next = next.map(Key::bits);
        Ok(found)
    }

    /// The key of the next extent, or of the item at which the search gave up.
    fn next_extent(&self, from: Key) -> Result<Option<Key>> {
        let mut passed = 0;
        self.store.scan(Tree::Durable, from..=Key::new(MAX_INO, u8::MAX, 0), |key, _| {
            passed += 1;
            if key.kind() == kind::EXTENT || passed > SEARCH_ITEMS {
                Break(key)
            } else {
                Continue(())
            }
        })
    }

    /// Checks all the data in `blocks`, and stores the checksums that are missing or doubtful.
    pub(crate) fn renew_checksums(
        &self,
        cx: &Context,
        ino: Ino,
        mut blocks: Range<u64>,
    ) -> Result<Scrubbed> {
        let mut found = Scrubbed::default();
        while let Some(next) = self.check_some(cx, ino, blocks.clone(), true, &mut found)? {
            blocks.start = next;
        }
        Ok(found)
    }

    /// Checks the first data in `blocks`, and returns where that ends. The caller holds the
    /// sweeper's lock, so nobody else changes checksums while holding the inode's lock for reading.
    #[inline(never)]
    fn check_some(
        &self,
        cx: &Context,
        ino: Ino,
        blocks: Range<u64>,
        may_write: bool,
        found: &mut Scrubbed,
    ) -> Result<Option<u64>> {
        let _lock = self.locks.read(ino);
        let mut data = None;
        self.walk(Tree::Durable, ino, blocks.start, &mut |extent| {
            data = Some(extent.within(blocks.clone())).filter(|it| it.backing == Backing::Written);
            data.is_none() && extent.end() < blocks.end
        })?;
        let Some(data) = data.filter(|it| it.blocks() > 0) else { return Ok(None) };
        let data = data.within(0..(data.first + 1).next_multiple_of(READ_BLOCKS));
        let mut item = Checksums::empty(Checksums::key(ino, data.first));
        self.load_checksums(&mut item)?;
        let is_doubtful = self.is_doubtful(Region::of(ino, data.first))?;

        let mut buffer = vec![0; (data.blocks() * BLOCK_BYTES) as usize];
        let is_read = self.device.read(data.run.start * BLOCK_BYTES, &mut buffer).is_ok();
        let (mut is_changed, mut unchecked_bytes) = (false, 0);
        for (index, bytes) in (0..).zip(buffer.chunks_mut(BLOCK_BYTES as usize)) {
            let (block, address) = (data.first + index, (data.run.start + index) * BLOCK_BYTES);
            let stored = item.get(block);
            if !is_read && self.device.read(address, bytes).is_err() {
                found.note_damage(ino, Span::new(block * BLOCK_BYTES, BLOCK_BYTES));
            } else if stored.is_known() && stored.matches(bytes)
                || self.is_overwriting(ino, block..block + 1)
                || !stored.is_known() && bytes.ends_with(SWAP_SIGNATURE)
            {
                continue;
            } else if stored.is_known() && !is_doubtful {
                found.note_damage(ino, Span::new(block * BLOCK_BYTES, BLOCK_BYTES));
            } else {
                let covered = bytes.get(..stored.len as usize).filter(|_| stored.is_known());
                item.set(block, Checksum::of(covered.unwrap_or(bytes)));
                (is_changed, unchecked_bytes) = (true, unchecked_bytes + BLOCK_BYTES);
            }
        }
        found.bytes += buffer.len() as u64;
        if !(is_changed && may_write && self.replace_checksums(cx, &mut item)?) {
            found.unchecked_bytes += unchecked_bytes;
        }
        Ok(Some(data.end()))
    }

    /// Stores checksums that were computed from the device. Returns whether all had room.
    fn replace_checksums(&self, cx: &Context, item: &mut Checksums) -> Result<bool> {
        let store = |item: &Checksums, need| {
            let mut transaction = Transaction::new(need);
            item.put(&mut transaction);
            transaction.after_data();
            self.store.apply(cx, &transaction)
        };
        match store(item, if item.has_grown() { Need::Growth } else { Need::Upkeep }) {
            Err(Errno::ENOSPC) if item.has_grown() => {
                item.undo_growth();
                store(item, Need::Upkeep).map(|()| false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// A file, for a message: its path in the volume if that is easy to find, and its number.
    #[cold]
    pub(crate) fn describe_file(&self, ino: Ino) -> String {
        match self.path_of(ino, Ino::ROOT, NAME_SEARCH_ENTRIES) {
            Some(path) => format!("{:?} (inode {})", String::from_utf8_lossy(&path), ino.0),
            None => format!("inode {}", ino.0),
        }
    }
}
