//! The kernel host has no recovery for a failed check to start, so its memory has no checksums.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Seal;

impl Seal {
    pub const OPEN: Seal = Seal;

    #[inline(always)]
    pub fn of<T>(_: &T) -> Seal {
        Seal
    }

    #[inline(always)]
    pub fn verify<T>(self, _: &T) {}
}
