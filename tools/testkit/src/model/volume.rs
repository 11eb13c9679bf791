//! The file system under test, mounted in this process and reached only through `Op`s.
//!
//! The calls of a test's steps go through the hosts' core. Those that examine the result go straight
//! to the file system, so that no fault of the core can hide itself.

use std::sync::Arc;

use fastrand::Rng;
use wappa::block::{BlockDevice, Geometry};
use wappa::op::{Message, Op, Reply};
use wappa::pages::Pages;
use wappa::{
    Caller, Check, Checksum, Config, Context, DataPath, Declaration, Errno, Failure, Features,
    FileSystem, Format, Handover, Mount, Options, PrivateChange, Recorder, Result, Start, Takeover,
    Timestamp,
};

use super::failures::{ColdCache, Injector};
use super::transport::Transport;
use super::{Driving, Rig, Step, Verdict};
use crate::{Image, MemoryJournal, SimDisk};

/// What a new disk holds. No test writes this byte, since it is even.
const BLANK: u8 = 0xee;
const CALLER: Caller = Caller::new(1000, 1001, 1);

/// Draws the random numbers from a seed, so that a run repeats exactly.
struct SeededRandom(wappa::sync::Mutex<Rng>);

impl SeededRandom {
    fn new(seed: u64) -> SeededRandom {
        SeededRandom(Rng::with_seed(seed).into())
    }

    fn context(&self, now: Timestamp) -> Context<'_> {
        Context::new(CALLER, now).recorded_by(self)
    }
}

impl Recorder for SeededRandom {
    fn choose(&self, proposed: u64) -> u64 {
        // A test has no counter and no subvolume's number beyond these, and hardly a random number
        // stays below. The highest bit of a subvolume's number may say that it is read-only.
        if proposed & !(1 << 55) < 1 << 44 { proposed } else { self.0.lock().u64(..) }
    }

    fn publish(&self, _: u64) {}
}

/// What a call returns.
pub trait Answer: TryFrom<Reply, Error = Errno> {}

impl<T: TryFrom<Reply, Error = Errno>> Answer for T {}

/// How a call reaches the file system.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    /// As an application's would.
    Core,
    /// Past the core, with these changes of a layer's.
    Straight(&'a [PrivateChange<'a>]),
    /// Past the core, with the checksums of what was written.
    Completing(&'a [Checksum]),
}

pub struct Volume {
    pub rig: Rig,
    pub disk: Option<Arc<SimDisk>>,
    pub config: Config,
    pub(super) injector: Arc<Injector>,
    transport: Transport,
    pages: Arc<Pages>,
    journal: Option<Arc<MemoryJournal>>,
    /// While the shadow serves, how many more steps it serves.
    shadow_steps: Option<u32>,
    random: SeededRandom,
}

impl Volume {
    /// Formats and mounts a new volume, whose disk records from then on.
    pub fn create(rig: &Rig, seed: u64) -> Verdict<Volume> {
        if !rig.declaration.needs_device() {
            return Volume::mount(rig, None, seed);
        }
        let geometry = Geometry::new(rig.disk_bytes, rig.sector_bytes);
        let disk = SimDisk::holding(Image::new(geometry, BLANK));
        let (random, mount) = (SeededRandom::new(seed), describe(rig, Some(&disk))?);
        let mut how = Format::default();
        how.version = rig.format;
        let formatted = rig.declaration.format(&random.context(Timestamp(1)), &mount, &how);
        formatted.map_err(|failure| format!("format failed: {failure}"))?;
        Volume::recover(rig, disk.power_cut(0), !seed)
    }

    /// Mounts an image, on a disk that records.
    pub fn recover(rig: &Rig, image: Image, seed: u64) -> Verdict<Volume> {
        let disk = SimDisk::holding(image);
        disk.record();
        Volume::mount(rig, Some(disk), seed)
    }

    pub fn mount(rig: &Rig, disk: Option<Arc<SimDisk>>, seed: u64) -> Verdict<Volume> {
        Volume::start(rig, describe(rig, disk.as_ref())?, disk, seed)
    }

    pub fn mount_read_only(rig: &Rig, disk: Arc<SimDisk>) -> Verdict<Volume> {
        let mut mount = describe(rig, Some(&disk))?;
        mount.read_only = true;
        Volume::start(rig, mount, Some(disk), 0)
    }

    fn start(
        rig: &Rig,
        mut mount: Mount,
        disk: Option<Arc<SimDisk>>,
        seed: u64,
    ) -> Verdict<Volume> {
        let (random, journal) =
            (SeededRandom::new(seed), rig.shadow().map(|_| Arc::<MemoryJournal>::default()));
        mount.journal = journal.clone().map(|journal| journal as _);
        let fs = rig.declaration.init(&random.context(Timestamp(2)), &mount);
        let fs = driven(rig, &journal, fs, &mount)
            .map_err(|failure| format!("mount failed: {failure}"))?;
        let (rig, config, pages) = (rig.clone(), fs.config(), mount.pages);
        let (injector, shadow_steps) = Default::default();
        let transport = Transport::new(ColdCache::over(fs, &injector))?;
        Ok(Volume { rig, disk, config, injector, transport, pages, journal, shadow_steps, random })
    }

