//! Writing a checkpoint, so that wappafs need neither redo nor store the changes that it dies of.
//!
//! It goes as the format says: new nodes to free blocks, the space map to its other blocks, a flush,
//! and then each superblock. So a death or a power cut at any point finds the old checkpoint with
//! its log, or the new one. Nodes are split but never merged or dropped, so that no node's range of
//! keys grows.

use alloc::collections::BTreeMap;
use alloc::{vec, vec::Vec};
use core::mem;

use wappa::{Context, Errno, Result, crc32c};

use crate::change::{Items, Key, Run, field, split};
use crate::disk::{BLOCK_BYTES, Disk, GROUP_BLOCKS, SLOT_BYTES, TABLE_ENTRIES};
use crate::draft::{Draft, Volume};
use crate::space::Placer;

const HEADER_BYTES: usize = 16;
const CAPACITY: usize = BLOCK_BYTES as usize - HEADER_BYTES;
/// Where the superblock has the rule for counting files, the count, and the transaction that it is for.
const CENSUS: usize = 244;

struct Writer<'a> {
    draft: Draft<'a>,
    disk: &'a Disk,
    superblock: Vec<u8>,
    /// Free blocks for the next nodes.
    spare: Run,
    /// The blocks of the new nodes, and of those that they replace.
    claims: Vec<Run>,
    releases: Vec<Run>,
}

fn set(bytes: &mut [u8], offset: usize, len: usize, value: u64) {
    bytes[offset..][..len].copy_from_slice(&value.to_le_bytes()[..len]);
}

/// Makes all of `volume` durable, as the transactions up to `sequence`. It fails with `EOPNOTSUPP`
/// if they touch what is shared, since the shadow keeps no counts of owners.
pub fn write(cx: &Context, volume: &Volume, sequence: u64) -> Result<()> {
    let placer = Placer { sweep: volume.space.sweep(&volume.disk), ..Placer::default() };
    let (draft, disk) = (Draft::new(volume, cx, placer), &volume.disk);
    if draft.has_changed_owners()? {
        return Err(Errno::EOPNOTSUPP);
    }
    // An older copy would refer to blocks that are free by now.
    disk.write_superblock(&disk.superblock)?;
    let (superblock, claims, releases) = (disk.next_superblock(), Vec::new(), Vec::new());
    let mut writer = Writer { draft, disk, superblock, spare: 0..0, claims, releases };
    writer.write_tree()?;
    writer.write_map()?;
    let superblock = &mut writer.superblock;
    if field(superblock, CENSUS + 16, 8) == field(superblock, 160, 8) {
        set(superblock, CENSUS + 16, 8, sequence);
    }
    set(superblock, 160, 8, sequence);
    let checksum = crc32c(0, &superblock[12..512]);
    set(superblock, 8, 4, checksum.into());
    disk.flush()?;
    disk.write_superblock(superblock)
}

