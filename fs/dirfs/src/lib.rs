//! Shows a backing directory as it is. Mount it with `wappa mount DIR MNT --fs dirfs`.
//!
//! It is a layer that changes nothing yet. Override a call of [`Layer`] to change what it does.

#![no_std]
#![forbid(unsafe_code)]

use wappa::{Context, Declaration, Directory, Failure, Layer, Layered, Mount};

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<Layered<DirFs>>("dirfs", env!("CARGO_PKG_VERSION")).on_directory();

/// The file system.
pub struct DirFs {
    base: Directory,
}

impl Layer for DirFs {
    type Base = Directory;

    /// This lets the host move file data straight to and from the backing files. Remove it if you
    /// override `read` or `write`, or if `mknod` and `open` have to see every new file.
    const FORWARDS_ALL: bool = true;

    fn wrap(_: &Context, _: &Mount, base: Directory) -> Result<DirFs, Failure> {
        Ok(DirFs { base })
    }

    fn base(&self) -> &Directory {
        &self.base
    }
}
