//! wappafs's shadow: a second implementation, which serves the calls that have killed the first.
//!
//! It shares no code with wappafs, and follows `docs/internals/format.md`. It gives up speed to be
//! easy to verify: it runs one call at a time, caches nothing, and never writes to the device. Its
//! only output is the transactions that it gives to the [`Journal`], which the next server redoes.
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

use wappa::{Context, Errno, Failure, Ino, Journal, Mount, Result, sync::Mutex};

use crate::change::{Items, Transaction};
use crate::disk::Disk;
use crate::draft::{Draft, Volume};
use crate::space::{Placer, Space};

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

impl Shadow {
    fn start(cx: &Context, mount: &Mount) -> Result<Shadow, Failure> {
        let missing = || Failure::new(Errno::EINVAL, "a shadow needs a host with a journal");
        let journal = mount.journal.clone().ok_or_else(missing)?;
        let (disk, copy_on_write) = (Disk::open(mount)?, mount.options.get("data") == Some("cow"));
        let (mut space, mut overlay) = (Space::new(&disk)?, Items::new());
        let logged = disk.read_log(|transaction| {
            space.apply(&transaction);
            overlay.extend(transaction.items);
        })?;
        let backlog = journal.resume(logged)?;
        let volume = Volume { disk, overlay, space, copy_on_write };
        let sequence = logged + backlog.changes.len() as u64;
        let (placer, read_only, trial) = Default::default();
        let state = Mutex::new(State { volume, placer, sequence, read_only, trial });
        let mut shadow = Shadow { journal, state };
        shadow.catch_up(cx, &backlog)?;
        let state = shadow.state.get_mut();
        // Whoever needs a damaged node gets its error.
        let _ = state.volume.count_unshared_leaves();
        let sweep = state.volume.space.sweep(&state.volume.disk);
        (state.placer, state.read_only) = (Placer { sweep, ..Placer::default() }, mount.read_only);
        Ok(shadow)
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
