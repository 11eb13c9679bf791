//! Taking the place of a server that has died.
//!
//! The kernel puts the requests that it has no answer to back at the head of its queue. Once those
//! have been served, the recovery is over.

use std::cell::Cell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use wappa::host::{Observer, observed};
use wappa::op::{Op, Reply};
use wappa::{Context, Errno, FileSystem, Ino, Result, SyncLevel};
use wappa_core::{Attempt, ENOTCONN};

use crate::abi::{FUSE_NOTIFY_RESEND, FUSE_UNIQUE_RESEND, InHeader, ReleaseIn};
use crate::calls::{Kind, op};
use crate::connection::BUFFER_BYTES;
use crate::reply::{self, Answer};
use crate::{Session, request};

const POLL: Duration = Duration::from_micros(100);
const QUIET: Duration = Duration::from_millis(20);
/// By then every request that was sent again has been read, and has found its mark.
const GRACE: Duration = Duration::from_secs(5);

thread_local!(static HAS_SYNCED: Cell<bool> = const { Cell::new(false) });

#[derive(Default)]
pub struct Recovery {
    /// What a shadow has held back, by request: an error number, and then the body.
    answers: HashMap<u64, Vec<u8>>,
    /// How many requests from before are being served.
    running: AtomicUsize,
    /// Whether a new request has come, and so all the old ones have been read.
    has_new_request: AtomicBool,
}

/// If the mount has ended, that shows at the next read.
fn ask_to_resend(device: &OwnedFd) {
    let _ = reply::send(device, 0, FUSE_NOTIFY_RESEND.cast_signed(), &[]);
}

fn is_resent(header: &InHeader) -> bool {
    header.unique & FUSE_UNIQUE_RESEND != 0
}

fn is_silent(header: &InHeader) -> bool {
    op::is(header.opcode, Kind::Silent)
}

impl Recovery {
    #[inline]
    pub fn arrive(&self, header: &InHeader) {
        if is_resent(header) {
            self.running.fetch_add(1, SeqCst);
        } else if !self.has_new_request.load(SeqCst) && !is_silent(header) {
            self.has_new_request.store(true, SeqCst);
        }
    }

    #[inline]
    pub fn depart(&self, header: &InHeader) {
        if is_resent(header) {
            self.running.fetch_sub(1, SeqCst);
        }
    }
}

/// Lets a [`Session`] know which requests have asked a shadow for durability, which it cannot give.
pub fn as_shadow(shadow: Box<dyn FileSystem>) -> Box<dyn FileSystem> {
    observed(shadow, SyncWatch)
}

/// For a mount that will have no server again: fails its requests, until there have been none for
/// a moment. A thread of a dead server may be waiting for one, and would keep the mount hanging.
pub fn refuse_all(device: &OwnedFd) {
    let (started, mut buffer) = (Instant::now(), vec![0; BUFFER_BYTES]);
    ask_to_resend(device);
    let mut last = started;
    while last.elapsed() < QUIET && started.elapsed() < GRACE {
        let read = rustix::io::read(device, &mut buffer[..]);
        match read.ok().and_then(|len| request::parse(&buffer[..len])) {
            Some((header, _)) if is_silent(&header) => {}
            Some((header, _)) => {
                reply::Reply::new(device, header.unique).send(Err(ENOTCONN));
                if is_resent(&header) || header.opcode == op::WRITE {
                    last = Instant::now();
                }
            }
            None => thread::sleep(POLL),
        }
    }
}

struct SyncWatch;

impl Observer for SyncWatch {
    fn wants_reads(&self) -> bool {
        false
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        if matches!(op, Op::Fsync { .. } | Op::Fsyncdir { .. } | Op::Sync(_) | Op::Destroy) {
            HAS_SYNCED.set(true);
        }
        op.apply(fs, cx)
    }
}

impl Session {
    /// Has the kernel send again what a dead server had read. `answers` are from the op log. A shadow
    /// leaves its own there when they depend on a sync.
    pub fn recover(&mut self, answers: HashMap<u64, Vec<u8>>, is_shadow: bool) {
        self.core.begin_recovery(is_shadow);
        self.recovery.answers = answers;
        ask_to_resend(&self.connection.device);
    }

    /// Completes the dead server's `forgets`, and calls `then` when its requests have been served.
    pub fn catch_up(&self, forgets: &[u64], then: impl FnOnce()) {
        forgets.iter().for_each(|&ino| self.core.forget_again(Ino(ino)));
        let Recovery { running, has_new_request, .. } = &self.recovery;
        let wait_while = |condition: &dyn Fn() -> bool| {
            while condition() {
                thread::sleep(POLL);
            }
        };
        wait_while(&|| !has_new_request.load(SeqCst) && self.connection.has_requests());
        wait_while(&|| self.pool.is_reading());
        wait_while(&|| running.load(SeqCst) > 0);
        then();
        self.core.end_recovery();
    }

    /// Stops reading requests, and returns whether those that were read have ended in time.
    pub fn withdraw(&self, timeout: Duration) -> bool {
        self.core.gate.close(timeout)
    }

    /// Waits a while, and removes the marks of requests that had been answered, and the references
    /// that the kernel has dropped.
    pub fn tidy_up(&self) {
        thread::sleep(GRACE);
        self.core.remove_stale_marks();
        self.doubt_references(|| self.core.list_kernel_inodes());
    }

    /// Ends a request that has killed too many servers.
    pub(crate) fn fail(&self, opcode: u32, mut body: request::Body) -> Result<()> {
        match opcode {
            // The next server may die of the unmount too, so this saves what can be saved.
            op::DESTROY => self.core.sync(SyncLevel::Durable)?,
            // The kernel drops the file whatever the answer, and the unmount must not release it.
            op::RELEASE => {
                let number = body.take::<ReleaseIn>()?.fh;
                let file = self.core.open_files.get(number)?;
                self.core.open_files.remove(number, file);
                self.passthrough.close(self, file.ino);
            }
            _ => {}
        }
        Err(Errno::EIO)
    }

    /// The outcome of a request that a shadow has served.
    pub(crate) fn held_answer(&self, attempt: &Attempt, out: &mut Answer) -> Option<Result<()>> {
        let held = attempt.is_resent().then(|| self.recovery.answers.get(&attempt.id()))??;
        let (&code, body) = held.split_first_chunk()?;
        Some(self.core.sync(SyncLevel::Durable).and_then(|()| match i32::from_le_bytes(code) {
            0 => out.put(body),
            code => Err(Errno::new(code)),
        }))
    }

    /// Whether the answer has to wait for the next server.
    pub(crate) fn holds_back(&self, attempt: &Attempt, outcome: Result<&[u8]>) -> bool {
        if !self.core.is_shadow() {
            return false;
        }
        // The request that this answer leads to is for the real file system.
        if self.recovery.running.load(SeqCst) <= 1 && !self.connection.has_requests() {
            self.recovery.has_new_request.store(true, SeqCst);
            self.core.gate.shut();
        }
        let must_wait = HAS_SYNCED.take();
        if must_wait {
            let code = outcome.map_or_else(Errno::code, |_| 0).to_le_bytes();
            // Without room for this, that server makes an attempt of its own.
            self.connection.log.ring.keep_answer(attempt.id(), &[&code, outcome.unwrap_or(&[])]);
        }
        // The shadow lacks some calls, such as `trim`. The next server makes those.
        must_wait || matches!(outcome, Err(Errno::EOPNOTSUPP | Errno::ENOSYS))
    }
}
