//! The `Layer` implementation, which turns file system calls into events.

use alloc::{format, sync::Arc};
use core::ops::{ControlFlow, RangeInclusive};

use serde::{Deserialize, Serialize};
use wappa::host::RECORD_KEYS;
use wappa::{
    Attr, BackingFile, Caller, Completion, Context, CopyOptions, Errno, Failure, Fallocate,
    FileSystem, Handle, Handover, Ino, Layer, Mount, Moves, Name, NewInode, OpenFlags, Options,
    Rename, RenameMode, Result, SetAttr, Span, Start, SyncLevel, Takeover, XattrMode, sync::Mutex,
    worker::Worker,
};

use crate::LIMIT_OPTION;
use crate::control::Control;
use crate::event::{Action, Displaced, FileId, MAX_TEXT_BYTES, Place};
use crate::generations::Generations;
use crate::protocol::COMMAND;
use crate::recorder::{MIN_LIMIT_BYTES, Recorder, State, WriteMode};
use crate::storage::{Memory, Storage};

/// The layer. Over a base with no private storage, the record is kept in memory until the unmount.
pub struct Provenance<F> {
    recorder: Arc<Recorder<F>>,
    generations: Generations,
    /// The user who mounted. They can read the volume anyway, so no event is hidden from them.
    owner: u32,
    worker: Mutex<Option<Worker>>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    state: State,
    memory: Memory,
}

impl wappa::State for Saved {
    const NAME: &str = "provenance";
    const VERSION: u32 = 1;
}

fn limit(options: &Options) -> Result<Option<u64>, Failure> {
    match options.bytes(LIMIT_OPTION)? {
        Some(..MIN_LIMIT_BYTES) => {
            let message = format!("{LIMIT_OPTION}= must be at least {}K", MIN_LIMIT_BYTES >> 10);
            Err(Failure::new(Errno::EINVAL, message))
        }
        limit => Ok(limit),
    }
}

fn write_mode(read_only: bool) -> WriteMode {
    if read_only { WriteMode::Off } else { WriteMode::Writable }
}

fn is_last_name(attr: &Attr) -> bool {
    attr.nlink <= 1 || attr.mode.is_dir()
}

impl Saved {
    fn new(cx: &Context, mount: &Mount) -> Result<Saved, Failure> {
        let state = State::new(write_mode(mount.read_only), cx.random(), limit(&mount.options)?);
        Ok(Saved { state, memory: Memory::new() })
    }
}

impl<F: FileSystem> Provenance<F> {
    #[inline(never)]
    fn start(cx: &Context, mount: &Mount, base: F, saved: Saved) -> Result<Self, Failure> {
        let storage = Storage::new(base, saved.memory);
        let recorder = Arc::new(Recorder::new(storage, saved.state, mount));
        let for_worker = recorder.clone();
        let step = move || for_worker.step(&Context::current(Caller::default()));
        let worker =
            mount.background.then(|| Worker::spawn("wappa-prov", &recorder.doorbell, step));
        let (owner, worker) = (cx.caller().uid, worker.transpose()?.into());
        Ok(Provenance { recorder, generations: Generations::new(), owner, worker })
    }

    /// Notes on the volume that later mounts must record too. Called when a mount becomes writable,
    /// since recording may have been switched off earlier.
    fn switch_on(&self, cx: &Context) {
        if let Err(errno) = self.recorder.remember(cx, true) {
            wappa::log::error!("cannot note that the volume records provenance ({errno})");
        }
    }

    fn identify(&self, cx: &Context, ino: Ino) -> Result<FileId> {
        self.generations.identify(ino, || Ok((&self.base().getattr(cx, ino)?).into()))
    }

    fn change<T>(
        &self,
        cx: &Context,
        action: Action,
        call: &dyn Fn(&Context) -> Result<T>,
    ) -> Result<T> {
        self.recorder.change(cx, action, call, &|_| action)
    }

