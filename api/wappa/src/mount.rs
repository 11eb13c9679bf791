//! What host and file system tell each other when a mount begins.

use alloc::{format, string::String, sync::Arc, vec::Vec};
use core::{str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Directory, Errno, Failure, Ino, Journal, Name, Result, block::BlockDevice, pages::Pages,
};

/// Why `init` is being called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// A new mount. No inode is referenced, so files that were unlinked while open can go.
    Mounting,
    /// A mount that applications already use. Such files must stay until they are forgotten.
    Resuming,
}

/// Mount options: `name` or `name=value`, separated by commas. The last of a name counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options(String);

impl Options {
    /// The options in `text`.
    pub fn new(text: impl Into<String>) -> Options {
        Options(text.into())
    }

    /// Each option's name and value. A bare name has the empty value.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        let options = self.0.split(',').filter(|option| !option.is_empty());
        options.map(|option| option.split_once('=').unwrap_or((option, "")))
    }

    /// The value of the option `name`, if it was given.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().rfind(|(given, _)| *given == name).map(|(_, value)| value)
    }

    /// The same, parsed. `expected` describes a good value, as in "a number of seconds".
    pub fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Failure> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let message = || format!("mount option {name} takes {expected}, not {value:?}");
        value.parse().map(Some).map_err(|_| Failure::new(Errno::EINVAL, message()))
    }

    /// The same, as a size such as `4096`, `64k` or `1.5TiB`. Every unit is a power of 1024.
    pub fn bytes(&self, name: &str) -> Result<Option<u64>, Failure> {
        Ok(self.parse(name, "a size such as 512M or 4G")?.map(|Size(bytes)| bytes))
    }
}

struct Size(u64);

impl FromStr for Size {
    type Err = ();

    fn from_str(text: &str) -> Result<Size, ()> {
        crate::size::parse_size(text).map(Size).map_err(drop)
    }
}

/// Tells the host that something changed behind its back. The calls return at once and take
/// effect soon after, since waiting for the host's locks from inside a call could deadlock.
pub trait Invalidate: Send + Sync {
    /// Drops the inode's cached attributes and clean data.
    fn inode(&self, ino: Ino);

    /// Drops what is cached about the name, be it present or absent.
    fn entry(&self, dir: Ino, name: Name);

    /// Has the host `poll` the inode's open files again, for the programs that wait on them.
    fn readiness(&self, _ino: Ino) {}

    /// Offers a file's bytes from `offset` to the host's cache, before anyone reads them. They must
    /// lie within the file. Only the FUSE host takes them.
    fn fill(&self, _ino: Ino, _offset: u64, _data: &[u8]) {}
}

/// For a host that caches nothing.
impl Invalidate for () {
    fn inode(&self, _: Ino) {}

    fn entry(&self, _: Ino, _: Name) {}
}

/// What the host gives to a file system. Clone what you keep.
#[derive(Clone)]
#[non_exhaustive]
pub struct Mount {
    /// Mounting or resuming.
    pub start: Start,
    /// What the user named as the source: a path, an address or `none`.
    pub source: Vec<u8>,
    /// The block devices, if the declaration asks for one.
    pub devices: Vec<Arc<dyn BlockDevice>>,
    /// The backing directories, if the declaration asks for any.
    pub directories: Vec<Directory>,
    /// Is the same for every server of a mount, and differs between mounts. Only a
    /// [stateless](crate::Declaration::stateless) file system in a server has one, and others zero.
    pub id: u64,
    /// Whether nothing may be written, not even for recovery.
    pub read_only: bool,
    /// The options that the declaration lists.
    pub options: Options,
    /// The bytes of the file that the option `keyfile=PATH` names, or else nothing. Options are
    /// public, so this is the way for a secret. The host reads the file once, and gives the same to
    /// each successor. It shows the key nowhere, and keeps file data out of this mount's traces.
    pub key: Vec<u8>,
    /// Memory that belongs to the host, and so can outlive this code.
    pub pages: Arc<Pages>,
    /// How much the file system may cache.
    pub cache_bytes: u64,
    /// Whether workers are welcome. Tests that must repeat exactly say no, and then work that
    /// cannot wait is done inside calls.
    pub background: bool,
    /// Whether the host computes and verifies [checksums](crate::FileSystem#checksums). Only a
    /// `wappa.ko` from an earlier release does not.
    pub checksums: bool,
    /// The way to the host's caches.
    pub invalidate: Arc<dyn Invalidate>,
    /// Where changes outlive this process, if the host can recover from its death.
    pub journal: Option<Arc<dyn Journal>>,
}

