//! Stands in for the kernel: it turns steps into calls of the hosts' core, and compares every answer
//! with the model.
//!
//! It holds a reference to each inode that it names in a call, and makes no call that Linux's VFS
//! would have refused. Several hosts can share a volume, each below a directory of its own.

mod attrs;
mod data;
mod listing;
mod names;
mod page_cache;
mod probe;
mod subvolumes;

use std::collections::{BTreeMap, BTreeSet};

use wappa::op::Op;
use wappa::{
    Attr, Errno, Features, FileType, Handle, Ino, OpenFlags, Subvolume, SyncLevel, Timestamp,
};

use self::{listing::Listing, page_cache::Pages};
use super::bytes::EVERYTHING;
use super::history::{Durability, History, expect_mixture, expect_names};
use super::survey::name;
use super::tree::Tree;
use super::volume::{Answer, Route, Volume, failed};
use super::{At, Id, Step, Verdict};

/// What outlasts a mount.
pub struct Model {
    pub root: Ino,
    pub tree: Tree,
    pub history: History,
    /// Advances with each step. It also seeds the step's data.
    now: Timestamp,
}

impl Model {
    /// The model of the empty directory `root`.
    pub fn new(volume: &Volume, root: Ino) -> Verdict<Model> {
        let mut tree = Tree::default();
        tree.insert(Id::ROOT, volume.meta(root)?);
        ensure!(tree.meta(root).entries.is_empty(), "a new directory has entries");
        // Each host has times of its own, which lie after 2038.
        let now = Timestamp((1 << 62) + ((root.0 as i64 % (1 << 20)) << 40));
        Ok(Model { root, history: History::new(&tree), tree, now })
    }

    /// The model of the same directory when it is known to hold `tree`, durably.
    pub fn holding(&self, tree: Tree) -> Model {
        Model { root: self.root, history: History::new(&tree), tree, now: self.now }
    }
}

/// What ends with a mount.
#[derive(Default)]
pub struct Caches {
    held: BTreeSet<Ino>,
    open: BTreeMap<Ino, Vec<Handle>>,
    listings: BTreeMap<Ino, Listing>,
    /// Files from `tmpfile` that have had no name yet.
    linkable: BTreeSet<Ino>,
    /// The generations of the inodes that have ended.
    ended: BTreeMap<Ino, u32>,
    pages: BTreeMap<Ino, Pages>,
}

pub struct Host<'a> {
    pub volume: &'a Volume,
    pub model: &'a mut Model,
    pub caches: &'a mut Caches,
}

