//! The supervisor's part: admits clients, and keeps their rings for whichever server runs.
//!
//! A server sends one end of a new socket, its *feed*, through the *control* socket. There it hears of every
//! client, and says when it has finished with one. The listener never waits for either.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::{AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use wappa_ring::handshake::{self, Address};
use wappa_ring::{LeaseTable, Ring};

use crate::Options;
use crate::confinement::Confinement;
use crate::peer::{self, Peer};

const MAX_CLIENTS: usize = 1024;
/// For each user but root and the mount's owner.
const MAX_CLIENTS_EACH: usize = 128;
/// Those who have connected and said nothing. The oldest gives way.
const MAX_CALLERS: usize = 64;
/// A client takes three descriptors, and the supervisor needs some for recoveries.
const FILES_EACH: u64 = 4;
const SPARE_FILES: u64 = 256;
/// The start of a handshake: the version and the key.
const KEY_BYTES: usize = 17;
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// What a server must know of the transport. [`Listener::files`] go with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    /// Of the rings that clients have.
    pub(crate) version: u8,
    /// Keeps clients from choosing where in a table their handles go.
    pub(crate) salt: u64,
    pub(crate) options: Options,
    pub(crate) address: Address,
}

/// What the feed brings.
#[derive(Serialize, Deserialize)]
pub(crate) enum Announcement {
    /// With its socket, its ring and its eventfd.
    Client(u32, Peer),
    /// Those were all that an earlier server may have known.
    EndOfList,
}

/// The supervisor's hold on the direct transport.
pub struct Listener {
    setup: Setup,
    lease_table: OwnedFd,
    /// The servers' end. The thread ends when all have closed it.
    control: OwnedFd,
    /// Until it runs.
    acceptor: Option<Acceptor>,
}

struct Acceptor {
    /// What a client says who has the key and the proof.
    handshake: Vec<u8>,
    confinement: Confinement,
    listener: OwnedFd,
    control: OwnedFd,
    lease_table: OwnedFd,
    callers: VecDeque<OwnedFd>,
    clients: BTreeMap<u32, (Peer, [OwnedFd; 3])>,
    last_number: u32,
    room: usize,
    feed: Option<OwnedFd>,
    /// The clients that the feed has yet to hear of, with `None` for [`Announcement::EndOfList`].
    untold: VecDeque<Option<u32>>,
}

pub(crate) fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// It takes as long wherever the first difference is.
fn is_same_secret(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0
}

impl Listener {
    /// Servers that are started later inherit a higher limit on descriptors.
    pub fn new(options: Options) -> io::Result<Listener> {
        let most_files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
        let room = most_files.unwrap_or(u64::MAX).saturating_sub(SPARE_FILES) / FILES_EACH;

        let (mut address, mut salt) = (Address::default(), [0; 8]);
        getrandom(&mut salt, GetRandomFlags::empty())?;
        getrandom(&mut address.name, GetRandomFlags::empty())?;
        address.name[..4].copy_from_slice(&std::process::id().to_le_bytes());
        getrandom(&mut address.key, GetRandomFlags::empty())?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        peer::refuse_descriptors(&listener);
        rustix::net::bind(&listener, &address.socket()?)?;
        rustix::net::listen(&listener, MAX_CLIENTS as i32)?;

        let ((lease_table, for_clients), (control, own_end)) =
            (LeaseTable::create()?, socket_pair()?);
        let acceptor = Acceptor {
            handshake: address.handshake(),
            confinement: Confinement::of(std::process::id())?,
            listener,
            control: own_end,
            lease_table: for_clients,
            callers: VecDeque::new(),
            clients: BTreeMap::new(),
            last_number: 0,
            room: MAX_CLIENTS.min(room as usize),
            feed: None,
            untold: VecDeque::new(),
        };
        let (version, salt) = (handshake::VERSION, u64::from_le_bytes(salt));
        Ok(Listener {
            setup: Setup { version, salt, options, address },
            lease_table,
            control,
            acceptor: Some(acceptor),
        })
    }

    /// For [`Transport::new`](crate::Transport::new).
    pub fn setup(&self) -> Setup {
        self.setup.clone()
    }

    /// Likewise.
    pub fn files(&self) -> [BorrowedFd<'_>; 2] {
        [self.lease_table.as_fd(), self.control.as_fd()]
    }

    /// Starts admitting those who can see the mount whose `MAJOR:MINOR` this is.
    pub fn open(&mut self, device: String) -> io::Result<()> {
        let Some(mut acceptor) = self.acceptor.take() else { return Ok(()) };
        let attend = move || while acceptor.attend(&device).is_ok() {};
        thread::Builder::new().name("listener".into()).spawn(attend).map(drop)
    }
}

