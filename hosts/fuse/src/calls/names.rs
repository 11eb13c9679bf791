//! Finding, forgetting, linking, removing and moving names.

use rustix::fs::RenameFlags;
use rustix::thread::CapabilitySet;
use wappa::{Attr, Errno, Features, FileType, Ino, Mode, Name, Rename, RenameMode, Result, posix};
use wappa_core::callers;

use super::Call;
use crate::abi::{EntryOut, structures};
use crate::notifier::Notice;
use crate::request::Body;

structures! {
    ForgetIn = fuse_forget_in { nlookup: u64 }
    BatchForgetIn = fuse_batch_forget_in { count: u32, _pad: u32 }
    ForgetOne = fuse_forget_one { nodeid: u64, nlookup: u64 }
    LinkIn = fuse_link_in { oldnodeid: u64 }
    RenameIn = fuse_rename_in { newdir: u64 }
    Rename2In = fuse_rename2_in { newdir: u64, flags: u32, _pad: u32 }
}

impl Call<'_> {
    pub(super) fn lookup(&self, name: &[u8]) -> Result<EntryOut> {
        let found = match name {
            // These come only from file handles. A slash is the name of a dentry that one has
            // made, which is its own parent, and overlayfs has such dentries revalidated.
            b"." | b"/" => Some(self.request.lookup_number(self.ino)?),
            b".." => Some(self.request.lookup_number(self.fs.parent(self.cx, self.ino)?)?),
            _ if self.is_handles_dir(name) => return Ok(self.handles_dir()),
            _ => self.request.lookup(self.ino, Name::new(name)?)?,
        };
        Ok(found.map_or_else(|| self.absent(), |found| self.entry_out(&found.keep())))
    }

    pub(super) fn forget(&self, forget: ForgetIn) -> Result<()> {
        self.forget_one(self.ino, forget.nlookup);
        Ok(())
    }

    pub(super) fn forget_batch(&self, mut body: Body) -> Result<()> {
        for _ in 0..body.take::<BatchForgetIn>()?.count {
            let ForgetOne { nodeid, nlookup } = body.take()?;
            self.forget_one(Ino(nodeid), nlookup);
        }
        Ok(())
    }

    /// The kernel gives back all its references at once, so any that are left may be too many.
    fn forget_one(&self, ino: Ino, count: u64) {
        self.request.forget(ino, count);
        self.session
            .doubt_references(|| Vec::from_iter(self.request.holders(ino).0.then_some(ino)));
    }

    pub(super) fn link(&self, link: LinkIn, name: Name) -> Result<EntryOut> {
        let linked = self.request.link(Ino(link.oldnodeid), self.ino, name)?.keep();
        self.open_files().doubt_size(linked.ino);
        Ok(self.entry_out(&linked))
    }

    pub(super) fn remove(&self, name: Name, is_dir: bool) -> Result<()> {
        self.request.remove(&self.attr()?, name, is_dir, |_| Ok(()))
    }

    pub(super) fn rename(&self, mut body: Body) -> Result<()> {
        self.move_name(Ino(body.take::<RenameIn>()?.newdir), 0, body)
    }

    pub(super) fn rename2(&self, mut body: Body) -> Result<()> {
        let Rename2In { newdir, flags, .. } = body.take()?;
        self.move_name(Ino(newdir), flags, body)
    }

    fn move_name(&self, to_dir: Ino, flags: u32, mut body: Body) -> Result<()> {
        let mut rename = Rename::new(self.ino, body.name()?, to_dir, body.name()?);
        let flags = RenameFlags::from_bits_retain(flags);
        rename.mode = match flags - RenameFlags::WHITEOUT {
            RenameFlags::NOREPLACE => RenameMode::NoReplace,
            RenameFlags::EXCHANGE => RenameMode::Exchange,
            rest if rest.is_empty() => RenameMode::Replace,
            _ => return Err(Errno::EINVAL),
        };
        let (from, to) = (self.attr()?, self.request.getattr(to_dir)?);
        if flags.contains(RenameFlags::WHITEOUT) {
            if !self.request.has(Features::WHITEOUT) {
                return Err(Errno::EINVAL);
            }
            let whiteout = Mode::new(FileType::CharDevice, 0);
            rename.whiteout = Some(self.request.rules().new_inode(&from, whiteout, 0)?);
        }
        let renamed = self.request.rename(&rename, [&from, &to], |moved, displaced| {
            displaced.map_or(Ok(()), |it| self.prepare_to_displace(rename.mode, moved, &to, it))
        })?;
        // A cached listing has the old `..` in it.
        let moved_dirs =
            renamed.iter().flatten().filter(|it| it.mode.is_dir() && to_dir != self.ino);
        moved_dirs.for_each(|dir| self.session.notifier.post(Notice::Inode(dir.ino)));
        Ok(())
    }

    /// Sees to a rename whose new name, in `dir`, stands for `found`.
    fn prepare_to_displace(
        &self,
        mode: RenameMode,
        moved: &Attr,
        dir: &Attr,
        found: &Attr,
    ) -> Result<()> {
        if !self.is_shared() {
            // A file that replaces another must have its data first.
            if mode == RenameMode::Replace && self.open_files().has_writers(moved.ino) {
                self.request.unlocked(|| self.session.collect_cached_writes_of(moved.ino));
            }
            return Ok(());
        }
        // A direct client may have made the name since the kernel found it missing. The kernel has
        // then checked nothing of what has it.
        let is_known = self.request.holders(found.ino).0;
        let fits = match mode {
            // An earlier attempt has found the name free, and may have given it to a copy.
            RenameMode::NoReplace if self.request.is_resumed() => return Ok(()),
            RenameMode::NoReplace => return Err(Errno::EEXIST),
            RenameMode::Exchange => true,
            RenameMode::Replace => moved.mode.is_dir() == found.mode.is_dir(),
        };
        let caller = self.cx.caller();
        let is_allowed = posix::sticky_permits(dir, found, caller.uid)
            || callers::has_capability(caller, CapabilitySet::FOWNER);
        if is_known && fits && is_allowed { Ok(()) } else { self.try_again(dir.ino) }
    }

    /// Has the kernel look a name up anew, which a direct client or someone else has just made.
    pub(super) fn try_again(&self, dir: Ino) -> Result<()> {
        self.core().direct().iter().for_each(|direct| direct.yield_directory(dir));
        Err(Errno::ESTALE)
    }
}
