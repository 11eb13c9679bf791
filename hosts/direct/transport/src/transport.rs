//! The server's part: how the transport starts and ends, and what the core needs from it.
//!
//! A server that follows a dead one goes through these steps, and any other leaves out the middle two:
//!
//! ```text
//! attach     before FUSE serves     takes the clients, their handles and their write caches
//! resume     likewise               ends the requests that had begun a change, before others lock their inodes
//! catch_up   once FUSE's old        serves the other requests that wait, and which may be what killed
//!            requests have ended    the last server
//! run                               starts the workers
//! ```

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::{io, thread};

use wappa::sync::Mutex;
use wappa::{Context, FileSystem, Ino, Layered, OpenFlags};
use wappa_core::{Core, DirectTransport, Request, Watcher};
use wappa_oplog::{OpLog, TABLES};
use wappa_ring::handshake::{self, Address};
use wappa_ring::{Cache, LeaseTable, Request as RingRequest};

use crate::Setup;
use crate::blocking_pool::BlockingPool;
use crate::calls::Scratch;
use crate::client::{Client, Clients, Ticket};
use crate::connections::Connections;
use crate::handle_table::HandleTable;
use crate::origin::Origin;
use crate::paths::Paths;
use crate::unchanged::Unchanged;
use crate::watches::Watches;
use crate::worker::Worker;
use crate::worker_pool::WorkerPool;
use crate::write_caches::{Recalling, WriteCaches};
use crate::yielded::Yielded;

/// The direct transport of one server.
pub struct Transport {
    pub(crate) setup: Setup,
    /// That of the present supervisor.
    pub(crate) address: Mutex<Address>,
    pub(crate) control: OwnedFd,
    pub(crate) clients: Clients,
    pub(crate) handle_table: HandleTable,
    pub(crate) write_caches: WriteCaches,
    pub(crate) leases: LeaseTable,
    /// Whether the manager has to recall the leases when their term is over.
    pub(crate) has_expiring_leases: AtomicBool,
    pub(crate) yielded: Yielded,
    pub(crate) unchanged: Unchanged,
    pub(crate) paths: Paths,
    pub(crate) watches: Watches,
    pub(crate) pool: WorkerPool,
    pub(crate) blocking_pool: BlockingPool,
    /// Where the data is, if the file system maps it.
    pub(crate) mapped_device: OnceLock<File>,
    /// The user who has mounted it.
    pub(crate) owner: u32,
    connections: OnceLock<Connections>,
}

impl Transport {
    /// From what the [`Listener`](crate::Listener) gives. It touches nothing yet.
    pub fn new(
        setup: Setup,
        [lease_table, control]: [OwnedFd; 2],
        log: &OpLog,
    ) -> io::Result<Arc<Transport>> {
        if setup.version != handshake::VERSION {
            return Err(io::Error::other("its rings are not this mount's; mount it anew"));
        }
        Ok(Arc::new(Transport {
            handle_table: HandleTable::new(log.table(TABLES - 1), setup.salt),
            pool: WorkerPool::new(
                setup.options.most_workers(),
                setup.options.workers.unwrap_or(1),
            )?,
            address: setup.address.into(),
            setup,
            control,
            clients: Clients::default(),
            write_caches: WriteCaches::new(log.table(TABLES - 2)),
            leases: LeaseTable::map(lease_table)?,
            has_expiring_leases: false.into(),
            yielded: Yielded::default(),
            unchanged: Unchanged::new(),
            paths: Paths::default(),
            watches: Watches::default(),
            blocking_pool: BlockingPool::default(),
            mapped_device: OnceLock::new(),
            owner: rustix::process::geteuid().as_raw(),
            connections: OnceLock::new(),
        }))
    }

    /// Puts the transport's layer on a streamed file system, whose `map` may tell of `device`.
    pub fn stack(
        self: &Arc<Self>,
        base: Box<dyn FileSystem>,
        device: Option<File>,
    ) -> Box<dyn FileSystem> {
        device.into_iter().for_each(|device| _ = self.mapped_device.set(device));
        Box::new(Layered(Recalling { base, transport: self.clone() }))
    }

    /// Takes the clients. No other server may serve any more.
    pub fn attach(&self, core: &Core) -> io::Result<()> {
        let _ = self.connections.set(Connections::open(self)?);
        self.restore_handles(core);
        self.restore_write_caches();
        Ok(())
    }

    /// Ends the requests that a dead server had begun to carry out.
    pub fn resume(&self, core: &Core) {
        self.leases.end_all_changes();
        // This server may not have placed all blocks where the last one told its clients they are.
        self.leases.recall_all();
        self.serve_inherited(core, |client, ticket| {
            core.is_marked(Origin::of(client, Some(ticket)).id)
        });
    }

    /// Serves the rest. A shadow leaves out those that ask for durability, which it cannot give.
    pub fn catch_up(&self, core: &Core, is_shadow: bool) {
        self.serve_inherited(core, |client, ticket| {
            let request = |copy| RingRequest::decode(client.ring.read_request(ticket.slot, copy));
            !(is_shadow && matches!(request(&mut [0; _]), Ok(RingRequest::Sync { .. })))
        });
        // One of these may be what has killed the last server.
        self.recall_each(core, |_| true);
    }

