//! Memory that belongs to the host: numbered pages, with the locks to share them.
//!
//! State that is kept here, with page numbers in place of pointers, does not depend on the code or
//! the process that made it. In a server the pages are shared memory.
//!
//! Locking has two tiers, so that walking a structure writes to no shared cache line:
//!
//! - Any number of threads hold a [`Shared`] view. They read [`Kind::Stable`] pages freely, and
//!   lock each [`Kind::Latched`] page that they read or write.
//! - One thread holds the [`Exclusive`] view. It allocates, frees and changes any page.
//!
//! Views must not nest, and should not be held across I/O. Using a free page is a panic.
//!
//! In a server that can be recovered, so is using a page that a stray write has changed. See
//! [`guard`](crate::guard) for the state that lies elsewhere.

#[cfg_attr(target_os = "none", path = "no_seals.rs")]
pub(crate) mod seals;
pub(crate) mod transfer;

use core::cell::UnsafeCell;
use core::num::NonZeroU32;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::guard::VERIFIES;
use crate::sync::{ReadGuard, RwLock, ShardedLock, ShardedWriteGuard, WriteGuard};
use crate::{Errno, Result, sys};

/// The size of a page.
pub const PAGE_BYTES: usize = 4096;

/// The contents of a page.
pub type Page = [u8; PAGE_BYTES];

/// How many free pages keep their memory for reuse.
const MAX_SPARE: u32 = 128;

/// A page's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PageId(NonZeroU32);

impl PageId {
    /// The page with this number. Zero stands for none.
    #[inline]
    pub fn new(number: u32) -> Option<PageId> {
        NonZeroU32::new(number).map(PageId)
    }

    /// The number.
    #[inline]
    pub fn get(self) -> u32 {
        self.0.get()
    }
}

/// Who may change a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Only the exclusive view, so reading takes no lock.
    Stable = 1,
    /// Any view, under the page's own lock.
    Latched = 2,
}

/// What is known about a page. All zeros is a free page, and it holds no pointer.
#[repr(C)]
pub(crate) struct Frame {
    /// Lockdep does not see it, since pages of different uses lie at different places in the order.
    latch: RwLock<()>,
    next_free: Option<PageId>,
    /// Zero, or a `Kind`.
    kind: u8,
    used: AtomicBool,
}

#[cfg(not(target_os = "none"))]
impl Frame {
    pub(crate) fn is_free(&self) -> bool {
        self.kind == 0
    }
}

/// A stack of free pages, linked through their frames.
#[derive(Default)]
struct FreeList {
    top: Option<PageId>,
    len: u32,
}

impl FreeList {
    fn push(&mut self, table: &mut sys::PageTable, id: PageId) {
        table.frame_mut(id.get()).next_free = self.top.replace(id);
        self.len += 1;
    }

    fn pop(&mut self, table: &sys::PageTable) -> Option<PageId> {
        let id = self.top?;
        let frame = table.frame(id.get());
        assert!(!VERIFIES || frame.kind == 0, "a stray write has changed the list of free pages");
        self.top = frame.next_free;
        self.len -= 1;
        Some(id)
    }
}

/// What every view can do.
///
/// Invariant: a page whose frame has a kind is backed by memory. The table and the kinds change
/// only through `&mut View`.
pub struct View {
    table: sys::PageTable,
    /// The highest number given out.
    highest: u32,
    /// Free pages that have memory.
    spare: FreeList,
    /// Free pages that have none.
    vacant: FreeList,
    /// For tests: which reservation from now fails, if any does.
    #[cfg(not(target_os = "none"))]
    failing: u64,
}

/// A mount's pages.
pub struct Pages {
    lock: ShardedLock,
    view: UnsafeCell<View>,
}

// SAFETY: `view` is reached only under `lock`, as a read-write lock would have it, and a shared
// view changes a page only under that page's latch.
unsafe impl Sync for Pages {}

impl Pages {
    /// An empty set of pages.
    pub fn new() -> Result<Pages> {
        let (spare, vacant) = Default::default();
        let view = View::new(sys::PageTable::new()?, 0, spare, vacant);
        Ok(Pages { lock: ShardedLock::default(), view: UnsafeCell::new(view) })
    }

    /// For tests: fails the `nth` reservation from now, or none for zero. Returns how far away the
    /// last such failure still was.
    #[doc(hidden)]
    #[cfg(not(target_os = "none"))]
    pub fn fail_reservation(&self, nth: u64) -> u64 {
        core::mem::replace(&mut self.exclusive().view_mut().failing, nth)
    }

