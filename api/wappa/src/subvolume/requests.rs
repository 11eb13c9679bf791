//! The ioctls that carry the calls on subvolumes on every host, and who may make those calls.
//!
//! A request comes through an open directory, and names others by paths below that. So it changes
//! nothing outside a bind mount or a `chroot`. It does not see what is mounted on those paths.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::ioctl::Descriptor;
use crate::maintenance::{IOCTL_BYTES, pack, read_write_command, unpack};
use crate::op::Message;
use crate::posix::{self, Rules};
use crate::{
    Access, Attr, ChangedPaths, Context, CopyOptions, Difference, Errno, FileSystem, FileType, Ino,
    Mode, Name, Result, Span, Subvolume,
};

/// Takes a [`Change`]. `wappa.ko` knows this number too.
pub const CHANGE_SUBVOLUME: u32 = 1 << 30 | (IOCTL_BYTES as u32) << 16 | 0xb9 << 8 | 0x5a;
/// Takes a [`Query`], and gives its answer.
pub const QUERY_SUBVOLUMES: u32 = read_write_command(0x5b);

/// Names with slashes between them, or none.
pub type RelativePath = Vec<u8>;

/// A change of one subvolume.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are the calls' arguments")]
pub enum Change {
    Create { path: RelativePath, umask: u16 },
    Copy { source: RelativePath, path: RelativePath, how: CopyOptions },
    Delete { path: RelativePath },
    Limit { path: RelativePath, bytes: u64 },
}

/// A question about subvolumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are the calls' arguments")]
pub enum Query {
    /// Gives an `Option<Subvolume>`.
    Next { first: u64 },
    /// Gives a `u64`.
    Usage { path: RelativePath },
    /// Gives a `Vec<Difference>`, with one for each pair of inodes.
    Compare { pairs: Vec<(Ino, Ino)>, offset: u64 },
    /// Gives an `Option<ChangedPaths>`.
    NextChange { old: RelativePath, new: RelativePath, first: u128 },
}

impl Query {
    /// So many pairs fit into an ioctl, and so do their differences.
    pub const MAX_PAIRS: usize = 160;
}

impl Message<'_> for Change {}
impl Message<'_> for Query {}
impl Message<'_> for u64 {}
impl Message<'_> for Option<Subvolume> {}
impl Message<'_> for Vec<Difference> {}
impl Message<'_> for Option<ChangedPaths> {}

#[inline(never)]
pub(crate) fn serve(
    fs: &dyn FileSystem,
    cx: &Context,
    descriptor: &dyn Descriptor,
    top: Ino,
    command: u32,
    data: &mut [u8],
) -> Result<()> {
    let request = Request { rules: Rules { fs, features: fs.config().features, cx }, top };
    if command == CHANGE_SUBVOLUME {
        return request.change(unpack(data)?, descriptor);
    }
    match unpack(data)? {
        Query::Next { first } => pack(&request.next(first)?, data),
        Query::Usage { path } => {
            pack(&fs.subvolume_usage(cx, request.resolve(&path, Access::EXECUTE)?.ino)?, data)
        }
        Query::Compare { pairs, offset } => pack(&request.compare(&pairs, offset)?, data),
        Query::NextChange { old, new, first } => {
            pack(&request.next_change(&old, &new, first)?, data)
        }
    }
}

struct Request<'a> {
    rules: Rules<'a>,
    top: Ino,
}

