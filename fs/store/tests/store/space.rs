//! The allocator.

use std::iter::from_fn;

use wappa::Errno;
use wappa_store::{Key, Need, Run, Transaction, Tree};
use wappa_testkit::SimDisk;

use crate::rig::*;

fn blocks(runs: &[Run]) -> u64 {
    runs.iter().map(|run| u64::from(run.len)).sum()
}

#[test]
fn filling_and_emptying_returns_every_block() {
    let disk = formatted(300 * MIB);
    let store = open(&disk);
    let (empty, mut rng) = (store.usage(), fastrand::Rng::with_seed(5));
    let mut runs = Vec::new();
    for _ in 0..6 {
        runs.extend(from_fn(|| allocate(&store, rng.u64(1..100)).ok()));
        assert_eq!(store.reserve(1), Err(Errno::ENOSPC));
        assert!(blocks(&runs) > empty.available * 99 / 100);
        assert_sound(&store);
        rng.shuffle(&mut runs);
        runs.drain(runs.len() / 2..).for_each(|run| free(&store, run));
    }
    runs.into_iter().for_each(|run| free(&store, run));
    store.settle().unwrap();
    assert_eq!(store.usage(), empty);
    assert_eq!(open(&disk).usage(), empty);
}

#[test]
fn a_volume_full_of_items_can_be_emptied() {
    let store = open(&formatted(16 * MIB));
    let empty = store.usage();
    let key = |index: u64| Key::new(index.wrapping_mul(0x9e37_79b9_7f4a_7c15), 0, 0);
    let put = |&index: &u64| {
        let mut transaction = Transaction::new(Need::Growth);
        transaction.put(Tree::Durable, key(index), &[1; 500]);
        store
            .apply(&cx(), &transaction)
            .inspect_err(|&errno| assert_eq!(errno, Errno::ENOSPC))
            .is_ok()
    };
    let count = (0..).take_while(put).count() as u64;
    assert!(count > 8000);
    for index in 0..count {
        let mut transaction = Transaction::new(Need::Removal);
        transaction.delete(Tree::Durable, key(index));
        store.apply(&cx(), &transaction).unwrap();
    }
    store.settle().unwrap();
    assert_eq!(store.usage(), empty);
}

#[test]
fn a_released_block_is_not_reused_before_a_checkpoint() {
    let store = open(&formatted(16 * MIB));
    let runs: Vec<_> = from_fn(|| allocate(&store, 64).ok()).collect();
    store.settle().unwrap();
    let checkpoints = counter(&store, "checkpoints");
    runs.iter().for_each(|&run| free(&store, run));
    store.sync().unwrap();
    let overlaps = |new: Run| runs.iter().any(|old| old.start < new.end() && new.start < old.end());
    while !overlaps(allocate(&store, 64).unwrap()) {}
    assert!(counter(&store, "checkpoints") > checkpoints);
}

#[test]
fn a_crash_frees_what_was_placed_and_keeps_what_was_claimed() {
    let disk = formatted(64 * MIB);
    let store = open(&disk);
    let empty = store.usage().free;
    store.place(store.reserve(100).unwrap(), None).unwrap();
    let claimed = allocate(&store, 50).unwrap();
    store.sync().unwrap();
    let store = open(&SimDisk::holding(disk.power_cut(0)));
    assert_eq!(store.usage().free, empty - u64::from(claimed.len));
    assert_sound(&store);
}

#[test]
fn the_largest_volume_formats_and_opens_with_little_io_and_all_of_it_is_usable() {
    let disk = formatted(32 << 40);
    let store = open(&disk);
    assert!(disk.counts().written_bytes + disk.counts().read_bytes < 2 * MIB);
    assert!(store.usage().available > (32 << 28) * 999 / 1000);
    // Reaches into the second table of the map.
    let runs: Vec<_> = (0..600).map(|_| allocate(&store, 1 << 15).unwrap()).collect();
    assert!(blocks(&runs) > 512 << 15);
    store.sync().unwrap();
    drop(store);
    let store = open(&disk);
    assert!(allocate(&store, 1 << 15).unwrap().len > 0);
    assert_sound(&store);
}

#[test]
fn trimming_discards_only_what_is_free() {
    let disk = formatted(200 * MIB);
    let store = open(&disk);
    let mut load = Workload::new(Tree::Durable, 6, 1000);
    (0..300).for_each(|_| load.step(&store).unwrap());
    store.settle().unwrap();
    let usage = store.usage();
    assert_eq!(store.trim(0..u64::MAX, 1), Ok(usage.free));
    assert_eq!(store.usage(), usage);
    let store = open(&disk);
    assert!(contents(&store, Tree::Durable).unwrap() == load.model);
    assert_sound(&store);
}

#[test]
fn a_second_release_is_refused_before_it_reaches_the_log() {
    let disk = formatted(16 * MIB);
    let store = open(&disk);
    let run = allocate(&store, 5).unwrap();
    free(&store, run);
    for _ in ["released", "free"] {
        let mut transaction = Transaction::new(Need::Removal);
        transaction.release(run);
        assert_eq!(store.apply(&cx(), &transaction), Err(Errno::EUCLEAN));
        store.settle().unwrap();
    }
    assert_sound(&open(&disk));
}

#[test]
#[should_panic(expected = "claimed twice")]
fn so_is_a_second_claim() {
    let store = open(&formatted(16 * MIB));
    let mut transaction = Transaction::new(Need::Growth);
    transaction.claim(allocate(&store, 5).unwrap());
    let _ = store.apply(&cx(), &transaction);
}
