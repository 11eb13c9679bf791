//! The store's locking, under the schedules that shuttle picks: no deadlock, no lost change, and
//! no `sync` that returns before its caller's changes are durable.
//!
//! `cargo test -p wappa-store --features wappa/shuttle --test locking`
#![cfg(test)]

#[expect(dead_code, reason = "it serves the other tests too")]
#[path = "store/rig.rs"]
mod rig;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner, thread};
use wappa_store::{Key, Need, Run, Store, Transaction, Tree};
use wappa_testkit::SimDisk;

use crate::rig::*;

const SCHEDULES: usize = 150;
/// How many times PCT preempts.
const DEPTH: usize = 3;

/// Runs `threads` side by side, on a store that has its worker and `items` large items.
fn explore(items: u64, threads: &'static [fn(&Store, &SimDisk)]) {
    let scenario = move || {
        let disk = formatted(16 * MIB);
        let mut mount = mount(&disk);
        mount.background = true;
        let store = Arc::new(Store::open(&cx(), &mount, &SCHEMA).unwrap());
        (0..items).for_each(|index| put(&store, 0, index));
        store.settle().unwrap();
        let start = |&work: &fn(&Store, &SimDisk)| {
            let (store, disk) = (store.clone(), disk.clone());
            thread::spawn(move || work(&store, &disk))
        };
        let running: Vec<_> = threads.iter().map(start).collect();
        running.into_iter().for_each(|thread| thread.join().unwrap());

        store.settle().unwrap();
        let recovered = open_read_only(&SimDisk::holding(disk.power_cut(0))).unwrap();
        assert_eq!(contents(&recovered, Tree::Durable), contents(&store, Tree::Durable));
        assert_sound(&recovered);
        assert_eq!(recovered.usage(), store.usage());
    };
    let soak = std::env::var("WAPPA_SOAK").map_or(1, |factor| factor.parse().unwrap());
    let mut config = Config::new();
    (config.stack_size, config.max_steps) = (1 << 20, MaxSteps::FailAfter(10_000_000));
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES * soak), config.clone()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(1, DEPTH, SCHEDULES * soak), config).run(scenario);
}

fn change(store: &Store, key: Key, value: Option<&[u8]>) {
    let mut transaction = Transaction::new(Need::Growth);
    match value {
        Some(value) => transaction.put(Tree::Durable, key, value),
        None => transaction.delete(Tree::Durable, key),
    }
    store.apply(&cx(), &transaction).unwrap();
    assert_eq!(store.get(Tree::Durable, key, <[u8]>::to_vec).unwrap().as_deref(), value);
}

/// Four of these fill a leaf.
fn put(store: &Store, object: u64, index: u64) {
    change(store, Key::new(object, 0, index), Some(&[index as u8; 900]));
}

fn put_and_sync<const OBJECT: u64>(store: &Store, disk: &SimDisk) {
    for index in 0..3 {
        put(store, OBJECT, index);
        store.sync().unwrap();
        let survivor = open_read_only(&SimDisk::holding(disk.power_cut(0))).unwrap();
        assert_eq!(survivor.get(Tree::Durable, Key::new(OBJECT, 0, index), |_| ()), Ok(Some(())));
    }
}

fn settle(store: &Store, _: &SimDisk) {
    (0..2).for_each(|_| store.settle().unwrap());
}

#[test]
fn committers_share_commits_beside_a_checkpoint() {
    explore(0, &[put_and_sync::<1>, put_and_sync::<2>, put_and_sync::<3>, settle]);
}

#[test]
fn leaves_split_and_merge_under_a_reader_eviction_and_a_checkpoint() {
    explore(
        24,
        &[
            |store, _| (0..10).for_each(|index| put(store, 1, index)),
            |store, _| (4..16).for_each(|index| change(store, Key::new(0, 0, index), None)),
            |store, _| {
                let items = contents(store, Tree::Durable).unwrap();
                assert!((0..4).chain(16..24).all(|at| items.contains_key(&Key::new(0, 0, at))));
            },
            |store, _| (0..4).for_each(|_| _ = store.shrink(u64::MAX)),
            settle,
        ],
    );
}

#[test]
fn blocks_are_placed_and_freed_beside_a_trim_and_a_checkpoint() {
    fn churn(store: &Store, _: &SimDisk) {
        let runs = [300, 1, 20].map(|blocks| allocate(store, blocks).unwrap());
        runs[..2].iter().for_each(|&run| free(store, run));
    }
    explore(0, &[churn, churn, |store, _| _ = store.trim(0..u64::MAX, 1).unwrap(), settle]);
}

