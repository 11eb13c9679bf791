//! Hears from the lobby who has come, and from the kernel who has gone.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use wappa_fuse::{Session, opcodes};
use wappa_ring::greeting;

use crate::Door;
use crate::client::Client;
use crate::lobby::{self, News};
use crate::peer::{MAX_GROUPS, Peer};

/// No client has this number.
const FEED: u64 = 0;

pub struct Reception {
    feed: OwnedFd,
    /// Watches the feed, and each client's socket for its end.
    watcher: OwnedFd,
}

impl Reception {
    /// Takes the lobby's feed from whichever server had it, and with it the present clients.
    pub fn open(door: &Door) -> io::Result<Reception> {
        let ((feed, far_end), watcher) =
            (lobby::socket_pair()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        greeting::send(&door.hatch, &[0], &[far_end.as_fd()])?;
        drop(far_end);
        epoll::add(&watcher, &feed, EventData::new_u64(FEED), EventFlags::IN)?;
        let reception = Reception { feed, watcher };
        while let Some((number, peer, files)) = reception.hear()? {
            reception.admit(door, Client::new(number, peer, files, false)?)?;
        }
        Ok(reception)
    }

    /// Runs until the lobby is gone, or has another server.
    pub fn run(
        &self,
        door: &Door,
        session: &Session,
        on_departure: impl Fn(Arc<Client>),
    ) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); 16];
        loop {
            let Ok((events, _)) = epoll::wait(&self.watcher, &mut space, None) else { continue };
            for number in events.iter().map(|event| event.data.u64()) {
                if number != FEED {
                    door.clients.get(number as u32).into_iter().for_each(&on_departure);
                } else if let Some((number, peer, files)) = self.hear()? {
                    let admit = || self.admit(door, Client::new(number, peer, files, true)?);
                    if let Err(error) = session.inside(admit) {
                        log::warn!("cannot take a client, which has to use the kernel: {error}");
                        self.dismiss(number);
                    }
                }
            }
        }
    }

    /// Releases what a client has left.
    pub fn see_off(&self, door: &Door, session: &Session, client: &Client) {
        session.inside(|| {
            session.visit(client.visitor(None, opcodes::RELEASE), |it| door.close_all(&it, client));
            let _ = epoll::delete(&self.watcher, &client.socket);
            door.clients.remove(client.number);
            door.crew.nudge();
            self.dismiss(client.number);
        });
    }

    fn hear(&self) -> io::Result<Option<(u32, Peer, Vec<OwnedFd>)>> {
        let mut buffer = [0; 64 + 5 * MAX_GROUPS];
        let (bytes, files) = greeting::receive(&self.feed, &mut buffer)?;
        match postcard::from_bytes(bytes).map_err(|_| io::ErrorKind::InvalidData)? {
            News::Client(number, peer) => Ok(Some((number, peer, files))),
            News::AllTold => Ok(None),
        }
    }

    fn admit(&self, door: &Door, client: Client) -> io::Result<()> {
        let number = EventData::new_u64(client.number.into());
        epoll::add(&self.watcher, &client.socket, number, EventFlags::ONESHOT)?;
        client
            .set_home(door.setup.options.workers.map_or(0, |count| client.number as usize % count));
        door.clients.add(Arc::new(client));
        door.crew.nudge();
        Ok(())
    }

    /// If the lobby does not hear it, the next server sees the client off again.
    fn dismiss(&self, number: u32) {
        let _ = greeting::send(&self.feed, &number.to_le_bytes(), &[]);
    }
}
