//! A layer that records who did what to which file. Declare `Layered<Provenance<YourFs>>`.
//!
//! The layer only stores events. `wappa-prov` derives lineage from them, in user space.
//!
//! ```text
//! calls          turns calls into events
//! journal        numbers the events, and buffers those that are not yet stored
//! recorder       decides when to store them: with a change, before one, or in the background
//! storage        keeps them in the base's private storage
//! protocol       defines the control ioctl, through which they are read
//! control        serves that ioctl
//! access_filter  removes what a reader may not see
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod access_filter;
mod calls;
mod control;
mod generations;
mod journal;
mod recorder;
mod storage;

#[doc(hidden)]
pub mod event;
#[doc(hidden)]
pub mod protocol;

pub use calls::Provenance;

/// The mount option that limits the record's size. List it in the declaration.
pub const LIMIT_OPTION: &str = "history";
