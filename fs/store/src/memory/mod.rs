//! The containers in which the store keeps data outside the trees.
//!
//! They have two duties, which the code that uses them can then ignore:
//!
//! - **They allocate in small steps.** In the kernel an allocation of more than 128 KiB can fail,
//!   and a smaller one cannot. A commit or a checkpoint cannot be undone once it has begun, so it
//!   keeps what is large in a [`List`] or in [`Staging`].
//! - **They detect stray writes** (see [`wappa::guard`]). [`CheckedPage`], [`List`] and [`Queue`]
//!   verify a checksum whenever they are read, as the host's pages do for the trees' nodes. A value
//!   that decides what is written must wait for I/O in one of these, and not in a local variable.
//!
//! [`Buffer`] and [`Staging`] have no checksum of their own. The commits and nodes that are written
//! from them have one already, which `log::CommitBuffer` and `tree::NodeBatch` verify after the
//! write.

mod buffer;
mod list;
mod queue;
mod staging;

pub(crate) use buffer::{Buffer, CheckedPage, Pool};
pub(crate) use list::List;
pub(crate) use queue::Queue;
pub(crate) use staging::Staging;

/// Panics if a stray write has changed `what`. In the kernel, `is_intact` is never called.
#[inline]
#[track_caller]
pub(crate) fn verify(what: &str, is_intact: impl FnOnce() -> bool) {
    assert!(!wappa::guard::VERIFIES || is_intact(), "a stray write has changed {what}");
}
