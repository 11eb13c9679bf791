//! Whose request it is, and its way into the core.

use wappa::host::Witness;
use wappa::{Caller, Context, Ino, Process, Result};
use wappa_core::{Core, ENOTCONN, Effect, Header, Holder, RESENT, Request};
use wappa_oplog::faults;
use wappa_ring::Request as RingRequest;

use crate::client::{Client, Ticket};

/// Tells these requests' ids from the kernel's.
const DIRECT: u64 = 1 << 62;

/// The opcode of the FUSE request that is most like a request, for crash reports, and its effect.
pub type Kind = (u32, Effect);

/// A close may bring cached writes.
pub const CLOSE: Kind = (18, Effect::Changes);
const FLUSH: Kind = (25, Effect::Reads);

#[inline]
pub fn kind_of(request: &RingRequest) -> Kind {
    use RingRequest::*;
    match request {
        Stat(_) | Access { .. } => (1, Effect::Reads),
        StatFile { .. } | Locate { .. } | NameImage => (3, Effect::Reads),
        SetLen { .. } | SetAttr { .. } => (4, Effect::Changes),
        Mkdir { .. } => (9, Effect::Changes),
        Unlink(_) => (10, Effect::Changes),
        Rename { .. } => (12, Effect::Changes),
        // An open may make the file.
        Open { .. } => (14, Effect::Changes),
        Read { .. } => (15, Effect::Reads),
        Write { .. } => (16, Effect::Changes),
        Close { .. } => CLOSE,
        Sync { .. } => (20, Effect::Syncs),
        SetXattr { .. } => (21, Effect::Changes),
        GetXattr { .. } => (22, Effect::Reads),
        ListXattrs { .. } => (23, Effect::Reads),
        List { .. } => (28, Effect::Reads),
        Map { .. } => (37, Effect::Reads),
        Examine { .. } => (44, Effect::Reads),
        Allocate { .. } => (43, Effect::Changes),
        Copy { .. } => (47, Effect::Changes),
    }
}

#[derive(Clone, Copy)]
pub struct Origin<'a> {
    caller: Caller,
    /// The caller's supplementary groups.
    groups: &'a [u32],
    pub id: u64,
}

impl<'a> Origin<'a> {
    /// With no ticket, it is the server's own work for this client, which any server may have begun.
    #[inline]
    pub fn of(client: &'a Client, ticket: Option<Ticket>) -> Origin<'a> {
        let request = ticket.map_or(0, |it| u64::from(it.number) << 3 | it.slot as u64);
        let resent = if ticket.is_none_or(|it| it.is_inherited) { RESENT } else { 0 };
        let id = resent | DIRECT | u64::from(client.number) << 35 | request;
        Origin { caller: client.peer.caller, groups: &client.peer.groups, id }
    }

    /// Runs work that is no client's as a request, whose id depends only on `subject`.
    pub fn serve_own(core: &Core, subject: Ino, work: impl FnOnce(Request)) -> Result<()> {
        let id = RESENT | DIRECT | (subject.0 % (1 << 35));
        Origin { caller: Caller::default(), groups: &[], id }.serve(core, FLUSH, work)
    }

    /// Has `serve` make the calls and answer. Fails instead as [`Core::serve`] does.
    #[inline]
    pub fn serve(
        self,
        core: &Core,
        (opcode, effect): Kind,
        serve: impl FnOnce(Request),
    ) -> Result<()> {
        let (id, ino, holder) = (self.id, Ino(0), Holder::Direct);
        let attempt = core.begin(Header { id, opcode, ino, effect, holder });
        let cx = core.context(self.caller, false);
        let known = Known { cx, groups: self.groups };
        let outcome = match core.is_shut_down() {
            true => Err(ENOTCONN),
            false => core.serve(&attempt, cx.witnessed_by(&known), serve),
        };
        attempt.unlock();
        faults::served();
        faults::answered();
        attempt.end();
        outcome
    }
}

/// A client's groups were settled when it connected, so they need no look at `/proc`.
struct Known<'a> {
    cx: Context<'a>,
    groups: &'a [u32],
}

impl Witness for Known<'_> {
    fn process(&self, caller: Caller) -> Process {
        self.cx.on_behalf_of(caller).process()
    }

    fn has_group(&self, _: Caller, gid: u32) -> bool {
        self.groups.contains(&gid)
    }
}
