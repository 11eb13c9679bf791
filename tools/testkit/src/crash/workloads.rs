//! The workloads, by number: each operation alone, the one that churns, each pair of operations,
//! and then random ones without end.

use wappa::{Fallocate, FileType, RenameMode, Span, SyncLevel, XattrMode};

use super::cuts::Extent;
use crate::model::generate::Generator;
use crate::model::shrink::guarded;
use crate::model::{At, Id, Label, Origin, Rig, Step, Writing};

const FULL_DIR: Id = Id(1);
const EMPTY_DIR: Id = Id(2);
const OUTER: Id = Id(3);
const INNER: Id = Id(4);

const FULL_DIR_NAME: At = At(Id::ROOT, Label(0));
const EMPTY_DIR_NAME: At = At(Id::ROOT, Label(1));
const OUTER_NAME: At = At(Id::ROOT, Label(2));
const INNER_NAME: At = At(FULL_DIR, Label(0));
const FREE_IN_ROOT: At = At(Id::ROOT, Label(3));
const FREE_IN_FULL: At = At(FULL_DIR, Label(3));
const FREE_IN_EMPTY: At = At(EMPTY_DIR, Label(5));

const OUTER_BYTES: u64 = 3 * 4096 + 100;
const HOLE: Span = Span::new(2 * 4096, 4096);
const OLD_XATTR: Label = Label(0);

/// What every workload starts from.
pub const SMALL_TREE: [Step; 8] = [
    Step::Make(FULL_DIR, FULL_DIR_NAME, FileType::Directory, 0),
    Step::Make(EMPTY_DIR, EMPTY_DIR_NAME, FileType::Directory, 0),
    Step::Make(OUTER, OUTER_NAME, FileType::Regular, 0),
    Step::Make(INNER, INNER_NAME, FileType::Regular, 0),
    Step::Write(OUTER, Span::new(0, HOLE.offset), Writing::Cached),
    Step::Write(OUTER, Span::new(HOLE.end(), OUTER_BYTES - HOLE.end()), Writing::Cached),
    Step::Write(INNER, Span::new(0, 4096), Writing::Cached),
    Step::SetXattr(OUTER, OLD_XATTR, 30, XattrMode::Either),
];

/// With three blocks in each, these commits go twice round a log of 1 MiB.
const CHURN_COMMITS: usize = 180;
/// One in so many workloads ends with a checkpoint, and the others with a commit.
const SETTLE_ONE_IN: u64 = 4;
const STATES_OF_A_LONG_WORKLOAD: usize = 100;

struct Operation {
    steps: Vec<Step>,
    /// What it changes, and the directory that names that.
    subject: Id,
    dir: Id,
}

impl Operation {
    /// The operation with each way to sync it, or not to.
    fn variants(&self) -> [Vec<Step>; 5] {
        let syncs = [
            None,
            Some(Step::Fsync(self.subject, false)),
            Some(Step::Fsync(self.subject, true)),
            Some(Step::Fsync(self.dir, false)),
            Some(Step::Sync(SyncLevel::Durable)),
        ];
        syncs.map(|sync| self.steps.iter().copied().chain(sync).collect())
    }
}

fn operation(subject: Id, dir: Id, steps: &[Step]) -> Operation {
    Operation { steps: steps.into(), subject, dir }
}

fn creations() -> Vec<Operation> {
    use FileType::{Directory, Regular, Symlink};
    let make = |id, at: At, file_type, variety| {
        operation(Id(id), at.0, &[Step::Make(Id(id), at, file_type, variety)])
    };
    let fill = |id| Step::Write(id, Span::new(0, 5000), Writing::Cached);
    let (written, unnamed, small) = (Id(16), Id(17), Id(19));
    let append = |offset| Step::Write(small, Span::new(offset, 500), Writing::Cached);
    vec![
        make(10, FREE_IN_ROOT, Regular, 0),
        make(11, FREE_IN_FULL, Regular, 1),
        make(12, At(Id::ROOT, Label(4)), Directory, 0),
        make(13, FREE_IN_EMPTY, Directory, 0),
        make(14, At(Id::ROOT, Label(6)), Symlink, 4),
        make(15, At(FULL_DIR, Label(4)), Symlink, 0),
        operation(
            written,
            Id::ROOT,
            &[Step::Make(written, FREE_IN_ROOT, Regular, 0), fill(written)],
        ),
        operation(
            unnamed,
            FULL_DIR,
            &[Step::Tmpfile(unnamed), fill(unnamed), Step::Link(unnamed, FREE_IN_FULL)],
        ),
        operation(
            small,
            Id::ROOT,
            &[
                Step::Make(small, FREE_IN_ROOT, Regular, 0),
                append(0),
                Step::Fsync(small, true),
                append(500),
            ],
        ),
        operation(OUTER, FULL_DIR, &[Step::Link(OUTER, FREE_IN_FULL)]),
        operation(INNER, Id::ROOT, &[Step::Link(INNER, FREE_IN_ROOT)]),
    ]
}

