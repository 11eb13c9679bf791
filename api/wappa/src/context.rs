//! The call context: everything that a call may depend on besides its arguments and the state.

use serde::{Deserialize, Serialize};

use crate::ioctl::Descriptor;
use crate::wait::{self, Waiter};
use crate::{
    Attr, Checksum, Errno, Handle, OpenFlags, PrivateChange, Result, Timestamp, Transform, sys,
};

/// Who makes a call. Writeback and background work come from root, with pid zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Caller {
    /// The user.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The thread, by the id that the kernel knows it under.
    pub pid: u32,
}

impl Caller {
    /// A caller with these ids.
    pub const fn new(uid: u32, gid: u32, pid: u32) -> Caller {
        Caller { uid, gid, pid }
    }
}

/// The process that makes a call, as the host sees it at that moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// The id that its threads share.
    pub pid: u32,
    /// When it began, in hundredths of a second since boot. It tells apart those with one id.
    pub started: u64,
    /// What `ps` calls it, padded with zeros. The process can choose this.
    pub name: [u8; 16],
    /// The moment, in nanoseconds since boot. Unlike [`Context::now`], it is fine enough to put
    /// calls in order.
    pub seen_ns: u64,
}

impl Process {
    /// A process with these fields.
    pub const fn new(pid: u32, started: u64, name: [u8; 16], seen_ns: u64) -> Process {
        Process { pid, started, name, seen_ns }
    }
}

/// What a host finds out about a caller only when it is asked, since few file systems care.
pub trait Witness {
    /// See [`Context::process`].
    fn process(&self, caller: Caller) -> Process;

    /// Whether `gid` is among the caller's supplementary groups.
    fn has_group(&self, caller: Caller, gid: u32) -> bool;
}

/// A host's hook into one call, for recording it or for replaying it.
pub trait Recorder {
    /// The file system is about to use `proposed`. Recording notes and returns it; a replay
    /// returns what was noted.
    fn choose(&self, proposed: u64) -> u64;

    /// The call made change number `sequence`, which is not yet visible and cannot yet be
    /// committed. The file system holds locks: this must not block or call into it.
    fn publish(&self, sequence: u64);
}

/// A call's only source of time, randomness and fresh numbers, so that a replay can supply the
/// recorded ones.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    caller: Caller,
    now: Timestamp,
    recorder: Option<&'a dyn Recorder>,
    witness: Option<&'a dyn Witness>,
    descriptor: Option<&'a dyn Descriptor>,
    private: &'a [PrivateChange<'a>],
    checksums: &'a [Checksum],
    transform: Option<&'a dyn Transform>,
    waiter: Option<&'a dyn Waiter>,
    handle: Option<Handle>,
    may_park: bool,
    is_direct: bool,
}

