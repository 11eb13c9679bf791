//! Making a read, a write, a flush or an allocation fail beneath the file system, and going on.

use std::sync::Arc;

use wappa::host::{Observer, observed};
use wappa::op::{Op, Reply};
use wappa::pages::Pages;
use wappa::sync::Mutex;
use wappa::{Context, Fallocate, FileSystem, FileType, RenameMode, Span, SyncLevel, XattrMode};

use super::shrink::guarded;
use super::{At, Fault, Id, Label, Origin, Rig, Step, Verdict, Writing};
use crate::{Io, SimDisk};

/// What [`Step::Fail`] makes fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failing {
    /// A request to the disk.
    Disk(Io),
    /// A reservation of the mount's pages.
    Allocation,
}

impl Failing {
    pub(super) const ALL: [Failing; 4] = [
        Failing::Disk(Io::Read),
        Failing::Disk(Io::Write),
        Failing::Disk(Io::Flush),
        Failing::Allocation,
    ];
}

/// Counts the requests that the file system makes during calls, and fails one. Those that the host
/// makes between calls are left alone.
#[derive(Default)]
pub(super) struct Injector(Mutex<Option<(Failing, u64)>>);

impl Injector {
    pub fn arm(&self, what: Failing, nth: u32) {
        *self.0.lock() = (nth > 0).then_some((what, nth.into()));
    }

    /// Returns what has failed, if anything has.
    pub fn disarm(&self) -> Option<Failing> {
        self.0.lock().take().filter(|&(_, left)| left == 0).map(|(what, _)| what)
    }

    /// What is still to fail.
    pub fn pending(&self) -> Option<Failing> {
        self.0.lock().filter(|&(_, left)| left > 0).map(|(what, _)| what)
    }

    /// If a read is still to fail, makes sure that the next call has to read.
    pub fn empty_cache(&self, fs: &dyn FileSystem) {
        if self.pending() == Some(Failing::Disk(Io::Read)) {
            fs.shrink(u64::MAX);
        }
    }

    pub fn has_struck(&self) -> bool {
        self.0.lock().is_some_and(|(_, left)| left == 0)
    }

    /// Makes a call, and also returns whether the failure came during it.
    pub fn during<T>(
        &self,
        disk: Option<&SimDisk>,
        pages: &Pages,
        call: impl FnOnce() -> T,
    ) -> (T, bool) {
        let Some((what, nth @ 1..)) = *self.0.lock() else { return (call(), false) };
        let (result, left) = match (what, disk) {
            (Failing::Allocation, _) => {
                pages.fail_reservation(nth);
                (call(), pages.fail_reservation(0))
            }
            (Failing::Disk(io), Some(disk)) => {
                let count = || match (io, disk.counts()) {
                    (Io::Read, counts) => counts.reads,
                    (Io::Write, counts) => counts.writes,
                    (Io::Flush, counts) => counts.flushes,
                };
                let before = count();
                disk.fail(io, nth);
                let result = call();
                disk.heal();
                (result, nth.saturating_sub(count() - before))
            }
            (Failing::Disk(_), None) => (call(), nth),
        };
        *self.0.lock() = Some((what, left));
        (result, left == 0)
    }
}

/// Empties the cache again before each change, since the core's checks have just filled it.
pub(super) struct ColdCache(Arc<Injector>);

impl ColdCache {
    pub fn over(fs: Box<dyn FileSystem>, injector: &Arc<Injector>) -> Box<dyn FileSystem> {
        observed(fs, ColdCache(injector.clone()))
    }
}

