//! The supervisor's part: admits clients, and keeps their rings for whichever server runs.
//!
//! A server sends one end of a new socket, its *feed*, through the *control* socket. There it hears of every
//! client, and says when it has finished with one. The listener never waits for either.
//!
//! The listener notes its clients and the feed for the next supervisor. That one cannot know what the
//! server has heard, and repeats it all. It also has a new address, since the address names its process.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::{AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use wappa_oplog::{Held, Notes};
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
/// Enough for a client with the most groups.
const NOTE_BYTES: u64 = 8 << 10;

// Slots of the notes. A client's follows from its socket's number.
const FEED: u64 = 0;
const SOCKET: u64 = 1;
const LAST_NUMBER: u64 = 2;
const FIRST_CLIENT: u64 = 3;

/// What a server sends in place of a client's number, when it gives out the listener's address.
pub(crate) const HAS_ADDRESS: u32 = 0;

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
    /// Those were all that an earlier server may have known. The listener's [`Address`] follows.
    EndOfList,
    /// Like `Client`, for one that an earlier supervisor may have announced.
    Repeated(u32, Peer),
}

/// The supervisor's hold on the direct transport.
#[derive(Serialize, Deserialize)]
pub struct Listener {
    setup: Setup,
    lease_table: Held,
    lease_table_for_clients: Held,
    /// The servers' end. The thread ends when all have closed it.
    control: Held,
    own_control: Held,
    notes: Notes,
    /// Until the thread runs.
    #[serde(skip)]
    socket: Option<OwnedFd>,
}

/// A client's peer, and its socket, its ring and its eventfd.
type Admitted = (Peer, [Held; 3]);

struct Acceptor {
    address: Address,
    /// What a client says who has the key and the proof.
    handshake: Vec<u8>,
    confinement: Confinement,
    listener: Held,
    /// The last supervisor's. Callers wait there until the server gives out the new address.
    old_listener: Option<Held>,
    control: OwnedFd,
    lease_table: OwnedFd,
    notes: Notes,
    callers: VecDeque<OwnedFd>,
    clients: BTreeMap<u32, Admitted>,
    last_number: u32,
    room: usize,
    feed: Option<Held>,
    /// The clients that the feed has yet to hear of, with `None` for [`Announcement::EndOfList`].
    untold: VecDeque<Option<u32>>,
    /// Whether the feed is from the last supervisor, and has not had its `EndOfList` again.
    is_repeating: bool,
}

pub(crate) fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// It takes as long wherever the first difference is.
fn is_same_secret(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0
}

fn slot_of((_, [socket, ..]): &Admitted) -> u64 {
    FIRST_CLIENT + socket.as_raw_fd() as u64
}

/// Listens on a new address.
fn listen() -> io::Result<(Address, OwnedFd)> {
    let mut address = Address::default();
    getrandom(&mut address.name, GetRandomFlags::empty())?;
    address.name[..4].copy_from_slice(&std::process::id().to_le_bytes());
    getrandom(&mut address.key, GetRandomFlags::empty())?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    peer::refuse_descriptors(&socket);
    rustix::net::bind(&socket, &address.socket()?)?;
    rustix::net::listen(&socket, MAX_CLIENTS as i32)?;
    Ok((address, socket))
}

