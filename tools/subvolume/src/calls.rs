//! The file system's calls on subvolumes, by path.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, OFlags, XattrFlags};
use wappa::host::{
    CHANGE_SUBVOLUME, Change, Changes, HAS_WRITER, IOCTL_BYTES, PlannedMove, QUERY_SUBVOLUMES,
    Query, pack, unpack,
};
use wappa::op::Message;
use wappa::{CopyOptions, Difference, Errno, Ino, Subvolume, Xattr};
use wappa_os::{message_ioctl, mount_table};

const MAX_ATTEMPTS: u32 = 3;

/// The name of an empty file that [`move_all`] leaves in the staging directory.
pub const MOVED_MARKER: &str = "0";

/// An open directory, through which the calls reach what lies below it.
pub struct Dir {
    /// It is absolute, and has no symbolic links.
    pub path: PathBuf,
    file: File,
}

impl Dir {
    pub fn open(path: &Path) -> Result<Dir> {
        let open = || {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let file = rustix::fs::open(path, flags, Mode::empty())?.into();
            anyhow::Ok(Dir { path: fs::canonicalize(path)?, file })
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    /// The subvolume whose root this is, if it is one's.
    pub fn subvolume(&self) -> Result<Option<Subvolume>> {
        let first = Subvolume::number_of(Ino(self.file.metadata()?.ino()));
        let found: Option<Subvolume> = self.query(&Query::Next { first })?;
        Ok(found.filter(|it| it.path.is_empty()))
    }

    /// The subvolumes at and below it, in the order of their paths.
    pub fn subvolumes(&self) -> Result<Vec<Subvolume>> {
        let (mut all, mut first) = (Vec::new(), 0);
        while let Some(found) = self.query::<Option<Subvolume>>(&Query::Next { first })? {
            first = found.number + 1;
            all.push(found);
        }
        all.sort_by(|a, b| relative(a).cmp(relative(b)));
        Ok(all)
    }

    /// Whether the file at `path` below it is open for writing.
    pub fn has_writer(&self, path: &Path) -> Result<bool> {
        let ino = match fs::symlink_metadata(self.path.join(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            metadata => metadata?.ino(),
        };
        let mut argument = [0; IOCTL_BYTES];
        argument[..size_of::<u64>()].copy_from_slice(&ino.to_ne_bytes());
        Ok(message_ioctl(&self.file, HAS_WRITER, &mut argument).map_err(explain)? == 1)
    }

    pub fn used_bytes(&self, subvolume: &Subvolume) -> Result<u64> {
        self.query(&Query::Usage { path: subvolume.path.clone() })
    }

    /// Compares each pair of inodes, and their data from `offset` on.
    pub fn compare(&self, pairs: &[(Ino, Ino)], offset: u64) -> Result<Vec<Difference>> {
        let mut all = Vec::with_capacity(pairs.len());
        for pairs in pairs.chunks(Query::MAX_PAIRS).map(<[_]>::to_vec) {
            all.extend(self.query::<Vec<Difference>>(&Query::Compare { pairs, offset })?);
        }
        Ok(all)
    }

    /// Where the trees at two paths below it may differ, from `first` on.
    pub fn changes(&self, [old, new]: [&Path; 2], first: u128) -> Result<Changes> {
        self.query(&Query::Changes { old: self.below(old)?, new: self.below(new)?, first })
    }

    /// The lowest directory that has both of two canonical paths.
    pub fn above(a: &Path, b: &Path) -> Result<Dir> {
        Dir::open(a.ancestors().find(|it| b.starts_with(it)).unwrap_or(a))
    }

    fn below(&self, path: &Path) -> Result<Vec<u8>> {
        Ok(path.strip_prefix(&self.path)?.as_os_str().as_bytes().to_vec())
    }

    /// Has the kernel pass on the times that it keeps for open files.
    pub fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.file).context("cannot sync its volume")
    }

    fn query<T: for<'a> Message<'a>>(&self, query: &Query) -> Result<T> {
        let data = &mut [0; IOCTL_BYTES];
        pack(query, data).map_err(|_| explain(Errno::ENAMETOOLONG))?;
        loop {
            match message_ioctl(&self.file, QUERY_SUBVOLUMES, data) {
                Err(Errno::EINTR) => {}
                outcome => return outcome.and_then(|_| unpack(data)).map_err(explain),
            }
        }
    }

    /// A server that has crashed cannot tell whether it had made the change. If it had, a second
    /// attempt fails with `repeated`.
    fn change(&self, change: &Change, repeated: Errno) -> Result<()> {
        let data = &mut [0; IOCTL_BYTES];
        pack(change, data).map_err(|_| explain(Errno::ENAMETOOLONG))?;
        for attempt in 0..MAX_ATTEMPTS {
            match message_ioctl(&self.file, CHANGE_SUBVOLUME, data) {
                Err(Errno::EINTR) => {}
                Err(errno) if attempt > 0 && errno == repeated => return self.sync(),
                outcome => return outcome.map(drop).map_err(explain),
            }
        }
        Err(anyhow!("the file system has crashed at each attempt; its log says why"))
    }
}

/// A subvolume's path from the directory that has listed it.
pub fn relative(subvolume: &Subvolume) -> &Path {
    Path::new(OsStr::from_bytes(&subvolume.path))
}

pub fn create(path: &Path, umask: u16) -> Result<()> {
    let (parent, name) = split(path)?;
    let path = name.as_bytes().to_vec();
    parent.change(&Change::Create { path, umask }, Errno::EEXIST)
}

pub fn copy(source: &Path, path: &Path, read_only: bool, uuid: Option<[u8; 16]>) -> Result<()> {
    let (source, (parent, name)) = (Dir::open(source)?.path, split(path)?);
    require_one_mount(&source, &parent.path)?;
    let (top, mut how) = (Dir::above(&source, &parent.path)?, CopyOptions::default());
    (how.read_only, how.uuid) = (read_only, uuid);
    let (source, path) = (top.below(&source)?, top.below(&parent.path.join(name))?);
    top.sync()?;
    top.change(&Change::Copy { source, path, how }, Errno::EEXIST)
}

pub fn delete(path: &Path) -> Result<()> {
    let root = Dir::open(path)?.path;
    ensure!(!path.is_symlink(), "it is a symbolic link");
    require_no_mounts(&root)?;
    let (parent, name) = split(&root)?;
    parent.change(&Change::Delete { path: name.as_bytes().to_vec() }, Errno::ENOENT)
}

/// Zero stands for no limit.
pub fn limit(path: &Path, bytes: u64) -> Result<()> {
    let dir = Dir::open(path)?;
    let is_top = dir.subvolume()?.is_some_and(|it| it.number == 0);
    ensure!(!is_top, "it is the volume's root, which only the volume's size limits");
    dir.change(&Change::Limit { path: Vec::new(), bytes }, Errno::EINTR)
}

/// Makes the moves in one step. `staging` is a directory in `dir`, and holds no numbers as names.
/// Returns whether the server has crashed meanwhile, after which the kernel may have stale names.
pub fn move_all(dir: &Dir, staging: &Path, mut moves: Vec<PlannedMove>) -> Result<bool> {
    // This is moved first, so its new name tells whether a server that has crashed had made the change.
    let (full_path, marker) = (dir.path.join(staging), staging.join("marker"));
    File::create_new(dir.path.join(&marker))?;
    moves.insert(0, PlannedMove { from: marker.as_os_str().as_bytes().into(), to: None });
    let most = PlannedMove::MAX_PER_LIST;
    ensure!(moves.len() <= most, "more than {most} names would have to move at once");
    let (mut parts, mut rest) = (0, &moves[..]);
    while !rest.is_empty() {
        let mut bytes = 0;
        let fits = |it: &&PlannedMove| {
            bytes += 16 + it.from.len() + it.to.as_ref().map_or(0, Vec::len);
            bytes <= Xattr::MAX_VALUE_BYTES
        };
        let (part, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        let (name, value) =
            (PlannedMove::attribute(parts), part.to_vec().encode().map_err(explain)?);
        rustix::fs::lsetxattr(&full_path, name, &value, XattrFlags::CREATE)?;
        (parts, rest) = (parts + 1, later);
    }
    let change = Change::MoveAll { staging: staging.as_os_str().as_bytes().into(), parts };
    match dir.change(&change, Errno::EINTR) {
        Err(_) if full_path.join(MOVED_MARKER).exists() => dir.sync().map(|()| true),
        outcome => outcome.map(|()| false),
    }
}

pub fn require_one_mount(a: &Path, b: &Path) -> Result<()> {
    let is_same = mount_table::holding(a)?.0 == mount_table::holding(b)?.0;
    ensure!(is_same, "they lie on different mounts; `wappa subvolume send` copies between those");
    Ok(())
}

/// `dir` is canonical.
pub fn require_no_mounts(dir: &Path) -> Result<()> {
    match mount_table::all()?.iter().find(|mount| mount.dir.starts_with(dir)) {
        Some(mount) if mount.dir == dir => Err(anyhow!("it is the top of a mount")),
        Some(mount) => Err(anyhow!("{} is mounted in it", mount.dir.display())),
        None => Ok(()),
    }
}

/// The directory that has the last name of `path`, and that name.
fn split(path: &Path) -> Result<(Dir, &OsStr)> {
    let name = path.file_name().ok_or_else(|| explain(Errno::EEXIST))?;
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    Ok((Dir::open(parent.unwrap_or(Path::new(".")))?, name))
}

fn explain(errno: Errno) -> anyhow::Error {
    anyhow!(match errno {
        Errno::ENOTTY | Errno::ENOSYS => "it is not on a Wappa mount that has subvolumes",
        Errno::EOPNOTSUPP => {
            "its file system has no subvolumes; a wappafs of format 1 gains them by `wappa tune --upgrade-format`"
        }
        Errno::EEXIST => "that name is taken",
        Errno::EINVAL => "it is a plain directory, and no subvolume",
        Errno::ENOTEMPTY => "it holds other subvolumes; delete or move those first",
        Errno::EPERM => "only its owner or root may do that, and not if it is immutable",
        Errno::EROFS => "that would change a snapshot or a read-only mount",
        _ => return anyhow!("{errno}"),
    })
}
