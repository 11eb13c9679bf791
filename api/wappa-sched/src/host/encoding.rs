//! The one encoding of calls, hints and state: postcard's wire format.

use alloc::vec::Vec;

use postcard::ser_flavors::Flavor;
use serde::{Deserialize, Serialize};

/// The encoding's version. Change it when existing bytes would get another meaning. Adding a
/// variant does not need a new version.
pub const VERSION: u8 = 1;

struct Growing(Vec<u8>);

impl Flavor for Growing {
    type Output = Vec<u8>;

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        // Most numbers take one byte, which is not worth a call of `memcpy`.
        match bytes {
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<Vec<u8>> {
        Ok(self.0)
    }
}

pub fn to_vec(value: &impl Serialize) -> Option<Vec<u8>> {
    postcard::serialize_with_flavor(value, Growing(Vec::with_capacity(256))).ok()
}

/// Decodes exactly one value.
pub fn from_bytes<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    rest.is_empty().then_some(value)
}
