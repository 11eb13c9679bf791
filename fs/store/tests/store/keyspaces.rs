//! Keyspaces that share nodes: against a model, through power cuts and damage, and what they cost.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use fastrand::Rng;
use wappa::{Errno, Report};
use wappa_store::{Key, Keyspace, Need, Run, Schema, Store, Transaction, Tree};
use wappa_testkit::SimDisk;

use crate::rig::{MIB, Model, counter, cx, mount};

/// Items of this kind hold one block, whose number is their value.
const BLOCK_KIND: u8 = 9;
/// No room is set aside for the keyspaces from this number on.
const READ_ONLY: u64 = 1 << 10;
const SCHEMA: Schema = {
    let mut schema = Schema::new("test", 1);
    (schema.store_version, schema.shares_object, schema.run_of) = (2, Some(1 << 60), run_of);
    schema.counted = Some(Key::new(1 << 50, BLOCK_KIND, 0));
    schema.read_only_bits = READ_ONLY << Keyspace::OBJECT_BITS;
    schema
};

fn run_of(key: Key, value: &[u8]) -> Option<Run> {
    let start = value.try_into().ok().filter(|_| key.kind() == BLOCK_KIND)?;
    Some(Run::new(u64::from_le_bytes(start), 1))
}

fn space(number: u64) -> Keyspace {
    Keyspace::of(number << Keyspace::OBJECT_BITS)
}

fn open(disk: &Arc<SimDisk>) -> Store {
    Store::open(&cx(), &mount(disk), &SCHEMA).unwrap()
}

/// The items of a keyspace, under the keys that they would have in the first.
fn items(store: &Store, number: u64) -> Model {
    let [first, last] = [Key::new(1, 0, 0), Key::MAX].map(|key| space(number).key(key));
    let mut items = Model::new();
    let note = |key, value: &[u8]| {
        items.insert(space(0).key(key), value.to_vec());
        Continue::<(), _>(())
    };
    store.scan(Tree::Durable, first..=last, note).unwrap();
    items
}

fn problems(store: &Store) -> Vec<String> {
    let mut report = Report::default();
    let audited = store.audit(&mut report, |audit, key, value| {
        run_of(key, value).inspect(|&run| audit.uses(key, run));
    });
    audited.map(|()| report.problems).unwrap()
}

fn erase(store: &Store, number: u64) {
    store.sync().unwrap();
    while !store.erase(&cx(), space(number)).unwrap() {}
}

fn free_blocks(store: &Store) -> u64 {
    store.settle().unwrap();
    store.usage().free
}

struct World {
    disk: Arc<SimDisk>,
    store: Store,
    rng: Rng,
    spaces: BTreeMap<u64, Model>,
}

impl World {
    /// Keyspace zero gets so many items, of which a leaf holds about eight.
    fn new(seed: u64, bytes: u64, items: usize) -> (World, u64) {
        let disk = SimDisk::new(bytes);
        Store::format(&cx(), &mount(&disk), &SCHEMA, b"", &Transaction::new(Need::Growth)).unwrap();
        let (store, spaces) = (open(&disk), BTreeMap::from([(0, Model::new())]));
        let free = free_blocks(&store);
        let mut world = World { disk, store, rng: Rng::with_seed(seed), spaces };
        (0..items).for_each(|_| world.change(0, false).unwrap());
        (world, free)
    }

    fn any(&mut self) -> u64 {
        *self.rng.choice(self.spaces.keys()).unwrap()
    }

    fn change(&mut self, number: u64, removes: bool) -> wappa::Result<()> {
        let (store, rng, model) =
            (&self.store, &mut self.rng, self.spaces.get_mut(&number).unwrap());
        let fresh = Key::new(rng.u64(1..1 << Keyspace::OBJECT_BITS), rng.u8(8..=BLOCK_KIND), 0);
        let next = model.range(fresh..).next().map(|(&key, _)| key);
        let key = next.filter(|_| removes || rng.u8(..8) == 0).unwrap_or(fresh);
        let mut transaction = Transaction::new(if removes { Need::Removal } else { Need::Growth });
        model.get(&key).and_then(|old| run_of(key, old)).inspect(|&run| transaction.release(run));
        let value = match key.kind() {
            _ if removes => None,
            BLOCK_KIND => {
                let run = store.place(store.reserve(1)?, None)?;
                transaction.claim(run);
                Some(run.start.to_le_bytes().to_vec())
            }
            _ => Some(vec![rng.u8(..); rng.usize(500..900)]),
        };
        match &value {
            Some(value) => transaction.put(Tree::Durable, space(number).key(key), value),
            None => transaction.delete(Tree::Durable, space(number).key(key)),
        }
        store.apply(&cx(), &transaction)?;
        match value {
            Some(value) => model.insert(key, value),
            None => model.remove(&key),
        };
        Ok(())
    }

    fn copy(&mut self, from: u64, to: u64) {
        self.store.copy(&cx(), space(from), space(to)).unwrap();
        self.spaces.insert(to, self.spaces[&from].clone());
    }

