//! Changing files. The first change copies a file to the spool, and each `close` uploads that copy.
//!
//! The steps of a change are in an order from which a successor can make the same call again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use wappa::sync::Mutex;
use wappa::{Context, Errno, Result};

use crate::bucket::Bucket;
use crate::changes::Changes;
use crate::spool::Spool;

const VERSIONS: usize = 256;

/// The files that are in use.
pub struct Objects {
    bucket: Bucket,
    spool: Arc<Spool>,
    open: Mutex<HashMap<String, Weak<Object>>>,
    /// How often this mount has changed the bucket, by the hash of the path.
    versions: [AtomicU64; VERSIONS],
}

pub struct Object {
    objects: Arc<Objects>,
    /// There is none once it is deleted. Whoever changes the bucket holds this lock.
    path: tokio::sync::Mutex<Option<String>>,
    /// Its copy in the spool.
    local: OnceLock<File>,
    /// How many changes the copy has had, and how many of those the bucket has.
    changes: AtomicU64,
    uploaded: AtomicU64,
}

impl Object {
    /// Gives `None` if there is no local copy.
    pub fn read_local(&self, offset: u64, buffer: &mut [u8]) -> Option<Result<usize>> {
        self.local.get().map(|file| Ok(file.read_at(buffer, offset)?))
    }

    fn is_dirty(&self) -> bool {
        self.changes.load(SeqCst) != self.uploaded.load(SeqCst)
    }

    /// Returns how many changes it has uploaded.
    async fn upload_as(&self, old_path: &str, new_path: &str) -> Result<u64> {
        let (changes, file) = (self.changes.load(SeqCst), self.objects.spool.path(old_path));
        self.objects.changes().upload(new_path, File::open(file)?).await?;
        self.objects.count_change(new_path);
        Ok(changes)
    }
}

/// A copy that has not been uploaded stays, for the next `close` or the unmount.
impl Drop for Object {
    fn drop(&mut self) {
        let is_spare = self.local.get().is_some() && !self.is_dirty();
        let Some(path) = self.path.get_mut() else { return };
        let mut open = self.objects.open.lock();
        if open.get(path).is_some_and(|it| it.strong_count() == 0) {
            open.remove(path);
            is_spare.then(|| self.objects.spool.remove(path));
        }
    }
}

impl Objects {
    pub fn new(bucket: Bucket, spool: Arc<Spool>) -> Objects {
        let versions = [const { AtomicU64::new(0) }; VERSIONS];
        Objects { bucket, spool, open: Mutex::default(), versions }
    }

