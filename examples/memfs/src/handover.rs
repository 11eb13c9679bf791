//! The state that a live upgrade passes to the next version. The files exist only in this version's
//! memory, so all of them are copied, and the pause grows with their size.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use wappa::{Attr, Ino, State};

use crate::directory::Child;

/// The saved state has its own types, so that the structures in memory can change without changing
/// its format.
#[derive(Serialize, Deserialize)]
pub struct SavedTree {
    pub limit_bytes: u64,
    pub next_ino: u64,
    pub generation: u32,
    pub inodes: Vec<SavedInode>,
}

impl State for SavedTree {
    const NAME: &str = "memfs";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct SavedInode {
    pub attr: Attr,
    pub xattrs: Vec<(ByteBuf, ByteBuf)>,
    pub body: SavedBody,
}

#[derive(Serialize, Deserialize)]
pub enum SavedBody {
    /// The pages, by their numbers.
    File(Vec<(u64, ByteBuf)>),
    Directory(SavedDirectory),
    Symlink(ByteBuf),
    Special,
}

#[derive(Serialize, Deserialize)]
pub struct SavedDirectory {
    pub parent: Ino,
    pub next_position: u64,
    /// Each entry keeps its position, so that open listings can continue after the upgrade.
    pub entries: Vec<(u64, ByteBuf, Child)>,
}
