//! The threads that serve requests, and which of them listens for the next.
//!
//! Waking a thread costs more than most requests do. So one thread *listens*, first by polling and
//! then asleep, and serves what it reads by itself while the others stay *idle*. Another is
//! *summoned* to listen in its place when:
//!
//! - the request is of a kind that waits for the device;
//! - it moves much data, or requests keep being there already, and there are processors to spare;
//! - the watchdog finds that nobody has listened for a whole tick, whatever the cause.
//!
//! The watchdog ticks only while requests arrive, so an idle mount has no thread running.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use wappa::guard::Flag;
use wappa::host::Outcome;
use wappa::sync::{Condvar, Mutex};
use wappa_core::Gate;

use crate::connection::{BUFFER_BYTES, Connection};
use crate::parked::{self, Parked};
use crate::reply::Answer;

static SPARE_BUFFERS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Makes the first threads' buffers now. A successor would otherwise do so while applications wait.
pub fn prepare_buffers() {
    let buffers = vec![take_buffer(), take_buffer()];
    *SPARE_BUFFERS.lock() = buffers;
}

fn take_buffer() -> Vec<u8> {
    let spare = SPARE_BUFFERS.lock().pop();
    // Not zeros, whose pages would be missing. The kernel takes no page fault for a thread that
    // is being killed: it fails the request with `EIO`, where it could have been sent again.
    spare.unwrap_or_else(|| vec![1; BUFFER_BYTES])
}

/// Threads that wait for other requests to be served do not count.
const MAX_THREADS: usize = 64;
pub const TICK: Duration = Duration::from_millis(1);
/// Long enough for a program to take its answer and make its next system call.
pub const POLL_TIME: Duration = Duration::from_micros(60);
/// Polling in vain is given up for twice as many requests each time, up to this many.
const MAX_POLL_PAUSE: u32 = 64;
/// One program alone can queue this many: a release, a forget and its next request.
const MAX_STREAK: u32 = 3;

/// What serving a request is likely to take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    Little,
    /// The processor, for a while.
    Copying,
    /// A wait for the device or for a lock.
    Waiting,
}

/// What the threads are for.
pub trait Service: Sync {
    fn connection(&self) -> &Connection;

    fn cost(&self, request: &[u8]) -> Cost;

    /// Hears of a request before the pool stops [reading](Pool::is_reading) it.
    fn arrive(&self, request: &[u8]);

    /// `outcomes` are those of the futures for which the request has been parked.
    fn serve(&self, request: &[u8], outcomes: Vec<Outcome>, answer: &mut Answer);

    /// Takes a parked request that is to be served again, if there is one.
    fn resume_parked(&self) -> Option<parked::Request>;

    /// How many of its threads wait for something that takes no processor.
    fn waiting_threads(&self) -> usize;

    /// Hears of each tick of the watchdog, and returns how soon it needs another even if no request
    /// comes. It must not wait.
    fn tick(&self) -> Option<Duration>;

    /// The connection is gone. This must lead to [`Pool::end`].
    fn disconnected(&self);
}

pub struct Pool {
    /// A thread is inside from before it reads a request until it has answered.
    gate: Arc<Gate>,
    pub parked: Arc<Parked>,
    threads: Mutex<Threads>,
    summons: Condvar,
    /// The threads that listen, or have been summoned to.
    listening: AtomicUsize,
    someone_polls: AtomicBool,
    reading: AtomicUsize,
    /// The threads that wait for other requests to be served.
    dependent: AtomicUsize,
    received: AtomicU64,
    watchdog_sleeps: AtomicBool,
    watchdog: Condvar,
    ended: Flag,
    /// Readable once `ended`.
    end_event: OwnedFd,
    processors: usize,
}

#[derive(Default)]
struct Threads {
    count: usize,
    /// Idle, and not yet summoned.
    idle: usize,
    summoned: usize,
    /// Whether the watchdog is to tick once more before it sleeps.
    needs_tick: bool,
}

impl Pool {
    pub fn new(gate: Arc<Gate>) -> io::Result<Pool> {
        Ok(Pool {
            gate,
            parked: Parked::new()?,
            threads: Mutex::default(),
            summons: Condvar::new(),
            listening: AtomicUsize::new(0),
            someone_polls: AtomicBool::new(false),
            reading: AtomicUsize::new(0),
            dependent: AtomicUsize::new(0),
            received: AtomicU64::new(0),
            watchdog_sleeps: AtomicBool::new(false),
            watchdog: Condvar::new(),
            ended: Flag::new(false),
            end_event: eventfd(0, EventfdFlags::CLOEXEC)?,
            processors: thread::available_parallelism().map_or(1, usize::from),
        })
    }

