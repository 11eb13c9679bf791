//! The socket that connections come to.

use core::net::SocketAddr;
use core::time::Duration;

use super::{End, Ready, TcpStream, checked, open_for, persist};
use crate::{Result, sys::Socket};

/// How many connections may wait to be accepted.
const BACKLOG: u16 = 1024;

/// A socket that listens. Dropping it frees its port.
pub struct TcpListener(Socket);

impl TcpListener {
    /// Listens at `address`. With port zero, the system chooses one.
    pub fn bind(address: SocketAddr) -> Result<TcpListener> {
        let socket = open_for(&address)?;
        socket.listen(&address, BACKLOG).map(|()| TcpListener(socket))
    }

    /// Waits for a connection, and returns it with its peer's address.
    pub fn accept(&self) -> Result<(TcpStream, SocketAddr)> {
        self.accept_within(None)
    }

    /// Likewise, but for no longer than `timeout`, which must not be zero.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<(TcpStream, SocketAddr)> {
        self.accept_within(Some(checked(timeout)?))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.0.address(End::Local)
    }

    fn accept_within(&self, timeout: Option<Duration>) -> Result<(TcpStream, SocketAddr)> {
        persist(&self.0, Ready::ToRead, timeout, || {
            loop {
                let socket = self.0.accept()?;
                // A connection that was reset while it waited has no peer any more.
                if let Ok(peer) = socket.address(End::Peer) {
                    return Ok((TcpStream::over(socket), peer));
                }
            }
        })
    }
}
