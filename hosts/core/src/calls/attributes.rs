//! Changing attributes, extended attributes and flags.

use wappa::{Attr, Errno, Features, Ino, InodeFlags, Result, SetAttr, Xattr, XattrMode, posix};

use crate::{Request, callers};

/// What a `setattr` means beyond its changes.
#[derive(Clone, Copy, Default)]
pub struct SetAttrOptions {
    /// The setuid and setgid bits go, unless the permissions are set too.
    pub drops_privileges: bool,
    /// The times are the present, which may be set even on an append-only file.
    pub is_touch: bool,
}

impl Request<'_> {
    /// Changes attributes, and the times that go with that.
    #[inline]
    pub fn setattr(&self, ino: Ino, mut changes: SetAttr, how: SetAttrOptions) -> Result<Attr> {
        let sets_rights =
            changes.permissions.is_some() || changes.uid.is_some() || changes.gid.is_some();
        if sets_rights {
            self.lock_rights(ino)?;
        }
        if changes.size.is_some() || self.core.policy.is_shared {
            self.lock(&[ino]);
        }
        let old = self.getattr(ino)?;
        let sets_only_times = !sets_rights && changes.size.is_none();
        match posix::may_alter(&old) {
            Err(_) if sets_only_times && how.is_touch => posix::may_extend(&old)?,
            // These are the times of writes that the kernel has accepted already.
            Err(_)
                if sets_only_times
                    && changes.atime.is_none()
                    && self.core.open_files.has_writers(ino) => {}
            verdict => verdict?,
        }
        if changes.size.is_some_and(|size| size > self.core.config.max_file_bytes) {
            return Err(Errno::EFBIG);
        }

        if how.drops_privileges && changes.permissions.is_none() {
            changes.permissions = self.without_privileges(&old);
        }
        let sets_mtime = !self.core.policy.kernel_caches_writes && !self.has(Features::OWN_TIMES);
        if changes.size.is_some() && sets_mtime {
            changes.mtime.get_or_insert(self.cx.now());
        }
        changes.ctime.get_or_insert(self.cx.now());
        // Setting the size again would free what is preallocated past it, which growing does not.
        if self.is_resumed() && changes.size == Some(old.size) {
            changes.size = None;
        }
        if changes.size.is_some() {
            self.core.open_files.with_writes(ino, |writes| writes.end = 0);
        }

        // The kernel repeats a file's times after every change of its names.
        let mut new = old;
        changes.apply(&mut new);
        if new == old && changes.size.is_none() {
            return Ok(old);
        }
        self.rules().setattr(&old, &changes)
    }

    /// Sets the flags of `chattr`.
    pub fn set_flags(&self, ino: Ino, flags: InodeFlags) -> Result<()> {
        self.lock_with_paths(ino);
        let mut changes = SetAttr::default();
        changes.flags = Some(flags);
        changes.ctime = Some(self.cx.now());
        self.fs.setattr(self.cx, ino, &changes).map(drop)
    }

    /// Records a read of a file or a directory, if the mount's policy asks for that now.
    pub fn note_access(&self, ino: Ino, of_directory: bool) {
        let policy = self.core.policy.atime(of_directory);
        if policy != posix::AtimePolicy::Never
            && !self.has(Features::OWN_TIMES)
            && self.getattr(ino).is_ok_and(|attr| policy.is_due(&attr, self.cx.now()))
        {
            let mut changes = SetAttr::default();
            changes.atime = Some(self.cx.now());
            // A full or read-only volume must still be readable.
            let _ = self.fs.setattr(self.cx, ino, &changes);
        }
    }

    /// The names of the extended attributes that the caller may know of, each followed by a NUL.
    pub fn listxattr(&self, ino: Ino) -> Result<Vec<u8>> {
        let is_visible = |name: &&[u8]| {
            !name.starts_with(b"trusted.") || callers::is_administrator(self.cx.caller())
        };
        let stored = self.rules().listxattr(ino)?;
        Ok(stored
            .split_inclusive(|&byte| byte == 0)
            .filter(is_visible)
            .flatten()
            .copied()
            .collect())
    }

    /// Sets an extended attribute; see [`Rules::setxattr`](posix::Rules::setxattr).
    pub fn setxattr(
        &self,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
        in_group: bool,
    ) -> Result<()> {
        if name.len() > Xattr::MAX_NAME_BYTES || value.len() > Xattr::MAX_VALUE_BYTES {
            return Err(Errno::ERANGE);
        }
        self.lock_rights(ino)?;
        let mode = if self.is_resumed() { XattrMode::Either } else { mode };
        self.rules().setxattr(&self.getattr(ino)?, name, value, mode, in_group)
    }

    /// Removes an extended attribute.
    pub fn removexattr(&self, ino: Ino, name: &[u8]) -> Result<()> {
        self.lock_rights(ino)?;
        match self.rules().removexattr(&self.getattr(ino)?, name) {
            Err(Errno::ENODATA) if self.is_resumed() => Ok(()),
            outcome => outcome,
        }
    }

    /// The permissions without the setuid and setgid bits, if there are any to take away.
    pub(super) fn without_privileges(&self, inode: &Attr) -> Option<u16> {
        let in_group = || self.cx.caller().uid == 0 || self.cx.caller_is_in(inode.gid);
        let permissions = posix::without_privileges(inode.mode, in_group);
        (permissions != inode.mode.permissions()).then_some(permissions)
    }

    /// Locks an inode whose owner, permissions or ACL may change. A directory's also decide who may
    /// follow the paths through it.
    fn lock_rights(&self, ino: Ino) -> Result<()> {
        if self.core.policy.is_shared && self.getattr(ino)?.mode.is_dir() {
            self.lock_paths();
        }
        self.lock_if_shared(&[ino]);
        Ok(())
    }

    /// Locks an inode, and recalls the leases on all others.
    pub(super) fn lock_with_paths(&self, ino: Ino) {
        if self.core.policy.is_shared {
            self.lock_paths();
            self.lock(&[ino]);
        }
    }
}
