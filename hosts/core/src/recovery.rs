//! The core's part in taking the place of a server that has died.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use wappa::sync::Mutex;
use wappa::{Errno, Ino, SyncLevel};
use wappa_oplog::{Treatment, faults};

use crate::suspects::{Isolation, Suspects};
use crate::{Attempt, Core, Effect, Header, Holder, RESENT};

/// FUSE's opcode for it.
const FORGET: u32 = 2;

#[derive(Default)]
pub struct Recovery {
    is_shadow: AtomicBool,
    /// Whether some of the dead server's requests have yet to be served.
    is_under_way: AtomicBool,
    /// The ids of the marks that were there at the start.
    inherited: Mutex<Vec<u64>>,
    /// Unset if there are none.
    suspects: OnceLock<Suspects>,
}

/// The id under which a successor completes the forgetting of an inode. The kernel's ids are even.
pub fn forget_id(ino: u64) -> u64 {
    (ino << 1 | 1) & !RESENT
}

impl Core {
    /// Says that this server follows a dead one, before it serves anything.
    pub fn begin_recovery(&self, is_shadow: bool) {
        *self.recovery.inherited.lock() = self.marks.lock().iter().map(|(id, _)| id).collect();
        let suspects = self.log.suspects.get();
        if !suspects.is_empty() {
            self.recovery.suspects.get_or_init(|| Suspects::new(suspects));
        }
        self.recovery.is_shadow.store(is_shadow, SeqCst);
        self.recovery.is_under_way.store(true, SeqCst);
    }

    /// Says that all the dead server's requests have been served.
    pub fn end_recovery(&self) {
        self.recovery.is_under_way.store(false, SeqCst);
    }

    /// Whether the file system is the shadow, which cannot write to the device.
    #[inline]
    pub fn is_shadow(&self) -> bool {
        self.recovery.is_shadow.load(SeqCst)
    }

    /// Whether a dead server's request with this id had changed something.
    pub fn is_marked(&self, id: u64) -> bool {
        self.marks.lock().get(id & !RESENT).is_some()
    }

    /// Completes the forgetting of an inode, unless someone refers to it again.
    pub fn forget_again(&self, ino: Ino) {
        let (id, effect, holder) = (forget_id(ino.0), Effect::Reads, Holder::Kernel);
        let attempt = Attempt::new(self, Header { id, opcode: FORGET, ino, effect, holder });
        if attempt.must_fail() {
            return;
        }
        let _ = self.with_fs(|fs| {
            let forget = || attempt.forgetting(ino, || fs.forget(&Core::own_context(), ino));
            self.references.unless_held(ino, forget);
        });
    }

    /// The inodes that the kernel refers to, by the count.
    pub fn list_kernel_inodes(&self) -> Vec<Ino> {
        self.references.list()
    }

    /// Takes away all the kernel's references to an inode that has no name and is not open, if
    /// `is_due` then says so.
    pub fn release_if_nameless(&self, ino: Ino, is_due: impl FnOnce() -> bool) {
        let (id, effect, holder) = (forget_id(ino.0) | RESENT, Effect::Reads, Holder::Direct);
        self.gate.inside(|| {
            let attempt = self.begin(Header { id, opcode: FORGET, ino, effect, holder });
            let _ = self.serve(&attempt, Core::own_context(), |request| {
                // The pin keeps the number from being used again. Dropping it forgets the inode.
                let count = self.references.kernel_count(ino);
                let Some(pin) = (count > 0).then(|| request.lookup_number(ino)) else { return };
                let is_nameless = match &pin {
                    Ok(pin) => pin.attr.nlink == 0,
                    // There is then no pin, so a reference that comes meanwhile has to stay.
                    Err(errno) => {
                        self.policy.is_stateless && matches!(*errno, Errno::ESTALE | Errno::ENOENT)
                    }
                };
                if is_nameless && !self.open_files.is_open(ino) && is_due() {
                    request.forget(ino, count);
                }
            });
            attempt.end();
        });
    }

    /// Removes the marks of the requests that the dead server had answered. Every other request of
    /// its time must have begun again by now.
    pub fn remove_stale_marks(&self) {
        self.gate.inside(|| {
            let running = self.log.in_flight.list();
            let has_ended = |id: &&u64| running.iter().all(|it| it.request != **id);
            let mut marks = self.marks.lock();
            self.recovery
                .inherited
                .lock()
                .iter()
                .filter(has_ended)
                .for_each(|&id| marks.remove(id));
        });
    }

    /// Waits until a request may run. Returns whether it must fail, and a suspect's isolation.
    #[inline]
    pub(crate) fn admit(&self, id: u64) -> (bool, Option<Isolation<'_>>) {
        let Some(suspects) = self.recovery.suspects.get() else { return (false, None) };
        match suspects.treatment(id & !RESENT) {
            Some(Treatment::Fail) => (true, None),
            Some(Treatment::Isolate) => (false, Some(suspects.isolate())),
            None => {
                // A program may repeat its bad call at once. The recovery has to end in between,
                // since the supervisor answers no command until then.
                if id & RESENT == 0 && suspects.has_failing {
                    self.await_old_requests();
                }
                (false, None)
            }
        }
    }

    /// Lets the other suspects run, before this thread waits for requests that may be among them.
    pub fn end_isolation(&self) {
        self.recovery.suspects.get().into_iter().for_each(Suspects::end_isolation);
    }

    /// In a debug build, tests may have the server die of a new request. It first lets the old ones
    /// end, since dying twice over one of those is what calls the shadow.
    #[inline]
    pub(crate) fn plant_fault(&self, id: u64) {
        if self.policy.is_recoverable && !self.is_shadow() && id & RESENT == 0 && faults::begin(id)
        {
            self.await_old_requests();
        }
    }

    /// They may be waiting for the new request that calls this, so the wait has a limit.
    fn await_old_requests(&self) {
        let is_busy = |_: &u32| self.recovery.is_under_way.load(SeqCst);
        (0..200).take_while(is_busy).for_each(|_| thread::sleep(Duration::from_micros(100)));
    }

    /// Commits, if the op log is short of room.
    #[inline]
    pub(crate) fn make_room_in_log(&self) {
        if self.log.ring.is_crowded() && !self.is_shadow() {
            // A volume that cannot commit takes no more changes either.
            let _ = self.sync(SyncLevel::Durable);
        }
    }
}
