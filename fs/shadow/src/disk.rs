//! What the device holds: the superblock, the checkpoint's tree and space map, and the log.
//!
//! While the shadow serves, only the superblock is remembered. All else is read and checked each time
//! that it is needed. Before that it repeats hundreds of calls as applications wait, and keeps the leaves.

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};
use core::ops::RangeInclusive;

use wappa::{Errno, Failure, Ino, Mount, Result, block::BlockDevice, crc32c, sync::Mutex};

use crate::change::{Items, Key, Run, Transaction, field, inserted, key, key_in, split, take};
use crate::subvolumes::MAX_LOCAL;

pub const BLOCK_BYTES: u64 = 4096;
pub const GROUP_BLOCKS: u64 = 32_768;
/// The fixed blocks at the start of each group.
const HEAD_BLOCKS: u64 = 8;
const SECOND_SUPERBLOCK: u64 = 1024;
const LOG_START: u64 = 1025;
pub const TABLE_ENTRIES: u64 = 512;
pub const SLOT_BYTES: usize = 20;
const MAX_LEVEL: u64 = 16;
/// In a reference to a node, says that other subvolumes may refer to it too.
const MARK: u64 = 1 << 35;

pub struct Disk {
    device: Arc<dyn BlockDevice>,
    pub superblock: Vec<u8>,
    pub blocks: u64,
    log_blocks: u64,
    /// The position and the chain after the last commit, once the log has been read.
    log_end: (u64, u32),
    /// The leaves that have been read, by their least keys, while they are kept.
    leaves: Option<Mutex<BTreeMap<Key, Node>>>,
}

pub struct Node {
    pub block: u64,
    /// A branch's first key is given as `low`.
    pub items: Items,
    /// The least key that it may hold, and that of the next node of its level.
    pub low: Key,
    pub next: Option<Key>,
    /// Whether other subvolumes may have it too.
    pub is_marked: bool,
}

impl Disk {
    pub fn open(mount: &Mount) -> Result<Disk, Failure> {
        let device = mount.device()?.clone();
        let is_intact = |copy: &Vec<u8>| {
            copy.starts_with(b"WAPPA\0ST") && field(copy, 8, 4) == crc32c(0, &copy[12..512]).into()
        };
        let copies = [0, SECOND_SUPERBLOCK].map(|block| read(&*device, block));
        // Until a checkpoint is durable, the blocks that it has freed must not be given out.
        if copies[0] != copies[1] {
            device.flush()?;
        }
        let newest =
            copies.into_iter().flatten().filter(is_intact).max_by_key(|copy| field(copy, 152, 8));
        let superblock = newest.ok_or_else(|| violated!("neither superblock is intact"))?;
        let at = |offset, len| field(&superblock, offset, len);
        let is_known = superblock[16..].starts_with(b"wappafs\0")
            && [at(12, 4), at(32, 4)].iter().all(|version| (1..=2).contains(version));
        if !is_known || at(64, 8) != 0 || at(56, 8) != 0 && !mount.read_only {
            let message = "the shadow does not know this volume's format; unmount and mount again";
            return Err(Failure::new(Errno::EINVAL, message));
        }
        let (blocks, log_blocks) = (at(40, 8), at(36, 4));
        let log_fits = (256..=8192).contains(&log_blocks) && LOG_START + log_blocks < blocks;
        require!(log_fits && blocks <= 1 << 33, "{blocks} blocks have a log of {log_blocks}");
        Ok(Disk { device, superblock, blocks, log_blocks, log_end: (0, 0), leaves: None })
    }

    /// Whether files may have checksums and inline data.
    pub fn has_checksums(&self) -> bool {
        field(&self.superblock, 32, 4) >= 2
    }

    pub fn uuid(&self) -> [u8; 16] {
        key_in(&self.superblock[72..]).to_le_bytes()
    }

    pub fn label(&self) -> &[u8] {
        &self.superblock[88..152]
    }

    pub fn secret(&self) -> [u8; 16] {
        key_in(&self.superblock[212..]).to_le_bytes()
    }

    /// The leaf for `first`, with its items from there to `last`.
    pub fn leaf(&self, first: Key, last: Key) -> Result<Node> {
        let Some(leaves) = &self.leaves else { return self.node(first, first..=last, 0) };
        let part = |leaf: &Node| {
            let items = leaf.items.range(first..).take_while(|item| *item.0 <= last);
            Node { items: inserted(items.map(|(&key, value)| (key, value.clone()))), ..*leaf }
        };
        let mut leaves = leaves.lock();
        match leaves.range(..=first).next_back() {
            Some((_, leaf)) if leaf.next.is_none_or(|next| first < next) => Ok(part(leaf)),
            _ => {
                let leaf = self.node(first, Key::MIN..=Key::MAX, 0)?;
                Ok(part(leaves.entry(leaf.low).or_insert(leaf)))
            }
        }
    }

