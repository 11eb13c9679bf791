//! Calls that a panic has cut short, by the same rules as in a server.
//!
//! A call leaves a *mark* with its first change. One without a mark has changed nothing, and simply
//! runs again. So does one with a mark, unless it is listed here.

use core::cell::Cell;

use wappa::{Attr, Errno, FileType, Ino, Name, Recorder, Result, XattrMode};

use super::{Call, names};
use crate::abi;

/// Keeps a call's mark up to date.
pub struct Marker<'a> {
    mark: &'a Cell<abi::Mark>,
    chosen: Cell<[u64; 2]>,
}

impl<'a> Marker<'a> {
    pub fn new(mark: &'a mut abi::Mark) -> Marker<'a> {
        Marker { chosen: mark.chosen.into(), mark: Cell::from_mut(mark) }
    }
}

impl Recorder for Marker<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        self.chosen.set([self.chosen.get()[1], proposed]);
        proposed
    }

    fn publish(&self, _: u64) {
        self.mark.set(abi::Mark { chosen: self.chosen.get(), is_set: 1, only_looks: 0 });
    }
}

/// What the earlier attempts at a call have left.
#[derive(Clone, Copy)]
pub struct Earlier {
    chosen: [u64; 2],
    only_looks: bool,
}

impl Earlier {
    pub fn of(mark: &abi::Mark) -> Option<Earlier> {
        let earlier = Earlier { chosen: mark.chosen, only_looks: mark.only_looks != 0 };
        (mark.is_set != 0).then_some(earlier)
    }

    /// Whether the call is to run, now that its work has not been found done.
    pub fn may_run(self) -> Result<()> {
        if self.only_looks { Err(Errno::EIO) } else { Ok(()) }
    }

    /// Whether a call on one name is done. The host has kept its directory locked all along.
    #[cold]
    pub fn has_changed_name(self, call: &Call, op: u32, entry: &abi::Entry) -> Result<bool> {
        let found = match op {
            abi::TMPFILE => self.nameless_file(call),
            _ => look_up(call, &entry.name)?,
        };
        if let (Some(attr), abi::MKNOD..=abi::TMPFILE) = (&found, op) {
            names::answer(entry, attr);
        }
        Ok(found.is_none() == matches!(op, abi::UNLINK | abi::RMDIR))
    }

    /// The file with no name that was made, whose number is among those that were drawn.
    fn nameless_file(self, call: &Call) -> Option<Attr> {
        let drawn = self.chosen.into_iter().filter(|&number| number != 0);
        drawn.filter_map(|number| call.fs.getattr(call.cx, Ino(number)).ok()).find(|attr| {
            let is_new = attr.nlink == 0 && attr.ctime == call.cx.now();
            is_new && attr.mode.file_type() == FileType::Regular
        })
    }
}

fn look_up(call: &Call, name: &abi::Bytes) -> Result<Option<Attr>> {
    match call.fs.lookup(call.cx, call.ino, Name::new(name.get())?) {
        Err(Errno::ENOENT) => Ok(None),
        found => found.map(Some),
    }
}

/// Whether the old name is gone, or stands for another inode.
#[cold]
pub fn has_renamed(call: &Call, args: &abi::MarkedRename) -> Result<bool> {
    Ok(look_up(call, &args.rename.from)?.is_none_or(|attr| attr.ino.0 != args.moved))
}

#[cold]
pub fn setxattr(call: &Call, xattr: &abi::Xattr) -> Result<()> {
    call.fs.setxattr(call.cx, call.ino, xattr.name.get(), xattr.value.get(), XattrMode::Either)
}

#[cold]
pub fn removexattr(call: &Call, name: &abi::Bytes) -> Result<()> {
    match call.fs.removexattr(call.cx, call.ino, name.get()) {
        Err(Errno::ENODATA) => Ok(()),
        outcome => outcome,
    }
}
