//! Mounts an S3 bucket. Try `wappa mount s3://BUCKET DIR --fs examples/objectfs`.
//!
//! This crate uses `std`, so it runs only in a server. Its calls wait for the bucket through
//! [`Context::wait`], which holds no thread.
//!
//! ```text
//! bucket   the requests to the bucket, on tokio
//! reader   reading an object, and reading ahead
//! spool    the local copies of files that are being written, and of empty directories
//! changes  writing and deleting objects, so that a late request does no harm
//! object   what all who have one file open share
//! ```

#![forbid(unsafe_code)]

mod bucket;
mod changes;
mod object;
mod reader;
mod spool;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wappa::path::{ByPath, Page, PathFileSystem};
use wappa::{
    Attr, Caching, Config, Context, Declaration, Errno, Failure, Mount, NewInode, OpenFlags,
    RenameMode, Result, SetAttr, StatFs,
};

use crate::bucket::{Bucket, Found};
use crate::object::{Object, Objects};
use crate::reader::Reader;
use crate::spool::Spool;

/// Describes the file system to hosts and tools. It is stateless, since the spool outlives a server.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<ByPath<ObjectFs>>("objectfs", env!("CARGO_PKG_VERSION"))
        .stateless()
        .with_options(&["endpoint", "region", "anonymous", "role", "ttl", "spool"]);

const DEFAULT_TTL_SECONDS: u64 = 10;

struct ObjectFs {
    objects: Arc<Objects>,
    bucket: Bucket,
    spool: Arc<Spool>,
    ttl: Duration,
    /// Whoever mounted the bucket owns its files.
    owner: (u32, u32),
    /// Dropping it ends the requests that are left.
    _runtime: tokio::runtime::Runtime,
}

struct File {
    object: Arc<Object>,
    reader: Reader,
}

impl ObjectFs {
    fn attr(&self, found: Found) -> Attr {
        let mut attr = found.attr();
        (attr.uid, attr.gid) = self.owner;
        attr
    }
}

impl PathFileSystem for ObjectFs {
    type File = File;

    fn init(cx: &Context, mount: &Mount) -> Result<ObjectFs, Failure> {
        let ttl = mount.options.parse("ttl", "a number of seconds")?.unwrap_or(DEFAULT_TTL_SECONDS);
        let runtime = tokio::runtime::Runtime::new().map_err(Errno::from)?;
        let bucket = Bucket::connect(mount, &runtime)?;
        let spool = Arc::new(Spool::open(cx, mount)?);
        let objects = Arc::new(Objects::new(bucket.clone(), spool.clone()));
        let owner = (cx.caller().uid, cx.caller().gid);
        Ok(ObjectFs {
            objects,
            bucket,
            spool,
            ttl: Duration::from_secs(ttl),
            owner,
            _runtime: runtime,
        })
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        (config.entry_lifetime, config.attr_lifetime) = (Some(self.ttl), Some(self.ttl));
        config
    }

    fn getattr(&self, cx: &Context, path: &str) -> Result<Attr> {
        let found = match self.spool.find(path) {
            Some(local) => local,
            // An answer that a change has overtaken is asked for again.
            None => {
                cx.wait((path.to_owned(), self.objects.version(path)), self.bucket.find(path))?
            }
        };
        Ok(self.attr(found))
    }

    fn readdir(&self, cx: &Context, path: &str, page: Option<&str>) -> Result<Page> {
        let key = (path.to_owned(), page.map(String::from));
        let (remote, next) = cx.wait(key, self.bucket.list(path, page))?;
        let (local, mut entries) = (self.spool.list(path)?, BTreeMap::from_iter(remote));
        entries.retain(|name, _| !local.contains_key(name));
        entries.extend(local.into_iter().filter(|_| page.is_none()));
        Ok(Page {
            entries: entries.into_iter().map(|(name, it)| (name, self.attr(it))).collect(),
            next,
        })
    }

