//! What most policies need: [`Line`], a first-in, first-out queue of waiting tasks, and
//! [`IdleCpus`], which wakes idle CPUs for them.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod idle;
mod line;

pub use idle::IdleCpus;
pub use line::{Line, SavedLine};
