//! Reading an object through one open file. While the reads go on in order, larger and larger parts
//! are fetched ahead of them.

use std::collections::VecDeque;
use std::ops::Range;

use futures_util::future::{BoxFuture, FutureExt, Shared};
use tokio_util::task::AbortOnDropHandle;
use wappa::sync::Mutex;
use wappa::{Context, Errno, Result};

use crate::bucket::{Bucket, Part, Version};

const FIRST_PART_BYTES: u64 = 256 << 10;
const MAX_PART_BYTES: u64 = 8 << 20;
const PARTS_AHEAD: usize = 4;

type Fetch = Shared<BoxFuture<'static, Result<Part>>>;

#[derive(Default)]
pub struct Reader(Mutex<State>);

#[derive(Default)]
struct State {
    /// They follow each other with no gap. Dropping one cancels its request.
    parts: VecDeque<(Range<u64>, Fetch)>,
    /// That of the first part. A file must not read as a mixture of two objects.
    version: Option<Version>,
}

impl Reader {
    pub fn read(
        &self,
        cx: &Context,
        bucket: &Bucket,
        path: &str,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let mut done = 0;
        while done < buffer.len() {
            let position = offset + done as u64;
            let wanted = position..offset + buffer.len() as u64;
            let Some((range, fetch)) = self.0.lock().part_for(bucket, path, offset, wanted) else {
                break;
            };
            let part = cx.wait(range.clone(), fetch).and_then(|part| self.0.lock().check(part));
            let part = part.inspect_err(|&errno| {
                if errno != Errno::EINPROGRESS {
                    self.0.lock().parts.clear();
                }
            })?;
            match wappa::path::read_from(&part.bytes, position - range.start, &mut buffer[done..]) {
                0 if position < part.version.size => return Err(Errno::EIO),
                0 => break,
                len => done += len,
            }
        }
        Ok(done)
    }
}

impl State {
    fn check(&mut self, part: Part) -> Result<Part> {
        let is_same = *self.version.get_or_insert_with(|| part.version.clone()) == part.version;
        if is_same { Ok(part) } else { Err(Errno::ESTALE) }
    }

    /// The part in which `wanted` starts, unless the object ends first. The call began at `offset`,
    /// and will begin there again if it is parked.
    fn part_for(
        &mut self,
        bucket: &Bucket,
        path: &str,
        offset: u64,
        wanted: Range<u64>,
    ) -> Option<(Range<u64>, Fetch)> {
        let size = self.version.as_ref().map(|version| version.size);
        if size.is_some_and(|size| wanted.start >= size) {
            return None;
        }
        let fetched = self
            .parts
            .front()
            .zip(self.parts.back())
            .map(|(first, last)| first.0.start..=last.0.end);
        let is_in_order = fetched.is_some_and(|it| it.contains(&wanted.start));
        if !is_in_order {
            self.parts.clear();
            self.fetch(bucket, path, wanted.start..wanted.end.max(wanted.start + FIRST_PART_BYTES));
        }
        // Reading ahead begins once the first part has been used up.
        let is_past_first = self.parts.len() > 1 || self.parts[0].0.end <= wanted.start;
        while let Some(last) = self.parts.back().map(|it| it.0.clone())
            && is_past_first
            && size.is_none_or(|size| last.end < size)
            && self.parts.iter().filter(|it| it.0.end > wanted.start).count() <= PARTS_AHEAD
        {
            self.fetch(
                bucket,
                path,
                last.end..last.end + (2 * (last.end - last.start)).min(MAX_PART_BYTES),
            );
        }
        self.parts.retain(|it| it.0.end > offset);
        self.parts.iter().find(|it| it.0.contains(&wanted.start)).cloned()
    }

    fn fetch(&mut self, bucket: &Bucket, path: &str, range: Range<u64>) {
        let (own_bucket, path, own_range) = (bucket.clone(), path.to_owned(), range.clone());
        let task = AbortOnDropHandle::new(
            bucket.start(async move { own_bucket.get(&path, own_range).await }),
        );
        let fetch = task.map(|outcome| outcome.unwrap_or(Err(Errno::EIO)));
        self.parts.push_back((range, fetch.boxed().shared()));
    }
}
