//! The ring of entries, from the oldest change that is not durable to the newest.
//!
//! An entry is a record: its position, kind and length, a number, and some bytes. Positions count
//! words through all laps. An entry exists once the *tail* has moved past it, so a successor knows
//! exactly how much it must be able to read.
//!
//! Once threads meet at the tail, they append to [segments](segments) of their own.

mod segments;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::sync::Mutex;
use zerocopy::IntoBytes;

use crate::faults;
use crate::memory::Region;
use segments::Lanes;

/// 8 MiB.
const LAP_WORDS: u64 = 1 << 20;
/// The longest entry runs over the end of the lap, into as much spare room.
const MAX_BYTES: usize = 1 << 20;
const HEAD_WORDS: usize = 3;
pub const WORDS: usize = ENTRIES + LAP_WORDS as usize + MAX_BYTES / size_of::<u64>() + 512;

// Places in the region, a cache line apart.
const HEAD: usize = 0;
/// The position after the last entry, and the highest number of a change before it.
const TAIL: usize = 8;
/// The last durable change. Only with it can a missing number be told from a lost commit, so while
/// it is unknown, changes are kept in order.
const DURABLE: usize = 16;
/// The last change that the server found here when it started.
const RESUMED: usize = 24;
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
    /// So many words follow that belong to one lane.
    Segment,
}

const KINDS: [Kind; 5] = [Kind::Change, Kind::Call, Kind::Return, Kind::Answer, Kind::Segment];

#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    pub kind: Kind,
    pub number: u64,
    pub bytes: Vec<u8>,
}

/// An entry that is about to be written.
#[derive(Clone, Copy)]
struct Draft<'a> {
    kind: Kind,
    number: u64,
    parts: &'a [&'a [u8]],
    /// How many it takes in the ring.
    words: u64,
}

impl<'a> Draft<'a> {
    fn new(kind: Kind, number: u64, parts: &'a [&'a [u8]]) -> Draft<'a> {
        let len = parts.iter().map(|part| part.len()).sum();
        Draft { kind, number, parts, words: words_for(len) }
    }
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
    lanes: Lanes,
    trimming: Mutex<()>,
    /// How many words were in use when this process last looked.
    used: AtomicU64,
}

fn place(position: u64) -> usize {
    ENTRIES + (position % LAP_WORDS) as usize
}

/// How many words an entry takes, with its checksum.
const fn words_for(bytes: usize) -> u64 {
    (HEAD_WORDS + bytes.div_ceil(size_of::<u64>()) + 1) as u64
}

/// The kind, and the length in bytes.
fn shape(word: u64) -> Option<(Kind, usize)> {
    let (kind, len) = (*KINDS.get((word >> 32) as usize)?, word as u32 as usize);
    (len <= MAX_BYTES).then_some((kind, len))
}

/// Ends the server, so that the supervisor reports the loss.
fn fatal<T>(damaged: Damaged) -> T {
    panic!("{damaged}")
}

impl Ring {
    pub(crate) fn new(region: Region) -> Ring {
        let (appending, lanes, trimming, used) = Default::default();
        Ring { region, appending, lanes, trimming, used }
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
        let is_durable = |it: &Entry| it.kind != Kind::Change || Some(it.number) <= self.durable();
        self.entries().is_ok_and(|entries| entries.iter().all(is_durable))
    }

    /// Keeps a change, unless it is being redone. Threads may call this in any order.
    ///
    /// # Panics
    ///
    /// If it cannot. That ends the server before anyone has seen the change.
    pub fn keep(&self, sequence: u64, change: &[u8]) {
        faults::point();
        let is_kept = self.load(RESUMED).is_ok_and(|[last]| sequence <= last)
            || self.append(Kind::Change, sequence, &[change]);
        assert!(is_kept, "the op log has no room for change {sequence}");
        faults::point();
    }

