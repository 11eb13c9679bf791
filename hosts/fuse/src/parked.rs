//! Requests that wait without a thread: for a future, or for a byte-range lock.
//!
//! A parked request has changed nothing, so it is kept as its bytes, and served from the start when
//! it is resumed. An upgrade passes those bytes on, and after a crash the kernel sends them again.
//!
//! The file system never waits for a lock. A request for one is resumed after each local change of
//! locks, and now and then for the sake of holders elsewhere.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use wappa::host::{Outcome, Pending};
use wappa::sync::Mutex;

pub const LOCK_RETRY: Duration = Duration::from_millis(100);

pub struct Parked {
    state: Mutex<State>,
    has_woken: AtomicBool,
    /// Readable while `has_woken`.
    pub event: OwnedFd,
    lock_changes: AtomicU64,
}

#[derive(Default)]
struct State {
    requests: BTreeMap<u64, Request>,
    woken: VecDeque<u64>,
    /// A future may wake its request while a thread is polling it.
    polling: Vec<(u64, bool)>,
}

#[derive(Default)]
pub struct Request {
    pub bytes: Vec<u8>,
    /// There is none if it waits for a lock.
    pub future: Option<Pending>,
    pub outcomes: Vec<Outcome>,
    /// When it is resumed at the latest.
    pub deadline: Option<Instant>,
}

/// A request, in an upgrade.
#[derive(Serialize, Deserialize)]
pub struct SavedRequest {
    pub unique: u64,
    pub request: Vec<u8>,
    pub is_interrupted: bool,
}

struct RequestWaker(Weak<Parked>, u64);

impl Wake for RequestWaker {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().iter().for_each(|parked| parked.wake(self.1));
    }
}

impl Parked {
    pub fn new() -> io::Result<Arc<Parked>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (state, has_woken, lock_changes) = Default::default();
        Ok(Arc::new(Parked { state, has_woken, event, lock_changes }))
    }

    /// Parks a request. If its future has finished, it is woken at once.
    pub fn park(self: &Arc<Self>, id: u64, mut request: Request) {
        let is_ready = request.future.is_some() && self.poll(id, &mut request);
        let state = &mut *self.state.lock();
        let was_woken =
            state.polling.extract_if(.., |it| it.0 == id).fold(false, |any, it| any | it.1);
        state.requests.insert(id, request);
        if is_ready || was_woken {
            self.queue(state, id);
        }
    }

    /// Polls a request's future, and returns whether that has finished.
    fn poll(self: &Arc<Self>, id: u64, request: &mut Request) -> bool {
        self.state.lock().polling.push((id, false));
        let waker = Waker::from(Arc::new(RequestWaker(Arc::downgrade(self), id)));
        let cx = &mut task::Context::from_waker(&waker);
        let Some(Poll::Ready(outcome)) = request.future.as_mut().map(|it| it.as_mut().poll(cx))
        else {
            return false;
        };
        request.future = None;
        request.outcomes.push(outcome);
        true
    }

    pub fn wake(&self, id: u64) {
        let state = &mut *self.state.lock();
        match state.polling.iter_mut().find(|it| it.0 == id) {
            Some((_, was_woken)) => *was_woken = true,
            None => self.queue(state, id),
        }
    }

    fn queue(&self, state: &mut State, id: u64) {
        if state.requests.contains_key(&id) {
            state.woken.push_back(id);
            if !self.has_woken.swap(true, SeqCst) {
                // An eventfd refuses only when its counter is full.
                let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
            }
        }
    }

    #[inline]
    pub fn has_woken(&self) -> bool {
        self.has_woken.load(SeqCst)
    }

    /// Takes a request that has been woken. Its future, if it still has one, is yet to be polled.
    pub fn take_woken(&self) -> Option<(u64, Request)> {
        let State { requests, woken, .. } = &mut *self.state.lock();
        let next =
            std::iter::from_fn(|| woken.pop_front()).find_map(|id| requests.remove_entry(&id));
        if woken.is_empty() && self.has_woken.swap(false, SeqCst) {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
        next
    }

    /// Wakes the requests whose deadlines have passed, and returns how long it is until the next.
    pub fn wake_overdue(&self) -> Option<Duration> {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        let take_overdue =
            |(&id, it): (&u64, &mut Request)| it.deadline.take_if(|it| *it <= now).map(|_| id);
        let overdue: Vec<_> = state.requests.iter_mut().filter_map(take_overdue).collect();
        overdue.into_iter().for_each(|id| self.queue(state, id));
        state.requests.values().filter_map(|it| it.deadline).min().map(|next| next - now)
    }

    /// A number that changes whenever a lock has.
    pub fn lock_changes(&self) -> u64 {
        self.lock_changes.load(SeqCst)
    }

    pub fn locks_changed(&self) {
        self.lock_changes.fetch_add(1, SeqCst);
        let state = &mut *self.state.lock();
        let for_locks = state.requests.iter().filter(|(_, request)| request.future.is_none());
        let ids: Vec<_> = for_locks.map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.queue(state, id));
    }

    pub fn count(&self) -> usize {
        self.state.lock().requests.len()
    }

    /// The bytes of all requests. No thread may be serving one.
    pub fn list(&self) -> Vec<(u64, Vec<u8>)> {
        self.state.lock().requests.iter().map(|(&id, it)| (id, it.bytes.clone())).collect()
    }

    /// Takes all requests, for the end of the mount.
    pub fn take_all(&self) -> BTreeMap<u64, Request> {
        std::mem::take(&mut self.state.lock().requests)
    }
}
