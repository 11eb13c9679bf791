//! Power cuts and failing devices.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use wappa::Errno;
use wappa_store::{Need, Transaction, Tree};
use wappa_testkit::{Event, Io, SimDisk};

use crate::rig::*;

fn digest(model: &Model) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(model)
}

#[test]
fn a_power_cut_at_any_write_leaves_a_prefix_with_all_that_was_synced() {
    let disk = formatted(16 * MIB);
    disk.record();
    let store = open(&disk);
    let mut load = Workload::new(Tree::Durable, 3, 250);
    // The state after each transaction, and the disk's position after each sync.
    let (mut states, mut synced) = (vec![digest(&load.model)], vec![(0, 0)]);
    for _ in 0..700 {
        load.step(&store).unwrap();
        states.push(digest(&load.model));
        if load.rng.bool() {
            store.sync().unwrap();
            synced.push((disk.position(), store.sequence()));
        }
    }
    assert!(counter(&store, "commits") > 256, "the log has wrapped");
    let recording = disk.recording();
    for position in 0..=recording.events().len() {
        let cut = SimDisk::holding(recording.power_cut(position, position as u64));
        let store = open_read_only(&cut).unwrap();
        let acknowledged = synced.iter().rfind(|(at, _)| *at <= position).unwrap().1;
        assert!(store.sequence() >= acknowledged, "position {position}");
        let found = digest(&contents(&store, Tree::Durable).unwrap());
        assert_eq!(found, states[store.sequence() as usize], "position {position}");
        assert_sound(&store);
        assert_eq!(cut.counts().writes, 0);
    }
}

#[test]
fn recovery_can_itself_be_cut_and_work_goes_on_after_it() {
    let mut disk = formatted(16 * MIB);
    let mut load = Workload::new(Tree::Durable, 4, 400);
    for _ in 0..60 {
        disk.record();
        drop(open(&disk));
        let recording = disk.recording();
        let position = load.rng.usize(..=recording.events().len());
        disk = SimDisk::holding(recording.power_cut(position, load.rng.u64(..)));
        let store = open(&disk);
        assert!(contents(&store, Tree::Durable).unwrap() == load.model);
        assert_sound(&store);
        (0..30).for_each(|_| load.step(&store).unwrap());
        store.sync().unwrap();
        disk = SimDisk::holding(disk.power_cut(load.rng.u64(..)));
    }
}

#[test]
fn only_a_commit_that_exposes_data_flushes_before_its_record() {
    let disk = formatted(16 * MIB);
    let store = open(&disk);
    let flushes = |exposes: bool| -> Vec<bool> {
        let mut transaction = Transaction::new(Need::Growth);
        transaction.put(Tree::Durable, wappa_store::Key::MIN, b"value");
        if exposes {
            transaction.after_data();
        }
        store.apply(&cx(), &transaction).unwrap();
        disk.record();
        let start = disk.position();
        store.sync().unwrap();
        disk.recording().events()[start..].iter().map(|event| *event == Event::Flush).collect()
    };
    assert_eq!(flushes(true), [true, false, true]);
    assert_eq!(flushes(false), [false, true]);
}

#[test]
fn a_failed_write_or_flush_is_reported_and_nothing_acknowledged_is_lost() {
    for (io, nth) in
        [Io::Write, Io::Flush].into_iter().flat_map(|io| (1..60).map(move |nth| (io, nth)))
    {
        let disk = formatted(16 * MIB);
        let store = open(&disk);
        let mut load = Workload::new(Tree::Durable, nth, 400);
        let (mut states, mut acknowledged) = (vec![digest(&load.model)], 0);
        disk.fail(io, nth);
        while load.step(&store).is_ok() {
            states.push(digest(&load.model));
            match load.rng.u8(..10) {
                0 if store.settle().is_ok() => acknowledged = store.sequence(),
                1..4 if store.sync().is_ok() => acknowledged = store.sequence(),
                _ => {}
            }
        }
        let writes = disk.counts().writes;
        assert_eq!(load.step(&store), Err(Errno::EROFS));
        assert_eq!(store.sync(), Err(Errno::EIO));
        assert!(contents(&store, Tree::Durable).unwrap() == load.model, "reading goes on");
        assert_eq!(disk.counts().writes, writes);

        let store = open(&SimDisk::holding(disk.power_cut(nth)));
        assert!(store.sequence() >= acknowledged);
        assert_eq!(
            digest(&contents(&store, Tree::Durable).unwrap()),
            states[store.sequence() as usize]
        );
        assert_sound(&store);
    }
}
