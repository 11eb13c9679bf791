//! Serves the control ioctl, whose messages are in [`protocol`](crate::protocol). No request can
//! change or remove an event.

use alloc::{vec, vec::Vec};
use core::ops::ControlFlow::{self, Break, Continue};

use serde::Serialize;
use wappa::{Context, Errno, FileSystem, PrivateChange, Result, SyncLevel};

use crate::censor::Censor;
use crate::event::Event;
use crate::journal::{Item, position_after};
use crate::keeper::{Flow, Keeper};
use crate::protocol::{Identities, MAX_EVENT_BYTES, MAX_INODES, Page, Request};

pub struct Door<'a, F> {
    pub keeper: &'a Keeper<F>,
    pub cx: &'a Context<'a>,
    pub owner: u32,
}

fn answer(value: &impl Serialize, buffer: &mut [u8]) -> Result<()> {
    postcard::to_slice(value, buffer).map(drop).map_err(|_| Errno::ERANGE)
}

impl<F: FileSystem> Door<'_, F> {
    pub fn serve(&self, buffer: &mut [u8]) -> Result<()> {
        match postcard::from_bytes(buffer).map_err(|_| Errno::EINVAL)? {
            Request::Read(from) => self.read(from, buffer),
            Request::Identify(inodes) if inodes.len() > MAX_INODES => Err(Errno::E2BIG),
            Request::Identify(inodes) => answer(&self.identify(&inodes), buffer),
            Request::Append(events) => self.append(events),
            Request::Remember(_) if !self.is_trusted() => Err(Errno::EPERM),
            Request::Remember(is_on) => self.remember(is_on),
        }
    }

    fn is_trusted(&self) -> bool {
        [0, self.owner].contains(&self.cx.caller().uid)
    }

    fn censor(&self) -> Censor<'_> {
        Censor::new(&self.keeper.shelf.base, self.cx, self.is_trusted())
    }

    #[inline(never)]
    fn remember(&self, is_on: bool) -> Result<()> {
        // Check this first: `check_writable` would make the host wait for the thaw, and an upgrade
        // of a frozen mount must be refused at once.
        if self.keeper.peek().flow == Flow::Frozen {
            return Err(Errno::EBUSY);
        }
        self.cx.check_writable()?;
        // Store the header first, since a volume requires the layer only once it has a record.
        self.keeper.tend(self.cx);
        self.keeper.remember(self.cx, is_on)?;
        self.keeper.shelf.base.sync(self.cx, SyncLevel::Durable)
    }

    #[inline(never)]
    fn identify(&self, inodes: &[u64]) -> Identities {
        self.censor().identify(inodes)
    }

    #[inline(never)]
    fn append(&self, events: &[u8]) -> Result<()> {
        if self.cx.caller().uid != 0 {
            return Err(Errno::EPERM);
        }
        let mut item = vec![0; PrivateChange::MAX_VALUE_BYTES];
        let mut is_fit =
            |event: Event| event.action.is_the_trackers() && event.encode(&mut item).is_some();
        if !Event::all_in(events).all(|event| event.is_ok_and(&mut is_fit)) {
            return Err(Errno::EINVAL);
        }
        Event::all_in(events).flatten().for_each(|event| self.keeper.note_event(self.cx, &event));
        Ok(())
    }

    #[inline(never)]
    fn read(&self, from: u64, buffer: &mut [u8]) -> Result<()> {
        let mut state = self.keeper.state(self.cx);
        let (session, journal) = (state.session, state.journal()?);
        // Copy the waiting items before scanning the stored ones, so that an item that is stored in
        // between is not missed.
        let waiting: Vec<_> =
            journal.seal().iter().filter(|it| it.position >= from).cloned().collect();
        let end = journal.end();
        let mut filling = Filling { next: from, horizon: journal.horizon(), events: Vec::new() };
        drop(state);

        filling.fill(self, &waiting)?;
        let Filling { next, mut events, .. } = filling;
        let kept_from = self.keeper.shelf.first_from(self.cx, 0)?.map_or(0, |(first, _)| first);
        let is_censored = self.censor().filter(&mut events)?;
        answer(&Page { session, kept_from, next, end, is_censored, events: &events }, buffer)
    }
}

/// Collects the events of one page.
struct Filling {
    next: u64,
    horizon: u64,
    events: Vec<u8>,
}

impl Filling {
    /// Merges the stored items with the `waiting` ones.
    fn fill<F: FileSystem>(&mut self, door: &Door<F>, waiting: &[Item]) -> Result<()> {
        self.events.try_reserve_exact(MAX_EVENT_BYTES)?;
        let (mut waiting, mut room) = (waiting.iter().peekable(), Continue(()));
        door.keeper.shelf.scan(door.cx, self.next, &mut |position, bytes| {
            let mut earlier = core::iter::from_fn(|| waiting.next_if(|it| it.position < position));
            room = earlier.try_for_each(|item| self.add(item.position, &item.bytes));
            room?;
            room = self.add(position, bytes);
            room
        })?;
        if room.is_continue() && waiting.all(|it| self.add(it.position, &it.bytes).is_continue()) {
            self.next = self.next.max(self.horizon);
        }
        Ok(())
    }

    fn add(&mut self, position: u64, bytes: &[u8]) -> ControlFlow<()> {
        if position < self.next {
            return Continue(());
        }
        if position >= self.horizon || self.events.len() + bytes.len() > MAX_EVENT_BYTES {
            self.next = self.next.max(position.min(self.horizon));
            return Break(());
        }
        self.events.extend_from_slice(bytes);
        self.next = position_after(position, bytes.len());
        Continue(())
    }
}
