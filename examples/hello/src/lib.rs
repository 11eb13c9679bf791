//! A read-only file system with one file. Try `wappa mount none DIR --fs examples/hello`.

#![no_std]
#![forbid(unsafe_code)]

use core::ops::ControlFlow;

use wappa::{
    Attr, Context, Declaration, DirEntry, Errno, Failure, FileSystem, FileType, Handle, Ino, Mode,
    Mount, Name, OpenFlags, Result,
};

const FILE: Ino = Ino(2);
const NAME: &[u8] = b"hello.txt";
const TEXT: &[u8] = b"Hello, world!\n";

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration = Declaration::new::<Hello>("hello", "1");

struct Hello;

impl FileSystem for Hello {
    fn init(_: &Context, _: &Mount) -> Result<Hello, Failure> {
        Ok(Hello)
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        let (mode, size) = match ino {
            Ino::ROOT => (Mode::new(FileType::Directory, 0o555), 0),
            FILE => (Mode::new(FileType::Regular, 0o444), TEXT.len() as u64),
            _ => return Err(Errno::ESTALE),
        };
        let mut attr = Attr::new(ino, mode);
        attr.size = size;
        Ok(attr)
    }

    fn lookup(&self, cx: &Context, _: Ino, name: Name) -> Result<Attr> {
        if name.as_bytes() == NAME { self.getattr(cx, FILE) } else { Err(Errno::ENOENT) }
    }

    fn readdir(
        &self,
        _: &Context,
        _: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        if position == 0 {
            let _ = emit(DirEntry::new(Name::new(NAME)?, FILE, FileType::Regular, 1));
        }
        Ok(())
    }

    /// The host calls this only for regular files. There is just one, so the inode number can be
    /// ignored.
    fn read(&self, _: &Context, _: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let rest = TEXT.get(offset as usize..).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }

    /// Refuses to open for writing. Otherwise a write would go to the page cache, and fail only at
    /// writeback, where the application may not notice.
    fn open(&self, _: &Context, _: Ino, flags: OpenFlags) -> Result<Handle> {
        if flags.contains(OpenFlags::WRITE) { Err(Errno::EROFS) } else { Ok(Handle::default()) }
    }
}