    /// A bucket has no size, but programs refuse to write to a volume that has no room.
    fn statfs(&self, _: &Context) -> Result<StatFs> {
        let mut usage = StatFs::default();
        [usage.blocks, usage.blocks_free, usage.blocks_available] = [1 << 38; 3];
        Ok(usage)
    }

    fn open(&self, _: &Context, path: &str, _: OpenFlags) -> Result<File> {
        Ok(File { object: self.objects.open(path)?, reader: Reader::default() })
    }

    /// A cached size may be older than the object, so reads must not stop there.
    fn caching(&self, _: &File) -> Caching {
        Caching::Uncached
    }

    fn read(
        &self,
        cx: &Context,
        path: &str,
        file: &File,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        match file.object.read_local(offset, buffer) {
            Some(outcome) => outcome,
            None if path.is_empty() => Err(Errno::ESTALE),
            None => file.reader.read(cx, &self.bucket, path, offset, buffer),
        }
    }

    fn write(&self, cx: &Context, _: &str, file: &File, offset: u64, data: &[u8]) -> Result<()> {
        self.objects.write(cx, &file.object, offset, data)
    }

    fn flush(&self, cx: &Context, _: &str, file: &File) -> Result<()> {
        self.objects.upload(cx, &file.object)
    }

    /// A mapping may have been written after `close`. If this upload fails, the unmount tries again.
    fn release(&self, cx: &Context, _: &str, file: &File) {
        let _ = self.objects.upload(&cx.without_parking(), &file.object);
    }

    /// An object has no owner or permissions, and the bucket sets its time. Changes of those are
    /// ignored, so that `cp -p` and `tar` work.
    fn setattr(
        &self,
        cx: &Context,
        path: &str,
        file: Option<&File>,
        changes: &SetAttr,
    ) -> Result<()> {
        match (changes.size, file) {
            (None, _) => Ok(()),
            (Some(size), Some(file)) => self.objects.truncate(cx, &file.object, size),
            (Some(size), None) => {
                let object = self.objects.open(path)?;
                self.objects.truncate(cx, &object, size)?;
                self.objects.upload(cx, &object)
            }
        }
    }

    fn mknod(&self, _: &Context, path: &str, new: &NewInode) -> Result<()> {
        if new.mode.file_type() != wappa::FileType::Regular {
            return Err(Errno::EPERM);
        }
        self.bucket.check_name(path).and_then(|()| self.spool.create(path))
    }

    fn mkdir(&self, _: &Context, path: &str, _: &NewInode) -> Result<()> {
        self.bucket.check_name(path).and_then(|()| self.spool.make_directory(path))
    }

    fn unlink(&self, cx: &Context, path: &str) -> Result<()> {
        self.objects.remove(cx, path)
    }

    fn rmdir(&self, cx: &Context, path: &str) -> Result<()> {
        if !cx.wait((), self.bucket.list(path, None))?.0.is_empty() {
            return Err(Errno::ENOTEMPTY);
        }
        self.spool.remove_directory(path)
    }

    /// After `EXDEV`, `mv` copies a directory file by file.
    fn rename(&self, cx: &Context, from: &str, to: &str, mode: RenameMode) -> Result<()> {
        self.bucket.check_name(to)?;
        match self.getattr(cx, from) {
            _ if mode == RenameMode::Exchange => Err(Errno::EINVAL),
            Ok(attr) if attr.mode.is_dir() || attr.size > bucket::MAX_COPY_BYTES => {
                Err(Errno::EXDEV)
            }
            Err(errno) if errno != Errno::ENOENT => Err(errno),
            // If the file is gone, an earlier attempt may have moved it.
            _ => self.objects.rename(cx, from, to),
        }
    }

    /// Tries once more to upload what has failed earlier. If that fails too, the spool stays.
    fn destroy(&self, cx: &Context) -> Result<()> {
        let upload = |path: &String| self.objects.upload(cx, &self.objects.open(path)?);
        let outcomes: Vec<_> = self.spool.files("/")?.iter().map(upload).collect();
        let aborted = self.objects.abort_uploads(cx);
        self.spool.close(outcomes.into_iter().collect()).and(aborted)
    }
}
