//! wappafs's shadow: a second implementation, which serves the calls that have killed the first.
//!
//! It shares no code with wappafs, and follows `docs/internals/format.md`. It gives up speed to be
//! easy to verify: it runs one call at a time, and caches nothing while it serves. Its output is the transactions that
//! it gives to the [`Journal`], which the next server redoes. It writes to the device only as it
//! starts, and only if wappafs dies of the journal's transactions or some of them are wrong.
//!
//! ```
//! use wappa::Declaration;
//!
//! static FILE_SYSTEM: Declaration = wappafs::FILE_SYSTEM.with_shadow::<wappa_shadow::Shadow>();
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `disk`, `change` | read the checkpoint and the log |
//! | `draft`, `space` | lay the later changes over those, and collect a call's own |
//! | `inode`, `names`, `xattr`, `data`, `inline`, `checksums` | the calls |
//! | `sharing`, `subvolumes` | what shared blocks and subvolumes ask of those |
//! | `check` | what must hold after each |
//! | `replay` | repeats and compares the dead server's calls |
//! | `checkpoint` | makes the journal's changes durable without wappafs |

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

/// Logs a violated condition, and gives the error for it.
macro_rules! violated {
    ($($message:tt)*) => {{
        wappa::log::error!("shadow: {}", format_args!($($message)*));
        wappa::Errno::EUCLEAN
    }};
}

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            Err(violated!($($message)*))?
        }
    };
}

mod calls;
mod change;
mod check;
mod checkpoint;
mod checksums;
mod data;
mod disk;
mod draft;
mod inline;
mod inode;
mod names;
mod replay;
mod sharing;
mod space;
mod subvolumes;
mod xattr;

use alloc::sync::Arc;

use wappa::sync::Mutex;
use wappa::{Backlog, Context, Errno, Failure, Ino, Journal, Layer, Layered, Mount, Result};

use crate::change::Transaction;
use crate::draft::{Draft, Volume};
use crate::replay::CatchUp;
use crate::space::Placer;

/// The shadow of a mounted wappafs, for [`wappa::Declaration::with_shadow`].
///
/// A call that finds a condition violated logs it, fails with `EUCLEAN` and changes nothing.
pub struct Shadow {
    journal: Arc<dyn Journal>,
    state: Mutex<State>,
}

struct State {
    volume: Volume,
    placer: Placer,
    /// The number of the last transaction.
    sequence: u64,
    read_only: bool,
    /// In a replay, what the call would have changed.
    trial: Transaction,
}

/// A [`Shadow`] that also puts its own changes in the place of those that it disputes.
///
/// It is only for wappafs under layers that store just what they are asked to. Under one that
/// transforms names or data, it would take that layer's work for a mistake.
pub type CorrectingShadow = Layered<Correcting>;

/// See [`CorrectingShadow`].
pub struct Correcting(Shadow);

impl Layer for Correcting {
    type Base = Shadow;

    const FORWARDS_ALL: bool = true;

    fn start_base(cx: &Context, mount: &Mount) -> Result<Shadow, Failure> {
        Shadow::start(cx, mount, true)
    }

    fn wrap(_: &Context, _: &Mount, base: Shadow) -> Result<Self, Failure> {
        Ok(Correcting(base))
    }

    fn base(&self) -> &Shadow {
        &self.0
    }
}

impl Shadow {
    fn start(cx: &Context, mount: &Mount, may_correct: bool) -> Result<Shadow, Failure> {
        let missing = || Failure::new(Errno::EINVAL, "a shadow needs a host with a journal");
        let journal = mount.journal.clone().ok_or_else(missing)?;
        let (volume, logged) = Volume::open(mount)?;
        let backlog = journal.resume(logged)?;
        let sequence = logged + backlog.changes.len() as u64;
        let (placer, read_only, trial) = Default::default();
        let state = Mutex::new(State { volume, placer, sequence, read_only, trial });
        let mut shadow = Shadow { journal, state };
        shadow.take_backlog(cx, mount, &backlog, may_correct && !mount.read_only)?;
        let state = shadow.state.get_mut();
        // Whoever needs a damaged node gets its error.
        let _ = state.volume.count_unshared_leaves();
        let sweep = state.volume.space.sweep(&state.volume.disk);
        (state.placer, state.read_only) = (Placer { sweep, ..Placer::default() }, mount.read_only);
        Ok(shadow)
    }

