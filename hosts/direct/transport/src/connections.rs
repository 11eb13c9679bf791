//! Hears from the listener who has come, and from the kernel who has gone.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use wappa_core::Core;
use wappa_ring::handshake::{self, Address};

use crate::Transport;
use crate::client::Client;
use crate::listener::{self, Announcement, HAS_ADDRESS};
use crate::origin::{self, Origin};
use crate::peer::MAX_GROUPS;

/// No client has this number.
const FEED: u64 = 0;

pub struct Connections {
    feed: OwnedFd,
    /// Watches the feed, and each client's socket for its end.
    watcher: OwnedFd,
}

impl Connections {
    /// Takes the listener's feed from whichever server had it, and with it the present clients.
    pub fn open(transport: &Transport) -> io::Result<Connections> {
        let ((feed, far_end), watcher) =
            (listener::socket_pair()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        handshake::send(&transport.control, &[0], &[far_end.as_fd()])?;
        drop(far_end);
        epoll::add(&watcher, &feed, EventData::new_u64(FEED), EventFlags::IN)?;
        let connections = Connections { feed, watcher };
        while let (
            Announcement::Client(number, peer) | Announcement::Repeated(number, peer),
            files,
        ) = connections.hear(transport)?
        {
            connections.admit(transport, Client::new(number, peer, files, false)?)?;
        }
        Ok(connections)
    }

    /// Runs until the listener is gone, or has another server.
    pub fn run(
        &self,
        transport: &Transport,
        core: &Core,
        on_departure: impl Fn(Arc<Client>),
    ) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); 16];
        loop {
            let Ok((events, _)) = epoll::wait(&self.watcher, &mut space, None) else { continue };
            for number in events.iter().map(|event| event.data.u64()) {
                if number != FEED {
                    transport.clients.get(number as u32).into_iter().for_each(&on_departure);
                    continue;
                }
                let (number, peer, files, is_new) = match self.hear(transport)? {
                    (Announcement::Client(number, peer), files) => (number, peer, files, true),
                    (Announcement::Repeated(number, peer), files) => (number, peer, files, false),
                    (Announcement::EndOfList, _) => continue,
                };
                let admit = || self.admit(transport, Client::new(number, peer, files, is_new)?);
                if let Err(error) = core.gate.inside(admit) {
                    log::warn!("cannot take a client, which has to use the kernel: {error}");
                    self.report_gone(number);
                }
            }
        }
    }

    /// Releases what a client has left.
    pub fn release(&self, transport: &Transport, core: &Core, client: &Client) {
        core.gate.inside(|| {
            // This fails if the mount has ended, or if it has killed too many servers.
            let _ = Origin::of(client, None)
                .serve(core, origin::CLOSE, |it| transport.close_all(&it, client));
            let _ = epoll::delete(&self.watcher, &client.socket);
            transport.clients.remove(client.number);
            transport.pool.wake_workers();
            self.report_gone(client.number);
        });
    }

    /// The next announcement, but none of a client that this server has.
    fn hear(&self, transport: &Transport) -> io::Result<(Announcement, Vec<OwnedFd>)> {
        let mut buffer = [0; 64 + 5 * MAX_GROUPS];
        loop {
            let (bytes, files) = handshake::receive(&self.feed, &mut buffer)?;
            let (news, rest) =
                postcard::take_from_bytes(bytes).map_err(|_| io::ErrorKind::InvalidData)?;
            // An earlier release sends no address.
            if let Ok(Some(address)) = postcard::from_bytes::<Option<Address>>(rest) {
                *transport.address.lock() = address;
                self.report_gone(HAS_ADDRESS);
            }
            match news {
                // The rest of the list follows, so this does not wait for long.
                Announcement::Client(number, _) | Announcement::Repeated(number, _)
                    if transport.clients.get(number).is_some() => {}
                news => return Ok((news, files)),
            }
        }
    }

    fn admit(&self, transport: &Transport, client: Client) -> io::Result<()> {
        let number = EventData::new_u64(client.number.into());
        epoll::add(&self.watcher, &client.socket, number, EventFlags::ONESHOT)?;
        client.set_home(
            transport.setup.options.workers.map_or(0, |count| client.number as usize % count),
        );
        transport.clients.add(Arc::new(client));
        transport.pool.wake_workers();
        Ok(())
    }

    /// If the listener does not hear it, the next server releases the client again.
    fn report_gone(&self, number: u32) {
        let _ = handshake::send(&self.feed, &number.to_le_bytes(), &[]);
    }
}
