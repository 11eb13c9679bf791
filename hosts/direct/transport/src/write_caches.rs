//! What clients have written and the file system has not yet heard of.
//!
//! A write cache lies in its client's ring, which outlives both that client and the server. It
//! extends one file, or overwrites blocks of it. Every use of a file begins with `lookup` or `getattr`,
//! so a layer under both transports recalls the cache there: closes it, and writes what it holds.
//! Doing that twice is harmless.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use wappa::sync::Mutex;
use wappa::{
    Attr, Context, Errno, Failure, FileSystem, Handle, Ino, Layer, Mount, Name, NewInode,
    OpenFlags, Result, SetAttr, SyncLevel, Timestamp,
};
use wappa_core::{Core, Request};
use wappa_oplog::Table;
use wappa_ring::{CACHE_BYTES, CACHES, Cache, latest_overwrites};

use crate::Transport;
use crate::client::Client;
use crate::handles::Opened;
use crate::origin::Origin;

/// How long data may stay, if nobody looks.
const TERM: Duration = Duration::from_millis(100);
/// Beside the caches' own. On a fuller volume writers hear of `ENOSPC` at once.
const SPARE_BYTES: u64 = 32 << 20;
/// How much of that others may take before the server looks at the free space again.
const UNCHECKED_BYTES: u64 = SPARE_BYTES / 4;

pub struct WriteCaches {
    state: Mutex<State>,
    count: AtomicUsize,
    /// How many have been emptied.
    recalls: AtomicU64,
    /// What has been written past the caches since the free space was last looked at.
    unchecked_bytes: AtomicU64,
}

struct State {
    grants: HashMap<Ino, Arc<Grant>>,
    /// By inode: the handle's key, and the [`Terms`].
    table: Table<4>,
}

struct Grant {
    client: Arc<Client>,
    file: Arc<Opened>,
    terms: Terms,
    since: Instant,
    is_recalled: Mutex<bool>,
}

#[derive(Clone, Copy)]
pub struct Terms {
    pub cache: Cache,
    /// The file's size when the cache was granted.
    pub size: u64,
    /// Its `mtime` then.
    pub time: Timestamp,
}

impl WriteCaches {
    pub fn new(table: Table<4>) -> WriteCaches {
        let state = State { grants: HashMap::new(), table }.into();
        WriteCaches { state, count: 0.into(), recalls: 0.into(), unchecked_bytes: 0.into() }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    pub fn overdue(&self) -> Vec<Ino> {
        self.older_than(TERM)
    }

    fn older_than(&self, age: Duration) -> Vec<Ino> {
        let state = self.state.lock();
        state
            .grants
            .iter()
            .filter(|(_, it)| it.since.elapsed() >= age)
            .map(|(&ino, _)| ino)
            .collect()
    }

    fn add(&self, state: &mut State, client: Arc<Client>, file: Arc<Opened>, terms: Terms) {
        let grant = Grant { client, file, terms, since: Instant::now(), is_recalled: false.into() };
        state.grants.insert(grant.file.ino, Arc::new(grant));
        self.count.store(state.grants.len(), SeqCst);
    }
}

impl Grant {
    /// Closes the cache, and writes what it holds.
    fn write(&self, fs: &dyn FileSystem) -> Result<()> {
        let (Terms { cache, size, time }, ring) = (self.terms, &self.client.ring);
        let (fill, bytes) = ring.cache(cache.index().into());
        let mut data = vec![0; fill.close()];
        if data.is_empty() {
            return Ok(());
        }
        bytes.copy_to(&mut data);
        let (cx, mut changes) = (Context::current(self.client.peer.caller), SetAttr::default());
        let written_at =
            Timestamp(ring.written_at(cache.index().into()).load(SeqCst)).min(cx.now());
        if written_at > time {
            (changes.mtime, changes.ctime) = (Some(written_at), Some(written_at));
            fs.setattr(&cx, self.file.ino, &changes)?;
        }
        let write = |offset, data: &[u8]| fs.write(&cx, self.file.ino, offset, data);
        if cache.overwrites() { write_runs(&data, size, write) } else { write(size, &data) }
    }
}

/// Makes one write for each run of neighbours in a cache of overwrites. A failure spares the others.
fn write_runs(cached: &[u8], size: u64, write: impl Fn(u64, &[u8]) -> Result<()>) -> Result<()> {
    let mut blocks = latest_overwrites(cached, size).ok_or(Errno::EINVAL)?.into_iter().peekable();
    let (mut run, mut outcome) = (Vec::new(), Ok(()));
    while let Some(&(start, _)) = blocks.peek() {
        run.clear();
        while let Some((_, block)) = blocks.next_if(|&(at, _)| at == start + run.len() as u64) {
            run.extend_from_slice(block);
        }
        outcome = outcome.and(write(start, &run));
    }
    outcome
}

fn free_bytes(request: &Request) -> u64 {
    let blocks = request.fs.statfs(request.cx).map_or(0, |it| it.blocks_available);
    blocks.saturating_mul(request.core.config.block_bytes.into())
}

impl Transport {
    /// Lets a client go on writing, if it may. The request holds the file's lock, and has just written.
    pub(crate) fn grant_cache(
        &self,
        request: &Request,
        client: &Arc<Client>,
        file: &Arc<Opened>,
        terms: Terms,
    ) -> bool {
        let (config, caches, Terms { cache, size, time }) =
            (&request.core.config, &self.write_caches, terms);
        let index = usize::from(cache.index());
        if index >= CACHES
            || free_bytes(request) < SPARE_BYTES + ((caches.count() + 1) * CACHE_BYTES) as u64
            || size.saturating_add(CACHE_BYTES as u64) > config.max_file_bytes
            || request.fs.has_limit(request.cx, file.ino) == Ok(true)
        {
            return false;
        }
        let state = &mut *caches.state.lock();
        if state
            .grants
            .values()
            .any(|it| it.terms.cache.index() == cache.index() && it.client.number == client.number)
        {
            return false;
        }
        client.ring.cache(index).0.open();
        let is_noted =
            state.table.insert(file.ino.0, [file.key, cache.0.into(), size, time.0 as u64]);
        if is_noted {
            caches.add(state, client.clone(), file.clone(), terms);
        }
        is_noted
    }

