//! The steps on subvolumes. A file system that has none skips them, and so does a host that shares its
//! volume, since it cannot stop the others' writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wappa::op::Op;
use wappa::{
    Attr, CopyOptions, Errno, FileType, Ino, Mode, Move, Moves, NewInode, SetAttr, Subvolume,
};

use super::Host;
use crate::model::history::Durability;
use crate::model::tree::{Meta, Node, Record, is_same_subvolume};
use crate::model::volume::failed;
use crate::model::{At, Id, Step, Verdict, survey::name};

impl Host<'_> {
    /// If the step would change a snapshot, checks that the file system refuses that, and returns true.
    pub(super) fn is_refused_by_snapshot(&mut self, step: Step) -> Verdict<bool> {
        let tree = &self.model.tree;
        let mut changed = step.changes().into_iter().filter_map(|id| tree.find(id));
        let Some(ino) = changed.find(|&ino| tree.is_read_only(ino)) else { return Ok(false) };
        let mut changes = SetAttr::default();
        changes.permissions = Some(0o777);
        self.hold(ino)?;
        self.refuse(&Op::Setattr { ino, changes }, Errno::EROFS).map(|()| true)
    }

    pub(super) fn make_subvolume(&mut self, id: Id, at: At) -> Verdict {
        let new = NewInode::new(Mode::new(FileType::Directory, 0o750), id.0, 7);
        self.at(at, |host, dir, bytes| {
            let op = Op::MakeSubvolume { dir, name: name(bytes)?, new: new.clone() };
            let Some((root, durability)) = host.add_subvolume(id, dir, bytes, &op)? else {
                return Ok(());
            };
            let mut meta = Meta::new(root, &new, &[], host.model.now);
            meta.subvolume = Some(Record { read_only: false, limit_bytes: None });
            host.model.tree.insert(id, meta);
            host.point(dir, bytes, Some(root.ino));
            host.note(durability);
            host.settle(&[dir, root.ino])
        })
    }

    pub(super) fn copy_subvolume(
        &mut self,
        source: Ino,
        id: Id,
        at: At,
        read_only: bool,
    ) -> Verdict {
        let mut how = CopyOptions::default();
        how.read_only = read_only;
        self.at(at, |host, dir, bytes| {
            let op = Op::CopySubvolume { source, dir, name: name(bytes)?, how };
            let Some((root, durability)) = host.add_subvolume(id, dir, bytes, &op)? else {
                return Ok(());
            };
            for (ino, mut node) in host.model.tree.copy(source, root.ino, id) {
                node.meta.attr.generation =
                    host.volume.must::<Attr>(&Op::Getattr { ino })?.generation;
                host.model.tree.nodes.insert(ino, Arc::new(node));
            }
            let ctime = host.model.tree.meta(root.ino).attr.ctime;
            host.point(dir, bytes, Some(root.ino));
            let meta = host.model.tree.meta_mut(root.ino);
            (meta.attr.ctime, meta.subvolume) =
                (ctime, Some(Record { read_only, limit_bytes: None }));
            host.note(durability);
            host.settle(&[dir, root.ino])
        })
    }

    /// Returns the new root, if there is one.
    fn add_subvolume(
        &mut self,
        id: Id,
        dir: Ino,
        bytes: &[u8],
        op: &Op,
    ) -> Verdict<Option<(Attr, Durability)>> {
        let is_used = self.model.tree.nodes.values().any(|it| it.id == id || it.id.0 >> 16 == id.0);
        if is_used || !self.is_alone() || self.lookup(dir, bytes)?.is_some() {
            return Ok(None);
        }
        let durability = self.change_durably(op)?;
        let found = self.volume.ask::<Attr>(&Op::Lookup { dir, name: name(bytes)? });
        let Ok(root) = found else {
            ensure!(durability == Durability::Nothing, "{op:?} has made nothing: {found:?}");
            return self.settle(&[dir]).map(|()| None);
        };
        let is_in_use = self.model.tree.nodes.keys().any(|&it| is_same_subvolume(it, root.ino));
        ensure!(!is_in_use, "the number of {:?} is that of another subvolume", root.ino);
        self.model.tree.has_had_subvolumes = true;
        Ok(Some((root, durability)))
    }

    /// Makes a call that ends with a sync. If that has failed, the call may have taken effect all the same.
    fn change_durably(&mut self, op: &Op) -> Verdict<Durability> {
        self.clean_all()?;
        match self.call_once::<()>(op) {
            Ok(Some(())) => Ok(Durability::Everything),
            Ok(None) | Err(Errno::EOPNOTSUPP) => Ok(Durability::Nothing),
            Err(Errno::ENOSPC)
                if self.volume.rig.fills && !matches!(op, Op::DeleteSubvolume { .. }) =>
            {
                Ok(Durability::Nothing)
            }
            Err(errno) => Err(failed(op, errno)),
        }
    }

    /// Files in it may be open, and must be stale afterwards.
    pub(super) fn delete_subvolume(&mut self, dir: Ino, bytes: &[u8]) -> Verdict {
        let Some(root) = self.lookup(dir, bytes)? else { return Ok(()) };
        if !self.model.tree.are_apart(root, dir) {
            return Ok(());
        }
        let (tree, op) = (&self.model.tree, Op::DeleteSubvolume { dir, name: name(bytes)?, root });
        let inos: Vec<Ino> =
            tree.nodes.keys().copied().filter(|&it| is_same_subvolume(it, root)).collect();
        if tree.holds_subvolumes(root) {
            return self.refuse(&op, Errno::ENOTEMPTY);
        }
        inos.iter().try_for_each(|&ino| self.end_listing(ino))?;
        let durability = self.change_durably(&op)?;
        if self.volume.ask::<Attr>(&Op::Lookup { dir, name: name(bytes)? }).is_ok() {
            ensure!(durability == Durability::Nothing, "{op:?} has left the name");
            return self.settle(&[dir, root]);
        }
        self.point(dir, bytes, None);
        self.model.tree.nodes.retain(|&ino, _| !is_same_subvolume(ino, root));
        self.note(durability);
        for ino in inos {
            self.refuse(&Op::Getattr { ino }, Errno::ESTALE)?;
            while self.caches.open.contains_key(&ino) {
                self.close(ino)?;
            }
            self.caches.pages.remove(&ino);
            if self.caches.held.remove(&ino) {
                self.must::<()>(&Op::Forget { ino })?;
            }
        }
        self.settle(&[dir])
    }

    /// Checks that the least limit stops growth, and then sets one that the steps never reach, or none.
    pub(super) fn limit_subvolume(&mut self, root: Ino, stays: bool) -> Verdict {
        if self.model.tree.meta(root).subvolume.is_none() {
            return Ok(());
        }
        self.set_limit(root, 1)?;
        let new = NewInode::new(Mode::new(FileType::Fifo, 0o600), 0, 0);
        self.refuse(&Op::Mknod { dir: root, name: name(b"beyond")?, new }, Errno::EDQUOT)?;
        self.set_limit(root, if stays { 1 << 60 } else { 0 })
    }

    fn set_limit(&mut self, root: Ino, bytes: u64) -> Verdict {
        self.must::<()>(&Op::LimitSubvolume { root, bytes })?;
        let record = Record { read_only: false, limit_bytes: Some(bytes).filter(|&it| it > 0) };
        self.model.tree.meta_mut(root).subvolume = Some(record);
        self.settle(&[root])?;
        self.model.tree.meta(root).expect(&self.volume.meta(root)?)?;
        let has_limit = self.volume.with_fs(|fs, cx| fs.has_limit(cx, root));
        ensure!(
            has_limit == Ok(bytes > 0),
            "with a limit of {bytes}, has_limit gave {has_limit:?}"
        );
        Ok(())
    }

    /// If the last move is to fail, it goes to a name that is taken.
    pub(super) fn swap(&mut self, [a, b, spare]: [At; 3], fails: bool) -> Verdict {
        let mut places = Vec::new();
        for at in [a, b, spare] {
            self.at(at, |host, dir, bytes| {
                places.push((dir, bytes.to_vec(), host.lookup(dir, bytes)?));
                Ok(())
            })?;
        }
        let [(a_dir, _, Some(a)), (b_dir, _, Some(b)), (spare_dir, _, None)] = places[..] else {
            return Ok(());
        };
        let (tree, dirs) = (&self.model.tree, [a_dir, b_dir, spare_dir]);
        let may_move = |ino, dir| !tree.are_apart(ino, dir) && !tree.is_under(dir, ino);
        if a == b || !self.is_alone() || !dirs.iter().all(|&it| may_move(a, it) && may_move(b, it))
        {
            return Ok(());
        }
        let (route, mut list) = ([(a, 0, 2), (b, 1, 0), (a, 2, usize::from(!fails))], Vec::new());
        for (ino, from, to) in route {
            let place = |index: usize| name(&places[index].1).map(|name| (places[index].0, name));
            let next = Move { ino, from: place(from)?, to: place(to)? };
            next.append_to(&mut list).map_err(|errno| format!("no list: {errno}"))?;
        }
        let op = Op::MoveAll { moves: Moves(&list) };
        let durability = match self.change_durably(&op) {
            Err(why) if fails && why == failed(&op, Errno::EEXIST) => Durability::Nothing,
            outcome => outcome?,
        };
        let first =
            self.volume.must::<Attr>(&Op::Lookup { dir: a_dir, name: name(&places[0].1)? })?;
        let is_swapped = first.ino == b && !fails;
        ensure!(is_swapped || durability == Durability::Nothing, "{op:?} has left {first:?}");
        let (indices, inos) =
            (0..3, if is_swapped { [Some(b), Some(a), None] } else { [Some(a), Some(b), None] });
        for (index, ino) in indices.zip(inos) {
            self.point(places[index].0, &places[index].1, ino);
        }
        let touched = [a_dir, b_dir, spare_dir, a, b];
        // What was moved and moved back has new times, and what was not reached has its old ones.
        for ino in touched.into_iter().filter(|_| !is_swapped) {
            let found: Attr = self.volume.must(&Op::Getattr { ino })?;
            let attr = &mut self.model.tree.meta_mut(ino).attr;
            (attr.mtime, attr.ctime) = (found.mtime, found.ctime);
        }
        self.note(durability);
        self.settle(&touched)?;
        places.iter().try_for_each(|(dir, bytes, _)| self.lookup(*dir, bytes).map(drop))
    }

    /// Compares the subvolumes of two inodes. Whatever differs in the model must be found.
    pub(super) fn compare_subvolumes(&mut self, old: Ino, new: Ino) -> Verdict {
        let tree = &self.model.tree;
        let (Some(old), Some(new)) = (tree.root_of(old), tree.root_of(new)) else { return Ok(()) };
        if !tree.are_apart(old, new) || self.volume.injector.pending().is_some() {
            return Ok(());
        }
        self.clean_all()?;
        let (tree, listed) = (&self.model.tree, self.changed_inodes(old, new)?);
        let originals: BTreeMap<_, _> =
            tree.below(old).map(|it| (Subvolume::local_number(it), it)).collect();
        let mut least_bytes = 0;
        for ino in tree.below(new) {
            least_bytes += tree.meta(ino).xattrs.values().map(|it| it.len() as u64).sum::<u64>();
            let Some(&original) = originals.get(&Subvolume::local_number(ino)) else { continue };
            let [a, b] = [original, ino].map(|it| &*tree.nodes[&it]);
            let found = self.volume.with_fs(|fs, cx| fs.compare(cx, original, ino, 0));
            let found = found.map_err(|errno| format!("cannot compare {ino:?}: {errno}"))?;
            ensure!(
                found.is_unrelated == (a.meta.attr.btime != b.meta.attr.btime),
                "{ino:?}: {found:?}"
            );
            let metadata = |it: &Node| {
                (it.meta.attr.mode, it.meta.attr.uid, it.meta.attr.gid, it.meta.xattrs.clone())
            };
            let (size, metadata) = (a.data.size() != b.data.size(), metadata(a) != metadata(b));
            let common = wappa::Span::new(0, a.data.size().min(b.data.size()));
            let mut pages =
                a.data.pages().chain(b.data.pages()).filter(|it| (it + 1) * 4096 <= common.end());
            let data = pages.any(|index| a.data.page(index) != b.data.page(index));
            let is_right =
                found.size == size && found.metadata >= metadata && found.data.is_some() >= data;
            ensure!(
                found.is_unrelated || is_right,
                "{ino:?} differs from {original:?}, but {found:?}"
            );
            let is_missed =
                (size || metadata || data) && listed.as_ref().is_some_and(|it| !it.contains(&ino));
            ensure!(found.is_unrelated || !is_missed, "the changes lack {ino:?}");
        }
        let used = self.volume.with_fs(|fs, cx| fs.subvolume_usage(cx, new));
        ensure!(used.is_ok_and(|it| it > least_bytes), "{new:?} uses {used:?} bytes");
        Ok(())
    }

    /// The inodes of `new` at the paths that `next_change` gives, unless it cannot tell.
    fn changed_inodes(&self, old: Ino, new: Ino) -> Verdict<Option<BTreeSet<Ino>>> {
        let (tree, mut inos, mut first) = (&self.model.tree, BTreeSet::new(), 0);
        loop {
            let change = match self.volume.with_fs(|fs, cx| fs.next_change(cx, old, new, first)) {
                Ok(Some(change)) => change,
                Ok(None) => return Ok(Some(inos)),
                Err(Errno::EXDEV) => return Ok(None),
                Err(errno) => bail!("cannot find the changes in {new:?}: {errno}"),
            };
            if let Some(path) = &change.new {
                let mut names = path.split(|&byte| byte == b'/').filter(|it| !it.is_empty());
                let found = names.try_fold(new, |dir, name| tree.child(dir, name));
                inos.insert(found.ok_or_else(|| format!("{} is no path", path.escape_ascii()))?);
            }
            first = change.next;
        }
    }
}
