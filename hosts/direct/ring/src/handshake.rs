//! How a client finds the listener, and gets its memory there.
//!
//! An ioctl on the mount's root gives the [`Address`]. Its key shows that the client could reach the
//! mount, since anyone can reach an abstract socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::ioctl::opcode;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};
use serde::{Deserialize, Serialize};

/// Of the layouts and the messages. A client of another version uses the kernel.
pub const VERSION: u8 = 1;
/// Fills in an [`Address`].
pub const IOCTL: u32 = opcode::read::<Address>(b'W', 0xd1);
/// The name in the root of a direct mount under which the kernel can open a client's handle.
pub const HANDLES_DIR: &str = ".wappa-handles";

/// Of [`Address::proof`].
pub const MAX_PROOF_BYTES: usize = 1024;
const MAX_FILES: usize = 3;

/// Where the listener is.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[repr(C)]
pub struct Address {
    /// Makes up the socket's name. It begins with the id of the listener's process.
    pub name: [u8; 8],
    /// What to say there, after the [`VERSION`].
    pub key: [u8; 16],
}

impl Address {
    /// The socket, of type `SOCK_SEQPACKET`.
    pub fn socket(&self) -> io::Result<SocketAddrUnix> {
        let name = format!("wappa-direct/{:016x}", u64::from_le_bytes(self.name));
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    /// A client's only message. The listener answers with its number in four bytes, its ring, the lease table
    /// and an eventfd that wakes the workers; or hangs up.
    pub fn handshake(&self) -> Vec<u8> {
        [&[VERSION], &self.key[..], &self.proof().unwrap_or_default()].concat()
    }

    /// The listener's auxiliary vector, which holds its random addresses. Nothing in `/proc` tells of
    /// Landlock, but a process that is under more of its rules than the listener cannot read this.
    pub fn proof(&self) -> Option<Vec<u8>> {
        let path = format!("/proc/{}/auxv", u64::from_le_bytes(self.name) as u32);
        let file = rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut bytes = Vec::with_capacity(MAX_PROOF_BYTES);
        rustix::io::read(file, spare_capacity(&mut bytes)).ok().map(|_| bytes)
    }
}

/// The name of a client's handle in [`HANDLES_DIR`], as a hexadecimal number.
pub const fn handle_key(client: u32, handle: u32) -> u64 {
    (client as u64) << 32 | handle as u64
}

/// Sends one packet.
pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut passed = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !passed.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut send =
        || rustix::net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut passed, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(&mut send).map(drop)?)
}

/// Receives one, and fails if the other side has hung up.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(&[u8], Vec<OwnedFd>)> {
    receive_with(socket, buffer, RecvFlags::empty())
}

/// Likewise, with flags.
pub fn receive_with(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> io::Result<(&[u8], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut passed = RecvAncillaryBuffer::new(&mut space);
    let heard = rustix::io::retry_on_intr(|| {
        let mut spaces = [IoSliceMut::new(buffer)];
        rustix::net::recvmsg(&socket, &mut spaces, &mut passed, flags | RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut files = Vec::new();
    for message in passed.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            files.extend(descriptors);
        }
    }
    match heard.bytes {
        0 => Err(io::ErrorKind::ConnectionReset.into()),
        len => Ok((&buffer[..len], files)),
    }
}
