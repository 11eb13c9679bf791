//! The trait's calls. The syncs keep their defaults, which do nothing. `reserve` is left out too,
//! since [`wappa::Streamed`] never calls it.

use alloc::vec::Vec;
use core::ops::{ControlFlow, RangeInclusive};

use wappa::{
    Attr, Checksum, Completion, Config, Context, DataPath, DirEntry, Errno, Failure, Fallocate,
    Features, FileSystem, Handle, Ino, Mapping, Mount, Name, NewInode, OpenFlags, Options, Rename,
    Result, SetAttr, Span, StatFs, XattrMode,
};

use crate::{Shadow, change::FIRST_PRIVATE_KEY, data::MAX_FILE_BYTES, draft::Draft};

const FS_IOC_GETFSLABEL: u32 = 0x8100_9431;

impl FileSystem for Shadow {
    fn init(cx: &Context, mount: &Mount) -> Result<Shadow, Failure> {
        Shadow::start(cx, mount, false)
    }

    fn config(&self) -> Config {
        let (volume, mut config) = (&self.state.lock().volume, Config::default());
        (config.data_path, config.max_file_bytes) = (DataPath::Mapped, MAX_FILE_BYTES);
        config.features = Features::XATTRS | Features::INODE_FLAGS | Features::WHITEOUT;
        config.features |= Features::EXPORT | Features::PRIVATE_STORAGE;
        config.features.set(Features::COPY_ON_WRITE, volume.copy_on_write);
        (config.magic, config.uuid) = (u32::from_be_bytes(*b"WAFS"), volume.disk.uuid());
        config
    }

    fn remount(&self, _: &Context, read_only: bool, _: &Options) -> Result<(), Failure> {
        self.state.lock().read_only = read_only;
        Ok(())
    }

    fn shutdown(&self, _: &Context) {
        self.state.lock().read_only = true;
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.view(cx, |draft| draft.with_inline(draft.lookup(dir, name)?))
    }

    fn parent(&self, cx: &Context, ino: Ino) -> Result<Ino> {
        let parent = self.view(cx, |draft| draft.inode(ino))?.parent;
        if parent.0 == 0 { Err(Errno::ENOENT) } else { Ok(parent) }
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        // If this fails the inode stays an orphan, which the next mount erases.
        let _ = self.change(cx, |draft| draft.forget(ino));
    }

    fn open(&self, cx: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        let check = |draft: &Draft| match flags.contains(OpenFlags::WRITE) {
            true => draft.require_changeable(ino),
            false => draft.salt(ino).map(drop),
        };
        self.view(cx, check).map(|()| Handle::default())
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        self.view(cx, |draft| draft.with_inline(draft.inode(ino)?.attr))
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.change_inode(cx, ino, |draft| {
            draft.setattr(ino, changes).and_then(|it| draft.with_inline(it))
        })
    }

    fn readlink(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.view(cx, |draft| draft.readlink(ino))
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.change_inode(cx, dir, |draft| draft.make(dir, name, new, &[]))
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.change_inode(cx, dir, |draft| draft.make(dir, name, new, &[]))
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        to: &[u8],
    ) -> Result<Attr> {
        self.change_inode(cx, dir, |draft| draft.make(dir, name, new, to))
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.change_inode(cx, dir, |draft| draft.tmpfile(dir, new))
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.change_inode(cx, dir, |draft| {
            draft.link(ino, dir, name).and_then(|it| draft.with_inline(it))
        })
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.change_inode(cx, dir, |draft| draft.remove(dir, name, false))
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.change_inode(cx, dir, |draft| draft.remove(dir, name, true))
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        self.change_inode(cx, rename.from_dir, |draft| draft.rename(rename))
    }

    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.view(cx, |draft| draft.readdir(dir, position, emit))
    }

    fn statfs(&self, cx: &Context) -> Result<StatFs> {
        self.view(cx, |draft| Ok(draft.statfs()))
    }

    fn getxattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.view(cx, |draft| draft.getxattr(ino, name))
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.change_inode(cx, ino, |draft| draft.setxattr(ino, name, value, mode))
    }

    fn listxattr(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.view(cx, |draft| draft.listxattr(ino))
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.change_inode(cx, ino, |draft| draft.removexattr(ino, name))
    }

    fn ioctl(&self, _: &Context, _: Ino, command: u32, data: &mut [u8]) -> Result<u32> {
        if command != FS_IOC_GETFSLABEL {
            return Err(Errno::ENOTTY);
        }
        data.fill(0);
        data.iter_mut()
            .zip(self.state.lock().volume.disk.label())
            .for_each(|(to, from)| *to = *from);
        Ok(0)
    }

    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.change_inode(cx, ino, |draft| draft.fallocate(ino, span, how))
    }

    fn map(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.view(cx, |draft| Ok(draft.with_flags(draft.map(ino, span)?)))
    }

    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.change_inode(cx, ino, |draft| draft.allocate(ino, span).map(|it| draft.with_flags(it)))
    }

    fn written(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        self.change_inode(cx, ino, |draft| draft.written(ino, completion))
    }

    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let inline = self.view(cx, |draft| draft.inline(ino))?;
        let pairs = buffer.iter_mut().zip(inline.into_iter().skip(offset as usize));
        Ok(pairs.map(|(to, from)| *to = from).count())
    }

    fn write_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        self.change_inode(cx, ino, |draft| draft.write_inline(ino, data))
    }

    fn checksums(&self, cx: &Context, ino: Ino, offset: u64, out: &mut [Checksum]) -> Result<()> {
        self.view(cx, |draft| draft.checksums(ino, offset, out))
    }

    fn mismatch(&self, cx: &Context, ino: Ino, offset: u64, _: Checksum) -> Result<()> {
        self.view(cx, |draft| draft.mismatch(ino, offset))
    }

    fn private_commit(&self, cx: &Context) -> Result<()> {
        let grows = cx.private().iter().any(|change| change.value.is_some());
        self.change(cx, |draft| if grows { draft.room().map(drop) } else { Ok(()) })
    }

    fn private_scan(
        &self,
        cx: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        let Some(first) = FIRST_PRIVATE_KEY.checked_add(*keys.start()) else { return Ok(()) };
        self.view(cx, |draft| {
            for item in draft.scan(first..=FIRST_PRIVATE_KEY.saturating_add(*keys.end())) {
                let (key, value) = item?;
                if visit(key - FIRST_PRIVATE_KEY, &value).is_break() {
                    break;
                }
            }
            Ok(())
        })
    }
}