    /// Waits for a shared view.
    #[inline]
    pub fn shared(&self) -> Shared<'_> {
        Shared { _held: self.lock.read(), pages: self }
    }

    /// Waits for the exclusive view.
    pub fn exclusive(&self) -> Exclusive<'_> {
        Exclusive { _held: self.lock.write(), pages: self }
    }

    /// The exclusive view, if nobody has any view.
    pub fn try_exclusive(&self) -> Option<Exclusive<'_>> {
        Some(Exclusive { _held: self.lock.try_write()?, pages: self })
    }
}

impl View {
    fn new(table: sys::PageTable, highest: u32, spare: FreeList, vacant: FreeList) -> View {
        View {
            table,
            highest,
            spare,
            vacant,
            #[cfg(not(target_os = "none"))]
            failing: 0,
        }
    }

    /// Reads a page, waiting for its latch if it has one.
    #[inline(always)]
    pub fn read(&self, id: PageId) -> PageRef<'_> {
        let page = self.read_unverified(id);
        self.verify_once(id);
        page
    }

    /// The same, for bytes that go to the device: the page is verified even if this request has
    /// done that before.
    #[inline(always)]
    pub fn read_afresh(&self, id: PageId) -> PageRef<'_> {
        let page = self.read_unverified(id);
        self.verify(id);
        page
    }

    /// Waits for a latched page, to change it. Take several in the order of their numbers.
    #[inline]
    pub fn write(&self, id: PageId) -> PageMut<'_> {
        let (frame, memory) = self.find(id);
        assert!(frame.kind == Kind::Latched as u8, "a stable page needs the exclusive view");
        let latch = frame.latch.write();
        PageMut { memory, _resealing: self.open_latched(id), _latch: latch }
    }

    /// Whether the page was allocated, read or written since the last time this was asked.
    pub fn take_used(&self, id: PageId) -> bool {
        self.table.frame(id.get()).used.swap(false, Relaxed)
    }

    #[inline(always)]
    fn read_unverified(&self, id: PageId) -> PageRef<'_> {
        let (frame, memory) = self.find(id);
        let latch = (frame.kind == Kind::Latched as u8).then(|| frame.latch.read());
        PageRef { memory, _latch: latch }
    }

    #[inline(always)]
    fn find(&self, id: PageId) -> (&Frame, NonNull<Page>) {
        let frame = self.table.frame(id.get());
        assert!(frame.kind != 0, "the page is free");
        if !frame.used.load(Relaxed) {
            frame.used.store(true, Relaxed);
        }
        (frame, self.table.memory(id.get()))
    }

    fn release_spare(&mut self, keep: u32) {
        while self.spare.len > keep
            && let Some(id) = self.spare.pop(&self.table)
        {
            self.table.release(id.get());
            self.vacant.push(&mut self.table, id);
        }
    }
}

/// A view that other threads have too.
pub struct Shared<'a> {
    pages: &'a Pages,
    _held: ReadGuard<'a, ()>,
}

impl Deref for Shared<'_> {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        // SAFETY: the lock is held for reading, so there is no `&mut View`.
        unsafe { &*self.pages.view.get() }
    }
}

/// The only view.
pub struct Exclusive<'a> {
    pages: &'a Pages,
    _held: ShardedWriteGuard<'a>,
}

impl Deref for Exclusive<'_> {
    type Target = View;

    #[inline]
    fn deref(&self) -> &View {
        // SAFETY: the lock is held for writing, and `view_mut` borrows `self` mutably.
        unsafe { &*self.pages.view.get() }
    }
}

