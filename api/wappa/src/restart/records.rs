//! The table's copy outside the server, as records that are each written in one step.

use alloc::vec::Vec;

use crate::{Ino, Result, crc32c};

/// One entry of the table.
#[derive(Clone, Debug, PartialEq)]
pub struct Record<Bytes> {
    /// What it describes.
    pub kind: u8,
    /// Their meaning depends on the kind.
    pub numbers: [u64; 3],
    /// At most [`MAX_BYTES`](Record::MAX_BYTES). They never change while the record exists.
    pub bytes: Bytes,
}

impl Record<()> {
    /// Enough for the two names of a rename.
    pub const MAX_BYTES: usize = 520;
}

/// Memory that outlives a server. A death leaves each record old or new.
pub trait Records: Send + Sync {
    /// Adds or replaces the record with this key, or fails with `ENOMEM`.
    fn put(&self, key: u64, record: Record<&[u8]>) -> Result<()>;

    /// Removes a record, if it is there.
    fn remove(&self, key: u64);

    /// All records, in no order.
    fn all(&self) -> Vec<Record<Vec<u8>>>;
}

/// Numbers: the host's number, the own number, and the generation above the type.
pub const INODE: u8 = 1;
/// Numbers: the directory and the inode. Bytes: the name.
pub const LINK: u8 = 2;
/// Numbers: the handle, the inode, and the flags above a bit for a directory.
pub const OPEN_FILE: u8 = 3;
/// Numbers: the old directory, the inode that moves, and the one that is swapped with it or zero.
/// Bytes: the new directory, the old name, a slash and the new name.
pub const RENAME: u8 = 4;

/// A record's key, from its kind, its first number and its name. It is never zero.
pub fn key(kind: u8, number: u64, name: &[u8]) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |hash: u64, word: u64| {
        let product = u128::from(hash ^ word) * u128::from(ODD);
        product as u64 ^ (product >> 64) as u64
    };
    let start = mix(mix(ODD, number), u64::from(kind) << 32 | u64::from(crc32c(0, name)));
    name.iter().fold(start, |hash, &byte| mix(hash, byte.into())).max(1)
}

/// A rename that was under way.
pub struct PendingRename {
    pub from: (Ino, Vec<u8>),
    pub to: (Ino, Vec<u8>),
    pub moved: Option<Ino>,
    pub swapped: Option<Ino>,
}

impl PendingRename {
    pub fn key(&self) -> u64 {
        key(RENAME, self.from.0.0, &self.from.1)
    }

    pub fn encode(&self) -> Record<Vec<u8>> {
        let [moved, swapped] = [self.moved, self.swapped].map(|ino| ino.map_or(0, |ino| ino.0));
        let bytes = [&self.to.0.0.to_le_bytes()[..], &self.from.1, b"/", &self.to.1].concat();
        Record { kind: RENAME, numbers: [self.from.0.0, moved, swapped], bytes }
    }

    pub fn decode(record: &Record<Vec<u8>>) -> Option<PendingRename> {
        let [from_dir, moved, swapped] = record.numbers.map(|it| (it != 0).then_some(Ino(it)));
        let (to_dir, names) = record.bytes.split_first_chunk()?;
        let mut names = names.split(|&byte| byte == b'/').map(Vec::from);
        let (from, to) =
            ((from_dir?, names.next()?), (Ino(u64::from_le_bytes(*to_dir)), names.next()?));
        Some(PendingRename { from, to, moved, swapped })
    }
}
