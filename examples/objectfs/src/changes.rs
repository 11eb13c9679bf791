//! Changing the bucket, so that no late request undoes a later change.
//!
//! A request that got no answer, or whose server died, can still take effect at any time. So the
//! spool has a [`Note`] of it from before it is sent, which the next change of that path heeds.
//!
//! - Every object is written as a multipart upload, since that can be aborted. A condition would
//!   not do: "there is no object" holds again after a deletion, and a tag returns with its content.
//! - A deletion cannot be aborted, so it names the object's tag. While it may still arrive, no
//!   object under that path is left with that tag.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::signer::Method;
use object_store::{
    Attributes, GetOptions, GetResult, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    PutMultipartOptions, PutOptions, UpdateVersion,
};
use wappa::{Errno, Result};

use crate::bucket::{Bucket, errno_of};
use crate::spool::{Note, Spool};

const MAX_PARTS: u64 = 9_000;
const MIN_PART_BYTES: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 8;
const ATTEMPTS: u64 = 8;
/// By then the service refuses a request's signature, even if the two clocks differ.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60 * 60);

/// Only one change of a path may run at a time.
pub struct Changes<'a> {
    pub bucket: &'a Bucket,
    pub spool: &'a Spool,
}

enum Source {
    File(Arc<File>),
    Object(ObjectMeta, Attributes),
}

fn tag_of(object: &GetResult) -> Result<String> {
    object.meta.e_tag.clone().ok_or(Errno::EIO)
}

