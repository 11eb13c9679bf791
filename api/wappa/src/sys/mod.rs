//! The services' two back ends, which offer the same items:
//!
//! - `wait(word, expected, timeout)` sleeps if `word` holds `expected`, until `wake_one` or
//!   `wake_all` on it, the timeout, or no reason. `idle` is the same for a worker between steps.
//! - `before_locking` does nothing, except in a test that switches threads there.
//! - `Thread`, the clocks, `random`, and facts about the processor.
//! - `Socket` is a TCP socket whose calls fail with `EAGAIN` rather than wait. Its `wait` may end early.
//! - `Seal` is the checksum of a value, and in the kernel nothing.
//! - `PageTable` holds a frame for each page number up to the highest that was ever backed, and
//!   memory for each page between `back` and `release`. Asking beyond its frames is a panic.
//!   `share` describes all that as a `PageMemory`, of which `adopt` makes a table elsewhere.

#[cfg(target_os = "none")]
mod kernel;
#[cfg(target_os = "none")]
mod kernel_pages;
#[cfg(target_os = "none")]
mod kernel_seal;
#[cfg(target_os = "none")]
mod kernel_socket;
#[cfg(not(any(target_os = "none", feature = "shuttle")))]
pub(crate) mod pause;
#[cfg(not(target_os = "none"))]
mod seal;
#[cfg(not(target_os = "none"))]
mod shared_memory;
#[cfg(not(target_os = "none"))]
mod socket;
#[cfg(not(target_os = "none"))]
#[cfg_attr(feature = "shuttle", path = "shuttle.rs")]
mod threads;
#[cfg(not(target_os = "none"))]
mod user;

#[cfg(target_os = "none")]
pub use kernel_pages::PageMemory;
#[cfg(target_os = "none")]
pub(crate) use {kernel::*, kernel_pages::PageTable, kernel_seal::Seal, kernel_socket::Socket};
#[cfg(not(target_os = "none"))]
pub(crate) use {seal::Seal, shared_memory::PageTable, socket::Socket, threads::*, user::*};
#[cfg(not(target_os = "none"))]
pub use {seal::verify_memory, shared_memory::PageMemory};

/// The timeout of a wait for a lock. It never ends, but tells the kernel host to look for a deadlock.
pub(crate) const FOR_A_LOCK: Option<core::time::Duration> = match cfg!(target_os = "none") {
    true => Some(core::time::Duration::from_nanos(u64::MAX - 1)),
    false => None,
};
