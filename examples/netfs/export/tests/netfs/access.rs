//! Tests of the key and the encryption, and of peers without the key.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use netfs::channel::{Channel, Key};
use netfs::wire::MAX_FRAME_BYTES;
use wappa::net::{Shutdown, TcpListener, TcpStream};
use wappa::{Caller, Context, Errno, FileSystem, FileType, Ino, Mode, Mount, Name, NewInode};

use crate::{KEY, LONG, Running};

fn cx() -> Context<'static> {
    Context::current(Caller::default())
}

/// Mounts with a key file that holds `key`.
pub fn mount(server: SocketAddr, key: impl Into<Vec<u8>>) -> Result<Box<dyn FileSystem>, String> {
    let mut mount = Mount::new(Vec::new()).unwrap();
    (mount.source, mount.key, mount.background) = (server.to_string().into(), key.into(), false);
    netfs::FILE_SYSTEM.init(&cx(), &mount).map_err(|failure| failure.to_string())
}

#[track_caller]
fn assert_refused(server: SocketAddr, key: &str, reason: &str) {
    let said = mount(server, key).err().unwrap();
    assert!(said.contains(reason), "{said}");
    assert!(key.len() < 16 || !said.contains(&key[..16]), "{said}");
}

fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream
}

/// Reads until the peer closes the connection, which it must do.
fn read_to_end(stream: &TcpStream) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        match stream.read(&mut buffer) {
            Ok(0) | Err(Errno::ECONNRESET) => return all,
            len => all.extend(&buffer[..len.unwrap()]),
        }
    }
}

/// Accepts one connection, and serves it with `serve` on a new thread.
fn listen<T: Send + 'static>(
    serve: impl FnOnce(TcpStream) -> T + Send + 'static,
) -> (SocketAddr, JoinHandle<T>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    (listener.local_addr().unwrap(), thread::spawn(move || serve(listener.accept().unwrap().0)))
}

/// A server that sends each frame back.
fn echo() -> (SocketAddr, JoinHandle<()>) {
    listen(|stream| {
        let mut channel = Channel::respond(Arc::new(stream), &KEY).unwrap();
        while let Ok(frame) = channel.receive() {
            channel.send(&frame).unwrap();
        }
    })
}

/// Forwards bytes, with a bit flipped at offset `flipped`, and returns what it forwarded.
fn relay(from: &TcpStream, to: &TcpStream, flipped: Option<usize>) -> Vec<u8> {
    let (mut seen, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let start = seen.len();
        seen.extend(&buffer[..len]);
        if let Some(at) = flipped.filter(|at| (start..seen.len()).contains(at)) {
            seen[at] ^= 1;
        }
        let _ = to.write_all(&seen[start..]);
    }
    let _ = to.shutdown(Shutdown::Both);
    seen
}

/// A proxy for one connection to `server`. Its thread returns the bytes sent to the server and
/// those sent back.
fn proxy(server: SocketAddr, flipped: Option<usize>) -> (SocketAddr, JoinHandle<[Vec<u8>; 2]>) {
    listen(move |client| {
        let server = connect(server);
        thread::scope(|scope| {
            let down = scope.spawn(|| relay(&server, &client, None));
            [relay(&client, &server, flipped), down.join().unwrap()]
        })
    })
}

#[test]
fn only_the_servers_key_mounts_however_it_was_copied() {
    let (server, key) = (Running::memfs(LONG), hex::encode(KEY.0));
    for (before, after) in
        [("", ""), ("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n"), (" ", " \n\n")]
    {
        mount(server.address, format!("{before}{key}{after}")).unwrap();
    }
    mount(server.address, key.to_uppercase()).unwrap();
    assert_refused(server.address, "", "needs the server's key");
    assert_refused(server.address, &key.replacen('a', "b", 1), "has another key");
    for bad in ["\n", &key[1..], &key[2..], &format!("{key}00"), &key.replacen('a', "g", 1)] {
        assert_refused(server.address, bad, "64 hexadecimal digits");
    }
    server.stop();
}

#[test]
fn the_first_version_is_told_from_other_programs() {
    for (greeting, reason) in [(b"netfs 1\n", "old netfs server"), (b"SSH-2.0-", "not a netfs")] {
        let (address, peer) = listen(|stream| {
            stream.write_all(greeting).unwrap();
            stream.read_exact(&mut [0; 8]).unwrap();
        });
        assert_refused(address, &hex::encode(KEY.0), reason);
        peer.join().unwrap();
    }
    // An old client gets the greeting, from which it can tell that the version differs.
    let server = Running::memfs(LONG);
    let old = connect(server.address);
    old.write_all(b"netfs 1\n").unwrap();
    assert_eq!(read_to_end(&old), b"netfs 2\n");
    server.stop();
}

#[test]
fn a_server_without_the_key_gets_nothing_but_the_handshake() {
    let (address, peer) = listen(|stream| {
        stream.write_all(&[&b"netfs 2\n\0\x30"[..], &[9; 48]].concat()).unwrap();
        read_to_end(&stream)
    });
    assert_refused(address, &hex::encode(KEY.0), "has another key");
    assert_eq!(peer.join().unwrap().len(), 8 + 2 + 48);
}