impl Mount {
    /// A new writable mount of `devices`, with no options and 64 MiB of cache.
    pub fn new(devices: Vec<Arc<dyn BlockDevice>>) -> Result<Mount> {
        Ok(Mount {
            start: Start::Mounting,
            source: Vec::new(),
            devices,
            directories: Vec::new(),
            id: 0,
            read_only: false,
            options: Options::default(),
            key: Vec::new(),
            pages: Arc::new(Pages::new()?),
            cache_bytes: 64 << 20,
            background: true,
            checksums: true,
            invalidate: Arc::new(()),
            journal: None,
        })
    }

    /// The first backing directory.
    pub fn directory(&self) -> Result<&Directory, Failure> {
        let missing = || Failure::new(Errno::ENOTDIR, "this file system needs a backing directory");
        self.directories.first().ok_or_else(missing)
    }

    /// The first device.
    pub fn device(&self) -> Result<&Arc<dyn BlockDevice>, Failure> {
        let missing = || Failure::new(Errno::ENODEV, "this file system needs an image or a device");
        self.devices.first().ok_or_else(missing)
    }
}

/// How file contents travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DataPath {
    /// Through `read` and `write`.
    Streamed,
    /// Past the file system, which only answers `map` and the calls beside it.
    Mapped,
}

bitflags::bitflags! {
    /// What a file system does beyond the basics. Hosts skip the calls that are not asked for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct Features: u32 {
        /// It stores extended attributes, so the host can keep ACLs and security labels.
        const XATTRS = 1;
        /// It stores [`InodeFlags`](crate::InodeFlags).
        const INODE_FLAGS = 2;
        /// It honours [`Rename::whiteout`](crate::Rename::whiteout).
        const WHITEOUT = 4;
        /// It wants `flush` at every close.
        const FLUSH = 8;
        /// It wants `access` after the host's own checks.
        const ACCESS = 16;
        /// It keeps byte-range locks itself, through `getlk` and `setlk`.
        const LOCKS = 32;
        /// Inode numbers and generations last, and `parent` works, so file handles do.
        const EXPORT = 64;
        /// It offers private storage to layers.
        const PRIVATE_STORAGE = 128;
        /// Data is not overwritten in place. The host asks `reserve` and `allocate` before every
        /// write, whatever mapping it knows. And since `written` frees the old blocks, it lets no
        /// other I/O on a block overlap a write of it.
        const COPY_ON_WRITE = 256;
        /// It wants [`Context::handle`](crate::Context::handle), `caching` and `poll`.
        const OPEN_FILES = 512;
        /// It wants to be asked for a `backing_file`.
        const BACKING_FILES = 1024;
        /// It updates the times of reads and writes by itself, as a directory or a remote service
        /// does. The host then caches no `write`, and passes on only the times that programs set.
        const OWN_TIMES = 2048;
        /// With `LOCKS`, it keeps those of `flock` too. As on NFS, each is a lock on the whole file,
        /// which the open file owns, and so conflicts with byte-range locks.
        const FLOCK = 4096;
    }
}

/// What a file system tells the host about itself, once, after `init`. An upgrade cannot change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    /// How file contents travel.
    pub data_path: DataPath,
    /// What it does beyond the basics.
    pub features: Features,
    /// The unit of mappings and of `statfs`: a power of two from 512 to 4096.
    pub block_bytes: u32,
    /// The longest file.
    pub max_file_bytes: u64,
    /// The `f_type` of `statfs`.
    pub magic: u32,
    /// The volume's identity, or zeros.
    pub uuid: [u8; 16],
    /// How long the host may trust a name, present or absent. `None` is until invalidated.
    pub entry_lifetime: Option<Duration>,
    /// How long the host may trust attributes. `None` is until invalidated. With a lifetime, it also
    /// trusts no cached data from one `open` to the next.
    pub attr_lifetime: Option<Duration>,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            data_path: DataPath::Streamed,
            features: Features::empty(),
            block_bytes: 4096,
            max_file_bytes: i64::MAX as u64,
            magic: u32::from_be_bytes(*b"WAPP"),
            uuid: [0; 16],
            entry_lifetime: None,
            attr_lifetime: None,
        }
    }
}
