//! Keeps reads from a mount's image from changing what the program sees.
//!
//! Closing any descriptor of a file releases the process's POSIX locks on it. So a file is either
//! locked by the program or opened by the library, and never both. A lock from before the last
//! `exec` is unknown here, but the server does not name an image on which there is a lock.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use wappa_client::raw::ImageRules;

use crate::descriptors::PrivateFd;
use crate::intercept::signals;
use crate::process;

const UNUSED: u8 = 0;
const OPENED: u8 = 1;
const LOCKED: u8 = 2;

/// By a hash of the file's identity. Files that share an entry are only read more slowly.
static USES: [AtomicU8; 4096] = [const { AtomicU8::new(UNUSED) }; _];

/// The library closes its files, and with them the image, before the process changes its ids.
pub const RULES: ImageRules = ImageRules {
    may_open: |identity| use_of(identity).fetch_max(OPENED, SeqCst) != LOCKED,
    keep: |image| Some(Box::new(PrivateFd::copy_of(image).ok()?)),
    survives_sigbus: signals::catches_sigbus,
};

fn use_of((device, ino): (u64, u64)) -> &'static AtomicU8 {
    &USES[((ino ^ device << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % USES.len()]
}

/// Closes the file, if it is an image, before the program locks it. The caller holds no lock.
pub fn before_lock(identity: (u64, u64)) {
    if use_of(identity).compare_exchange(UNUSED, LOCKED, SeqCst, SeqCst) == Err(OPENED)
        && let Ok(mut process) = process::exclusive()
    {
        process.release_descriptors();
        use_of(identity).store(LOCKED, SeqCst);
    }
}