impl Writer<'_> {
    fn write_tree(&mut self) -> Result<()> {
        let (mut changes, root_level) = (self.draft.volume.overlay.clone(), self.disk.root_level());
        for level in 0.. {
            if level > root_level && changes.len() <= 1 {
                if let Some((_, Some(root))) = changes.pop_first() {
                    self.superblock[168..184].copy_from_slice(&root);
                    set(&mut self.superblock, 180, 4, level - 1);
                }
                break;
            }
            let mut pointers = Items::new();
            while let Some(&key) = changes.keys().next() {
                let (mut items, mut low, mut next) = (Items::new(), 0, None);
                if level <= root_level {
                    let node = self.disk.node(key, Key::MIN..=Key::MAX, level)?;
                    if node.is_marked {
                        return Err(Errno::EOPNOTSUPP);
                    }
                    self.releases.push(node.block..node.block + 1);
                    (items, low, next) = (node.items, node.low, node.next);
                }
                while let Some(change) = changes.first_entry()
                    && next.is_none_or(|next| *change.key() < next)
                {
                    let (key, value) = change.remove_entry();
                    let is_there = value.is_some();
                    let was_there = items.insert(key, value).is_some();
                    if level == 0 {
                        self.count(key, i64::from(is_there) - i64::from(was_there));
                    }
                }
                self.write_nodes(level, low, items, &mut pointers)?;
            }
            changes = pointers;
        }
        Ok(())
    }

    fn count(&mut self, key: Key, difference: i64) {
        let (rule, (object, kind, _)) = (field(&self.superblock, CENSUS, 8), split(key));
        if rule != 0 && object.0 <= rule >> 8 && kind == rule as u8 {
            let count = field(&self.superblock, CENSUS + 8, 8).wrapping_add_signed(difference);
            set(&mut self.superblock, CENSUS + 8, 8, count);
        }
    }

    /// Writes the items from `low` on as one node or more, and notes what their parent is to have.
    fn write_nodes(
        &mut self,
        level: u64,
        low: Key,
        items: Items,
        parent: &mut Items,
    ) -> Result<()> {
        let items = Vec::from_iter(items.into_iter().filter_map(|(key, it)| Some((key, it?))));
        let bytes = |(_, value): &(Key, Vec<u8>)| SLOT_BYTES + value.len();
        let fits = items.iter().map(bytes).sum::<usize>() <= CAPACITY;
        let most = if fits { CAPACITY } else { CAPACITY * 3 / 4 };
        let (mut rest, mut low) = (&items[..], Some(low));
        while let Some(first) = low {
            let mut used = 0;
            let has_room = |item: &&_| {
                used += bytes(item);
                used <= most
            };
            let own;
            (own, rest) = rest.split_at(rest.iter().take_while(has_room).count());
            require!(!own.is_empty() || rest.is_empty(), "an item does not fit in a node");
            parent.insert(first, Some(self.write_node(level, own)?));
            low = rest.first().map(|item| item.0);
        }
        Ok(())
    }

    /// Returns the reference to the node.
    fn write_node(&mut self, level: u64, items: &[(Key, Vec<u8>)]) -> Result<Vec<u8>> {
        let (mut node, mut end) = (vec![0; BLOCK_BYTES as usize], CAPACITY);
        for (index, (key, value)) in items.iter().enumerate() {
            end -= value.len();
            node[HEADER_BYTES + end..][..value.len()].copy_from_slice(value);
            let slot = &mut node[HEADER_BYTES + index * SLOT_BYTES..];
            if level == 0 || index > 0 {
                slot[..16].copy_from_slice(&key.to_le_bytes());
            }
            set(slot, 16, 2, end as u64);
            set(slot, 18, 2, value.len() as u64);
        }
        set(&mut node, 4, 4, field(&self.superblock, 152, 8));
        let header = [level, items.len() as u64, end as u64, (CAPACITY - end) as u64];
        (8..).step_by(2).zip(header).for_each(|(offset, it)| set(&mut node, offset, 2, it));
        let checksum = self.disk.node_checksum(&node);
        set(&mut node, 0, 4, checksum);

        if self.spare.is_empty() {
            self.spare = self.draft.sweep_for_blocks(64)?;
        }
        let block = self.spare.next().ok_or(Errno::ENOSPC)?;
        self.claims.push(block..block + 1);
        self.disk.write(block, &node)?;
        Ok((u128::from(block) | u128::from(checksum) << 64).to_le_bytes().into())
    }

    fn write_map(&mut self) -> Result<()> {
        let (space, disk) = (&self.draft.volume.space, self.disk);
        let claims = space.claims().chain(mem::take(&mut self.claims)).map(|run| (run, true));
        let releases = space.releases().chain(mem::take(&mut self.releases));
        let mut bitmaps = BTreeMap::new();
        for (run, is_used) in claims.chain(releases.map(|run| (run, false))) {
            self.draft.require_allocatable(&run)?;
            let group = run.start / GROUP_BLOCKS;
            let mut bitmap = bitmaps.remove(&group).map_or_else(|| disk.bitmap(group), Ok)?;
            for block in run {
                let (byte, mask) =
                    (&mut bitmap[(block % GROUP_BLOCKS / 8) as usize], 1 << (block % 8));
                require!(
                    (*byte & mask != 0) != is_used,
                    "block {block} is claimed or released twice"
                );
                *byte ^= mask;
            }
            bitmaps.insert(group, bitmap);
        }

        let mut root = disk.map_block(field(&self.superblock, 184, 8), 6)?;
        while let Some(index) = bitmaps.keys().next().map(|group| group / TABLE_ENTRIES) {
            let (first, slot) = (index * TABLE_ENTRIES * GROUP_BLOCKS + 4, index as usize * 8);
            let mut table = disk.map_block(field(&root, slot, 8), first)?;
            while let Some(next) = bitmaps.first_entry()
                && next.key() / TABLE_ENTRIES == index
            {
                let (group, bitmap) = next.remove_entry();
                let used = bitmap.iter().map(|byte| u64::from(byte.count_ones())).sum();
                let entry = &mut table[(group % TABLE_ENTRIES) as usize * 8..];
                write_map_block(disk, entry, group * GROUP_BLOCKS + 2, &bitmap, used)?;
            }
            write_map_block(disk, &mut root[slot..], first, &table, Disk::used_in(&table))?;
        }
        write_map_block(disk, &mut self.superblock[184..], 6, &root, 0)
    }
}

/// Writes to that one of the two blocks from `first` on which `entry` does not name, and updates it.
fn write_map_block(
    disk: &Disk,
    entry: &mut [u8],
    first: u64,
    bytes: &[u8],
    used: u64,
) -> Result<()> {
    let place = u64::from(field(entry, 0, 8) >> 62 == 1);
    set(entry, 0, 8, (place + 1) << 62 | used << 32 | u64::from(crc32c(0, bytes)));
    disk.write(first + place, bytes)
}
