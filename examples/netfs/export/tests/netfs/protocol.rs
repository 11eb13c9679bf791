//! Tests of the server with clients that repeat requests, vanish, or break the rules that a host
//! would keep.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use netfs::channel::Channel;
use netfs::wire::{self, Answer, Hello, Request, SessionId, Verdict};
use wappa::net::TcpStream;
use wappa::op::{Message, Op, Reply};
use wappa::{
    Attr, Caller, Check, Context, Errno, Fallocate, FileType, Format, Handle, Ino, Lock, LockKind,
    Mode, Mount, Name, NewInode, OpenFlags, Rename, RenameMode, Result, SetAttr, Span, StatFs,
    Timestamp, XattrMode,
};
use wappa_testkit::SimDisk;

use crate::{KEY, LONG, Running};

struct Client {
    channel: Channel,
    id: SessionId,
    number: u64,
}

impl Client {
    fn connect_with(server: &Running, hello: &Hello) -> Result<Client> {
        let stream = TcpStream::connect(server.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(120)))?;
        let mut channel = Channel::initiate(stream.into(), &KEY)?;
        channel.send(&wire::frame(hello)?)?;
        match Verdict::decode(&channel.receive()?)? {
            Verdict::Welcome(id, _) => Ok(Client { channel, id, number: 0 }),
            Verdict::Refused(errno) => Err(errno),
        }
    }

    fn new(server: &Running) -> Client {
        Client::connect_with(server, &Hello::Begin { read_only: false }).unwrap()
    }

    /// Returns the call's result, and panics if the connection fails.
    fn call(&mut self, op: Op) -> Result<Reply> {
        self.number += 1;
        let (number, caller, now) = (self.number, Caller::default(), Timestamp(1));
        let request = Request { number, caller, now, op: Some(op) };
        self.channel.send(&wire::frame(&request).unwrap()).unwrap();
        Answer::decode(&self.channel.receive().unwrap()).unwrap().result
    }

    fn free_blocks(&mut self) -> u64 {
        StatFs::try_from(self.call(Op::Statfs).unwrap()).unwrap().blocks_free
    }
}

fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

fn new(file_type: FileType) -> NewInode {
    NewInode::new(Mode::new(file_type, 0o755), 0, 0)
}

#[test]
fn a_repeated_request_runs_once() {
    let server = Running::memfs(LONG);
    let mkdir = || Op::Mkdir { dir: Ino::ROOT, name: name("a"), new: new(FileType::Directory) };
    let mut first = Client::new(&server);
    let made = first.call(mkdir()).unwrap();
    let mut again = Client::connect_with(&server, &Hello::Resume(first.id)).unwrap();
    assert_eq!(again.call(mkdir()), Ok(made));
    assert_eq!(again.call(mkdir()), Err(Errno::EEXIST));
    assert_eq!(
        Client::connect_with(&server, &Hello::Resume(SessionId(7))).err(),
        Some(Errno::ESTALE)
    );
    server.stop();
}

#[test]
fn what_a_silent_client_holds_is_freed() {
    let server = Running::memfs(Duration::from_secs(5));
    let mut silent = Client::new(&server);
    let empty = silent.free_blocks();
    let made = silent.call(Op::Tmpfile { dir: Ino::ROOT, new: new(FileType::Regular) });
    let ino = Attr::try_from(made.unwrap()).unwrap().ino;
    silent.call(Op::Write { ino, offset: 0, data: &[1; 1 << 16] }).unwrap();
    assert!(silent.free_blocks() < empty);

    let mut watcher = Client::new(&server);
    let is_freed = |_| {
        thread::sleep(Duration::from_millis(100));
        watcher.free_blocks() == empty
    };
    assert!((0..1200).any(is_freed));
    assert_eq!(Client::connect_with(&server, &Hello::Resume(silent.id)).err(), Some(Errno::ESTALE));
    server.stop();
}

#[test]
fn a_lock_holds_against_other_clients_until_its_session_ends() {
    use LockKind::{Read, Unlock, Write};
    let server = Running::memfs(LONG);
    let [mut first, mut second] = [(); 2].map(|()| Client::new(&server));
    let made =
        first.call(Op::Mknod { dir: Ino::ROOT, name: name("a"), new: new(FileType::Regular) });
    let ino = Attr::try_from(made.unwrap()).unwrap().ino;
    // Both clients use the same owner number.
    let set = |kind, first, last| Op::Setlk { ino, lock: Lock::new(kind, first, last, 1, 7) };
    first.call(set(Write, 10, 19)).unwrap();
    second.call(set(Unlock, 0, 99)).unwrap();
    assert_eq!(second.call(set(Read, 19, 30)), Err(Errno::EAGAIN));
    let found = second.call(Op::Getlk { ino, lock: Lock::new(Read, 0, 99, 1, 7) });
    assert_eq!(found, Ok(Reply::Lock(Some(Lock::new(Write, 10, 19, 0, 0)))));
    first.call(set(Read, 19, 19)).unwrap();
    second.call(set(Read, 19, 30)).unwrap();
    for bad in [set(Write, 5, 4), set(Write, 0, u64::MAX)] {
        assert_eq!(second.call(bad), Err(Errno::EINVAL));
    }
    first.call(Op::Destroy).unwrap();
    let is_taken = |_| {
        thread::sleep(Duration::from_millis(10));
        second.call(set(Write, 0, 99)).is_ok()
    };
    assert!((0..12_000).any(is_taken));
    server.stop();
}

