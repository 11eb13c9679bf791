//! Encrypted files in a backing directory, which may be copied elsewhere as it is.
//!
//! ```text
//! random id (16 bytes) │ ciphertext, padded to 16 bytes │ zeros, up to 16 bytes past the file's end
//! ```
//!
//! XTS encrypts each block of 16 bytes by itself, so a write replaces only the blocks that it
//! touches. A block of zeros is a hole. A file that has never had data is empty.

use alloc::{vec, vec::Vec};

use wappa::sync::RwLock;
use wappa::{
    Attr, Config, Context, Directory, Errno, Failure, Fallocate, Features, FileSystem, FileType,
    Ino, Layer, Layered, Mount, Name, Result, Seek, SetAttr, Span,
};
use wappa_sidecar::Sidecar;

use crate::Encrypting;
use crate::cipher::{Cipher, SECTOR_BYTES};

const BLOCK: u64 = 16;
const SECTOR: u64 = SECTOR_BYTES as u64;
/// By how much a backing file is longer than its file.
const OVERHEAD: u64 = 2 * BLOCK;
const LOCKS: usize = 64;

type Id = [u8; BLOCK as usize];

pub struct Encrypted {
    base: Layered<Sidecar<Directory>>,
    cipher: Option<Cipher>,
    /// A write reads the blocks at its ends, and the file's size.
    locks: Vec<RwLock<()>>,
}

impl Encrypting for Layered<Encrypted> {
    fn set_cipher(&mut self, cipher: Cipher) -> Result<(), Failure> {
        self.0.cipher = Some(cipher);
        Ok(())
    }
}

fn plain(mut attr: Attr) -> Attr {
    if attr.mode.file_type() == FileType::Regular {
        attr.size = attr.size.saturating_sub(OVERHEAD);
    }
    attr
}

impl Encrypted {
    fn lock(&self, ino: Ino) -> &RwLock<()> {
        &self.locks[ino.0 as usize % LOCKS]
    }

    fn id(&self, cx: &Context, ino: Ino) -> Result<Id> {
        let mut id = Id::default();
        self.base.read(cx, ino, 0, &mut id).map(|_| id)
    }

    /// The file's id and size. A file that has no id gets one.
    #[inline(never)]
    fn prepare(&self, cx: &Context, ino: Ino) -> Result<(Id, u64)> {
        if let Some(size) = self.base.getattr(cx, ino)?.size.checked_sub(OVERHEAD) {
            return Ok((self.id(cx, ino)?, size));
        }
        let id = (u128::from(cx.random()) << 64 | u128::from(cx.random())).to_le_bytes();
        self.base.write(cx, ino, 0, [id, Id::default()].as_flattened()).map(|()| (id, 0))
    }

    /// Decrypts whole sectors from `offset`, and returns how many of the bytes the file has.
    fn load(
        &self,
        cx: &Context,
        ino: Ino,
        id: &Id,
        offset: u64,
        sectors: &mut [u8],
    ) -> Result<usize> {
        let mut stored = vec![0; sectors.len() + BLOCK as usize];
        let len = self.base.read(cx, ino, BLOCK + offset, &mut stored)?;
        sectors.copy_from_slice(&stored[..sectors.len()]);
        let used = len.next_multiple_of(SECTOR_BYTES).min(sectors.len());
        self.cipher.as_ref().ok_or(Errno::EIO)?.decrypt(id, offset, &mut sectors[..used]);
        let blocks = sectors.as_chunks_mut().0.iter_mut().zip(stored.as_chunks().0);
        blocks
            .filter(|(_, stored)| **stored == Id::default())
            .for_each(|(block, _)| *block = Id::default());
        Ok(len.saturating_sub(BLOCK as usize))
    }

    /// Writes `data`. With `is_last`, the file then ends with it, or would after a truncation.
    #[inline(never)]
    fn store(
        &self,
        cx: &Context,
        ino: Ino,
        id: &Id,
        offset: u64,
        data: &[u8],
        is_last: bool,
    ) -> Result<()> {
        let (start, end) = (offset - offset % SECTOR, offset + data.len() as u64);
        let at = |position: u64| (position - start) as usize;
        let mut sectors = vec![0; at(end.next_multiple_of(SECTOR))];
        for edge in [offset, end].into_iter().filter(|edge| edge % BLOCK != 0) {
            let sector = edge - edge % SECTOR;
            self.load(cx, ino, id, sector, &mut sectors[at(sector)..][..SECTOR_BYTES])?;
        }
        sectors[at(offset)..at(end)].copy_from_slice(data);
        if is_last {
            sectors[at(end)..].fill(0);
        }
        self.cipher.as_ref().ok_or(Errno::EIO)?.encrypt(id, start, &mut sectors);
        sectors.truncate(at(end.next_multiple_of(BLOCK)));
        if is_last {
            sectors.resize(at(end + BLOCK), 0);
        }
        let first = offset - offset % BLOCK;
        self.base.write(cx, ino, BLOCK + first, &sectors[at(first)..])
    }
}

impl Layer for Encrypted {
    type Base = Layered<Sidecar<Directory>>;

    fn wrap(_: &Context, _: &Mount, base: Self::Base) -> Result<Self, Failure> {
        Ok(Encrypted { base, cipher: None, locks: (0..LOCKS).map(|_| RwLock::new(())).collect() })
    }

    fn base(&self) -> &Self::Base {
        &self.base
    }

    fn config(&self) -> Config {
        let mut config = self.base.config();
        config.features -= Features::BACKING_FILES;
        config.max_file_bytes -= 2 * SECTOR;
        config
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        self.base.getattr(cx, ino).map(plain)
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.base.lookup(cx, dir, name).map(plain)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.base.link(cx, ino, dir, name).map(plain)
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let (_lock, mut changes) = (self.lock(ino).write(), *changes);
        if let Some(size @ 1..) = changes.size {
            // What lies past the new end must read as zeros if the file grows again.
            if let (id, old_size) = self.prepare(cx, ino)?
                && size < old_size
            {
                self.store(cx, ino, &id, size, &[], true)?;
            }
            changes.size = Some(size + OVERHEAD);
        }
        self.base.setattr(cx, ino, &changes).map(plain)
    }

    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (_lock, skipped) = (self.lock(ino).read(), (offset % SECTOR) as usize);
        let mut sectors = vec![0; (skipped + buffer.len()).next_multiple_of(SECTOR_BYTES)];
        let len = self.load(cx, ino, &self.id(cx, ino)?, offset - skipped as u64, &mut sectors)?;
        let len = len.saturating_sub(skipped).min(buffer.len());
        buffer[..len].copy_from_slice(&sectors[skipped..][..len]);
        Ok(len)
    }

    fn write(&self, cx: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        let _lock = self.lock(ino).write();
        let (id, size) = self.prepare(cx, ino)?;
        let is_last = offset + data.len() as u64 > size;
        let outcome = self.store(cx, ino, &id, offset, data, is_last);
        // A part may have been written, and what lies past the end must read as zeros.
        if outcome.is_err() && is_last {
            self.store(cx, ino, &id, Layer::getattr(self, cx, ino)?.size, &[], true)?;
        }
        outcome
    }

    fn seek(&self, cx: &Context, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        let size = Layer::getattr(self, cx, ino)?.size;
        (offset < size)
            .then_some(if target == Seek::Data { offset } else { size })
            .ok_or(Errno::ENXIO)
    }

    fn fallocate(&self, _: &Context, _: Ino, _: Span, _: Fallocate) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }
}