    fn changes(&self) -> Changes<'_> {
        Changes { bucket: &self.bucket, spool: &self.spool }
    }

    fn counter(&self, path: &str) -> &AtomicU64 {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(path);
        &self.versions[hash as usize % VERSIONS]
    }

    fn count_change(&self, path: &str) {
        self.counter(path).fetch_add(1, SeqCst);
    }

    /// Grows with each change that this mount makes to an object.
    pub fn version(&self, path: &str) -> u64 {
        self.counter(path).load(SeqCst)
    }

    pub fn open(self: &Arc<Self>, path: &str) -> Result<Arc<Object>> {
        let mut open = self.open.lock();
        if let Some(object) = open.get(path).and_then(Weak::upgrade) {
            return Ok(object);
        }
        let local = match File::options().read(true).write(true).open(self.spool.path(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => OnceLock::new(),
            file => file?.into(),
        };
        let (changes, uploaded) = (u64::from(local.get().is_some()).into(), 0.into());
        let object = Object {
            objects: self.clone(),
            path: Some(path.to_owned()).into(),
            local,
            changes,
            uploaded,
        };
        let object = Arc::new(object);
        open.insert(path.to_owned(), Arc::downgrade(&object));
        Ok(object)
    }

    pub fn write(
        &self,
        cx: &Context,
        object: &Arc<Object>,
        offset: u64,
        data: &[u8],
    ) -> Result<()> {
        self.change(cx, object, true, |file| file.write_all_at(data, offset))
    }

    pub fn truncate(&self, cx: &Context, object: &Arc<Object>, size: u64) -> Result<()> {
        self.change(cx, object, size > 0, |file| file.set_len(size))
    }

    fn change(
        &self,
        cx: &Context,
        object: &Arc<Object>,
        needs_data: bool,
        change: impl FnOnce(&File) -> std::io::Result<()>,
    ) -> Result<()> {
        if object.local.get().is_none() {
            cx.wait((), self.bucket.run(copy_to_spool(object.clone(), cx.random(), needs_data)))?;
        }
        let outcome = change(object.local.get().ok_or(Errno::EIO)?);
        object.changes.fetch_add(1, SeqCst);
        Ok(outcome?)
    }

    pub fn upload(&self, cx: &Context, object: &Arc<Object>) -> Result<()> {
        if !object.is_dirty() {
            return Ok(());
        }
        let object = object.clone();
        self.finish(cx, async move {
            if let Some(path) = object.path.lock().await.as_ref().filter(|_| object.is_dirty()) {
                object.uploaded.store(object.upload_as(path, path).await?, SeqCst);
            }
            Ok(())
        })
    }

    pub fn remove(self: &Arc<Self>, cx: &Context, path: &str) -> Result<()> {
        let (object, path) = (self.open(path)?, path.to_owned());
        self.finish(cx, async move {
            let (mut name, objects) = (object.path.lock().await, &object.objects);
            objects.changes().delete(&path, "").await?;
            objects.count_change(&path);
            objects.spool.remove(&path)?;
            objects.open.lock().remove(&path);
            *name = None;
            Ok(())
        })
    }

    pub fn rename(self: &Arc<Self>, cx: &Context, from: &str, to: &str) -> Result<()> {
        let (moved, displaced, from, to) =
            (self.open(from)?, self.open(to)?, from.to_owned(), to.to_owned());
        self.finish(cx, async move {
            let (mut new_name, mut lost_name) =
                (moved.path.lock().await, displaced.path.lock().await);
            let (Objects { spool, open, .. }, changes) = (&*moved.objects, moved.objects.changes());
            let uploaded = match moved.is_dirty() {
                true => moved.upload_as(&from, &to).await?,
                false => changes.copy(&from, &to).await.map(|()| moved.uploaded.load(SeqCst))?,
            };
            moved.objects.count_change(&to);
            spool.remove(&to)?;
            changes.delete(&from, &to).await?;
            moved.objects.count_change(&from);
            moved.uploaded.store(uploaded, SeqCst);
            let old = spool.prepared_path(&from)?;
            moved.local.get().map(|_| fs::rename(old, spool.path(&to))).transpose()?;
            let mut open = open.lock();
            open.remove(&from);
            open.insert(to.clone(), Arc::downgrade(&moved));
            (*new_name, *lost_name) = (Some(to), None);
            Ok(())
        })
    }

    /// Aborts the uploads that are left over, before the spool forgets them.
    pub fn abort_uploads(self: &Arc<Self>, cx: &Context) -> Result<()> {
        let objects = self.clone();
        self.finish(cx, async move { objects.changes().abort_uploads(None).await })
    }

    /// Waits for a change, which runs to its end even if the caller is interrupted.
    fn finish(
        &self,
        cx: &Context,
        change: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let (bucket, spool) = (self.bucket.clone(), self.spool.clone());
        let claimed = async move {
            spool.claim().await?;
            change.await
        };
        cx.wait((), async move { bucket.start(claimed).await.unwrap_or(Err(Errno::EIO)) })
    }
}

async fn copy_to_spool(object: Arc<Object>, number: u64, needs_data: bool) -> Result<()> {
    let (path, Objects { bucket, spool, .. }) = (object.path.lock().await, &*object.objects);
    if object.local.get().is_some() {
        return Ok(());
    }
    let (path, temporary) = (path.as_deref().ok_or(Errno::ESTALE)?, spool.temporary_path(number));
    let file = File::create_new(&temporary)?;
    if needs_data {
        bucket
            .download(path, file.try_clone()?)
            .await
            .inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    }
    fs::rename(&temporary, spool.prepared_path(path)?)?;
    object.local.get_or_init(|| file);
    Ok(())
}
