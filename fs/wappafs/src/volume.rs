//! The volume as a whole: formatting, mounting and its statistics.

use alloc::{format, sync::Arc};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::{mem, str::FromStr, time::Duration};

use wappa::block::BlockDevice;
use wappa::guard::{Flag, Guarded, GuardedMutex};
use wappa::{
    Config, Context, DataPath, Errno, Failure, Features, FileType, Format, Ino, Mode, Mount,
    NewInode, Options, Result, Span, Start, StatFs, Tune,
};
use wappa_store::{Need, Store, Transaction};

use crate::data::covered;
use crate::extents::Overwrite;
use crate::format::{
    BLOCK_BYTES, CHECKSUMS_VERSION, Inode, MAX_FILE_BYTES, NameHasher, SCHEMA, schema,
};
use crate::locks::InodeLocks;
use crate::names::NEW_FILE_BYTES;
use crate::numbers::Numbers;
use crate::overwrites::Intents;
use crate::subvolumes::Subvolumes;
use crate::sweeper::{Sweep, Sweeper};

const DEFAULT_COMMIT_SECONDS: u32 = 5;
/// The nodes that even a few new extents may take, if they split the leaves that they go to.
const SPLIT_BLOCKS: u64 = 8;

/// A mounted volume, which the calls and the sweeper share.
pub(crate) struct Volume {
    pub(crate) store: Store,
    pub(crate) device: Arc<dyn BlockDevice>,
    pub(crate) hasher: NameHasher,
    pub(crate) locks: InodeLocks,
    pub(crate) numbers: Numbers,
    pub(crate) overwrite: Guarded<Overwrite>,
    /// Whether the orphans of an earlier mount still wait for this one to become writable.
    pub(crate) needs_sweep: GuardedMutex<bool>,
    pub(crate) has_resumed: Guarded<bool>,
    /// Whether a truncation may be unfinished. If not, the data path need not look for orphans.
    pub(crate) may_have_excess: Flag,
    /// Whether the volume's version has checksums, and all that came with them.
    pub(crate) has_checksums: Flag,
    /// Whether the host can serve such a volume.
    host_has_checksums: bool,
    pub(crate) checksum_errors: AtomicU64,
    pub(crate) intents: Intents,
    pub(crate) sweeper: Sweeper,
    pub(crate) subvolumes: Subvolumes,
}

fn commit_interval(options: &Options) -> Result<Option<Duration>, Failure> {
    let seconds = options.parse::<u32>("commit", "a number of seconds")?;
    let or_default = |seconds| if seconds == 0 { DEFAULT_COMMIT_SECONDS } else { seconds };
    Ok(seconds.map(|seconds| Duration::from_secs(or_default(seconds).into())))
}

fn overwrite(options: &Options) -> Result<Option<Overwrite>, Failure> {
    options.parse("data", "ordered or cow")
}

/// A read-only mount recovers in memory alone, so `norecovery` has only to keep it read-only.
fn check_norecovery(read_only: bool, options: &Options) -> Result<(), Failure> {
    match options.get("norecovery") {
        None => Ok(()),
        Some("") if read_only => Ok(()),
        Some("") => Err(Failure::new(Errno::EINVAL, "norecovery needs a read-only mount; add ro")),
        Some(_) => Err(Failure::new(Errno::EINVAL, "mount option norecovery takes no value")),
    }
}

impl FromStr for Overwrite {
    type Err = ();

    fn from_str(mode: &str) -> Result<Overwrite, ()> {
        match mode {
            "ordered" => Ok(Overwrite::InPlace),
            "cow" => Ok(Overwrite::Elsewhere),
            _ => Err(()),
        }
    }
}