#[test]
fn a_malformed_frame_ends_only_its_connection() {
    let server = Running::memfs(LONG);
    let mut bystander = Client::new(&server);
    for frame in [&[][..], &[0xff; 2], &vec![1; wire::MAX_FRAME_BYTES + 1]] {
        let mut client = Client::new(&server);
        // The server may hang up before all is sent.
        let _ = client.channel.send(frame);
        assert_eq!(client.channel.receive(), Err(Errno::ECONNRESET));
    }
    assert!(bystander.call(Op::Statfs).is_ok());
    server.stop();
}

fn any_op(rng: &mut Rng, known: &[Ino]) -> Op<'static> {
    use FileType::{Directory, Fifo, Regular, Symlink};
    let [ino, dir] = [(); 2].map(|()| known[rng.usize(..known.len())]);
    let [name, to] = [(); 2].map(|()| name(["a", "b", "c", "d"][rng.usize(..4)]));
    let offset = [0, 1, 5000, 1 << 40, i64::MAX as u64, u64::MAX][rng.usize(..6)];
    let (new, handle) = (new([Regular, Directory, Symlink, Fifo][rng.usize(..4)]), rng.u64(..9));
    let (handle, flags) = (Handle(handle), OpenFlags::READ | OpenFlags::WRITE);
    match rng.u8(..24) {
        0..=1 => Op::Mknod { dir, name, new },
        2..=4 => Op::Mkdir { dir, name, new },
        5 => Op::Symlink { dir, name, new, target: b"x" },
        6 => Op::Tmpfile { dir, new },
        7 => Op::Link { ino, dir, name },
        8 => Op::Unlink { dir, name },
        9 => Op::Rmdir { dir, name },
        10..=13 => {
            let mut rename = Rename::new(dir, name, ino, to);
            rename.mode = if rng.bool() { RenameMode::Replace } else { RenameMode::Exchange };
            Op::Rename(rename)
        }
        14 => Op::Forget { ino },
        15 => Op::Lookup { dir, name },
        16 => Op::Open { ino, flags },
        17 => Op::Release { ino, handle, flags },
        18 => Op::Write { ino, offset, data: &[7; 3000] },
        19 => Op::Read { ino, offset, len: 9000 },
        20 => Op::Fallocate { ino, span: Span::new(offset, 9000), how: Fallocate::Punch },
        21 => Op::Setxattr { ino, name: b"user.a", value: b"b", mode: XattrMode::Create },
        22 => Op::Allocate { ino, span: Span::new(offset, 1) },
        _ => {
            let mut changes = SetAttr::default();
            changes.size = Some(offset);
            Op::Setattr { ino, changes }
        }
    }
}

#[test]
fn misbehaving_clients_leave_a_sound_volume() {
    let (wappafs, cx) = (&wappafs::FILE_SYSTEM, &Context::current(Caller::default()));
    for seed in 0..8 {
        let disk = SimDisk::new(32 << 20);
        let mount = || Mount::new(vec![disk.clone()]).unwrap();
        wappafs.format(cx, &mount(), &Format::default()).unwrap();
        let (server, mut rng) = (Running::start(wappafs, &mount(), LONG), Rng::with_seed(seed));
        let mut clients = [(); 2].map(|()| Client::new(&server));
        let (mut known, mut successes) = (vec![Ino(0), Ino(u64::MAX), Ino::ROOT, Ino::ROOT], 0);
        for _ in 0..4000 {
            let op = any_op(&mut rng, &known);
            let result = clients[rng.usize(..2)].call(op.clone());
            assert!(!matches!(result, Err(Errno::EIO | Errno::EUCLEAN)), "seed {seed}: {op:?}");
            successes += usize::from(result.is_ok());
            known.extend(result.and_then(Attr::try_from).map(|attr| attr.ino));
        }
        server.stop();
        let report = wappafs.check(cx, &mount(), &Check::default()).unwrap();
        assert!(report.is_clean() && successes > 200, "seed {seed}: {successes}, {report:?}");
    }
}