impl Listener {
    /// Servers that are started later inherit a higher limit on descriptors.
    pub fn new(options: Options) -> io::Result<Listener> {
        let most_files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
        let ((address, socket), mut salt) = (listen()?, [0; 8]);
        getrandom(&mut salt, GetRandomFlags::empty())?;
        let ((lease_table, for_clients), (control, own_control)) =
            (LeaseTable::create()?, socket_pair()?);
        let (version, salt) = (handshake::VERSION, u64::from_le_bytes(salt));
        Ok(Listener {
            setup: Setup { version, salt, options, address },
            lease_table: lease_table.into(),
            lease_table_for_clients: for_clients.into(),
            control: control.into(),
            own_control: own_control.into(),
            notes: Notes::new(NOTE_BYTES)?,
            socket: Some(socket),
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

    /// Starts admitting those who can see the mount whose `MAJOR:MINOR` this is. A listener that an
    /// earlier supervisor has saved goes on with its clients, and has a new [`setup`](Self::setup).
    pub fn open(&mut self, device: String) -> io::Result<()> {
        let listener;
        (self.setup.address, listener) =
            self.socket.take().map_or_else(listen, |socket| Ok((self.setup.address, socket)))?;
        let (address, notes) = (self.setup.address, &self.notes);
        let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let clients = notes.slots().skip(FIRST_CLIENT as usize).filter_map(|slot| notes.get(slot));
        let mut acceptor = Acceptor {
            address,
            handshake: address.handshake(),
            confinement: Confinement::of(std::process::id())?,
            listener: listener.into(),
            old_listener: notes.get(SOCKET),
            control: self.own_control.try_clone()?,
            lease_table: self.lease_table_for_clients.try_clone()?,
            notes: notes.try_clone()?,
            callers: VecDeque::new(),
            clients: clients.collect(),
            last_number: notes.get(LAST_NUMBER).unwrap_or(0),
            room: MAX_CLIENTS.min((files.saturating_sub(SPARE_FILES) / FILES_EACH) as usize),
            feed: notes.get(FEED),
            untold: VecDeque::new(),
            is_repeating: true,
        };
        acceptor.list_all();
        notes.put(SOCKET, &acceptor.listener)?;
        notes.put(LAST_NUMBER, &acceptor.last_number)?;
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
            Vec::from([&self.control, &*self.listener].map(|it| PollFd::new(it, PollFlags::IN)));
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

    /// The message stays in the socket until the feed has been noted.
    fn take_feed(&mut self) -> io::Result<()> {
        let feed = handshake::receive_with(&self.control, &mut [0], RecvFlags::PEEK)?.1.pop();
        let feed = feed.filter(|it| rustix::io::ioctl_fionbio(it, true).is_ok()).map(Held::from);
        if let Some(Err(error)) = feed.as_ref().map(|feed| self.notes.put(FEED, feed)) {
            log::warn!("the next supervisor would not reach this server's clients: {error}");
        }
        (self.feed, self.is_repeating) = (feed, false);
        self.list_all();
        handshake::receive(&self.control, &mut [0]).map(drop)
    }

    fn list_all(&mut self) {
        self.untold = self.clients.keys().copied().map(Some).chain([None]).collect();
    }

    fn hear_dismissals(&mut self) {
        while let Some(feed) = &self.feed {
            let mut number = [0; 4];
            match rustix::net::recv(feed, &mut number, RecvFlags::DONTWAIT) {
                Ok((4, _)) => match u32::from_le_bytes(number) {
                    HAS_ADDRESS => self.old_listener = None,
                    number => {
                        let client = self.clients.remove(&number);
                        client.iter().for_each(|it| self.notes.remove(slot_of(it)));
                    }
                },
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => break,
                _ => self.feed = None,
            }
        }
    }

    /// Goes on until the feed is full.
    fn tell(&mut self) -> io::Result<()> {
        while let (Some(feed), Some(&next)) = (&self.feed, self.untold.front()) {
            let announce =
                if self.is_repeating { Announcement::Repeated } else { Announcement::Client };
            let (news, files) = match next.map(|number| (number, self.clients.get(&number))) {
                Some((number, Some((peer, files)))) => {
                    (announce(number, peer.clone()), files.iter().map(AsFd::as_fd).collect())
                }
                Some((_, None)) => {
                    self.untold.pop_front();
                    continue;
                }
                None => (Announcement::EndOfList, Vec::new()),
            };
            let news = (news, next.is_none().then_some(self.address));
            let bytes = postcard::to_allocvec(&news).map_err(|_| io::ErrorKind::OutOfMemory)?;
            match handshake::send(feed, &bytes, &files) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                sent => sent?,
            }
            self.untold.pop_front();
            self.is_repeating &= next.is_some();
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
        self.notes.put(LAST_NUMBER, &number)?;
        let (ring, wakeup) =
            (Ring::create()?, eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        handshake::send(
            &socket,
            &number.to_le_bytes(),
            &[&ring, &self.lease_table, &wakeup].map(AsFd::as_fd),
        )?;
        let client = (peer, [socket, ring, wakeup].map(Held::from));
        self.notes.put(slot_of(&client), &(number, &client))?;
        self.clients.insert(number, client);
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
