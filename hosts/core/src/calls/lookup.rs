//! Finding inodes, and letting go of them.

use wappa::{Attr, Context, Errno, Ino, Name, Result};

use crate::references::Claim;
use crate::{Core, Holder, Request};

/// A reference to an inode, which is given back when this is dropped.
pub struct Reference<'a> {
    /// There is none if someone else's reference keeps the inode alive.
    request: Option<Request<'a>>,
    /// As it was found.
    pub attr: Attr,
}

impl Reference<'_> {
    /// Leaves the reference to the request's [`Holder`].
    #[inline]
    pub fn keep(mut self) -> Attr {
        self.request = None;
        self.attr
    }

    /// Makes a change by which the inode may lose its last name, and then drops the reference.
    #[inline]
    pub(super) fn drop_after(self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(request) = self.request else { return change() };
        request.releasing(self.attr.ino, || {
            let _reference = self;
            change()
        })
    }
}

impl Drop for Reference<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(request) = &self.request {
            match request.attempt.header.holder {
                Holder::Kernel => request.forget(self.attr.ino, 1),
                Holder::Direct => request.unpin(self.attr.ino),
            }
        }
    }
}

impl Core {
    /// Gives the direct transport a reference to an inode that is referred to already, or that a
    /// dead server had pinned.
    pub fn pin(&self, ino: Ino) {
        self.references.hold(ino, Claim::Pin);
    }
}

impl<'a> Request<'a> {
    /// What has a name, if anything has.
    #[inline]
    pub fn lookup(&self, dir: Ino, name: Name) -> Result<Option<Reference<'a>>> {
        let _lock = self.lock_shared(dir);
        let find = || self.fs.lookup(self.cx, dir, name);
        match self.core.references.hold_found(self.claim(), find, |ino| self.let_go(ino)) {
            Err(Errno::ENOENT) => Ok(None),
            found => Ok(Some(Reference { request: Some(*self), attr: found? })),
        }
    }

    /// Likewise, for a name that the request is going to change. The kernel has looked such a name
    /// up already, so its requests save the cost of another reference.
    #[inline]
    pub(super) fn find_entry(&self, dir: Ino, name: Name) -> Result<Option<Reference<'a>>> {
        if self.attempt.header.holder == Holder::Direct {
            return self.lookup(dir, name);
        }
        let _lock = self.lock_shared(dir);
        match self.fs.lookup(self.cx, dir, name) {
            Err(Errno::ENOENT) => Ok(None),
            found => Ok(Some(Reference { request: None, attr: found? })),
        }
    }

    /// Finds an inode by a number that need not be in use, such as one from a file handle.
    pub fn lookup_number(&self, ino: Ino) -> Result<Reference<'a>> {
        let (examine, forget) = (|| self.getattr(ino), |ino| self.let_go(ino));
        let attr = self.core.references.hold_numbered(ino, self.claim(), examine, forget)?;
        Ok(Reference { request: Some(*self), attr })
    }

    /// Refers to an inode that was just made, or that is referred to already.
    #[inline]
    pub fn refer_to(&self, attr: Attr) -> Reference<'a> {
        self.core.references.hold(attr.ino, self.claim());
        Reference { request: Some(*self), attr }
    }

    /// Takes away `count` of the kernel's references.
    pub fn forget(&self, ino: Ino, count: u64) {
        self.core.references.release(ino, count, |ino| self.forget_now(self.cx, ino));
    }

    /// Takes away one of the direct transport's references.
    #[inline]
    pub fn unpin(&self, ino: Ino) {
        let forget = |ino| self.forget_now(&self.side_context(self.cx.caller()), ino);
        self.core.references.unpin(ino, forget);
    }

    /// Runs `work`, which may drop an inode's last reference. If the server dies meanwhile, its
    /// successor has the file system forget the inode.
    #[inline]
    pub fn releasing<T>(&self, ino: Ino, work: impl FnOnce() -> T) -> T {
        self.attempt.forgetting(ino, work)
    }

    /// Whether the kernel refers to the inode, and how many references the direct transport has.
    #[inline]
    pub fn holders(&self, ino: Ino) -> (bool, u32) {
        self.core.references.holders(ino)
    }

    /// Waits for the forgets that are running, since they may be freeing space.
    pub fn await_forgets(&self) {
        self.core.references.await_forgets();
    }

    #[inline]
    fn claim(&self) -> Claim {
        match self.attempt.header.holder {
            Holder::Kernel => Claim::Kernel(self.attempt.header.id),
            Holder::Direct => Claim::Pin,
        }
    }

    /// Forgets an inode that a lookup has found and then lost.
    fn let_go(&self, ino: Ino) {
        self.forget_now(&self.side_context(self.cx.caller()), ino);
    }

    fn forget_now(&self, cx: &Context, ino: Ino) {
        self.releasing(ino, || self.fs.forget(cx, ino));
    }
}