    fn step(&mut self) {
        let (any, other) = (self.any(), self.any());
        match self.rng.u8(..20) {
            0..4 if self.spaces.len() < 7 => {
                let to = self.rng.u64(1..12);
                if !self.spaces.contains_key(&to) && self.store.is_vacant(space(to)).unwrap() {
                    self.copy(any, to);
                }
            }
            4..6 if self.spaces.len() > 1 => {
                self.spaces.remove(&any);
                erase(&self.store, any);
                assert_eq!(items(&self.store, any), Model::new());
            }
            6 => self.store.settle().unwrap(),
            7 => self.check_differences(any, other),
            8 => self.check_sharing(any),
            9 | 10 => {
                self.store.sync().unwrap();
                self.store = open(&self.disk);
                self.check();
            }
            kind => {
                let count = [1, 20, 300][self.rng.usize(..3)];
                (0..count).for_each(|_| self.change(any, kind < 16).unwrap());
            }
        }
    }

    fn check(&self) {
        assert_eq!(problems(&self.store), [""; 0]);
        for (&number, model) in &self.spaces {
            assert!(items(&self.store, number) == *model, "keyspace {number}");
        }
    }

    fn differences(&self, own: u64, other: u64) -> Vec<Key> {
        let next = |key| self.store.next_difference(space(own).key(key), space(other)).unwrap();
        let all = std::iter::successors(next(Key::MIN), |key| next(Key::from_bits(key.bits() + 1)));
        all.map(|key| space(0).key(key)).collect()
    }

    fn check_differences(&self, own: u64, other: u64) {
        let [a, b] = [own, other].map(|number| &self.spaces[&number]);
        let mut keys: Vec<_> =
            a.keys().chain(b.keys()).filter(|it| a.get(it) != b.get(it)).collect();
        keys.sort();
        keys.dedup();
        assert!(self.differences(own, other).iter().eq(keys));
    }

    fn check_sharing(&self, own: u64) {
        self.store.sync().unwrap();
        for (&key, value) in &self.spaces[&own] {
            let Some(run) = run_of(key, value) else { continue };
            let owners = self.spaces.values().filter(|it| it.get(&key) == Some(value)).count();
            let sharing = self.store.sharing(space(own).key(key), run).unwrap();
            assert_eq!(sharing.is_shared, owners > 1, "{key:?}");
        }
    }
}

#[test]
fn copies_follow_a_model_and_give_all_space_back() {
    for seed in 0..6 {
        println!("seed {seed}");
        let (mut world, free) = World::new(seed, 256 * MIB, [30, 700, 4000][seed as usize % 3]);
        (0..120).for_each(|_| world.step());
        world.check();
        let count = world.store.count();
        assert_eq!(world.store.count_again().map(|()| world.store.count()), Ok(count));
        world.spaces.keys().for_each(|&number| erase(&world.store, number));
        assert_eq!((free_blocks(&world.store), problems(&world.store)), (free, vec![]));
    }
}

#[test]
fn a_power_cut_leaves_the_counts_right_and_an_untouched_copy_whole() {
    let (mut world, _) = World::new(7, 256 * MIB, 2000);
    world.copy(0, 20);
    let untouched = world.spaces.remove(&20).unwrap();
    world.disk.record();
    for _ in 0..60 {
        let (any, to) = (world.any(), world.rng.u64(1..12));
        match world.rng.u8(..8) {
            0 if !world.spaces.contains_key(&to) && world.store.is_vacant(space(to)).unwrap() => {
                world.copy(any, to);
            }
            1 if world.spaces.len() > 1 => {
                world.spaces.remove(&any);
                erase(&world.store, any);
            }
            kind => (0..30).for_each(|_| world.change(any, kind < 5).unwrap()),
        }
        world.store.sync().unwrap();
    }
    let recording = world.disk.recording();
    for _ in 0..60 {
        let position = world.rng.usize(..recording.events().len());
        let store = open(&SimDisk::holding(recording.power_cut(position, world.rng.u64(..8))));
        assert_eq!(problems(&store), [""; 0], "at {position}");
        assert!(items(&store, 20) == untouched, "at {position}");
    }
}

/// The blocks that are read and written stand for the time.
#[test]
fn copying_comparing_and_erasing_touch_few_nodes_of_a_large_keyspace() {
    let (mut world, _) = World::new(1, 256 * MIB, 30_000);
    let free = free_blocks(&world.store);
    let mut cost = |work: &dyn Fn(&mut World)| {
        let blocks = |it: &World| {
            counter(&it.store, "metadata_blocks_read")
                + counter(&it.store, "metadata_blocks_written")
        };
        let before = blocks(&world);
        work(&mut world);
        blocks(&world) - before
    };
    let copying = cost(&|world| world.copy(0, 1));
    cost(&|world| world.change(1, true).unwrap());
    let comparing = cost(&|world| assert_eq!(world.differences(1, 0).len(), 1));
    let erasing = cost(&|world| erase(&world.store, 1));
    assert!(copying.max(comparing).max(erasing) < 80, "{copying} {comparing} {erasing}");
    assert!(free - free_blocks(&world.store) < 10);
}

