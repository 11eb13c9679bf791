//! Telling the kernel to drop what it has cached.
//!
//! The kernel takes its own locks for that, and their holders may be waiting for an answer from us.
//! So the file system's notices queue here, and a thread of their own delivers them.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use wappa::sync::{Condvar, Mutex, MutexGuard};
use wappa::{Ino, Invalidate, Name};
use wappa_core::DirectTransport;
use zerocopy::IntoBytes;

use crate::abi::{self, InvalEntryOut, InvalInodeOut, StoreOut};
use crate::connection::MAX_DATA_BYTES;
use crate::pollers::Pollers;
use crate::reply;

/// The [`Invalidate`] to give to a file system, and then to its [`Session`](crate::Session).
#[derive(Default)]
pub struct Notifier {
    queue: Mutex<Queue>,
    changed: Condvar,
    isolate: Option<fn(BorrowedFd)>,
    /// Its clients have caches too.
    pub(crate) direct: OnceLock<Arc<dyn DirectTransport>>,
    pub(crate) pollers: OnceLock<Pollers>,
}

#[derive(Default)]
struct Queue {
    /// A set, so that repeating a notice takes no more room.
    notices: BTreeSet<Notice>,
    delivering: bool,
    closed: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Notice {
    /// The kernel writes the inode's dirty pages back before it drops them.
    Inode(Ino),
    /// Only the attributes. This waits for nothing.
    Attributes(Ino),
    Entry(Ino, Vec<u8>),
    /// The file has these bytes at this offset. That waits for nothing unless the file is open.
    Bytes(Ino, u64, Vec<u8>),
    /// The open file with this handle of the kernel's may be ready for more.
    Poll(u64),
}

impl Notice {
    /// Returns when the kernel has acted on it.
    pub fn deliver(&self, channel: &OwnedFd) {
        let from_offset = |ino: &Ino, off| {
            (
                abi::FUSE_NOTIFY_INVAL_INODE,
                InvalInodeOut { ino: ino.0, off, len: 0 }.as_bytes().to_vec(),
            )
        };
        let (code, body) = match self {
            Notice::Inode(ino) => from_offset(ino, 0),
            Notice::Attributes(ino) => from_offset(ino, -1),
            &Notice::Bytes(Ino(nodeid), offset, ref bytes) => {
                let store = StoreOut { nodeid, offset, size: bytes.len() as u32, _pad: 0 };
                (abi::FUSE_NOTIFY_STORE, [store.as_bytes(), bytes].concat())
            }
            Notice::Poll(handle) => (abi::FUSE_NOTIFY_POLL, handle.as_bytes().to_vec()),
            Notice::Entry(dir, name) => {
                let entry = InvalEntryOut { parent: dir.0, namelen: name.len() as u32, _flags: 0 };
                (abi::FUSE_NOTIFY_INVAL_ENTRY, [entry.as_bytes(), name, b"\0"].concat())
            }
        };
        match reply::send(channel, 0, code.cast_signed(), &body) {
            // The kernel had nothing cached, or no longer has the mount.
            Ok(()) | Err(Errno::NOENT | Errno::NODEV) => {}
            Err(error) => log::debug!("the kernel refused an invalidation: {error}"),
        }
    }
}

impl Notifier {
    /// Each thread that is going to wait for the kernel calls `isolate` first, with the only
    /// descriptor that it uses from then on.
    pub fn isolated_by(isolate: fn(BorrowedFd)) -> Notifier {
        Notifier { isolate: Some(isolate), ..Notifier::default() }
    }

    /// Delivers notices past the queue, and waits for that.
    pub(crate) fn deliver_now(&self, notices: &[Notice], channel: &OwnedFd) {
        let deliver = || notices.iter().for_each(|notice| notice.deliver(channel));
        thread::scope(|scope| {
            let apart = move || {
                self.isolate.iter().for_each(|isolate| isolate(channel.as_fd()));
                deliver();
            };
            if thread::Builder::new().name("notify".into()).spawn_scoped(scope, apart).is_err() {
                deliver();
            }
        });
    }

    /// Delivers notices until `close`, on a thread that does nothing else.
    pub(crate) fn run(&self, channel: &OwnedFd) {
        self.isolate.iter().for_each(|isolate| isolate(channel.as_fd()));
        let mut queue = self.queue.lock();
        while !queue.closed {
            if queue.notices.is_empty() {
                self.changed.wait(&mut queue);
                continue;
            }
            let batch = std::mem::take(&mut queue.notices);
            queue.delivering = true;
            MutexGuard::unlocked(&mut queue, || batch.iter().for_each(|it| it.deliver(channel)));
            queue.delivering = false;
            self.changed.notify_all();
        }
    }

    /// Waits until all has been delivered.
    pub(crate) fn finish(&self) {
        let mut queue = self.queue.lock();
        while !queue.closed && (queue.delivering || !queue.notices.is_empty()) {
            self.changed.wait(&mut queue);
        }
    }

    /// Posts a notice that the kernel may not act on until the present request is answered, and
    /// waits a moment for it.
    pub(crate) fn try_deliver(&self, notice: Notice) {
        const PATIENCE: Duration = Duration::from_millis(10);
        self.post(notice);
        let (started, mut queue) = (Instant::now(), self.queue.lock());
        while (queue.delivering || !queue.notices.is_empty())
            && let Some(rest) = PATIENCE.checked_sub(started.elapsed())
        {
            self.changed.wait_for(&mut queue, rest);
        }
    }

    /// Waits for the deliveries under way, which need requests to be answered meanwhile.
    pub(crate) fn close(&self) {
        let mut queue = self.queue.lock();
        queue.closed = true;
        self.changed.notify_all();
        while queue.delivering {
            self.changed.wait(&mut queue);
        }
    }

    /// Has every program that waits in `poll` ask again, since a dead server may have owed it that.
    pub(crate) fn wake_all_pollers(&self) {
        self.wake_pollers(None);
    }

    fn wake_pollers(&self, ino: Option<Ino>) {
        let handles = self.pollers.get().into_iter().flat_map(|pollers| pollers.handles(ino));
        handles.for_each(|handle| self.post(Notice::Poll(handle)));
    }

    pub(crate) fn post(&self, notice: Notice) {
        let mut queue = self.queue.lock();
        // The queue is not in order, so bytes that were offered earlier would outlast this.
        if let Notice::Inode(ino) = notice {
            let offered =
                Notice::Bytes(ino, 0, Vec::new())..Notice::Bytes(ino, u64::MAX, Vec::new());
            queue.notices.extract_if(offered, |_| true).for_each(drop);
        }
        queue.notices.insert(notice);
        self.changed.notify_all();
    }
}

impl Invalidate for Notifier {
    fn inode(&self, ino: Ino) {
        self.direct.get().iter().for_each(|direct| direct.invalidate(Some(ino)));
        self.post(Notice::Inode(ino));
    }

    fn entry(&self, dir: Ino, name: Name) {
        self.direct.get().iter().for_each(|direct| direct.invalidate(None));
        self.post(Notice::Entry(dir, name.as_bytes().to_vec()));
    }

    fn readiness(&self, ino: Ino) {
        self.wake_pollers(Some(ino));
    }

    fn fill(&self, ino: Ino, offset: u64, data: &[u8]) {
        for (part, at) in data.chunks(MAX_DATA_BYTES).zip((offset..).step_by(MAX_DATA_BYTES)) {
            self.post(Notice::Bytes(ino, at, part.into()));
        }
    }
}