impl Host<'_> {
    /// Takes any step but those that end the mount.
    pub fn take(&mut self, step: Step) -> Verdict {
        self.model.now.0 += 1_000_003;
        if self.model.tree.has_had_subvolumes && self.is_refused_by_snapshot(step)? {
            return Ok(());
        }
        match step {
            Step::Make(id, at, file_type, variety) => self.make(id, at, file_type, variety),
            Step::Tmpfile(id) => self.tmpfile(id),
            Step::Link(id, at) => self.on_any(id, |host, ino| host.link(ino, at)),
            Step::Remove(at) => self.at(at, Host::remove),
            Step::Rename(from, to, mode, whiteout) => self.rename(from, to, mode, whiteout),
            Step::Lookup(at) => self.at(at, |host, dir, name| host.lookup(dir, name).map(drop)),
            Step::Inspect(id) => self.on_any(id, Host::inspect),
            Step::Change(id, variety) => self.on_any(id, |host, ino| host.change(ino, variety)),
            Step::Open(id) => self.on(id, FileType::Regular, Host::open),
            Step::Close(id) => self.on_any(id, Host::close),
            Step::Forget(id) => self.model.tree.find(id).map_or(Ok(()), |ino| self.forget(ino)),
            Step::List(id, limit) => self.on(id, FileType::Directory, |h, dir| h.list(dir, limit)),
            Step::ListFrom(id, position) => {
                self.on(id, FileType::Directory, |host, dir| host.list_from(dir, position))
            }
            Step::SetXattr(id, label, len, mode) => {
                self.on_any(id, |host, ino| host.set_xattr(ino, label, len, mode))
            }
            Step::RemoveXattr(id, label) => self.on_any(id, |h, ino| h.remove_xattr(ino, label)),
            Step::Write(id, span, how) => self.on_file(id, |host, ino| host.write(ino, span, how)),
            Step::Read(id, span) => self.on_file(id, |host, ino| host.read(ino, span)),
            Step::Seek(id, offset, target) => {
                self.on_file(id, |h, ino| h.seek(ino, offset, target))
            }
            Step::Truncate(id, size) => self.on_file(id, |host, ino| host.truncate(ino, size)),
            Step::Fallocate(id, span, how) => {
                self.on_file(id, |h, ino| h.fallocate(ino, span, how))
            }
            Step::Share(from, span, to, offset) => self.on_file(from, |host, from| {
                host.on_file(to, |host, to| host.share(from, span, to, offset))
            }),
            Step::Dedupe(from, span, to) => self.on_file(from, |host, from| {
                host.on_file(to, |host, to| host.dedupe(from, span, to))
            }),
            Step::MakeSubvolume(id, at) => self.make_subvolume(id, at),
            Step::CopySubvolume(source, id, at, read_only) => {
                self.on(source, FileType::Directory, |h, dir| {
                    h.copy_subvolume(dir, id, at, read_only)
                })
            }
            Step::DeleteSubvolume(at) => self.at(at, Host::delete_subvolume),
            Step::LimitSubvolume(id, stays) => {
                self.on(id, FileType::Directory, |host, root| host.limit_subvolume(root, stays))
            }
            Step::CompareSubvolumes(old, new) => self
                .on_any(old, |host, old| host.on_any(new, |h, new| h.compare_subvolumes(old, new))),
            Step::Swap(names, fails) => self.swap(names, fails),
            Step::Fill(id, spare) => self.on_file(id, |host, ino| host.fill(ino, spare)),
            Step::WriteBack(id, span) => self.on_file(id, |host, ino| host.write_back(ino, span)),
            Step::FailWriteBack(id, span) => {
                self.on_file(id, |h, ino| h.fail_write_back(ino, span))
            }
            Step::Complete(id, pick) => self.on_file(id, |host, ino| host.complete_one(ino, pick)),
            Step::Fsync(id, data_only) => self.on_any(id, |host, ino| host.fsync(ino, data_only)),
            Step::Sync(level) => self.sync(level),
            Step::Private(key, len) => self.private(key, len),
            Step::Probe(id, pick) => self.on_any(id, |host, ino| host.probe(ino, pick)),
            Step::UpgradeFormat => self.upgrade_format(),
            Step::Scrub => self.volume.scrub(),
            Step::Shadow(_) | Step::Fail(..) => Ok(()),
            Step::Remount | Step::Upgrade | Step::PowerCut(_) => self.audit(),
        }
    }

    fn upgrade_format(&self) -> Verdict {
        let mut how = wappa::Tune::default();
        how.upgrade_format = true;
        self.must::<bool>(&Op::Tune(how)).map(drop)
    }

    /// Closes and forgets everything, and compares the whole tree.
    pub fn audit(&mut self) -> Verdict {
        self.close_all()?;
        self.caches.held.clone().into_iter().try_for_each(|ino| self.forget(ino))?;
        let survey = self.volume.survey(self.model.root)?;
        expect_names(&self.model.tree, &survey)?;
        survey.inodes.keys().try_for_each(|&ino| self.expect_contents(ino))?;
        self.volume.forget_survey(&survey, self.model.root)
    }

    /// Does what precedes `destroy`. Inodes stay unforgotten, as they may.
    pub fn close_all(&mut self) -> Verdict {
        while let Some(&ino) = self.caches.open.keys().chain(self.caches.listings.keys()).next() {
            self.close(ino)?;
        }
        self.clean_all()
    }

    /// Removes every name. Snapshots and every other writable subvolume are deleted as a whole.
    pub fn remove_all(&mut self, dir: Ino) -> Verdict {
        for (name, ino) in self.model.tree.meta(dir).entries.clone() {
            self.hold(ino)?;
            let (tree, is_even) = (&self.model.tree, Subvolume::number_of(ino).is_multiple_of(2));
            let is_whole = tree.meta(ino).subvolume.is_some_and(|it| it.read_only || is_even);
            if is_whole && !tree.holds_subvolumes(ino) {
                self.delete_subvolume(dir, &name)?;
                continue;
            }
            self.remove_all(ino)?;
            self.hold(dir)?;
            self.remove(dir, &name)?;
        }
        Ok(())
    }

    /// Notes that the model has changed, or that something is durable.
    pub fn note(&mut self, durability: Durability) {
        if self.volume.disk.is_some() {
            self.model.history.push(&self.model.tree, self.volume.position(), durability);
        }
    }

    /// Whether this is the volume's only host.
    fn is_alone(&self) -> bool {
        self.model.root == Ino::ROOT
    }

    fn call<T: Answer>(&self, op: &Op) -> wappa::Result<T> {
        self.volume.call(self.model.now, Route::Core, op)?.try_into()
    }

    fn must<T: Answer>(&self, op: &Op) -> Verdict<T> {
        self.call(op).map_err(|errno| failed(op, errno))
    }

    /// `None` means that [`Step::Fail`] has failed the call.
    fn call_once<T: Answer>(&self, op: &Op) -> wappa::Result<Option<T>> {
        self.volume
            .call_once(self.model.now, Route::Core, op)
            .map(|result| result?.try_into())
            .transpose()
    }

    /// Makes a change that needs no space. `None` means that [`Step::Fail`] has failed it.
    fn request<T: Answer>(&self, op: &Op) -> Verdict<Option<T>> {
        self.call_once(op).map_err(|errno| failed(op, errno))
    }

    /// Makes a change that needs space. `None` may also mean that there was none, where the rig
    /// allows that.
    fn attempt<T: Answer>(&self, op: &Op) -> Verdict<Option<T>> {
        match self.call_once(op) {
            Err(Errno::ENOSPC) if self.volume.rig.fills => Ok(None),
            result => result.map_err(|errno| failed(op, errno)),
        }
    }

    /// Makes a call that must fail with `expected`.
    fn refuse(&self, op: &Op, expected: Errno) -> Verdict {
        match self.volume.call(self.model.now, Route::Core, op) {
            Err(errno) if errno == expected => Ok(()),
            Err(Errno::ENOSPC) if self.volume.rig.fills => Ok(()),
            Err(errno) => bail!("{}, not {expected:?}", failed(op, errno)),
            Ok(_) => bail!("expected that {}", failed(op, expected)),
        }
    }

    /// Compares the attributes of some inodes, once the model has been brought up to date.
    fn settle(&mut self, inodes: &[Ino]) -> Verdict {
        self.note(Durability::Nothing);
        for &ino in inodes {
            self.model.tree.meta(ino).expect_attr(self.must(&Op::Getattr { ino })?)?;
        }
        Ok(())
    }

    fn on_any(&mut self, id: Id, then: impl FnOnce(&mut Self, Ino) -> Verdict) -> Verdict {
        let Some(ino) = self.model.tree.find(id) else { return Ok(()) };
        self.hold(ino)?;
        then(self, ino)
    }

    fn on(
        &mut self,
        id: Id,
        only: FileType,
        then: impl FnOnce(&mut Self, Ino) -> Verdict,
    ) -> Verdict {
        self.on_any(id, |host, ino| {
            let meta = host.model.tree.meta(ino);
            let is_dead_dir = meta.attr.mode.is_dir() && meta.attr.nlink == 0;
            if meta.file_type() == only && !is_dead_dir { then(host, ino) } else { Ok(()) }
        })
    }

    /// Like `on`, with the file open meanwhile.
    fn on_file(&mut self, id: Id, then: impl FnOnce(&mut Self, Ino) -> Verdict) -> Verdict {
        self.on(id, FileType::Regular, |host, ino| {
            host.open(ino)?;
            then(host, ino)?;
            host.close(ino)
        })
    }

    fn at(&mut self, at: At, then: impl FnOnce(&mut Self, Ino, &[u8]) -> Verdict) -> Verdict {
        self.on(at.0, FileType::Directory, |host, dir| then(host, dir, &at.1.bytes("")))
    }

    /// Gets a reference, by way of a name if need be.
    fn hold(&mut self, ino: Ino) -> Verdict {
        if ino != self.model.root && !self.caches.held.contains(&ino) {
            let (dir, name) = self.model.tree.name_of(ino).expect("it has a name or a reference");
            self.hold(dir)?;
            self.lookup(dir, &name)?;
        }
        Ok(())
    }

    fn lookup(&mut self, dir: Ino, bytes: &[u8]) -> Verdict<Option<Ino>> {
        let (op, child) =
            (Op::Lookup { dir, name: name(bytes)? }, self.model.tree.child(dir, bytes));
        let Some(ino) = child else { return self.refuse(&op, Errno::ENOENT).map(|()| None) };
        self.model.tree.meta(ino).expect_attr(self.must(&op)?)?;
        self.caches.held.insert(ino);
        Ok(child)
    }

    fn open_flags(&self, ino: Ino) -> OpenFlags {
        if self.model.tree.is_read_only(ino) {
            OpenFlags::READ
        } else {
            OpenFlags::READ | OpenFlags::WRITE
        }
    }

    fn open(&mut self, ino: Ino) -> Verdict {
        let handle = self.must(&Op::Open { ino, flags: self.open_flags(ino) })?;
        self.caches.open.entry(ino).or_default().push(handle);
        Ok(())
    }

    fn close(&mut self, ino: Ino) -> Verdict {
        let Some(handle) = self.caches.open.get_mut(&ino).and_then(Vec::pop) else {
            return self.end_listing(ino);
        };
        self.caches.open.retain(|_, handles| !handles.is_empty());
        if self.volume.offers(Features::FLUSH) {
            self.clean(ino, EVERYTHING)?;
            self.must::<()>(&Op::Flush { ino, handle })?;
        }
        self.must(&Op::Release { ino, handle, flags: self.open_flags(ino) })
    }

    fn forget(&mut self, ino: Ino) -> Verdict {
        let is_open =
            self.caches.open.contains_key(&ino) || self.caches.listings.contains_key(&ino);
        if is_open || !self.caches.held.remove(&ino) {
            return Ok(());
        }
        let attr = self.model.tree.meta(ino).attr;
        self.evict_pages(ino, attr.nlink > 0)?;
        self.must::<()>(&Op::Forget { ino })?;
        if attr.nlink == 0 {
            self.model.tree.nodes.remove(&ino);
            self.caches.linkable.remove(&ino);
            self.caches.ended.insert(ino, attr.generation);
            let is_gone = self.is_alone() && !self.volume.injector.has_struck();
            if is_gone && self.volume.offers(Features::EXPORT) {
                self.refuse(&Op::Getattr { ino }, Errno::ESTALE)?;
            }
        }
        Ok(())
    }

    fn inspect(&mut self, ino: Ino) -> Verdict {
        let expected = self.model.tree.meta(ino);
        let mut found = self.volume.meta(ino)?;
        // A shadow lists no subvolumes.
        found.subvolume =
            if self.volume.is_shadow() { expected.subvolume } else { found.subvolume };
        expected.expect(&found)?;
        if let Some((parent, _)) =
            self.model.tree.name_of(ino).filter(|_| expected.attr.mode.is_dir())
        {
            self.volume.expect_parent(ino, parent)?;
        }
        self.expect_contents(ino)
    }

    fn expect_contents(&mut self, ino: Ino) -> Verdict {
        if self.model.tree.meta(ino).file_type() != FileType::Regular {
            return Ok(());
        }
        self.clean(ino, EVERYTHING)?;
        self.model.tree.meta(ino).expect_attr(self.must::<Attr>(&Op::Getattr { ino })?)?;
        let expected = self.model.tree.data(ino);
        let found = self.volume.contents(ino, expected.pages().collect())?;
        ensure!(found.size() == expected.size(), "{ino:?} should have {} bytes", expected.size());
        expect_mixture(&[expected], &found, false).map_err(|why| format!("{ino:?}: {why}"))
    }

    fn fsync(&mut self, ino: Ino, data_only: bool) -> Verdict {
        let op = match self.model.tree.meta(ino).file_type() {
            FileType::Regular => Op::Fsync { ino, data_only },
            FileType::Directory => Op::Fsyncdir { dir: ino, data_only },
            _ => return Ok(()),
        };
        self.clean(ino, EVERYTHING)?;
        self.must::<()>(&op)?;
        self.note(if data_only { Durability::Data(ino) } else { Durability::Inode(ino) });
        Ok(())
    }

    fn sync(&mut self, level: SyncLevel) -> Verdict {
        self.clean_all()?;
        self.must::<()>(&Op::Sync(level))?;
        self.note(Durability::Everything);
        Ok(())
    }
}
