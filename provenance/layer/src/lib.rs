//! A layer that records who did what to which file. Declare `Layered<Provenance<YourFs>>`.
//!
//! It only writes events down. Lineage is worked out from them by `wappa-prov`, in user space.
//!
//! ```text
//! calls        turns calls into events
//! journal      numbers them, and holds those that are not yet stored
//! keeper       decides when they are stored: with a change, before one, or in the background
//! shelf        is where they are stored: the base's private storage
//! protocol     is how they are read, through an ioctl that `door` serves and `censor` filters
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod calls;
mod censor;
mod door;
mod generations;
mod journal;
mod keeper;
mod shelf;

#[doc(hidden)]
pub mod event;
#[doc(hidden)]
pub mod protocol;

pub use calls::Provenance;

/// The mount option that limits the record's size. List it in the declaration.
pub const LIMIT_OPTION: &str = "history";
