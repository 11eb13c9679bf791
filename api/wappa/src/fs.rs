//! The trait, with the contract that every host keeps.
//!
//! It is also the table of calls. Layers, `Op`s and logging are derived from the `#[call(…)]` of each
//! method, whose words `wappa_macros::calls` explains.

use alloc::vec::Vec;
use core::ops::{ControlFlow, RangeInclusive};

use crate::abilities::{Abilities, abilities_of};
use crate::{
    Access, Attr, BackingFile, Caching, ChangedPaths, Check, Checksum, Completion, Config, Context,
    CopyOptions, Difference, DirEntry, Errno, Fact, Failure, Fallocate, Format, Grow, Grown,
    Handle, Handover, Ino, Lock, Mapping, Mount, Moves, Name, NewInode, OpenFlags, Options, Ready,
    Rename, Report, Result, Scrubbed, Seek, SetAttr, Span, StatFs, Subvolume, SyncLevel, Takeover,
    Tune, XattrMode,
};

/// A file system, at the level of inodes. Only `init` and `getattr` have no default.
///
/// # What the host does
///
/// The host keeps the POSIX rules: permissions and ACLs, sticky and setgid bits, the umask,
/// immutable files, read-only mounts, and file locks. It checks types (no `unlink` of a directory,
/// no `read` of one, no rename of a file over one), and that a rename neither makes a loop nor
/// joins two names of one inode. It lists `.` and `..`, and caches names, attributes and data. It does
/// not check that a new name is free: a call that finds it taken fails with `EEXIST`.
///
/// A file system that implements no changing call (`ioctl` counts as one) is mounted read-only. If
/// it has some, but neither `write` nor `allocate`, writes to its files fail with `EROFS`.
///
/// The host decides which times change, and passes them to `setattr`; the data calls change none.
/// One rule saves a second call: whatever adds, removes or moves a name sets the `mtime` and
/// `ctime` of each directory, and the `ctime` of each inode named, to [`Context::now`]. So does a
/// change of extended attributes with its inode's `ctime`. The host assumes as much, counts links
/// along, and takes a directory's size to be constant.
///
/// # What may run at once
///
/// Calls come from many threads, with these guarantees, which are those of Linux's VFS:
///
/// - A call that changes a directory's names excludes every other such call, `lookup` and
///   `readdir` on that directory. A rename does so on both directories, `rmdir` and a replacing
///   rename also on the victim, and renames between directories run one at a time.
/// - On one inode, these exclude each other: `link`, the removal of one of its names, `setxattr`,
///   `removexattr`, `fallocate`, and a `setattr` of more than times.
/// - A `fallocate` or a change of size excludes reads and writes of the bytes that it affects.
/// - `forget` excludes every call on its inode; `destroy` and `remount` exclude every change.
///
/// Anything else may overlap. A callback, such as `readdir`'s, never blocks or calls back.
///
/// # The two data paths
///
/// A streamed file system implements `read` and `write`. A mapped one implements `map`, `reserve`,
/// `unreserve`, `allocate` and `written`, and never touches the data:
///
/// ```text
/// read           map ──────────────► host reads the device
/// cached write   reserve ── later ─► allocate ─► host writes the device ─► written
/// direct write                       allocate ─► host writes the device ─► written
/// ```
///
/// Parts of blocks are then the host's business. The bytes of the last block that lie past the end
/// of a file are arbitrary: the host zeroes them on the device before the file grows over them.
/// It zeroes the partial blocks at the ends of a punched or zeroed span too. And it writes a
/// file's cached data before a rename by which that file replaces another.
///
/// # Checksums
///
/// Where a mapping says [`checksums`](Mapping::checksums), the host computes a [`Checksum`] of each
/// block that it writes, and verifies each block that it reads. The file system only stores them:
///
/// ```text
/// read        checksums ─► host reads the device ─► mismatch, if one does not match
/// new blocks               host writes the device ─► written
/// overwrite   overwrite ─► host writes the device ─► written
/// ```
///
/// The host then moves only whole blocks, calls `written` after every write, and lets nothing else
/// read or write a block until that call has returned.
#[expect(unused_variables, reason = "the defaults name their arguments for the documentation")]
#[wappa_macros::calls]
pub trait FileSystem: Send + Sync + 'static {
    #[group = "To be mounted and listed"]
    /// Starts serving a mount.
    fn init(cx: &Context, mount: &Mount) -> Result<Self, Failure>
    where
        Self: Sized;

    #[doc(hidden)]
    fn abilities() -> Abilities
    where
        Self: Sized,
    {
        abilities_of!(Self as FileSystem)
    }

    /// Describes the file system to the host.
    #[call(internal)]
    fn config(&self) -> Config {
        Config::default()
    }

    /// The inode's attributes. File handles can ask about any number: answer `ESTALE` for one
    /// that is not in use.
    #[call(reads, op = 5)]
    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr>;

    /// Finds a name in a directory, or fails with `ENOENT`.
    #[call(reads, op = 2)]
    fn lookup(&self, cx: &Context, dir: Ino, name: Name<'_>) -> Result<Attr> {
        Err(Errno::ENOENT)
    }

    /// Lists a directory from `position`, which is zero, an earlier [`DirEntry::next`], or
    /// anything that a program chose to seek to. It goes on until `emit` breaks or the entries end.
    /// An entry that exists throughout a listing appears in it exactly once.
    #[call(reads, op = 22, form = Readdir { dir: Ino, handle: Handle, position: u64, limit: u32 })]
    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        handle: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        Ok(())
    }

    /// A symbolic link's target.
    #[call(reads, op = 7)]
    fn readlink(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        Err(Errno::EINVAL)
    }

    /// The directory that holds a directory. The root holds itself. For another inode it may fail,
    /// or give the directory in which that was made or to which it was last moved.
    #[call(reads, op = 3)]
    fn parent(&self, cx: &Context, ino: Ino) -> Result<Ino> {
        Err(Errno::EOPNOTSUPP)
    }

    /// How full the volume is.
    #[call(reads, op = 27)]
    fn statfs(&self, cx: &Context) -> Result<StatFs> {
        Ok(StatFs::default())
    }

    #[group = "To read and write file data yourself (streamed)"]
    /// Streamed: fills `buffer`, unless the file ends first, and returns how many bytes it read.
    #[call(reads, op = 38, form = Read { ino: Ino, offset: u64, len: u32 })]
    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    /// Streamed: writes all of `data`, growing the file if need be. A failure may leave a part.
    #[call(writes, forwarded, op = 39)]
    fn write(&self, cx: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Streamed: the first data or hole at or after `offset`, or `ENXIO` if the file ends first.
    #[call(reads, op = 40)]
    fn seek(&self, cx: &Context, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        match (self.getattr(cx, ino)?.size, target) {
            (size, _) if offset >= size => Err(Errno::ENXIO),
            (_, Seek::Data) => Ok(offset),
            (size, Seek::Hole) => Ok(size),
        }
    }

    /// Streamed: copies the start of `span` in `from` to `offset` in `to`, growing that if need be,
    /// and returns how many bytes it copied. The two ranges do not overlap, and the call excludes
    /// on both files what a `fallocate` would. A failure may leave a part.
    ///
    /// After `EOPNOTSUPP` the host copies by reading and writing, and after `ENOSYS` it may do so
    /// from then on. To find that out, it may pass an empty span at any time, with no exclusion.
    #[call(changes, op = 51)]
    fn copy_file_range(
        &self,
        cx: &Context,
        from: Ino,
        span: Span,
        to: Ino,
        offset: u64,
    ) -> Result<u64> {
        Err(Errno::ENOSYS)
    }

    #[group = "To have the host move file data (mapped)"]
    /// Mapped: where the start of `span` can be read.
    #[call(reads, op = 41)]
    fn map(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        Err(Errno::EINVAL)
    }

    /// Mapped: reserves space, so that the start of `span` can be written later, or fails with `ENOSPC`. It
    /// returns where the present bytes can be read, which is the source if the write is going to
    /// be a copy-on-write. A hole becomes [`Extent::Delayed`](crate::Extent::Delayed).
    #[call(updates, op = 42)]
    fn reserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        Err(Errno::EROFS)
    }

    /// Mapped: cancels the reservation for the whole blocks of `span`, which hold no cached data.
    #[call(updates, op = 43)]
    fn unreserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        Ok(())
    }

    /// Mapped: where the start of `span` is to be written, reserved or not: an unwritten or a
    /// written extent. If the start is reserved, it may place more of the reservation than `span`.
    /// Until `written`, asking again gives the same place.
    #[call(writes, forwarded, op = 44)]
    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        Err(Errno::EROFS)
    }

    /// Mapped: hears of a write that went to unwritten blocks, grew the file, or failed. With
    /// checksums it hears of every write, and finds them in [`Context::checksums`].
    #[call(updates, op = 45)]
    fn written(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        Ok(())
    }

    /// Mapped: is offered all the contents of a file of at most [`Mapping::MAX_INLINE_BYTES`], in
    /// place of a write to a block that holds no data yet. It returns whether it has kept them
    /// [inline](crate::Extent::Inline), which also grows the file and ends the block's reservation.
    /// A host offers this only where a mapping has checksums.
    #[call(changes, op = 54)]
    fn write_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        Ok(false)
    }

    /// Mapped: makes `span` of `from` appear at `offset` in `to`, with the same blocks, and grows
    /// `to` if need be. A failure may leave a part.
    ///
    /// Both places start at a block, and do not overlap. The span lies within `from`, and ends at a
    /// block unless it reaches the end of both files. The host has written its cached data in both
    /// places, and the call excludes on both files what a `fallocate` would. An empty span only
    /// asks whether the volume can share blocks, and may come at any time.
    #[call(changes, op = 57)]
    fn share_range(&self, cx: &Context, from: Ino, span: Span, to: Ino, offset: u64) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    #[group = "To keep checksums of file data (mapped)"]
    /// Fills in the checksums of the blocks from `offset`. They all start as unknown.
    #[call(internal)]
    fn checksums(&self, cx: &Context, ino: Ino, offset: u64, out: &mut [Checksum]) -> Result<()> {
        Ok(())
    }

    /// Hears that the block at `offset` has the checksum `found`, which is not the stored one, and
    /// fails with `EIO`. It may instead let the read succeed, if a crash has interrupted a write of
    /// that block.
    #[call(internal)]
    fn mismatch(&self, cx: &Context, ino: Ino, offset: u64, found: Checksum) -> Result<()> {
        Err(Errno::EIO)
    }

    /// Hears that the host is about to write over data. Once this has returned, a power cut must
    /// cause no false alarm in `span`. The host leaves out a block that it
    /// [only adds to](Checksum::is_continued_by).
    #[call(updates, op = 55)]
    fn overwrite(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        Ok(())
    }

    /// Checks some megabytes of file data, from `position`: zero, or an earlier [`Scrubbed::next`].
    #[call(internal)]
    fn scrub(&self, cx: &Context, position: u128) -> Result<Scrubbed> {
        Err(Errno::EOPNOTSUPP)
    }

    #[group = "To be changed"]
    /// Changes attributes, and returns all of them.
    #[call(changes, forwarded, op = 6)]
    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        Err(Errno::EROFS)
    }

    /// Makes a regular or special file.
    #[call(changes, forwarded, op = 8)]
    fn mknod(&self, cx: &Context, dir: Ino, name: Name<'_>, new: &NewInode) -> Result<Attr> {
        Err(Errno::EROFS)
    }

    /// Makes a directory.
    #[call(changes, forwarded, op = 9)]
    fn mkdir(&self, cx: &Context, dir: Ino, name: Name<'_>, new: &NewInode) -> Result<Attr> {
        Err(Errno::EROFS)
    }

    /// Makes a symbolic link to a `target` of 1 to 4095 bytes.
    #[call(changes, forwarded, op = 10)]
    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name<'_>,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        Err(Errno::EROFS)
    }

    /// Makes a regular file and opens it. A host may call `mknod` and `open` in its place.
    #[call(changes, op = 11)]
    fn create(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name<'_>,
        new: &NewInode,
        flags: OpenFlags,
    ) -> Result<(Attr, Handle)> {
        let attr = self.mknod(cx, dir, name, new)?;
        Ok((attr, self.open(cx, attr.ino, flags)?))
    }

    /// Makes a regular file with no name, which `link` may give it later.
    #[call(changes, forwarded, op = 12)]
    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Gives another name to an inode that is not a directory.
    #[call(changes, forwarded, op = 13)]
    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name<'_>) -> Result<Attr> {
        Err(Errno::EPERM)
    }

    /// Removes a name of an inode that is not a directory.
    #[call(changes, forwarded, op = 14)]
    fn unlink(&self, cx: &Context, dir: Ino, name: Name<'_>) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Removes a directory, leaving it no links, or fails with `ENOTEMPTY`.
    #[call(changes, forwarded, op = 15)]
    fn rmdir(&self, cx: &Context, dir: Ino, name: Name<'_>) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Moves a name in one step. Replacing a directory that has entries fails with `ENOTEMPTY`.
    #[call(changes, forwarded, op = 16, tuple)]
    fn rename(&self, cx: &Context, rename: &Rename<'_>) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Gives space to a span of a regular file, or takes it away.
    #[call(changes, forwarded, op = 37)]
    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    #[group = "To keep state for open files and cached inodes"]
    /// Opens a regular file.
    #[call(updates, op = 17)]
    fn open(&self, cx: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        Ok(Handle::default())
    }

    /// How the host is to cache a file that has just been opened. It needs
    /// [`Features::OPEN_FILES`](crate::Features::OPEN_FILES).
    #[call(reads, op = 52)]
    fn caching(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<Caching> {
        Ok(Caching::AsConfigured)
    }

    /// What an open file is ready for. When that grows, call
    /// [`Invalidate::readiness`](crate::Invalidate::readiness). It needs the same feature.
    #[call(reads, op = 53)]
    fn poll(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<Ready> {
        Ok(Ready::READ | Ready::WRITE)
    }

    /// Another file that holds exactly this open file's data, so that the host can move the bytes
    /// by itself. The answer must stay the same for as long as anyone has the inode open. A host
    /// that cannot use it calls `read` and `write`, so those must work too. It needs
    /// [`Features::BACKING_FILES`](crate::Features::BACKING_FILES).
    #[call(internal, bypasses)]
    fn backing_file(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<Option<BackingFile>> {
        Ok(None)
    }

    /// Hears of each `close`, after the cached data and times are written, and can fail it.
    #[call(updates, op = 18)]
    fn flush(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<()> {
        Ok(())
    }

    /// Ends what `open` began. Of its flags, only `READ` and `WRITE` are given again.
    #[call(updates, op = 19)]
    fn release(&self, cx: &Context, ino: Ino, handle: Handle, flags: OpenFlags) {}

    /// Opens a directory.
    #[call(reads, op = 21)]
    fn opendir(&self, cx: &Context, dir: Ino) -> Result<Handle> {
        Ok(Handle::default())
    }

    /// Ends what `opendir` began.
    #[call(updates, op = 23)]
    fn releasedir(&self, cx: &Context, dir: Ino, handle: Handle) {}

    /// Says that the host's last reference to the inode is gone, and all its I/O has ended. An
    /// inode lives until it has neither names nor references.
    #[call(updates, op = 4)]
    fn forget(&self, cx: &Context, ino: Ino) {}

    #[group = "To be durable"]
    /// Makes a file durable, with the data that the host has just written. With `data_only`, times
    /// need not be.
    #[call(updates, op = 20)]
    fn fsync(&self, cx: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.sync(cx, SyncLevel::Durable)
    }

    /// Makes a directory's entries durable.
    #[call(updates, op = 24)]
    fn fsyncdir(&self, cx: &Context, dir: Ino, data_only: bool) -> Result<()> {
        self.sync(cx, SyncLevel::Durable)
    }

    /// Makes the whole volume durable.
    #[call(updates, op = 25, tuple)]
    fn sync(&self, cx: &Context, level: SyncLevel) -> Result<()> {
        Ok(())
    }

    /// Ends the mount: makes everything durable and stops the workers. Inodes may still be
    /// unforgotten. Only `drop` follows, and a `drop` without `destroy` is like a crash.
    #[call(updates, op = 0)]
    fn destroy(&self, cx: &Context) -> Result<()> {
        Ok(())
    }

    /// Changes the options, or whether the mount is read-only. `options` holds only those given.
    #[call(updates, op = 1, form = Remount { read_only: bool, options: &'a str })]
    fn remount(&self, cx: &Context, read_only: bool, options: &Options) -> Result<(), Failure> {
        Ok(())
    }

    /// Hears that a freeze is over, for a file system that has writing of its own to do.
    #[call(updates, op = 50)]
    fn thaw(&self, cx: &Context) {}

    /// Stops writing for good, as a power cut would. It serves the shutdown ioctl.
    #[call(updates, op = 26)]
    fn shutdown(&self, cx: &Context) {}

    /// Discards the unused runs of at least `min_bytes` in a span of the volume, and returns how
    /// many bytes that was.
    #[call(updates, op = 28)]
    fn trim(&self, cx: &Context, span: Span, min_bytes: u64) -> Result<u64> {
        Err(Errno::EOPNOTSUPP)
    }

    #[group = "For optional features"]
    /// Changes the volume durably, for `wappa tune`, and returns whether its format has changed.
    #[call(updates, op = 56, tuple)]
    fn tune(&self, cx: &Context, how: &Tune) -> Result<bool> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Durably makes the mounted volume fill `bytes` of its device, or all of it for `u64::MAX`, and
    /// returns its size. It never shrinks. The errors are `EFBIG` for a size that the format cannot
    /// have, and those of [`BlockDevice::enlarge`](crate::block::BlockDevice::enlarge).
    #[call(updates, op = 62)]
    fn enlarge(&self, cx: &Context, bytes: u64) -> Result<u64> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Durably gives the volume another UUID. [`Config::uuid`] stays as it is until the next mount,
    /// also in this mount's successors.
    #[call(updates, op = 63)]
    fn set_uuid(&self, cx: &Context, uuid: [u8; 16]) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The UUID that was set last, if `set_uuid` is implemented.
    #[call(internal)]
    fn newest_uuid(&self, cx: &Context) -> Result<[u8; 16]> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Opens a *view*: a consistent state of the device, with every change so far, which
    /// [`check`](Self::check) can read while the mount goes on. It need not hold the files' data.
    /// The caller chooses its number. Returns the volume's size, or `EBUSY` if a view is open.
    #[call(internal)]
    fn open_view(&self, cx: &Context, view: u64) -> Result<u64> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Reads the 4096 bytes at `offset` in a view. The file system may give a view up at any time,
    /// and this then fails with `ESTALE`.
    #[call(internal)]
    fn read_view(&self, cx: &Context, view: u64, offset: u64) -> Result<Vec<u8>> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Ends a view, or fails with `ESTALE` if it was given up.
    #[call(internal)]
    fn close_view(&self, cx: &Context, view: u64) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// An extended attribute's value, or `ENODATA`.
    #[call(reads, op = 29)]
    fn getxattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Sets an extended attribute.
    #[call(changes, forwarded, op = 30)]
    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The names of the extended attributes, each followed by a NUL.
    #[call(reads, op = 31)]
    fn listxattr(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Removes an extended attribute, or fails with `ENODATA`.
    #[call(changes, forwarded, op = 32)]
    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// May refuse an `access`, `chdir` or open that the host would allow.
    #[call(reads, op = 33)]
    fn access(&self, cx: &Context, ino: Ino, wanted: Access) -> Result<()> {
        Ok(())
    }

    /// A lock that conflicts with `lock`, if there is one.
    #[call(reads, op = 34)]
    fn getlk(&self, cx: &Context, ino: Ino, lock: &Lock) -> Result<Option<Lock>> {
        Err(Errno::ENOLCK)
    }

    /// Takes or releases a lock, or fails with `EAGAIN`. It never waits: the host does, and asks
    /// again. The host also releases an owner's locks when it closes the file.
    #[call(updates, op = 35)]
    fn setlk(&self, cx: &Context, ino: Ino, lock: &Lock) -> Result<()> {
        Err(Errno::ENOLCK)
    }

    /// Answers an ioctl.
    ///
    /// A command that returns no data (`_IO`, `_IOW`) counts as a change, unless it has the type of
    /// terminals or block devices. The host refuses a change on a read-only mount, and holds it back
    /// during a freeze. Any other command that changes something must first call
    /// [`Context::check_writable`]. Who may give a command is for the file system to decide, from
    /// the caller and [`Context::open_flags`].
    ///
    /// `data` has the size that `command` encodes (under 16 KiB), and is copied
    /// in and out as `command` says. The result is what the system call returns.
    #[call(changes, forwarded, op = 36, form = Ioctl {
        ino: Ino, command: u32, #[serde(with = "serde_bytes")] data: &'a [u8]
    })]
    fn ioctl(&self, cx: &Context, ino: Ino, command: u32, data: &mut [u8]) -> Result<u32> {
        Err(Errno::ENOTTY)
    }

    #[group = "To have subvolumes"]
    /// Makes an empty [subvolume](Subvolume), as `mkdir` makes a directory.
    #[call(changes, op = 58)]
    fn make_subvolume(&self, cx: &Context, dir: Ino, name: Name<'_>, new: &NewInode) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Makes a subvolume that is a copy of the directory `source` at one instant, without the
    /// subvolumes in that.
    #[call(changes, op = 59)]
    fn copy_subvolume(
        &self,
        cx: &Context,
        source: Ino,
        dir: Ino,
        name: Name<'_>,
        how: &CopyOptions,
    ) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Removes a subvolume with all its files, or fails with `ENOTEMPTY` if it holds another. Calls
    /// on its inodes fail with `ESTALE` from then on. The host does not lock `dir`, so this fails with
    /// `EAGAIN` if the name no longer leads to `root`.
    #[call(changes, op = 60)]
    fn delete_subvolume(&self, cx: &Context, dir: Ino, name: Name<'_>, root: Ino) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Sets how many bytes the subvolume with this root may use. Zero stands for no limit.
    #[call(changes, op = 61)]
    fn limit_subvolume(&self, cx: &Context, root: Ino, bytes: u64) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Makes a list of renames in order, and durably: all of them or none, even across a crash. The host
    /// locks no directory, so this fails with `EAGAIN` if a name no longer leads to its inode. The file
    /// system [invalidates](crate::Invalidate) the names and their directories.
    #[call(changes, op = 64)]
    fn move_all(&self, cx: &Context, moves: Moves<'_>) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The first subvolume at or below `dir` whose number is `first` or more.
    #[call(internal)]
    fn next_subvolume(&self, cx: &Context, dir: Ino, first: u64) -> Result<Option<Subvolume>> {
        Err(Errno::EOPNOTSUPP)
    }

    /// How many bytes the data and the metadata of an inode's subvolume take, shared or not.
    #[call(internal)]
    fn subvolume_usage(&self, cx: &Context, ino: Ino) -> Result<u64> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Whether an inode's subvolume has a limit. A host then caches no write without reserving for it.
    #[call(internal)]
    fn has_limit(&self, cx: &Context, ino: Ino) -> Result<bool> {
        Ok(false)
    }

    /// How two inodes differ. Of their data, it considers the bytes from `offset` on.
    #[call(internal)]
    fn compare(&self, cx: &Context, old: Ino, new: Ino, offset: u64) -> Result<Difference> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The next place, from `first` on, at which the trees below two directories may differ. The first
    /// of all is at zero. It fails with `EXDEV` where it cannot tell, and the caller then lists both.
    #[call(internal)]
    fn next_change(
        &self,
        cx: &Context,
        old: Ino,
        new: Ino,
        first: u128,
    ) -> Result<Option<ChangedPaths>> {
        Err(Errno::EXDEV)
    }

    #[group = "For the tools, on an unmounted volume"]
    /// Makes an empty volume on the mount's devices, for `mkfs`. It writes nothing if it refuses.
    fn format(cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure>
    where
        Self: Sized,
    {
        Err(Failure::new(Errno::EOPNOTSUPP, "this file system needs no formatting; just mount it"))
    }

    /// Examines the unmounted volume on the mount's devices, for `fsck`.
    fn check(cx: &Context, mount: &Mount, how: &Check) -> Result<Report, Failure>
    where
        Self: Sized,
    {
        Err(Failure::new(Errno::EOPNOTSUPP, "this file system has no checker"))
    }

    /// Enlarges the unmounted volume on the mount's devices, for `grow`. A power cut must leave the
    /// old volume or the new one.
    ///
    /// It is first called on a read-only mount, where it only refuses or says what it would do. An
    /// image file is lengthened after that.
    fn grow(cx: &Context, mount: &Mount, how: &Grow) -> Result<Grown, Failure>
    where
        Self: Sized,
    {
        Err(Failure::new(
            Errno::EOPNOTSUPP,
            "this file system cannot grow; copy to a larger volume",
        ))
    }

    /// Describes the unmounted volume on the mount's devices, or one of its inodes, for `inspect`.
    fn inspect(cx: &Context, mount: &Mount, ino: Option<Ino>) -> Result<Fact, Failure>
    where
        Self: Sized,
    {
        Err(Failure::new(Errno::EOPNOTSUPP, "this file system cannot be inspected"))
    }

    #[group = "To be upgraded while mounted"]
    /// Hears that an upgrade is about to be tried, while calls go on. This is the time for whatever
    /// makes the pause shorter.
    #[call(internal)]
    fn prepare_handover(&self, cx: &Context) -> Result<(), Failure> {
        Ok(())
    }

    /// Writes down all that a successor needs, while no call and no worker runs.
    ///
    /// It must change nothing, since this version goes on if the upgrade fails. If it succeeds, none
    /// of this version's code runs again, not even `drop`. A
    /// [stateless](crate::Declaration::stateless) file system need not implement it.
    #[call(internal, detected)]
    fn hand_over(&self, cx: &Context, handover: &mut Handover) -> Result<(), Failure> {
        Err(Failure::new(Errno::EOPNOTSUPP, "this file system cannot be upgraded while mounted"))
    }

    /// Starts serving a mount in an earlier version's place, with what that has handed over.
    ///
    /// Applications wait meanwhile, and the upgrade may yet be called off. So until this has
    /// returned, the devices refuse writes, the mount's pages are out of reach, and no worker steps.
    fn take_over(cx: &Context, mount: &Mount, takeover: &Takeover) -> Result<Self, Failure>
    where
        Self: Sized,
    {
        Err(Failure::new(Errno::EOPNOTSUPP, "the new version cannot take a mount over"))
    }

    #[group = "To store data for layers"]
    /// For layers: commits [`Context::private`] by itself.
    #[call(internal, op = 46)]
    fn private_commit(&self, cx: &Context) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// For layers: visits their private storage in the order of its keys.
    #[call(internal, op = 47, form = PrivateScan { first: u128, last: u128, limit: u32 })]
    fn private_scan(
        &self,
        cx: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    #[group = "To give memory back and be monitored"]
    /// Gives back up to `pages` pages of cache, and returns how many more it could. It runs in
    /// memory reclaim, so it must not wait for a lock, allocate or do I/O. Zero only asks.
    #[call(internal, op = 48, form = Shrink { pages: u64 })]
    fn shrink(&self, pages: u64) -> u64 {
        0
    }

    /// Reports counters for `wappa status`, with names in `snake_case`. One named `failed` with the
    /// value 1 says that the volume has given up writing, which the host shows as its state.
    #[call(internal, op = 49, form = Counters)]
    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {}
}