    fn make(
        &self,
        cx: &Context,
        place: Place,
        new: &NewInode,
        target: &[u8],
        call: &dyn Fn(&Context) -> Result<Attr>,
    ) -> Result<Attr> {
        let (kind, target) =
            (new.mode.file_type().into(), &target[..target.len().min(MAX_TEXT_BYTES)]);
        let action = |file| Action::Create { place, kind, target, file };
        let made =
            self.recorder.change(cx, action(FileId::HIDDEN), call, &|attr| action(attr.into()));
        made.inspect(|attr| self.generations.remember(attr.into()))
    }

    fn remove(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        call: &dyn Fn(&Context) -> Result<()>,
    ) -> Result<()> {
        let (file, died) = self.file_at(cx, dir, name)?;
        self.change(cx, Action::Unlink { place: Place::new(dir, name), file, died }, call)
    }

    /// Looks up a name. Returns its file, and whether that is the file's last name.
    #[inline(never)]
    fn file_at(&self, cx: &Context, dir: Ino, name: Name) -> Result<(FileId, bool)> {
        self.base().lookup(cx, dir, name).map(|attr| ((&attr).into(), is_last_name(&attr)))
    }
}

impl<F: FileSystem> Layer for Provenance<F> {
    type Base = F;

    fn start_base(cx: &Context, mount: &Mount) -> Result<F, Failure> {
        // A bad option is refused before the base writes anything.
        limit(&mount.options)?;
        F::init(cx, mount)
    }

    fn wrap(cx: &Context, mount: &Mount, base: F) -> Result<Self, Failure> {
        let mut saved = Saved::new(cx, mount)?;
        saved.state.continues = mount.start == Start::Resuming;
        let layer = Self::start(cx, mount, base, saved)?;
        if matches!(layer.recorder.state(cx).journal(), Err(Errno::EPROTO)) {
            let message = "the provenance record is of a later release; mount without the layer";
            return Err(Failure::new(Errno::EPROTO, message));
        }
        if !mount.read_only && mount.start == Start::Mounting {
            layer.switch_on(cx);
        }
        if mount.journal.is_some() && mount.start == Start::Mounting {
            layer.recorder.maintain(cx);
        }
        Ok(layer)
    }

    fn rewrap(cx: &Context, mount: &Mount, base: F, takeover: &Takeover) -> Result<Self, Failure> {
        let saved = if takeover.has::<Saved>() { takeover.get() } else { Saved::new(cx, mount) };
        Self::start(cx, mount, base, saved?)
    }

    fn base(&self) -> &F {
        &self.recorder.storage.base
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        drop(self.worker.lock().take());
        self.recorder.pause(cx, WriteMode::Off, || self.base().destroy(cx))
    }

    fn remount(&self, cx: &Context, read_only: bool, options: &Options) -> Result<(), Failure> {
        let limit = limit(options)?;
        self.recorder
            .pause(cx, write_mode(read_only), || self.base().remount(cx, read_only, options))?;
        if !read_only {
            self.switch_on(cx);
        }
        let mut state = self.recorder.lock_state();
        state.limit = limit.or(state.limit);
        Ok(())
    }

    fn prepare_handover(&self, cx: &Context) -> Result<(), Failure> {
        self.recorder.maintain(cx);
        self.base().prepare_handover(cx)
    }