    /// Only a checkpoint can make a correction last, since the journal has the recorded changes.
    #[inline(never)]
    fn take_backlog(
        &mut self,
        cx: &Context,
        mount: &Mount,
        backlog: &Backlog,
        may_correct: bool,
    ) -> Result<(), Failure> {
        self.state.get_mut().volume.disk.keep_leaves(true);
        let outcome = self.catch_up(cx, backlog, may_correct)?;
        self.state.get_mut().volume.disk.keep_leaves(false);
        if outcome == CatchUp::Corrected && self.try_checkpoint(cx, mount)? {
            self.journal.dispute("the shadow's changes have replaced those that it disputes");
            return Ok(());
        }
        if outcome != CatchUp::AsRecorded {
            self.journal.dispute("the disputed changes cannot be replaced, and stand");
            let volume = &mut self.state.get_mut().volume;
            *volume = Volume::open(mount)?.0;
            for change in &backlog.changes {
                volume.apply(Transaction::decode(change)?);
            }
        }
        // A frozen volume has no changes, and must not be written.
        let Volume { overlay, space, .. } = &self.state.get_mut().volume;
        let has_changes = !overlay.is_empty() || space.claims().chain(space.releases()).count() > 0;
        if backlog.needs_checkpoint && has_changes && !mount.read_only {
            self.try_checkpoint(cx, mount)?;
        }
        Ok(())
    }

    /// Returns whether it has taken one. It fails only if the device does.
    #[inline(never)]
    fn try_checkpoint(&mut self, cx: &Context, mount: &Mount) -> Result<bool, Failure> {
        let State { volume, sequence, .. } = self.state.get_mut();
        match checkpoint::write(cx, volume, *sequence) {
            Ok(()) => self.journal.durable(*sequence),
            Err(errno @ (Errno::EOPNOTSUPP | Errno::ENOSPC | Errno::EUCLEAN)) => {
                wappa::log::warn!("shadow: cannot take a checkpoint: {errno}");
                return Ok(false);
            }
            Err(errno) => return Err(errno.into()),
        }
        *volume = Volume::open(mount)?.0;
        Ok(true)
    }

    fn view<T>(&self, cx: &Context, call: impl FnOnce(&Draft) -> Result<T>) -> Result<T> {
        call(&Draft::new(&self.state.lock().volume, cx, Placer::default()))
    }

    /// A change of an inode, or of a directory's names.
    fn change_inode<T>(
        &self,
        cx: &Context,
        ino: Ino,
        call: impl FnOnce(&mut Draft) -> Result<T>,
    ) -> Result<T> {
        self.change(cx, |draft| draft.require_changeable(ino).and_then(|()| call(draft)))
    }

    /// Drafts a call's changes and checks them. Only then do they take effect, which cannot fail.
    fn change<T>(&self, cx: &Context, call: impl FnOnce(&mut Draft) -> Result<T>) -> Result<T> {
        let state = &mut *self.state.lock();
        if state.read_only {
            return Err(Errno::EROFS);
        }
        let mut draft = Draft::new(&state.volume, cx, state.placer.clone());
        let answer = call(&mut draft)?;
        draft.end_step()?;
        draft.check()?;
        let Draft { placer, done, encoded, .. } = draft;
        state.placer = placer;
        if state.placer.recorded.is_some() {
            state.trial.append(done);
            return Ok(answer);
        }
        for transaction in encoded {
            state.sequence += 1;
            cx.publish(state.sequence);
            self.journal.keep(state.sequence, &transaction);
        }
        state.volume.apply(done);
        Ok(answer)
    }
}
