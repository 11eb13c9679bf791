//! The store's public API.

use alloc::{boxed::Box, format, sync::Arc, vec::Vec};
use core::ops::{ControlFlow, Range, RangeInclusive};
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use wappa::guard::{Guarded, GuardedMutex};
use wappa::{
    Context, Fact, Failure, Grow, Grown, Handover, Mount, Report, Result, Start, Takeover, Tune,
    worker::Worker,
};

use crate::background::Timers;
use crate::engine::Engine;
use crate::handover::Saved;
use crate::numbers::BlockNumber;
use crate::superblock::{Stale, Superblock};
use crate::{Audit, Key, Need, Run, Schema, Transaction, Tree, Usage, open, superblock};

/// An open store. Dropping it without [`settle`](Self::settle) is like a crash.
pub struct Store {
    pub(crate) engine: Arc<Engine>,
    pub(crate) schema: Box<Guarded<Schema>>,
    uuid: Guarded<[u8; 16]>,
    secret: Guarded<[u8; 16]>,
    stale: GuardedMutex<Option<Stale>>,
    _worker: Option<Worker>,
}

impl Store {
    /// Formats the mount's device as a store that holds what `first` puts in it.
    pub fn format(
        cx: &Context,
        mount: &Mount,
        schema: &Schema,
        label: &[u8],
        first: &Transaction,
    ) -> Result<(), Failure> {
        let engine = Engine::format(cx, mount, schema, label)?;
        engine.check_transaction(first)?;
        engine.apply(Some(cx), first)?;
        Ok(engine.checkpoint()?)
    }

    /// Opens the store on the mount's device, and recovers it. On a read-only mount that happens
    /// in memory alone. The mount's [`Journal`](wappa::Journal), if it has one, is kept from here on.
    pub fn open(cx: &Context, mount: &Mount, schema: &Schema) -> Result<Store, Failure> {
        let disk = open::disk(mount)?;
        let found = superblock::find(&disk, schema)?;
        let mut store = Store::new(
            Engine::recover(mount, schema, disk, found.superblock)?,
            schema,
            found.stale,
        );
        match mount.journal.as_ref().map(|journal| journal.resume(store.sequence())).transpose()? {
            Some(backlog) if mount.start == Start::Resuming && !mount.read_only => {
                let resumed = store.engine.resume(cx, &backlog.changes, store.stale.lock().take());
                resumed.map_err(|error| {
                    Failure::new(
                        error.errno,
                        format!("cannot redo what was not yet durable ({error})"),
                    )
                })?;
                store.load_allowances(cx);
            }
            _ => store.set_read_only(cx, mount.read_only)?,
        }
        if mount.start == Start::Mounting {
            store.uuid = Guarded::new(store.engine.adopt_next_uuid()?);
            store.engine.count_if_small(schema.counted);
        }
        store.with_worker(mount)
    }

    /// Serves [`FileSystem::take_over`](wappa::FileSystem::take_over). No item can be read until
    /// that has returned.
    pub fn take_over(
        mount: &Mount,
        schema: &Schema,
        takeover: &Takeover,
    ) -> Result<Store, Failure> {
        let saved: Saved = takeover.get()?;
        let stale = saved.stale;
        let engine = Engine::restore(mount, schema, saved)?;
        engine.discards.take_over(takeover)?;
        engine.census.take_over(takeover)?;
        engine.take_allowances_over(takeover)?;
        Store::new(engine, schema, stale).with_worker(mount)
    }

    /// Serves [`FileSystem::prepare_handover`](wappa::FileSystem::prepare_handover).
    pub fn prepare_handover(&self) -> Result<()> {
        self.engine.prepare_handover()
    }

    /// Serves [`FileSystem::hand_over`](wappa::FileSystem::hand_over). It writes nothing, and takes
    /// the same time however much is stored or unwritten.
    pub fn hand_over(&self, handover: &mut Handover) -> Result<(), Failure> {
        handover.put(&self.engine.save(*self.stale.lock())?)?;
        self.engine.census.hand_over(handover)?;
        self.engine.hand_allowances_over(handover)?;
        self.engine.discards.hand_over(handover)
    }