impl Volume {
    pub(crate) fn make_volume(cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure> {
        let version = how.version.unwrap_or(SCHEMA.version);
        if !(1..=SCHEMA.version).contains(&version) {
            let message = format!("there is no format {version}; use 1 to {}", SCHEMA.version);
            return Err(Failure::new(Errno::EINVAL, message));
        }
        let mut first = Transaction::new(Need::Growth);
        let (mode, owner) = (Mode::new(FileType::Directory, 0o755), cx.caller());
        let root = NewInode::new(mode, owner.uid, owner.gid).attr(Ino::ROOT, cx.now());
        Inode::new(root, Ino::ROOT).put(&mut first);
        Store::format(cx, mount, &schema(version), &how.label, &first)
    }

    pub(crate) fn mount(cx: &Context, mount: &Mount) -> Result<Volume, Failure> {
        // A bad option is refused before recovery writes anything.
        commit_interval(&mount.options)?;
        Store::discard_option(&mount.options)?;
        check_norecovery(mount.read_only, &mount.options)?;
        let overwrite = overwrite(&mount.options)?.unwrap_or(Overwrite::InPlace);
        let fs = Volume::open(cx, mount, overwrite)?;
        fs.directory(Ino::ROOT).map_err(|errno| {
            let advice = "run `wappa fsck --repair`";
            Failure::new(
                Errno::EUCLEAN,
                format!("the root directory is damaged ({errno}); {advice}"),
            )
        })?;
        fs.may_have_excess.store(fs.first_orphan(Ino(0)) != Ok(None), Relaxed);
        fs.configure(cx, mount.read_only, &mount.options)?;
        if !mount.background {
            if !mount.read_only && fs.store.count().is_none() {
                // Only `statfs` needs the count, so damage must not fail the mount.
                let _ = fs.store.count_again();
            }
            fs.sweep_intents(cx, Sweep::Idle)?;
            fs.erase_soon(cx);
        }
        Ok(fs)
    }

    /// Opens the store, and assumes nothing about its items.
    pub(crate) fn open(
        cx: &Context,
        mount: &Mount,
        overwrite: Overwrite,
    ) -> Result<Volume, Failure> {
        let store = Store::open(cx, mount, &SCHEMA)?;
        let numbers = Numbers::new(cx, &store);
        Volume::new(mount, store, numbers, overwrite, mount.start)
    }

    #[inline(never)]
    pub(crate) fn new(
        mount: &Mount,
        store: Store,
        numbers: Numbers,
        overwrite: Overwrite,
        start: Start,
    ) -> Result<Volume, Failure> {
        let has_checksums = store.version() >= CHECKSUMS_VERSION;
        if has_checksums && !mount.checksums {
            let advice = "unmount all kernel mounts, so that a newer one is loaded";
            let message =
                format!("the loaded wappa.ko cannot keep this volume's checksums; {advice}");
            return Err(Failure::new(Errno::EOPNOTSUPP, message));
        }
        let (hasher, locks) = (NameHasher::new(&store.secret()), InodeLocks::new());
        let (overwrite, needs_sweep) = (Guarded::new(overwrite), GuardedMutex::new(true));
        let has_resumed = Guarded::new(start == Start::Resuming);
        let (device, may_have_excess) = (mount.device()?.clone(), Flag::new(false));
        Ok(Volume {
            store,
            device,
            hasher,
            locks,
            numbers,
            overwrite,
            needs_sweep,
            has_resumed,
            may_have_excess,
            has_checksums: Flag::new(has_checksums),
            host_has_checksums: mount.checksums,
            checksum_errors: 0.into(),
            intents: Intents::new(),
            sweeper: Sweeper::default(),
            subvolumes: Subvolumes::new(mount),
        })
    }

    pub(crate) fn configure(
        &self,
        cx: &Context,
        read_only: bool,
        options: &Options,
    ) -> Result<(), Failure> {
        let interval = commit_interval(options)?;
        check_norecovery(read_only, options)?;
        let discards = Store::discard_option(options)?;
        if overwrite(options)?.is_some_and(|asked| asked != *self.overwrite) {
            return Err(Failure::new(
                Errno::EINVAL,
                "data= cannot change while mounted; unmount first",
            ));
        }
        if read_only {
            self.quiesce(cx);
        }
        self.store.set_read_only(cx, read_only)?;
        if !read_only {
            self.sweeper.resume();
        }
        if let Some(discards) = discards {
            self.store.set_discards(discards);
        }
        if let Some(interval) = interval {
            self.store.set_commit_interval(interval);
        }
        if !read_only && mem::take(&mut *self.needs_sweep.lock()) {
            self.sweep_orphans(cx, !*self.has_resumed);
        }
        Ok(())
    }

    pub(crate) fn unmount(&self, cx: &Context) -> Result<()> {
        if self.store.check_writable().is_ok() {
            self.sweep_orphans(cx, true);
        }
        self.quiesce(cx);
        self.store.unmount()
    }

    /// Leaves the volume so that it needs no recovery, and changes only if the host asks.
    pub(crate) fn settle(&self, cx: &Context) -> Result<()> {
        self.quiesce(cx);
        self.store.settle()
    }

    fn quiesce(&self, cx: &Context) {
        self.sweeper.pause();
        // An intent that stays only makes the next mount read its region.
        let _ = self.sweep_intents(cx, Sweep::Quick);
    }

    /// Serves `tune`. Version 1 is version 2 without some items, so converting changes none.
    pub(crate) fn change_superblock(&self, how: &Tune) -> Result<bool> {
        if how.upgrade_format && !self.host_has_checksums {
            return Err(Errno::EPROTO);
        }
        let is_upgraded = self.store.tune(how)?;
        self.has_checksums.store(self.store.version() >= CHECKSUMS_VERSION, Relaxed);
        Ok(is_upgraded)
    }

    pub(crate) fn describe(&self) -> Config {
        let mut config = Config::default();
        config.data_path = DataPath::Mapped;
        config.features = Features::XATTRS
            | Features::INODE_FLAGS
            | Features::WHITEOUT
            | Features::EXPORT
            | Features::PRIVATE_STORAGE;
        config.features.set(Features::COPY_ON_WRITE, *self.overwrite == Overwrite::Elsewhere);
        config.block_bytes = BLOCK_BYTES as u32;
        config.max_file_bytes = MAX_FILE_BYTES;
        config.magic = u32::from_be_bytes(*b"WAFS");
        config.uuid = self.store.uuid();
        config
    }

    pub(crate) fn usage(&self) -> StatFs {
        let (usage, mut stat) = (self.store.usage(), StatFs::default());
        // What is called available can be written in any pattern, so it leaves room for the extents.
        let available = usage.available.saturating_sub(usage.available / 32 + SPLIT_BLOCKS);
        (stat.blocks, stat.blocks_free, stat.blocks_available) =
            (usage.total, usage.free, available);
        if let Some(files) = self.store.count() {
            // Inodes take space like everything else. Programs of 32 bits cannot take a larger total.
            let room = available * BLOCK_BYTES / NEW_FILE_BYTES;
            stat.files_free = room.min(u64::from(u32::MAX).checked_sub(files).unwrap_or(room));
            stat.files = files + stat.files_free;
        }
        stat
    }

    pub(crate) fn discard_unused(&self, span: Span, min_bytes: u64) -> Result<u64> {
        if span.len < BLOCK_BYTES {
            return Err(Errno::EINVAL);
        }
        Ok(self.store.trim(covered(span), min_bytes.div_ceil(BLOCK_BYTES))? * BLOCK_BYTES)
    }

    /// Serves `FS_IOC_GETFSLABEL`.
    pub(crate) fn copy_label(&self, out: &mut [u8]) {
        out.fill(0);
        out.iter_mut().zip(self.store.label()).for_each(|(out, byte)| *out = byte);
    }
}
