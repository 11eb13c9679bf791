//! The attributes of an open file.

use wappa::XattrMode;
use wappa_ring::{Answer, AttrChange, DATA_BYTES, Error, Request, Result};

use super::File;
use super::client::unexpected;

impl File {
    /// Like `fchmod`, `fchown` or `futimens`.
    pub fn set_attr(&self, change: AttrChange) -> Result<()> {
        self.client.call(&Request::SetAttr { handle: self.handle, change }).map(drop)
    }

    /// Sets an extended attribute.
    pub fn set_xattr(&self, name: &[u8], value: &[u8], mode: XattrMode) -> Result<()> {
        if value.len() > DATA_BYTES {
            return Err(Error::Declined);
        }
        let mut slot = self.client.channel.claim_slot();
        slot.data(value.len()).copy_from_slice(value);
        let request =
            Request::SetXattr { handle: self.handle, name, len: value.len() as u32, mode };
        slot.call(&self.client.channel.home(), &request).map(drop)
    }

    /// An extended attribute's value.
    pub fn xattr(&self, name: &[u8]) -> Result<Vec<u8>> {
        self.fetch_bytes(&Request::GetXattr { handle: self.handle, name })
    }

    /// The names of the extended attributes, each followed by a NUL.
    pub fn xattr_names(&self) -> Result<Vec<u8>> {
        self.fetch_bytes(&Request::ListXattrs { handle: self.handle })
    }

    /// Makes a request whose answer comes as if it were read.
    pub(super) fn fetch_bytes(&self, request: &Request) -> Result<Vec<u8>> {
        let mut slot = self.client.channel.claim_slot();
        match slot.call(&self.client.channel.home(), request)? {
            Answer::Read { len, .. } => Ok(slot.data(len as usize).to_vec()),
            other => unexpected(other),
        }
    }
}
