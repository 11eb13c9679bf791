//! cryptfs over a backing directory. `../README.md` tells how to use it.

#![no_std]

pub use cryptfs::ON_DIRECTORY as FILE_SYSTEM;
