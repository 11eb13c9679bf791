//! What a supervisor writes down for the next one: values in the numbered slots of a memory file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Held;

/// The value's length and its checksum.
const HEADER_BYTES: usize = 8;

/// A death in the middle of a write leaves that slot empty. Slots that were never used take no memory.
#[derive(Serialize, Deserialize)]
pub struct Notes {
    file: Held<File>,
    slot_bytes: u64,
}

impl Notes {
    /// With no values.
    pub fn new(slot_bytes: u64) -> io::Result<Notes> {
        Ok(Notes::within(memfd_create("wappa-notes", MemfdFlags::CLOEXEC)?.into(), slot_bytes))
    }

    /// The notes whose file this is.
    pub fn within(file: File, slot_bytes: u64) -> Notes {
        Notes { file: file.into(), slot_bytes }
    }

    /// The same notes, for another thread.
    pub fn try_clone(&self) -> io::Result<Notes> {
        Ok(Notes::within(self.file.try_clone()?, self.slot_bytes))
    }

    /// Replaces a slot's value.
    pub fn put(&self, slot: u64, value: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_extend(value, vec![0; HEADER_BYTES]).ok();
        let bytes = bytes.filter(|it| it.len() as u64 <= self.slot_bytes);
        let mut bytes = bytes.ok_or(io::ErrorKind::FileTooLarge)?;
        let (header, body) = bytes.split_at_mut(HEADER_BYTES);
        let words = u64::from(wappa::crc32c(0, body)) << 32 | body.len() as u64;
        header.copy_from_slice(&words.to_le_bytes());
        self.file.write_all_at(&bytes, slot * self.slot_bytes)
    }

    /// Empties a slot.
    pub fn remove(&self, slot: u64) {
        // This needs memory, and so can fail, only if the slot has never had a value.
        let _ = self.file.write_all_at(&[0; HEADER_BYTES], slot * self.slot_bytes);
    }

    /// A slot's value, or its first fields.
    pub fn get<T: DeserializeOwned>(&self, slot: u64) -> Option<T> {
        let (start, mut header) = (slot * self.slot_bytes, [0; HEADER_BYTES]);
        self.file.read_exact_at(&mut header, start).ok()?;
        let words = u64::from_le_bytes(header);
        let (checksum, len) = ((words >> 32) as u32, words as u32);
        let mut body = vec![0; u64::from(len).min(self.slot_bytes) as usize];
        self.file.read_exact_at(&mut body, start + HEADER_BYTES as u64).ok()?;
        (len > 0 && wappa::crc32c(0, &body) == checksum)
            .then(|| postcard::from_bytes(&body).ok())?
    }

    /// The slots that may have a value.
    pub fn slots(&self) -> Range<u64> {
        0..self.file.metadata().map_or(0, |it| it.len().div_ceil(self.slot_bytes))
    }
}

impl AsFd for Notes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_is_torn_removed_or_unused_is_empty() {
        let notes = Notes::new(32).unwrap();
        [0, 1, 3].iter().for_each(|&slot| notes.put(slot, &format!("note {slot}")).unwrap());
        assert!(notes.put(3, &"x".repeat(32)).is_err());
        notes.remove(0);
        notes.file.write_all_at(b"?", 32 + 10).unwrap();
        assert_eq!(
            Vec::from_iter(notes.slots().filter_map(|it| notes.get::<String>(it))),
            ["note 3"]
        );
    }
}