    fn new(engine: Arc<Engine>, schema: &Schema, stale: Option<Stale>) -> Store {
        let Superblock { uuid, secret, .. } = **engine.superblock.lock();
        let (uuid, secret) = (Guarded::new(uuid), Guarded::new(secret));
        let (schema, stale) = (Box::new(Guarded::new(*schema)), GuardedMutex::new(stale));
        Store { engine, schema, uuid, secret, stale, _worker: None }
    }

    fn with_worker(mut self, mount: &Mount) -> Result<Store, Failure> {
        if mount.background {
            let (engine, mut timers) = (self.engine.clone(), Timers::default());
            let step = move || engine.background_step(&mut timers);
            self._worker = Some(Worker::spawn("wappa-store", &self.engine.doorbell, step)?);
        }
        Ok(self)
    }

    /// Makes a consistent store from whatever can be read from the mount's device, and reports what
    /// is lost. `run_of` says which claimed blocks an item holds. It can be interrupted and run
    /// again.
    pub fn salvage(
        cx: &Context,
        mount: &Mount,
        schema: &Schema,
        report: &mut Report,
        run_of: impl Fn(Key, &[u8]) -> Option<Run>,
    ) -> Result<(), Failure> {
        crate::salvage::salvage(cx, mount, schema, report, &run_of)
    }

    /// Serves [`FileSystem::grow`](wappa::FileSystem::grow). No item or block moves, so it takes
    /// the same time at any size.
    pub fn grow(mount: &Mount, schema: &Schema, how: &Grow) -> Result<Grown, Failure> {
        crate::grow::grow(mount, schema, how)
    }

    /// Describes the superblock, the checkpoint's tree and the log on the mount's device.
    pub fn inspect(mount: &Mount, schema: &Schema) -> Result<Fact, Failure> {
        crate::inspect::inspect(mount, schema).map(Fact::Record)
    }

    /// Starts or stops writing. No transaction may run meanwhile.
    pub fn set_read_only(&self, cx: &Context, read_only: bool) -> Result<(), Failure> {
        let engine = &self.engine;
        if read_only {
            engine.settle()?;
            engine.discard_all();
            return Ok(engine.state.set_writable(false)?);
        }
        engine.superblock.lock().check_writable(&self.schema)?;
        let mut stale = self.stale.lock();
        engine.start_writing(cx, *stale).map_err(|error| {
            let advice = "check the device and run `wappa fsck`, or mount with -o ro";
            Failure::new(error.errno, format!("cannot write to the volume ({error}); {advice}"))
        })?;
        *stale = None;
        engine.release_deferred(Some(cx));
        self.load_allowances(cx);
        Ok(())
    }

    /// Damage must not fail the mount, which can do without them until the volume is full.
    fn load_allowances(&self, cx: &Context) {
        if let Err(errno) = self.engine.load_allowances(cx) {
            wappa::log::warn!("cannot set room aside for changes to shared metadata ({errno})");
        }
    }

    /// Fails as a transaction would if the store is read-only, has failed or was shut down.
    pub fn check_writable(&self) -> Result<()> {
        self.engine.state.check_writable()
    }

    /// Sets how long a transaction may stay in memory alone. It starts as five seconds.
    pub fn set_commit_interval(&self, interval: Duration) {
        let milliseconds = interval.as_millis().clamp(1, u32::MAX.into()) as u64;
        self.engine.commit_interval_ms.store(milliseconds, Relaxed);
        self.engine.doorbell.ring();
    }

