//! The bytes of a regular file, as a sparse set of pages.
//!
//! The file's size is kept with its attributes. Every byte past the size is kept zero, so extending
//! a file takes no work.

use alloc::{boxed::Box, collections::BTreeMap, vec, vec::Vec};
use core::ops::Range;

use serde_bytes::ByteBuf;
use wappa::{Result, Span};

use crate::space::Charge;

pub const PAGE_BYTES: u64 = 4096;

pub struct Contents {
    pages: BTreeMap<u64, Box<[u8]>>,
    charge: Charge,
}

impl Contents {
    pub fn new(charge: Charge) -> Contents {
        Contents { pages: BTreeMap::new(), charge }
    }

    pub fn save(&self) -> Vec<(u64, ByteBuf)> {
        self.pages.iter().map(|(&index, page)| (index, page.to_vec().into())).collect()
    }

    pub fn restore(&mut self, pages: Vec<(u64, ByteBuf)>) -> Result<()> {
        self.charge.grow(pages.len() as u64 * PAGE_BYTES)?;
        self.pages.extend(pages.into_iter().map(|(index, page)| (index, page.into_boxed_slice())));
        Ok(())
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.pages.len() as u64 * PAGE_BYTES
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) {
        let span = Span::new(offset, buffer.len() as u64);
        for index in pages_of(span) {
            let (in_page, in_span) = overlap(index, span);
            match self.pages.get(&index) {
                Some(page) => buffer[in_span].copy_from_slice(&page[in_page]),
                None => buffer[in_span].fill(0),
            }
        }
    }

    /// Writes everything, or nothing if there is no room.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let span = Span::new(offset, data.len() as u64);
        self.allocate(span)?;
        for (&index, page) in self.pages.range_mut(pages_of(span)) {
            let (in_page, in_span) = overlap(index, span);
            page[in_page].copy_from_slice(&data[in_span]);
        }
        Ok(())
    }

    /// Allocates a page for each hole in `span`. If there is no room for all of them, it allocates
    /// none.
    pub fn allocate(&mut self, span: Span) -> Result<()> {
        let wanted = pages_of(span);
        let missing = wanted.end - wanted.start - self.pages.range(wanted.clone()).count() as u64;
        self.charge.grow(missing.saturating_mul(PAGE_BYTES))?;
        for index in wanted {
            self.pages.entry(index).or_insert_with(|| vec![0; PAGE_BYTES as usize].into());
        }
        Ok(())
    }

    pub fn zero(&mut self, span: Span) {
        for (&index, page) in self.pages.range_mut(pages_of(span)) {
            page[overlap(index, span).0].fill(0);
        }
    }

    /// Frees the whole pages of `span`, and zeroes the rest of it.
    pub fn punch(&mut self, span: Span) {
        let first = span.offset.div_ceil(PAGE_BYTES);
        let whole = first..first.max(span.end() / PAGE_BYTES);
        let freed = self.pages.extract_if(whole, |_, _| true).count();
        self.charge.shrink(freed as u64 * PAGE_BYTES);
        self.zero(span);
    }

    pub fn next_data(&self, offset: u64) -> Option<u64> {
        let (index, _) = self.pages.range(offset / PAGE_BYTES..).next()?;
        Some(offset.max(index * PAGE_BYTES))
    }

    pub fn next_hole(&self, offset: u64) -> u64 {
        let first = offset / PAGE_BYTES;
        let pages = self.pages.range(first..).zip(first..);
        let unbroken = pages.take_while(|&((&index, _), expected)| index == expected).count();
        offset.max((first + unbroken as u64) * PAGE_BYTES)
    }
}

fn pages_of(span: Span) -> Range<u64> {
    if span.len == 0 { 0..0 } else { span.offset / PAGE_BYTES..span.end().div_ceil(PAGE_BYTES) }
}

/// The bytes that page `index` and `span` share, first as a range within the page and then as a
/// range within the span.
fn overlap(index: u64, span: Span) -> (Range<usize>, Range<usize>) {
    let page = Span::new(index * PAGE_BYTES, PAGE_BYTES);
    let (start, end) = (page.offset.max(span.offset), page.end().min(span.end()));
    let from = |origin: u64| (start - origin) as usize..(end - origin) as usize;
    (from(page.offset), from(span.offset))
}
