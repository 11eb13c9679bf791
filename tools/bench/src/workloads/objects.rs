//! Reading a bucket. It is filled once, and every trial finds the same objects in it.

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use wappa_os::report;

use super::contents::Check;
use super::files::{self, Reader, in_parallel};
use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::options::Plan;
use crate::store::Store;
use crate::subject::Source;
use crate::trial::Trial;

const LIST: Workload = Workload::plain("bucket-list", Unit::Operation);
const LARGE_READ: Workload = Workload::plain("bucket-large-read", Unit::Byte);
const SMALL_READS: Workload = Workload::plain("bucket-small-reads", Unit::Operation);

const NEEDS: Needs = Needs { source: Source::Bucket, ..Needs::programs(&["weed", "rclone"], &[]) };
pub const MANY_KEYS: Script = Script::new(&[&LIST], many_keys).needing(NEEDS);
pub const LARGE_OBJECT: Script = Script::new(&[&LARGE_READ], large_object).needing(NEEDS);
pub const SMALL_OBJECTS: Script = Script::new(&[&SMALL_READS], small_objects).needing(NEEDS);

const SEED: u64 = 0;
const UPLOADERS: usize = 8;

/// Objects of one size, under one prefix.
struct Objects {
    dir: &'static str,
    count: u64,
    bytes: u64,
}

impl Objects {
    const SMALL: Self = Self { dir: "small", count: 256, bytes: 16 << 10 };

    fn empty(sizes: &Sizes) -> Self {
        Self { dir: "empty", count: sizes.keys, bytes: 0 }
    }

    fn large(sizes: &Sizes) -> Self {
        Self { dir: "large", count: 1, bytes: sizes.large_file_bytes }
    }

    fn keys(&self) -> Result<Vec<CString>> {
        files::names(&format!("{}/key", self.dir), self.count)
    }
}

/// Uploads what the plan's workloads read.
pub fn fill_bucket(store: &Store, plan: &Plan, interrupted: &AtomicBool) -> Result<()> {
    report::say("filling the bucket");
    let (sizes, contents) = (plan.scale.sizes(), Contents::new(SEED));
    let all = [
        (&LIST, Objects::empty(sizes)),
        (&LARGE_READ, Objects::large(sizes)),
        (&SMALL_READS, Objects::SMALL),
    ];
    for (_, objects) in all.iter().filter(|(workload, _)| plan.includes(workload)) {
        let (keys, bytes) = (objects.keys()?, objects.bytes);
        if bytes > 0 {
            store.await_volume()?;
        }
        in_parallel(&mut Vec::from_iter(0..UPLOADERS), |&mut first| {
            let mut uploader = store.uploader()?;
            (0..).zip(&keys).skip(first).step_by(UPLOADERS).try_for_each(|(number, key)| {
                ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
                let write = |stream: &_| files::write(stream, &contents, number, 0..bytes);
                uploader.put(key.to_str()?, bytes, write)
            })
        })?;
    }
    // Or else the first subject would share the disk with the writeback of all this.
    rustix::fs::sync();
    Ok(())
}

fn many_keys(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let objects = Objects::empty(sizes);
    let (dir, mut listed) = (trial.path().join(objects.dir), Vec::new());
    trial.time(&LIST, objects.count, |_| files::list(&dir, |name| listed.push(name.to_owned())))?;
    listed.sort_unstable();
    let are_right = listed == files::names("key", objects.count)?;
    ensure!(are_right, "the {} names listed are not the {} keys", listed.len(), objects.count);
    Ok(())
}

fn large_object(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let objects = Objects::large(sizes);
    read_at_once(trial, &LARGE_READ, objects.bytes, &objects)
}

fn small_objects(trial: &mut Trial, _: &Sizes, _: &Contents) -> Result<()> {
    trial.remount_delayed()?;
    read_at_once(trial, &SMALL_READS, Objects::SMALL.count, &Objects::SMALL)
}

/// Opens and reads each object in a thread of its own.
fn read_at_once(
    trial: &mut Trial,
    workload: &'static Workload,
    amount: u64,
    objects: &Objects,
) -> Result<()> {
    let (contents, dir) = (Contents::new(SEED), trial.dir()?);
    let mut readers: Vec<_> =
        (0..).zip(objects.keys()?).map(|it| (it, Reader::new(&contents))).collect();
    let mut read_all = |check| {
        in_parallel(&mut readers, |((number, key), reader)| {
            reader.whole(&files::open(&dir, key, OFlags::RDONLY)?, *number, objects.bytes, check)
        })
    };
    trial.time(workload, amount, |_| read_all(Check::Sampled))?;
    read_all(Check::Everything).with_context(|| format!("after {}", workload.name))
}
