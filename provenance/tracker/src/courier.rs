//! Forwards the tracker's events to the mount's record, and learns from that record which processes
//! have used the mount.
//!
//! The mount is held open only during each exchange, so that it can be unmounted in between.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use wappa::{OpenFlags, PrivateChange};
use wappa_prov::tracker::Door;
use wappa_provenance::event::{Action, Event, ProcessId};
use wappa_provenance::protocol::MAX_EVENT_BYTES;

use crate::latecomers;
use crate::sieve::{Bearing, Sieve, encode};

pub struct Courier {
    top: PathBuf,
    pub device: u64,
    session: u64,
    position: u64,
    /// When the tracker began. `confirmed_ns` is the end of the last `Tracked` event that it
    /// stored.
    since_ns: u64,
    vouched_ns: Option<u64>,
    last_call_ns: u64,
    /// Whether the kernel may skip a probe without counting it, so that events may be missing at
    /// any time.
    has_silent_losses: bool,
}

impl Courier {
    pub fn new(dir: &Path) -> Result<Courier> {
        let mut door = Door::open(dir)?;
        let (session, position) = door.read(u64::MAX).map(|page| (page.session, page.end))?;
        let (top, device) = (door.top, door.device);
        Ok(Courier {
            top,
            device,
            session,
            position,
            since_ns: 0,
            vouched_ns: None,
            last_call_ns: 0,
            has_silent_losses: !crate::probes::kernel_counts_skips(),
        })
    }

    /// Notes that the probes are running from now on.
    pub fn begin(&mut self) {
        self.since_ns = crate::now_ns();
    }

    /// Makes one exchange with the mount. `drain` must feed all pending reports of the probes to
    /// the filter. Fails once the mount, or its layer, is gone.
    pub fn visit(
        &mut self,
        drain: impl FnOnce() -> Result<()>,
        sieve: &RefCell<Sieve>,
    ) -> Result<()> {
        let (mut door, now_ns) = (Door::open(&self.top)?, crate::now_ns());
        // The probes report a process before it calls the layer. So draining after reading the
        // record ensures that the filter knows every caller.
        let callers = self.callers(&mut door)?;
        drain()?;
        let sieve = &mut *sieve.borrow_mut();
        callers.into_iter().for_each(|(process, bearing)| sieve.admit(process, bearing, now_ns));

        let mut events = std::mem::take(&mut sieve.passed);
        for process in sieve.latecomers.drain(..) {
            latecomers::describe(process, self.since_ns, &mut events);
        }
        let (process, unix_ms) = (ProcessId::default(), crate::unix_ms(now_ns));
        let event = |action| Event { at_ns: now_ns, unix_ms, process, uid: 0, name: &[], action };
        let has_new_calls = self.vouched_ns.is_none_or(|vouched_ns| vouched_ns < self.last_call_ns);
        let may_have_lost = self.has_silent_losses && (has_new_calls || !events.is_empty());
        if std::mem::take(&mut sieve.has_lost) || may_have_lost {
            encode(&Event { at_ns: crate::now_ns(), ..event(Action::Loss) }, &mut events);
        }
        if has_new_calls {
            encode(&event(Action::Tracked { since_ns: self.since_ns }), &mut events);
            self.vouched_ns = Some(now_ns);
        }
        deliver(&mut door, &events)
    }

    fn callers(&mut self, door: &mut Door) -> Result<Vec<(ProcessId, Bearing)>> {
        let (mut callers, mut end) = (Vec::new(), None);
        while end.is_none_or(|end| self.position < end) {
            let page = door.read(self.position)?;
            ensure!(page.session == self.session, "recording has stopped and started again");
            for event in
                Event::all_in(page.events).flatten().filter(|it| !it.action.is_the_trackers())
            {
                self.last_call_ns = self.last_call_ns.max(event.at_ns);
                callers.push((event.process, bearing(&event.action)));
            }
            callers.dedup();
            if std::mem::replace(&mut self.position, page.next) == page.next {
                break;
            }
            end = end.or(Some(page.end));
        }
        Ok(callers)
    }
}

fn bearing(action: &Action) -> Bearing {
    match *action {
        Action::Open { flags, .. } | Action::Close { flags, .. }
            if flags & OpenFlags::WRITE.bits() != 0 =>
        {
            Bearing::Inputs
        }
        Action::Create { .. } | Action::Truncate { .. } => Bearing::Inputs,
        _ => Bearing::Command,
    }
}

fn deliver(door: &mut Door, events: &[u8]) -> Result<()> {
    let mut parcel = Vec::new();
    for event in Event::all_in(events).flatten() {
        encode(&event, &mut parcel);
        if parcel.len() + PrivateChange::MAX_VALUE_BYTES > MAX_EVENT_BYTES {
            door.append(&std::mem::take(&mut parcel))?;
        }
    }
    Ok(if parcel.is_empty() { Ok(()) } else { door.append(&parcel) }?)
}
