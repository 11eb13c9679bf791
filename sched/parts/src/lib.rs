//! What most policies need: a line of waiting tasks, and a way to bring idle CPUs to them.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod idle;
mod line;

pub use idle::IdleCpus;
pub use line::{Line, SavedLine};
