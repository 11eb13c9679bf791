//! Traces: the calls on one mount, with what they read from its device. `docs/internals/recovery.md` has the
//! format.

use alloc::{sync::Arc, vec::Vec};

use serde::{Deserialize, Serialize};

use super::observed::Observer;
use super::{ContextRecord, Op, Reply};
use crate::block::{BlockDevice, Geometry};
use crate::sync::Mutex;
use crate::{
    Caller, Context, Declaration, FileSystem, Mount, Options, Recorder, Result, Span, Start,
    Timestamp, crc32c,
};

/// What a trace begins with. The last byte is the version.
pub const MAGIC: &[u8; 12] = b"WAPPA\0TRACE\x01";
/// An entry's length and checksum.
pub const FRAME_BYTES: usize = 8;

/// How a file system was started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are those of a declaration, a mount and its device")]
pub struct Setting<'a> {
    pub name: &'a str,
    pub version: &'a str,
    #[serde(borrow)]
    pub context: ContextRecord<'a>,
    pub source: &'a [u8],
    pub options: Options,
    pub read_only: bool,
    pub is_resuming: bool,
    pub cache_bytes: u64,
    /// The device's bytes, and those of its sector.
    pub device: Option<(u64, u32)>,
}

/// A part of a trace.
// The order of the variants is the encoding: add new ones at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry<'a> {
    /// A line for people.
    Note(&'a str),
    /// The calls from here on went to this file system.
    Setting(#[serde(borrow)] Setting<'a>),
    /// What the device had at an offset. The first reading of a place counts.
    Read(u64, #[serde(with = "serde_bytes")] &'a [u8]),
    /// A call begins. If no `Return` follows, it never ended.
    Call(Caller, Timestamp, #[serde(borrow)] Op<'a>),
    /// It has taken a number from its context.
    Chosen(u64),
    /// It has ended.
    Return(Result<Reply>),
    /// The next change that the host's journal had, for the file system to redo as it starts.
    Change(#[serde(with = "serde_bytes")] &'a [u8]),
}

/// Where a trace goes.
pub trait Sink: Send + Sync + 'static {
    /// Whether it takes any more.
    fn is_open(&self) -> bool;

    /// Appends `bytes` in one piece, where a crash of the file system cannot lose them.
    fn append(&self, bytes: &[u8]);

    /// Ends the trace, since an entry could not be made.
    fn abandon(&self);
}

impl Entry<'_> {
    /// The entry, with its length and its checksum before it.
    pub fn framed(&self) -> Option<Vec<u8>> {
        let size = postcard::ser_flavors::Size::default();
        let len: usize = postcard::serialize_with_flavor(self, size).ok()?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(FRAME_BYTES + len).ok()?;
        bytes.resize(FRAME_BYTES + len, 0);
        let (frame, body) = bytes.split_at_mut(FRAME_BYTES);
        let checksum = crc32c(0, postcard::to_slice(self, body).ok()?);
        frame[..4].copy_from_slice(&u32::try_from(len).ok()?.to_le_bytes());
        frame[4..].copy_from_slice(&checksum.to_le_bytes());
        Some(bytes)
    }

    /// Adds to `out` the entries of a call that was made earlier.
    pub fn frame_call(
        out: &mut Vec<u8>,
        context: &ContextRecord,
        op: Op,
        result: Option<Result<Reply>>,
    ) {
        let chosen = context.chosen.iter().copied().map(Entry::Chosen);
        let entries = [Entry::Call(context.caller, context.now, op)].into_iter().chain(chosen);
        for bytes in entries.chain(result.map(Entry::Return)).filter_map(|it| it.framed()) {
            out.extend_from_slice(&bytes);
        }
    }

    /// How many bytes follow a frame.
    pub fn length([a, b, c, d, ..]: [u8; FRAME_BYTES]) -> u32 {
        u32::from_le_bytes([a, b, c, d])
    }

    /// The entry in those bytes, unless they are damaged.
    pub fn unframed([.., a, b, c, d]: [u8; FRAME_BYTES], body: &[u8]) -> Option<Entry<'_>> {
        let is_intact = crc32c(0, body) == u32::from_le_bytes([a, b, c, d]);
        is_intact.then(|| Entry::decode(body))?
    }

    /// The entry in bytes that have been checked.
    pub fn decode(body: &[u8]) -> Option<Entry<'_>> {
        postcard::from_bytes(body).ok()
    }
}

/// Writes a trace. As an [`Observer`] it lets one call run at a time, so that their order is known.
#[derive(Clone)]
pub struct Tracer(Arc<Shared>);

struct Shared {
    sink: Arc<dyn Sink>,
    turn: Mutex<()>,
    hides_data: bool,
    is_report: bool,
}

impl Tracer {
    /// Appends to a trace that has its [`MAGIC`]. If the mount has a key, zeros stand for the data
    /// of reads and writes.
    pub fn new(sink: Arc<dyn Sink>, mount: &Mount) -> Tracer {
        Tracer::of_kind(sink, mount, false)
    }

    /// Likewise, for the report of a death. That must not change how the requests in flight are
    /// served, so the host goes on using backing files.
    pub fn for_report(sink: Arc<dyn Sink>, mount: &Mount) -> Tracer {
        Tracer::of_kind(sink, mount, true)
    }