    pub fn keep_leaves(&mut self, keeps: bool) {
        self.leaves = keeps.then(Mutex::default);
    }

    pub fn root_level(&self) -> u64 {
        field(&self.superblock, 180, 4).min(MAX_LEVEL)
    }

    pub fn node_checksum(&self, node: &[u8]) -> u64 {
        crc32c(crc32c(0, &self.secret()), &node[4..]).into()
    }

    /// The node of that level on the way to `first`, with its items among `keys`.
    pub fn node(&self, first: Key, keys: RangeInclusive<Key>, its_level: u64) -> Result<Node> {
        let (mut pointer, mut low, mut next) = (self.superblock[168..184].to_vec(), 0, None);
        let (mut level, mut subvolume) = (self.root_level(), None);
        loop {
            let place = field(&pointer, 0, 8);
            // The highest mark on the way says whose keys the nodes below it have.
            subvolume = subvolume.or((place & MARK != 0).then_some(place & !MAX_LOCAL));
            let block = place & (MARK - 1);
            let node = read(&*self.device, block)?;
            let is_expected = field(&pointer, 8, 4) == self.node_checksum(&node);
            require!(is_expected && field(&node, 8, 2) == level, "node {block} is damaged");
            let mut slots = slots(&node).ok_or_else(|| violated!("node {block} has bad slots"))?;
            if let Some(high_bits) = subvolume {
                for (own, _) in slots.iter_mut().skip(usize::from(level > 0)) {
                    let (object, kind, index) = split(*own);
                    *own = key(Ino(high_bits | object.0 & MAX_LOCAL), kind, index);
                }
            }
            if let Some(slot) = slots.first_mut().filter(|_| level > 0) {
                slot.0 = low;
            }
            if level <= its_level {
                let wanted = slots.into_iter().filter(|(key, _)| keys.contains(key));
                let items = inserted(wanted.map(|(key, value)| (key, Some(value.into()))));
                return Ok(Node { block, items, low, next, is_marked: subvolume.is_some() });
            }
            let (before, after) = slots.split_at(slots.partition_point(|slot| slot.0 <= first));
            let child = before.last().ok_or_else(|| violated!("node {block} has no child"))?;
            (pointer, low, level) = (child.1.into(), child.0, level - 1);
            next = after.first().map(|slot| slot.0).or(next);
        }
    }

    /// Gives `redo` each transaction that the checkpoint lacks, and returns the last one's number.
    pub fn read_log(&mut self, mut redo: impl FnMut(Transaction)) -> Result<u64> {
        let at = |offset, len| field(&self.superblock, offset, len);
        let (mut sequence, mut position, mut chain) = (at(160, 8), at(200, 8), at(208, 4) as u32);
        require!(sequence.max(position) < 1 << 63, "the superblock's counters are too high");
        let block = |position| read(&*self.device, LOG_START + position % self.log_blocks);
        let starts =
            |head: &[u8], position| [8, 16].map(|to| field(head, to, 8)) == [at(192, 8), position];
        let max_blocks = (self.log_blocks / 4).min(256) + 1;
        loop {
            let mut commit = block(position)?;
            let (len, checksum) = (32 + field(&commit, 4, 4), field(&commit, 0, 4) as u32);
            let blocks = len.div_ceil(BLOCK_BYTES);
            if !starts(&commit, position) || blocks > max_blocks {
                break;
            }
            for more in 1..blocks {
                commit.extend(block(position + more)?);
            }
            commit.truncate(len as usize);
            if crc32c(chain, &commit[4..]) != checksum {
                break;
            }
            let (mut number, mut payload) = (field(&commit, 24, 8), &commit[32..]);
            require!(number <= sequence + 1, "the log skips from {sequence} to {number}");
            // The device has not lost power, so the data that a commit lists has arrived.
            if let Some(listed) = field(payload, 0, 4).checked_sub(1 << 31) {
                take(&mut payload, 4 + 14 * listed)?;
            }
            while !payload.is_empty() {
                let len = field(take(&mut payload, 4)?, 0, 4);
                let changes = take(&mut payload, len)?;
                if number > sequence {
                    redo(Transaction::decode(changes)?);
                    sequence = number;
                }
                number += 1;
            }
            (position, chain) = (position + blocks, checksum);
        }
        for later in position + 1..=position + max_blocks {
            require!(!starts(&block(later)?, later), "the commit at {position} is damaged");
        }
        self.log_end = (position, chain);
        Ok(sequence)
    }