impl Observer for ColdCache {
    fn wants_reads(&self) -> bool {
        false
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> wappa::Result<Reply> {
        self.0.empty_cache(fs);
        op.apply(fs, cx)
    }
}

/// A file of many extents, a preallocated one, and a directory, each larger than a node.
const COMB: Id = Id(1);
const SPARE: Id = Id(2);
const DIR: Id = Id(3);
const NEW: Id = Id(4);
const TEETH: u64 = 200;
const TOOTH_BYTES: u64 = 8192;
const COMB_BYTES: u64 = TEETH * TOOTH_BYTES;

fn at(dir: Id, label: u32) -> At {
    At(dir, Label(label))
}

fn setup() -> Vec<Step> {
    let grow = Fallocate::Allocate { keep_size: false };
    let mut steps = vec![
        Step::Make(COMB, at(Id::ROOT, 1), FileType::Regular, 0),
        Step::Make(SPARE, at(Id::ROOT, 2), FileType::Regular, 0),
        Step::Make(DIR, at(Id::ROOT, 3), FileType::Directory, 0),
        Step::Fallocate(SPARE, Span::new(0, 1 << 16), grow),
        Step::SetXattr(SPARE, Label(1), 9000, XattrMode::Either),
    ];
    let tooth = |index| Step::Write(COMB, Span::new(index * TOOTH_BYTES, 100), Writing::Cached);
    steps.extend((0..TEETH).map(tooth));
    steps.extend((0..20).map(|index| Step::Link(SPARE, at(DIR, 8 * index + 5))));
    steps
}

/// The last step of each list is the one that fails.
fn workloads() -> Vec<Vec<Step>> {
    use Step::*;
    let across = Span::new(COMB_BYTES / 4 + 10, COMB_BYTES / 2);
    let past_end = Span::new(COMB_BYTES - 5 * TOOTH_BYTES + 10, 8 * TOOTH_BYTES);
    let (linked, vacant) = (at(DIR, 5), at(DIR, 1));
    let singles = [
        Make(NEW, vacant, FileType::Regular, 1),
        Make(NEW, vacant, FileType::Directory, 0),
        Make(NEW, vacant, FileType::Symlink, 4),
        Tmpfile(NEW),
        Link(COMB, vacant),
        Remove(linked),
        Rename(at(Id::ROOT, 1), linked, RenameMode::Replace, Some(NEW)),
        Change(COMB, 1),
        SetXattr(SPARE, Label(1), 5000, XattrMode::Either),
        RemoveXattr(SPARE, Label(1)),
        Private(1, Some(960)),
        List(DIR, 40),
        Read(COMB, past_end),
        Write(COMB, past_end, Writing::Cached),
        Write(COMB, past_end, Writing::Direct),
        Write(SPARE, Span::new(8192, 8192), Writing::Direct),
        Truncate(COMB, 50),
        Truncate(COMB, 2 * COMB_BYTES),
        Fallocate(COMB, across, wappa::Fallocate::Punch),
        Fallocate(COMB, past_end, wappa::Fallocate::Zero { keep_size: false }),
    ];
    let (unlink, dirty) = (Remove(at(Id::ROOT, 1)), Write(COMB, past_end, Writing::Cached));
    let others = [
        vec![Open(COMB), unlink, Sync(SyncLevel::Settled), Truncate(COMB, 50)],
        vec![unlink, Sync(SyncLevel::Settled), Forget(COMB)],
        vec![dirty, Fsync(COMB, false)],
        vec![dirty, Sync(SyncLevel::Settled)],
    ];
    singles.map(|step| vec![step]).into_iter().chain(others).collect()
}

/// Each way to reach past the end of a file comes first in its turn.
fn aftermath(turn: u32) -> Vec<Step> {
    let far = Span::new(COMB_BYTES - 3 * TOOTH_BYTES + 50, TOOTH_BYTES);
    let mut steps = vec![
        Step::Write(COMB, far, Writing::Cached),
        Step::Truncate(COMB, COMB_BYTES),
        Step::Fallocate(COMB, far, Fallocate::Allocate { keep_size: false }),
        Step::Write(COMB, far, Writing::Direct),
    ];
    steps.rotate_left(turn as usize % 4);
    steps.extend([Step::Write(SPARE, Span::new(4096, 5000), Writing::Cached), Step::Inspect(COMB)]);
    steps
}

/// Returns how many failures there were.
pub(super) fn fail_each(rig: &Rig) -> Result<u64, Fault> {
    let origin = guarded(|| Origin::new(rig, &setup()));
    let (origin, mut failures) = (origin.map_err(|why| Fault::new(0, setup(), why))?, 0);
    for workload in workloads() {
        for what in Failing::ALL {
            for nth in 1.. {
                let mut steps = workload.clone();
                steps.insert(steps.len() - 1, Step::Fail(what, nth));
                match guarded(|| try_one(rig, &origin, &steps, nth)) {
                    Ok(true) => failures += 1,
                    Ok(false) => break,
                    Err(why) => {
                        let mut fault = Fault::new(0, [steps, aftermath(nth)].concat(), why);
                        fault.selector = "Rig::test_failures".into();
                        return Err(fault);
                    }
                }
            }
        }
    }
    Ok(failures)
}

/// Returns whether the steps got as far as their failure.
fn try_one(rig: &Rig, origin: &Origin, steps: &[Step], turn: u32) -> Verdict<bool> {
    let mut run = origin.mount(rig, 0)?;
    steps.iter().try_for_each(|&step| run.take(step))?;
    if !run.has_met_failure() {
        return Ok(false);
    }
    aftermath(turn).into_iter().try_for_each(|step| run.take(step))?;
    run.finish().map(|()| true)
}
