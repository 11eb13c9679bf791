//! A thread that watches the rings. It polls briefly after each request, and then sleeps.
//!
//! It takes a request from a doorbell only where an upgrade waits for it, or else the successor would
//! never hear of that request.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::thread::CpuSet;
use wappa::{Ino, OpenFlags};
use wappa_core::Core;
use wappa_queue::{Queue, Route};
use wappa_ring::{Answer, Error, Polling, REQUEST_BYTES, Request};

use crate::Transport;
use crate::calls::{Fetches, Scratch, Served};
use crate::client::{Client, Ticket};
use crate::worker_pool::WorkerState;

/// Long enough for a program to take its answer and make its next call.
const POLL_TIME: Duration = Duration::from_micros(60);
/// How many doorbells it looks at for each look at the clock and the device.
const SPINS: usize = 32;
/// A worker that has served only one client for this long makes that client's `fsync` itself.
const ALONE_AFTER: Duration = Duration::from_secs(1);

pub struct Worker {
    transport: Arc<Transport>,
    core: Arc<Core>,
    index: usize,
    clients: Arc<[Arc<Client>]>,
    generation: Option<u64>,
    /// Watches their eventfds, the pool's wake-up and the device queue.
    watcher: OwnedFd,
    polling: Polling,
    last_client: Option<u32>,
    /// When it last went from one client to another.
    shared_at: Option<Instant>,
    scratch: Scratch,
    request: Box<[u8; REQUEST_BYTES]>,
}

