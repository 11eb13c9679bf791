//! The ring of entries, from the oldest change that is not durable to the newest.
//!
//! An entry is a record: its position, kind and length, a number, and some bytes. Positions count
//! words through all laps. An entry exists once the *tail* has moved past it, so a successor knows
//! exactly how much it must be able to read.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::sync::Mutex;
use zerocopy::IntoBytes;

use crate::faults;
use crate::memory::Region;

/// 8 MiB.
const LAP_WORDS: u64 = 1 << 20;
/// The longest entry runs over the end of the lap, into as much spare room.
const MAX_BYTES: usize = 1 << 20;
const HEAD_WORDS: usize = 3;
pub const WORDS: usize = ENTRIES + LAP_WORDS as usize + MAX_BYTES / size_of::<u64>() + 512;

// Places in the region, a cache line apart.
const HEAD: usize = 0;
const TAIL: usize = 8;
const ENTRIES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The number is its sequence number.
    Change,
    /// A call is about to make the change with this number.
    Call,
    /// The call that this number stands for has returned.
    Return,
    /// The request with this number may be answered so, once all before is durable.
    Answer,
}

const KINDS: [Kind; 4] = [Kind::Change, Kind::Call, Kind::Return, Kind::Answer];

#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    pub kind: Kind,
    pub number: u64,
    pub bytes: Vec<u8>,
}

/// Both copies of a part of the log are unreadable.
#[derive(Debug, PartialEq)]
pub struct Damaged;

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a part of the op log is lost in both copies")
    }
}

impl std::error::Error for Damaged {}

/// The changes that are not yet durable.
pub struct Ring {
    region: Region,
    /// The right to append, with the room in which an entry is put together.
    appending: Mutex<Vec<u64>>,
    trimming: Mutex<()>,
    /// How many words were in use when this process last looked.
    used: AtomicU64,
}

fn place(position: u64) -> usize {
    ENTRIES + (position % LAP_WORDS) as usize
}

/// The kind, the length in bytes, and the words with the checksum.
fn shape(word: u64) -> Option<(Kind, usize, usize)> {
    let (kind, len) = (*KINDS.get((word >> 32) as usize)?, word as u32 as usize);
    (len <= MAX_BYTES).then(|| (kind, len, HEAD_WORDS + len.div_ceil(size_of::<u64>()) + 1))
}

impl Ring {
    pub(crate) fn new(region: Region) -> Ring {
        Ring { region, appending: Mutex::default(), trimming: ().into(), used: 0.into() }
    }

    pub(crate) fn format(&self) {
        self.region.store(HEAD, &[0]);
        self.region.store(TAIL, &[0, 0]);
    }

    /// Takes the ring's memory now, which requests would otherwise wait for all through its first lap.
    pub fn warm_up(&self) {
        const PAGE_WORDS: usize = 512;
        for position in (0..LAP_WORDS).step_by(PAGE_WORDS) {
            std::hint::black_box(self.region.peek(place(position)));
        }
    }

    /// Whether the file system should be asked to commit before it changes more.
    pub fn is_crowded(&self) -> bool {
        self.used.load(Relaxed) >= LAP_WORDS / 2
    }

    /// How many bytes of each copy are in use.
    pub fn bytes(&self) -> u64 {
        self.used.load(Relaxed) * size_of::<u64>() as u64
    }

    /// Whether every change is durable.
    pub fn is_empty(&self) -> bool {
        self.entries().is_ok_and(|entries| entries.iter().all(|it| it.kind != Kind::Change))
    }

    /// Keeps a change, unless it has been kept before.
    ///
    /// # Panics
    ///
    /// If it cannot. That ends the server before anyone has seen the change.
    pub fn keep(&self, sequence: u64, change: &[u8]) {
        faults::point();
        let is_kept = self.append(Kind::Change, sequence, &[change]);
        assert!(is_kept, "the op log has no room for change {sequence}");
        faults::point();
    }

    /// Keeps the answer to a request, for a successor to give. Returns whether there was room.
    pub fn keep_answer(&self, request: u64, answer: &[&[u8]]) -> bool {
        self.append(Kind::Answer, request, answer)
    }

    /// Returns whether there was room. The last quarter of the ring is for changes alone.
    pub(crate) fn append(&self, kind: Kind, number: u64, parts: &[&[u8]]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum::<usize>();
        let word = (kind as u64) << 32 | len.min(u32::MAX as usize) as u64;
        let Some((.., words)) = shape(word) else { return false };

        let record = &mut *self.appending.lock();
        let [tail, mut last] = self.load(TAIL).unwrap_or_else(|damaged| panic!("{damaged}"));
        if kind == Kind::Change {
            if number <= last {
                return true;
            }
            assert!(last == 0 || number == last + 1, "change {number} follows change {last}");
            last = number;
        }
        let used = tail + words as u64 - self.head();
        if used > if kind == Kind::Change { LAP_WORDS } else { LAP_WORDS / 4 * 3 } {
            return false;
        }
        record.clear();
        record.extend([tail, word, number]);
        record.resize(words - 1, 0);
        let mut rest = record[HEAD_WORDS..].as_mut_bytes();
        for part in parts {
            rest[..part.len()].copy_from_slice(part);
            rest = &mut rest[part.len()..];
        }
        self.region.store(place(tail), record);
        self.region.store(TAIL, &[tail + words as u64, last]);
        self.used.store(used, Relaxed);
        true
    }

