//! The results of calls.

use alloc::{string::String, vec::Vec};

use serde::{Deserialize, Serialize};

use crate::{
    Attr, Caching, DirEntry, Errno, FileType, Handle, Ino, Lock, Mapping, Name, Ready, Result,
    StatFs,
};

macro_rules! replies {
    ($($(#[$doc:meta])* $variant:ident($(#[$field:meta])* $type:ty),)*) => {
        /// What an [`Op`](super::Op) that succeeds returns. `try_into` takes the value out, and
        /// fails with `EPROTO` if it is of another type.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reply {
            $($(#[$doc])* $variant($(#[$field])* $type),)*
        }

        $(
            impl From<$type> for Reply {
                fn from(value: $type) -> Reply {
                    Reply::$variant(value)
                }
            }

            impl TryFrom<Reply> for $type {
                type Error = Errno;

                fn try_from(reply: Reply) -> Result<$type> {
                    if let Reply::$variant(value) = reply { Ok(value) } else { Err(Errno::EPROTO) }
                }
            }
        )*
    };
}

// The order of the variants is the encoding: add new ones at the end.
replies! {
    /// From a call that returns nothing.
    Done(()),
    /// From a call that finds, makes or changes an inode.
    Attr(Attr),
    /// From `Create`.
    Created((Attr, Handle)),
    /// From `Open` and `Opendir`.
    Handle(Handle),
    /// From `Parent`.
    Ino(Ino),
    /// From `Read`, `Readlink`, `Getxattr` and `Listxattr`.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// From `Seek`, `Trim` and `Shrink`.
    Number(u64),
    /// From `Readdir`. A listing has ended when there are none.
    Entries(Vec<Entry>),
    /// From `Statfs`.
    StatFs(StatFs),
    /// From `Getlk`.
    Lock(Option<Lock>),
    /// From `Ioctl`: its result, and what it left in the data.
    Ioctl((u32, Vec<u8>)),
    /// From `Map`, `Reserve` and `Allocate`.
    Mapping(Mapping),
    /// From `PrivateScan`.
    Private(Vec<PrivateItem>),
    /// From `Counters`.
    Counters(Vec<(String, u64)>),
    /// From `Caching`.
    Caching(Caching),
    /// From `Poll`.
    Ready(Ready),
    /// From `WriteInline` and `Tune`.
    Flag(bool),
}

/// A [`DirEntry`] that owns its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "serde_bytes")]
    name: Vec<u8>,
    ino: Ino,
    file_type: FileType,
    next: u64,
}

impl Entry {
    /// The entry. It fails if a decoded name is not a legal one.
    pub fn get(&self) -> Result<DirEntry<'_>> {
        Ok(DirEntry::new(Name::new(&self.name)?, self.ino, self.file_type, self.next))
    }
}

impl From<DirEntry<'_>> for Entry {
    fn from(DirEntry { name, ino, file_type, next }: DirEntry) -> Entry {
        Entry { name: name.as_bytes().to_vec(), ino, file_type, next }
    }
}

/// An item of a layer's private storage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrivateItem {
    /// The key.
    pub key: u128,
    /// The value.
    #[serde(with = "serde_bytes")]
    pub value: Vec<u8>,
}
