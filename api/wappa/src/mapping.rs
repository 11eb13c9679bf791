//! The mapped data path, on which the file system says where bytes lie and the host moves them.

use serde::{Deserialize, Serialize};

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The first byte.
    pub offset: u64,
    /// The number of bytes.
    pub len: u64,
}

impl Span {
    /// The `len` bytes from `offset`.
    pub const fn new(offset: u64, len: u64) -> Span {
        Span { offset, len }
    }

    /// The byte after the last.
    pub const fn end(self) -> u64 {
        self.offset.saturating_add(self.len)
    }
}

/// What backs a part of a file. An address is a byte offset on the mapping's device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extent {
    /// Nothing. It reads as zeros.
    Hole,
    /// Space that is reserved for data that the host has cached. Where the host has none, it reads
    /// as zeros.
    Delayed,
    /// Blocks at this address that read as zeros, whatever they hold. The host writes such a
    /// block whole, and then calls [`written`](crate::FileSystem::written).
    Unwritten(u64),
    /// Data at this address.
    Written(u64),
    /// Data that the file system keeps itself and gives out through
    /// [`read`](crate::FileSystem::read). Only a file's first block can be inline. It stays so
    /// until the host has written that whole block to where `allocate` says.
    Inline,
}

/// The translation of a run of whole blocks of a file.
///
/// It starts at the block that holds the first byte asked about, and may end before or after the
/// last. It is valid until the file's next `reserve`, `unreserve`, `allocate`, `written`,
/// `fallocate`, `share_range` or change of size, or the next change of any subvolume. The host makes all those calls, so it is the host that keeps
/// each file's validity sequence, and checks a mapping without entering the file system.
///
/// A written extent may also start earlier, and outlasts `reserve` and `allocate`. Without
/// [`Features::COPY_ON_WRITE`](crate::Features::COPY_ON_WRITE), a host that knows of one overwrites
/// it without asking, unless it is [shared](Self::shared).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mapping {
    /// The part of the file.
    pub span: Span,
    /// What backs it.
    pub extent: Extent,
    /// From `allocate`, for a copy-on-write: the address of the span's present data, which
    /// `map` goes on giving until `written`. The rest of a block that is written in part comes
    /// from there.
    pub source: Option<u64>,
    /// The device, as an index into [`Mount::devices`](crate::Mount::devices).
    pub device: u8,
    /// Whether this call reserved the whole span, so that a short write may give some back.
    pub fresh: bool,
    /// Whether the file system keeps [checksums](crate::FileSystem#checksums) of the span's blocks.
    #[serde(skip)]
    pub checksums: bool,
    /// Whether other files may have the span's data too. The host then treats the span as if the
    /// file system had [`Features::COPY_ON_WRITE`](crate::Features::COPY_ON_WRITE).
    #[serde(skip)]
    pub shared: bool,
}

impl Mapping {
    /// The longest file that a host offers to [`write_inline`](crate::FileSystem::write_inline).
    pub const MAX_INLINE_BYTES: usize = 960;

    /// A mapping on the first device.
    pub const fn new(span: Span, extent: Extent) -> Mapping {
        let (fresh, checksums, shared) = (false, false, false);
        Mapping { span, extent, source: None, device: 0, fresh, checksums, shared }
    }
}

/// The end of a write that the host made. The device has the data, but was not flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// The part of the file. Every block that it touches is now valid as a whole.
    pub span: Span,
    /// The file is at least this long. Never past the end of `span`.
    pub size: u64,
    /// Whether the write failed, in which case its unwritten blocks must stay unreadable.
    pub failed: bool,
}

impl Completion {
    /// A write that succeeded.
    pub const fn new(span: Span, size: u64) -> Completion {
        Completion { span, size, failed: false }
    }
}
