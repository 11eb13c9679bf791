//! One process that has a ring, and the list of them.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::*};
use std::{array, io};

use hashbrown::HashMap;
use wappa::sync::Mutex;
use wappa_oplog::faults;
use wappa_ring::{ANSWER_BYTES, Answer, MAX_WORKERS, Result, Ring, SLOTS};

use crate::counters::Usage;
use crate::handles::Opened;
use crate::peer::Peer;

/// A request's id has 27 bits for it.
pub const MAX_NUMBER: u32 = (1 << 27) - 1;

pub struct Client {
    pub number: u32,
    pub peer: Peer,
    pub ring: Ring,
    pub socket: OwnedFd,
    pub wakeup: OwnedFd,
    /// By its own numbers for them, until it has left.
    pub handles: Mutex<Option<HashMap<u32, Arc<Opened>>>>,
    /// How many of its requests are with the blocking pool.
    pub waiting: AtomicUsize,
    pub usage: Usage,
    /// Ours to believe, unlike the one in the ring.
    home: AtomicUsize,
    claimed: [AtomicU32; SLOTS],
}

/// The duty to answer one request.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub slot: usize,
    pub number: u32,
    /// Whether an earlier server may have begun it.
    pub is_inherited: bool,
}

impl Client {
    /// A new one has touched none of its slots, which need no memory until it does.
    pub fn new(number: u32, peer: Peer, files: Vec<OwnedFd>, is_new: bool) -> io::Result<Client> {
        let [socket, ring, wakeup] = files.try_into().map_err(|_| io::ErrorKind::QuotaExceeded)?;
        let ring = Ring::map(ring)?;
        // A worker that runs takes this back. What was rung for is found by `pending`.
        (1..MAX_WORKERS).for_each(|worker| _ = ring.doorbell(worker).park());
        let last = |slot| if is_new { 0 } else { ring.slot(slot).last_answered() };
        Ok(Client {
            claimed: array::from_fn(|slot| last(slot).into()),
            number,
            peer,
            ring,
            socket,
            wakeup,
            handles: Some(HashMap::new()).into(),
            waiting: 0.into(),
            usage: Usage::default(),
            home: 0.into(),
        })
    }

    /// The worker that serves its calls by name, and gets the files that it opens.
    pub fn home(&self) -> usize {
        self.home.load(Relaxed)
    }

    pub fn set_home(&self, worker: usize) {
        self.home.store(worker, Relaxed);
        self.ring.home().store(worker as u32, Relaxed);
    }

    /// The request in a slot, unless there is none or someone has it.
    #[inline]
    pub fn claim(&self, slot: usize) -> Option<Ticket> {
        let number = self.ring.slot(slot).claim(&self.claimed[slot])?;
        Some(Ticket { slot, number, is_inherited: false })
    }

    /// Whether it has ever had two requests under way. A client takes its lowest free slot.
    #[inline]
    pub fn has_overlapped(&self) -> bool {
        self.claimed[1].load(Relaxed) != 0
    }

    /// The requests that have no answer, without claiming them.
    pub fn pending(&self) -> impl Iterator<Item = Ticket> {
        let ticket = |slot| {
            Some(Ticket { slot, number: self.ring.slot(slot).pending()?, is_inherited: true })
        };
        (0..SLOTS).filter_map(ticket)
    }

    #[inline]
    pub fn answer(&self, ticket: Ticket, answer: &Result<Answer>) {
        faults::served();
        let mut space = [0; ANSWER_BYTES];
        // Every answer fits.
        let bytes = postcard::to_slice(answer, &mut space).map_or(&[][..], |bytes| bytes);
        self.ring.write_answer(ticket.slot, bytes);
        self.ring.slot(ticket.slot).answer(ticket.number);
    }
}

/// Workers keep a copy, and look here only when it has changed.
#[derive(Default)]
pub struct Clients {
    list: Mutex<Arc<[Arc<Client>]>>,
    generation: AtomicU64,
}

impl Clients {
    pub fn all(&self) -> Arc<[Arc<Client>]> {
        self.list.lock().clone()
    }

    pub fn get(&self, number: u32) -> Option<Arc<Client>> {
        self.list.lock().iter().find(|client| client.number == number).cloned()
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub fn add(&self, client: Arc<Client>) {
        self.edit(|list| list.iter().cloned().chain([client]).collect());
    }

    pub fn remove(&self, number: u32) {
        self.edit(|list| list.iter().filter(|it| it.number != number).cloned().collect());
    }

    fn edit(&self, edit: impl FnOnce(&[Arc<Client>]) -> Arc<[Arc<Client>]>) {
        let mut list = self.list.lock();
        *list = edit(&list);
        self.generation.fetch_add(1, SeqCst);
    }
}
