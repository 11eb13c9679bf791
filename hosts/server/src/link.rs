//! What a supervisor and its servers say to each other, over a Unix socket.
//!
//! The two may be of different releases. So a server begins with [`INTERFACE`] as four bytes, and
//! any change to a message, to its descriptors or to the layout of the pages or the op log needs a new number.
//! A new message at the end does not, if only file systems that are new as well get it.
//!
//! A message is its length in four bytes, which carry the descriptors, and then its postcard form.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use wappa::{Config, Options, host::Ledger};
use wappa_fuse::Settings;
use wappa_oplog::Held;

const INTERFACE: u32 = 1;
pub const DIED: &str = "it has died";
const MAX_DESCRIPTORS: usize = 8;
/// The limit for transferring one message. The sender has all of it ready, and the receiver is waiting.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// How many bytes are searched at once for the start of a message.
const SEARCH_BYTES: usize = 64 << 10;

/// What a server must know of the mount.
#[derive(Clone, Serialize, Deserialize)]
pub struct MountSpec {
    pub source: ByteBuf,
    pub options: Options,
    /// See [`wappa::Mount::key`].
    pub key: ByteBuf,
    pub read_only: bool,
    pub cache_bytes: Option<u64>,
    /// Whether a death is followed by a recovery. In `Start` this says only that the options allow one.
    pub is_recoverable: bool,
    /// Whether there is a trace.
    pub is_recorded: bool,
    /// The settings of the direct host, if the mount uses it.
    pub direct: Option<wappa_direct::Setup>,
}

impl MountSpec {
    /// Without the options that the first release lacks, and would refuse when it recovers.
    pub fn for_first_release(mut self) -> MountSpec {
        let known =
            self.options.iter().filter(|&it| it.0 != "discard" && !Options::is_customary(it));
        let word = |(name, value): (&str, &str)| {
            if value.is_empty() { name.into() } else { format!("{name}={value}") }
        };
        self.options = Options::new(Vec::from_iter(known.map(word)).join(","));
        self
    }
}

/// What is known once the kernel has mounted the volume.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mounted {
    pub settings: Settings,
    /// `MAJOR:MINOR`.
    pub number: String,
}

/// A paused server's state. The descriptors that come with it hold the file system's pages.
#[derive(Serialize, Deserialize)]
pub struct PausedState {
    pub state: ByteBuf,
    pub ledger: Ledger,
    /// When the pause began, by the monotonic clock.
    pub paused_at_ns: u64,
}

/// What a dead server's successor is to do.
#[derive(Serialize, Deserialize)]
pub struct RecoveryPlan {
    /// Whether to run the shadow, and only until the old requests are served.
    pub is_shadow: bool,
    /// Whether to put the calls into the report.
    pub reports_calls: bool,
    /// The inodes that the dead server was forgetting.
    pub forgets: Vec<u64>,
    /// Whether the calls may go into the report after the pause.
    #[serde(deserialize_with = "false_if_missing")]
    pub defers_calls: bool,
    /// See [`wappa::Backlog::needs_checkpoint`].
    #[serde(deserialize_with = "false_if_missing")]
    pub needs_checkpoint: bool,
}

/// For a field at the very end of a message, which earlier releases neither send nor look for.
fn false_if_missing<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    Ok(bool::deserialize(from).unwrap_or(false))
}

/// A message from the supervisor. The server answers it unless its description says otherwise.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Start the file system. The descriptors are the op log and then, where they exist, the trace, the
    /// direct listener's two and the image.
    Start(MountSpec),
    /// Begin to serve. The descriptor is the FUSE device.
    Serve(Mounted),
    /// Get ready to take over. The descriptors are the FUSE device and then those of `Start`.
    StandBy(MountSpec, Mounted),
    /// Load the state of a paused server, but change nothing yet.
    TakeOver(PausedState),
    /// The upgrade is final, so begin to serve.
    Accept,
    /// Take over from a dead server. The descriptor is the report, if there is one. The server answers
    /// `Serving` at once, and `Done` when it has served the interrupted requests.
    Recover(RecoveryPlan),

    Status,
    /// Do what shortens the pause of an upgrade, while still serving.
    Prepare,
    /// Pause within this time, and send the state.
    HandOver(Duration),
    /// The upgrade is off. No answer.
    Resume,
    /// A successor serves. No answer.
    Retire,
    /// Unmount. No answer, but [`Reply::Ended`] follows.
    Leave,

    /// For a stateless file system, before the first other order. The descriptors are the records
    /// and the file store. No answer.
    Restarts {
        id: u64,
    },
    /// Likewise. The descriptor is the next backing directory.
    Directory,
}

