//! What most policies need: [`Line`], a first-in, first-out queue of waiting tasks, and
//! [`IdleCpus`], which wakes idle CPUs for them.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod idle;
mod line;

/// How many waiting tasks a policy gives away in one call of `hand_over_early`. It holds a lock
/// meanwhile, for about a microsecond.
pub const BATCH: usize = 16;

pub use idle::IdleCpus;
pub use line::{Line, SavedLine};
