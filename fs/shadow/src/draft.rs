//! The volume as it is now, and a call's draft of its changes.
//!
//! A call only reads the [`Volume`]. What it changes goes into its [`Draft`], through which it sees
//! its own work. So a call that fails, at whatever point, has changed nothing.

use alloc::vec::Vec;
use core::{iter, mem, ops::RangeInclusive};

use wappa::{Attr, Context, Errno, Failure, Mount, PrivateChange, Result};

use crate::change::{FIRST_PRIVATE_KEY, Items, Key, MAX_VALUE_BYTES, Transaction};
use crate::disk::{BLOCK_BYTES, Disk};
use crate::space::{Placer, Space};

const MAX_TRANSACTION_BYTES: usize = 192 << 10;
/// How many changes end a step of long work. Each is of an extent's size or less.
const STEP_CHANGES: usize = 2048;

/// The checkpoint, under every change since.
pub struct Volume {
    pub disk: Disk,
    pub overlay: Items,
    pub space: Space,
    pub copy_on_write: bool,
}

impl Volume {
    /// The volume as of its last commit, and the number of that commit's last transaction.
    #[inline(never)]
    pub fn open(mount: &Mount) -> Result<(Volume, u64), Failure> {
        let (mut disk, copy_on_write) =
            (Disk::open(mount)?, mount.options.get("data") == Some("cow"));
        let (mut space, mut overlay) = (Space::new(&disk)?, Items::new());
        let logged = disk.read_log(|transaction| {
            space.apply(&transaction);
            overlay.extend(transaction.items);
        })?;
        Ok((Volume { disk, overlay, space, copy_on_write }, logged))
    }

    pub fn apply(&mut self, transaction: Transaction) {
        self.space.apply(&transaction);
        self.overlay.extend(transaction.items);
    }

    /// On a volume that is nearly full, sets aside a block for each shared leaf that has changed.
    pub fn count_unshared_leaves(&mut self) -> Result<()> {
        let mut next = Some(0).filter(|_| self.space.is_scarce());
        while let Some((&key, _)) = next.and_then(|next| self.overlay.range(next..).next()) {
            let leaf = self.disk.leaf(key, key)?;
            self.space.item_bytes += u64::from(leaf.is_marked) * BLOCK_BYTES;
            next = leaf.next;
        }
        Ok(())
    }
}

pub struct Draft<'a> {
    pub volume: &'a Volume,
    pub cx: &'a Context<'a>,
    pub placer: Placer,
    /// The transaction that is being made.
    pub step: Transaction,
    /// The earlier ones, together.
    pub done: Transaction,
    /// The same, one by one, as the journal takes them.
    pub encoded: Vec<Vec<u8>>,
    /// The inode that the call has made.
    pub made: Option<Attr>,
}

impl<'a> Draft<'a> {
    pub fn new(volume: &'a Volume, cx: &'a Context<'a>, placer: Placer) -> Draft<'a> {
        let (step, done, encoded, made) = Default::default();
        Draft { volume, cx, placer, step, done, encoded, made }
    }

    /// What lies over the checkpoint, newest first.
    fn layers(&self) -> [&Items; 3] {
        [&self.step.items, &self.done.items, &self.volume.overlay]
    }

    pub fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        match self.layers().iter().find_map(|layer| layer.get(&key)) {
            Some(value) => Ok(value.clone()),
            None => Ok(self.volume.disk.leaf(key, key)?.items.remove(&key).flatten()),
        }
    }

    /// The items among `keys`, in order. An error ends them.
    pub fn scan(&self, keys: RangeInclusive<Key>) -> impl Iterator<Item = Result<(Key, Vec<u8>)>> {
        let (mut from, last) = (Some(*keys.start()), *keys.end());
        let (mut leaf, mut next_leaf) = (Items::new(), from);
        iter::from_fn(move || {
            loop {
                let first = from.take().filter(|&first| first <= last)?;
                if next_leaf == Some(first) {
                    (leaf, next_leaf) = match self.volume.disk.leaf(first, last) {
                        Ok(found) => (found.items, found.next),
                        Err(errno) => return Some(Err(errno)),
                    };
                }
                let end = next_leaf.map_or(last, |next| last.min(next - 1));
                let layers = self.layers().into_iter().chain([&leaf]);
                // Of equal keys this takes the first, which is the newest.
                let least =
                    layers.filter_map(|it| it.range(first..=end).next()).min_by_key(|it| it.0);
                from = least.map_or(next_leaf, |(key, _)| key.checked_add(1));
                if let Some((&key, Some(value))) = least {
                    return Some(Ok((key, value.clone())));
                }
            }
        })
    }

    pub fn first(&self, keys: RangeInclusive<Key>) -> Result<Option<(Key, Vec<u8>)>> {
        self.scan(keys).next().transpose()
    }

    pub fn put(&mut self, key: Key, value: &[u8]) {
        self.step.items.insert(key, Some(value.into()));
    }

    /// Deletes the item, if there is one.
    pub fn delete(&mut self, key: Key) -> Result<()> {
        self.step.items.remove(&key);
        if self.get(key)?.is_some() {
            self.step.items.insert(key, None);
        }
        Ok(())
    }

    /// Spreads `bytes` over the keys from `first` on.
    pub fn put_chunks(&mut self, first: Key, bytes: &[u8]) {
        iter::zip(first.., bytes.chunks(MAX_VALUE_BYTES)).for_each(|(key, it)| self.put(key, it));
    }

    pub fn join_chunks(&self, keys: RangeInclusive<Key>) -> Result<Vec<u8>> {
        Ok(self.scan(keys).map(|item| Ok(item?.1)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Ends the step if it is long. The volume must be valid as the draft now leaves it.
    pub fn pause(&mut self) -> Result<()> {
        let changes = self.step.items.len() + self.step.claims.len() + self.step.releases.len();
        if changes < STEP_CHANGES { Ok(()) } else { self.end_step() }
    }

    pub fn end_step(&mut self) -> Result<()> {
        if self.encoded.is_empty() {
            self.cx.private().iter().try_for_each(|change| self.carry(change))?;
        }
        let step = mem::take(&mut self.step);
        let bytes = step.encode();
        if bytes.len() > MAX_TRANSACTION_BYTES {
            return Err(Errno::E2BIG);
        }
        self.encoded.extend(Some(bytes).filter(|bytes| !bytes.is_empty()));
        self.done.append(step);
        Ok(())
    }

    fn carry(&mut self, change: &PrivateChange) -> Result<()> {
        let made = self.made.filter(|_| change.ends_with_new_inode);
        let mut value = change.value.unwrap_or_default().to_vec();
        value.extend(made.iter().flat_map(PrivateChange::inode_bytes));
        if change.key > PrivateChange::MAX_KEY || value.len() > MAX_VALUE_BYTES {
            return Err(Errno::EINVAL);
        }
        self.put(FIRST_PRIVATE_KEY + change.key, &value);
        if change.value.is_none() { self.delete(FIRST_PRIVATE_KEY + change.key) } else { Ok(()) }
    }
}
