//! The server's connections and their threads.
//!
//! A connection that is not yet authenticated is *pending*. It has a deadline, and does not count
//! against the limit on authenticated connections. When too many are pending, one of them is closed
//! to make room. Refusing the new connection instead would let anyone lock clients out, just by
//! connecting and staying silent.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use wappa::net::{Shutdown, TcpStream};
use wappa::{Errno, Result, sync::Mutex};

const MAX_AUTHENTICATED: usize = 256;
const MAX_PENDING: usize = 256;
/// The deadline for the whole handshake. Sending a byte now and then does not extend it.
const PENDING_TIME: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Accepted,
    HandshakeDone,
    Authenticated,
    Closed,
}

pub struct Connection {
    pub stream: Arc<TcpStream>,
    pub peer: SocketAddr,
    accepted: Instant,
    state: Mutex<State>,
}

impl Connection {
    /// Fails if the connection has been closed meanwhile.
    pub fn mark_handshake_done(&self) -> Result<()> {
        self.advance(State::HandshakeDone)
    }

    /// Fails if the connection has been closed meanwhile. Until this succeeds, the connection's
    /// thread may block only on its socket, since `make_room` may close the socket and join the
    /// thread.
    pub fn mark_authenticated(&self) -> Result<()> {
        self.advance(State::Authenticated)
    }

    /// Ends the connection. Fails if that has been done already.
    pub fn close(&self) -> Result<()> {
        let _ = self.stream.shutdown(Shutdown::Both);
        self.advance(State::Closed)
    }

    fn advance(&self, next: State) -> Result<()> {
        let mut state = self.state.lock();
        if *state == State::Closed {
            return Err(Errno::ECONNRESET);
        }
        *state = next;
        Ok(())
    }

    fn state(&self) -> State {
        *self.state.lock()
    }

    fn is_pending(&self) -> bool {
        matches!(self.state(), State::Accepted | State::HandshakeDone)
    }

    /// Returns whether it was pending.
    fn close_if_pending(&self) -> bool {
        let mut state = self.state.lock();
        let is_pending = matches!(*state, State::Accepted | State::HandshakeDone);
        if is_pending {
            *state = State::Closed;
            let _ = self.stream.shutdown(Shutdown::Both);
        }
        is_pending
    }
}

pub struct Connections<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    open: Vec<(Arc<Connection>, ScopedJoinHandle<'scope, ()>)>,
}

impl<'scope, 'env> Connections<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>) -> Self {
        Connections { scope, open: Vec::new() }
    }

    /// Runs `serve` on a new thread, and closes the connection when it returns.
    pub fn add(
        &mut self,
        stream: TcpStream,
        peer: SocketAddr,
        serve: impl FnOnce(&Connection) + Send + 'scope,
    ) {
        let authenticated = self.open.iter().filter(|(it, _)| it.state() == State::Authenticated);
        if authenticated.count() >= MAX_AUTHENTICATED {
            return;
        }
        if self.pending().count() >= MAX_PENDING {
            self.make_room();
        }
        let (stream, state) = (stream.into(), State::Accepted.into());
        let connection = Arc::new(Connection { stream, peer, accepted: Instant::now(), state });
        let served = connection.clone();
        let thread = thread::Builder::new().spawn_scoped(self.scope, move || {
            serve(&served);
            let _ = served.close();
        });
        self.open.extend(thread.map(|thread| (connection, thread)));
    }

    /// Closes the pending connections that are past their deadline, and drops those whose threads
    /// have ended.
    pub fn reap(&mut self) {
        for (_, late) in self.pending().filter(|(_, it)| it.accepted.elapsed() >= PENDING_TIME) {
            late.close_if_pending();
        }
        self.open.retain(|(_, thread)| !thread.is_finished());
    }

    pub fn close_all(self) {
        self.open.iter().for_each(|(connection, _)| _ = connection.close());
    }

    fn pending(&self) -> impl Iterator<Item = (usize, &Connection)> {
        self.open.iter().map(|(it, _)| &**it).enumerate().filter(|(_, it)| it.is_pending())
    }

    /// Closes one pending connection: from the address that has the most, preferably before its
    /// handshake, and otherwise the oldest.
    fn make_room(&mut self) {
        let mut counts = HashMap::<_, usize>::new();
        self.pending().for_each(|(_, it)| *counts.entry(it.peer.ip()).or_default() += 1);
        let victim = self.pending().max_by_key(|(_, it)| {
            (counts.get(&it.peer.ip()), it.state() == State::Accepted, Reverse(it.accepted))
        });
        if let Some((index, _)) = victim.filter(|(_, it)| it.close_if_pending()) {
            // Wait for its thread, or threads could be created faster than they exit.
            let _ = self.open.remove(index).1.join();
        }
    }
}
