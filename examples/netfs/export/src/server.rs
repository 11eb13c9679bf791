//! Connections, each on a thread of its own, and the sessions that they lead to.
//!
//! A session outlives its connections. It ends when its client unmounts, or has not been heard from
//! for the length of the lease. Its calls run one at a time, in the order of their numbers.
//!
//! Locks are taken in this order: a session, the table of sessions, the export's.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use netfs::wire::{self, Answer, Hello, Request, SessionId, Verdict};
use wappa::net::{Shutdown, TcpListener, TcpStream};
use wappa::op::{Message, Op, Reply};
use wappa::{Context, Declaration, Errno, Failure, Mount, Result, log, sync::Mutex};

use crate::export::{Export, own_context};

const MAX_SESSIONS: usize = 64;
const MAX_CONNECTIONS: usize = 256;
/// How often it looks for leases that have run out, and for the order to stop.
const TICK: Duration = Duration::from_millis(200);

/// A running file system, for netfs clients to use.
pub struct Server {
    export: Export,
    sessions: Mutex<HashMap<SessionId, Arc<Mutex<Session>>>>,
    lease: Duration,
}

struct Session {
    id: SessionId,
    heard: Instant,
    last_number: u64,
    /// The frame that answered that request.
    last_answer: Option<Arc<Vec<u8>>>,
    is_over: bool,
}

impl Server {
    /// Starts the file system. A client that is silent for `lease` loses its open files and its
    /// mount. An idle one speaks every second.
    pub fn new(
        declaration: &Declaration,
        mount: &Mount,
        lease: Duration,
    ) -> Result<Server, Failure> {
        Ok(Server { export: Export::new(declaration, mount)?, sessions: Mutex::default(), lease })
    }

    /// Serves whoever comes to `listener` until `stop` is set, and then unmounts the file system.
    pub fn run(self, listener: &TcpListener, stop: &AtomicBool) -> Result<()> {
        thread::scope(|scope| {
            let mut connections: Vec<Weak<TcpStream>> = Vec::new();
            while !stop.load(Relaxed) {
                self.end_sessions(self.lease);
                let accepted = listener.accept_timeout(TICK);
                connections.retain(|connection| connection.strong_count() > 0);
                match accepted {
                    Ok((stream, _)) if connections.len() < MAX_CONNECTIONS => {
                        let (server, stream) = (&self, Arc::new(stream));
                        connections.push(Arc::downgrade(&stream));
                        // Whatever goes wrong closes the connection, which the client will notice.
                        let attend = move || _ = server.attend(&stream);
                        drop(thread::Builder::new().spawn_scoped(scope, attend));
                    }
                    Ok(_) | Err(Errno::ETIMEDOUT) => {}
                    Err(errno) => {
                        log::warn!("cannot accept a connection: {errno}");
                        thread::sleep(TICK);
                    }
                }
            }
            for stream in connections.iter().filter_map(Weak::upgrade) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        });
        self.end_sessions(Duration::ZERO);
        self.export.unmount()
    }

    fn attend(&self, stream: &TcpStream) -> Result<()> {
        stream.set_read_timeout(Some(self.lease))?;
        stream.set_write_timeout(Some(self.lease))?;
        wire::greet(stream)?;
        let (id, session) = match self.admit(&Hello::decode(&wire::receive(stream)?)?) {
            Ok(admitted) => admitted,
            Err(errno) => return stream.write_all(&wire::frame(&Verdict::Refused(errno))?),
        };
        stream.write_all(&wire::frame(&Verdict::Welcome(id, self.export.config))?)?;
        loop {
            let bytes = wire::receive(stream)?;
            let answer = self.answer(&mut session.lock(), &Request::decode(&bytes)?)?;
            stream.write_all(&answer)?;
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
        // An old request has lain in a connection that its client has given up.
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
            let removals = self.export.holdings.lock().take_removals(session.id);
            let frame = wire::frame(&Answer { result, removals })
                .or_else(|errno| wire::frame(&Answer { result: Err(errno), removals: vec![] }))?;
            session.last_answer = Some(frame.into());
        }
        session.heard = Instant::now();
        session.last_answer.clone().ok_or(Errno::EPROTO)
    }

    /// Ends the sessions that have been silent for so long. One that is locked is in a call.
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
