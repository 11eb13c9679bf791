//! The link to the server: one connection, which carries one call at a time.
//!
//! A mount's open files, locks and references belong to its session, not to the connection. So both
//! a broken connection and an upgrade are handled by connecting again. The request in flight is
//! then sent again with the same number, and the server does not run it twice.
//!
//! A call that gets no answer marks the server as down. Further calls then fail at once, instead of
//! each waiting for the timeout, until a heartbeat gets through.

use alloc::sync::Arc;
use core::net::SocketAddr;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use serde::{Deserialize, Serialize};
use wappa::net::TcpStream;
use wappa::op::{Message, Op, Reply};
use wappa::sync::Mutex;
use wappa::{Caller, Config, Context, Errno, Instant, Invalidate, Mount, Name, Result, log};

use crate::channel::{Channel, KEY_REJECTED, Key};
use crate::wire::{self, Answer, Hello, Request, SessionId, Verdict};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The timeout of a heartbeat while the server is down. It is short because an unmount may have to
/// wait for it.
const PROBE: Duration = Duration::from_secs(3);

/// Everything needed to resume a session.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Session {
    pub server: SocketAddr,
    pub id: SessionId,
    pub timeout: Duration,
    pub last_number: u64,
}

pub struct Link {
    line: Mutex<Line>,
    key: Key,
    is_down: AtomicBool,
    /// Without a heartbeat nothing would notice the server's return, so the server is never marked
    /// as down.
    has_heartbeat: bool,
    connections: AtomicU64,
    pub invalidate: Arc<dyn Invalidate>,
}

struct Line {
    session: Session,
    channel: Option<Channel>,
    /// When the connection was last used, or `None` if a heartbeat is due at once.
    quiet_since: Option<Instant>,
    /// Why the last request got no answer.
    trouble: Option<Errno>,
}

/// Connects, and begins or resumes a session.
#[inline(never)]
pub fn dial(
    server: &SocketAddr,
    key: &Key,
    hello: &Hello,
    timeout: Duration,
) -> Result<(Channel, SessionId, Config)> {
    let stream = TcpStream::connect_timeout(server, timeout)?;
    set_timeouts(&stream, timeout)?;
    let mut channel = Channel::initiate(stream.into(), key)?;
    channel.send(&wire::frame(hello)?)?;
    match Verdict::decode(&channel.receive()?)? {
        Verdict::Welcome(id, config) => Ok((channel, id, config)),
        Verdict::Refused(errno) => Err(errno),
    }
}

fn set_timeouts(stream: &TcpStream, timeout: Duration) -> Result<()> {
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))
}

impl Link {
    pub fn new(mount: &Mount, key: Key, session: Session, channel: Option<Channel>) -> Link {
        Link {
            key,
            is_down: AtomicBool::new(false),
            has_heartbeat: mount.background,
            connections: AtomicU64::new(channel.is_some().into()),
            invalidate: mount.invalidate.clone(),
            line: Mutex::new(Line { session, channel, quiet_since: None, trouble: None }),
        }
    }

    pub fn session(&self) -> Session {
        self.line.lock().session
    }

    /// Makes a call on the server. After `EIO`, the call may or may not have taken effect.
    pub fn call(&self, cx: &Context, op: Op) -> Result<Reply> {
        let check_up = || if self.is_down.load(Relaxed) { Err(Errno::EIO) } else { Ok(()) };
        check_up()?;
        let mut line = self.line.lock();
        check_up()?;
        self.request(&mut line, cx, Some(op))
    }

    /// Sends a heartbeat if the link has been idle, which keeps the session alive and fetches
    /// removals. Returns the time until the next is due.
    pub fn beat(&self) -> Duration {
        let Some(mut line) = self.line.try_lock() else { return HEARTBEAT };
        if line.quiet_since.is_none_or(|since| since.elapsed() >= HEARTBEAT) {
            // `request` logs a failure, and nobody needs the result.
            let _ = self.request(&mut line, &Context::current(Caller::default()), None);
        }
        line.quiet_since.map_or(Duration::ZERO, |since| HEARTBEAT.saturating_sub(since.elapsed()))
    }

    pub fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        report("connections", self.connections.load(Relaxed));
        report("server_down", self.is_down.load(Relaxed).into());
    }

    fn request(&self, line: &mut Line, cx: &Context, op: Option<Op>) -> Result<Reply> {
        line.session.last_number += 1;
        let (number, caller, now) = (line.session.last_number, cx.caller(), cx.now());
        let frame = wire::frame(&Request { number, caller, now, op })?;
        let mut outcome = self.exchange(line, &frame);
        if outcome.as_ref().is_err_and(|&errno| errno != Errno::ETIMEDOUT) {
            outcome = self.exchange(line, &frame);
        }
        line.quiet_since = Some(Instant::now());
        self.note_trouble(line, outcome.as_ref().err().copied());

        let Answer { result, removals } = outcome.map_err(|_| Errno::EIO)?;
        if removals.len() >= wire::MAX_ITEMS {
            line.quiet_since = None;
        }
        // Invalidating makes the host forget a deleted file, so that the server can free its space.
        for removal in &removals {
            self.invalidate.inode(removal.ino);
            Name::new(&removal.name).iter().for_each(|&it| self.invalidate.entry(removal.dir, it));
        }
        result
    }

    /// Sends one request and reads its answer, connecting first if necessary. After a failure the
    /// connection is dropped, since a late answer could be mistaken for the next request's.
    #[inline(never)]
    fn exchange(&self, line: &mut Line, frame: &[u8]) -> Result<Answer> {
        let Session { server, id, timeout, .. } = line.session;
        let timeout = if self.is_down.load(Relaxed) { timeout.min(PROBE) } else { timeout };
        let mut channel = match line.channel.take() {
            Some(channel) => channel,
            None => {
                let (channel, ..) = dial(&server, &self.key, &Hello::Resume(id), timeout)?;
                self.connections.fetch_add(1, Relaxed);
                channel
            }
        };
        set_timeouts(channel.stream(), timeout)?;
        channel.send(frame)?;
        let answer = Answer::decode(&channel.receive()?)?;
        line.channel = Some(channel);
        Ok(answer)
    }

    #[inline(never)]
    fn note_trouble(&self, line: &mut Line, trouble: Option<Errno>) {
        if core::mem::replace(&mut line.trouble, trouble) == trouble {
            return;
        }
        self.is_down.store(trouble.is_some() && self.has_heartbeat, Relaxed);
        let server = line.session.server;
        match trouble {
            None => log::info!("{server} answers again"),
            Some(Errno::ESTALE) => {
                log::error!("{server} has lost this mount's session; mount anew")
            }
            Some(KEY_REJECTED) => log::error!("{server} has another key by now; mount anew"),
            Some(errno) => log::error!("no answer from {server}: {errno}; calls fail meanwhile"),
        }
    }
}
