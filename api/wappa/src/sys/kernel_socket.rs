//! Sockets inside the kernel, over `hosts/kernel/module/net.c`.

use core::ffi::{c_int, c_long, c_void};
use core::net::{IpAddr, SocketAddr, SocketAddrV6};
use core::ptr::{self, NonNull};
use core::time::Duration;

use super::kernel::{escape_unless, nanos};
use crate::net::{End, Ready, Shutdown};
use crate::{Errno, Result};

/// The host's handle to a socket that has not been closed. Only [`Socket`] has one.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Open(NonNull<c_void>);

/// `struct wappa_address`.
#[derive(Default)]
#[repr(C)]
struct Address {
    ip: [u8; 16],
    scope: u32,
    port: u16,
    is_v6: bool,
}

unsafe extern "C" {
    safe fn wappa_socket_new(is_v6: bool, result: &mut *mut c_void) -> c_int;
    safe fn wappa_socket_accept(socket: Open, result: &mut *mut c_void) -> c_int;
    fn wappa_socket_close(socket: Open);
    safe fn wappa_socket_connect(socket: Open, address: &Address) -> c_int;
    safe fn wappa_socket_listen(socket: Open, address: &Address, backlog: u32) -> c_int;
    fn wappa_socket_receive(socket: Open, data: *mut u8, len: usize) -> c_long;
    fn wappa_socket_send(socket: Open, data: *const u8, len: usize) -> c_long;
    safe fn wappa_socket_wait(socket: Open, to_write: bool, timeout_ns: u64) -> bool;
    safe fn wappa_socket_set_nodelay(socket: Open, nodelay: bool) -> c_int;
    safe fn wappa_socket_shutdown(socket: Open, reading: bool, writing: bool) -> c_int;
    safe fn wappa_socket_address(socket: Open, of_peer: bool, result: &mut Address) -> c_int;
}

impl From<&SocketAddr> for Address {
    fn from(address: &SocketAddr) -> Address {
        let mut result = Address { port: address.port(), ..Address::default() };
        match address {
            SocketAddr::V4(v4) => result.ip[..4].copy_from_slice(&v4.ip().octets()),
            SocketAddr::V6(v6) => {
                (result.ip, result.scope, result.is_v6) = (v6.ip().octets(), v6.scope_id(), true);
            }
        }
        result
    }
}

impl From<Address> for SocketAddr {
    fn from(Address { ip: ip @ [a, b, c, d, ..], scope, port, is_v6 }: Address) -> SocketAddr {
        if is_v6 {
            SocketAddrV6::new(ip.into(), port, 0, scope).into()
        } else {
            SocketAddr::new(IpAddr::from([a, b, c, d]), port)
        }
    }
}

fn count(result: c_long) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::new(-result as i32))
}

fn check(result: c_int) -> Result<()> {
    count(result.into()).map(drop)
}

pub(crate) struct Socket(Open);

// SAFETY: any thread of the mount may use or close a socket.
unsafe impl Send for Socket {}
// SAFETY: the kernel locks a socket for each call on it.
unsafe impl Sync for Socket {}

impl Socket {
    pub fn new(is_v6: bool) -> Result<Socket> {
        Socket::from_host(|result| wappa_socket_new(is_v6, result))
    }

    pub fn accept(&self) -> Result<Socket> {
        Socket::from_host(|result| wappa_socket_accept(self.0, result))
    }

    fn from_host(open: impl FnOnce(&mut *mut c_void) -> c_int) -> Result<Socket> {
        let mut result = ptr::null_mut();
        check(open(&mut result))?;
        NonNull::new(result).map(|handle| Socket(Open(handle))).ok_or(Errno::EIO)
    }

    pub fn connect(&self, address: &SocketAddr) -> Result<()> {
        check(wappa_socket_connect(self.0, &address.into()))
    }

    pub fn listen(&self, address: &SocketAddr, backlog: u16) -> Result<()> {
        check(wappa_socket_listen(self.0, &address.into(), backlog.into()))
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: the host writes within the buffer, and only during the call.
        count(unsafe { wappa_socket_receive(self.0, buffer.as_mut_ptr(), buffer.len()) })
    }

    pub fn send(&self, data: &[u8]) -> Result<usize> {
        // SAFETY: the host copies what it takes of the data.
        count(unsafe { wappa_socket_send(self.0, data.as_ptr(), data.len()) })
    }

    pub fn wait(&self, ready: Ready, timeout: Option<Duration>) {
        escape_unless(wappa_socket_wait(self.0, ready == Ready::ToWrite, nanos(timeout)));
    }

    pub fn set_nodelay(&self, nodelay: bool) -> Result<()> {
        check(wappa_socket_set_nodelay(self.0, nodelay))
    }

    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        check(wappa_socket_shutdown(self.0, how != Shutdown::Write, how != Shutdown::Read))
    }

    pub fn address(&self, end: End) -> Result<SocketAddr> {
        let mut result = Address::default();
        check(wappa_socket_address(self.0, end == End::Peer, &mut result)).map(|()| result.into())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and every copy of it was lent to a call that has returned.
        unsafe { wappa_socket_close(self.0) }
    }
}
