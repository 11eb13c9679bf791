//! Fetching the record, and putting its events in order.

use std::cell::RefCell;
use std::io::{self, Error};
use std::ops::Range;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use wappa_provenance::event::{Action, Event, FileId, Object, ProcessId};

use crate::control::{Control, TrackerRequest, ask_tracker};
use crate::{Cursor, History};

/// How long to wait for a recorded call that is still running.
const RUNNING_CALL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(1);

/// A copy of what this user may see of a mount's record. It keeps the mount busy.
pub struct Record {
    pub(crate) control: RefCell<Control>,
    pub(crate) events: Vec<u8>,
    pub(crate) end: Cursor,
    /// Whether some of the events that were asked for have been dropped.
    pub(crate) lacks_start: bool,
    pub(crate) is_filtered: bool,
    pub(crate) has_tracker: bool,
}

impl Record {
    /// Reads the record of the mount that holds `path`.
    pub fn read(path: impl AsRef<Path>) -> io::Result<Record> {
        let control = Control::open(path.as_ref())?;
        let has_tracker = ask_tracker(control.device, TrackerRequest::CatchUp);
        Ok(Record { has_tracker, ..Record::fetch(control, None)? })
    }

    /// Fails as [`read`](Self::read) would if the mount that holds `path` has no record.
    pub fn check(path: impl AsRef<Path>) -> io::Result<()> {
        Control::open(path.as_ref()).map(drop)
    }

    /// Reads only the events after an earlier record's [`end`](Self::end). If that position is no
    /// longer valid, it reads all events, and [`changes`](Self::changes) begins with
    /// [`Change::Unknown`](crate::Change::Unknown).
    pub fn read_after(path: impl AsRef<Path>, earlier: Cursor) -> io::Result<Record> {
        Record::fetch(Control::open(path.as_ref())?, Some(earlier))
    }

    fn fetch(mut control: Control, earlier: Option<Cursor>) -> io::Result<Record> {
        let now = control.read(u64::MAX)?;
        let (session, end) = (now.session, now.end);
        let from = earlier.filter(|it| it.session == session).map(|it| it.position);
        let (mut position, mut events) = (from.unwrap_or(0), Vec::new());
        let (mut lacks_start, mut is_filtered) = (earlier.is_some() && from.is_none(), false);
        let mut stalled = None;
        loop {
            let page = control.read(position)?;
            if page.session != session {
                return Err(Error::other(
                    "the record was switched off and on meanwhile; try again",
                ));
            }
            events.extend_from_slice(page.events);
            lacks_start |= page.kept_from > position;
            is_filtered |= page.is_filtered;
            let has_moved = page.next != position;
            position = page.next;
            if position >= end
                || stalled.is_some_and(|it: Instant| it.elapsed() > RUNNING_CALL_TIMEOUT)
            {
                break;
            }
            stalled = (!has_moved).then(|| stalled.unwrap_or_else(Instant::now));
            stalled.inspect(|_| thread::sleep(RETRY));
        }
        let (control, end) = (control.into(), Cursor { session, position });
        Ok(Record { control, events, end, lacks_start, is_filtered, has_tracker: false })
    }

    /// Builds the dependency graph, on which queries run.
    pub fn history(&self) -> History<'_> {
        History::new(self)
    }
}

/// The events from one start of recording to the next. Times and process ids can be compared only
/// within a session.
#[derive(Default)]
pub(crate) struct Session {
    /// Each event's time and offset, in the order in which they happened.
    pub order: Vec<(u64, usize)>,
    /// The time ranges in which the tracker ran, in order.
    pub tracked: Vec<Range<u64>>,
    /// The markers for what this user may not see, each with its offset.
    pub markers: Vec<(ProcessId, Access, usize)>,
}

/// What a marker says that a process has done to a hidden file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    Write,
}

pub(crate) fn event_at(events: &[u8], offset: usize) -> Option<(Event<'_>, usize)> {
    let (event, rest) = postcard::take_from_bytes(events.get(offset..)?).ok()?;
    Some((event, events.len() - rest.len()))
}

/// Splits the events into sessions. Also returns whether every event could be decoded.
pub(crate) fn sessions(events: &[u8]) -> (Vec<Session>, bool) {
    let (mut sessions, mut session, mut offset) = (Vec::new(), Session::default(), 0);
    while let Some((event, next)) = event_at(events, offset) {
        match event.action {
            Action::Start if offset > 0 => sessions.push(std::mem::take(&mut session)),
            Action::Start => {}
            Action::Tracked { since_ns } => {
                session.tracked.pop_if(|earlier| earlier.start == since_ns);
                session.tracked.push(since_ns..event.at_ns);
            }
            Action::Read { object: Object::File(FileId::HIDDEN) } => {
                session.markers.push((event.process, Access::Read, offset));
            }
            Action::Write { object: Object::File(FileId::HIDDEN), .. } => {
                session.markers.push((event.process, Access::Write, offset));
            }
            _ => session.order.push((event.at_ns, offset)),
        }
        offset = next;
    }
    sessions.push(session);
    // They are nearly in order already, which this sort makes use of.
    sessions.iter_mut().for_each(|session| session.order.sort());
    (sessions, offset == events.len())
}
