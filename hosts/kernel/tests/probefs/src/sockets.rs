//! The commands that try the network service. A failed assertion fails the mount.

use alloc::{vec, vec::Vec};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::time::Duration;

use wappa::net::{Shutdown, TcpListener, TcpStream};
use wappa::{Errno, Result};

/// Only a guest runs this, where the port is free.
const WELL_KNOWN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7451);
const BRIEF: Duration = Duration::from_millis(10);

pub fn listen() -> Result<TcpListener> {
    TcpListener::bind(WELL_KNOWN)
}

#[inline(never)]
fn pair(ip: IpAddr) -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind(SocketAddr::new(ip, 0))?;
    let address = listener.local_addr()?;
    assert_eq!(listener.accept_timeout(BRIEF).err(), Some(Errno::ETIMEDOUT));
    assert_eq!(TcpListener::bind(address).err(), Some(Errno::EADDRINUSE));
    let client = TcpStream::connect(address)?;
    let (server, peer) = listener.accept()?;
    assert_eq!((client.local_addr()?, client.peer_addr()?, peer.ip()), (peer, address, ip));
    drop(listener);
    assert_eq!(TcpStream::connect(address).err(), Some(Errno::ECONNREFUSED));
    Ok((client, server))
}

pub fn exercise() -> Result<()> {
    for ip in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
        let (client, server) = pair(ip)?;
        client.set_nodelay(true)?;
        client.set_read_timeout(Some(BRIEF))?;
        client.set_write_timeout(Some(BRIEF))?;
        assert_eq!(client.read(&mut [0]), Err(Errno::ETIMEDOUT));

        // Nobody reads yet, so the buffers fill.
        let (block, mut sent): (Vec<u8>, _) = ((0..=255).cycle().take(1 << 16).collect(), 0);
        loop {
            match client.write(&block[sent % block.len()..]) {
                Err(Errno::ETIMEDOUT) => break,
                len => sent += len?,
            }
        }
        client.shutdown(Shutdown::Write)?;
        assert_eq!(client.write(b"late"), Err(Errno::EPIPE));
        let mut received = vec![0; sent];
        server.read_exact(&mut received)?;
        assert!(received.chunks(block.len()).all(|chunk| block.starts_with(chunk)));
        assert_eq!(server.read(&mut [0]), Ok(0));
    }
    Ok(())
}

/// Sends one client's bytes back until they end.
pub fn echo(on_listening: impl FnOnce()) -> Result<()> {
    let listener = listen()?;
    on_listening();
    let ((stream, _), mut buffer) = (listener.accept()?, vec![0; 1 << 16]);
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            len => stream.write_all(&buffer[..len])?,
        }
    }
}

pub fn wait_to_accept(on_listening: impl FnOnce()) -> Result<()> {
    let listener = listen()?;
    on_listening();
    listener.accept().map(drop)
}

pub fn wait_to_read(on_connected: impl FnOnce()) -> Result<()> {
    let (client, _server) = pair(Ipv4Addr::LOCALHOST.into())?;
    on_connected();
    client.read(&mut [0]).map(drop)
}
