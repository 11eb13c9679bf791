//! In the kernel, pages have no checksums.

use core::marker::PhantomData;

use super::{PageId, View};

pub(super) type Resealing<'a> = PhantomData<&'a View>;

impl View {
    #[inline(always)]
    pub(super) fn verify(&self, _: PageId) {}

    #[inline(always)]
    pub(super) fn verify_once(&self, _: PageId) {}

    #[inline(always)]
    pub(super) fn open_latched(&self, _: PageId) -> Resealing<'_> {
        PhantomData
    }

    #[inline(always)]
    pub(super) fn open(&mut self, _: PageId) {}

    #[inline(always)]
    pub(super) fn open_unverified(&mut self, _: PageId) {}

    #[inline(always)]
    pub(super) fn reseal_opened(&mut self) {}
}
