//! Connections.

use core::net::SocketAddr;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use super::{End, Ready, checked, open_for, persist};
use crate::{Errno, Result, sys::Socket};

const EALREADY: Errno = Errno::new(114);
const EINPROGRESS: Errno = Errno::new(115);

/// The half of a connection to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// Reads find the end, those that are waiting too.
    Read,
    /// The peer's reads find the end, and writes fail with `EPIPE`.
    Write,
    /// Both.
    Both,
}

/// A connection. Dropping it closes it.
pub struct TcpStream {
    socket: Socket,
    read_timeout: Timeout,
    write_timeout: Timeout,
}

impl TcpStream {
    /// Connects to `address`, for as long as TCP itself keeps trying.
    pub fn connect(address: SocketAddr) -> Result<TcpStream> {
        TcpStream::connect_within(&address, None)
    }

    /// Connects to `address` within `timeout`, which must not be zero.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> Result<TcpStream> {
        TcpStream::connect_within(address, Some(checked(timeout)?))
    }

    fn connect_within(address: &SocketAddr, timeout: Option<Duration>) -> Result<TcpStream> {
        let socket = open_for(address)?;
        // Asking again tells how the first attempt has ended.
        persist(&socket, Ready::ToWrite, timeout, || match socket.connect(address) {
            Err(EINPROGRESS | EALREADY) => Err(Errno::EAGAIN),
            outcome => outcome,
        })?;
        Ok(TcpStream::over(socket))
    }

    pub(super) fn over(socket: Socket) -> TcpStream {
        TcpStream { socket, read_timeout: Timeout::default(), write_timeout: Timeout::default() }
    }

    /// Waits for some bytes, and returns how many it has put into `buffer`. Zero is the end.
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        persist(&self.socket, Ready::ToRead, self.read_timeout(), || self.socket.receive(buffer))
    }

    /// Fills `buffer`, or fails with `ECONNRESET` if the end comes first. The timeout is for each
    /// wait. After a failure it is unknown how much was read.
    pub fn read_exact(&self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            match self.read(buffer)? {
                0 => return Err(Errno::ECONNRESET),
                len => buffer = &mut buffer[len..],
            }
        }
        Ok(())
    }

    /// Waits for room, sends the start of `data`, and returns how many bytes that was.
    pub fn write(&self, data: &[u8]) -> Result<usize> {
        persist(&self.socket, Ready::ToWrite, self.write_timeout(), || self.socket.send(data))
    }

    /// Sends all of `data`. The timeout is for each wait. After a failure it is unknown how much
    /// was sent.
    pub fn write_all(&self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            data = &data[self.write(data)?..];
        }
        Ok(())
    }

    /// Limits how long a read waits. `None`, the default, is for ever. Zero fails with `EINVAL`.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.read_timeout.set(timeout)
    }

    /// Limits how long a write waits, likewise.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.write_timeout.set(timeout)
    }

    /// How long a read waits.
    pub fn read_timeout(&self) -> Option<Duration> {
        self.read_timeout.get()
    }

    /// How long a write waits.
    pub fn write_timeout(&self) -> Option<Duration> {
        self.write_timeout.get()
    }

    /// Sets `TCP_NODELAY`, with which a small write is sent at once.
    pub fn set_nodelay(&self, nodelay: bool) -> Result<()> {
        self.socket.set_nodelay(nodelay)
    }

    /// Ends reading, writing or both.
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.socket.shutdown(how)
    }

    /// This end's address.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.socket.address(End::Local)
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> Result<SocketAddr> {
        self.socket.address(End::Peer)
    }
}

/// In nanoseconds, or zero for none.
#[derive(Default)]
struct Timeout(AtomicU64);

impl Timeout {
    fn set(&self, timeout: Option<Duration>) -> Result<()> {
        let nanos = timeout.map(checked).transpose()?.unwrap_or_default().as_nanos();
        self.0.store(nanos.try_into().unwrap_or(u64::MAX), Relaxed);
        Ok(())
    }

    fn get(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.0.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }
}