    /// Serves until `end`. The calling thread is the watchdog.
    pub fn run(&self, service: &dyn Service) {
        thread::scope(|scope| {
            self.summon(scope, service);
            while !self.ended.load(SeqCst) {
                let before = self.received.load(SeqCst);
                thread::sleep(TICK);
                let next_tick = service.tick();
                if self.received.load(SeqCst) != before {
                    continue;
                }
                if self.listening.load(SeqCst) == 0 {
                    self.summon(scope, service);
                } else {
                    self.sleep_until_request(before, next_tick.map(|it| it.saturating_sub(TICK)));
                }
            }
        });
    }

    /// Has the watchdog tick soon, even if no request comes.
    pub fn ask_for_tick(&self) {
        self.threads.lock().needs_tick = true;
        self.watchdog.notify_one();
    }

    pub fn end(&self) {
        let _threads = self.threads.lock();
        self.ended.store(true, SeqCst);
        // An eventfd refuses only when its counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.end_event, &1u64.to_ne_bytes());
        self.summons.notify_all();
        self.watchdog.notify_all();
    }

    /// Runs `wait`, which may not return until other requests have been served.
    pub fn depend_on_others<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.dependent.fetch_add(1, SeqCst);
        let result = self.gate.hold_open(wait);
        self.dependent.fetch_sub(1, SeqCst);
        result
    }

    /// Whether a request may have left the kernel without the service having heard of it.
    pub fn is_reading(&self) -> bool {
        self.reading.load(SeqCst) > 0
    }

    pub fn requests(&self) -> u64 {
        self.received.load(SeqCst)
    }

    pub fn threads(&self) -> usize {
        self.threads.lock().count
    }

    fn sleep_until_request(&self, seen: u64, timeout: Option<Duration>) {
        let mut threads = self.threads.lock();
        self.watchdog_sleeps.store(true, SeqCst);
        let is_idle = self.received.load(SeqCst) == seen && !self.ended.load(SeqCst);
        match timeout {
            _ if !is_idle || std::mem::take(&mut threads.needs_tick) => {}
            Some(timeout) => self.watchdog.wait_for(&mut threads, timeout),
            None => self.watchdog.wait(&mut threads),
        }
        self.watchdog_sleeps.store(false, SeqCst);
    }

    fn note_request(&self) {
        self.listening.fetch_sub(1, SeqCst);
        self.received.fetch_add(1, SeqCst);
        if self.watchdog_sleeps.load(SeqCst) {
            let _threads = self.threads.lock();
            self.watchdog.notify_one();
        }
    }

    /// Whether more threads would only take turns on the processors.
    fn is_crowded(&self) -> bool {
        let threads = self.threads.lock();
        threads.count - threads.idle >= 2 * self.processors + self.dependent.load(SeqCst)
    }

    /// Makes sure that a thread listens, if there can be one more.
    fn summon<'s>(&'s self, scope: &'s Scope<'s, '_>, service: &'s dyn Service) {
        let mut threads = self.threads.lock();
        let uncounted = self.dependent.load(SeqCst) + service.waiting_threads();
        let may_grow = threads.count < MAX_THREADS + uncounted;
        if (threads.idle == 0 && !may_grow)
            || self.listening.compare_exchange(0, 1, SeqCst, SeqCst).is_err()
        {
            return;
        }
        if threads.idle > 0 {
            threads.idle -= 1;
            threads.summoned += 1;
            drop(threads);
            return self.summons.notify_one();
        }
        let builder = thread::Builder::new().name("fuse".into());
        match builder.spawn_scoped(scope, move || self.work(scope, service)) {
            Ok(_) => threads.count += 1,
            Err(error) => {
                self.listening.fetch_sub(1, SeqCst);
                log::debug!("cannot start another thread: {error}");
            }
        }
    }

    fn work<'s>(&'s self, scope: &'s Scope<'s, '_>, service: &'s dyn Service) {
        let mut listener = Listener {
            pool: self,
            service,
            channel: &service.connection().device,
            outcomes: Vec::new(),
            buffer: take_buffer(),
            streak: 0,
            poll_pause: 0,
            polls_to_skip: 0,
        };
        let mut answer = Answer::with_capacity(BUFFER_BYTES);
        loop {
            let request = match listener.next() {
                Ok(Some(len)) => &listener.buffer[..len],
                Ok(None) => return,
                Err(error) => {
                    // Any other error is this process's fault, and a successor can read on.
                    let is_gone = matches!(error, Errno::NODEV | Errno::CONNABORTED);
                    assert!(is_gone, "cannot read a request: {error}");
                    service.disconnected();
                    return self.gate.leave();
                }
            };
            service.arrive(request);
            self.reading.fetch_sub(1, SeqCst);
            self.note_request();
            let cost = service.cost(request);
            let busy = cost == Cost::Copying || listener.streak > MAX_STREAK;
            if cost == Cost::Waiting || (busy && !self.is_crowded()) {
                listener.streak = 0;
                self.summon(scope, service);
            }
            answer.verify();
            service.serve(request, std::mem::take(&mut listener.outcomes), &mut answer);
            self.gate.leave();
            self.listening.fetch_add(1, SeqCst);
        }
    }

    /// Goes idle if another thread listens, and returns whether it did.
    fn idle_if_spare(&self) -> bool {
        let mut threads = self.threads.lock();
        let leave = |listening: usize| (listening > 1).then(|| listening - 1);
        if self.listening.fetch_update(SeqCst, SeqCst, leave).is_err() {
            return false;
        }
        threads.idle += 1;
        while threads.summoned == 0 && !self.ended.load(SeqCst) {
            self.summons.wait(&mut threads);
        }
        threads.summoned = threads.summoned.saturating_sub(1);
        true
    }
}