    /// What `read` makes of an item's value, if there is such an item. It must not use the store.
    #[inline]
    pub fn get<T>(
        &self,
        tree: Tree,
        key: Key,
        mut read: impl FnMut(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let mut found = None;
        if self.engine.may_have_items(tree) {
            self.engine.get(tree, key, &mut |value| found = Some(read(value)))?;
        }
        Ok(found)
    }

    /// Shows the items in `keys` to `visit`, in order, and returns what it breaks with. It must not
    /// block or use the store.
    #[inline]
    pub fn scan<T>(
        &self,
        tree: Tree,
        keys: RangeInclusive<Key>,
        mut visit: impl FnMut(Key, &[u8]) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        let mut found = None;
        if self.engine.may_have_items(tree) {
            self.engine.scan(tree, keys, &mut |key, value| {
                visit(key, value).map_break(|it| found = Some(it))
            })?;
        }
        Ok(found)
    }

    /// Applies a transaction, or fails and changes nothing. It is durable after the next `sync`.
    pub fn apply(&self, cx: &Context, transaction: &Transaction) -> Result<()> {
        self.engine.check_transaction(transaction)?;
        self.engine.apply(Some(cx), transaction)
    }

    /// Hints that one thread is about to work on the items from each of `keys`, and others on those
    /// before. If threads are busy, they then get leaves of their own. The hint replaces the last one
    /// with the same `owner`, a small number, and lasts until the next checkpoint at most.
    pub fn keep_apart(&self, owner: usize, keys: [Key; 3]) {
        if self.engine.lanes.is_contended.load(Relaxed) {
            let _ = self.engine.set_boundaries(owner, keys);
        }
    }

    /// Makes durable every transaction, and every write to the device, that came before. Callers
    /// who overlap share one commit. If it fails, the store is read-only from then on.
    pub fn sync(&self) -> Result<()> {
        Ok(self.engine.commit()?)
    }

    /// Like [`sync`](Self::sync), for a caller whose own write can fail instead. If the device
    /// refuses to write the commit, the store stays writable, and the next commit tries again.
    pub fn try_sync(&self) -> Result<()> {
        Ok(self.engine.try_commit()?)
    }

    /// Comes before a write over blocks that [`Transaction::after_block`] may have been given under
    /// `names`. It calls [`try_sync`](Self::try_sync) if the last commit depends on their contents,
    /// or was made by an earlier instance.
    pub fn prepare_overwrite(&self, names: RangeInclusive<Key>) -> Result<()> {
        Ok(self.engine.stop_expecting(names)?)
    }

    /// Serves [`FileSystem::tune`](wappa::FileSystem::tune). It changes only the superblock, so the
    /// file system's newest version must accept the items of all earlier ones.
    pub fn tune(&self, how: &Tune) -> Result<bool> {
        let engine = &self.engine;
        let mut superblock = engine.superblock.lock();
        self.check_writable()?;
        let (mut next, mut outcome) = (superblock.clone(), Ok(()));
        next.change(|next| outcome = next.tune(&self.schema, how));
        outcome.map_err(|failure| failure.errno())?;
        next.write(&engine.disk).map_err(|error| engine.state.fail("tuning", error))?;
        engine.lists_data.store(next.lists_data(), Relaxed);
        let is_upgraded = next.schema_version() != superblock.schema_version();
        *superblock = next;
        Ok(is_upgraded)
    }

    /// The version of the volume's items, which may be older than the schema's.
    pub fn version(&self) -> u32 {
        self.engine.superblock.lock().schema_version()
    }

    /// Also takes a checkpoint, so that the volume needs no recovery. Nothing is then discarded
    /// until [`thaw`](Self::thaw) or the next checkpoint.
    pub fn settle(&self) -> Result<()> {
        self.engine.settle()?;
        self.engine.pause_discards();
        Ok(())
    }

    /// Settles, and finishes the discards and a change of the UUID. An unmount ends with this.
    pub fn unmount(&self) -> Result<()> {
        self.engine.give_up_view();
        self.engine.settle()?;
        self.engine.discard_all();
        Ok(self.engine.adopt_next_uuid().map(drop)?)
    }

    /// Stops writing for good.
    pub fn shut_down(&self) {
        self.engine.state.shut_down();
        // Waits for any commit or checkpoint that is under way.
        drop(self.engine.writer.lock());
        drop(self.engine.superblock.lock());
        self.engine.pause_discards();
    }

    /// Reserves from one to `wanted` blocks for data, and returns how many.
    pub fn reserve(&self, wanted: u64) -> Result<u64> {
        self.check_writable()?;
        let reserve = || self.engine.reserve_data(wanted, Need::Growth);
        reserve().or_else(|_| self.engine.reclaiming(reserve)).or_else(|errno| {
            // What is held back has grown since the predecessor granted these blocks.
            match self.is_restoring() {
                true => self.engine.reserve_data(wanted, Need::Upkeep),
                false => Err(errno),
            }
        })
    }

    /// Whether the host is making again the reservations of an instance that has crashed.
    pub fn is_restoring(&self) -> bool {
        self.engine.journal.as_ref().is_some_and(|journal| journal.is_restoring())
    }

    /// Gives up reserved blocks.
    pub fn unreserve(&self, blocks: u64) {
        self.engine.unreserve_data(blocks);
    }

    /// Turns from one to `wanted` reserved blocks into a run, which starts at `goal` if that is
    /// easy. A crash frees the run unless a transaction has [claimed](Transaction::claim) it.
    pub fn place(&self, wanted: u64, goal: Option<u64>) -> Result<Run> {
        self.check_writable()?;
        self.engine.place_data(wanted, goal.map(BlockNumber::new))
    }

    /// Undoes `place`, for blocks that were not claimed and that no write is on its way to. They are
    /// reserved again.
    pub fn unplace(&self, run: Run) {
        self.engine.unplace(run);
    }

    /// Whether `run` lies where data can. Ask this of a run that was read from an item.
    #[inline]
    pub fn holds(&self, run: Run) -> bool {
        self.engine.layout().holds(run)
    }

    /// Discards the free runs of at least `least` blocks in `blocks`, and counts their blocks.
    pub fn trim(&self, blocks: Range<u64>, least: u64) -> Result<u64> {
        self.check_writable()?;
        if blocks.start >= self.engine.layout().blocks {
            return Err(wappa::Errno::EINVAL);
        }
        self.engine.settle()?;
        Ok(self.engine.trim(BlockNumber::new(blocks.start)..BlockNumber::new(blocks.end), least)?)
    }

    /// How full the store is.
    pub fn usage(&self) -> Usage {
        let view = self.engine.pages.shared();
        let pending = self.engine.all_pending(&view);
        self.engine.all_space(&view).usage(pending.released)
    }

    /// Whether [`usage`](Self::usage) has nothing available. This disturbs other threads less.
    pub fn is_full(&self) -> bool {
        !self.engine.has_plenty() && self.usage().available == 0
    }

    /// The volume's identity as of the start of the mount.
    pub fn uuid(&self) -> [u8; 16] {
        *self.uuid
    }

    /// Random bytes that were drawn when the volume was formatted, for keying hashes.
    pub fn secret(&self) -> [u8; 16] {
        *self.secret
    }

    /// The volume's label.
    pub fn label(&self) -> Vec<u8> {
        self.engine.superblock.lock().label().to_vec()
    }

    /// The number of the last transaction. Right after `open`, that is the last that survived.
    pub fn sequence(&self) -> u64 {
        self.engine.sequence().get()
    }

    /// Serves [`FileSystem::shrink`](wappa::FileSystem::shrink).
    pub fn shrink(&self, pages: u64) -> u64 {
        self.engine.shrink(pages)
    }

    /// Serves [`FileSystem::counters`](wappa::FileSystem::counters).
    pub fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        let engine = &self.engine;
        let header = engine.trees.header(&engine.pages.shared());
        report("failed", engine.state.needs_writing().is_err().into());
        report("transactions", self.sequence());
        let names = [
            "commits",
            "checkpoints",
            "flushes",
            "metadata_blocks_read",
            "metadata_blocks_written",
        ];
        names
            .iter()
            .zip(engine.totals())
            .for_each(|(name, total)| report(name, total.load(Relaxed)));
        report("cached_nodes", header.cached() as u64);
        report("dirty_nodes", (header.writable + header.frozen).get().into());
    }

    /// Checks a store that nothing else is using. `visit` sees every durable item that can be read,
    /// in order, and must tell the audit of all the blocks that the items hold.
    pub fn audit(
        &self,
        report: &mut Report,
        mut visit: impl FnMut(&mut Audit, Key, &[u8]),
    ) -> Result<()> {
        if let Some(Stale { block, is_damaged: true }) = *self.stale.lock() {
            let advice = "a writable mount restores it from its copy";
            report.problem(format_args!("the superblock in block {block} is damaged; {advice}"));
        }
        self.engine.audit(report, &mut visit)
    }
}
