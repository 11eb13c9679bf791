//! Forwards the tracker's events to the mount's record, and learns from that record which processes
//! have used the mount.
//!
//! The mount is held open only during each exchange, so that it can be unmounted in between.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use wappa::{OpenFlags, PrivateChange};
use wappa_prov::tracker::Control;
use wappa_provenance::event::{Action, Event, ProcessId};
use wappa_provenance::protocol::MAX_EVENT_BYTES;

use crate::filter::{Filter, Relevance, encode};
use crate::preexisting;

pub struct Forwarder {
    top: PathBuf,
    pub device: u64,
    session: u64,
    position: u64,
    /// When the tracker began. `confirmed_ns` is the end of the last `Tracked` event that it
    /// stored.
    since_ns: u64,
    confirmed_ns: Option<u64>,
    last_call_ns: u64,
    /// Whether the kernel may skip a probe without counting it, so that events may be missing at
    /// any time.
    has_silent_losses: bool,
}

impl Forwarder {
    pub fn new(dir: &Path) -> Result<Forwarder> {
        let mut control = Control::open(dir)?;
        let (session, position) = control.read(u64::MAX).map(|page| (page.session, page.end))?;
        let (top, device) = (control.top, control.device);
        Ok(Forwarder {
            top,
            device,
            session,
            position,
            since_ns: 0,
            confirmed_ns: None,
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
    pub fn exchange(
        &mut self,
        drain: impl FnOnce() -> Result<()>,
        filter: &RefCell<Filter>,
    ) -> Result<()> {
        let (mut control, now_ns) = (Control::open(&self.top)?, crate::now_ns());
        // The probes report a process before it calls the layer. So draining after reading the
        // record ensures that the filter knows every caller.
        let callers = self.callers(&mut control)?;
        drain()?;
        let filter = &mut *filter.borrow_mut();
        callers
            .into_iter()
            .for_each(|(process, relevance)| filter.mark_relevant(process, relevance, now_ns));

        let mut events = std::mem::take(&mut filter.passed);
        for process in filter.preexisting.drain(..) {
            preexisting::describe(process, self.since_ns, &mut events);
        }
        let (process, unix_ms) = (ProcessId::default(), crate::unix_ms(now_ns));
        let event = |action| Event { at_ns: now_ns, unix_ms, process, uid: 0, name: &[], action };
        let has_new_calls =
            self.confirmed_ns.is_none_or(|confirmed_ns| confirmed_ns < self.last_call_ns);
        let may_have_lost = self.has_silent_losses && (has_new_calls || !events.is_empty());
        if std::mem::take(&mut filter.has_lost) || may_have_lost {
            encode(&Event { at_ns: crate::now_ns(), ..event(Action::Loss) }, &mut events);
        }
        if has_new_calls {
            encode(&event(Action::Tracked { since_ns: self.since_ns }), &mut events);
            self.confirmed_ns = Some(now_ns);
        }
        deliver(&mut control, &events)
    }

    fn callers(&mut self, control: &mut Control) -> Result<Vec<(ProcessId, Relevance)>> {
        let (mut callers, mut end) = (Vec::new(), None);
        while end.is_none_or(|end| self.position < end) {
            let page = control.read(self.position)?;
            ensure!(page.session == self.session, "recording has stopped and started again");
            for event in
                Event::all_in(page.events).flatten().filter(|it| !it.action.is_from_tracker())
            {
                self.last_call_ns = self.last_call_ns.max(event.at_ns);
                callers.push((event.process, relevance(&event.action)));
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

fn relevance(action: &Action) -> Relevance {
    match *action {
        Action::Open { flags, .. } | Action::Close { flags, .. }
            if flags & OpenFlags::WRITE.bits() != 0 =>
        {
            Relevance::Inputs
        }
        Action::Create { .. } | Action::Truncate { .. } => Relevance::Inputs,
        _ => Relevance::Command,
    }
}

fn deliver(control: &mut Control, events: &[u8]) -> Result<()> {
    let mut batch = Vec::new();
    for event in Event::all_in(events).flatten() {
        encode(&event, &mut batch);
        if batch.len() + PrivateChange::MAX_VALUE_BYTES > MAX_EVENT_BYTES {
            control.append(&std::mem::take(&mut batch))?;
        }
    }
    Ok(if batch.is_empty() { Ok(()) } else { control.append(&batch) }?)
}