impl<'a> Context<'a> {
    /// The context of a call that `caller` makes at `now`.
    pub const fn new(caller: Caller, now: Timestamp) -> Context<'a> {
        Context {
            caller,
            now,
            recorder: None,
            witness: None,
            descriptor: None,
            private: &[],
            checksums: &[],
            transform: None,
            waiter: None,
            handle: None,
            may_park: true,
            is_direct: false,
        }
    }

    /// The context of a call that `caller` makes at present.
    pub fn current(caller: Caller) -> Context<'a> {
        Context::new(caller, Timestamp(sys::realtime_ns()))
    }

    /// The same context, with `recorder` attached.
    pub fn recorded_by(self, recorder: &'a dyn Recorder) -> Context<'a> {
        Context { recorder: Some(recorder), ..self }
    }

    /// The same context, with a host that can say more about the caller.
    pub fn witnessed_by(self, witness: &'a dyn Witness) -> Context<'a> {
        Context { witness: Some(witness), ..self }
    }

    /// The same context, with a host that does its [waits](Self::wait).
    #[doc(hidden)]
    pub fn waiting_through(self, waiter: &'a dyn Waiter) -> Context<'a> {
        Context { waiter: Some(waiter), ..self }
    }

    /// The same context, in which a [wait](Self::wait) holds the thread. It is for a call that has
    /// done something which it must not do twice.
    pub fn without_parking(self) -> Context<'a> {
        Context { may_park: false, ..self }
    }

    /// The same context, of a call that comes through this open file.
    pub fn with_handle(self, handle: Option<Handle>) -> Context<'a> {
        Context { handle, ..self }
    }

    pub(crate) fn through(self, descriptor: &'a dyn Descriptor) -> Context<'a> {
        Context { descriptor: Some(descriptor), ..self }
    }

    /// The same context, of a `read` or `write` that may have come with `O_DIRECT`.
    pub fn direct(self, is_direct: bool) -> Context<'a> {
        Context { is_direct, ..self }
    }

    /// The same context, but of `caller`.
    pub fn on_behalf_of(self, caller: Caller) -> Context<'a> {
        Context { caller, ..self }
    }

    /// The same context, asking the base to commit `private` together with whatever the call
    /// changes. A call that changes no name and no attribute may ignore it. Needs
    /// [`Features::PRIVATE_STORAGE`](crate::Features::PRIVATE_STORAGE).
    pub fn carrying(self, private: &'a [PrivateChange<'a>]) -> Context<'a> {
        Context { private, ..self }
    }

    /// The same context, for a `written` whose blocks have these checksums.
    pub fn with_checksums(self, checksums: &'a [Checksum]) -> Context<'a> {
        Context { checksums, ..self }
    }

    /// In `written`: the checksum of each block that the write touches. Those that are missing are
    /// not known. A replay has none, since it has no data either.
    pub fn checksums(&self) -> &'a [Checksum] {
        self.checksums
    }

    /// The same context, for a base whose data passes through `transform`.
    pub(crate) fn transformed_by(self, transform: Option<&'a dyn Transform>) -> Context<'a> {
        Context { transform, ..self }
    }

    /// Fills whole `sectors` with what the device must hold for `file` to read as zeros from
    /// `offset`. A mapped file system that zeroes blocks itself needs this, since a layer above it
    /// may have a [`Transform`].
    pub fn encode_zeros(&self, file: &Attr, offset: u64, sectors: &mut [u8]) {
        sectors.fill(0);
        self.transform.inspect(|transform| transform.encode(file, offset, sectors));
    }

    /// Who is calling.
    pub fn caller(&self) -> Caller {
        self.caller
    }

    /// The caller's process. Where the host cannot see it, the thread stands for it.
    #[inline]
    pub fn process(&self) -> Process {
        let seen = match self.witness {
            Some(witness) => witness.process(self.caller),
            None => Process { pid: self.caller.pid, ..Process::default() },
        };
        if self.recorder.is_none() {
            return seen;
        }
        let name = u128::from_le_bytes(seen.name);
        let [pid, started, low, high, seen_ns] =
            [seen.pid.into(), seen.started, name as u64, (name >> 64) as u64, seen.seen_ns]
                .map(|number| self.fresh(number));
        let name = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
        Process { pid: pid as u32, started, name, seen_ns }
    }

    /// Whether the caller is in a group, as its main or a supplementary one.
    pub fn caller_is_in(&self, gid: u32) -> bool {
        let among_others = || self.witness.is_some_and(|it| it.has_group(self.caller, gid));
        self.caller.gid == gid || self.fresh(among_others().into()) != 0
    }

    /// In `read`, `write`, `fsync`, `fallocate` and a truncation: the open file that the call comes
    /// through. It needs [`Features::OPEN_FILES`](crate::Features::OPEN_FILES). There may be none
    /// for data that was written to the host's cache, since that belongs to no one file.
    pub fn handle(&self) -> Option<Handle> {
        let is_known = self.fresh(self.handle.is_some().into()) != 0;
        is_known.then(|| Handle(self.fresh(self.handle.unwrap_or_default().0)))
    }

    /// The handle, for code of the host's that is not replayed.
    pub(crate) fn given_handle(&self) -> Option<Handle> {
        self.handle
    }

    /// Waits for a future, such as a request to a remote service, and returns its result.
    ///
    /// The FUSE host *parks* a call that changes nothing: this fails with `EINPROGRESS`, the call
    /// returns that error, and no thread or lock is held meanwhile. When the future has finished,
    /// the host makes the call again, and a wait in the same place with an equal `key` gets the
    /// result at once. So put into `key` all that the future depends on, and let the future do
    /// nothing until it is polled. Any other call holds its thread while it waits.
    ///
    /// If the calling program has got a signal and the wait still lasts a second later, the future
    /// is dropped and the call fails with `EINTR`. A change, `flush` and `fsync` are given up only
    /// if the signal ends the program. All this happens only on the FUSE host.
    pub fn wait<K, T, F>(&self, key: K, future: F) -> Result<T>
    where
        K: PartialEq + Send + 'static,
        T: Clone + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        wait::wait(self.waiter, self.may_park, key, future)
    }

    /// In an `ioctl`: `READ` and `WRITE`, as the caller has opened the file.
    pub fn open_flags(&self) -> OpenFlags {
        let flags = self.descriptor.map_or(OpenFlags::empty(), Descriptor::flags);
        let mode = flags & (OpenFlags::READ | OpenFlags::WRITE);
        OpenFlags::from_bits_truncate(self.fresh(mode.bits().into()) as u32)
    }

    /// In an `ioctl` whose command returns data: fails with `EROFS` unless the caller's mount may be
    /// changed. Ask before changing anything, and return the error. If the cause was a freeze, the
    /// host makes the call again after the thaw.
    pub fn check_writable(&self) -> Result<()> {
        let is_refused = self.descriptor.is_some_and(|it| it.check_writable().is_err());
        if self.fresh(is_refused.into()) == 0 { Ok(()) } else { Err(Errno::EROFS) }
    }

    /// The time of the call. It does not advance during the call.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// A random number, good enough for keys.
    pub fn random(&self) -> u64 {
        self.fresh(sys::random())
    }

    /// Passes a number that depends on timing, such as a new inode's, through the host. Use the
    /// result: in a replay it is the number that was chosen the first time.
    #[inline]
    pub fn fresh(&self, proposed: u64) -> u64 {
        self.recorder.map_or(proposed, |recorder| recorder.choose(proposed))
    }

    /// Tells the host the sequence number of a change; see [`Recorder::publish`].
    #[inline]
    pub fn publish(&self, sequence: u64) {
        if let Some(recorder) = self.recorder {
            recorder.publish(sequence);
        }
    }

    /// Whether a `read` or `write` should reach the device before it returns. That changes no
    /// result, unless the device fails.
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// What a layer has asked to be committed with this call.
    pub fn private(&self) -> &'a [PrivateChange<'a>] {
        self.private
    }
}
