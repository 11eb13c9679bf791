//! Layers: file systems that wrap another and forward what they do not change.

use alloc::{boxed::Box, vec::Vec};
use core::ops::{ControlFlow, RangeInclusive};

use crate::abilities::{Abilities, abilities_of};
use crate::fs::{forward_calls, layer_defaults};
use crate::{
    Access, Attr, BackingFile, Caching, ChangedPaths, Check, Checksum, Completion, Config, Context,
    CopyOptions, Difference, DirEntry, Errno, Fact, Failure, Fallocate, FileSystem, Format, Grow,
    Grown, Handle, Handover, Ino, Lock, Mapping, Mount, Moves, Name, NewInode, OpenFlags, Options,
    Ready, Rename, Report, Result, Scrubbed, Seek, SetAttr, Span, StatFs, Subvolume, SyncLevel,
    Takeover, Tune, XattrMode,
};

/// The file system that a [`Layer`] makes of its base. This is the type to declare.
pub struct Layered<L>(pub L);

/// A wrapper around a base file system. Every call of [`FileSystem`] is here, and goes to
/// the base unless the layer overrides it.
///
/// The exception is a change that could bypass the layer's own code. `create` goes through the
/// layer's `mknod` and `open`. A change that is newer than this trait does not reach the base
/// unless the layer passes it on, since an older layer may transform or record the data. For the
/// same reason, the host hears of the base's `backing_file` only if the layer passes that on.
pub trait Layer: Sized + Send + Sync + 'static {
    /// What it wraps. The base formats, checks and grows the volume.
    type Base: FileSystem;

    /// Says that every change goes to the base unless the layer overrides it, even `create` and
    /// those that later releases add. It is for a layer that neither transforms nor records data.
    const FORWARDS_ALL: bool = false;

    /// Starts the base. A layer may give it other devices or options than its own.
    fn start_base(cx: &Context, mount: &Mount) -> Result<Self::Base, Failure> {
        Self::Base::init(cx, mount)
    }

    /// Wraps a base that has just been started.
    fn wrap(cx: &Context, mount: &Mount, base: Self::Base) -> Result<Self, Failure>;

    /// Wraps a base that has just taken a mount over; see [`FileSystem::take_over`]. The
    /// earlier version may have had another layer, or none.
    fn rewrap(
        cx: &Context,
        mount: &Mount,
        base: Self::Base,
        _takeover: &Takeover,
    ) -> Result<Self, Failure> {
        Self::wrap(cx, mount, base)
    }

    /// The base.
    fn base(&self) -> &Self::Base;

    #[doc(hidden)]
    fn abilities() -> Abilities {
        abilities_of!(Self as Layer).over(Self::Base::abilities())
    }

    layer_defaults!();
}

#[deny(clippy::missing_trait_methods, reason = "a call left out would not be forwarded")]
impl<L: Layer> FileSystem for Layered<L> {
    fn init(cx: &Context, mount: &Mount) -> Result<Self, Failure> {
        L::wrap(cx, mount, L::start_base(cx, mount)?).map(Layered)
    }

    fn take_over(cx: &Context, mount: &Mount, state: &Takeover) -> Result<Self, Failure> {
        L::rewrap(cx, mount, L::Base::take_over(cx, mount, state)?, state).map(Layered)
    }

    fn format(cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure> {
        L::Base::format(cx, mount, how)
    }

    fn check(cx: &Context, mount: &Mount, how: &Check) -> Result<Report, Failure> {
        L::Base::check(cx, mount, how)
    }

    fn grow(cx: &Context, mount: &Mount, how: &Grow) -> Result<Grown, Failure> {
        L::Base::grow(cx, mount, how)
    }

    fn inspect(cx: &Context, mount: &Mount, ino: Option<Ino>) -> Result<Fact, Failure> {
        L::Base::inspect(cx, mount, ino)
    }

    fn abilities() -> Abilities {
        L::abilities()
    }

    forward_calls!(|layered| layered.0);
}

/// A file system that is running already, so that a host can put a layer over any.
impl FileSystem for Box<dyn FileSystem> {
    fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
        Err(Failure::new(Errno::EINVAL, "start a file system through its declaration"))
    }

    forward_calls!(|boxed| **boxed);
}
