//! Sockets in an ordinary process.

use core::net::SocketAddr;
use core::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::OwnedFd;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::net::{End, Ready, Shutdown};
use crate::{Errno, Result};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::new(error.raw_os_error())
}

pub(crate) struct Socket(OwnedFd);

impl Socket {
    pub fn new(is_v6: bool) -> Result<Socket> {
        let family = if is_v6 { AddressFamily::INET6 } else { AddressFamily::INET };
        net::socket_with(family, SocketType::STREAM, FLAGS, None).map(Socket).map_err(errno)
    }

    pub fn connect(&self, address: &SocketAddr) -> Result<()> {
        net::connect(&self.0, address).map_err(errno)
    }

    pub fn listen(&self, address: &SocketAddr, backlog: u16) -> Result<()> {
        sockopt::set_socket_reuseaddr(&self.0, true).map_err(errno)?;
        net::bind(&self.0, address).map_err(errno)?;
        net::listen(&self.0, backlog.into()).map_err(errno)
    }

    pub fn accept(&self) -> Result<Socket> {
        net::accept_with(&self.0, FLAGS).map(Socket).map_err(errno)
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        net::recv(&self.0, buffer, RecvFlags::empty()).map(|(len, _)| len).map_err(errno)
    }

    pub fn send(&self, data: &[u8]) -> Result<usize> {
        net::send(&self.0, data, SendFlags::NOSIGNAL).map_err(errno)
    }

    pub fn wait(&self, ready: Ready, timeout: Option<Duration>) {
        let wanted = if ready == Ready::ToRead { PollFlags::IN } else { PollFlags::OUT };
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // Every error is an early return, which callers allow for.
        let _ = poll(&mut [PollFd::new(&self.0, wanted)], timeout.as_ref());
    }

    pub fn set_nodelay(&self, nodelay: bool) -> Result<()> {
        sockopt::set_tcp_nodelay(&self.0, nodelay).map_err(errno)
    }

    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        let how = match how {
            Shutdown::Read => net::Shutdown::Read,
            Shutdown::Write => net::Shutdown::Write,
            Shutdown::Both => net::Shutdown::Both,
        };
        net::shutdown(&self.0, how).map_err(errno)
    }

    pub fn address(&self, end: End) -> Result<SocketAddr> {
        let address = match end {
            End::Local => net::getsockname(&self.0).map_err(errno)?,
            End::Peer => net::getpeername(&self.0).map_err(errno)?.ok_or(Errno::ENOTCONN)?,
        };
        address.try_into().map_err(errno)
    }
}