    fn of_kind(sink: Arc<dyn Sink>, mount: &Mount, is_report: bool) -> Tracer {
        let hides_data = !mount.key.is_empty();
        Tracer(Arc::new(Shared { sink, turn: ().into(), hides_data, is_report }))
    }

    /// Appends an entry.
    #[inline(never)]
    pub fn write(&self, entry: &Entry) {
        if self.0.sink.is_open() {
            match entry.framed() {
                Some(bytes) => self.0.sink.append(&bytes),
                None => self.0.sink.abandon(),
            }
        }
    }

    /// Notes what is read from the mount's device from now on.
    pub fn watch(&self, mount: &mut Mount) {
        if let Some(device) = mount.devices.first_mut() {
            *device = Arc::new(Watched { device: device.clone(), tracer: self.clone() });
        }
    }

    /// Writes the [`Setting`] of a file system that has started in `context`.
    #[inline(never)]
    pub fn describe(&self, declaration: &Declaration, context: ContextRecord, mount: &Mount) {
        let geometry = mount.devices.first().map(|device| device.geometry());
        self.write(&Entry::Setting(Setting {
            name: declaration.name(),
            version: declaration.version(),
            context,
            source: &mount.source,
            options: mount.options.clone(),
            read_only: mount.read_only,
            is_resuming: mount.start == Start::Resuming,
            cache_bytes: mount.cache_bytes,
            device: geometry.map(|it| (it.bytes, it.sector_bytes)),
        }));
    }

    #[inline(never)]
    fn begin(&self, cx: &Context, op: &Op) {
        let call = |op: Op| self.write(&Entry::Call(cx.caller(), cx.now(), op));
        match *op {
            Op::Write { ino, offset, data } if self.0.hides_data => {
                self.zeros(data.len())
                    .iter()
                    .for_each(|data| call(Op::Write { ino, offset, data }));
            }
            Op::WriteInline { ino, data } if self.0.hides_data => {
                self.zeros(data.len()).iter().for_each(|data| call(Op::WriteInline { ino, data }));
            }
            _ => call(op.clone()),
        }
    }

    #[inline(never)]
    fn end(&self, op: &Op, result: &Result<Reply>) {
        let result = match (op, result) {
            (Op::Read { .. }, Ok(Reply::Bytes(data))) if self.0.hides_data => {
                self.zeros(data.len()).map(|zeros| Ok(Reply::Bytes(zeros)))
            }
            _ => Some(result.clone()),
        };
        result.into_iter().for_each(|result| self.write(&Entry::Return(result)));
    }

    /// Without the memory for them, the trace ends.
    fn zeros(&self, len: usize) -> Option<Vec<u8>> {
        let mut zeros = Vec::new();
        zeros.try_reserve_exact(len).inspect_err(|_| self.0.sink.abandon()).ok()?;
        zeros.resize(len, 0);
        Some(zeros)
    }
}

impl Observer for Tracer {
    fn wants_reads(&self) -> bool {
        self.0.sink.is_open()
    }

    fn wants_backed_data(&self) -> bool {
        !self.0.is_report && self.wants_reads()
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        if !self.0.sink.is_open() {
            return op.apply(fs, cx);
        }
        let _turn = self.0.turn.lock();
        self.begin(cx, op);
        let listening = Listening { tracer: self, outer: cx };
        let result = op.apply(fs, &cx.recorded_by(&listening));
        self.end(op, &result);
        result
    }
}

struct Listening<'a> {
    tracer: &'a Tracer,
    outer: &'a Context<'a>,
}

impl Recorder for Listening<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        let number = self.outer.fresh(proposed);
        self.tracer.write(&Entry::Chosen(number));
        number
    }

    fn publish(&self, sequence: u64) {
        self.outer.publish(sequence);
    }
}

struct Watched {
    device: Arc<dyn BlockDevice>,
    tracer: Tracer,
}

#[deny(clippy::missing_trait_methods, reason = "a call left out would not be forwarded")]
impl BlockDevice for Watched {
    fn geometry(&self) -> Geometry {
        self.device.geometry()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.device.read(offset, buffer)?;
        self.tracer.write(&Entry::Read(offset, buffer));
        Ok(())
    }

    fn read_direct(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.device.read_direct(offset, buffer)?;
        self.tracer.write(&Entry::Read(offset, buffer));
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.device.write(offset, data)
    }

    fn write_direct(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.device.write_direct(offset, data)
    }

    fn flush(&self) -> Result<()> {
        self.device.flush()
    }

    fn write_all(&self, writes: &[(u64, &[u8])]) -> Result<()> {
        self.device.write_all(writes)
    }

    fn write_through(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.device.write_through(offset, data)
    }

    fn write_out(&self, span: Span) -> Result<()> {
        self.device.write_out(span)
    }

    fn discard(&self, span: Span) -> Result<()> {
        self.device.discard(span)
    }

    fn is_sparse(&self) -> bool {
        self.device.is_sparse()
    }

    fn enlarge(&self, bytes: u64) -> Result<()> {
        self.device.enlarge(bytes)
    }
}
