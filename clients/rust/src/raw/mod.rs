//! The direct door as it is, for the preloaded library: a call may be declined. It may change in any
//! release.
//!
//! ```text
//! channel      the connection, and one request's way there and back
//! client       the calls by name
//! file         the calls on an open file, and its write cache
//! names        attributes, absent names and parked handles, under leases
//! blocks       read data, under leases
//! ```

mod blocks;
mod channel;
mod client;
mod file;
mod names;

pub use client::Client;
pub use file::File;
pub use wappa::{Attr, Errno, FileType};
pub use wappa_ring::{Entry, Error, Place, Result};