/// Small changes, which go through the lanes once the threads have met.
fn churn<const OBJECT: u64>(store: &Store, disk: &SimDisk) {
    let key = |index| Key::new(OBJECT, 0, index);
    for index in 0..12 {
        change(store, key(index), Some(b"small"));
        store.keep_apart(OBJECT as usize, [key(index), Key::MIN, Key::MIN]);
        change(store, key(index / 2), None);
    }
    store.sync().unwrap();
    let survivor = open_read_only(&SimDisk::holding(disk.power_cut(0))).unwrap();
    let found =
        (0..12).filter(|&index| survivor.get(Tree::Durable, key(index), |_| ()) != Ok(None));
    assert!(found.eq(6..12));
}

#[test]
fn lanes_and_boundaries_keep_the_order_beside_a_checkpoint() {
    explore(4, &[churn::<1>, churn::<2>, churn::<3>, settle]);
}

/// Appends as a file system does: reserves, places after its last run, and claims.
fn append<const OBJECT: u64>(store: &Store, disk: &SimDisk) {
    let key = |run: Run| Key::new(OBJECT, RUN_KIND, run.start);
    let mut runs = Vec::<Run>::new();
    for blocks in [1, 3, 1, 9, 2, 40, 1, 1, 5] {
        assert_eq!(store.reserve(blocks), Ok(blocks));
        let run = store.place(blocks, runs.last().map(|last| last.end())).unwrap();
        store.unreserve(blocks - u64::from(run.len));
        let mut transaction = Transaction::new(Need::Upkeep);
        transaction.claim(run);
        transaction.put(Tree::Durable, key(run), &run.len.to_le_bytes());
        transaction.after_data();
        if blocks == 2 {
            let old = runs.remove(0);
            transaction.release(old);
            transaction.delete(Tree::Durable, key(old));
        }
        store.apply(&cx(), &transaction).unwrap();
        runs.push(run);
    }
    store.sync().unwrap();
    let survivor = open_read_only(&SimDisk::holding(disk.power_cut(0))).unwrap();
    assert!(runs.iter().all(|&run| survivor.get(Tree::Durable, key(run), |_| ()) == Ok(Some(()))));
}

#[test]
fn pools_and_lanes_lose_no_block_beside_a_checkpoint() {
    explore(0, &[append::<1>, append::<2>, append::<3>, |store, _| _ = store.usage(), settle]);
}

#[test]
fn pools_do_not_make_a_volume_full() {
    fn reserve_briefly(store: &Store, _: &SimDisk) {
        for _ in 0..8 {
            store.reserve(1).unwrap();
            store.unplace(store.place(1, None).unwrap());
            store.unreserve(1);
        }
    }
    fn fill(store: &Store, disk: &SimDisk) {
        let available = store.usage().available;
        thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| reserve_briefly(store, disk)))
        });
        assert_eq!(store.reserve(u64::MAX), Ok(available));
        store.unreserve(available);
    }
    explore(0, &[fill]);
}

#[test]
fn of_threads_that_release_the_same_blocks_only_one_succeeds() {
    fn race(store: &Store, _: &SimDisk) {
        // The first lies in two of the ledger's shards.
        let runs = [1500, 1, 1, 1].map(|blocks| allocate(store, blocks).unwrap());
        let released = AtomicUsize::new(0);
        let release = |&run: &Run| {
            let mut transaction = Transaction::new(Need::Removal);
            transaction.release(run);
            transaction.delete(Tree::Durable, Key::new(u64::MAX, RUN_KIND, run.start));
            released.fetch_add(store.apply(&cx(), &transaction).is_ok().into(), Relaxed);
        };
        thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| runs.iter().rev().for_each(release)))
        });
        assert_eq!(released.into_inner(), runs.len());
    }
    explore(0, &[race]);
}

#[test]
fn a_commit_flushes_first_for_data_that_a_lane_exposes() {
    fn expose(store: &Store, _: &SimDisk) {
        let work = |object| {
            (0..4).for_each(|index| change(store, Key::new(object, 0, index), Some(b"small")));
            let mut transaction = Transaction::new(Need::Growth);
            transaction.put(Tree::Durable, Key::new(object, 0, 0), b"exposes");
            if object == 0 {
                transaction.after_data();
            }
            store.apply(&cx(), &transaction).unwrap();
        };
        let before = ["flushes", "commits"].map(|name| counter(store, name));
        thread::scope(|scope| (0..3).for_each(|it| _ = scope.spawn(move || work(it))));
        store.sync().unwrap();
        let after = ["flushes", "commits"].map(|name| counter(store, name));
        assert_eq!(after[0] - before[0], after[1] - before[1] + 1);
    }
    explore(0, &[expose]);
}
