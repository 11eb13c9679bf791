//! A client for mounts made with `wappa mount --host direct`. It sends file calls to the server
//! through shared memory, and so bypasses the kernel.
//!
//! ```no_run
//! use wappa_client::{Mount, Open};
//!
//! let mount = Mount::connect("/mnt/data")?;
//! let file = mount.open("logs/today", Open::new().write().create(0o644))?;
//! file.write_all_at(b"hello", 0)?;
//! // These two work in the shared buffer, which saves a copy.
//! file.write_with(5, 6, |buffer| buffer.copy_from_slice(b" world"))?;
//! let spaces = file.read_with(0, 11, |bytes| bytes.iter().filter(|&&b| b == b' ').count())?;
//! file.close()?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Whatever the server does not serve directly goes through the kernel, with the same result. A
//! [`Mount`] acts with the ids and the umask that the process had when it connected, and neither it
//! nor its files may be used in a forked child.

mod file;
mod mount;
#[doc(hidden)]
pub mod raw;

pub use file::{File, Open};
pub use mount::Mount;
pub use wappa::{Attr, FileType, Timestamp};
