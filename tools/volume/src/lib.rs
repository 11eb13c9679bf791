//! The jobs on a volume.
//!
//! Each module has a job's command-line arguments, and a function `run` that does the job for one
//! file system's [`wappa::Declaration`]. Every server program has these jobs as subcommands, because
//! only that program contains the file system's code. They use no host: a job on a mount reaches
//! the file system through ioctls.

mod contents;
mod meter;
mod mounted;
mod view;

pub mod fsck;
pub mod grow;
pub mod inspect;
pub mod mkfs;
pub mod replay;
pub mod scrub;
pub mod tune;
