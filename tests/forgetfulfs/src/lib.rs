//! Shows a backing directory. Each lookup goes as when the kernel evicts its earlier copy of the
//! inode just after the directory has found it, and then asks for the attributes again.

#![no_std]
#![forbid(unsafe_code)]

use wappa::{
    Attr, Context, Declaration, Directory, Failure, FileSystem, Ino, Layer, Layered, Mount, Name,
    Result,
};

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<Layered<ForgetfulFs>>("forgetfulfs", "1").on_directory();

struct ForgetfulFs(Directory);

impl Layer for ForgetfulFs {
    type Base = Directory;

    fn wrap(_: &Context, _: &Mount, base: Directory) -> Result<ForgetfulFs, Failure> {
        Ok(ForgetfulFs(base))
    }

    fn base(&self) -> &Directory {
        &self.0
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        let ino = self.0.lookup(cx, dir, name)?.ino;
        self.0.forget(cx, ino);
        self.0.getattr(cx, ino)
    }
}
