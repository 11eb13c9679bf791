//! Requests that a dead server had begun to carry out.
//!
//! The kernel has kept their directories locked ever since, so the names tell how far they got.

use wappa::{Attr, Errno, FileType, Ino, Name, Rename, Result};

use super::Call;
use crate::attempt::Mark;

impl Call<'_> {
    pub(super) fn is_resumed(&self) -> bool {
        self.attempt.earlier.is_some()
    }

    /// What an earlier attempt has given this name to.
    pub(super) fn made_earlier(&self, name: Name) -> Option<Attr> {
        self.is_resumed().then(|| self.fs.lookup(self.cx, self.ino, name).ok())?
    }

    pub(super) fn unless_made(
        &self,
        name: Name,
        make: impl FnOnce() -> Result<Attr>,
    ) -> Result<Attr> {
        self.made_earlier(name).map_or_else(make, Ok)
    }

    /// The file with no name that an earlier attempt has made. Its number was noted or drawn.
    pub(super) fn made_nameless_earlier(&self) -> Option<Attr> {
        let Mark { noted, chosen } = self.attempt.earlier?;
        let drawn = [noted].into_iter().chain(chosen.map(Ino));
        let mut unclaimed =
            drawn.filter(|&ino| !self.references().is_held_by_others(ino, self.attempt.id()));
        unclaimed.find_map(|ino| {
            let attr = self.fs.getattr(self.cx, ino).ok()?;
            (attr.mode.file_type() == FileType::Regular && attr.nlink == 0).then_some(attr)
        })
    }

    /// Whether an earlier attempt has moved what had the old name.
    pub(super) fn was_moved(&self, rename: &Rename) -> Result<bool> {
        let Some(earlier) = self.attempt.earlier else { return Ok(false) };
        match self.peek(rename.from_dir, rename.from) {
            Err(Errno::ENOENT) => Ok(true),
            found => Ok(found?.ino != earlier.noted),
        }
    }
}