    fn serve_inherited(&self, core: &Core, is_due: impl Fn(&Client, Ticket) -> bool) {
        let mut scratch = Scratch::default();
        for client in self.clients.all().iter() {
            for pending in client.pending().filter(|&ticket| is_due(client, ticket)) {
                if let Some(mut ticket) = client.claim(pending.slot) {
                    ticket.is_inherited = true;
                    self.serve_slot(core, client, ticket, &mut scratch);
                }
            }
        }
    }

    /// Starts the threads, which serve until the core ends.
    pub fn run(self: &Arc<Self>, core: &Arc<Core>) -> io::Result<()> {
        for client in self.clients.all().iter() {
            client.pending().for_each(|ticket| _ = client.ring.doorbell(0).ring(ticket.slot));
        }
        self.blocking_pool.start()?;
        (0..self.pool.active()).try_for_each(|index| self.start_worker(core, index))?;
        self.spawn("manager", core, |transport, core| {
            let complain = |error: &_| log::warn!("cannot add a worker: {error}");
            transport.manage(&core, |index| {
                transport.start_worker(&core, index).inspect_err(complain).is_ok()
            });
        })?;
        self.spawn("connections", core, |transport, core| {
            let Some(connections) = transport.connections.get() else { return };
            let _ = connections.run(&transport, &core, |client| {
                let (blocking_pool, transport, core) =
                    (&transport.blocking_pool, transport.clone(), core.clone());
                blocking_pool.submit(move |_| {
                    transport
                        .connections
                        .get()
                        .iter()
                        .for_each(|it| it.release(&transport, &core, &client));
                });
            });
        })
    }

    fn start_worker(self: &Arc<Self>, core: &Arc<Core>, index: usize) -> io::Result<()> {
        let worker = Worker::new(self.clone(), core.clone(), index)?;
        thread::Builder::new().name(format!("direct-{index}")).spawn(|| worker.run()).map(drop)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        core: &Arc<Core>,
        run: fn(Arc<Transport>, Arc<Core>),
    ) -> io::Result<()> {
        let (transport, core) = (self.clone(), core.clone());
        thread::Builder::new().name(name.into()).spawn(move || run(transport, core)).map(drop)
    }
}

impl DirectTransport for Transport {
    fn begin_change(&self, ino: Ino) {
        self.leases.begin_change(ino);
    }

    fn end_change(&self, ino: Ino) {
        self.leases.end_change(ino);
    }

    fn recall(&self, request: &Request, ino: Ino) {
        if self.pool.has(ino) {
            self.recall_cache(request.fs, ino);
            self.close_parked(request, ino);
        }
    }

    fn invalidate_paths(&self, request: &Request) {
        self.leases.recall_all();
        self.paths.clear(request);
    }

    fn make_room(&self, request: &Request, bytes: u64) {
        self.recall_if_space_is_low(request, bytes);
    }

    fn invalidate(&self, ino: Option<Ino>) {
        self.paths.distrust();
        self.leases.recall_all();
        ino.into_iter().for_each(|ino| self.leases.note_change(ino));
    }

    fn note_watcher(&self, request: &Request, ino: Ino, watcher: Watcher) {
        self.mark_watched(request, ino, watcher);
    }

    fn take_change(&self, ino: Ino) -> bool {
        self.unchanged.insert(ino)
    }

    fn has_writer(&self, ino: Ino) -> bool {
        self.pool.has(ino) && self.clients.all().iter().any(|client| client.writes(ino))
    }

    fn ioctl(&self, ino: Ino, command: u32, argument: &mut [u8]) -> bool {
        (ino, command) == (Ino::ROOT, handshake::IOCTL)
            && postcard::to_slice(&*self.address.lock(), argument).is_ok()
    }

    fn handles_dir(&self) -> &'static str {
        handshake::HANDLES_DIR
    }

    fn pin_handle(&self, request: &Request, key: u64) -> Option<(Ino, OpenFlags)> {
        let (client, file) = self.handle(key)?;
        let (owner, caller) = (client.peer.caller, request.cx.caller());
        let is_its_thread = || fs::exists(format!("/proc/{}/task/{}", owner.pid, caller.pid));
        (owner.uid == caller.uid && (owner.pid == caller.pid || is_its_thread().ok()?))
            .then_some(())?;
        let is_open = file.is_open.read();
        is_open.then(|| request.core.pin(file.ino)).map(|()| (file.ino, file.flags))
    }

    fn yield_directory(&self, dir: Ino) {
        self.yielded.add(dir);
    }

    fn before_handover(&self, core: &Core) {
        self.recall_each(core, Cache::overwrites);
    }

    fn end(&self, fs: &dyn FileSystem, cx: &Context) {
        self.leases.recall_all();
        self.recall_all(fs);
        for client in self.clients.all().iter() {
            for file in client.handles.lock().take().unwrap_or_default().values() {
                self.handle_table.remove(file.key);
                file.release(fs, &cx.on_behalf_of(client.peer.caller));
            }
            let _ = rustix::net::shutdown(&client.socket, rustix::net::Shutdown::Both);
        }
        self.pool.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only one thread at a time may be changing an entry of the lease table.
    #[test]
    fn inodes_that_share_a_lease_share_a_lock() {
        for ino in (1..5000u64).map(|it| Ino(it.wrapping_mul(0x1234_5678_9abc_def1))) {
            let namesake = Ino(LeaseTable::place(ino).into());
            assert_eq!(LeaseTable::place(namesake), LeaseTable::place(ino));
            assert_eq!(wappa_core::stripe(namesake), wappa_core::stripe(ino));
        }
    }
}