/// A message from a server.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Refused(String),
    /// For `Start` and `TakeOver`.
    Ready {
        name: String,
        version: String,
        config: Config,
        is_recoverable: bool,
        has_shadow: bool,
    },
    /// For `Serve` and `Accept`, by the monotonic clock.
    Serving {
        since_ns: u64,
    },
    /// Lines of `key=value`, or nothing once the mount has ended.
    Status(Option<String>),
    HandedOver(PausedState),
    /// Sent without an order: the server is about to exit, with this error or none.
    Ended(Option<String>),
    /// Sent without an order: the server has panicked, with this message.
    Panicked(String),
}

/// A message and its descriptors. A reply has the number of the order that it answers, so that a late
/// one can be ignored.
pub struct Received<T> {
    pub number: u64,
    pub message: T,
    pub files: Vec<OwnedFd>,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    socket: Held<UnixStream>,
    #[serde(skip)]
    sending: Mutex<()>,
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Link {
    pub fn to_supervisor(socket: UnixStream) -> Result<Link> {
        (&socket).write_all(&INTERFACE.to_le_bytes())?;
        Link::new(socket)
    }

    pub fn to_server(socket: UnixStream) -> Result<Link> {
        let (link, mut interface) = (Link::new(socket)?, [0; 4]);
        let greeted = (&*link.socket).read_exact(&mut interface);
        greeted.map_err(|_| anyhow!("it is not a Wappa server program, or cannot start"))?;
        ensure!(
            u32::from_le_bytes(interface) == INTERFACE,
            "it was built for another interface than this mount's, which is {INTERFACE}; mount it anew"
        );
        Ok(link)
    }

    fn new(socket: UnixStream) -> Result<Link> {
        socket.set_read_timeout(Some(TRANSFER_TIMEOUT))?;
        socket.set_write_timeout(Some(TRANSFER_TIMEOUT))?;
        Ok(Link { socket: socket.into(), sending: Mutex::default() })
    }

    pub fn send(&self, number: u64, message: &impl Serialize, files: &[BorrowedFd]) -> Result<()> {
        let mut bytes = postcard::to_extend(&(number, message), vec![0; 4])?;
        let len = u32::try_from(bytes.len() - 4).context("the state is larger than 4 GiB")?;
        bytes[..4].copy_from_slice(&len.to_le_bytes());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut passed = SendAncillaryBuffer::new(&mut space);
        ensure!(files.is_empty() || passed.push(SendAncillaryMessage::ScmRights(files)));

        let _whole = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(
                &self.socket,
                &[IoSlice::new(&bytes)],
                &mut passed,
                SendFlags::NOSIGNAL,
            )
        })?;
        Ok((&*self.socket).write_all(&bytes[sent..])?)
    }

    /// Waits until the other side is gone, however long that takes.
    pub fn await_end(&self) {
        let is_early = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        while io::copy(&mut &*self.socket, &mut io::sink()).is_err_and(is_early) {}
    }

    /// Discards what comes before the message with this number, and returns whether that message has
    /// come in time. It must be short, and its number must be too random to occur in other messages.
    pub fn skip_to(&self, number: u64, timeout: Duration) -> Result<bool> {
        let (started, pattern) = (Instant::now(), postcard::to_extend(&number, Vec::new())?);
        let (mut buffer, head_bytes) = (vec![0; SEARCH_BYTES], size_of::<u32>() + pattern.len());
        while readable([self.as_fd()], Some(timeout.saturating_sub(started.elapsed())))? == [true] {
            let peeked = rustix::net::recv(&self.socket, &mut buffer[..], RecvFlags::PEEK);
            let len = peeked.ok().map(|it| it.0).filter(|&len| len > 0).context(DIED)?;
            let found = buffer[..len].windows(head_bytes).position(|it| it.ends_with(&pattern));
            // A short message arrives whole, so only the end of the buffer can cut it.
            let skipped = found.unwrap_or(if len == SEARCH_BYTES { len - head_bytes } else { len });
            (&*self.socket).read_exact(&mut buffer[..skipped]).context(DIED)?;
            if found.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The next message, or `None` if none begins in time. It fails once the other side is gone.
    pub fn receive<T: DeserializeOwned>(
        &self,
        timeout: Option<Duration>,
    ) -> Result<Option<Received<T>>> {
        if readable([self.as_fd()], timeout)? != [true] {
            return Ok(None);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let (mut passed, mut len) = (RecvAncillaryBuffer::new(&mut space), [0; 4]);
        // One call takes a short message whole, so the next supervisor never finds half of one.
        let peeked = rustix::net::recv(&self.socket, &mut len, RecvFlags::PEEK);
        ensure!(peeked.is_ok_and(|(bytes, _)| bytes == len.len()), DIED);
        let mut bytes = vec![0; len.len() + u32::from_le_bytes(len) as usize];
        let (parts, flags) = (&mut [IoSliceMut::new(&mut bytes)], RecvFlags::CMSG_CLOEXEC);
        let received = rustix::net::recvmsg(&self.socket, parts, &mut passed, flags);
        let received = received.map_err(|_| anyhow!(DIED))?.bytes;
        let mut files = Vec::new();
        for message in passed.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                files.extend(descriptors);
            }
        }
        (&*self.socket).read_exact(&mut bytes[received..]).context(DIED)?;
        let (number, message) =
            postcard::from_bytes(&bytes[len.len()..]).context("it talks nonsense")?;
        Ok(Some(Received { number, message, files }))
    }
}

