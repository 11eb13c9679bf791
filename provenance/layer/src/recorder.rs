//! Decides when events are stored.
//!
//! A change of a name or a size is committed in one transaction of the base with its own event and
//! all waiting events. Before a change of contents, and before a sync, the waiting events are
//! committed separately. So every change that survives a crash has its event and the opens that led
//! to it, and no event describes a change that was lost.
//!
//! Opens, closes and touches are only added to a batch in memory. The exception is a host that can
//! recover from a server's crash: the batch would not survive that, so they are stored at once.
//!
//! No call fails because the record cannot be written. The events then wait in memory, and are lost
//! once too many wait.
//!
//! Lock order: `writing` before `state`. `state` is not held while the base makes a change.

use core::time::Duration;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use wappa::sync::{Mutex, MutexGuard};
use wappa::{Context, Errno, FileSystem, Mount, PrivateChange, Result, log, worker::Bell};

use crate::event::{Action, Event, FileId};
use crate::journal::{Item, Journal};
use crate::storage::{self, Changes, Header, Storage};

const DEFAULT_LIMIT_BYTES: u64 = 64 << 20;
/// The default limit is at most the volume's size divided by this.
const VOLUME_SHARE: u64 = 32;
pub const MIN_LIMIT_BYTES: u64 = 256 << 10;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// The worker is woken after this many new bytes. If it falls behind by `INLINE_MAINTENANCE_BYTES`,
/// the calling threads do the maintenance themselves.
const WAKE_WORKER_BYTES: u64 = 64 << 10;
const INLINE_MAINTENANCE_BYTES: u64 = 512 << 10;
/// Bounds the length of one round of maintenance, since an upgrade has to wait for it.
const MAX_REMOVAL_STEPS: usize = 1024;

type Items = ArrayVec<Item, { PrivateChange::MAX_PER_CALL }>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum WriteMode {
    Writable,
    /// The volume is full, and its reserve is left for deletions. Only maintenance tries to write.
    VolumeFull,
    /// Nothing may be written until a thaw, or the next change.
    Frozen,
    /// The mount is read-only or has ended, and nothing is recorded.
    Off,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    pub write_mode: WriteMode,
    pub session: u64,
    /// Whether to take `session` from the stored header, because this instance replaces a server
    /// that crashed.
    pub continues: bool,
    /// The record's size limit: from the mount options at first, and the effective one once the
    /// journal is open.
    pub limit: Option<u64>,
    /// Opened on first use, since nothing may be read from the volume during a takeover.
    journal: Option<Result<Journal>>,
    maintained_at: u64,
    worker_sleeps: bool,
}

impl State {
    pub fn new(write_mode: WriteMode, session: u64, limit: Option<u64>) -> State {
        State {
            write_mode,
            session,
            continues: false,
            limit,
            journal: None,
            maintained_at: 0,
            worker_sleeps: false,
        }
    }

    pub fn journal(&mut self) -> Result<&mut Journal> {
        self.journal.as_mut().ok_or(Errno::EIO)?.as_mut().map_err(|errno| *errno)
    }

    fn recording(&mut self) -> Option<&mut Journal> {
        if self.write_mode == WriteMode::Off { None } else { self.journal().ok() }
    }

    fn expect_change(&mut self) {
        if self.write_mode == WriteMode::Frozen {
            self.write_mode = WriteMode::Writable;
        }
    }
}

pub struct Recorder<F> {
    pub storage: Storage<F>,
    pub doorbell: Bell,
    has_worker: bool,
    is_recoverable: bool,
    state: Mutex<State>,
    /// Held during each commit that the layer makes on its own. The host does not know of those, so
    /// it cannot keep them from racing with a remount or a freeze.
    writing: Mutex<Writing>,
}

/// Names that lock's class for lockdep.
struct Writing;

impl<F: FileSystem> Recorder<F> {
    pub fn new(storage: Storage<F>, state: State, mount: &Mount) -> Recorder<F> {
        let (has_worker, is_recoverable) = (mount.background, mount.journal.is_some());
        Recorder {
            storage,
            doorbell: Bell::default(),
            has_worker,
            is_recoverable,
            state: state.into(),
            writing: Writing.into(),
        }
    }