    pub(crate) fn restore_write_caches(&self) {
        let state = &mut *self.write_caches.state.lock();
        for (ino, [key, cache, size, time]) in state.table.iter().collect::<Vec<_>>() {
            let terms = Terms { cache: Cache(cache as u8), size, time: Timestamp(time as i64) };
            match self.handle(key) {
                Some((client, file)) => self.write_caches.add(state, client, file, terms),
                None => state.table.remove(ino),
            }
        }
    }

    /// Returns once the file system has all that was written to the file.
    #[inline]
    pub(crate) fn recall_cache(&self, fs: &dyn FileSystem, ino: Ino) {
        let find = || self.write_caches.state.lock().grants.get(&ino).cloned();
        if let Some(grant) = (self.write_caches.count() > 0).then(find).flatten() {
            self.empty(&grant, || grant.write(fs));
        }
    }

    pub(crate) fn recall_all(&self, fs: &dyn FileSystem) {
        self.write_caches
            .older_than(Duration::ZERO)
            .into_iter()
            .for_each(|ino| self.recall_cache(fs, ino));
    }

    /// Recalls each chosen cache in a request of its own. One that kills every server is a lost write.
    pub(crate) fn recall_each(&self, core: &Core, is_chosen: fn(Cache) -> bool) {
        let grants = Vec::from_iter(self.write_caches.state.lock().grants.values().cloned());
        for grant in grants.into_iter().filter(|it| is_chosen(it.terms.cache)) {
            let recall = |request: Request| self.empty(&grant, || grant.write(request.fs));
            if Origin::serve_own(core, grant.file.ino, recall) == Err(Errno::EIO) {
                grant.client.ring.cache(grant.terms.cache.index().into()).0.close();
                self.empty(&grant, || Err(Errno::EIO));
            }
        }
    }

    /// Empties the caches before a call takes the space that they count on.
    #[inline]
    pub(crate) fn recall_if_space_is_low(&self, request: &Request, bytes: u64) {
        let caches = &self.write_caches;
        let add = || caches.unchecked_bytes.fetch_add(bytes, SeqCst).saturating_add(bytes);
        if caches.count() == 0 || add() < UNCHECKED_BYTES {
            return;
        }
        caches.unchecked_bytes.store(0, SeqCst);
        let needed = SPARE_BYTES + (caches.count() * CACHE_BYTES) as u64;
        if free_bytes(request).saturating_sub(bytes) < needed {
            self.recall_all(request.fs);
        }
    }

    fn empty(&self, grant: &Grant, write: impl FnOnce() -> Result<()>) {
        let (file, caches) = (&grant.file, &self.write_caches);
        let mut is_recalled = grant.is_recalled.lock();
        if *is_recalled {
            return;
        }
        if let Err(errno) = write() {
            self.note_lost_write(file, errno);
        }
        caches.recalls.fetch_add(1, SeqCst);
        let state = &mut *caches.state.lock();
        state.table.remove(file.ino.0);
        state.grants.remove(&file.ino);
        caches.count.store(state.grants.len(), SeqCst);
        *is_recalled = true;
    }
}

/// The layer that recalls a file's write cache before the file is used.
pub struct Recalling {
    pub base: Box<dyn FileSystem>,
    pub transport: Arc<Transport>,
}

impl Recalling {
    /// A client may have blocks of the last file with this number.
    fn note_new_inode(&self, file: &Attr) {
        self.transport.leases.note_change(file.ino);
    }
}

impl Layer for Recalling {
    type Base = Box<dyn FileSystem>;

    const FORWARDS_ALL: bool = true;

    fn wrap(_: &Context, _: &Mount, _: Self::Base) -> Result<Self, Failure> {
        Err(Failure::new(Errno::EINVAL, "only a host can recall caches"))
    }

    fn base(&self) -> &Self::Base {
        &self.base
    }

    fn create(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        flags: OpenFlags,
    ) -> Result<(Attr, Handle)> {
        self.base.create(cx, dir, name, new, flags).inspect(|(attr, _)| self.note_new_inode(attr))
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.base.mknod(cx, dir, name, new).inspect(|attr| self.note_new_inode(attr))
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.base.tmpfile(cx, dir, new).inspect(|attr| self.note_new_inode(attr))
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        let recalls = &self.transport.write_caches.recalls;
        let (before, found) = (recalls.load(SeqCst), self.base.lookup(cx, dir, name)?);
        self.transport.recall_cache(&*self.base, found.ino);
        if recalls.load(SeqCst) == before { Ok(found) } else { self.base.lookup(cx, dir, name) }
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        self.transport.recall_cache(&*self.base, ino);
        self.base.getattr(cx, ino)
    }

    /// An access time is set without the inode's lock.
    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let changed = self.base.setattr(cx, ino, changes);
        self.transport.leases.note_change(ino);
        changed
    }

    fn fsync(&self, cx: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.transport.recall_cache(&*self.base, ino);
        self.base.fsync(cx, ino, data_only)
    }

    fn sync(&self, cx: &Context, level: SyncLevel) -> Result<()> {
        self.transport.recall_all(&*self.base);
        self.base.sync(cx, level)
    }
}