/// One thread's way to its next request.
struct Listener<'a> {
    pool: &'a Pool,
    service: &'a dyn Service,
    channel: &'a OwnedFd,
    /// If the request in the buffer was parked, its outcomes.
    outcomes: Vec<Outcome>,
    buffer: Vec<u8>,
    /// How many requests in a row were there already.
    streak: u32,
    poll_pause: u32,
    polls_to_skip: u32,
}

impl Listener<'_> {
    /// The length of the next request, or `None` when the pool has ended.
    fn next(&mut self) -> Result<Option<usize>, Errno> {
        self.streak += 1;
        while !self.pool.ended.load(SeqCst) {
            if let Some(len) = self.try_read()? {
                return Ok(Some(len));
            }
            self.streak = 0;
            if let Some(len) = self.poll_briefly()? {
                return Ok(Some(len));
            }
            if !self.pool.idle_if_spare() {
                let watch = |fd| PollFd::new(fd, PollFlags::IN);
                let mut watched =
                    [self.channel, &self.pool.parked.event, &self.pool.end_event].map(watch);
                rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            }
        }
        Ok(None)
    }

    /// Unless there is nothing to read, this leaves the thread inside the gate.
    fn try_read(&mut self) -> Result<Option<usize>, Errno> {
        self.pool.gate.enter();
        self.pool.reading.fetch_add(1, SeqCst);
        if self.pool.parked.has_woken()
            && let Some(parked::Request { bytes, outcomes, .. }) = self.service.resume_parked()
        {
            self.buffer[..bytes.len()].copy_from_slice(&bytes);
            self.outcomes = outcomes;
            return Ok(Some(bytes.len()));
        }
        let read = rustix::io::read(self.channel, &mut self.buffer[..]);
        match read.inspect_err(|_| _ = self.pool.reading.fetch_sub(1, SeqCst)) {
            Ok(len) => Ok(Some(len)),
            // `ENOENT` is for a request that was interrupted while being read.
            Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => {
                self.pool.gate.leave();
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Polling pays only if the program that we wait for has a processor of its own.
    fn poll_briefly(&mut self) -> Result<Option<usize>, Errno> {
        if self.polls_to_skip > 0 {
            self.polls_to_skip -= 1;
            return Ok(None);
        }
        if self.pool.processors == 1 || self.pool.someone_polls.swap(true, SeqCst) {
            return Ok(None);
        }
        let started = Instant::now();
        let mut outcome = Ok(None);
        while outcome == Ok(None) && started.elapsed() < POLL_TIME {
            outcome = self.try_read();
        }
        self.pool.someone_polls.store(false, SeqCst);
        if outcome == Ok(None) {
            self.polls_to_skip = self.poll_pause;
            self.poll_pause = (2 * self.poll_pause).clamp(1, MAX_POLL_PAUSE);
        } else {
            self.poll_pause = 0;
        }
        outcome
    }
}
