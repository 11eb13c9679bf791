//! A queue of bytes in the host's pages.
//!
//! Only growing it takes the exclusive view. Pages that have been drained are used again.

use alloc::collections::VecDeque;
use core::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use wappa::Result;
use wappa::guard::Guarded;
use wappa::pages::{Exclusive, Kind, PAGE_BYTES, PageId, View};

/// Growing by several pages at a time keeps the exclusive view rare.
const GROWTH_PAGES: usize = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Queue {
    pages: VecDeque<Guarded<PageId>>,
    /// Where in the first page the bytes start.
    start: usize,
    len: usize,
}

/// It takes the same time however long the queue is, since each page's number has its own guard.
impl Hash for Queue {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Queue { pages, start, len } = self;
        (pages.front(), pages.len(), pages.capacity(), start, len).hash(hasher);
    }
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn room(&self) -> usize {
        self.pages.len() * PAGE_BYTES - self.start - self.len
    }

    /// This cannot fail if as many pages as `bytes` fill have just been freed through `view`.
    pub fn make_room(&mut self, view: &mut Exclusive, bytes: usize) -> Result<()> {
        let missing = bytes.saturating_sub(self.room()).div_ceil(PAGE_BYTES);
        let mut reserve = |pages| view.reserve(pages).map(|()| pages);
        let pages =
            reserve(missing.next_multiple_of(GROWTH_PAGES)).or_else(|_| reserve(missing))?;
        self.pages.extend((0..pages).map(|_| Guarded::new(view.alloc(Kind::Latched))));
        Ok(())
    }

    /// Appends `head` and then `rest`, for which there is room. Each page is opened only once.
    pub fn push<'a>(&mut self, view: &View, mut head: &'a [u8], mut rest: &'a [u8]) {
        while head.len() + rest.len() > 0 {
            let end = self.start + self.len;
            let mut space = &mut view.write(*self.pages[end / PAGE_BYTES])[end % PAGE_BYTES..];
            for bytes in [&mut head, &mut rest] {
                let len = bytes.len().min(space.len());
                space[..len].copy_from_slice(&bytes[..len]);
                (space, *bytes) = (&mut space[len..], &bytes[len..]);
                self.len += len;
            }
        }
    }

    /// Fills `out` from the front, where there are that many bytes.
    pub fn pop(&mut self, view: &View, mut out: &mut [u8]) {
        while !out.is_empty() {
            let stored = &view.read_afresh(*self.pages[0])[self.start..];
            let (part, rest) = out.split_at_mut(out.len().min(stored.len()));
            part.copy_from_slice(&stored[..part.len()]);
            self.len -= part.len();
            self.start = (self.start + part.len()) % PAGE_BYTES;
            if self.start == 0 {
                self.pages.rotate_left(1);
            }
            out = rest;
        }
        if self.len == 0 {
            self.start = 0;
        }
    }
}
