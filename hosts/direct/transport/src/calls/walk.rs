//! Following a path. Symbolic links and `..` are the kernel's to follow.

use wappa::{Access, Errno, Ino, Name};
use wappa_core::Reference;
use wappa_ring::{Error, Place, Result};

use super::{Call, require};
use crate::paths::Dir;

/// As for a system call, with its NUL.
pub const PATH_BYTES: usize = 4096;

/// Where a walk has ended, or the directory that lacks a name on the way.
pub type Reached<T> = std::result::Result<T, Ino>;

impl<'a> Call<'a> {
    /// The directory that a path leads to.
    pub(super) fn walk(&mut self, at: Place) -> Result<Reached<Dir>> {
        require(at.path.len() < PATH_BYTES && !at.path.starts_with(b"/"))?;
        self.request.lock_tree_shared();
        let root = self.root()?;
        match self.descend(root, at.base_path) {
            Ok(Ok(base)) if base.attr.ino.0 == at.base => self.descend(base, at.path),
            _ => Err(Error::Declined),
        }
    }

    /// The directory that would hold a path's last name, which the caller may search.
    pub(super) fn walk_to_name<'p>(&mut self, at: Place<'p>) -> Result<Reached<(Dir, Name<'p>)>> {
        let start = at.path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let (path, name) = at.path.split_at(start);
        require(at.path.len() < PATH_BYTES)?;
        let name = Name::new(name).map_err(|_| Error::Declined)?;
        Ok(match self.walk(Place { path, ..at })? {
            Ok(dir) => Ok((self.search(dir, name.as_bytes())?, name)),
            Err(lacking) => Err(lacking),
        })
    }

    /// Likewise, if the caller may change its names.
    pub(super) fn walk_to_change<'p>(&mut self, at: Place<'p>) -> Result<(Dir, Name<'p>)> {
        let (dir, name) = self.walk_to_name(at)?.map_err(|_| Errno::ENOENT)?;
        self.check_dir_change(&dir).map(|()| (dir, name))
    }

    pub(super) fn check_dir_change(&self, dir: &Dir) -> Result<()> {
        self.check_change(&dir.attr)?;
        require(self.rules(dir.features).permits(&dir.attr, Access::WRITE | Access::EXECUTE)?)
    }

    #[inline]
    fn search(&self, dir: Dir, name: &[u8]) -> Result<Dir> {
        let is_hidden =
            dir.attr.ino == Ino::ROOT && name == wappa_ring::handshake::HANDLES_DIR.as_bytes();
        require(!is_hidden && self.rules(dir.features).permits(&dir.attr, Access::EXECUTE)?)
            .map(|()| dir)
    }

    fn root(&mut self) -> Result<Dir> {
        match self.transport.paths.get(Ino::ROOT, b"") {
            Some(root) => Ok(root),
            None => {
                let pin = self.request.refer_to(self.fs.getattr(self.cx, Ino::ROOT)?);
                Ok(self.remember(Ino::ROOT, b"", pin))
            }
        }
    }

    fn descend(&mut self, mut dir: Dir, path: &[u8]) -> Result<Reached<Dir>> {
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            let parent = self.search(dir, name)?.attr.ino;
            if name == b"." {
                continue;
            }
            dir = match self.transport.paths.get(parent, name) {
                Some(known) => known,
                None => match self
                    .request
                    .lookup(parent, Name::new(name).map_err(|_| Error::Declined)?)?
                {
                    Some(pin) if pin.attr.mode.is_dir() => self.remember(parent, name, pin),
                    Some(_) => return Err(Error::Declined),
                    None => return Ok(Err(parent)),
                },
            };
        }
        Ok(Ok(dir))
    }

    fn remember(&mut self, parent: Ino, name: &[u8], pin: Reference<'a>) -> Dir {
        let dir = Dir::examine(&self.request, pin.attr);
        let spare = if self.is_steady() {
            self.transport.paths.keep(parent, name, dir, pin)
        } else {
            Some(pin)
        };
        self.pins.extend(spare);
        dir
    }
}