    /// Keeps the answer to a request, for a successor to give. Returns whether there was room.
    pub fn keep_answer(&self, request: u64, answer: &[&[u8]]) -> bool {
        self.append(Kind::Answer, request, answer)
    }

    /// Returns whether there was room.
    pub(crate) fn append(&self, kind: Kind, number: u64, parts: &[&[u8]]) -> bool {
        let draft = Draft::new(kind, number, parts);
        if self.append_in_lane(draft) {
            return true;
        }
        let record = &mut self.appending.lock();
        let Some(tail) = self.make_room(kind, draft.words) else { return false };
        self.region.store(TAIL, &self.write(tail, draft, record));
        true
    }

    /// Returns the tail, if so many words fit there. The last quarter of the ring is for changes alone.
    fn make_room(&self, kind: Kind, words: u64) -> Option<[u64; 2]> {
        let tail @ [end, _] = self.load(TAIL).unwrap_or_else(fatal);
        let used = end + words - self.load::<1>(HEAD).unwrap_or_else(fatal)[0];
        let limit = if kind == Kind::Change { LAP_WORDS } else { LAP_WORDS / 4 * 3 };
        let fits = used <= limit && words <= words_for(MAX_BYTES);
        fits.then(|| self.used.store(used, Relaxed)).map(|()| tail)
    }

    /// Writes an entry at a tail, by way of `record`, and returns the next tail.
    fn write(&self, [position, last]: [u64; 2], draft: Draft, record: &mut Vec<u64>) -> [u64; 2] {
        let Draft { kind, number, parts, words } = draft;
        record.clear();
        record.extend([position, (kind as u64) << 32, number]);
        record.resize(words as usize - 1, 0);
        let mut len = 0;
        for part in parts {
            record[HEAD_WORDS..].as_mut_bytes()[len..][..part.len()].copy_from_slice(part);
            len += part.len();
        }
        record[1] |= len as u64;
        self.region.store(place(position), record);
        [position + words, if kind == Kind::Change { last.max(number) } else { last }]
    }

    /// Notes that the changes up to `sequence` are durable, and drops what lies before all others.
    pub fn trim(&self, sequence: u64) {
        let _alone = self.trimming.lock();
        // A commit and a checkpoint may report out of order.
        let sequence = sequence.max(self.durable().unwrap_or(0));
        self.region.store(DURABLE, &[sequence]);
        let (head, tail) = self.ends().unwrap_or_else(fatal);
        self.close_segments();
        let (head, newest) = self.position_after(sequence, head, tail).unwrap_or_else(fatal);
        let _still = self.appending.lock();
        let [tail, last] = self.load(TAIL).unwrap_or_else(fatal);
        if newest > last {
            self.region.store(TAIL, &[tail, newest]);
        }
        self.region.store(HEAD, &[head]);
        self.used.store(tail - head, Relaxed);
    }

    /// Where the first later change lies, with its call; and the newest change before that.
    fn position_after(&self, sequence: u64, head: u64, tail: u64) -> Result<(u64, u64), Damaged> {
        let (mut position, mut after, mut newest) = (head, head, 0);
        while position < tail {
            let (kind, number, next) = self.skim(position)?;
            let last = match kind {
                Kind::Change => Some(number),
                Kind::Segment => Some(self.load::<2>(segments::tail_place(position))?[1]),
                _ => None,
            };
            match last {
                Some(last) if last > sequence => return Ok((after, newest)),
                Some(last) => (after, newest) = (next, newest.max(last)),
                None => {}
            }
            position = next;
        }
        Ok((tail, newest))
    }

    /// An entry's kind and number, and the position after it and its segment.
    fn skim(&self, position: u64) -> Result<(Kind, u64, u64), Damaged> {
        // Copies that agree need no checksum.
        let (word, number) = match [1, 2].map(|at| self.region.peek(place(position) + at)) {
            [[a, b], [c, d]] if a == b && c == d => (a, c),
            _ => self.read(position).map(|record| (record[1], record[2]))?,
        };
        let (kind, len) = shape(word).ok_or(Damaged)?;
        let segment_words = if kind == Kind::Segment { number } else { 0 };
        Ok((kind, number, position + words_for(len) + segment_words))
    }

