//! A buffer of many blocks that is made of small allocations.

use alloc::vec::Vec;
use core::hash::{Hash, Hasher};
use core::ops::Range;

use wappa::pages::Page;

use super::Buffer;
use crate::layout::BLOCK_BYTES;

const SEGMENT_BLOCKS: usize = 16;
const SEGMENT_BYTES: usize = SEGMENT_BLOCKS * BLOCK_BYTES;

/// Blocks on their way to the device.
#[derive(Default)]
pub(crate) struct Staging(Vec<Buffer>);

impl Staging {
    pub fn grow_to(&mut self, blocks: usize) {
        let segments = blocks.div_ceil(SEGMENT_BLOCKS).max(self.0.len());
        self.0.resize_with(segments, || Buffer::small(SEGMENT_BLOCKS));
    }

    pub fn block(&mut self, index: usize) -> &mut Page {
        &mut self.0[index / SEGMENT_BLOCKS].as_chunks_mut().0[index % SEGMENT_BLOCKS]
    }

    /// The slices that hold `bytes`, in order.
    pub fn slices(&self, bytes: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let segments = self.0.iter().enumerate();
        segments.filter_map(move |(index, segment)| Some(&segment[part(index, &bytes)?]))
    }

    pub fn slices_mut(&mut self, bytes: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        let segments = self.0.iter_mut().enumerate();
        segments.filter_map(move |(index, segment)| Some(&mut segment[part(index, &bytes)?]))
    }
}

/// Only the addresses count, since the contents mean nothing between two uses.
impl Hash for Staging {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.iter().for_each(|segment| segment.as_ptr_range().hash(hasher));
    }
}

/// Which bytes of a segment lie in `bytes`, if any do.
fn part(segment: usize, bytes: &Range<usize>) -> Option<Range<usize>> {
    let within = |byte: usize| byte.saturating_sub(segment * SEGMENT_BYTES).min(SEGMENT_BYTES);
    Some(within(bytes.start)..within(bytes.end)).filter(|part| !part.is_empty())
}