    fn switch_to(&mut self, (fs, pages): (Box<dyn FileSystem>, Arc<Pages>)) -> Verdict {
        self.transport.replace(ColdCache::over(fs, &self.injector))?;
        self.pages = pages;
        Ok(())
    }

    /// The same mount, for a successor.
    fn describe_again(&self) -> Verdict<Mount> {
        let mut mount = describe(&self.rig, self.disk.as_ref())?;
        mount.journal = self.journal.clone().map(|journal| journal as _);
        Ok(mount)
    }

    /// Starts an instance that carries on from the disk and the journal.
    fn resume(&self, declaration: &Declaration) -> Verdict<(Box<dyn FileSystem>, Arc<Pages>)> {
        let mut mount = self.describe_again()?;
        mount.start = Start::Resuming;
        let fs = declaration.init(&self.random.context(Timestamp(2)), &mount);
        let fs = driven(&self.rig, &self.journal, fs, &mount);
        let fs = fs.map_err(|failure| format!("resuming failed: {failure}"))?;
        let (found, expected) = (fs.config(), self.config);
        ensure!(found == expected, "resuming gave {found:?}, not {expected:?}");
        Ok((fs, mount.pages))
    }

    /// See [`Step::Shadow`].
    pub fn start_shadow(&mut self, steps: u32) -> Verdict {
        let (Some(shadow), Some(journal)) = (self.rig.shadow(), &self.journal) else {
            return Ok(());
        };
        let started = self.resume(&shadow)?;
        let disputes = journal.disputes();
        ensure!(disputes.is_empty(), "the shadow disputes {}", disputes.join("\n  and "));
        if steps > 0 {
            self.switch_to(started)?;
            self.shadow_steps = Some(steps);
        }
        Ok(())
    }

    pub fn is_shadow(&self) -> bool {
        self.shadow_steps.is_some()
    }

    /// Has the file system resume, unless the shadow is to serve `step`.
    pub fn end_shadow_before(&mut self, step: Step) -> Verdict {
        use Step::{Fsync, PowerCut, Probe, Remount, Sync, Upgrade, UpgradeFormat};
        let Some(steps) = self.shadow_steps else { return Ok(()) };
        let may_sync = step.concerns_subvolumes()
            || matches!(
                step,
                Fsync(..)
                    | Step::Dedupe(..)
                    | Sync(_)
                    | Probe(..)
                    | Remount
                    | Upgrade
                    | UpgradeFormat
                    | PowerCut(_)
            );
        self.shadow_steps = steps.checked_sub(1).filter(|_| !may_sync);
        if self.shadow_steps.is_none() {
            self.switch_to(self.resume(self.rig.declaration)?)?;
        }
        Ok(())
    }

    pub fn upgrade(&mut self) -> Verdict {
        ensure!(!self.rig.background, "a rig with workers cannot upgrade");
        let (cx, mut handover) = (self.random.context(Timestamp(2)), Handover::default());
        let mount = self.describe_again()?;
        let explain = |failure| format!("an upgrade failed: {failure}");
        self.transport.with_fs(|fs| fs.prepare_handover(&cx)).map_err(explain)?;
        let before = self.position();
        self.transport.with_fs(|fs| fs.hand_over(&cx, &mut handover)).map_err(explain)?;
        let state = handover.finish().map_err(explain)?;
        let take_over = |takeover| self.rig.declaration.take_over(&cx, &mount, &takeover);
        let fs =
            driven(&self.rig, &self.journal, Takeover::new(&state).and_then(take_over), &mount);
        let fs = fs.map_err(explain)?;
        ensure!(fs.config() == self.config, "an upgrade changed the configuration");
        self.transport.replace(ColdCache::over(fs, &self.injector))?;
        ensure!(self.position() == before, "an upgrade wrote to the disk");
        mount.pages.take_from(&self.pages);
        self.pages = mount.pages;
        Ok(())
    }

    /// Runs the file system's checker, if it has one, on a copy of the disk.
    pub fn check(rig: &Rig, image: Image) -> Verdict {
        let mut mount = describe(rig, Some(&SimDisk::holding(image)))?;
        mount.read_only = true;
        let mut how = Check::default();
        how.data = true;
        match rig.declaration.check(&SeededRandom::new(0).context(Timestamp(3)), &mount, &how) {
            Ok(report) => ensure!(report.is_clean(), "check found: {}", report.problems.join("; ")),
            Err(failure) => {
                ensure!(failure.errno() == Errno::EOPNOTSUPP, "check failed: {failure}")
            }
        }
        Ok(())
    }

