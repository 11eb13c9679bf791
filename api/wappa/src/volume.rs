//! The arguments and results of `mkfs`, `fsck`, `grow` and `inspect`.

use alloc::{string::String, vec::Vec};

/// How to format a volume. The root directory belongs to the caller.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Format {
    /// The volume's label.
    pub label: Vec<u8>,
    /// The version of the format, if it is not to be the newest.
    pub version: Option<u32>,
}

/// How to check a volume.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Check<'a> {
    /// Whether to repair what is wrong. A file system that cannot fails with `EOPNOTSUPP`.
    pub repair: bool,
    /// Whether to read all file data too, if the file system can tell that it is damaged.
    pub data: bool,
    /// Is called now and then with how much of the work is done and how much there is.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// What a check found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// One line about the volume.
    pub summary: String,
    /// One line for each of the first problems, repaired or not.
    pub problems: Vec<String>,
    /// How many problems remain, listed or not.
    pub found: u64,
    /// How many were repaired.
    pub repaired: u64,
}

impl Report {
    const MAX_LISTED: usize = 10_000;

    /// Notes a problem that remains.
    pub fn problem(&mut self, line: core::fmt::Arguments) {
        self.found += 1;
        self.list(line);
    }

    /// Notes a problem that was repaired, with what was lost.
    pub fn mended(&mut self, line: core::fmt::Arguments) {
        self.repaired += 1;
        self.list(line);
    }

    fn list(&mut self, line: core::fmt::Arguments) {
        if self.problems.len() < Self::MAX_LISTED {
            self.problems.push(alloc::fmt::format(line));
        }
    }

    /// Whether no problem remains.
    pub fn is_clean(&self) -> bool {
        self.found == 0
    }
}

/// How to enlarge a volume.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Grow {
    /// How much of the device it is to fill. The file system may round that down.
    pub bytes: u64,
}

impl Grow {
    /// Asks for a volume of `bytes`.
    pub const fn to(bytes: u64) -> Grow {
        Grow { bytes }
    }
}

/// A volume's size before and after it was enlarged. The two may be equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grown {
    /// The size before.
    pub old_bytes: u64,
    /// The size after.
    pub new_bytes: u64,
}

impl Grown {
    /// A result with these fields.
    pub const fn new(old_bytes: u64, new_bytes: u64) -> Grown {
        Grown { old_bytes, new_bytes }
    }
}

/// Something that `wappa inspect` can print, as text or as JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fact {
    /// A count, a size or a place.
    Number(u64),
    /// A time.
    Time(crate::Timestamp),
    /// A name or a sentence, in any bytes.
    Text(Vec<u8>),
    /// Several of a sort.
    List(Vec<Fact>),
    /// Fields, with names in `snake_case`.
    Record(Vec<(&'static str, Fact)>),
}

impl Fact {
    /// Makes a [`Fact::Text`].
    pub fn text(text: impl Into<Vec<u8>>) -> Fact {
        Fact::Text(text.into())
    }
}