    fn hand_over(&self, cx: &Context, handover: &mut Handover) -> Result<(), Failure> {
        let memory = self.recorder.storage.memory.as_ref().map(|it| it.lock().clone());
        handover.offer(&Saved {
            state: self.recorder.lock_state().clone(),
            memory: memory.unwrap_or_default(),
        })?;
        self.base().hand_over(cx, handover)
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.base().lookup(cx, dir, name).inspect(|attr| self.generations.remember(attr.into()))
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        self.generations.forget(ino);
        self.base().forget(cx, ino);
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let call = |cx: &Context| self.base().setattr(cx, ino, changes);
        let SetAttr { permissions, uid, gid, size, atime, mtime, ctime, .. } = *changes;
        // Hosts also call `setattr` to pass on the modification time of writes. That is no touch,
        // since the open for writing has been recorded already.
        let is_dated =
            mtime.is_some() && cx.caller().pid != 0 && (atime.is_some() || mtime != ctime);
        let is_touch = is_dated || permissions.is_some() || uid.or(gid).is_some();
        match size {
            Some(size) => {
                self.change(cx, Action::Truncate { file: self.identify(cx, ino)?, size }, &call)
            }
            None if is_touch => call(cx).inspect(|attr| self.recorder.note_touch(cx, attr.into())),
            None => call(cx),
        }
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let file = self.identify(cx, ino)?;
        let outcome = self.base().setxattr(cx, ino, name, value, mode);
        outcome.inspect(|()| self.recorder.note_touch(cx, file))
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        let file = self.identify(cx, ino)?;
        self.base().removexattr(cx, ino, name).inspect(|()| self.recorder.note_touch(cx, file))
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, Place::new(dir, name), new, &[], &|cx| self.base().mknod(cx, dir, name, new))
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, Place::new(dir, name), new, &[], &|cx| self.base().mkdir(cx, dir, name, new))
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        let call = |cx: &Context| self.base().symlink(cx, dir, name, new, target);
        self.make(cx, Place::new(dir, name), new, target, &call)
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.make(cx, Place::NOWHERE, new, &[], &|cx| self.base().tmpfile(cx, dir, new))
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let action = Action::Link { place: Place::new(dir, name), file: self.identify(cx, ino)? };
        self.change(cx, action, &|cx| self.base().link(cx, ino, dir, name))
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(cx, dir, name, &|cx| self.base().unlink(cx, dir, name))
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(cx, dir, name, &|cx| self.base().rmdir(cx, dir, name))
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        let (file, _) = self.file_at(cx, rename.from_dir, rename.from)?;
        let displaced = match self.file_at(cx, rename.to_dir, rename.to) {
            Err(Errno::ENOENT) => None,
            Err(errno) => return Err(errno),
            Ok((other, _)) if other == file => return self.base().rename(cx, rename),
            Ok((other, _)) if rename.mode == RenameMode::Exchange => {
                Some((other, Displaced::Exchanged))
            }
            Ok((other, true)) => Some((other, Displaced::Died)),
            Ok((other, false)) => Some((other, Displaced::HasOtherNames)),
        };
        let (from, to) =
            (Place::new(rename.from_dir, rename.from), Place::new(rename.to_dir, rename.to));
        let action = Action::Rename { from, to, file, displaced };
        self.change(cx, action, &|cx| self.base().rename(cx, rename))
    }

    fn open(&self, cx: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        let action = Action::Open { file: self.identify(cx, ino)?, flags: flags.bits() };
        self.base().open(cx, ino, flags).inspect(|_| self.recorder.note(cx, action))
    }

    fn release(&self, cx: &Context, ino: Ino, handle: Handle, flags: OpenFlags) {
        if let Ok(file) = self.identify(cx, ino) {
            self.recorder.note(cx, Action::Close { file, flags: flags.bits() });
        }
        self.base().release(cx, ino, handle, flags);
    }

    /// The record needs no data, only the opens and closes.
    fn backing_file(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<Option<BackingFile>> {
        self.base().backing_file(cx, ino, handle)
    }

    fn fsync(&self, cx: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.recorder.flush(cx);
        self.base().fsync(cx, ino, data_only)
    }

    fn fsyncdir(&self, cx: &Context, dir: Ino, data_only: bool) -> Result<()> {
        self.recorder.flush(cx);
        self.base().fsyncdir(cx, dir, data_only)
    }

    fn sync(&self, cx: &Context, level: SyncLevel) -> Result<()> {
        if level == SyncLevel::Settled {
            return self.recorder.pause(cx, WriteMode::Frozen, || self.base().sync(cx, level));
        }
        self.recorder.flush(cx);
        self.base().sync(cx, level)
    }

    fn thaw(&self, cx: &Context) {
        self.base().thaw(cx);
        self.recorder.thaw();
    }

    fn shutdown(&self, cx: &Context) {
        self.base().shutdown(cx);
        self.recorder.stop();
    }

    fn ioctl(&self, cx: &Context, ino: Ino, command: u32, data: &mut [u8]) -> Result<u32> {
        if command != COMMAND {
            return self.base().ioctl(cx, ino, command, data);
        }
        Control { recorder: &self.recorder, cx, owner: self.owner }.serve(data).map(|()| 0)
    }

    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.recorder.before_change(cx);
        self.base().fallocate(cx, ino, span, how)
    }

    fn write(&self, cx: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        self.recorder.before_change(cx);
        self.base().write(cx, ino, offset, data)
    }

    fn share_range(&self, cx: &Context, from: Ino, span: Span, to: Ino, offset: u64) -> Result<()> {
        if span.len > 0 {
            self.recorder.before_change(cx);
        }
        self.base().share_range(cx, from, span, to, offset)
    }

    fn make_subvolume(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<()> {
        let call = |cx: &Context| {
            self.base().make_subvolume(cx, dir, name, new)?;
            self.base().lookup(cx, dir, name)
        };
        self.make(cx, Place::new(dir, name), new, &[], &call).map(drop)
    }

    fn copy_subvolume(
        &self,
        cx: &Context,
        source: Ino,
        dir: Ino,
        name: Name,
        how: &CopyOptions,
    ) -> Result<()> {
        let action = |file| Action::Copy { source: source.0, place: Place::new(dir, name), file };
        let call = |cx: &Context| {
            self.base().copy_subvolume(cx, source, dir, name, how)?;
            self.file_at(cx, dir, name)
        };
        self.recorder.change(cx, action(FileId::HIDDEN), &call, &|made| action(made.0)).map(drop)
    }

    fn delete_subvolume(&self, cx: &Context, dir: Ino, name: Name, root: Ino) -> Result<()> {
        let (place, file) = (Place::new(dir, name), (&self.base().getattr(cx, root)?).into());
        let call = |cx: &Context| self.base().delete_subvolume(cx, dir, name, root);
        self.change(cx, Action::Erase { place, file }, &call)
    }

    fn limit_subvolume(&self, cx: &Context, root: Ino, bytes: u64) -> Result<()> {
        self.base().limit_subvolume(cx, root, bytes)
    }

    fn move_all(&self, cx: &Context, moves: Moves) -> Result<()> {
        self.recorder.before_change(cx);
        self.base().move_all(cx, moves)?;
        for it in moves.iter().flatten() {
            // It may have been deleted since, and then has no name to keep track of.
            let Ok(file) = self.identify(cx, it.ino) else { continue };
            let [from, to] = [it.from, it.to].map(|(dir, name)| Place::new(dir, name));
            self.recorder.note(cx, Action::Rename { from, to, file, displaced: None });
        }
        Ok(())
    }

    fn write_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        self.recorder.before_change(cx);
        self.base().write_inline(cx, ino, data)
    }

    fn written(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        self.recorder.before_change(cx);
        self.base().written(cx, ino, completion)
    }

    /// Hides the record from a scan of exactly its keys. A host makes that scan to detect a volume
    /// that has a record but is mounted without this layer.
    fn private_scan(
        &self,
        cx: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        if keys == RECORD_KEYS { Ok(()) } else { self.base().private_scan(cx, keys, visit) }
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        self.base().counters(report);
        let (recorded, limit) = {
            let mut state = self.recorder.lock_state();
            (state.journal().map_or(0, |journal| journal.end()), state.limit.unwrap_or(0))
        };
        report("history_bytes", recorded.min(limit));
        report("history_limit_bytes", limit);
    }
}
