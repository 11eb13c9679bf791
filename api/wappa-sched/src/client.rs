//! The application's side of hints and notices.

use core::marker::PhantomData;
use core::time::Duration;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::{format, string::String};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use crate::Scheduler;
use crate::host::Message;

const DEVICE: &str = "/dev/wappa-hints";

/// The first byte of a request. `sched/host/module/hints.c` reads them.
#[derive(Clone, Copy)]
enum Request {
    Greet,
    Send,
    Queue,
}

/// A thread, by its id in the caller's pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Thread(pub u32);

impl Thread {
    /// The calling thread.
    pub fn current() -> Thread {
        Thread(rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs())
    }
}

/// A connection to the running policy `S`, which lasts through upgrades. It needs no privilege.
///
/// Its descriptor is readable while a notice waits. A child process must make its own.
pub struct Client<S> {
    device: File,
    policy: PhantomData<fn(S)>,
}

impl<S: Scheduler> Client<S> {
    /// Connects, or fails with [`ErrorKind::NotConnected`] if `S` is not running.
    pub fn connect() -> io::Result<Client<S>> {
        let device = File::options().read(true).write(true).open(DEVICE).map_err(Self::explain)?;
        let client = Client { device, policy: PhantomData };
        let mut name = Message::default();
        let len = S::NAME.len().min(Message::CAPACITY);
        name.bytes[..len].copy_from_slice(&S::NAME.as_bytes()[..len]);
        name.len = len as u8;
        client.request(Request::Greet, Thread(0), Some(name)).map(|()| client)
    }

    /// Sends a hint about one of this process's threads, and waits until the policy has handled it.
    /// Hints that were queued earlier are handled first.
    pub fn send(&self, about: Thread, hint: &S::Hint) -> io::Result<()> {
        self.request(Request::Send, about, Message::encode(hint))
    }

    /// Queues a hint, which the policy handles within a few ticks. The caller does not learn
    /// whether it was accepted.
    pub fn queue(&self, about: Thread, hint: &S::Hint) -> io::Result<()> {
        self.request(Request::Queue, about, Message::encode(hint))
    }

    /// Takes the oldest notice, waiting for at most `patience`, or for ever if that is `None`.
    pub fn receive(&self, patience: Option<Duration>) -> io::Result<Option<S::Notice>> {
        let patience = patience.and_then(|it| Timespec::try_from(it).ok());
        let mut bytes = [0; size_of::<Message>()];
        // A read never blocks, since another thread may take the notice between the poll and the
        // read.
        while (&self.device).read(&mut bytes).map_err(Self::explain)? == 0 {
            let mut readable = [PollFd::new(&self.device, PollFlags::IN)];
            if retry_on_intr(|| poll(&mut readable, patience.as_ref()))? == 0 {
                return Ok(None);
            }
        }
        let [len, bytes @ ..] = bytes;
        let unknown = || io::Error::new(ErrorKind::InvalidData, "the notice is of an unknown kind");
        Message { len, bytes }.decode().map(Some).ok_or_else(unknown)
    }

    fn request(&self, request: Request, about: Thread, message: Option<Message>) -> io::Result<()> {
        let too_long = || io::Error::new(ErrorKind::InvalidInput, "the hint is too long");
        let Message { len, bytes } = message.ok_or_else(too_long)?;
        let [a, b, c, d] = about.0.to_ne_bytes();
        let whole = [&[request as u8, 0, 0, 0, a, b, c, d, len][..], &bytes].concat();
        (&self.device).write_all(&whole).map_err(Self::explain)
    }

    fn explain(error: io::Error) -> io::Error {
        let name = S::NAME;
        let why: String = match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NODEV | Errno::NOTCONN) => {
                let why = format!("{name} is not running; use `wappa sched start {name}`");
                return io::Error::new(ErrorKind::NotConnected, why);
            }
            Some(Errno::PERM) => "a process can hint only about its own threads".into(),
            Some(Errno::SRCH) => format!("the thread is not under {name}; use `wappa sched run`"),
            Some(Errno::INVAL) => format!("{name} refuses the hint"),
            _ => return error,
        };
        io::Error::new(error.kind(), why)
    }
}

impl<S> AsFd for Client<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}
