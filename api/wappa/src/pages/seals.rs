//! The pages' checksums, or *seals*, which lie beside their frames and so pass to a successor
//! with them.
//!
//! A page is verified when a request first reads it, and whenever it is about to change, since its
//! new seal would hide a stray write for good. It is then *open*, and has no seal until its latch
//! or the exclusive view is let go. A thread that serves no requests verifies at every read.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;

use super::{PageId, Pages, View};
use crate::sys::Seal;

const REMEMBERED: usize = 32;

/// The pages that a thread's present request has verified, each in the place that its number picks.
struct Verified {
    is_serving: Cell<bool>,
    pages: Cell<[u32; REMEMBERED]>,
}

std::thread_local! {
    static VERIFIED: Verified =
        const { Verified { is_serving: Cell::new(false), pages: Cell::new([0; REMEMBERED]) } };
}

/// Says that this thread starts on a request, which trusts no page that an earlier one verified.
#[inline]
pub fn begin_request() {
    VERIFIED.with(|verified| {
        verified.is_serving.set(true);
        verified.pages.set([0; REMEMBERED]);
    });
}

/// Notes a page as verified, and returns whether it was already.
#[inline]
fn remember(id: PageId) -> bool {
    VERIFIED.with(|verified| {
        let place = &verified.pages.as_array_of_cells()[id.get() as usize % REMEMBERED];
        place.replace(id.get()) == id.get() && verified.is_serving.get()
    })
}

#[doc(hidden)]
impl Pages {
    /// Runs `fill`, and seals the pages that it makes only once, at the end.
    pub fn sealing_once<T>(&self, fill: impl FnOnce() -> T) -> T {
        self.exclusive().view_mut().table.defers_seals = true;
        let result = fill();
        self.exclusive().view_mut().table.defers_seals = false;
        result
    }
}

/// Seals a latched page when it is dropped, which must be before the latch is.
pub(super) struct Resealing<'a>(Option<(&'a View, PageId)>);

impl Drop for Resealing<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|&(view, id)| view.reseal(id));
    }
}

/// The caller of each of these has the page in use, and keeps other writers from it.
impl View {
    #[inline]
    pub(super) fn verify(&self, id: PageId) {
        let seal = self.seal(id);
        let is_intact = seal == Seal::OPEN || seal == self.expected_seal(id);
        assert!(is_intact, "a stray write has changed page {}", id.get());
    }

    #[inline]
    pub(super) fn verify_once(&self, id: PageId) {
        if !remember(id) {
            self.verify(id);
        }
    }

    /// A page that is open already is left to the exclusive view, or needs no seal.
    #[inline]
    pub(super) fn open_latched(&self, id: PageId) -> Resealing<'_> {
        self.verify(id);
        Resealing((self.seal(id) != Seal::OPEN).then_some((self, id)))
    }

    #[inline]
    pub(super) fn open(&mut self, id: PageId) {
        if self.seal(id) != Seal::OPEN {
            self.verify(id);
            self.open_unverified(id);
        }
    }

    /// For a page whose contents mean nothing yet.
    pub(super) fn open_unverified(&mut self, id: PageId) {
        self.table.seal(id.get()).store(Seal::OPEN.0, Relaxed);
        if Seal::is_wanted() {
            self.table.opened.push(id);
        }
    }

    pub(super) fn reseal_opened(&mut self) {
        while !self.table.defers_seals
            && let Some(id) = self.table.opened.pop()
        {
            if self.table.frame(id.get()).kind != 0 && self.seal(id) == Seal::OPEN {
                self.reseal(id);
            }
        }
    }

    fn reseal(&self, id: PageId) {
        self.table.seal(id.get()).store(self.expected_seal(id).0, Relaxed);
        remember(id);
    }

    #[inline]
    fn seal(&self, id: PageId) -> Seal {
        Seal(self.table.seal(id.get()).load(Relaxed))
    }

    fn expected_seal(&self, id: PageId) -> Seal {
        let tag = u64::from(id.get()) << 8 | u64::from(self.table.frame(id.get()).kind);
        // SAFETY: a page in use is backed, and the caller keeps writers away.
        Seal::of_page(unsafe { self.table.memory(id.get()).as_ref() }, tag)
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Kind, Pages};
    use super::*;

    /// A page that this request has changed, through either view, and then a stray write.
    fn corrupted(is_latched: bool) -> (Pages, PageId) {
        crate::host::verify_memory(true);
        begin_request();
        let pages = Pages::new().unwrap();
        let mut view = pages.exclusive();
        view.reserve(1).unwrap();
        let id = view.alloc(Kind::Latched);
        view.page_mut(id).fill(7);
        drop(view);
        if is_latched {
            pages.shared().write(id)[0] = 8;
        }
        // SAFETY: the page is backed, and nothing refers to it.
        unsafe { pages.shared().table.memory(id.get()).as_mut()[100] = 0 };
        (pages, id)
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn pages_that_are_sealed_once_are_sealed() {
        crate::host::verify_memory(true);
        let pages = Pages::new().unwrap();
        let id = pages.sealing_once(|| {
            pages.exclusive().reserve(1).unwrap();
            pages.exclusive().alloc(Kind::Latched)
        });
        // SAFETY: the page is backed, and nothing refers to it.
        unsafe { pages.shared().table.memory(id.get()).as_mut()[100] ^= 1 };
        pages.shared().read_afresh(id);
    }

    #[test]
    fn a_request_verifies_a_page_only_once() {
        let (pages, id) = corrupted(true);
        assert_eq!(pages.shared().read(id)[0], 8);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn the_next_request_verifies_it_again() {
        let (pages, id) = corrupted(true);
        begin_request();
        pages.shared().read(id);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn what_goes_to_the_device_is_always_verified() {
        let (pages, id) = corrupted(false);
        pages.shared().read_afresh(id);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn a_latched_change_does_not_cover_up_a_stray_write() {
        let (pages, id) = corrupted(false);
        pages.shared().write(id);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn nor_does_an_exclusive_one() {
        let (pages, id) = corrupted(true);
        pages.exclusive().page_mut(id);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn seals_pass_to_a_successor() {
        let ((pages, id), successor) = (corrupted(false), Pages::new().unwrap());
        let (ledger, memory) = pages.describe().unwrap();
        // SAFETY: `pages` is not used again.
        unsafe { successor.adopt(ledger, memory) }.unwrap();
        begin_request();
        successor.shared().read(id);
    }
}
