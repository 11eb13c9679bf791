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
    connection: Mutex<Connection>,
    key: Key,
    is_down: AtomicBool,
    /// Without a heartbeat nothing would notice the server's return, so the server is never marked
    /// as down.
    has_heartbeat: bool,
    connections: AtomicU64,
    pub invalidate: Arc<dyn Invalidate>,
}

struct Connection {
    session: Session,
    channel: Option<Channel>,
    /// When the connection was last used, or `None` if a heartbeat is due at once.
    quiet_since: Option<Instant>,
    /// Why the last request got no answer.
    last_error: Option<Errno>,
}

/// Connects, and begins or resumes a session.
#[inline(never)]
pub fn connect(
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
            connection: Mutex::new(Connection {
                session,
                channel,
                quiet_since: None,
                last_error: None,
            }),
        }
    }

    pub fn session(&self) -> Session {
        self.connection.lock().session
    }

    /// Makes a call on the server. After `EIO`, the call may or may not have taken effect.
    pub fn call(&self, cx: &Context, op: Op) -> Result<Reply> {
        let check_up = || if self.is_down.load(Relaxed) { Err(Errno::EIO) } else { Ok(()) };
        check_up()?;
        let mut connection = self.connection.lock();
        check_up()?;
        self.request(&mut connection, cx, Some(op))
    }

    /// Sends a heartbeat if the link has been idle, which keeps the session alive and fetches
    /// removals. Returns the time until the next is due.
    pub fn heartbeat(&self) -> Duration {
        let Some(mut connection) = self.connection.try_lock() else { return HEARTBEAT };
        if connection.quiet_since.is_none_or(|since| since.elapsed() >= HEARTBEAT) {
            // `request` logs a failure, and nobody needs the result.
            let _ = self.request(&mut connection, &Context::current(Caller::default()), None);
        }
        connection
            .quiet_since
            .map_or(Duration::ZERO, |since| HEARTBEAT.saturating_sub(since.elapsed()))
    }

    pub fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        report("connections", self.connections.load(Relaxed));
        report("server_down", self.is_down.load(Relaxed).into());
    }

    fn request(&self, connection: &mut Connection, cx: &Context, op: Option<Op>) -> Result<Reply> {
        connection.session.last_number += 1;
        let (number, caller, now) = (connection.session.last_number, cx.caller(), cx.now());
        let frame = wire::frame(&Request { number, caller, now, op })?;
        let mut outcome = self.exchange(connection, &frame);
        if outcome.as_ref().is_err_and(|&errno| errno != Errno::ETIMEDOUT) {
            outcome = self.exchange(connection, &frame);
        }
        connection.quiet_since = Some(Instant::now());
        self.note_outcome(connection, outcome.as_ref().err().copied());

        let Answer { result, removals } = outcome.map_err(|_| Errno::EIO)?;
        if removals.len() >= wire::MAX_ITEMS {
            connection.quiet_since = None;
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
    fn exchange(&self, connection: &mut Connection, frame: &[u8]) -> Result<Answer> {
        let Session { server, id, timeout, .. } = connection.session;
        let timeout = if self.is_down.load(Relaxed) { timeout.min(PROBE) } else { timeout };
        let mut channel = match connection.channel.take() {
            Some(channel) => channel,
            None => {
                let (channel, ..) = connect(&server, &self.key, &Hello::Resume(id), timeout)?;
                self.connections.fetch_add(1, Relaxed);
                channel
            }
        };
        set_timeouts(channel.stream(), timeout)?;
        channel.send(frame)?;
        let answer = Answer::decode(&channel.receive()?)?;
        connection.channel = Some(channel);
        Ok(answer)
    }

    #[inline(never)]
    fn note_outcome(&self, connection: &mut Connection, last_error: Option<Errno>) {
        if core::mem::replace(&mut connection.last_error, last_error) == last_error {
            return;
        }
        self.is_down.store(last_error.is_some() && self.has_heartbeat, Relaxed);
        let server = connection.session.server;
        match last_error {
            None => log::info!("{server} answers again"),
            Some(Errno::ESTALE) => {
                log::error!("{server} has lost this mount's session; mount anew")
            }
            Some(KEY_REJECTED) => log::error!("{server} has another key by now; mount anew"),
            Some(errno) => log::error!("no answer from {server}: {errno}; calls fail meanwhile"),
        }
    }
}
