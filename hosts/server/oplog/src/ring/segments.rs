//! Parts of the ring that belong to one *lane*, so that threads need not share the ring's tail.
//!
//! A segment is an entry, then a tail of its own, then room for other entries. It is the lane's until
//! it is full or the ring is trimmed. So changes lie in no order, and a server that dies can leave a
//! number missing. Nobody has seen that change, since it is kept before it is visible.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::guard::Guarded;
use wappa::sync::Mutex;

use super::{Draft, Kind, Ring, fatal, place, words_for};

const LANES: usize = 16;
/// 32 KiB.
const SEGMENT_WORDS: u64 = 4096;
const TAIL_WORDS: u64 = 3;
/// Where a segment's entries begin.
pub(super) const FIRST_ENTRY: u64 = words_for(0) + TAIL_WORDS;

pub(super) fn tail_place(segment: u64) -> usize {
    place(segment + words_for(0))
}

#[derive(Default)]
struct Lane {
    /// The position of its segment.
    segment: Option<Guarded<u64>>,
    /// The room in which an entry is put together.
    record: Vec<u64>,
}

#[derive(Default)]
#[repr(align(64))]
struct CacheAligned(Mutex<Lane>);

/// A lane's lock is taken before the ring's `appending`.
#[derive(Default)]
pub(super) struct Lanes {
    lanes: Box<[CacheAligned; LANES]>,
    /// Whether threads have met since the ring was last trimmed.
    pub is_contended: AtomicBool,
    needs_order: AtomicBool,
}

impl Ring {
    /// Whether changes may be kept out of order.
    pub fn takes_any_order(&self) -> bool {
        !self.lanes.needs_order.load(Relaxed) && self.durable().is_some()
    }

    /// Changes that. While they may not, no entry goes into a segment.
    pub fn allow_any_order(&self, is_allowed: bool) {
        self.lanes.needs_order.store(!is_allowed, Relaxed);
        self.close_segments();
    }

    /// Returns whether that was possible and of use.
    #[inline]
    pub(super) fn append_in_lane(&self, draft: Draft) -> bool {
        if !self.lanes.is_contended.load(Relaxed) {
            if self.appending.is_locked() {
                self.lanes.is_contended.store(true, Relaxed);
            }
            return false;
        }
        draft.words <= SEGMENT_WORDS / 4 && self.append_to_segment(draft).is_some()
    }

    fn append_to_segment(&self, draft: Draft) -> Option<()> {
        let lane = &mut *self.lanes.lanes[wappa::sync::lane() % LANES].0.lock();
        let with_tail = |segment| (segment, self.load(tail_place(segment)).unwrap_or_else(fatal));
        let has_room =
            |&(segment, [end, _]): &(u64, [u64; 2])| end + draft.words <= segment + SEGMENT_WORDS;
        let open = lane.segment.map(|segment| with_tail(*segment)).filter(has_room);
        let (segment, tail) = open.or_else(|| self.open_segment(lane).map(with_tail))?;
        self.region.store(tail_place(segment), &self.write(tail, draft, &mut lane.record));
        Some(())
    }

    fn open_segment(&self, lane: &mut Lane) -> Option<u64> {
        if !self.takes_any_order() {
            return None;
        }
        let record = &mut self.appending.lock();
        let tail @ [segment, last] = self.make_room(Kind::Segment, SEGMENT_WORDS)?;
        self.write(tail, Draft::new(Kind::Segment, SEGMENT_WORDS - words_for(0), &[]), record);
        self.region.store(tail_place(segment), &[segment + FIRST_ENTRY, 0]);
        self.region.store(super::TAIL, &[segment + SEGMENT_WORDS, last]);
        lane.segment = Some(Guarded::new(segment));
        Some(segment)
    }

    /// After this, no segment that was there before changes any more.
    pub(super) fn close_segments(&self) {
        self.lanes.is_contended.store(false, Relaxed);
        self.lanes.lanes.iter().for_each(|lane| lane.0.lock().segment = None);
    }
}
