//! `module/abi.h`, which documents these types, as bindgen translates it.
//!
//! Invariant of every struct here: its pointers are valid for the whole call that `wappa.ko` passed
//! it to. Nothing else makes one.

#![cfg_attr(test, expect(dead_code, reason = "the tests need only the constants"))]

#[cfg_attr(not(test), expect(dead_code, reason = "Rust needs only some of the constants"))]
mod generated;
#[cfg(test)]
mod tests;

pub use generated::*;

/// # Safety
///
/// Unless `len` is zero, `data` points to as many elements, valid and unchanged for `'a`.
unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { core::slice::from_raw_parts(data, len) } }
}

impl Bytes {
    pub fn of(text: &'static str) -> Bytes {
        Bytes { data: text.as_ptr().cast(), len: text.len() }
    }

    pub fn get(&self) -> &[u8] {
        // SAFETY: by the invariant.
        unsafe { slice(self.data.cast(), self.len) }
    }
}

impl Buffer {
    pub fn get(&mut self) -> &mut [u8] {
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: by the invariant, and the host lends a buffer to one call alone.
        unsafe { core::slice::from_raw_parts_mut(self.data.cast(), self.len) }
    }

    /// Copies `value` in if it fits, and returns its length.
    pub fn offer(&mut self, value: &[u8]) -> u64 {
        if let Some(start) = self.get().get_mut(..value.len()) {
            start.copy_from_slice(value);
        }
        value.len() as u64
    }
}

impl NewInode {
    pub fn xattrs(&self) -> &[Xattr] {
        // SAFETY: by the invariant.
        unsafe { slice(self.xattrs, self.xattr_count as usize) }
    }
}
