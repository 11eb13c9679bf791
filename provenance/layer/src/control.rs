//! Serves the control ioctl, whose messages are in [`protocol`](crate::protocol). No request can
//! change or remove an event.

use alloc::{vec, vec::Vec};
use core::ops::ControlFlow::{self, Break, Continue};

use serde::Serialize;
use wappa::{Context, Errno, FileSystem, PrivateChange, Result, SyncLevel};

use crate::access_filter::{AccessFilter, MAX_GROWTH};
use crate::event::Event;
use crate::journal::{Item, position_after};
use crate::protocol::{Identities, MAX_EVENT_BYTES, MAX_INODES, Page, Request};
use crate::recorder::{Recorder, WriteMode};

pub struct Control<'a, F> {
    pub recorder: &'a Recorder<F>,
    pub cx: &'a Context<'a>,
    pub owner: u32,
}

fn answer(value: &impl Serialize, buffer: &mut [u8]) -> Result<()> {
    postcard::to_slice(value, buffer).map(drop).map_err(|_| Errno::ERANGE)
}

impl<F: FileSystem> Control<'_, F> {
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

    fn access_filter(&self) -> AccessFilter<'_> {
        AccessFilter::new(&self.recorder.storage.base, self.cx, self.is_trusted())
    }

    #[inline(never)]
    fn remember(&self, is_on: bool) -> Result<()> {
        // Check this first: `check_writable` would make the host wait for the thaw, and an upgrade
        // of a frozen mount must be refused at once.
        if self.recorder.lock_state().write_mode == WriteMode::Frozen {
            return Err(Errno::EBUSY);
        }
        self.cx.check_writable()?;
        // Store the header first, since a volume requires the layer only once it has a record.
        self.recorder.maintain(self.cx);
        self.recorder.remember(self.cx, is_on)?;
        self.recorder.storage.base.sync(self.cx, SyncLevel::Durable)
    }

    #[inline(never)]
    fn identify(&self, inodes: &[u64]) -> Identities {
        self.access_filter().identify(inodes)
    }

    #[inline(never)]
    fn append(&self, events: &[u8]) -> Result<()> {
        if self.cx.caller().uid != 0 {
            return Err(Errno::EPERM);
        }
        let mut item = vec![0; PrivateChange::MAX_VALUE_BYTES];
        let mut is_fit =
            |event: Event| event.action.is_from_tracker() && event.encode(&mut item).is_some();
        if !Event::all_in(events).all(|event| event.is_ok_and(&mut is_fit)) {
            return Err(Errno::EINVAL);
        }
        Event::all_in(events).flatten().for_each(|event| self.recorder.note_event(self.cx, &event));
        Ok(())
    }

    #[inline(never)]
    fn read(&self, from: u64, buffer: &mut [u8]) -> Result<()> {
        let mut state = self.recorder.state(self.cx);
        let (session, journal) = (state.session, state.journal()?);
        // Copy the waiting items before scanning the stored ones, so that an item that is stored in
        // between is not missed.
        let waiting: Vec<_> =
            journal.seal().iter().filter(|it| it.position >= from).cloned().collect();
        let end = journal.end();
        let max_bytes = MAX_EVENT_BYTES / if self.is_trusted() { 1 } else { MAX_GROWTH };
        let final_until = journal.final_until();
        let mut builder = PageBuilder { next: from, final_until, max_bytes, events: Vec::new() };
        drop(state);

        builder.fill(self, &waiting)?;
        let PageBuilder { next, mut events, .. } = builder;
        let kept_from = self.recorder.storage.first_from(self.cx, 0)?.map_or(0, |(first, _)| first);
        let is_filtered = self.access_filter().filter(&mut events)?;
        answer(&Page { session, kept_from, next, end, is_filtered, events: &events }, buffer)
    }
}

/// Collects the events of one page.
struct PageBuilder {
    next: u64,
    final_until: u64,
    max_bytes: usize,
    events: Vec<u8>,
}

impl PageBuilder {
    /// Merges the stored items with the `waiting` ones.
    fn fill<F: FileSystem>(&mut self, control: &Control<F>, waiting: &[Item]) -> Result<()> {
        self.events.try_reserve_exact(self.max_bytes)?;
        let (mut waiting, mut room) = (waiting.iter().peekable(), Continue(()));
        control.recorder.storage.scan(control.cx, self.next, &mut |position, bytes| {
            let mut earlier = core::iter::from_fn(|| waiting.next_if(|it| it.position < position));
            room = earlier.try_for_each(|item| self.add(item.position, &item.bytes));
            room?;
            room = self.add(position, bytes);
            room
        })?;
        if room.is_continue() && waiting.all(|it| self.add(it.position, &it.bytes).is_continue()) {
            self.next = self.next.max(self.final_until);
        }
        Ok(())
    }

    fn add(&mut self, position: u64, bytes: &[u8]) -> ControlFlow<()> {
        if position < self.next {
            return Continue(());
        }
        if position >= self.final_until || self.events.len() + bytes.len() > self.max_bytes {
            self.next = self.next.max(position.min(self.final_until));
            return Break(());
        }
        self.events.extend_from_slice(bytes);
        self.next = position_after(position, bytes.len());
        Continue(())
    }
}
