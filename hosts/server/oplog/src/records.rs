//! The records from which a stateless file system's inodes and open files are found again.
//!
//! They have an op log of their own, since the kernel may know of millions of inodes. A record is a
//! head, with its numbers and first bytes, and as many tails as the other bytes need.

use wappa::host::{Record, Records};
use wappa::sync::Mutex;
use wappa::{Errno, Result};
use zerocopy::IntoBytes;

use crate::{OpLog, TABLES, Table};

const HEAD_BYTES: usize = 16;
const TAIL_BYTES: usize = 48;
const SHARDS: usize = TABLES / 2;

/// [`Records`] in the tables of an op log.
pub struct RecordTables(Vec<Mutex<Shard>>);

struct Shard {
    /// The kind above the length, the three numbers, and the first bytes.
    heads: Table<6>,
    tails: Table<6>,
}

fn tail_keys(key: u64, len: usize) -> impl Iterator<Item = u64> {
    let count = len.saturating_sub(HEAD_BYTES).div_ceil(TAIL_BYTES) as u64;
    (0..count).map(move |index| key.wrapping_add(index).max(1))
}

fn len_in(head: [u64; 6]) -> usize {
    usize::from(head[0] as u16)
}

impl RecordTables {
    /// Takes all the tables of `log`.
    pub fn new(log: &OpLog) -> RecordTables {
        let shard =
            |index| Shard { heads: log.table(index), tails: log.table(SHARDS + index) }.into();
        RecordTables((0..SHARDS).map(shard).collect())
    }

    fn shard(&self, key: u64) -> &Mutex<Shard> {
        &self.0[(key % SHARDS as u64) as usize]
    }
}

impl Records for RecordTables {
    /// The head comes last, and so makes the record exist.
    fn put(&self, key: u64, Record { kind, numbers, bytes }: Record<&[u8]>) -> Result<()> {
        let (shard, (first, rest)) =
            (&mut *self.shard(key).lock(), bytes.split_at(bytes.len().min(HEAD_BYTES)));
        let mut head =
            [u64::from(kind) << 16 | bytes.len() as u64, numbers[0], numbers[1], numbers[2], 0, 0];
        head[4..].as_mut_bytes()[..first.len()].copy_from_slice(first);
        let has_room =
            tail_keys(key, bytes.len()).zip(rest.chunks(TAIL_BYTES)).all(|(key, part)| {
                let mut tail = [0; 6];
                tail.as_mut_bytes()[..part.len()].copy_from_slice(part);
                shard.tails.insert(key, tail)
            });
        if has_room && shard.heads.insert(key, head) { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    fn remove(&self, key: u64) {
        let (shard, mut len) = (&mut *self.shard(key).lock(), 0);
        shard.heads.update(key, |head| {
            len = head.map_or(0, len_in);
            None
        });
        tail_keys(key, len).for_each(|key| shard.tails.remove(key));
    }

    fn all(&self) -> Vec<Record<Vec<u8>>> {
        let mut all = Vec::new();
        for shard in self.0.iter().map(Mutex::lock) {
            all.extend(shard.heads.iter().filter_map(|(key, head)| {
                let mut bytes = head[4..].as_bytes().to_vec();
                for key in tail_keys(key, len_in(head)) {
                    bytes.extend_from_slice(shard.tails.get(key)?.as_bytes());
                }
                bytes.truncate(len_in(head));
                Some(Record {
                    kind: (head[0] >> 16) as u8,
                    numbers: [head[1], head[2], head[3]],
                    bytes,
                })
            }));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_successor_reads_records_of_every_length() {
        let (log, mut rng) = (OpLog::new().unwrap(), fastrand::Rng::with_seed(1));
        let (records, mut kept) = (RecordTables::new(&log), Vec::new());
        for len in 0..=Record::MAX_BYTES {
            let (key, bytes) = (rng.u64(1..), Vec::from_iter((0..len).map(|_| rng.u8(..))));
            let (kind, numbers) = (rng.u8(..), [len as u64, key, 0]);
            records.put(key, Record { kind, numbers, bytes: &bytes }).unwrap();
            if len % 3 == 0 {
                records.remove(key)
            } else {
                kept.push(Record { kind, numbers, bytes })
            }
        }
        let log = OpLog::adopt(log.as_fd().try_clone_to_owned().unwrap()).unwrap();
        let mut found = RecordTables::new(&log).all();
        found.sort_by_key(|record| record.bytes.len());
        assert_eq!(found, kept);
    }
}
