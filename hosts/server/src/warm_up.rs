//! What a standby does while it waits, so that its recovery takes few page faults.

use std::hint::black_box;
use std::os::fd::AsFd;
use std::time::Duration;

use wappa::pages::{Kind, PAGE_BYTES, Pages};

use crate::link::{Link, readable};

/// A standby that is needed at once, or for an upgrade, is better off without this.
const DELAY: Duration = Duration::from_millis(20);
/// Redoing a full log takes about so many steps' worth of the heap, and as much of the store's pages.
const STEPS: usize = 48;
const STEP_PAGES: usize = 16;

/// Returns pages that have memory but are all free, unless an order has come before any were made.
pub fn until_order(link: &Link) -> Option<Pages> {
    let has_order = |timeout| readable([link.as_fd()], Some(timeout)).map_or(true, |[it]| it);
    if has_order(DELAY) {
        return None;
    }
    // SAFETY: these only set numbers. The allocator is to keep what is freed here, and to use it for
    // the large buffers too.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
    let (pages, mut heap, mut taken) = (Pages::new().ok()?, Vec::new(), Vec::new());
    for _ in (0..STEPS).take_while(|_| !has_order(Duration::ZERO)) {
        heap.push(black_box(vec![1u8; STEP_PAGES * PAGE_BYTES]));
        let mut view = pages.exclusive();
        view.reserve(STEP_PAGES).ok()?;
        for _ in 0..STEP_PAGES {
            let page = view.alloc(Kind::Stable);
            view.page_mut(page).fill(0);
            taken.push(page);
        }
    }
    let mut view = pages.exclusive();
    taken.into_iter().for_each(|page| view.free(page));
    drop(view);
    Some(pages)
}