impl Exclusive<'_> {
    /// Makes sure that the next `count` calls of `alloc` through this view succeed.
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        let view = self.view_mut();
        #[cfg(not(target_os = "none"))]
        if count > 0 && view.failing > 0 {
            view.failing -= 1;
            if view.failing == 0 {
                return Err(Errno::ENOMEM);
            }
        }
        while (view.spare.len as usize) < count {
            let fresh = || view.highest.checked_add(1).and_then(PageId::new);
            let id = view.vacant.top.or_else(fresh).ok_or(Errno::ENOMEM)?;
            view.table.back(id.get())?;
            if view.vacant.pop(&view.table).is_none() {
                view.highest = id.get();
            }
            view.spare.push(&mut view.table, id);
        }
        Ok(())
    }

    /// Takes a reserved page. It holds zeros, or what this mount left in it.
    ///
    /// # Panics
    ///
    /// If no page was reserved.
    pub fn alloc(&mut self, kind: Kind) -> PageId {
        let view = self.view_mut();
        let Some(id) = view.spare.pop(&view.table) else { panic!("no page was reserved") };
        let frame = view.table.frame_mut(id.get());
        frame.kind = kind as u8;
        *frame.used.get_mut() = true;
        view.open_unverified(id);
        id
    }

    /// Gives a page back.
    pub fn free(&mut self, id: PageId) {
        let view = self.view_mut();
        let kind = core::mem::take(&mut view.table.frame_mut(id.get()).kind);
        assert!(kind != 0, "the page is free");
        view.spare.push(&mut view.table, id);
    }

    /// Changes a page of either kind.
    #[inline]
    pub fn page_mut(&mut self, id: PageId) -> &mut Page {
        // SAFETY: the page is backed, and borrowing the only view mutably excludes all other use.
        unsafe { self.open_page(id).as_mut() }
    }

    /// Changes two different pages.
    pub fn pair_mut(&mut self, first: PageId, second: PageId) -> (&mut Page, &mut Page) {
        assert!(first != second, "a page cannot be borrowed twice");
        // SAFETY: as in `page_mut`, and different pages do not overlap.
        unsafe { (self.open_page(first).as_mut(), self.open_page(second).as_mut()) }
    }

    #[inline(always)]
    fn open_page(&mut self, id: PageId) -> NonNull<Page> {
        let (_, memory) = self.find(id);
        self.view_mut().open(id);
        memory
    }

    #[inline]
    fn view_mut(&mut self) -> &mut View {
        // SAFETY: the lock is held for writing, and `self` is borrowed mutably.
        unsafe { &mut *self.pages.view.get() }
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.view_mut().reseal_opened();
        self.view_mut().release_spare(MAX_SPARE);
    }
}

/// A page being read.
pub struct PageRef<'a> {
    memory: NonNull<Page>,
    _latch: Option<ReadGuard<'a, ()>>,
}

impl Deref for PageRef<'_> {
    type Target = Page;

    #[inline]
    fn deref(&self) -> &Page {
        // SAFETY: the page is backed while the view is borrowed. Writers need either the latch,
        // which is held if the page has one, or `&mut View`.
        unsafe { self.memory.as_ref() }
    }
}

/// A latched page being changed.
pub struct PageMut<'a> {
    memory: NonNull<Page>,
    _resealing: seals::Resealing<'a>,
    _latch: WriteGuard<'a, ()>,
}

impl Deref for PageMut<'_> {
    type Target = Page;

    #[inline]
    fn deref(&self) -> &Page {
        // SAFETY: the page is backed while the view is borrowed, and the latch keeps others out.
        unsafe { self.memory.as_ref() }
    }
}

impl DerefMut for PageMut<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Page {
        // SAFETY: as in `deref`, and `self` is borrowed mutably.
        unsafe { self.memory.as_mut() }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn pages_keep_their_contents_while_others_come_and_go() {
        let pages = Pages::new().unwrap();
        let take = |count: u32| -> Vec<PageId> {
            let mut view = pages.exclusive();
            view.reserve(count as usize).unwrap();
            let ids: Vec<_> = (0..count).map(|_| view.alloc(Kind::Latched)).collect();
            ids.iter().for_each(|&id| view.page_mut(id).fill(id.get() as u8));
            ids
        };
        let (kept, freed) = (take(3000), take(3000));
        freed.iter().for_each(|&id| pages.exclusive().free(id));
        let again = take(3000);
        assert!(again.iter().all(|id| freed.contains(id)));
        for &id in kept.iter().chain(&again) {
            assert_eq!(*pages.shared().read(id), [id.get() as u8; PAGE_BYTES]);
        }
    }

    #[test]
    fn a_shared_view_keeps_the_exclusive_one_out() {
        let pages = Pages::new().unwrap();
        let shared = pages.shared();
        assert!(pages.try_exclusive().is_none());
        drop(shared);
        assert!(pages.try_exclusive().is_some());
    }

    #[test]
    #[should_panic(expected = "the page is free")]
    fn a_freed_page_cannot_be_read() {
        let pages = Pages::new().unwrap();
        let mut view = pages.exclusive();
        view.reserve(1).unwrap();
        let id = view.alloc(Kind::Stable);
        view.free(id);
        view.read(id);
    }
}
