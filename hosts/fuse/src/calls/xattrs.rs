//! Extended attributes, and with them ACLs.

use rustix::fs::XattrFlags;
use wappa::{Errno, Features, Result, XattrMode};

use super::Call;
use crate::abi::{self, structures};
use crate::reply::Answer;
use crate::request::Body;

structures! {
    SetxattrIn = fuse_setxattr_in since 34 { size: u32, flags: u32, setxattr_flags: u32, _pad: u32 }
    GetxattrIn = fuse_getxattr_in { size: u32, _pad: u32 }
    GetxattrOut = fuse_getxattr_out { size: u32, _pad: u32 }
}

impl Call<'_> {
    pub(super) fn getxattr(&self, mut body: Body, out: &mut Answer) -> Result<()> {
        let (wanted, name) = (body.take()?, body.string()?);
        self.require_xattrs()?;
        give(wanted, &self.request.rules().getxattr(self.ino, name)?, out)
    }

    pub(super) fn listxattr(&self, wanted: GetxattrIn, out: &mut Answer) -> Result<()> {
        let names = self.request.has(Features::XATTRS).then(|| self.request.listxattr(self.ino));
        give(wanted, &names.transpose()?.unwrap_or_default(), out)
    }

    pub(super) fn setxattr(&self, mut body: Body) -> Result<()> {
        let (set, name): (SetxattrIn, _) = (body.take()?, body.string()?);
        let value = body.bytes(set.size as usize)?;
        self.require_xattrs()?;
        let mode = match XattrFlags::from_bits_retain(set.flags) {
            XattrFlags::CREATE => XattrMode::Create,
            XattrFlags::REPLACE => XattrMode::Replace,
            none if none.is_empty() => XattrMode::Either,
            _ => return Err(Errno::EINVAL),
        };
        let in_group = set.setxattr_flags & abi::FUSE_SETXATTR_ACL_KILL_SGID == 0;
        self.request.setxattr(self.ino, name, value, mode, in_group)
    }

    pub(super) fn removexattr(&self, name: &[u8]) -> Result<()> {
        self.require_xattrs()?;
        self.request.removexattr(self.ino, name)
    }

    /// After `ENOSYS` the kernel answers `EOPNOTSUPP` by itself.
    fn require_xattrs(&self) -> Result<()> {
        if self.request.has(Features::XATTRS) { Ok(()) } else { Err(Errno::ENOSYS) }
    }
}

/// A size of zero asks only how long the value is.
fn give(wanted: GetxattrIn, value: &[u8], out: &mut Answer) -> Result<()> {
    match wanted.size as usize {
        0 => out.put(&GetxattrOut { size: value.len() as u32, _pad: 0 }),
        room if room < value.len() => Err(Errno::ERANGE),
        _ => out.put(value),
    }
}
