//! The server's part: how the door begins and ends, and what FUSE needs of it.
//!
//! A server that follows a dead one goes through these steps, and any other leaves out the middle two:
//!
//! ```text
//! attach     before FUSE serves     takes the clients, their handles and their write caches
//! resume     likewise               ends the requests that had begun a change, whose turns nobody has had since
//! catch_up   once FUSE's old        serves the other requests that wait, and which may be what killed
//!            requests have ended    the last server
//! run                               starts the workers
//! ```

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::{io, thread};

use wappa::{Caller, Context, FileSystem, Ino, Layered, OpenFlags};
use wappa_fuse::{Footprint, OtherDoor, Session, Turn, Visit, Visitor, Watcher, opcodes};
use wappa_oplog::{OpLog, TABLES};
use wappa_ring::{Board, Request, greeting};

use crate::Setup;
use crate::calls::Desk;
use crate::client::{Client, Clients, Ticket};
use crate::crew::Crew;
use crate::ledger::Ledger;
use crate::paths::Paths;
use crate::reception::Reception;
use crate::turns::{Held, Turns};
use crate::waiters::Waiters;
use crate::watches::Watches;
use crate::worker::Worker;
use crate::write_caches::{Recalling, WriteCaches};

/// The direct door of one server.
pub struct Door {
    pub(crate) setup: Setup,
    pub(crate) hatch: OwnedFd,
    pub(crate) clients: Clients,
    pub(crate) ledger: Ledger,
    pub(crate) write_caches: WriteCaches,
    pub(crate) turns: Turns,
    pub(crate) paths: Paths,
    pub(crate) watches: Watches,
    pub(crate) crew: Crew,
    pub(crate) waiters: Waiters,
    /// Where the data is, if the file system maps it.
    pub(crate) mapped_device: OnceLock<File>,
    reception: OnceLock<Reception>,
}

impl Door {
    /// From what the [`Lobby`](crate::Lobby) gives. It touches nothing yet.
    pub fn new(setup: Setup, [board, hatch]: [OwnedFd; 2], log: &OpLog) -> io::Result<Arc<Door>> {
        if setup.version != greeting::VERSION {
            return Err(io::Error::other("its rings are not this mount's; mount it anew"));
        }
        Ok(Arc::new(Door {
            ledger: Ledger::new(log.table(TABLES - 1), setup.salt),
            crew: Crew::new(setup.options.most_workers(), setup.options.workers.unwrap_or(1))?,
            setup,
            hatch,
            clients: Clients::default(),
            write_caches: WriteCaches::new(log.table(TABLES - 2)),
            turns: Turns::new(Board::map(board)?),
            paths: Paths::default(),
            watches: Watches::default(),
            waiters: Waiters::default(),
            mapped_device: OnceLock::new(),
            reception: OnceLock::new(),
        }))
    }

    /// Puts the door's layer on a streamed file system, whose `map` may tell of `device`.
    pub fn stack(
        self: &Arc<Self>,
        base: Box<dyn FileSystem>,
        device: Option<File>,
    ) -> Box<dyn FileSystem> {
        device.into_iter().for_each(|device| _ = self.mapped_device.set(device));
        Box::new(Layered(Recalling { base, door: self.clone() }))
    }

    /// Takes the clients. No other server may serve any more.
    pub fn attach(self: &Arc<Self>, session: &Session) -> io::Result<()> {
        let _ = self.reception.set(Reception::open(self)?);
        self.restore_handles(session);
        self.restore_write_caches();
        session.share_with(self.clone());
        Ok(())
    }

    /// Ends the requests that a dead server had begun to carry out.
    pub fn resume(&self, session: &Session) {
        self.turns.board.end_all_changes();
        self.serve_inherited(session, |client, ticket| {
            session.is_marked(client.visitor(Some(ticket), 0).id)
        });
    }

    /// Serves the rest. A shadow leaves out those that ask for durability, which it cannot give.
    pub fn catch_up(&self, session: &Session, is_shadow: bool) {
        self.serve_inherited(session, |client, ticket| {
            let request = |copy| Request::decode(client.ring.read_request(ticket.slot, copy));
            !(is_shadow && matches!(request(&mut [0; _]), Ok(Request::Sync { .. })))
        });
        // One of these may be what has killed the last server.
        self.visit_for_all(session, |visit| self.recall_all(visit.fs()));
    }

    fn serve_inherited(&self, session: &Session, is_due: impl Fn(&Client, Ticket) -> bool) {
        let mut desk = Desk::default();
        for client in self.clients.all().iter() {
            for pending in client.pending().filter(|&ticket| is_due(client, ticket)) {
                if let Some(mut ticket) = client.claim(pending.slot) {
                    ticket.is_inherited = true;
                    self.serve_slot(session, client, ticket, &mut desk);
                }
            }
        }
    }

