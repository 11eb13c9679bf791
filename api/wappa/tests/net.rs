//! The sockets of a process, over loopback. `tests/guest/net.sh` tries the kernel's.
#![cfg(test)]

use std::net::{Ipv4Addr, SocketAddr};
use std::{thread, time::Duration};

use wappa::Errno;
use wappa::net::{Shutdown, TcpListener, TcpStream};

const BRIEF: Duration = Duration::from_millis(10);

fn listener() -> TcpListener {
    TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap()
}

fn pair() -> (TcpStream, TcpStream) {
    let listener = listener();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (server, peer) = listener.accept().unwrap();
    assert_eq!((client.local_addr(), client.peer_addr()), (Ok(peer), listener.local_addr()));
    (client, server)
}

#[test]
fn more_than_the_buffers_hold_arrives_in_order_and_then_the_end() {
    let (client, server) = pair();
    let sent: Vec<u8> = (0..32 << 20).map(|at| (at % 251) as u8).collect();
    let mut received = vec![0; sent.len()];
    thread::scope(|scope| {
        scope.spawn(|| client.write_all(&sent).and_then(|()| client.shutdown(Shutdown::Write)));
        server.read_exact(&mut received).unwrap();
    });
    assert!(received == sent);
    assert_eq!(server.read(&mut [0]), Ok(0));
    assert_eq!(server.read_exact(&mut [0]), Err(Errno::ECONNRESET));
    assert_eq!(client.write(b"late"), Err(Errno::EPIPE));
}

#[test]
fn each_wait_times_out_and_leaves_the_socket_usable() {
    assert_eq!(listener().accept_timeout(BRIEF).err(), Some(Errno::ETIMEDOUT));
    let (client, server) = pair();
    client.set_read_timeout(Some(BRIEF)).unwrap();
    client.set_write_timeout(Some(BRIEF)).unwrap();
    assert_eq!(client.read(&mut [0]), Err(Errno::ETIMEDOUT));
    assert_eq!(client.write_all(&vec![0; 256 << 20]), Err(Errno::ETIMEDOUT));
    client.set_read_timeout(None).unwrap();
    server.write_all(b"!").unwrap();
    assert_eq!(client.read(&mut [0; 8]), Ok(1));
}

#[test]
fn a_timeout_may_be_huge_but_not_zero() {
    let (client, server) = pair();
    assert_eq!(client.set_read_timeout(Some(Duration::ZERO)), Err(Errno::EINVAL));
    assert_eq!(client.read_timeout(), None);
    client.set_read_timeout(Some(Duration::MAX)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| server.write_all(b"!"));
        assert_eq!(client.read(&mut [0]), Ok(1));
    });
}

#[test]
fn a_shutdown_wakes_a_reader() {
    let (client, _server) = pair();
    thread::scope(|scope| {
        let reader = scope.spawn(|| client.read(&mut [0]));
        client.shutdown(Shutdown::Read).unwrap();
        assert_eq!(reader.join().unwrap(), Ok(0));
    });
}

#[test]
fn a_taken_port_and_a_closed_one_say_so() {
    let listener = listener();
    assert_eq!(TcpListener::bind(listener.local_addr().unwrap()).err(), Some(Errno::EADDRINUSE));
    // While a connection has this port, nobody can listen there.
    let (client, _server) = pair();
    assert_eq!(TcpStream::connect(client.local_addr().unwrap()).err(), Some(Errno::ECONNREFUSED));
}