fn removals() -> Vec<Operation> {
    let remove = |id, at: At| operation(at.0, at.0, &[Step::Remove(at), Step::Forget(id)]);
    vec![
        remove(OUTER, OUTER_NAME),
        remove(INNER, INNER_NAME),
        remove(EMPTY_DIR, EMPTY_DIR_NAME),
        remove(FULL_DIR, FULL_DIR_NAME),
        operation(OUTER, Id::ROOT, &[Step::Open(OUTER), Step::Remove(OUTER_NAME)]),
    ]
}

fn renames() -> Vec<Operation> {
    use RenameMode::{Exchange, NoReplace, Replace};
    let rename =
        |id, from, to: At, mode| operation(id, to.0, &[Step::Rename(from, to, mode, None)]);
    let replace = |id, from, to, victim| {
        let mut renaming = rename(id, from, to, Replace);
        renaming.steps.push(Step::Forget(victim));
        renaming
    };
    let whiteout = Step::Rename(OUTER_NAME, FREE_IN_EMPTY, Replace, Some(Id(18)));
    vec![
        rename(OUTER, OUTER_NAME, FREE_IN_ROOT, Replace),
        rename(OUTER, OUTER_NAME, FREE_IN_FULL, NoReplace),
        rename(FULL_DIR, FULL_DIR_NAME, FREE_IN_EMPTY, Replace),
        rename(OUTER, OUTER_NAME, INNER_NAME, Exchange),
        rename(INNER, INNER_NAME, EMPTY_DIR_NAME, Exchange),
        replace(OUTER, OUTER_NAME, INNER_NAME, INNER),
        replace(INNER, INNER_NAME, OUTER_NAME, OUTER),
        replace(FULL_DIR, FULL_DIR_NAME, EMPTY_DIR_NAME, EMPTY_DIR),
        // This moves whatever the operation before it has put there.
        replace(Id::ROOT, FREE_IN_ROOT, OUTER_NAME, OUTER),
        operation(OUTER, EMPTY_DIR, &[whiteout]),
    ]
}

fn changes() -> Vec<Operation> {
    use Writing::{Cached, Direct};
    let write = |offset, len, how| Step::Write(OUTER, Span::new(offset, len), how);
    let fallocate = |offset, len, how| Step::Fallocate(OUTER, Span::new(offset, len), how);
    let outer = [
        write(OUTER_BYTES, 100, Cached),
        write(OUTER_BYTES, 9000, Cached),
        write(OUTER_BYTES + 10_000, 300, Cached),
        write(0, 4096, Cached),
        write(100, 100, Cached),
        write(3000, 6000, Cached),
        write(OUTER_BYTES - 50, 5000, Cached),
        write(4096, 4096, Direct),
        write(4 * 4096, 8192, Direct),
        write(HOLE.offset, HOLE.len, Direct),
        Step::Truncate(OUTER, 0),
        Step::Truncate(OUTER, 5000),
        Step::Truncate(OUTER, 30_000),
        fallocate(10_000, 20_000, Fallocate::Allocate { keep_size: false }),
        fallocate(10_000, 30_000, Fallocate::Allocate { keep_size: true }),
        fallocate(2000, 15_000, Fallocate::Zero { keep_size: false }),
        fallocate(4096, 4096, Fallocate::Punch),
        fallocate(1000, 9000, Fallocate::Punch),
        Step::SetXattr(OUTER, Label(1), 20, XattrMode::Either),
        Step::SetXattr(OUTER, OLD_XATTR, 9000, XattrMode::Either),
        Step::RemoveXattr(OUTER, OLD_XATTR),
    ];
    let inner = [Step::Write(INNER, Span::new(4096, 8192), Cached), Step::Truncate(INNER, 0)];
    let outer = outer.map(|step| operation(OUTER, Id::ROOT, &[step]));
    outer.into_iter().chain(inner.map(|step| operation(INNER, FULL_DIR, &[step]))).collect()
}