pub fn monotonic_ns() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_nanos() as u64
}

/// Waits until any of the descriptors can be read, and tells which.
pub fn readable<const N: usize>(
    files: [BorrowedFd; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut watched = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
    Ok(watched.map(|file| !file.revents().is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_a_message_is_skipped_however_long_its_sender_stalls() {
        const NUMBER: u64 = 0x7a31_9c55_e0d4_862b;
        // The wanted message begins before, at and after the end of the search's buffer.
        for rest in (SEARCH_BYTES - 20..SEARCH_BYTES + 2).chain([0, 1]) {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let (ours, theirs) = (Link::new(ours).unwrap(), Link::new(theirs).unwrap());
            (&*theirs.socket).write_all(&[0xff; 1000]).unwrap();
            assert!(!ours.skip_to(NUMBER, Duration::ZERO).unwrap());
            (&*theirs.socket).write_all(&vec![0xff; rest]).unwrap();
            theirs.send(NUMBER, &Reply::Done, &[]).unwrap();
            assert!(ours.skip_to(NUMBER, Duration::ZERO).unwrap());
            let received = ours.receive(None).unwrap();
            assert!(matches!(
                received,
                Some(Received { number: NUMBER, message: Reply::Done, .. })
            ));
            drop(theirs);
            assert!(ours.skip_to(NUMBER, Duration::ZERO).is_err());
        }
    }

    #[test]
    fn the_first_release_gets_only_the_options_that_it_knows() {
        let spec = MountSpec {
            source: ByteBuf::new(),
            options: Options::new("discard,commit=3,nodiscard,errors=remount-ro,norecovery"),
            key: ByteBuf::new(),
            read_only: false,
            cache_bytes: None,
            is_recoverable: true,
            is_recorded: false,
            direct: None,
        };
        assert_eq!(spec.for_first_release().options, Options::new("commit=3,norecovery"));
    }
}