    /// Drops the changes up to `sequence`, and all that lies before them.
    pub fn trim(&self, sequence: u64) {
        let _alone = self.trimming.lock();
        let ends = {
            let _still = self.appending.lock();
            self.load(HEAD).and_then(|[head]| Ok((head, self.load(TAIL)?)))
        };
        let trimmed = ends.and_then(|(head, [tail, last])| match sequence >= last {
            true => Ok(tail),
            false => self.position_after(sequence, head, tail),
        });
        let head = trimmed.unwrap_or_else(|damaged| panic!("{damaged}"));
        let _still = self.appending.lock();
        self.region.store(HEAD, &[head]);
        self.used.store(self.load(TAIL).map_or(0, |[tail, _]| tail - head), Relaxed);
    }

    /// A commit and a checkpoint may report out of order, so that change may have gone already.
    fn position_after(&self, sequence: u64, mut after: u64, tail: u64) -> Result<u64, Damaged> {
        let (mut position, mut record) = (after, Vec::new());
        while position < tail {
            // Copies that agree need no checksum.
            let (word, number) = match [1, 2].map(|at| self.region.peek(place(position) + at)) {
                [[a, b], [c, d]] if a == b && c == d => (a, c),
                _ => self.read(position, &mut record).map(|()| (record[1], record[2]))?,
            };
            let (kind, _, words) = shape(word).ok_or(Damaged)?;
            position += words as u64;
            match kind {
                Kind::Change if number > sequence => break,
                Kind::Change => after = position,
                _ => {}
            }
        }
        Ok(after)
    }

    pub(crate) fn entries(&self) -> Result<Vec<Entry>, Damaged> {
        let _still = self.appending.lock();
        // A death may have come between the copies.
        self.region.repair::<1>(HEAD);
        self.region.repair::<2>(TAIL);
        let ([mut position], [tail, _]) = (self.load(HEAD)?, self.load(TAIL)?);
        self.used.store(tail - position, Relaxed);
        let (mut entries, mut record) = (Vec::new(), Vec::new());
        while position < tail {
            self.read(position, &mut record)?;
            let (kind, len, words) = shape(record[1]).ok_or(Damaged)?;
            let bytes = record[HEAD_WORDS..].as_bytes()[..len].to_vec();
            entries.push(Entry { kind, number: record[2], bytes });
            position += words as u64;
        }
        Ok(entries)
    }

    fn read(&self, position: u64, record: &mut Vec<u64>) -> Result<(), Damaged> {
        let mut shapes = self.region.peek(place(position) + 1).into_iter().filter_map(shape);
        let is_intact = shapes.any(|(.., words)| {
            record.resize(words - 1, 0);
            self.region.load(place(position), record) && record[0] == position
        });
        if is_intact { Ok(()) } else { Err(Damaged) }
    }

    /// The number of the newest change, or zero.
    pub(crate) fn last(&self) -> Result<u64, Damaged> {
        self.load(TAIL).map(|[_, last]| last)
    }

    fn head(&self) -> u64 {
        self.load(HEAD).map_or_else(|damaged| panic!("{damaged}"), |[head]| head)
    }

    fn load<const N: usize>(&self, at: usize) -> Result<[u64; N], Damaged> {
        let mut record = [0; N];
        if self.region.load(at, &mut record) { Ok(record) } else { Err(Damaged) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::OpLog;

    fn change(number: u64) -> Entry {
        Entry {
            kind: Kind::Change,
            number,
            bytes: vec![number as u8; (number * 997 % 9000) as usize],
        }
    }

    #[test]
    fn it_holds_what_is_not_durable_through_many_laps_and_stray_writes() {
        for copy in 0..2 {
            let (log, mut model) = (OpLog::new().unwrap(), VecDeque::new());
            let (ring, mut rng) = (&log.ring, fastrand::Rng::with_seed(2));
            for number in 1..10_000 {
                ring.keep(number, &change(number).bytes);
                ring.keep(number, b"again");
                model.push_back(change(number));
                let [tail, _] = ring.load(TAIL).unwrap();
                let near = [rng.usize(..16), place(tail.saturating_sub(rng.u64(..2000)))];
                ring.region.copies()[copy][near[rng.usize(..2)]].store(rng.u64(..5), Relaxed);
                if rng.u8(..200) == 0 || ring.is_crowded() {
                    let durable = number.saturating_sub(rng.u64(..20));
                    ring.trim(durable);
                    ring.trim(durable / 2);
                    model.retain(|it| it.number > durable);
                    assert!(model == ring.entries().unwrap());
                }
            }
        }
    }

    #[test]
    fn an_entry_that_is_lost_in_both_copies_is_missed() {
        let log = OpLog::new().unwrap();
        (1..=3).for_each(|number| log.ring.keep(number, b"change"));
        let [tail, _] = log.ring.load(TAIL).unwrap();
        log.ring.region.erase(place(tail) - 1);
        assert_eq!(log.ring.entries(), Err(Damaged));
    }

    #[test]
    #[should_panic(expected = "no room")]
    fn it_never_overwrites_a_change() {
        let log = OpLog::new().unwrap();
        (1..=9).for_each(|number| log.ring.keep(number, &[0; MAX_BYTES]));
    }
}