    /// Starts the threads, which serve until the session ends.
    pub fn run(self: &Arc<Self>, session: &Arc<Session>) -> io::Result<()> {
        for client in self.clients.all().iter() {
            client.pending().for_each(|ticket| _ = client.ring.bell(0).ring(ticket.slot));
        }
        self.waiters.start()?;
        (0..self.crew.active()).try_for_each(|index| self.hire(session, index))?;
        self.spawn("manager", session, |door, session| {
            let complain = |error: &_| log::warn!("cannot add a worker: {error}");
            door.manage(&session, |index| door.hire(&session, index).inspect_err(complain).is_ok());
        })?;
        self.spawn("reception", session, |door, session| {
            let Some(reception) = door.reception.get() else { return };
            let _ = reception.run(&door, &session, |client| {
                let (waiters, door, session) = (&door.waiters, door.clone(), session.clone());
                waiters.give(move |_| {
                    door.reception.get().iter().for_each(|it| it.see_off(&door, &session, &client));
                });
            });
        })
    }

    fn hire(self: &Arc<Self>, session: &Arc<Session>, index: usize) -> io::Result<()> {
        let worker = Worker::new(self.clone(), session.clone(), index)?;
        thread::Builder::new().name(format!("direct-{index}")).spawn(|| worker.run()).map(drop)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        session: &Arc<Session>,
        run: fn(Arc<Door>, Arc<Session>),
    ) -> io::Result<()> {
        let (door, session) = (self.clone(), session.clone());
        thread::Builder::new().name(name.into()).spawn(move || run(door, session)).map(drop)
    }

    /// For work that is no client's.
    pub(crate) fn visit_for_all(&self, session: &Session, work: impl FnOnce(Visit)) {
        let (caller, opcode) = (Caller::default(), opcodes::FLUSH);
        let visitor = Visitor { caller, groups: &[], id: 1 << 62, opcode, is_inherited: true };
        session.visit(visitor, work);
    }
}

impl OtherDoor for Door {
    fn take_turn(&self, visit: &Visit, footprint: Footprint) -> Box<dyn Turn + '_> {
        let mut held = Box::new(Held::default());
        let inodes = match footprint {
            Footprint::Reads(ino) => {
                held.read = Some(self.turns.read(ino));
                return held;
            }
            Footprint::Changes(inodes) => inodes,
            Footprint::Reshapes(inodes) => {
                held.reshaping = Some(self.turns.shape.write());
                self.turns.board.reshape();
                self.paths.clear(visit);
                inodes
            }
        };
        held.change = Some(self.turns.change(inodes));
        for &ino in inodes.iter().filter(|&&ino| self.crew.has(ino)) {
            self.recall(visit.fs(), ino);
            self.close_parked(visit, ino);
        }
        held
    }

    fn invalidate(&self, ino: Option<Ino>) {
        self.paths.distrust();
        self.turns.board.reshape();
        ino.into_iter().for_each(|ino| self.turns.board.note_change(ino));
    }

    fn note_watcher(&self, visit: &Visit, ino: Ino, watcher: Watcher) {
        self.mark_watched(visit, ino, watcher);
    }

    fn has_writer(&self, ino: Ino) -> bool {
        self.crew.has(ino) && self.clients.all().iter().any(|client| client.writes(ino))
    }

    fn ioctl(&self, ino: Ino, command: u32, argument: &mut [u8]) -> bool {
        (ino, command) == (Ino::ROOT, greeting::IOCTL)
            && postcard::to_slice(&self.setup.address, argument).is_ok()
    }

    fn handles_dir(&self) -> &'static str {
        greeting::HANDLES_DIR
    }

    fn pin_handle(&self, visit: &Visit, key: u64, caller: Caller) -> Option<(Ino, OpenFlags)> {
        let (client, file) = self.handle(key)?;
        let owner = client.peer.caller;
        let is_its_thread = || fs::exists(format!("/proc/{}/task/{}", owner.pid, caller.pid));
        (owner.uid == caller.uid && (owner.pid == caller.pid || is_its_thread().ok()?))
            .then_some(())?;
        let is_open = file.is_open.read();
        is_open.then(|| (visit.pin_again(file.ino), file.flags))
    }

    fn stand_back(&self, dir: Ino) {
        self.turns.cede(dir);
    }

    fn end(&self, fs: &dyn FileSystem, cx: &Context) {
        self.turns.board.reshape();
        self.recall_all(fs);
        for client in self.clients.all().iter() {
            for file in client.handles.lock().take().unwrap_or_default().values() {
                self.ledger.remove(file.key);
                file.release(fs, &cx.on_behalf_of(client.peer.caller));
            }
            let _ = rustix::net::shutdown(&client.socket, rustix::net::Shutdown::Both);
        }
        self.crew.end();
    }
}
