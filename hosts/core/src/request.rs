//! A request while it is being served. Its calls are in `calls`, and its locks in `inode_locks`.

use wappa::posix::Rules;
use wappa::{Attr, Caller, Context, Features, FileSystem, Ino, Result};

use crate::{Attempt, Core};

/// What a transport gets from [`Core::serve`].
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The mount.
    pub core: &'a Core,
    /// Its file system.
    pub fs: &'a dyn FileSystem,
    /// The context of the calls that are the request's work. Their first change marks it as begun.
    pub cx: &'a Context<'a>,
    /// This attempt at it.
    pub attempt: &'a Attempt<'a>,
}

impl<'a> Request<'a> {
    /// The context of calls that are not the request's own work, and so leave no mark.
    #[inline]
    pub fn side_context(&self, caller: Caller) -> Context<'a> {
        Context::new(caller, self.cx.now()).witnessed_by(&self.core.callers)
    }

    /// Whether the file system has a feature.
    #[inline]
    pub fn has(&self, feature: Features) -> bool {
        self.core.config.features.contains(feature)
    }

    /// The rules that take more than one call of the file system.
    #[inline]
    pub fn rules(&self) -> Rules<'a> {
        Rules { fs: self.fs, features: self.core.config.features, cx: self.cx }
    }

    /// An inode's attributes.
    #[inline]
    pub fn getattr(&self, ino: Ino) -> Result<Attr> {
        self.fs.getattr(self.cx, ino)
    }

    /// Whether an earlier attempt had begun to change something.
    #[inline]
    pub fn is_resumed(&self) -> bool {
        self.attempt.earlier.is_some()
    }

    /// Leaves a number for a later attempt. It is stored with the request's next change.
    #[inline]
    pub fn leave_note(&self, note: u64) {
        self.attempt.set_note(note);
    }

    /// If the request is [resumed](Self::is_resumed), the number that was left, or zero.
    #[inline]
    pub fn note_from_last_attempt(&self) -> Option<u64> {
        self.attempt.earlier.map(|mark| mark.note)
    }
}