    /// The next generation's superblock, whose log starts where this one's ends. It has no checksum yet.
    pub fn next_superblock(&self) -> Vec<u8> {
        let (mut next, (position, chain)) = (self.superblock.clone(), self.log_end);
        next[152..160]
            .copy_from_slice(&field(&self.superblock, 152, 8).saturating_add(1).to_le_bytes());
        next[200..208].copy_from_slice(&position.to_le_bytes());
        next[208..212].copy_from_slice(&chain.to_le_bytes());
        next
    }

    /// Writes and flushes, in turn, each copy that differs.
    pub fn write_superblock(&self, bytes: &[u8]) -> Result<()> {
        for block in [0, SECOND_SUPERBLOCK] {
            if !read(&*self.device, block).is_ok_and(|copy| copy == bytes) {
                self.write(block, bytes).and_then(|()| self.flush())?;
            }
        }
        Ok(())
    }

    pub fn write(&self, block: u64, bytes: &[u8]) -> Result<()> {
        self.device.write(block * BLOCK_BYTES, bytes)
    }

    pub fn flush(&self) -> Result<()> {
        self.device.flush()
    }

    /// The first run of blocks that are not fixed, from `block` on. It may be empty.
    pub fn allocatable(&self, block: u64) -> Run {
        let (group, log_end) = (block - block % GROUP_BLOCKS, LOG_START + self.log_blocks);
        let end = self.blocks.min(group.saturating_add(GROUP_BLOCKS));
        match block {
            0..SECOND_SUPERBLOCK => block.max(HEAD_BLOCKS)..SECOND_SUPERBLOCK,
            _ => block.max(log_end).max(group + HEAD_BLOCKS).min(end)..end,
        }
    }

    /// How many blocks are not fixed.
    pub fn capacity(&self) -> u64 {
        let heads = self.blocks / GROUP_BLOCKS * HEAD_BLOCKS;
        self.blocks - heads - HEAD_BLOCKS.min(self.blocks % GROUP_BLOCKS) - 1 - self.log_blocks
    }

    /// How many of those the checkpoint uses.
    pub fn used_blocks(&self) -> Result<u64> {
        Ok(Disk::used_in(&self.map_block(field(&self.superblock, 184, 8), 6)?))
    }

    /// How many used blocks a table of the map covers.
    pub fn used_in(table: &[u8]) -> u64 {
        table.chunks(8).map(|entry| field(entry, 4, 4) & ((1 << 30) - 1)).sum()
    }

    pub fn bitmap(&self, group: u64) -> Result<Vec<u8>> {
        let entry = |table: &[u8], index: u64| field(table, index as usize * 8, 8);
        let (table, index) = (group / TABLE_ENTRIES, group % TABLE_ENTRIES);
        let root = self.map_block(field(&self.superblock, 184, 8), 6)?;
        let table = self.map_block(entry(&root, table), (group - index) * GROUP_BLOCKS + 4)?;
        self.map_block(entry(&table, index), group * GROUP_BLOCKS + 2)
    }

    /// The table or bitmap that `entry` refers to, whose two places start at `first`.
    pub fn map_block(&self, entry: u64, first: u64) -> Result<Vec<u8>> {
        let Some(place) = (entry >> 62).checked_sub(1) else {
            return Ok(vec![0; BLOCK_BYTES as usize]);
        };
        let bytes = read(&*self.device, first + place)?;
        require!(
            crc32c(0, &bytes) == entry as u32,
            "block {} of the map is damaged",
            first + place
        );
        Ok(bytes)
    }
}

fn read(device: &dyn BlockDevice, block: u64) -> Result<Vec<u8>> {
    require!(block < device.geometry().bytes / BLOCK_BYTES, "block {block} is past the device");
    let mut bytes = vec![0; BLOCK_BYTES as usize];
    device.read(block * BLOCK_BYTES, &mut bytes).map(|()| bytes)
}

/// A node's keys and values, if those lie within it and the keys rise.
fn slots(node: &[u8]) -> Option<Vec<(Key, &[u8])>> {
    let body = &node[16..];
    let value = |slot| body.get(field(slot, 16, 2) as usize..)?.get(..field(slot, 18, 2) as usize);
    let slots = body.get(..field(node, 10, 2) as usize * SLOT_BYTES)?.chunks(SLOT_BYTES);
    let slots: Vec<_> = slots.map(|it| Some((key_in(it), value(it)?))).collect::<Option<_>>()?;
    slots.is_sorted_by(|a, b| a.0 < b.0).then_some(slots)
}