impl Changes<'_> {
    pub async fn upload(&self, path: &str, from: File) -> Result<()> {
        let size = from.metadata()?.len();
        self.write(path, &Source::File(from.into()), size).await
    }

    /// The first half of a rename.
    pub async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let key = self.bucket.key(from).map_err(errno_of)?;
        let copy = async {
            let found = self.head(&key).await?.ok_or(Errno::ENOENT)?;
            let size = found.meta.size;
            self.write(to, &Source::Object(found.meta, found.attributes), size).await
        };
        let Err(errno) = copy.await else { return Ok(()) };
        // The second half of an earlier attempt may have arrived since the host looked.
        let was_moved = self.spool.notes()?.iter().any(|(_, note)| {
            matches!(note, Note::Deletion { path, moved_to, .. } if path == from && moved_to == to)
        });
        if was_moved && self.head(&key).await?.is_none() { Ok(()) } else { Err(errno) }
    }

    /// It does no harm if the object is not there. `moved_to` is empty, or the path of its copy.
    pub async fn delete(&self, path: &str, moved_to: &str) -> Result<()> {
        let key = self.bucket.key(path).map_err(errno_of)?;
        self.abort_uploads(Some(path)).await?;
        for attempt in 0..ATTEMPTS {
            let Some(found) = self.head(&key).await? else { return Ok(()) };
            let tag = tag_of(&found)?;
            let headers = [("if-match", tag.clone())];
            let note = Note::Deletion { path: path.into(), tag, moved_to: moved_to.into() };
            let note = self.spool.add_note(&note)?;
            match self.bucket.send(Method::DELETE, &key, &[], &headers).await? {
                Some(answer) => {
                    note.remove()?;
                    match answer {
                        Ok(_) | Err(Errno::ENOENT) => return Ok(()),
                        Err(Errno::ESTALE) => {}
                        Err(errno) => return Err(errno),
                    }
                }
                None => pause(attempt).await,
            }
        }
        Err(Errno::EIO)
    }

    /// Aborts the uploads that have no known end, to one path or to all.
    pub async fn abort_uploads(&self, only: Option<&str>) -> Result<()> {
        for (file, note) in self.spool.notes()? {
            match note {
                Note::Upload { path, id } if only.is_none_or(|it| it == path) => {
                    let key = self.bucket.key(&path).map_err(errno_of)?;
                    match self.bucket.store.abort_multipart(&key, &id).await.map_err(errno_of) {
                        Ok(()) | Err(Errno::ENOENT) => file.remove()?,
                        Err(errno) => return Err(errno),
                    }
                }
                Note::Deletion { .. } if file.age() > REQUEST_LIFETIME => file.remove()?,
                _ => {}
            }
        }
        Ok(())
    }

    async fn head(&self, key: &Path) -> Result<Option<GetResult>> {
        let options = GetOptions { head: true, ..Default::default() };
        match self.bucket.store.get_opts(key, options).await.map_err(errno_of) {
            Err(Errno::ENOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn write(&self, path: &str, source: &Source, size: u64) -> Result<()> {
        let key = self.bucket.key(path).map_err(errno_of)?;
        self.abort_uploads(Some(path)).await?;
        let doomed = self.spool.notes()?.into_iter().filter_map(|(_, note)| match note {
            Note::Deletion { path: noted, tag, .. } if noted == path => Some(tag),
            _ => None,
        });
        let doomed: Vec<_> = doomed.collect();
        for attempt in 0..ATTEMPTS {
            // Other parts give the same content another tag.
            let part_bytes = size.div_ceil(MAX_PARTS).max(MIN_PART_BYTES) - attempt;
            if let Err(errno) = self.write_parts(path, source, size, part_bytes).await {
                // The parts that have arrived would be charged for.
                let _ = self.abort_uploads(Some(path)).await;
                return Err(errno);
            }
            if doomed.is_empty() || self.escapes(&key, &doomed).await? {
                return Ok(());
            }
        }
        wappa::log::error!("{path} is not safe from deletions that the service has not answered");
        Err(Errno::EIO)
    }

    /// Whether the object has, or could be given, a tag that is not `doomed`.
    async fn escapes(&self, key: &Path, doomed: &[String]) -> Result<bool> {
        let store = &self.bucket.store;
        let Some(found) = self.head(key).await? else { return Ok(false) };
        if doomed.contains(&tag_of(&found)?) && found.meta.size <= MIN_PART_BYTES {
            // A small object has only one part, but a plain upload gives it another tag. If that
            // comes late, it can only replace the same content.
            let rewrite = async {
                let found = store.get(key).await?;
                let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: None };
                let mut options = PutOptions::from(PutMode::Update(version));
                options.attributes = found.attributes.clone();
                store.put_opts(key, found.bytes().await?.into(), options).await
            };
            match rewrite.await.map_err(errno_of) {
                Ok(_) | Err(Errno::ENOENT | Errno::ESTALE) => {}
                Err(errno) => return Err(errno),
            }
        }
        let tag = self.head(key).await?.as_ref().map(tag_of).transpose()?;
        Ok(tag.is_some_and(|tag| !doomed.contains(&tag)))
    }

    async fn write_parts(
        &self,
        path: &str,
        source: &Source,
        size: u64,
        part_bytes: u64,
    ) -> Result<()> {
        let (store, key) = (&self.bucket.store, &self.bucket.key(path).map_err(errno_of)?);
        let mut options = PutMultipartOptions::default();
        if let Source::Object(_, attributes) = source {
            options.attributes = attributes.clone();
        }
        let id = &store.create_multipart_opts(key, options).await.map_err(errno_of)?;
        let note = self.spool.add_note(&Note::Upload { path: path.into(), id: id.clone() })?;
        let parts = stream::iter(0..size.div_ceil(part_bytes).max(1)).map(|index| {
            let range = index * part_bytes..size.min((index + 1) * part_bytes);
            self.write_part(key, id, index as usize, source, range, size)
        });
        let written: Vec<_> = parts.buffered(PARTS_AT_ONCE).try_collect().await?;
        // The file may have been cut meanwhile.
        let whole = written.iter().take_while(|(_, len)| *len == part_bytes).count();
        let parts = written.into_iter().take(whole + 1).map(|(part, _)| part).collect();
        // The parts must be of one object. SeaweedFS misjudges a condition on the source's tag.
        if let Source::Object(from, _) = source
            && self.head(&from.location).await?.is_none_or(|now| now.meta != *from)
        {
            return Err(Errno::ESTALE);
        }
        store.complete_multipart(key, id, parts).await.map_err(errno_of)?;
        note.remove()
    }

    /// Also returns the part's length.
    async fn write_part(
        &self,
        key: &Path,
        id: &String,
        index: usize,
        source: &Source,
        range: Range<u64>,
        size: u64,
    ) -> Result<(PartId, u64)> {
        let bytes = match source {
            Source::File(file) => {
                let file = file.clone();
                let read = tokio::task::spawn_blocking(move || read_part(&file, range));
                read.await.map_err(|_| Errno::EIO)??
            }
            Source::Object(..) if size == 0 => Vec::new(),
            Source::Object(from, _) => {
                let mut headers =
                    vec![("x-amz-copy-source", self.bucket.copy_source(&from.location))];
                // S3 takes no range of a small object.
                if range != (0..size) {
                    let range = format!("bytes={}-{}", range.start, range.end - 1);
                    headers.push(("x-amz-copy-source-range", range));
                }
                return Ok((
                    self.copy_part(key, id, index, &headers).await?,
                    range.end - range.start,
                ));
            }
        };
        let len = bytes.len() as u64;
        Ok((self.bucket.store.put_part(key, id, index, bytes.into()).await.map_err(errno_of)?, len))
    }

    async fn copy_part(
        &self,
        key: &Path,
        id: &str,
        index: usize,
        headers: &[(&'static str, String)],
    ) -> Result<PartId> {
        let query = [("partNumber", &*(index + 1).to_string()), ("uploadId", id)];
        for attempt in 0..ATTEMPTS {
            let answer = self.bucket.send(Method::PUT, key, &query, headers).await?.transpose()?;
            // A copy can fail after its status has been sent, and then has no tag.
            let tag =
                answer.as_deref().and_then(|it| it.split_once("<ETag>")?.1.split_once("</ETag>"));
            if let Some((tag, _)) = tag {
                let content_id = tag.replace("&quot;", "\"").replace("&#34;", "\"");
                return Ok(PartId { content_id });
            }
            pause(attempt).await;
        }
        Err(Errno::EIO)
    }
}

fn read_part(file: &File, range: Range<u64>) -> Result<Vec<u8>> {
    let (mut bytes, mut len) = (vec![0; (range.end - range.start) as usize], 0);
    while let got @ 1.. = file.read_at(&mut bytes[len..], range.start + len as u64)? {
        len += got;
    }
    bytes.truncate(len);
    Ok(bytes)
}

async fn pause(attempt: u64) {
    tokio::time::sleep(Duration::from_millis(100 << attempt)).await;
}
