//! Malformed requests. Whatever its bytes, a request gets one well-formed answer.

use std::ops::ControlFlow;
use std::sync::Arc;

use fastrand::Rng;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use wappa::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{InHeader, OutHeader};
use crate::calls::op;
use crate::pool::Service;
use crate::reply::Answer;
use crate::{Connection, Served, Session, Settings, connection::BUFFER_BYTES};

const REQUESTS: u64 = 300_000;
const OPCODES: u32 = 60;

/// Agrees to nearly everything, so that a request is read to its end. A real file system may rely
/// on the checks that the kernel makes.
struct Agreeable;

fn attr(ino: Ino) -> Result<Attr> {
    let file_type = if ino.0 % 2 == 1 { FileType::Directory } else { FileType::Regular };
    Ok(Attr::new(ino, Mode::new(file_type, 0o6777)))
}

impl FileSystem for Agreeable {
    fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
        Ok(Agreeable)
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        config.features = Features::all();
        config
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        attr(ino)
    }

    fn setattr(&self, _: &Context, ino: Ino, _: &SetAttr) -> Result<Attr> {
        attr(ino)
    }

    fn lookup(&self, _: &Context, _: Ino, name: Name) -> Result<Attr> {
        attr(Ino(name.as_bytes().len() as u64))
    }

    fn mknod(&self, _: &Context, _: Ino, _: Name, _: &NewInode) -> Result<Attr> {
        attr(Ino(2))
    }

    fn readdir(
        &self,
        _: &Context,
        _: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        let _ = emit(DirEntry::new(Name::new(b"name")?, Ino(2), FileType::Regular, position));
        Ok(())
    }

    fn getxattr(&self, _: &Context, _: Ino, _: &[u8]) -> Result<Vec<u8>> {
        Err(Errno::ENODATA)
    }

    fn setxattr(&self, _: &Context, _: Ino, _: &[u8], _: &[u8], _: XattrMode) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &Context, _: Ino, _: u64, buffer: &mut [u8]) -> Result<usize> {
        Ok(buffer.len().min(100))
    }

    fn write(&self, _: &Context, _: Ino, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// Words that tend to be sensible lengths and flags or else extreme ones, with names among them.
fn body(rng: &mut Rng) -> Vec<u8> {
    let mut body = Vec::new();
    for _ in 0..rng.usize(..32) {
        match rng.u8(..16) {
            0..6 => body.extend(0u32.as_bytes()),
            6..11 => body.extend(rng.u32(..64).as_bytes()),
            11 => body.extend(rng.u32(..).as_bytes()),
            12 => body.extend([u32::MAX; 2].as_bytes()),
            13 => body.extend(b"system.posix_acl_access\0"),
            _ => body.extend(b"abc\0"),
        }
    }
    body.truncate(body.len().saturating_sub(rng.usize(..8) / 6));
    body
}

#[test]
fn every_request_gets_one_answer() {
    send_requests(Settings { capabilities: u64::MAX, mount_flags: 0, is_shared: false });
}

#[test]
fn every_request_gets_one_answer_on_a_shared_mount() {
    let capabilities = !crate::abi::FUSE_WRITEBACK_CACHE;
    send_requests(Settings { capabilities, mount_flags: 0, is_shared: true });
}

fn send_requests(settings: Settings) {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::NONBLOCK);
    let (kernel, channel) = socketpair(family, SocketType::SEQPACKET, flags, None).unwrap();
    let connection =
        Connection::new(channel, settings, Arc::new(wappa_oplog::OpLog::new().unwrap()));
    let (fs, device_number) = (Box::new(Agreeable), String::new());
    let served =
        Served { fs, writes_data: true, is_stateless: false, is_recoverable: true, device_number };
    let session = Session::new(connection, served, Arc::default()).unwrap();
    let (mut rng, mut answer) = (Rng::with_seed(1), Answer::with_capacity(BUFFER_BYTES));
    let (mut heard, mut successes) = (vec![0; BUFFER_BYTES], 0);
    for unique in 1..=REQUESTS {
        let (opcode, body) = (rng.u32(..OPCODES), body(&mut rng));
        if opcode == op::DESTROY {
            continue;
        }
        let (len, nodeid) = ((size_of::<InHeader>() + body.len()) as u32, rng.u64(..5));
        let header = InHeader { len, opcode, unique, nodeid, ..InHeader::default() };
        let request = [header.as_bytes(), &body].concat();
        session.cost(&request);
        Service::serve(&session, &request, Vec::new(), &mut answer);

        let mut answers = 0;
        while let Ok(len) = rustix::io::read(&kernel, &mut heard[..]) {
            let (out, rest) = OutHeader::read_from_prefix(&heard[..len]).unwrap();
            let is_notice = out.unique == 0;
            assert!(out.len as usize == len && (is_notice || out.unique == unique));
            assert!(is_notice || out.error == 0 || out.error < 0 && rest.is_empty());
            answers += usize::from(!is_notice);
            successes += u64::from(out.error == 0);
        }
        let is_silent = matches!(opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT);
        assert_eq!(answers, usize::from(!is_silent), "{request:?}");
    }
    assert!(successes > REQUESTS / 10, "only {successes} requests got past the parser");
}
