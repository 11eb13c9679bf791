//! Tests for any file system, with no mount.

#![forbid(unsafe_code)]

pub mod crash;
mod disk;
mod journal;
pub mod model;

pub use disk::{Counts, Event, Image, Io, Recording, SimDisk};
pub use journal::MemoryJournal;