#[test]
fn recorded_traffic_shows_nothing_and_cannot_be_replayed() {
    let (server, key) = (Running::memfs(LONG), hex::encode(KEY.0));
    let (address, recorder) = proxy(server.address, None);
    let name = Name::new(b"confidential").unwrap();
    let new = NewInode::new(Mode::new(FileType::Regular, 0o600), 0, 0);
    let fs = mount(address, &*key).unwrap();
    let ino = fs.mknod(&cx(), Ino::ROOT, name, &new).unwrap().ino;
    fs.write(&cx(), ino, 0, name.as_bytes()).unwrap();
    assert_eq!(fs.read(&cx(), ino, 0, &mut [0; 99]), Ok(name.as_bytes().len()));
    drop(fs);
    let [up, down] = recorder.join().unwrap();
    for secret in [name.as_bytes(), &KEY.0, key.as_bytes()] {
        assert!(![&up, &down].iter().any(|it| it.windows(secret.len()).any(|it| it == secret)));
    }

    let fs = mount(server.address, key).unwrap();
    fs.unlink(&cx(), Ino::ROOT, name).unwrap();
    let again = connect(server.address);
    again.write_all(&up).unwrap();
    assert!(read_to_end(&again).len() <= 8 + 2 + 48);
    assert_eq!(fs.lookup(&cx(), Ino::ROOT, name).err(), Some(Errno::ENOENT));
    server.stop();
}

#[test]
fn a_changed_byte_is_noticed() {
    let server = Running::memfs(LONG);
    // In the greeting, the ephemeral key, its tag, the first frame, and its tag.
    for flipped in [3, 10, 57, 62, 70] {
        let (address, relay) = proxy(server.address, Some(flipped));
        assert!(mount(address, hex::encode(KEY.0)).is_err(), "byte {flipped}");
        relay.join().unwrap();
    }
    server.stop();
}

#[test]
fn frames_of_any_length_arrive_whole() {
    let (address, echo) = echo();
    let mut channel = Channel::initiate(connect(address).into(), &KEY).unwrap();
    let mut rng = Rng::with_seed(1);
    for len in [0, 1, 65_518, 65_519, 65_520, 2 * 65_519, MAX_FRAME_BYTES] {
        let frame: Vec<_> = (0..len).map(|_| rng.u8(..)).collect();
        channel.send(&frame).unwrap();
        assert!(channel.receive() == Ok(frame), "{len} bytes");
    }
    drop(channel);
    echo.join().unwrap();
}

#[test]
fn another_implementation_of_noise_can_talk_to_it() {
    let (address, echo) = echo();
    let (stream, mut buffer) = (connect(address), [0; 100]);
    let exchange = |message: &[u8]| {
        stream.write_all(&[&[0, message.len() as u8], message].concat()).unwrap();
        let mut answer = vec![0; 2 + message.len()];
        stream.read_exact(&mut answer).unwrap();
        answer.split_off(2)
    };
    stream.write_all(b"netfs 2\n").unwrap();
    stream.read_exact(&mut buffer[..8]).unwrap();
    let builder = snow::Builder::new("Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s".parse().unwrap());
    let builder = builder.psk(0, &KEY.0).unwrap().prologue(b"netfs 2\n").unwrap();
    let mut handshake = builder.build_initiator().unwrap();
    let len = handshake.write_message(&[], &mut buffer).unwrap();
    handshake.read_message(&exchange(&buffer[..len]), &mut buffer).unwrap();
    let mut ciphers = handshake.into_transport_mode().unwrap();
    for frame in [b"one", b"two"] {
        let len = ciphers.write_message(frame, &mut buffer).unwrap();
        let len = ciphers.read_message(&exchange(&buffer[..len]), &mut buffer).unwrap();
        assert_eq!(&buffer[..len], frame);
    }
    drop(stream);
    echo.join().unwrap();
}

#[test]
fn random_input_ends_only_its_connection() {
    let (server, mut rng) = (Running::memfs(LONG), Rng::with_seed(2));
    let bystander = mount(server.address, hex::encode(KEY.0)).unwrap();
    for round in 0..300 {
        let noise: Vec<_> = (0..rng.usize(..200)).map(|_| rng.u8(..) >> rng.u8(..8)).collect();
        assert!(Key::parse(&noise).is_none());
        let stream = Arc::new(connect(server.address));
        match round % 4 {
            0 => drop(Channel::initiate(stream.clone(), &KEY).unwrap()),
            1 => stream.write_all(b"netfs 2\n\0\x30").unwrap(),
            2 => stream.write_all(b"netfs 2\n").unwrap(),
            _ => {}
        }
        let _ = stream.write_all(&noise).and_then(|()| stream.shutdown(Shutdown::Write));
        assert!(read_to_end(&stream).len() <= 8 + 2, "round {round}");
    }
    bystander.statfs(&cx()).unwrap();
    server.stop();
}

#[test]
fn silent_connections_keep_no_client_out_and_are_closed() {
    let (server, key) = (Running::memfs(LONG), hex::encode(KEY.0));
    let earlier = mount(server.address, &*key).unwrap();
    let silent: Vec<_> = (0..300).map(|_| connect(server.address)).collect();
    let later = mount(server.address, key).unwrap();
    // The lease is far longer than these reads wait, so it is the handshake's deadline that closes
    // them.
    silent.iter().for_each(|stream| drop(read_to_end(stream)));
    for fs in [earlier, later] {
        fs.statfs(&cx()).unwrap();
        fs.counters(&mut |name, count| assert!(name != "connections" || count == 1));
    }
    server.stop();
}