    /// Locks the state without opening the journal, so it does no I/O.
    pub fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Locks the state, and opens the journal if that has not been tried yet.
    #[inline]
    pub fn state(&self, cx: &Context) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.journal.is_none() {
            self.open_journal(cx, &mut state);
        }
        state
    }

    #[cold]
    fn open_journal(&self, cx: &Context, state: &mut State) {
        let mut open = || {
            let header = self.storage.header(cx)?;
            let limit = match state.limit.or(header.map(|it| it.limit)) {
                Some(limit) => limit,
                None => self.default_limit(cx)?,
            };
            let mut journal =
                Journal::starting_at(self.storage.end(cx, header.map_or(0, |it| it.reached))?);
            (state.limit, state.maintained_at) = (Some(limit.max(MIN_LIMIT_BYTES)), journal.end());
            match header.filter(|_| state.continues) {
                Some(header) => state.session = header.session,
                None => Event::of(cx, Action::Start, |event| journal.note(event)),
            }
            Ok(journal)
        };
        let log_error = |errno: &Errno| log::error!("cannot open the provenance record ({errno})");
        state.journal = Some(open().inspect_err(log_error));
    }

    fn default_limit(&self, cx: &Context) -> Result<u64> {
        let base = &self.storage.base;
        Ok(match base.statfs(cx)?.blocks.saturating_mul(base.config().block_bytes.into()) {
            0 => DEFAULT_LIMIT_BYTES,
            volume_bytes => DEFAULT_LIMIT_BYTES.min(volume_bytes / VOLUME_SHARE),
        })
    }

    /// Records something that the caller has done.
    #[inline]
    pub fn note(&self, cx: &Context, action: Action) {
        Event::of(cx, action, |event| self.note_event(cx, event));
    }

    /// Records a change of attributes. `tar` and `cp -p` set times, owner and mode in separate
    /// calls, so consecutive touches of one file by one thread become one event.
    pub fn note_touch(&self, cx: &Context, file: FileId) {
        let touch = Some((file, cx.caller().pid));
        if self.state(cx).recording().is_none_or(|journal| journal.last_touch == touch) {
            return;
        }
        Event::of(cx, Action::Touch { file }, |event| {
            let mut state = self.state(cx);
            if let Some(journal) = state.recording() {
                journal.note(event);
                journal.last_touch = touch;
                self.schedule_maintenance(cx, state);
            }
        });
    }

    pub fn note_event(&self, cx: &Context, event: &Event) {
        let mut state = self.state(cx);
        let Some(journal) = state.recording() else { return };
        journal.note(event);
        self.schedule_maintenance(cx, state);
    }

    /// Runs `call`, which makes a change, and records `action` in the same transaction. Where that
    /// is not possible, it runs `call` alone and then records the action that `afterwards` builds
    /// from the result.
    pub fn change<'a, T>(
        &self,
        cx: &Context,
        action: Action<'a>,
        call: &dyn Fn(&Context) -> Result<T>,
        afterwards: &dyn Fn(&T) -> Action<'a>,
    ) -> Result<T> {
        let mut items = Items::new();
        if Event::of(cx, action, |event| self.collect_items(cx, event, &mut items)) {
            let makes = matches!(action, Action::Create { .. } | Action::Copy { .. });
            let outcome = carry(cx, &items, makes, call);
            let is_full = matches!(outcome, Err(Errno::ENOSPC));
            self.finish_change(cx, &items, outcome.is_ok(), is_full);
            if !is_full {
                return outcome;
            }
        }
        call(cx).inspect(|result| self.note(cx, afterwards(result)))
    }

    /// Fills `items` with the waiting items followed by the event's own. Returns false if the call
    /// cannot carry them.
    fn collect_items(&self, cx: &Context, event: &Event, items: &mut Items) -> bool {
        let room = items.capacity().saturating_sub(cx.private().len());
        // Other threads may add items between our flush and the next check, so try a few times.
        for _ in 0..4 {
            let mut state = self.state(cx);
            state.expect_change();
            let can_carry =
                state.write_mode == WriteMode::Writable && self.storage.memory.is_none();
            let Some(journal) = state.recording().filter(|_| can_carry) else { break };
            if journal.seal().len() < room {
                items.extend(journal.seal().iter().cloned());
                items.push(journal.propose(event));
                return true;
            }
            drop(state);
            self.flush(cx);
        }
        false
    }

    fn finish_change(&self, cx: &Context, items: &[Item], has_succeeded: bool, is_full: bool) {
        let mut state = self.state.lock();
        if let (Ok(journal), Some((own, others))) = (state.journal(), items.split_last()) {
            journal.decided(own);
            if has_succeeded {
                journal.stored(others);
            }
        }
        if is_full && state.write_mode == WriteMode::Writable {
            state.write_mode = WriteMode::VolumeFull;
        }
        self.schedule_maintenance(cx, state);
    }

    /// Stores the waiting events before a change that cannot carry them in its own transaction.
    #[inline]
    pub fn before_change(&self, cx: &Context) {
        self.state(cx).expect_change();
        self.flush(cx);
    }

    /// Stores the waiting events, if the volume may be written.
    #[inline(never)]
    pub fn flush(&self, cx: &Context) {
        if self.state(cx).journal().is_ok_and(|journal| journal.is_empty()) {
            return;
        }
        let _writing = self.writing.lock();
        if self.state(cx).write_mode == WriteMode::Writable {
            self.note_write_outcome(self.store_waiting(cx));
        }
    }

    /// Stores the waiting events, and runs `call` while the layer commits nothing. If `call`
    /// succeeds, `write_mode` is the new mode.
    pub fn pause<E>(
        &self,
        cx: &Context,
        write_mode: WriteMode,
        call: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let _writing = self.writing.lock();
        self.maintain_locked(cx);
        call()?;
        let mut state = self.state.lock();
        if (state.write_mode, write_mode) != (WriteMode::Off, WriteMode::Frozen) {
            state.write_mode = write_mode;
        }
        Ok(())
    }

    /// Notes on the volume whether later mounts must record.
    pub fn remember(&self, cx: &Context, is_on: bool) -> Result<()> {
        let _writing = self.writing.lock();
        let write_mode = self.state(cx).write_mode;
        match write_mode {
            WriteMode::Off => Err(Errno::EROFS),
            WriteMode::Frozen => Err(Errno::EBUSY),
            WriteMode::Writable | WriteMode::VolumeFull => self.storage.remember(cx, is_on),
        }
    }

    pub fn stop(&self) {
        let _writing = self.writing.lock();
        self.state.lock().write_mode = WriteMode::Off;
    }

    pub fn thaw(&self) {
        self.state.lock().expect_change();
        self.doorbell.ring();
    }

    fn schedule_maintenance(&self, cx: &Context, mut state: MutexGuard<State>) {
        let unmaintained =
            state.journal().map_or(0, |it| it.end()).saturating_sub(state.maintained_at);
        let inline_from =
            if self.has_worker { INLINE_MAINTENANCE_BYTES } else { WAKE_WORKER_BYTES };
        let is_wanted =
            core::mem::take(&mut state.worker_sleeps) || unmaintained >= WAKE_WORKER_BYTES;
        drop(state);
        if self.is_recoverable {
            self.flush(cx);
        }
        if unmaintained >= inline_from {
            self.maintain(cx);
        } else if is_wanted {
            self.doorbell.ring();
        }
    }

    /// One step of the background worker. The worker sleeps until it is woken once a whole interval
    /// has brought no event.
    pub fn step(&self, cx: &Context) -> Option<Duration> {
        let mut state = self.state(cx);
        let (maintained_at, write_mode) = (state.maintained_at, state.write_mode);
        let has_new_events =
            state.journal().is_ok_and(|it| !it.is_empty() || it.end() != maintained_at);
        state.worker_sleeps =
            matches!(write_mode, WriteMode::Frozen | WriteMode::Off) || !has_new_events;
        if state.worker_sleeps {
            return None;
        }
        drop(state);
        self.maintain(cx);
        Some(MAINTENANCE_INTERVAL)
    }

    #[cold]
    pub fn maintain(&self, cx: &Context) {
        let _writing = self.writing.lock();
        self.maintain_locked(cx);
    }

    /// Drops the oldest items that exceed the limit, and stores the waiting ones. The caller holds
    /// `writing`.
    fn maintain_locked(&self, cx: &Context) {
        let mut state = self.state(cx);
        let _ = state.journal().map(Journal::seal);
        let (Ok(end), Some(limit)) = (state.journal().map(|it| it.end()), state.limit) else {
            return;
        };
        state.maintained_at = end;
        if matches!(state.write_mode, WriteMode::Frozen | WriteMode::Off) {
            return;
        }
        let header = Header { limit, reached: end, session: state.session };
        drop(state);
        let maintain = || {
            for _ in 0..MAX_REMOVAL_STEPS {
                if !self.storage.drop_some_before(cx, end.saturating_sub(limit))? {
                    break;
                }
            }
            self.store_waiting(cx)?;
            // A deletion may use the volume's reserve, and so may the items that it carries. This
            // commit may not, so it is how the layer learns that the volume is full.
            self.storage.set_header(cx, header)
        };
        self.note_write_outcome(maintain());
    }

    fn store_waiting(&self, cx: &Context) -> Result<()> {
        let waiting = self.state.lock().journal()?.seal().len();
        for _ in 0..waiting.div_ceil(PrivateChange::MAX_PER_CALL) {
            let mut items = Items::new();
            let capacity = items.capacity();
            items.extend(self.state.lock().journal()?.seal().iter().take(capacity).cloned());
            self.storage.store(cx, &items)?;
            self.state.lock().journal()?.stored(&items);
        }
        Ok(())
    }

    /// Sets the mode from the outcome of a write. The caller holds `writing`, and the mode is
    /// `Writable` or `VolumeFull`.
    fn note_write_outcome(&self, outcome: Result<()>) {
        self.state.lock().write_mode =
            if outcome.is_ok() { WriteMode::Writable } else { WriteMode::VolumeFull };
    }
}

/// Runs `call` with a context that carries `items`, in addition to the private changes of any layer
/// above.
#[inline(never)]
fn carry<T>(
    cx: &Context,
    items: &[Item],
    makes_inode: bool,
    call: &dyn Fn(&Context) -> Result<T>,
) -> Result<T> {
    let mut changes = Changes::new();
    changes.extend(cx.private().iter().copied().chain(items.iter().map(storage::put)));
    if let Some(own) = changes.last_mut().filter(|_| makes_inode) {
        own.value =
            own.value.and_then(|it| Some(it.split_last_chunk::<{ FileId::ENCODED_BYTES }>()?.0));
        own.ends_with_new_inode = true;
    }
    call(&cx.carrying(&changes))
}
