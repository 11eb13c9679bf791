//! The direct transport with no fallback: the server may decline a call, and the caller must then
//! make it through the kernel. The preloaded library uses this module, which may change in any
//! release.
//!
//! ```text
//! channel      the connection: sending a request and waiting for its answer
//! client       the calls that take a path
//! file         the calls on an open file, and its write cache
//! attributes   the calls on its attributes
//! names        the cache of lookups and of parked handles
//! blocks       the read cache
//! extents      reading a file from the image, with no request
//! image        the volume's image, open and mapped
//! ```

mod attributes;
mod blocks;
mod channel;
mod client;
mod extents;
mod file;
mod image;
mod names;
mod write_cache;

pub use client::Client;
pub use file::File;
pub use image::ImageRules;
pub use wappa::{Attr, Errno, FileType, Timestamp, XattrMode};
pub use wappa_ring::{AttrChange, Entry, Error, NewTime, Place, Result};