    /// Makes a call that is no [`Op`].
    pub fn with_fs<T>(&self, call: impl FnOnce(&dyn FileSystem, &Context) -> T) -> T {
        self.transport.with_fs(|fs| call(fs, &self.random.context(Timestamp(4))))
    }

    /// Scrubs the volume, if the file system can.
    pub fn scrub(&self) -> Verdict {
        let mut next = Some(0);
        while let Some(position) = next {
            let found = match self.with_fs(|fs, cx| fs.scrub(cx, position)) {
                Err(Errno::EOPNOTSUPP) => break,
                found => found.map_err(|errno| format!("a scrub failed with {errno:?}"))?,
            };
            ensure!(found.damaged.is_empty(), "a scrub found damage: {:?}", found.damaged);
            next = found.next;
        }
        Ok(())
    }

    pub fn is_mapped(&self) -> bool {
        self.config.data_path == DataPath::Mapped
    }

    pub fn offers(&self, features: Features) -> bool {
        self.config.features.contains(features)
    }

    pub fn device(&self, index: u8) -> Verdict<&SimDisk> {
        self.disk.as_deref().filter(|_| index == 0).ok_or_else(|| format!("no device {index}"))
    }

    /// How many events the disk has recorded.
    pub fn position(&self) -> usize {
        self.disk.as_ref().map_or(0, |disk| disk.position())
    }

    /// Makes a call, and makes it again if [`Step::Fail`] has failed it.
    pub fn call(&self, now: Timestamp, route: Route, op: &Op) -> Result<Reply> {
        self.call_once(now, route, op).unwrap_or_else(|| self.call(now, route, op))
    }

    /// Makes a call, by way of its encoding. `None` means that [`Step::Fail`] has failed it.
    pub fn call_once(&self, now: Timestamp, route: Route, op: &Op) -> Option<Result<Reply>> {
        self.transport.with_fs(|fs| self.injector.empty_cache(fs));
        let cx = self.random.context(now);
        let call = || {
            let bytes = op.encode()?;
            let op = Op::decode(&bytes)?;
            match route {
                Route::Core => self.transport.call(cx, &op),
                Route::Straight(private) => {
                    self.transport.with_fs(|fs| op.apply(fs, &cx.carrying(private)))
                }
                Route::Completing(checksums) => {
                    self.transport.with_fs(|fs| op.apply(fs, &cx.with_checksums(checksums)))
                }
            }
        };
        let (result, has_struck) = self.injector.during(self.disk.as_deref(), &self.pages, call);
        if let Some(trace) = &self.rig.trace {
            let remark = if has_struck { ", with the failure" } else { "" };
            trace.lock().push(format!("{} -> {}{remark}", brief(op), brief(&result)));
        }
        let is_injected = has_struck && matches!(result, Err(Errno::EIO | Errno::ENOMEM));
        (!is_injected).then_some(result)
    }

    /// Makes a call that dates nothing, past the core.
    pub fn ask<T: Answer>(&self, op: &Op) -> Result<T> {
        self.call(Timestamp(4), Route::Straight(&[]), op)?.try_into()
    }

    /// Likewise, and it must succeed.
    pub fn must<T: Answer>(&self, op: &Op) -> Verdict<T> {
        self.ask(op).map_err(|errno| failed(op, errno))
    }
}

type Started = Result<Box<dyn FileSystem>, Failure>;

fn driven(rig: &Rig, journal: &Option<Arc<MemoryJournal>>, fs: Started, mount: &Mount) -> Started {
    match (rig.driving, journal) {
        (Driving::Mover, Some(journal)) => wappa::streamed(journal.observe(fs?), mount),
        (Driving::Mover, None) => wappa::streamed(fs?, mount),
        (Driving::PageCache, _) => fs,
    }
}

fn describe(rig: &Rig, disk: Option<&Arc<SimDisk>>) -> Verdict<Mount> {
    let devices = disk.into_iter().map(|disk| disk.clone() as Arc<dyn BlockDevice>).collect();
    let mut mount = Mount::new(devices).map_err(|errno| format!("no pages: {errno}"))?;
    mount.options = Options::new(&*rig.options);
    mount.key = wappa::host::read_key(&mount.options).map_err(|why| why.to_string())?;
    (mount.cache_bytes, mount.background) = (rig.cache_bytes, rig.background);
    Ok(mount)
}

pub fn failed(op: &Op, errno: Errno) -> String {
    format!("{} failed with {errno:?}", brief(op))
}

/// The start of a value's debug form, which may go on for megabytes.
fn brief(value: &dyn std::fmt::Debug) -> String {
    use std::io::Write;
    let mut line = [0; 200];
    let mut rest = &mut line[..];
    let ellipsis = if write!(rest, "{value:?}").is_ok() { "" } else { "…" };
    let len = 200 - rest.len();
    format!("{}{ellipsis}", String::from_utf8_lossy(&line[..len]))
}
