//! The POSIX calls, as methods of a [`Request`](crate::Request).
//!
//! Each takes the locks that it needs, unless the transport holds them already, and each may be
//! repeated after the death of a server. No other request has touched the same names in between, so
//! the names tell how far the earlier attempt got.

mod append;
mod attributes;
mod creation;
mod data;
mod files;
mod listing;
mod lookup;
mod names;
mod volume;

pub use self::attributes::SetAttrOptions;
pub use self::data::{WriteOptions, Written};
pub use self::files::open_flags;
pub use self::listing::Emit;
pub use self::lookup::Reference;