fn watch(watcher: &OwnedFd, source: impl std::os::fd::AsFd) -> io::Result<()> {
    // By edges, so nobody has to read an eventfd, and every worker hears it.
    Ok(epoll::add(watcher, source, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?)
}

impl Worker {
    pub fn new(transport: Arc<Transport>, core: Arc<Core>, index: usize) -> io::Result<Worker> {
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&watcher, &transport.pool.wakeup)?;
        let (clients, scratch, request) = (Arc::default(), Scratch::default(), Box::new([0; _]));
        Ok(Worker {
            transport,
            core,
            index,
            clients,
            generation: None,
            watcher,
            polling: Polling::default(),
            last_client: None,
            shared_at: None,
            scratch,
            request,
        })
    }

    pub fn run(mut self) {
        self.set_up();
        let core = self.core.clone();
        while !self.transport.pool.has_ended() {
            self.update_clients();
            self.complete_fetches();
            if self.index >= self.transport.pool.active() && !self.is_fetching() {
                self.park();
            } else if self.is_rung() || self.poll() {
                core.gate.inside(|| self.sweep(false));
            } else {
                self.sleep();
            }
        }
    }

    fn set_up(&mut self) {
        let cpus = &self.transport.setup.options.pin;
        if let Some(&cpu) = cpus.iter().cycle().nth(self.index) {
            let mut only = CpuSet::new();
            only.set(cpu);
            if let Err(error) = rustix::thread::sched_setaffinity(None, &only) {
                log::warn!("cannot pin a worker to processor {cpu}: {error}");
            }
        }
        let open =
            |device| Queue::new(device).and_then(|it| watch(&self.watcher, &it).map(|()| it));
        match self.transport.mapped_device.get().map(open).transpose() {
            Ok(queue) => self.scratch.fetches = queue.map(Fetches::new),
            Err(error) => log::info!("a worker has no device queue, and waits for reads: {error}"),
        }
    }

    fn state(&self) -> &WorkerState {
        &self.transport.pool.workers[self.index]
    }

    fn is_fetching(&self) -> bool {
        self.scratch.fetches.as_ref().is_some_and(Fetches::is_busy)
    }

    #[inline]
    fn update_clients(&mut self) {
        let generation = Some(self.transport.clients.generation());
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.set_clients(self.transport.clients.all());
        }
    }

    fn set_clients(&mut self, new: Arc<[Arc<Client>]>) {
        let is_in = |list: &[Arc<Client>], client| list.iter().any(|it| Arc::ptr_eq(it, client));
        let common = self.clients.iter().zip(&*new).take_while(|(a, b)| Arc::ptr_eq(a, b)).count();
        let (before, after) = (&self.clients[common..], &new[common..]);
        for gone in before.iter().filter(|it| !is_in(after, it)) {
            let _ = epoll::delete(&self.watcher, &gone.wakeup);
        }
        for client in after.iter().filter(|it| !is_in(before, it)) {
            if let Err(error) = watch(&self.watcher, &client.wakeup) {
                log::warn!("cannot watch a client, which has to use the kernel: {error}");
                let _ = rustix::net::shutdown(&client.socket, rustix::net::Shutdown::Both);
            }
        }
        self.clients = new;
    }

    #[inline]
    fn is_rung(&self) -> bool {
        self.clients.iter().any(|client| client.ring.doorbell(self.index).needs_attention())
    }

    /// Returns whether to look at everything again, and not to sleep.
    fn poll(&mut self) -> bool {
        if self.scratch.fetches.as_ref().is_some_and(|it| it.queue.must_poll()) {
            rustix::thread::sched_yield();
            return true;
        }
        if !self.polling.is_worth_it() {
            return false;
        }
        let (started, mut has_paid) = (Instant::now(), false);
        while !has_paid && started.elapsed() < POLL_TIME {
            let look = |_| {
                std::hint::spin_loop();
                self.is_rung()
            };
            has_paid = (0..=SPINS / self.clients.len().max(1)).any(look) || self.complete_fetches();
        }
        self.polling.note(has_paid);
        has_paid
    }

    fn sleep(&self) {
        if self.clients.iter().all(|client| client.ring.doorbell(self.index).go_to_sleep()) {
            let _ = epoll::wait(&self.watcher, &mut [MaybeUninit::uninit(); 32], None);
        }
    }

    fn park(&mut self) {
        self.update_clients();
        self.core.clone().gate.inside(|| self.sweep(true));
        if !self.is_fetching() {
            self.set_clients(Arc::default());
            self.generation = None;
            self.transport.pool.sleep_while(|| self.index >= self.transport.pool.active());
        }
    }

    /// Serves what each client has rung for, once. So none can keep the others waiting.
    fn sweep(&mut self, is_last: bool) {
        let clients = self.clients.clone();
        let doorbell = |client: &Client| client.ring.doorbell(self.index).needs_attention();
        let mut waiting = clients.iter().filter(|client| doorbell(client)).count() as u32;
        for client in clients.iter() {
            let doorbell = client.ring.doorbell(self.index);
            let mut slots = if is_last { doorbell.park() } else { doorbell.take() };
            waiting = waiting.saturating_sub((slots != 0).into());
            while slots != 0 {
                let slot = slots.trailing_zeros() as usize;
                slots &= slots - 1;
                if let Some(ticket) = client.claim(slot) {
                    self.state().heartbeat.begin(client);
                    self.transport.pool.wake_manager();
                    self.serve(client, ticket, waiting + slots.count_ones());
                    self.state().heartbeat.end();
                }
            }
        }
    }

    fn serve(&mut self, client: &Arc<Client>, ticket: Ticket, behind: u32) {
        let (transport, started) = (&*self.transport, Instant::now());
        if self.last_client.replace(client.number).is_some_and(|last| last != client.number) {
            self.shared_at = Some(started);
        }
        // Nobody is likely to wait behind such a client, and passing on costs it two wake-ups.
        let is_alone = self.shared_at.is_none_or(|at| started - at > ALONE_AFTER)
            && !client.has_overlapped()
            && !self.is_fetching();
        let request = Request::decode(client.ring.read_request(ticket.slot, &mut self.request));
        let file = match request {
            Ok(Request::Read { handle, .. } | Request::Write { handle, .. }) => {
                client.handle(handle)
            }
            _ => None,
        };
        let owner = file
            .as_ref()
            .filter(|_| transport.pool.active() > 1)
            .and_then(|it| transport.pool.owner(it.ino));
        if let Some(owner) = owner.filter(|&owner| owner != self.index) {
            return client.answer(ticket, &Ok(Answer::Redirect(owner as u8)));
        }
        let is_direct = file.as_ref().is_some_and(|it| it.flags.contains(OpenFlags::DIRECT));
        match request {
            Ok(Request::Sync { .. }) if !is_alone => self.pass_on(client, ticket, started),
            Ok(Request::Write { .. }) if is_direct => self.pass_on(client, ticket, started),
            _ => match transport.serve(&self.core, client, ticket, request, &mut self.scratch) {
                Served::Answered(outcome) => self.state().note_end(outcome.err(), started),
                Served::WouldWait => self.pass_on(client, ticket, started),
                Served::Queued => {}
            },
        }
        self.account(client, file.map(|it| it.ino), started, behind);
    }

    fn pass_on(&self, client: &Arc<Client>, ticket: Ticket, started: Instant) {
        self.transport.pass_on(&self.core, self.index, client, ticket, started);
    }

    /// Returns whether any has ended.
    fn complete_fetches(&mut self) -> bool {
        let Some(mut fetches) = self.scratch.fetches.take_if(|it| it.is_busy()) else {
            return false;
        };
        let mut any = false;
        self.core.gate.inside(|| {
            fetches.complete(&self.transport, |client, ticket, started, is_answered| {
                any = true;
                match is_answered {
                    true => self.state().note_end(None, started),
                    false => self.pass_on(client, ticket, started),
                }
            });
        });
        for route in Route::ALL.into_iter().filter(|_| any) {
            self.state().counters.queued_reads[route as usize]
                .store(fetches.queue.served(route), Relaxed);
        }
        self.scratch.fetches = Some(fetches);
        any
    }

    #[inline]
    fn account(&self, client: &Client, file: Option<Ino>, started: Instant, behind: u32) {
        let busy_ns = started.elapsed().as_nanos() as u64;
        client.usage.add(busy_ns);
        self.state().counters.usage.add(busy_ns);
        let mut load = self.state().load.lock();
        let flow = load.flows.entry((client.number, file)).or_default();
        *flow = (flow.0.saturating_add(1), flow.1 + busy_ns);
        load.behind += u64::from(behind);
    }
}

impl WorkerState {
    #[inline]
    pub fn note_end(&self, error: Option<Error>, started: Instant) {
        self.counters.note_latency(started.elapsed().as_nanos() as u64);
        if error == Some(Error::Declined) {
            self.counters.declined.fetch_add(1, Relaxed);
        }
    }
}
