//! A worker's reads that are with the device.
//!
//! They hold no inode lock, so the blocks may be someone else's by the time they arrive. They therefore
//! arrive in the queue's own memory, and go on to the client only if the file has not changed.

use std::sync::Arc;
use std::time::Instant;

use wappa_queue::Queue;
use wappa_ring::Answer;

use super::Call;
use super::located::Located;
use crate::Transport;
use crate::client::{Client, Ticket};
use crate::handles::Opened;

pub struct Fetch {
    client: Arc<Client>,
    ticket: Ticket,
    file: Arc<Opened>,
    since: u64,
    located: Located,
    answer: Answer,
    started: Instant,
}

impl Fetch {
    pub(super) fn new(call: &Call, file: &Arc<Opened>, located: Located, answer: Answer) -> Fetch {
        let Call { client, ticket, since, .. } = *call;
        Fetch {
            client: client.clone(),
            ticket,
            file: file.clone(),
            since,
            located,
            answer,
            started: Instant::now(),
        }
    }
}

pub struct Fetches {
    pub queue: Queue,
    /// By tag.
    under_way: hashbrown::HashMap<u64, Fetch>,
    last_tag: u64,
}

impl Fetches {
    pub fn new(queue: Queue) -> Fetches {
        Fetches { queue, under_way: Default::default(), last_tag: 0 }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.under_way.is_empty()
    }

    pub(super) fn start(&mut self, fetch: Fetch, bypass: bool) -> bool {
        self.last_tag += 1;
        let is_started =
            self.queue.read(self.last_tag, fetch.located.address, fetch.located.len, bypass);
        self.under_way.extend(is_started.then_some((self.last_tag, fetch)));
        is_started
    }

    /// Tells `ended` of each that has, with its start and whether it is answered. If not, it has to be
    /// served anew.
    pub fn complete(
        &mut self,
        transport: &Transport,
        mut ended: impl FnMut(&Arc<Client>, Ticket, Instant, bool),
    ) {
        self.queue.complete(&mut |tag, bytes| {
            let Some(Fetch { client, ticket, file, since, located, answer, started }) =
                self.under_way.remove(&tag)
            else {
                return;
            };
            let is_same = file.is_open.try_read().is_some_and(|is_open| *is_open)
                && transport.leases.grant(file.ino, since).is_some();
            let bytes = bytes.ok().filter(|_| is_same).and_then(|it| located.verified(it));
            if let Some(bytes) = bytes {
                client.ring.data(ticket.slot).copy_from(0, bytes);
                client.answer(ticket, &Ok(answer));
            }
            ended(&client, ticket, started, bytes.is_some());
        });
    }
}