/// The second overwrites blocks whose other owner has only just gone.
fn shares() -> Vec<Operation> {
    let share = Step::Share(OUTER, Span::new(0, OUTER_BYTES), INNER, 0);
    let (sync, write) =
        (Step::Sync(SyncLevel::Durable), Step::Write(INNER, Span::new(0, 4096), Writing::Direct));
    vec![
        operation(INNER, FULL_DIR, &[share]),
        operation(INNER, FULL_DIR, &[write, share, sync, Step::Truncate(OUTER, 0), write]),
        operation(INNER, FULL_DIR, &[Step::Dedupe(OUTER, Span::new(0, 8192), INNER)]),
    ]
}

fn subvolumes() -> Vec<Operation> {
    use Step::*;
    let [empty, snapshot, part, fork] = [20, 21, 22, 23].map(Id);
    let at = |label| At(Id::ROOT, Label(label));
    let write = |id| Write(id, Span::new(100, 5000), Writing::Cached);
    // With these, the leaf of the outer file lies wholly in the subvolume, and so is shared.
    let padded = |steps: &[Step]| {
        let pad = |id| SetXattr(id, Label(2), 9000, XattrMode::Either);
        [&[pad(EMPTY_DIR), pad(INNER), Sync(SyncLevel::Settled)], steps].concat()
    };
    let life = [
        CopySubvolume(Id::ROOT, fork, at(11), false),
        write(OUTER.copy_in(fork)),
        Truncate(OUTER, 4096),
        CompareSubvolumes(Id::ROOT, fork),
        DeleteSubvolume(at(11)),
        write(OUTER),
    ];
    vec![
        operation(empty, Id::ROOT, &[MakeSubvolume(empty, at(8)), LimitSubvolume(empty, true)]),
        operation(OUTER, Id::ROOT, &padded(&[CopySubvolume(Id::ROOT, snapshot, at(9), true)])),
        operation(
            INNER.copy_in(part),
            part,
            &[CopySubvolume(FULL_DIR, part, at(10), false), write(INNER.copy_in(part))],
        ),
        operation(OUTER, Id::ROOT, &padded(&life)),
        operation(OUTER, FULL_DIR, &[Swap([OUTER_NAME, INNER_NAME, at(12)], false)]),
    ]
}

pub struct Catalogue {
    /// Each operation with each way to sync it.
    parts: Vec<Vec<Step>>,
}

impl Catalogue {
    pub fn new() -> Catalogue {
        let operations = [creations(), removals(), renames(), changes(), shares(), subvolumes()];
        Catalogue { parts: operations.iter().flatten().flat_map(Operation::variants).collect() }
    }

    pub fn numbers(&self, depth: u8, long: u64) -> impl Iterator<Item = u64> + use<> {
        let parts = self.parts.len() as u64;
        let (first_pair, first_long) = (parts + 1, parts + 1 + parts * parts);
        (0..if depth < 2 { first_pair } else { first_long }).chain(first_long..first_long + long)
    }

    pub fn workload(
        &self,
        number: u64,
        rig: &Rig,
        origin: &Origin,
        seed: u64,
    ) -> (Vec<Step>, Extent) {
        let (number, parts) = (number as usize, &self.parts);
        let (mut steps, mut extent) = (Vec::new(), Extent::ALL);
        match number.checked_sub(parts.len() + 1) {
            None if number < parts.len() => steps.extend(&parts[number]),
            None => steps = churn(),
            Some(pair) if pair / parts.len() < parts.len() => {
                steps.extend(&parts[pair / parts.len()]);
                extent.first_step = steps.len();
                steps.extend(&parts[pair % parts.len()]);
            }
            Some(_) => {
                (steps, extent.most) = (random(rig, origin, seed), STATES_OF_A_LONG_WORKLOAD)
            }
        }
        let settles = seed.is_multiple_of(SETTLE_ONE_IN);
        steps.push(Step::Sync(if settles { SyncLevel::Settled } else { SyncLevel::Durable }));
        (steps, extent)
    }
}

fn churn() -> Vec<Step> {
    let change = Step::SetXattr(OUTER, OLD_XATTR, 9000, XattrMode::Either);
    [change, Step::Fsync(OUTER, false)].repeat(CHURN_COMMITS)
}

fn random(rig: &Rig, origin: &Origin, seed: u64) -> Vec<Step> {
    let (mut generator, mut steps) = (Generator::new(rig, seed), Vec::new());
    // If a step fails here it is the last, and fails again when the workload is run.
    let _ = guarded(|| {
        let mut run = origin.mount(rig, seed)?;
        while let Some(step) = generator.next(run.tree()) {
            steps.push(step);
            run.take(step)?;
        }
        Ok(())
    });
    steps
}
