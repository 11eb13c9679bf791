//! The ioctls that carry the calls on subvolumes on every host, and who may make those calls.
//!
//! A request comes through an open directory, and names others by paths below that. So it changes
//! nothing outside a bind mount or a `chroot`. It does not see what is mounted on those paths.

use alloc::{format, string::String, vec::Vec};

use serde::{Deserialize, Serialize};

use crate::ioctl::Descriptor;
use crate::maintenance::{IOCTL_BYTES, pack, read_write_command, unpack};
use crate::op::Message;
use crate::posix::{self, Rules};
use crate::{
    Access, Attr, Context, CopyOptions, Difference, Errno, FileSystem, FileType, Ino, Mode, Move,
    Moves, Name, Result, Span, Subvolume,
};

/// Takes a [`Change`]. `wappa.ko` knows this number too.
pub const CHANGE_SUBVOLUME: u32 = 1 << 30 | (IOCTL_BYTES as u32) << 16 | 0xb9 << 8 | 0x5a;
/// Takes a [`Query`], and gives its answer.
pub const QUERY_SUBVOLUMES: u32 = read_write_command(0x5b);
/// Takes an inode number, since the caller may be unable to open the file. Returns 1 if the file is
/// open for writing, and otherwise 0. Each host answers it by itself.
pub const HAS_WRITER: u32 = read_write_command(0x5e);

/// Names with slashes between them, or none.
pub type RelativePath = Vec<u8>;

/// A change of one subvolume.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are the calls' arguments")]
pub enum Change {
    Create {
        path: RelativePath,
        umask: u16,
    },
    Copy {
        source: RelativePath,
        path: RelativePath,
        how: CopyOptions,
    },
    Delete {
        path: RelativePath,
    },
    Limit {
        path: RelativePath,
        bytes: u64,
    },
    /// Makes the [`PlannedMove`]s that the extended attributes of the directory `staging` list, in so many
    /// parts. No ioctl has room for them.
    MoveAll {
        staging: RelativePath,
        parts: u32,
    },
}

/// First all that a list names is moved into the staging directory, where each has its index in the
/// list for a name. Then those go on that have a place. Paths are as they were before all that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedMove {
    /// What is moved.
    pub from: RelativePath,
    /// Its place, if it is not to stay in the staging directory.
    pub to: Option<RelativePath>,
}

impl PlannedMove {
    /// The most in one list, which bounds the memory that a caller can have the host use.
    pub const MAX_PER_LIST: usize = 1 << 19;

    /// The extended attribute whose value is this part of a list, as a `Vec<PlannedMove>`.
    pub fn attribute(part: u32) -> String {
        format!("user.moves.{part}")
    }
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
    /// Gives [`Changes`].
    Changes { old: RelativePath, new: RelativePath, first: u128 },
}

/// An inode on a path: its name, its number, its type and its links.
pub type Named = (Vec<u8>, Ino, FileType, u32);

/// As many of the places at which two trees may differ as fit into an ioctl.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    /// The ways to those places, from the roots of the old tree and of the new one.
    pub paths: [Vec<Vec<Named>>; 2],
    /// Where the search goes on, unless it has ended.
    pub next: Option<u128>,
}

impl Query {
    /// So many pairs fit into an ioctl, and so do their differences.
    pub const MAX_PAIRS: usize = 160;
}

