//! The copy of the image on which a replay runs.
//!
//! A trace holds what its run has read, as it was then. The rest, which a replay seldom needs, comes
//! from an image if there is one. What the replay writes stays in memory.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::block::{BlockDevice, Geometry};
use wappa::sync::Mutex;
use wappa::{Errno, Result, Span};

/// No device has smaller sectors.
const SECTOR_BYTES: usize = 512;

enum Sector {
    /// At this offset in the trace.
    Recorded(u64),
    Written(Box<[u8]>),
}

pub struct Copy {
    geometry: Mutex<Geometry>,
    trace: File,
    image: Option<File>,
    sectors: Mutex<HashMap<u64, Sector>>,
    has_guessed: AtomicBool,
}

/// Where the first reading of each place lies in the trace.
#[derive(Default)]
pub struct Index(HashMap<u64, Sector>);

fn offsets(start: u64) -> impl Iterator<Item = u64> {
    (start..u64::MAX).step_by(SECTOR_BYTES)
}

impl Index {
    pub fn add(&mut self, offset: u64, len: usize, in_trace: u64) {
        for (offset, in_trace) in offsets(offset).zip(offsets(in_trace)).take(len / SECTOR_BYTES) {
            self.0.entry(offset).or_insert(Sector::Recorded(in_trace));
        }
    }
}

impl Copy {
    pub fn new(geometry: Geometry, index: Index, trace: File, image: Option<File>) -> Copy {
        let geometry = geometry.into();
        Copy { geometry, trace, image, sectors: index.0.into(), has_guessed: false.into() }
    }

    /// Whether it has had to read something that the trace does not hold.
    pub fn has_guessed(&self) -> bool {
        self.has_guessed.load(Relaxed)
    }

    fn check(&self, offset: u64, len: usize) -> Result<()> {
        let is_inside = Span::new(offset, len as u64).end() <= self.geometry().bytes;
        let is_aligned = (offset | len as u64).is_multiple_of(SECTOR_BYTES as u64);
        if is_inside && is_aligned { Ok(()) } else { Err(Errno::EIO) }
    }
}

impl BlockDevice for Copy {
    fn geometry(&self) -> Geometry {
        *self.geometry.lock()
    }

    fn enlarge(&self, bytes: u64) -> Result<()> {
        let mut geometry = self.geometry.lock();
        geometry.bytes = geometry.bytes.max(bytes);
        Ok(())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.check(offset, buffer.len())?;
        let sectors = self.sectors.lock();
        for (offset, out) in offsets(offset).zip(buffer.chunks_mut(SECTOR_BYTES)) {
            match sectors.get(&offset) {
                Some(Sector::Written(bytes)) => out.copy_from_slice(bytes),
                Some(&Sector::Recorded(at)) => {
                    self.trace.read_exact_at(out, at).map_err(|_| Errno::EIO)?;
                }
                None => {
                    self.has_guessed.store(true, Relaxed);
                    if self.image.as_ref().is_none_or(|it| it.read_exact_at(out, offset).is_err()) {
                        out.fill(0);
                    }
                }
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.check(offset, data.len())?;
        let written = data.chunks(SECTOR_BYTES).map(|bytes| Sector::Written(bytes.into()));
        self.sectors.lock().extend(offsets(offset).zip(written));
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn discard(&self, _: Span) -> Result<()> {
        Ok(())
    }
}
