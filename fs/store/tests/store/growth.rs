//! Enlarging a volume.

use std::sync::Arc;

use wappa::block::{BlockDevice, Geometry};
use wappa::{Errno, Failure, Grow, Grown};
use wappa_store::{Store, Tree};
use wappa_testkit::{Image, Io, SimDisk};

use crate::rig::*;

const TIB: u64 = 1 << 40;

/// A volume of 16 MiB with a dirty log, at the start of a disk that is full of rubbish.
fn small_volume(disk_bytes: u64) -> (Arc<SimDisk>, Workload) {
    let small = formatted(16 * MIB);
    let (store, mut load) = (open(&small), Workload::new(Tree::Durable, 5, 400));
    (0..100).for_each(|_| load.step(&store).unwrap());
    store.settle().unwrap();
    (0..20).for_each(|_| load.step(&store).unwrap());
    allocate(&store, 100).unwrap();
    store.sync().unwrap();
    let mut bytes = vec![0; 16 << 20];
    small.read(0, &mut bytes).unwrap();
    let mut image = Image::new(Geometry::new(disk_bytes, 512), 0xa5);
    image.write(0, &bytes);
    (SimDisk::holding(image), load)
}

fn grow(disk: &Arc<SimDisk>, bytes: u64) -> Result<Grown, Failure> {
    Store::grow(&mount(disk), &SCHEMA, &Grow::to(bytes))
}

/// Everything in it, and how many blocks it can hold and does.
fn state(disk: &Arc<SimDisk>) -> (Model, u64, u64) {
    let store = open_read_only(disk).unwrap();
    assert_sound(&store);
    let usage = store.usage();
    (contents(&store, Tree::Durable).unwrap(), usage.total, usage.total - usage.free)
}

#[test]
fn a_power_cut_leaves_the_old_volume_or_the_new_and_growing_can_be_tried_again() {
    let (mut disk, _) = small_volume(TIB);
    // Later rounds start with superblocks that differ, as the cut before has left them.
    for bytes in [17 * MIB, 300 * MIB, TIB] {
        let old = state(&disk);
        disk.record();
        grow(&disk, bytes).unwrap();
        let (new, recording) = (state(&disk), disk.recording());
        assert!(new.0 == old.0 && new.1 > old.1 && new.2 == old.2);
        let events = recording.events().len();
        for (position, seed) in (0..=events).flat_map(|at| (0..6).map(move |seed| (at, seed))) {
            let cut = SimDisk::holding(recording.power_cut(position, seed));
            let found = state(&cut);
            assert!(found == new || (found == old && position < events), "{position} {seed}");
            grow(&cut, bytes).unwrap();
            assert!(state(&cut) == new);
            open(&cut).settle().unwrap();
            assert!(state(&cut).0 == new.0);
        }
        disk = SimDisk::holding(recording.power_cut(events - 2, 0));
    }
}

#[test]
fn a_failing_device_leaves_the_volume_whole() {
    for (io, nth) in [(Io::Write, 1), (Io::Write, 2), (Io::Flush, 1), (Io::Flush, 3)] {
        let (disk, _) = small_volume(TIB);
        let old = state(&disk);
        disk.fail(io, nth);
        assert_eq!(grow(&disk, TIB).unwrap_err().errno(), Errno::EIO);
        assert!(state(&SimDisk::holding(disk.power_cut(nth))).0 == old.0);
    }
}

#[test]
fn each_step_up_to_the_largest_volume_gives_blocks_that_can_be_used() {
    let (disk, mut load) = small_volume(32 * TIB);
    // Within a group, to its end, just past the next one's header, over a table, and to the limit.
    for bytes in [20 * MIB, 128 * MIB, 128 * MIB + 9 * 4096, 1000 * MIB, 65 << 30, 32 * TIB] {
        assert_eq!(grow(&disk, bytes).unwrap().new_bytes, bytes);
        let store = open(&disk);
        (0..20).for_each(|_| load.step(&store).unwrap());
        store.sync().unwrap();
        if bytes < TIB {
            let runs: Vec<_> = std::iter::from_fn(|| allocate(&store, 1 << 15).ok()).collect();
            let reached = runs.iter().map(|run| run.end()).max().unwrap();
            assert!(reached * 4096 > bytes / 4 * 3, "{reached} of {bytes}");
            assert_sound(&store);
            runs.into_iter().for_each(|run| free(&store, run));
            store.sync().unwrap();
        }
        drop(store);
        let (mut found, ..) = state(&disk);
        found.retain(|key, _| key.object() != u64::MAX);
        assert!(found == load.model);
    }
}

#[test]
fn a_refusal_and_a_rehearsal_write_nothing() {
    let (disk, _) = small_volume(64 * MIB);
    for (bytes, words) in [(0, "shrink"), (15 * MIB, "shrink"), (TIB, "smaller"), (!0, "32 TiB")] {
        assert!(grow(&disk, bytes).unwrap_err().to_string().contains(words), "{bytes}");
    }
    assert_eq!(grow(&disk, 16 * MIB + 4095), Ok(Grown::new(16 * MIB, 16 * MIB)));
    let mut rehearsal = mount(&disk);
    rehearsal.read_only = true;
    assert_eq!(Store::grow(&rehearsal, &SCHEMA, &Grow::to(TIB)), Ok(Grown::new(16 * MIB, TIB)));
    assert_eq!(disk.counts().writes, 0);
}