#[test]
fn a_thousand_generations_of_copies_stay_shallow() {
    let (mut world, _) = World::new(2, 256 * MIB, 3000);
    let mut last = 0;
    for number in READ_ONLY..READ_ONLY + 1000 {
        world.copy(last, number);
        world.spaces.remove(&last);
        world.change(number, false).unwrap();
        last = number;
    }
    world.store.settle().unwrap();
    let store = open(&world.disk);
    let before = counter(&store, "metadata_blocks_read");
    let key = *world.spaces[&last].keys().nth(1000).unwrap();
    assert!(store.get(Tree::Durable, space(last).key(key), |_| ()).unwrap().is_some());
    assert!(counter(&store, "metadata_blocks_read") - before <= 4);
    assert!(items(&store, last) == world.spaces[&last]);
}

#[test]
fn a_full_store_can_remove_any_item_of_any_copy() {
    let (mut world, _) = World::new(3, 32 * MIB, 4000);
    world.copy(0, 1);
    world.copy(1, 3);
    world.store = open(&world.disk);
    let mut filler = Transaction::new(Need::Removal);
    while world.store.reserve(1).is_ok() {
        let (run, mut claim) =
            (world.store.place(1, None).unwrap(), Transaction::new(Need::Upkeep));
        claim.claim(run);
        world.store.apply(&cx(), &claim).unwrap();
        filler.release(run);
    }
    assert_eq!(world.store.copy(&cx(), space(0), space(2)), Err(Errno::ENOSPC));
    (0..3000).for_each(|turn| world.change([0, 1, 3][turn % 3], true).unwrap());
    erase(&world.store, 2);
    erase(&world.store, 1);
    world.spaces.remove(&1);
    (0..1000).for_each(|_| world.change(0, true).unwrap());
    world.store.apply(&cx(), &filler).unwrap();
    world.check();
}

#[test]
fn room_is_set_aside_for_writable_copies_only_and_as_long_as_they_share() {
    let (mut world, _) = World::new(5, 32 * MIB, 4000);
    let held_back = |store: &Store| free_blocks(store) - store.usage().available;
    let plain = held_back(&world.store);
    world.copy(0, READ_ONLY);
    let for_source = held_back(&world.store);
    assert!((plain + 400..plain + 800).contains(&for_source), "{plain} {for_source}");
    world.copy(0, READ_ONLY + 1);
    assert!(held_back(&world.store).abs_diff(for_source) < 30);

    let copy = |to| world.store.copy(&cx(), space(READ_ONLY), space(to));
    let refused =
        (1..40).find(|&to| copy(to).inspect_err(|&it| assert_eq!(it, Errno::ENOSPC)).is_err());
    (1..=refused.unwrap()).for_each(|number| erase(&world.store, number));
    erase(&world.store, READ_ONLY);
    assert!(held_back(&world.store).abs_diff(for_source) < 30);

    // A salvage drops the allowances, and so leaves a store like one of a release that had none.
    Store::salvage(&cx(), &mount(&world.disk), &SCHEMA, &mut Report::default(), run_of).unwrap();
    world.store = open(&world.disk);
    assert!(held_back(&world.store).abs_diff(for_source) < 30);
    erase(&world.store, READ_ONLY + 1);
    assert_eq!(held_back(&world.store), plain);
    assert_eq!(held_back(&open(&world.disk)), plain);
}

/// Only a branch that lies wholly in a keyspace tells whose its leaves were.
#[test]
fn a_salvage_counts_anew_and_finds_the_leaves_below_a_shared_branch() {
    let (mut world, _) = World::new(4, 64 * MIB, 4000);
    world.copy(0, 1);
    world.copy(1, 2);
    (0..3).for_each(|number| world.change(number, true).unwrap());
    world.store.settle().unwrap();
    let (image, mut whole) = (world.disk.snapshot(), 0);
    let level = |block: u64| {
        let mut header = [0; 10];
        image.read(block * 4096, &mut header);
        header[8]
    };
    let branches = (8..1024).chain(2048..16384).filter(|&block| level(block) == 1);
    for block in branches.chain((2048..16384).step_by(701)) {
        let disk = SimDisk::holding(image.clone());
        wappa::block::BlockDevice::write(&*disk, block * 4096, &[0xff; 4096]).unwrap();
        let mut report = Report::default();
        Store::salvage(&cx(), &mount(&disk), &SCHEMA, &mut report, run_of).unwrap();
        let store = open(&disk);
        assert_eq!(problems(&store), [""; 0], "block {block}");
        let found = [0, 1, 2].map(|number| items(&store, number));
        for (found, model) in found.iter().zip(world.spaces.values()) {
            assert!(found.iter().all(|(key, value)| model.get(key) == Some(value)), "{block}");
        }
        let was_branch = report.problems.iter().any(|it| it.contains("was a branch"));
        whole += usize::from(was_branch && found.iter().eq(world.spaces.values()));
    }
    assert!(whole >= 5, "{whole}");
}
