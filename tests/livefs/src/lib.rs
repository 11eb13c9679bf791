//! Files whose size is said to be zero, for `tests/suites/live.sh`.
//!
//! ```text
//! handle   reads as the number of the open file, and a few sorted words
//! gate     a write opens it, and then `poll` finds it readable
//! slow     reads and writes wait until the gate is open
//! waits    how many such waits there are
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::{format, sync::Arc, vec, vec::Vec};
use core::future::poll_fn;
use core::ops::ControlFlow;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::task::{Poll, Waker};

use wappa::sync::Mutex;
use wappa::{
    Attr, Caching, Config, Context, Declaration, DirEntry, Errno, Failure, Features, FileSystem,
    FileType, Handle, Ino, Invalidate, Mode, Mount, Name, OpenFlags, Ready, Result, SetAttr, path,
};

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration = Declaration::new::<LiveFs>("livefs", "1").stateless();

const HANDLE: Ino = Ino(2);
const GATE: Ino = Ino(3);
const SLOW: Ino = Ino(4);
const WAITS: Ino = Ino(5);
const FILES: [(&str, Ino); 4] =
    [("handle", HANDLE), ("gate", GATE), ("slow", SLOW), ("waits", WAITS)];

struct LiveFs {
    last_handle: AtomicU64,
    /// Each wait holds a reference.
    gate: Arc<Mutex<Gate>>,
    invalidate: Arc<dyn Invalidate>,
}

#[derive(Default)]
struct Gate {
    is_open: bool,
    wakers: Vec<Waker>,
}

impl LiveFs {
    fn pass_gate(&self, cx: &Context) -> Result<()> {
        let gate = self.gate.clone();
        let opened = poll_fn(move |task| {
            let mut gate = gate.lock();
            gate.wakers.push(task.waker().clone());
            if gate.is_open { Poll::Ready(Ok(())) } else { Poll::Pending }
        });
        cx.wait((), opened)
    }
}

impl FileSystem for LiveFs {
    fn init(_: &Context, mount: &Mount) -> Result<Self, Failure> {
        let (gate, invalidate) = (Arc::default(), mount.invalidate.clone());
        Ok(LiveFs { last_handle: 0.into(), gate, invalidate })
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        config.features |= Features::OPEN_FILES;
        config
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        let file_type = if ino == Ino::ROOT { FileType::Directory } else { FileType::Regular };
        Ok(Attr::new(ino, Mode::new(file_type, 0o755)))
    }

    fn setattr(&self, cx: &Context, ino: Ino, _: &SetAttr) -> Result<Attr> {
        self.getattr(cx, ino)
    }

    fn lookup(&self, cx: &Context, _: Ino, name: Name) -> Result<Attr> {
        let found = FILES.iter().find(|file| file.0.as_bytes() == name.as_bytes());
        self.getattr(cx, found.ok_or(Errno::ENOENT)?.1)
    }

    fn readdir(
        &self,
        _: &Context,
        _: Ino,
        _: Handle,
        _: u64,
        _: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        Ok(())
    }

    fn open(&self, _: &Context, _: Ino, _: OpenFlags) -> Result<Handle> {
        Ok(Handle(self.last_handle.fetch_add(1, Relaxed) + 1))
    }

    fn caching(&self, _: &Context, ino: Ino, _: Handle) -> Result<Caching> {
        Ok(if ino == WAITS { Caching::Nonseekable } else { Caching::Uncached })
    }

    fn poll(&self, _: &Context, _: Ino, _: Handle) -> Result<Ready> {
        Ok(if self.gate.lock().is_open { Ready::READ } else { Ready::empty() })
    }

    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let text = match ino {
            HANDLE => {
                // The kernel's builder has to accept this.
                let mut words = core::hint::black_box(vec!["c", "a", "b"]);
                words.sort();
                format!("{} {}\n", cx.handle().ok_or(Errno::EBADF)?.0, words.concat())
            }
            WAITS => format!("{}\n", Arc::strong_count(&self.gate) - 1),
            _ => self.pass_gate(cx).map(|()| "passed\n".into())?,
        };
        Ok(path::read_from(text.as_bytes(), offset, buffer))
    }

    fn write(&self, cx: &Context, ino: Ino, _: u64, _: &[u8]) -> Result<()> {
        if ino != GATE {
            return self.pass_gate(cx);
        }
        let Gate { wakers, .. } =
            core::mem::replace(&mut *self.gate.lock(), Gate { is_open: true, wakers: Vec::new() });
        wakers.into_iter().for_each(Waker::wake);
        self.invalidate.readiness(GATE);
        Ok(())
    }
}
