//! What the direct host and its clients share. `docs/internals/direct.md` explains the design.
//!
//! ```text
//! handshake  how a client finds the listener, and gets its memory there
//! ring       a client's memory: slots for requests, their data, and its caches' cells
//! protocol   who may touch a slot or a cell when; the part that is model-checked
//! polling    whether to poll before sleeping
//! message    the requests and answers
//! cache      what a write cache holds
//! leases     the versions that leases rest on, which every client may read
//! image      where a file's blocks lie, for a client that reads them by itself
//! ```
//!
//! A client can write anything to its ring at any time. So no reference to its bytes is ever made
//! in the server, and no word of it is an index or a length before it has been checked.

mod cache;
mod image;
mod leases;
mod mapping;
mod message;
#[cfg(test)]
mod model;
mod polling;
mod protocol;
mod ring;

pub mod handshake;

pub use cache::{Cache, OVERWRITE_BYTES, is_overwrite, latest_overwrites};
pub use image::{BLOCK_BYTES, Block, ImageName, WINDOW_BLOCKS};
pub use leases::{Lease, LeaseTable};
pub use message::{Answer, AttrChange, Entry, Error, Examined, NewTime, Place, Request, Result};
pub use polling::Polling;
pub use protocol::{Doorbell, Fill, Rung, Slot};
pub use ring::{
    ANSWER_BYTES, Bytes, CACHE_BYTES, CACHES, DATA_BYTES, MAX_WORKERS, REQUEST_BYTES, Ring, SLOTS,
};