impl Request<'_> {
    /// Asks for write access last, since the kernel host then freezes the volume.
    #[inline(never)]
    fn change(&self, change: Change, descriptor: &dyn Descriptor) -> Result<()> {
        let Rules { fs, cx, .. } = self.rules;
        match change {
            Change::Create { path, umask } => {
                let (dir, name) = self.changeable_parent(&path)?;
                let new =
                    self.rules.new_inode(&dir, Mode::new(FileType::Directory, 0o777), umask)?;
                descriptor.check_writable()?;
                fs.make_subvolume(cx, dir.ino, name, &new)
            }
            Change::Copy { source, path, how } => {
                let source = self.owned(&source)?.ino;
                let (dir, name) = self.changeable_parent(&path)?;
                posix::may_extend(&dir)?;
                descriptor.check_writable()?;
                fs.copy_subvolume(cx, source, dir.ino, name, &how)
            }
            Change::Delete { path } => {
                let (dir, name) = self.changeable_parent(&path)?;
                let root = match self.owned(&path) {
                    // The file system still has to invalidate a name that went just before a crash.
                    Err(Errno::ENOENT) => Ino::ROOT,
                    root => root.and_then(|it| posix::may_remove(&dir, &it).map(|()| it.ino))?,
                };
                descriptor.check_writable()?;
                fs.delete_subvolume(cx, dir.ino, name, root)
            }
            Change::Limit { path, bytes } => {
                let root = self.owned(&path)?.ino;
                descriptor.check_writable()?;
                fs.limit_subvolume(cx, root, bytes)
            }
        }
    }

    /// Passes over the subvolumes that the caller cannot reach.
    #[inline(never)]
    fn next(&self, mut first: u64) -> Result<Option<Subvolume>> {
        while let Some(found) = self.rules.fs.next_subvolume(self.rules.cx, self.top, first)? {
            match self.resolve(&found.path, Access::READ | Access::EXECUTE) {
                Err(Errno::EACCES | Errno::ENOENT) => first = found.number + 1,
                outcome => return outcome.map(|_| Some(found)),
            }
        }
        Ok(None)
    }

    /// Names are told only to those who may list the directories that have them.
    #[inline(never)]
    fn next_change(&self, old: &[u8], new: &[u8], first: u128) -> Result<Option<ChangedPaths>> {
        let Rules { fs, cx, .. } = self.rules;
        let (old, new) = (self.resolve(old, Access::EXECUTE)?, self.resolve(new, Access::EXECUTE)?);
        let Some(change) = fs.next_change(cx, old.ino, new.ino, first)? else { return Ok(None) };
        for (root, path) in [(old.ino, &change.old), (new.ino, &change.new)] {
            let Some(path) = path else { continue };
            self.find(root, path, Access::READ | Access::EXECUTE)?;
        }
        Ok(Some(change))
    }

    /// Where a file has changed is told only to those who may read it.
    #[inline(never)]
    fn compare(&self, pairs: &[(Ino, Ino)], offset: u64) -> Result<Vec<Difference>> {
        let Rules { fs, cx, .. } = self.rules;
        let compare = |&(old, new): &(Ino, Ino)| {
            let mut difference = fs.compare(cx, old, new, offset)?;
            if let Some(span) = &mut difference.data {
                let file = fs.getattr(cx, new)?;
                if self.require(&file, Access::READ).is_err() {
                    *span = Span::new(offset, file.size.saturating_sub(offset));
                }
            }
            Ok(difference)
        };
        pairs.iter().map(compare).collect()
    }

    /// The directory at `path`. The caller needs the rights `on_the_way` to those before it.
    fn resolve(&self, path: &[u8], on_the_way: Access) -> Result<Attr> {
        Some(self.find(self.top, path, on_the_way)?)
            .filter(|it| it.mode.is_dir())
            .ok_or(Errno::ENOTDIR)
    }

    /// The same for any inode, and from `top`.
    fn find(&self, top: Ino, path: &[u8], on_the_way: Access) -> Result<Attr> {
        let Rules { fs, cx, .. } = self.rules;
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(fs.getattr(cx, top)?, |dir, name| {
            if !dir.mode.is_dir() {
                return Err(Errno::ENOTDIR);
            }
            self.require(&dir, on_the_way)?;
            fs.lookup(cx, dir.ino, Name::new(name)?)
        })
    }

    fn owned(&self, path: &[u8]) -> Result<Attr> {
        let dir = self.resolve(path, Access::EXECUTE)?;
        if [0, dir.uid].contains(&self.rules.cx.caller().uid) { Ok(dir) } else { Err(Errno::EPERM) }
    }

    /// The directory that has the last name of `path`, and that name.
    fn changeable_parent<'a>(&self, path: &'a [u8]) -> Result<(Attr, Name<'a>)> {
        let (parent, name) =
            path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1));
        let dir = self.resolve(parent, Access::EXECUTE)?;
        self.require(&dir, Access::WRITE | Access::EXECUTE)?;
        Ok((dir, Name::new(name)?))
    }

    fn require(&self, inode: &Attr, rights: Access) -> Result<()> {
        let is_allowed = self.rules.cx.caller().uid == 0 || self.rules.permits(inode, rights)?;
        if is_allowed { Ok(()) } else { Err(Errno::EACCES) }
    }
}
