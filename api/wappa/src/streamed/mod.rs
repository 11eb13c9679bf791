//! The streamed calls for a file system that only maps.

mod blocks;
mod mover;
mod range_locks;

use alloc::boxed::Box;

use self::mover::Mover;
use crate::abilities::Abilities;
use crate::{
    Attr, Config, Context, CopyOptions, DataPath, Errno, Failure, Fallocate, FileSystem, Handle,
    Ino, Layer, Layered, Mount, Moves, Name, NewInode, OpenFlags, Result, Scrubbed, Seek, SetAttr,
    Span, Tune,
};

/// A layer that moves a mapped base's data itself, and so offers `read`, `write`, `seek` and `copy_file_range`. It
/// changes nothing about a base that is streamed already.
///
/// A layer that wants the data takes `Layered<Streamed<F>>` as its base, and may give it a
/// [`Transform`]. A host that cannot map calls [`streamed`].
///
/// The data calls on one file may overlap freely, and each takes effect as a whole. Nothing is
/// cached, and whole blocks go between the caller's buffer and the device.
pub struct Streamed<F> {
    base: F,
    mover: Option<Mover>,
}

/// Changes file data on its way to and from the device, as a cipher does.
///
/// It is given whole sectors of 512 bytes, from `offset` in the file, and must treat each by itself.
/// So any mixture of old and new sectors that a power cut leaves can be read. Holes pass it by, and
/// the last block of a file comes padded with zeros. Of `file`, only the number and the generation
/// are sure to be the same when the data is read again.
pub trait Transform: Send + Sync + 'static {
    /// Turns what a program wrote into what the device is to hold.
    fn encode(&self, file: &Attr, offset: u64, sectors: &mut [u8]);

    /// Undoes `encode`.
    fn decode(&self, file: &Attr, offset: u64, sectors: &mut [u8]);
}

impl<F> Streamed<F> {
    /// Passes all data through `transform` from now on. It refuses a base that is streamed, and
    /// reading [inline](crate::Extent::Inline) data then fails with `EIO`.
    pub fn transform_with(&mut self, transform: impl Transform) -> Result<(), Failure> {
        let unfit = || Failure::new(Errno::EINVAL, "only a mapped base's data can be transformed");
        self.mover.as_mut().ok_or_else(unfit)?.transform = Some(Box::new(transform));
        Ok(())
    }
}

/// Puts [`Streamed`] over a file system that was started on `mount`, if it is mapped.
pub fn streamed(base: Box<dyn FileSystem>, mount: &Mount) -> Result<Box<dyn FileSystem>, Failure> {
    Ok(match Mover::new(&base.config(), mount)? {
        None => base,
        mover => Box::new(Layered(Streamed { base, mover })),
    })
}

impl<F: FileSystem> Layer for Streamed<F> {
    type Base = F;

    fn wrap(_: &Context, mount: &Mount, base: F) -> Result<Self, Failure> {
        Ok(Streamed { mover: Mover::new(&base.config(), mount)?, base })
    }

    fn base(&self) -> &F {
        &self.base
    }

    fn abilities() -> Abilities {
        F::abilities()
    }

    fn config(&self) -> Config {
        Config { data_path: DataPath::Streamed, ..self.base.config() }
    }

    fn create(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        flags: OpenFlags,
    ) -> Result<(Attr, Handle)> {
        self.base.create(cx, dir, name, new, flags)
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        match &self.mover {
            Some(mover) => mover.file(&self.base, cx, ino).setattr(changes),
            None => self.base.setattr(cx, ino, changes),
        }
    }

    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        match &self.mover {
            Some(mover) => mover.file(&self.base, cx, ino).fallocate(span, how),
            None => self.base.fallocate(cx, ino, span, how),
        }
    }

    /// A new format may have checksums. A scrub must not add any for a block whose write began
    /// without them.
    fn tune(&self, cx: &Context, how: &Tune) -> Result<bool> {
        let _no_scrub = self.mover.as_ref().map(|mover| mover.maintenance.lock());
        let outcome = self.base.tune(cx, how);
        self.mover.iter().for_each(|mover| mover.range_locks.drain());
        outcome
    }

    fn scrub(&self, cx: &Context, position: u128) -> Result<Scrubbed> {
        let _no_tuning = self.mover.as_ref().map(|mover| mover.maintenance.lock());
        self.base.scrub(cx, position)
    }

    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        match &self.mover {
            Some(mover) => mover.file(&self.base, cx, ino).read(offset, buffer),
            None => self.base.read(cx, ino, offset, buffer),
        }
    }

    fn write(&self, cx: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        match &self.mover {
            Some(mover) => mover.file(&self.base, cx, ino).write(offset, data),
            None => self.base.write(cx, ino, offset, data),
        }
    }

    fn copy_file_range(
        &self,
        cx: &Context,
        from: Ino,
        span: Span,
        to: Ino,
        offset: u64,
    ) -> Result<u64> {
        match &self.mover {
            Some(mover) => mover.file(&self.base, cx, to).share_from(from, span, offset),
            None => self.base.copy_file_range(cx, from, span, to, offset),
        }
    }

    fn make_subvolume(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<()> {
        self.base.make_subvolume(cx, dir, name, new)
    }

    /// No write in place may be on its way to a block that becomes shared. And a transform may
    /// depend on the inode's number, which a copy does not keep.
    fn copy_subvolume(
        &self,
        cx: &Context,
        source: Ino,
        dir: Ino,
        name: Name,
        how: &CopyOptions,
    ) -> Result<()> {
        if self.mover.as_ref().is_some_and(|mover| mover.transform.is_some()) {
            return Err(Errno::EOPNOTSUPP);
        }
        let _no_writes = self.mover.as_ref().map(|mover| mover.range_locks.take_all());
        self.base.copy_subvolume(cx, source, dir, name, how)
    }

    fn delete_subvolume(&self, cx: &Context, dir: Ino, name: Name, root: Ino) -> Result<()> {
        let _no_writes = self.mover.as_ref().map(|mover| mover.range_locks.take_all());
        self.base.delete_subvolume(cx, dir, name, root)
    }

    fn limit_subvolume(&self, cx: &Context, root: Ino, bytes: u64) -> Result<()> {
        self.base.limit_subvolume(cx, root, bytes)
    }

    fn move_all(&self, cx: &Context, moves: Moves) -> Result<()> {
        self.base.move_all(cx, moves)
    }

    fn seek(&self, cx: &Context, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        match &self.mover {
            Some(mover) => mover.file(&self.base, cx, ino).seek(offset, target),
            None => self.base.seek(cx, ino, offset, target),
        }
    }
}
