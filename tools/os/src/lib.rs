//! What Wappa's user-space programs use of the operating system.
//!
//! The server, the jobs on an unmounted volume and the `wappa` command all open images, read the
//! mount table and print messages in the same way. This crate depends on none of them.

mod device;
mod image;
mod trace_reader;

pub mod exit_status;
pub mod installed;
pub mod logging;
pub mod loop_device;
pub mod memory;
mod message_ioctl;
pub mod mount_table;
pub mod packages;
pub mod process;
pub mod report;
pub mod size;
pub mod trace_file;
pub mod volume;

pub use device::{ImageDevice, Monitor, has_lost_a_write};
pub use image::{Image, Use, claim, lengthen, reopen, share_lock_with_udev};
pub use message_ioctl::message_ioctl;
pub use trace_reader::TraceReader;
