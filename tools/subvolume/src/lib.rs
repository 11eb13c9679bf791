//! `wappa subvolume` and `wappa try`. `docs/guides/subvolumes.md` is the user's view.
//!
//! The file system makes, copies, deletes and compares subvolumes (`calls`). All else is done here
//! with the caller's own rights, so it gives no access that they do not have.
//!
//! ```text
//! two trees ─► comparison ─► steps ─► stream ─► editor      send and receive
//!                  │           └─► staging ─► editor      try --keep, and restore of a mount's top
//!                  └─► changes                              diff
//! ```

mod calls;
mod changes;
mod commands;
mod comparison;
mod conflicts;
mod editor;
mod listing;
mod restore;
mod staging;
mod steps;
mod stream;
mod temporary;
mod transfer;
mod trial;

pub use commands::{Args, run};
pub use trial::{TryArgs, try_command};
