//! The server: connections, each on its own thread, and the sessions that they belong to.
//!
//! A session outlives its connections. It ends when its client unmounts, or has been silent for the
//! length of the lease. Its calls run one at a time, in the order of their numbers.
//!
//! Lock order: a session, then the table of sessions, then the export's locks.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use netfs::channel::{Channel, KEY_REJECTED, Key, OLD_VERSION};
use netfs::wire::{self, Answer, Hello, Request, SessionId, Verdict};
use wappa::net::TcpListener;
use wappa::op::{Message, Op, Reply};
use wappa::{Context, Declaration, Errno, Failure, Mount, Result, log, sync::Mutex};

use crate::connections::{Connection, Connections};
use crate::export::{Export, own_context};

const MAX_SESSIONS: usize = 64;
/// Anyone can cause a refusal, so at most one is logged in this interval.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);
/// How often the server checks for expired leases and for the stop flag.
const TICK: Duration = Duration::from_millis(200);

/// A running file system, for netfs clients to use.
pub struct Server {
    export: Export,
    sessions: Mutex<HashMap<SessionId, Arc<Mutex<Session>>>>,
    key: Key,
    lease: Duration,
    last_refusal_log: Mutex<Option<Instant>>,
}

struct Session {
    id: SessionId,
    heard: Instant,
    last_number: u64,
    /// The answer to request `last_number`, which is sent again if the client repeats the request.
    last_answer: Option<Arc<Vec<u8>>>,
    is_over: bool,
}

impl Server {
    /// Starts the file system, for clients that have `key`. A client that is silent for `lease`
    /// loses its session and its open files. An idle client sends a heartbeat every second.
    pub fn new(
        declaration: &Declaration,
        mount: &Mount,
        key: Key,
        lease: Duration,
    ) -> Result<Server, Failure> {
        let (export, sessions) = (Export::new(declaration, mount)?, Mutex::default());
        Ok(Server { export, sessions, key, lease, last_refusal_log: Mutex::default() })
    }

    /// Serves whoever comes to `listener` until `stop` is set, and then unmounts the file system.
    pub fn run(self, listener: &TcpListener, stop: &AtomicBool) -> Result<()> {
        thread::scope(|scope| {
            let mut connections = Connections::new(scope);
            while !stop.load(Relaxed) {
                self.end_sessions(self.lease);
                let accepted = listener.accept_timeout(TICK);
                connections.reap();
                match accepted {
                    // Whatever goes wrong closes the connection, which the client will notice.
                    Ok((stream, peer)) => connections.add(stream, peer, |it| _ = self.serve(it)),
                    Err(Errno::ETIMEDOUT) => {}
                    Err(errno) => {
                        log::warn!("cannot accept a connection: {errno}");
                        thread::sleep(TICK);
                    }
                }
            }
            connections.close_all();
        });
        self.end_sessions(Duration::ZERO);
        self.export.unmount()
    }

    fn serve(&self, connection: &Connection) -> Result<()> {
        let (mut channel, hello) = self.authenticate(connection)?;
        let (id, session) = match self.admit(&Hello::decode(&hello)?) {
            Ok(admitted) => admitted,
            Err(errno) => return channel.send(&wire::frame(&Verdict::Refused(errno))?),
        };
        channel.send(&wire::frame(&Verdict::Welcome(id, self.export.config))?)?;
        loop {
            let bytes = channel.receive()?;
            let answer = self.answer(&mut session.lock(), &Request::decode(&bytes)?)?;
            channel.send(&answer)?;
        }
    }

    /// Makes the handshake, and returns the channel with its first frame. Only that frame proves
    /// that the client has the key, since a handshake can be replayed.
    fn authenticate(&self, connection: &Connection) -> Result<(Channel, Vec<u8>)> {
        let stream = connection.stream.clone();
        stream.set_read_timeout(Some(self.lease))?;
        stream.set_write_timeout(Some(self.lease))?;
        let mut channel = Channel::respond(stream, &self.key)
            .inspect_err(|&errno| self.log_refusal(connection, errno))?;
        connection.mark_handshake_done()?;
        let hello = channel.receive()?;
        connection.mark_authenticated().map(|()| (channel, hello))
    }

    fn log_refusal(&self, connection: &Connection, errno: Errno) {
        let reason = match errno {
            KEY_REJECTED => "it has another key",
            OLD_VERSION => "it is an old client, which has no key; upgrade it",
            _ => return,
        };
        // If another thread has closed the connection, it is waiting for this one to end. Writing
        // the log can block, so skip it then.
        if connection.close().is_err() {
            return;
        }
        let mut last = self.last_refusal_log.lock();
        if last.is_none_or(|last| last.elapsed() >= REFUSAL_LOG_INTERVAL) {
            *last = Some(Instant::now());
            drop(last);
            log::warn!("refused {}: {reason}", connection.peer);
        }
    }

    fn admit(&self, hello: &Hello) -> Result<(SessionId, Arc<Mutex<Session>>)> {
        let mut sessions = self.sessions.lock();
        match *hello {
            Hello::Resume(id) => Ok((id, sessions.get(&id).ok_or(Errno::ESTALE)?.clone())),
            Hello::Begin { read_only: false } if self.export.read_only => Err(Errno::EROFS),
            Hello::Begin { .. } if sessions.len() >= MAX_SESSIONS => Err(Errno::EBUSY),
            Hello::Begin { .. } => {
                let [high, low] = [(); 2].map(|()| u128::from(own_context().random()));
                let (id, heard) = (SessionId(high << 64 | low), Instant::now());
                let new = Session { id, heard, last_number: 0, last_answer: None, is_over: false };
                Ok((id, sessions.entry(id).or_insert(Arc::new(new.into())).clone()))
            }
        }
    }

    fn answer(&self, session: &mut Session, request: &Request) -> Result<Arc<Vec<u8>>> {
        // An older request was delayed in a connection that its client has since given up.
        if session.is_over || request.number < session.last_number {
            return Err(Errno::ESTALE);
        }
        if request.number > session.last_number {
            (session.last_number, session.last_answer) = (request.number, None);
            let cx = &Context::new(request.caller, request.now);
            let result = match &request.op {
                None => Ok(Reply::Done(())),
                Some(Op::Destroy) => {
                    self.end(session);
                    Ok(Reply::Done(()))
                }
                Some(op) => self.export.call(session.id, cx, op),
            };
            let removals = self.export.references.lock().take_removals(session.id);
            let frame = wire::frame(&Answer { result, removals })
                .or_else(|errno| wire::frame(&Answer { result: Err(errno), removals: vec![] }))?;
            session.last_answer = Some(frame.into());
        }
        session.heard = Instant::now();
        session.last_answer.clone().ok_or(Errno::EPROTO)
    }

    /// Ends the sessions that have been silent for `silence`. A locked session is in a call, and is
    /// skipped.
    fn end_sessions(&self, silence: Duration) {
        let sessions: Vec<_> = self.sessions.lock().values().cloned().collect();
        for mut session in sessions.iter().filter_map(|session| session.try_lock()) {
            if session.heard.elapsed() >= silence {
                self.end(&mut session);
            }
        }
    }

    fn end(&self, session: &mut Session) {
        session.is_over = true;
        self.sessions.lock().remove(&session.id);
        self.export.release_all(session.id);
    }
}