    /// Whether it has no segment, and the changes that are not durable lie in order with no gap.
    pub fn is_in_order(&self) -> bool {
        let _alone = self.trimming.lock();
        let Ok((mut position, tail)) = self.ends() else { return false };
        let Some(mut last) = self.durable() else { return true };
        while position < tail {
            position = match self.skim(position) {
                Ok((Kind::Change, number, next)) if number == last + 1 => {
                    last = number;
                    next
                }
                Ok((Kind::Change | Kind::Segment, ..)) | Err(Damaged) => return false,
                Ok((.., next)) => next,
            };
        }
        true
    }

    /// All entries, with those of each segment in its place. No server may be appending.
    pub(crate) fn entries(&self) -> Result<Vec<Entry>, Damaged> {
        // A death may have come between the copies.
        [HEAD, DURABLE, RESUMED].into_iter().for_each(|at| self.region.repair::<1>(at));
        self.region.repair::<2>(TAIL);
        let ((head, tail), mut entries) = (self.ends()?, Vec::new());
        self.used.store(tail - head, Relaxed);
        self.read_between(head, tail, &mut entries).map(|()| entries)
    }

    fn read_between(
        &self,
        mut position: u64,
        end: u64,
        to: &mut Vec<Entry>,
    ) -> Result<(), Damaged> {
        while position < end {
            let record = self.read(position)?;
            let ((kind, len), number) = (shape(record[1]).ok_or(Damaged)?, record[2]);
            let mut next = position + words_for(len);
            if kind == Kind::Segment {
                self.region.repair::<2>(segments::tail_place(position));
                let [filled, _] = self.load(segments::tail_place(position))?;
                self.read_between(position + segments::FIRST_ENTRY, filled, to)?;
                next += number;
            } else {
                to.push(Entry {
                    kind,
                    number,
                    bytes: record[HEAD_WORDS..].as_bytes()[..len].to_vec(),
                });
            }
            position = next;
        }
        Ok(())
    }

    fn read(&self, position: u64) -> Result<Vec<u64>, Damaged> {
        let mut shapes = self.region.peek(place(position) + 1).into_iter().filter_map(shape);
        let intact = shapes.find_map(|(_, len)| {
            let mut record = vec![0; words_for(len) as usize - 1];
            (self.region.load(place(position), &mut record) && record[0] == position)
                .then_some(record)
        });
        intact.ok_or(Damaged)
    }

    /// Starts a server on a volume that has the changes up to `durable`. It redoes those up to `last`.
    pub(crate) fn resume(&self, durable: u64, last: u64) {
        self.region.store(DURABLE, &[durable]);
        self.region.store(RESUMED, &[last]);
    }

    /// Forgets the last durable change, since a successor of the first release would not update it.
    pub fn hand_over(&self) {
        self.region.erase(DURABLE);
    }

    pub(crate) fn durable(&self) -> Option<u64> {
        self.load(DURABLE).ok().map(|[durable]| durable)
    }

    /// The highest number of a change outside the present segments, or zero.
    pub(crate) fn last(&self) -> Result<u64, Damaged> {
        self.load(TAIL).map(|[_, last]| last)
    }

    fn ends(&self) -> Result<(u64, u64), Damaged> {
        let _still = self.appending.lock();
        Ok((self.load::<1>(HEAD)?[0], self.load::<2>(TAIL)?[0]))
    }

    fn load<const N: usize>(&self, at: usize) -> Result<[u64; N], Damaged> {
        let mut record = [0; N];
        if self.region.load(at, &mut record) { Ok(record) } else { Err(Damaged) }
    }
}

#[cfg(test)]
mod tests;
