//! The calls on a mount as a whole.

use alloc::{boxed::Box, format, sync::Arc, vec::Vec};
use core::time::Duration;

use wappa::block::{BlockDevice, Geometry};
use wappa::host::{Records, Restart};
use wappa::op::ContextRecord;
use wappa::{
    Config, Context, DataPath, Declaration, Errno, Failure, Features, FileSystem, Ino, Invalidate,
    Mount, Name, Options, Result, Start, Timestamp,
};

use super::{Call, Instance, Module, Offer, files};
use crate::{abi, device::Device, recovery::Recovery, report::Reporters, runtime, trace};

unsafe extern "C" {
    fn wappa_invalidate(ino: u64, name: *const u8, len: usize);
}

struct KernelCaches;

impl KernelCaches {
    fn invalidate(ino: Ino, name: &[u8]) {
        // SAFETY: the host copies the name.
        unsafe { wappa_invalidate(ino.0, name.as_ptr(), name.len()) }
    }
}

impl Invalidate for KernelCaches {
    fn inode(&self, ino: Ino) {
        Self::invalidate(ino, b"");
    }

    fn entry(&self, dir: Ino, name: Name) {
        Self::invalidate(dir, name.as_bytes());
    }

    fn readiness(&self, _: Ino) {
        Self::invalidate(Ino(0), b"");
    }
}

/// Runs outside any mount, so it must not allocate, log or panic.
pub fn describe(declaration: &'static Declaration, description: &mut abi::Description) -> u64 {
    runtime::start_logging();
    *description = abi::Description {
        name: abi::Bytes::of(declaration.name()),
        version: abi::Bytes::of(declaration.version()),
        needs_device: declaration.needs_device().into(),
        lacks: if declaration.is_read_only() { abi::LACKS_CHANGES } else { 0 }
            | if declaration.writes_data() { 0 } else { abi::LACKS_DATA_WRITES }
            | if declaration.is_untrusted() { abi::LACKS_TRUST } else { 0 }
            | if declaration.max_directories() > 0 { abi::ON_DIRECTORY } else { 0 }
            | if declaration.max_directories() > 1 { abi::ON_DIRECTORIES } else { 0 },
    };
    abi::ABI_VERSION.into()
}

fn options(settings: &abi::Settings) -> Result<Options, Failure> {
    let not_text = |_| Failure::new(Errno::EINVAL, "the mount options are not UTF-8; retype them");
    str::from_utf8(settings.options.get()).map(Options::new).map_err(not_text)
}

pub fn explain(message: &mut abi::Buffer, failure: &Failure) -> Errno {
    runtime::print_line(message.get(), format_args!("{failure}"));
    failure.errno()
}

#[inline(never)]
fn mount(module: &Module, start: &abi::Start) -> Result<Mount, Failure> {
    let mut devices: Vec<Arc<dyn BlockDevice>> = Vec::new();
    if start.sector_bytes != 0 {
        devices.push(Arc::new(Device(Geometry::new(start.device_bytes, start.sector_bytes))));
    }
    let mut mount = Mount::new(devices)?;
    mount.directories = (module.directories)();
    mount.source = start.source.get().to_vec();
    mount.read_only = start.settings.read_only != 0;
    mount.options = options(&start.settings)?;
    mount.key = start.key.get().to_vec();
    mount.cache_bytes = start.cache_bytes;
    mount.checksums = start.config.features & abi::HOST_CHECKSUMS != 0;
    mount.invalidate = Arc::new(KernelCaches);
    Ok(mount)
}

fn export_config(config: &Config) -> abi::Config {
    let nanos = |lifetime: Option<Duration>| {
        lifetime.and_then(|it| it.as_nanos().try_into().ok()).unwrap_or(abi::FOREVER)
    };
    abi::Config {
        max_file_bytes: config.max_file_bytes,
        entry_lifetime_ns: nanos(config.entry_lifetime),
        attr_lifetime_ns: nanos(config.attr_lifetime),
        min_seconds: Timestamp::MIN_SECONDS,
        max_seconds: Timestamp::MAX_SECONDS,
        mapped: (config.data_path == DataPath::Mapped).into(),
        // That one is between layers, so an upgrade may change it.
        features: (config.features - Features::PRIVATE_STORAGE).bits(),
        block_bytes: config.block_bytes,
        magic: config.magic,
        uuid: config.uuid,
    }
}