impl Acceptor {
    /// Waits for something to do, and does it. Fails once there can be no more servers.
    fn attend(&mut self, device: &str) -> io::Result<()> {
        let mut is_short = self.tell().is_err();
        let on_feed = if self.untold.is_empty() || is_short {
            PollFlags::IN
        } else {
            PollFlags::IN | PollFlags::OUT
        };
        let mut watched =
            Vec::from([&self.control, &self.listener].map(|it| PollFd::new(it, PollFlags::IN)));
        watched.extend(self.callers.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        watched.extend(self.feed.iter().map(|it| PollFd::new(it, on_feed)));
        let _ = poll(&mut watched, is_short.then_some(&RETRY));
        let ready = Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty()));

        self.hear_dismissals();
        if ready[0] {
            self.take_feed()?;
        }
        for (caller, &has_spoken) in std::mem::take(&mut self.callers).into_iter().zip(&ready[2..])
        {
            if !has_spoken {
                self.callers.push_back(caller);
            } else if let Err(error) = self.admit(caller, device) {
                log::debug!("a client has to use the kernel: {error}");
            }
        }
        if ready[1] {
            match rustix::net::accept_with(
                &self.listener,
                SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            ) {
                Ok(caller) => self.callers.push_back(caller),
                Err(error) => is_short = error != rustix::io::Errno::AGAIN,
            }
            self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
            if is_short {
                let _ = rustix::thread::nanosleep(&RETRY);
            }
        }
        Ok(())
    }

    fn take_feed(&mut self) -> io::Result<()> {
        self.feed = handshake::receive(&self.control, &mut [0])?.1.pop();
        self.feed.take_if(|feed| rustix::io::ioctl_fionbio(feed, true).is_err());
        self.untold = self.clients.keys().copied().map(Some).chain([None]).collect();
        Ok(())
    }

    fn hear_dismissals(&mut self) {
        while let Some(feed) = &self.feed {
            let mut number = [0; 4];
            match rustix::net::recv(feed, &mut number, RecvFlags::DONTWAIT) {
                Ok((4, _)) => drop(self.clients.remove(&u32::from_le_bytes(number))),
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => break,
                _ => self.feed = None,
            }
        }
    }

    /// Goes on until the feed is full.
    fn tell(&mut self) -> io::Result<()> {
        while let (Some(feed), Some(&next)) = (&self.feed, self.untold.front()) {
            let client = next.and_then(|number| Some((number, self.clients.get(&number)?)));
            let (news, files) = match client {
                Some((number, (peer, files))) => (
                    Announcement::Client(number, peer.clone()),
                    files.iter().map(AsFd::as_fd).collect(),
                ),
                None => (Announcement::EndOfList, Vec::new()),
            };
            let bytes = postcard::to_allocvec(&news).map_err(|_| io::ErrorKind::OutOfMemory)?;
            match handshake::send(feed, &bytes, &files) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                sent => sent?,
            }
            self.untold.pop_front();
        }
        Ok(())
    }

    fn admit(&mut self, socket: OwnedFd, device: &str) -> io::Result<()> {
        let mut heard = [0; KEY_BYTES + handshake::MAX_PROOF_BYTES];
        let (len, _) = rustix::net::recv(&socket, &mut heard, RecvFlags::empty())?;
        rustix::net::shutdown(&socket, Shutdown::Read)?;
        let (key, proof) = heard[..len].split_at(KEY_BYTES.min(len));
        let (expected_key, expected_proof) = self.handshake.split_at(KEY_BYTES);
        if !is_same_secret(key, expected_key) {
            return Err(io::Error::other("it has another version, or no key"));
        }
        let has_proof = !proof.is_empty() && is_same_secret(proof, expected_proof);
        let peer = Peer::of(&socket, device, |caller| self.confinement.check(caller, has_proof))?;
        if !self.has_room_for(peer.caller.uid) {
            return Err(io::Error::other("there are too many"));
        }
        let number = self.next_number();
        let (ring, wakeup) =
            (Ring::create()?, eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        handshake::send(
            &socket,
            &number.to_le_bytes(),
            &[&ring, &self.lease_table, &wakeup].map(AsFd::as_fd),
        )?;
        self.clients.insert(number, (peer, [socket, ring, wakeup]));
        self.untold.push_back(Some(number));
        Ok(())
    }

    fn has_room_for(&self, uid: u32) -> bool {
        let is_trusted = uid == 0 || uid == rustix::process::geteuid().as_raw();
        let own = || self.clients.values().filter(|(peer, _)| peer.caller.uid == uid).count();
        self.clients.len() < self.room && (is_trusted || own() < MAX_CLIENTS_EACH)
    }

    fn next_number(&mut self) -> u32 {
        loop {
            self.last_number = self.last_number % crate::client::MAX_NUMBER + 1;
            if !self.clients.contains_key(&self.last_number) {
                return self.last_number;
            }
        }
    }
}
