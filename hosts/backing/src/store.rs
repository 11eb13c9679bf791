//! Keeps descriptors open in the supervisor, since a file with no name goes with its last one.
//!
//! A server does not wait for the supervisor: a descriptor in the socket's queue is as safe. A message
//! leaves that queue only when it has been noted, so a new supervisor misses none.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;

use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};
use wappa::Ino;
use wappa_oplog::{Held, Notes};

use crate::os;

/// Comes with the descriptor.
const KEEP: u8 = 0;
const RELEASE: u8 = 1;
/// Comes with a new socket for the answer, which no dead server can have left one in.
const FETCH: u8 = 2;

/// The backing directory's index, and an inode number.
type Key = [u8; 9];

const NOTE_BYTES: u64 = 64;

/// The supervisor's side. Its descriptor is for the servers.
#[derive(Serialize, Deserialize)]
pub struct FileStore {
    theirs: Held,
    ours: Held,
    /// Each file with its key, by its descriptor.
    notes: Notes,
}

impl FileStore {
    /// Starts a thread that holds the files until this and all clients are gone.
    pub fn start() -> io::Result<FileStore> {
        let ((ours, theirs), notes) = (socket_pair()?, Notes::new(NOTE_BYTES)?);
        os::raise_descriptor_limit();
        let store = FileStore { theirs: theirs.into(), ours: ours.into(), notes };
        store.resume().map(|()| store)
    }

    /// Likewise, for a store that an earlier supervisor has saved.
    pub fn resume(&self) -> io::Result<()> {
        let (socket, notes) = (self.ours.try_clone()?, self.notes.try_clone()?);
        let mut files = HashMap::new();
        for (key, file) in notes.slots().filter_map(|slot| notes.get(slot)) {
            files.insert(key, file).iter().for_each(|old| notes.remove(slot_of(old)));
        }
        let hold = move || hold(&socket, &notes, files);
        thread::Builder::new().name("file-store".into()).spawn(hold).map(drop)
    }
}

impl AsFd for FileStore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.theirs.as_fd()
    }
}

fn slot_of(file: &Held) -> u64 {
    file.as_raw_fd() as u64
}

fn hold(socket: &OwnedFd, notes: &Notes, mut files: HashMap<Key, Held>) {
    while let Some((command, key, passed)) = receive(socket, RecvFlags::PEEK) {
        let dropped = match (command, passed.map(Held::from)) {
            (KEEP, Some(file)) => {
                if let Err(error) = notes.put(slot_of(&file), &(key, &file)) {
                    log::warn!("a deleted file would not survive the supervisor: {error}");
                }
                files.insert(key, file)
            }
            (FETCH, Some(answer)) => {
                let _ = send(&answer, KEEP, key, files.get(&key).map(|it| &**it));
                None
            }
            _ => files.remove(&key),
        };
        dropped.iter().for_each(|file| notes.remove(slot_of(file)));
        let _ = retry_on_intr(|| net::recv(socket, &mut [0; 1], RecvFlags::empty()));
    }
}

/// A server's side, for one backing directory.
pub struct StoreClient {
    socket: Arc<OwnedFd>,
    directory: u8,
}

impl StoreClient {
    /// `socket` is a [`FileStore`]'s descriptor, and `directory` the index of a backing directory.
    pub fn new(socket: Arc<OwnedFd>, directory: u8) -> StoreClient {
        StoreClient { socket, directory }
    }

    pub(crate) fn keep(&self, ino: Ino, file: &OwnedFd) {
        if let Err(error) = send(&self.socket, KEEP, self.key(ino), Some(file)) {
            log::warn!("deleted file {} would not survive a crash of the server: {error}", ino.0);
        }
    }

    pub(crate) fn release(&self, ino: Ino) {
        // This fails only if the supervisor is gone, and the file with it.
        let _ = send(&self.socket, RELEASE, self.key(ino), None);
    }

    pub(crate) fn fetch(&self, ino: Ino) -> Option<OwnedFd> {
        let (ours, theirs) = socket_pair().ok()?;
        send(&self.socket, FETCH, self.key(ino), Some(&theirs)).ok()?;
        drop(theirs);
        receive(&ours, RecvFlags::empty())?.2
    }

    fn key(&self, ino: Ino) -> Key {
        let mut key = [self.directory; 9];
        key[1..].copy_from_slice(&ino.0.to_le_bytes());
        key
    }
}

fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

fn send(socket: &OwnedFd, command: u8, key: Key, file: Option<&OwnedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (file, mut passed) = (file.map(AsFd::as_fd), SendAncillaryBuffer::new(&mut space));
    if file.is_some() {
        passed.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let command = [command];
    let parts = [IoSlice::new(&command), IoSlice::new(&key)];
    Ok(retry_on_intr(|| net::sendmsg(socket, &parts, &mut passed, SendFlags::NOSIGNAL))
        .map(drop)?)
}

/// Gives `None` once the other side is gone.
fn receive(socket: &OwnedFd, flags: RecvFlags) -> Option<(u8, Key, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut message, mut passed) = ([0; 10], RecvAncillaryBuffer::new(&mut space));
    let parts = &mut [IoSliceMut::new(&mut message)];
    let received =
        retry_on_intr(|| net::recvmsg(socket, parts, &mut passed, flags | RecvFlags::CMSG_CLOEXEC));
    received.ok().filter(|it| it.bytes == message.len())?;
    let file = passed.drain().find_map(|it| match it {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let [command, key @ ..] = message;
    Some((command, key, file))
}