impl Message<'_> for Change {}
impl Message<'_> for Vec<PlannedMove> {}
impl Message<'_> for Query {}
impl Message<'_> for u64 {}
impl Message<'_> for Option<Subvolume> {}
impl Message<'_> for Vec<Difference> {}
impl Message<'_> for Changes {}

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
        Query::Changes { old, new, first } => pack(&request.changes(&old, &new, first)?, data),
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
            Change::MoveAll { staging, parts } => {
                let moves = self.checked_moves(&staging, parts)?;
                descriptor.check_writable()?;
                fs.move_all(cx, Moves(&moves))
            }
        }
    }

    /// The bytes of the [`Moves`] for a staging directory's list.
    #[inline(never)]
    fn checked_moves(&self, staging: &[u8], parts: u32) -> Result<Vec<u8>> {
        let Rules { fs, cx, .. } = self.rules;
        let staging = self.owned(b"").and_then(|_| self.owned(staging))?;
        posix::may_alter(&staging)?;
        let (mut moves, mut later, mut count) = (Vec::new(), Vec::new(), 0);
        for part in 0..parts {
            let list = fs.getxattr(cx, staging.ino, PlannedMove::attribute(part).as_bytes())?;
            for planned in Vec::<PlannedMove>::decode(&list)? {
                if count == PlannedMove::MAX_PER_LIST {
                    return Err(Errno::E2BIG);
                }
                let index = format!("{count}");
                let parked = (staging.ino, Name::new(index.as_bytes())?);
                let (ino, from) = self.movable(&planned.from)?;
                Move { ino, from, to: parked }.append_to(&mut moves)?;
                if let Some(path) = &planned.to {
                    let to = self.destination(path)?;
                    Move { ino, from: parked, to }.append_to(&mut later)?;
                }
                count += 1;
            }
        }
        moves.try_reserve(later.len())?;
        moves.append(&mut later);
        Ok(moves)
    }

    /// The inode at `path` with its place, if the caller may move it to another directory.
    #[inline(never)]
    fn movable<'a>(&self, path: &'a [u8]) -> Result<(Ino, (Ino, Name<'a>))> {
        let Rules { fs, cx, .. } = self.rules;
        let (dir, name) = self.parent(path)?;
        self.require_control(&dir)?;
        let (inode, uid) = (fs.lookup(cx, dir.ino, name)?, cx.caller().uid);
        posix::may_remove(&dir, &inode)?;
        if uid != 0 && !posix::sticky_permits(&dir, &inode, uid) {
            return Err(Errno::EPERM);
        }
        if inode.mode.is_dir() {
            self.require_control(&inode)?;
        }
        Ok((inode.ino, (dir.ino, name)))
    }

    #[inline(never)]
    fn destination<'a>(&self, path: &'a [u8]) -> Result<(Ino, Name<'a>)> {
        let (dir, name) = self.parent(path)?;
        self.require_control(&dir).and(posix::may_extend(&dir)).map(|()| (dir.ino, name))
    }

    /// The owner of a directory could give itself the right to change it.
    fn require_control(&self, dir: &Attr) -> Result<()> {
        match dir.uid == self.rules.cx.caller().uid {
            true => Ok(()),
            false => self.require(dir, Access::WRITE | Access::EXECUTE),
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

    #[inline(never)]
    fn changes(&self, old: &[u8], new: &[u8], first: u128) -> Result<Changes> {
        /// The most that a name's other fields take, and the reply's own.
        const OVERHEAD_BYTES: usize = 20;
        let Rules { fs, cx, .. } = self.rules;
        let old = self.resolve(old, Access::EXECUTE)?.ino;
        let new = self.resolve(new, Access::EXECUTE)?.ino;
        let (mut changes, mut bytes) = (Changes::default(), 2 * OVERHEAD_BYTES);
        while let Some(change) = fs.next_change(cx, old, new, changes.next.unwrap_or(first))? {
            let ways = [self.way(old, change.old)?, self.way(new, change.new)?];
            bytes += 2 + ways.iter().flatten().map(|it| it.0.len() + OVERHEAD_BYTES).sum::<usize>();
            if bytes > IOCTL_BYTES {
                return changes.next.map(|_| changes).ok_or(Errno::ENAMETOOLONG);
            }
            changes.paths.iter_mut().zip(ways).for_each(|(paths, way)| paths.push(way));
            changes.next = Some(change.next);
        }
        Ok(Changes { next: None, ..changes })
    }

    /// Names are told only to those who may list the directories that have them.
    #[inline(never)]
    fn way(&self, root: Ino, path: Option<Vec<u8>>) -> Result<Vec<Named>> {
        let mut way = Vec::new();
        self.find(
            root,
            &path.unwrap_or_default(),
            Access::READ | Access::EXECUTE,
            &mut |name, it| {
                way.push((name.into(), it.ino, it.mode.file_type(), it.nlink));
            },
        )?;
        Ok(way)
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
        Some(self.find(self.top, path, on_the_way, &mut |_, _| ())?)
            .filter(|it| it.mode.is_dir())
            .ok_or(Errno::ENOTDIR)
    }

    /// The same for any inode, and from `top`. `visit` sees each name with its inode.
    fn find(
        &self,
        top: Ino,
        path: &[u8],
        on_the_way: Access,
        visit: &mut dyn FnMut(&[u8], &Attr),
    ) -> Result<Attr> {
        let Rules { fs, cx, .. } = self.rules;
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(fs.getattr(cx, top)?, |dir, name| {
            if !dir.mode.is_dir() {
                return Err(Errno::ENOTDIR);
            }
            self.require(&dir, on_the_way)?;
            fs.lookup(cx, dir.ino, Name::new(name)?).inspect(|found| visit(name, found))
        })
    }

    fn owned(&self, path: &[u8]) -> Result<Attr> {
        let dir = self.resolve(path, Access::EXECUTE)?;
        if [0, dir.uid].contains(&self.rules.cx.caller().uid) { Ok(dir) } else { Err(Errno::EPERM) }
    }

    fn changeable_parent<'a>(&self, path: &'a [u8]) -> Result<(Attr, Name<'a>)> {
        let (dir, name) = self.parent(path)?;
        self.require(&dir, Access::WRITE | Access::EXECUTE).map(|()| (dir, name))
    }

    /// The directory that has the last name of `path`, and that name.
    fn parent<'a>(&self, path: &'a [u8]) -> Result<(Attr, Name<'a>)> {
        let (parent, name) =
            path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1));
        Ok((self.resolve(parent, Access::EXECUTE)?, Name::new(name)?))
    }

    fn require(&self, inode: &Attr, rights: Access) -> Result<()> {
        let is_allowed = self.rules.cx.caller().uid == 0 || self.rules.permits(inode, rights)?;
        if is_allowed { Ok(()) } else { Err(Errno::EACCES) }
    }
}
