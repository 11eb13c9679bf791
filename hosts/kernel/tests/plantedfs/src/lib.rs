//! wappafs with planted bugs and its shadow, to test the shadow in the kernel.
//!
//! It panics at every rename and `fallocate`, at a change of a name that begins with `bug`, at a
//! lookup of `bug-in-lookup`, and at a truncation to 12345 bytes. The option `store_bug=NAME` plants
//! one in the store too.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::boxed::Box;

use wappa::host::{Observer, observed};
use wappa::op::{Op, Reply};
use wappa::{Context, Declaration, Failure, FileSystem, Layer, Layered, Mount, Result};
use wappa_shadow::Shadow;
use wappafs::WappaFs;

/// The declaration.
pub static FILE_SYSTEM: Declaration = Declaration::new::<Layered<Planted>>("plantedfs", "1")
    .on_device()
    .with_options(&["store_bug", "commit"])
    .with_shadow::<Shadow>();

struct Bugs;

impl Observer for Bugs {
    fn wants_reads(&self) -> bool {
        true
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        let strikes = match op {
            Op::Mknod { name, .. } | Op::Mkdir { name, .. } | Op::Unlink { name, .. } => {
                name.as_bytes().starts_with(b"bug")
            }
            Op::Lookup { name, .. } => name.as_bytes() == b"bug-in-lookup",
            Op::Setattr { changes, .. } => changes.size == Some(12345),
            Op::Rename(_) | Op::Fallocate { .. } => true,
            _ => false,
        };
        assert!(!strikes, "a planted bug");
        op.apply(fs, cx)
    }
}

struct Planted(Box<dyn FileSystem>);

impl Layer for Planted {
    type Base = Box<dyn FileSystem>;

    fn start_base(cx: &Context, mount: &Mount) -> Result<Self::Base, Failure> {
        #[cfg(target_os = "none")]
        wappa_store::planted::plant(mount.options.get("store_bug").unwrap_or_default());
        Ok(observed(Box::new(WappaFs::init(cx, mount)?), Bugs))
    }

    fn wrap(_: &Context, _: &Mount, base: Self::Base) -> Result<Self, Failure> {
        Ok(Planted(base))
    }

    fn base(&self) -> &Self::Base {
        &self.0
    }
}
