//! The attributes of an open regular file, as far as its owner may change them with no capability.

use wappa::{Access, Attr, Errno, Features, FileType, SetAttr, XattrMode};
use wappa_core::{Request, SetAttrOptions};
use wappa_ring::{Answer, AttrChange, Error, NewTime, Result};

use super::files::SETUID_SETGID;
use super::{Call, require};
use crate::handles::Opened;

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";

/// A plain ACL says no more than a mode, and is what `cp` sets. The kernel validates all others.
fn owner_rights_in_plain_acl(value: &[u8]) -> Option<u16> {
    const VERSION: [u8; 4] = 2u32.to_le_bytes();
    match value.strip_prefix(&VERSION)?.as_chunks::<8>() {
        ([[1, 0, owner @ 0..8, 0, ..], [4, 0, 0..8, 0, ..], [0x20, 0, 0..8, 0, ..]], []) => {
            Some((*owner).into())
        }
        _ => None,
    }
}

fn is_user_attribute(name: &[u8]) -> bool {
    name.strip_prefix(b"user.").is_some_and(|rest| !rest.is_empty() && !rest.contains(&0))
        && name.len() <= wappa::Xattr::MAX_NAME_BYTES
}

/// Any other error may be one that the kernel would have found first.
fn decline_unless_about_existence(errno: Errno) -> Error {
    if matches!(errno, Errno::ENODATA | Errno::EEXIST) { errno.into() } else { Error::Declined }
}

impl Call<'_> {
    pub(super) fn set_attr(&self, file: &Opened, change: AttrChange) -> Result<()> {
        let (old, mut changes) = (self.begin_attr_change(file)?, SetAttr::default());
        match change {
            AttrChange::Permissions(bits) => {
                require(bits & !0o7777 == 0 && bits & SETUID_SETGID == 0)?;
                self.check_reopening(file, bits >> 6)?;
                changes.permissions = Some(bits);
            }
            AttrChange::Owner { uid, gid } => {
                let may_give = |gid| gid == old.gid || self.cx.caller_is_in(gid);
                require(uid.is_none_or(|uid| uid == old.uid) && gid.is_none_or(may_give))?;
                (changes.uid, changes.gid) = (uid, gid);
            }
            AttrChange::Times(times) => {
                [changes.atime, changes.mtime] = times.map(|time| match time {
                    NewTime::Unchanged => None,
                    NewTime::Now => Some(self.cx.now()),
                    NewTime::At(time) => Some(time),
                });
            }
        }
        let changed = self.request.setattr(file.ino, changes, SetAttrOptions::default());
        changed.map(drop).map_err(|_| Error::Declined)
    }

    pub(super) fn set_xattr(
        &self,
        file: &Opened,
        name: &[u8],
        value: &mut [u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.client.ring.data(self.ticket.slot).copy_to(value);
        require(self.request.has(Features::XATTRS))?;
        // If this attempt were declined, the kernel would find that the attribute exists.
        if mode == XattrMode::Create
            && self.request.is_resumed()
            && self.has_xattr(file, name, value)
        {
            return Ok(());
        }
        let attr = self.begin_attr_change(file)?;
        match name {
            ACCESS_ACL => {
                let owner_rights = owner_rights_in_plain_acl(value).ok_or(Error::Declined)?;
                require(mode == XattrMode::Either).and(self.check_reopening(file, owner_rights))?
            }
            _ => self.check_user_attribute(&attr, name, Access::WRITE)?,
        }
        let set = self.request.setxattr(file.ino, name, value, mode, false);
        set.map_err(decline_unless_about_existence)
    }

    pub(super) fn get_xattr(&self, file: &Opened, name: &[u8]) -> Result<Answer> {
        require(!file.is_directory() && self.request.has(Features::XATTRS))?;
        if name != ACCESS_ACL {
            self.check_user_attribute(&self.request.getattr(file.ino)?, name, Access::READ)?;
        }
        let value = self.request.rules().getxattr(file.ino, name);
        self.answer_with(&value.map_err(decline_unless_about_existence)?)
    }

    pub(super) fn list_xattrs(&self, file: &Opened) -> Result<Answer> {
        require(self.request.has(Features::XATTRS))?;
        self.answer_with(&self.request.listxattr(file.ino).map_err(|_| Error::Declined)?)
    }

    fn has_xattr(&self, file: &Opened, name: &[u8], value: &[u8]) -> bool {
        let is_own = |attr: Attr| attr.uid == self.cx.caller().uid;
        is_user_attribute(name)
            && self.request.getattr(file.ino).is_ok_and(is_own)
            && self.request.rules().getxattr(file.ino, name).is_ok_and(|it| it == value)
    }

    /// A promotion opens the file by its name, so the owner's `rights` must still allow that.
    fn check_reopening(&self, file: &Opened, rights: u16) -> Result<()> {
        let rights = Access::from_bits_truncate(rights.into());
        require(self.cx.caller().uid == 0 || rights.contains(Request::access_of(file.flags)))
    }

    fn answer_with(&self, bytes: &[u8]) -> Result<Answer> {
        require(bytes.len() <= wappa::Xattr::MAX_VALUE_BYTES)?;
        self.client.ring.data(self.ticket.slot).copy_from(0, bytes);
        Ok(Answer::Read { len: bytes.len() as u32, is_at_end: true, lease: None })
    }

    fn check_user_attribute(&self, file: &Attr, name: &[u8], wanted: Access) -> Result<()> {
        require(is_user_attribute(name) && self.request.rules().permits(file, wanted)?)
    }

    /// Locks the file, and checks that it is the caller's. The kernel may have cached the ACL of one
    /// that it knows.
    fn begin_attr_change(&self, file: &Opened) -> Result<Attr> {
        self.request.lock(&[file.ino]);
        let attr = self.request.getattr(file.ino)?;
        require(attr.mode.file_type() == FileType::Regular)?;
        require(attr.uid == self.cx.caller().uid && !self.request.holders(file.ino).0)?;
        self.begin_data_change(&attr).map(|()| attr)
    }
}