#[inline(never)]
pub fn init(module: &Module, cx: &Context, start: &mut abi::Start, offer: Offer) -> Result<()> {
    let is_shadow = offer.recovery.as_ref().is_some_and(|it| it.is_resuming & abi::AS_SHADOW != 0);
    let shadow = module.declaration.shadow().filter(|_| is_shadow);
    let declaration = shadow.as_ref().unwrap_or(module.declaration);
    begin(module, cx, start, offer, |cx, mount, _, records| {
        let needs_table =
            declaration.is_stateless() && (records.is_some() || !declaration.hands_over());
        let restart = needs_table.then(|| Restart::new(mount, records));
        let fs = declaration.init(cx, mount)?;
        wappa::host::check_recorder(&*fs, cx, mount.read_only).map(|()| (fs, restart))
    })
}

/// A file system that has started, and the table to put in front of it if it is stateless.
type Started = (Box<dyn FileSystem>, Option<Restart>);
type HostRecords = Option<Arc<dyn Records>>;

/// Makes an instance of the file system that `make` starts from the mount and the handed-over state.
pub fn begin(
    module: &Module,
    cx: &Context,
    start: &mut abi::Start,
    offer: Offer,
    make: impl FnOnce(&Context, &mut Mount, &[u8], HostRecords) -> Result<Started, Failure>,
) -> Result<()> {
    let (declaration, Offer { recovery: offer, report }) = (module.declaration, offer);
    let is_resuming = offer.as_ref().is_some_and(|offer| offer.is_resuming != 0);
    // A version that takes over goes on with the journal, and does not resume it.
    let mut is_recoverable = !declaration.is_stateless() && !start.state.get().is_empty();
    let started = mount(module, start).and_then(|mut mount| {
        mount.start = if is_resuming { Start::Resuming } else { Start::Mounting };
        let reporters = report.map(|services| Reporters::new(services, &mount));
        let reporter = reporters.as_ref().map(|it| it.state.clone());
        let recovery = offer.as_deref().map(|offer| Recovery::of(offer, reporter.clone()));
        mount.journal = recovery.clone().map(|it| it as _);
        // The trace of a mount that is recorded has ended with its first panic.
        let tracer = reporter.or_else(|| trace::tracer(&mount));
        let records = recovery.clone().map(|it| it as _);
        tracer.iter().for_each(|tracer| tracer.watch(&mut mount));
        let (fs, context) =
            ContextRecord::record(cx, |cx| make(cx, &mut mount, start.state.get(), records));
        let (mut fs, restart) = fs?;
        if let Some(tracer) = tracer {
            tracer.describe(declaration, context, &mount);
            fs = wappa::host::observed(fs, reporters.map_or(tracer, |it| it.calls));
        }
        is_recoverable |= restart.is_some() || recovery.is_some_and(|it| it.is_used());
        fs = match restart {
            Some(restart) if is_resuming => restart.recover(declaration, cx, fs),
            Some(restart) => restart.wrap(declaration, fs),
            None => fs,
        };
        Ok(Instance { fs, pages: mount.pages })
    });
    let instance = started.map_err(|failure| explain(&mut start.settings.message, &failure))?;
    if let Some(offer) = offer.filter(|_| is_recoverable) {
        let has_shadow = declaration.shadow().is_some() && !declaration.is_stateless();
        offer.is_taken = 1 | if has_shadow { abi::HAS_SHADOW } else { 0 };
    }
    start.config = export_config(&instance.fs.config());
    start.instance = Box::into_raw(Box::new(instance)).cast();
    Ok(())
}

#[inline(never)]
pub fn remount(declaration: &Declaration, call: &Call, settings: &mut abi::Settings) -> Result<()> {
    let outcome = options(settings).and_then(|options| {
        declaration.check_options(&options)?;
        wappa::host::check_recorder(call.fs, call.cx, settings.read_only != 0)?;
        call.fs.remount(call.cx, settings.read_only != 0, &options)
    });
    outcome.map_err(|failure| explain(&mut settings.message, &failure))
}

#[inline(never)]
pub fn statfs(call: &Call, result: &mut abi::Statfs) -> Result<()> {
    let wappa::StatFs { blocks, blocks_free, blocks_available, files, files_free, .. } =
        call.fs.statfs(call.cx)?;
    *result = abi::Statfs { blocks, blocks_free, blocks_available, files, files_free };
    Ok(())
}

pub fn trim(call: &Call, range: &abi::Range) -> Result<u64> {
    call.fs.trim(call.cx, files::span(range), range.detail)
}

/// Writes as many whole lines as fit.
#[inline(never)]
pub fn counters(call: &Call, buffer: &mut abi::Buffer) -> u64 {
    let (buffer, mut len) = (buffer.get(), 0);
    call.fs.counters(&mut |name, value| {
        let name = name.replace(|c: char| c.is_control() || c == '=', "_");
        let line = format!("counter.{name}={value}\n");
        if let Some(room) = buffer.get_mut(len..len + line.len()) {
            room.copy_from_slice(line.as_bytes());
            len += line.len();
        }
    });
    len as u64
}
