//! The hidden directory through which the kernel opens a file that a direct client has open.
//!
//! `NUMBER` there is that file. Where its permissions no longer allow what the first open did,
//! creating `NUMBER.new` gives it all the same: the kernel checks nothing of a file that it believes
//! new.

use wappa::{Attr, Errno, FileType, Ino, Mode, Name, OpenFlags, Result};
use wappa_core::open_flags;

use super::{Call, op};
use crate::abi::{CreateIn, EntryOut};
use crate::notifier::Notice;
use crate::reply::Answer;
use crate::request::Body;

pub const HANDLES: Ino = Ino(u64::MAX - 1);
const DIR: Attr = Attr::new(HANDLES, Mode::new(FileType::Directory, 0o333));

impl Call<'_> {
    pub(super) fn is_handles_dir(&self, name: &[u8]) -> bool {
        self.ino == Ino::ROOT
            && self.core().direct().is_some_and(|it| it.handles_dir().as_bytes() == name)
    }

    pub(super) fn handles_dir(&self) -> EntryOut {
        self.entry_out(&DIR)
    }

    pub(super) fn among_handles(
        &self,
        opcode: u32,
        mut body: Body,
        out: &mut Answer,
    ) -> Result<()> {
        match opcode {
            op::GETATTR => out.put(&self.attr_out(&DIR)),
            op::GETXATTR => Err(Errno::ENODATA),
            op::LOOKUP => {
                let name = body.name()?;
                self.with_handle(name, name.as_bytes(), |attr, _| {
                    out.put(&self.passing_entry(attr))
                })
            }
            op::CREATE => {
                let (CreateIn { flags: bits, .. }, name) = (body.take()?, body.name()?);
                let flags = open_flags(bits);
                let number = name.as_bytes().strip_suffix(b".new").ok_or(Errno::EPERM)?;
                self.with_handle(name, number, |attr, granted| {
                    if attr.mode.is_dir()
                        || !granted.contains(flags & (OpenFlags::READ | OpenFlags::WRITE))
                    {
                        return Err(Errno::EACCES);
                    }
                    wappa::posix::may_open(attr, flags)?;
                    self.refresh_shared_cache(attr.ino);
                    let opened =
                        self.opened(attr.ino, self.request.open_once(attr.ino, flags)?, bits)?;
                    self.open_files().doubt_size(attr.ino);
                    out.put(&self.passing_entry(attr))?;
                    out.put(&opened)
                })
            }
            _ => Err(Errno::EPERM),
        }
    }

    fn with_handle(
        &self,
        name: Name,
        number: &[u8],
        then: impl FnOnce(&Attr, OpenFlags) -> Result<()>,
    ) -> Result<()> {
        let direct = self.core().direct().ok_or(Errno::ENOENT)?;
        let number = str::from_utf8(number).ok().and_then(|it| u64::from_str_radix(it, 16).ok());
        let found = number.and_then(|number| direct.pin_handle(&self.request, number));
        let (ino, granted) = found.ok_or(Errno::ENOENT)?;
        self.request.lock(&[ino]);
        // A directory has one dentry, which the kernel would move here. A removed one has no other use.
        let may_be_here = |attr: &Attr| !attr.mode.is_dir() || attr.nlink == 0;
        let outcome = self.request.getattr(ino).and_then(|attr| {
            if !may_be_here(&attr) {
                return Err(Errno::EACCES);
            }
            then(&attr, granted).map(|()| _ = self.request.refer_to(attr).keep())
        });
        if outcome.is_ok() {
            // Otherwise this name would keep the file alive after its last real one.
            self.session.notifier.post(Notice::Entry(HANDLES, name.as_bytes().to_vec()));
        }
        self.request.unpin(ino);
        outcome
    }

    fn passing_entry(&self, attr: &Attr) -> EntryOut {
        EntryOut { entry_valid: 0, entry_valid_nsec: 0, ..self.entry_out(attr) }
    }
}
