//! What the tests share: opening a store, and changing it together with a model.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use fastrand::Rng;
use wappa::{Caller, Context, Failure, Mount, Report, Result, Timestamp};
use wappa_store::{Key, Need, Run, Schema, Store, Transaction, Tree};
use wappa_testkit::SimDisk;

pub const MIB: u64 = 1 << 20;
pub const SCHEMA: Schema = Schema::new("test", 1);
/// Items of this kind hold a run: its start is the index, and its length the value.
pub const RUN_KIND: u8 = 9;

pub type Model = BTreeMap<Key, Vec<u8>>;

pub fn cx() -> Context<'static> {
    Context::new(Caller::default(), Timestamp(0))
}

/// A mount with the smallest cache and no worker.
pub fn mount(disk: &Arc<SimDisk>) -> Mount {
    let mut mount = Mount::new(vec![disk.clone()]).unwrap();
    (mount.cache_bytes, mount.background) = (0, false);
    mount
}

pub fn formatted(bytes: u64) -> Arc<SimDisk> {
    let disk = SimDisk::new(bytes);
    Store::format(&cx(), &mount(&disk), &SCHEMA, b"", &Transaction::new(Need::Growth)).unwrap();
    disk
}

pub fn open(disk: &Arc<SimDisk>) -> Store {
    Store::open(&cx(), &mount(disk), &SCHEMA).unwrap()
}

pub fn open_read_only(disk: &Arc<SimDisk>) -> Result<Store, Failure> {
    let mut mount = mount(disk);
    mount.read_only = true;
    Store::open(&cx(), &mount, &SCHEMA)
}

pub fn contents(store: &Store, tree: Tree) -> Result<Model> {
    let mut items = Model::new();
    store.scan::<()>(tree, Key::MIN..=Key::MAX, |key, value| {
        assert!(items.last_key_value().is_none_or(|(last, _)| *last < key), "out of order");
        items.insert(key, value.to_vec());
        Continue(())
    })?;
    Ok(items)
}

pub fn counter(store: &Store, wanted: &str) -> u64 {
    let mut found = None;
    store.counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
    found.unwrap()
}

pub fn audit(store: &Store) -> Report {
    let mut report = Report::default();
    let audited = store.audit(&mut report, |audit, key, value| {
        if key.kind() == RUN_KIND {
            audit.uses(key, run_of(key, value));
        }
    });
    audited.unwrap();
    report
}

#[track_caller]
pub fn assert_sound(store: &Store) {
    assert_eq!(audit(store).problems, [""; 0]);
}

fn run_of(key: Key, value: &[u8]) -> Run {
    Run::new(key.index(), u32::from_le_bytes(value.try_into().unwrap()))
}

/// Places and claims up to `blocks`.
pub fn allocate(store: &Store, blocks: u64) -> Result<Run> {
    let reserved = store.reserve(blocks)?;
    let run = store.place(reserved, None)?;
    store.unreserve(reserved - u64::from(run.len));
    let mut transaction = Transaction::new(Need::Upkeep);
    transaction.claim(run);
    transaction.put(Tree::Durable, Key::new(u64::MAX, RUN_KIND, run.start), &run.len.to_le_bytes());
    store.apply(&cx(), &transaction).map(|()| run)
}

pub fn free(store: &Store, run: Run) {
    let mut transaction = Transaction::new(Need::Removal);
    transaction.release(run);
    transaction.delete(Tree::Durable, Key::new(u64::MAX, RUN_KIND, run.start));
    store.apply(&cx(), &transaction).unwrap();
}

/// Changes to the items of one object, which grow and shrink by turns.
pub struct Workload {
    pub model: Model,
    pub rng: Rng,
    tree: Tree,
    object: u64,
    growing: bool,
    most_items: usize,
}

impl Workload {
    pub fn new(tree: Tree, seed: u64, most_items: usize) -> Workload {
        let (model, rng) = (Model::new(), Rng::with_seed(seed));
        Workload { model, rng, tree, object: seed, growing: true, most_items }
    }

    /// Applies one transaction, and to the model too if it succeeds.
    pub fn step(&mut self, store: &Store) -> Result<()> {
        self.growing = self.model.is_empty() || self.growing && self.model.len() < self.most_items;
        let count =
            if self.rng.u8(..20) == 0 { self.rng.usize(1..30) } else { self.rng.usize(1..5) };
        let edits: Vec<_> = (0..count).map(|_| self.edit()).collect();
        let mut transaction = Transaction::new(Need::Growth);
        for (key, value) in &edits {
            match value {
                Some(value) => transaction.put(self.tree, *key, value),
                None => transaction.delete(self.tree, *key),
            }
        }
        store.apply(&cx(), &transaction)?;
        for (key, value) in edits {
            match value {
                Some(value) => self.model.insert(key, value),
                None => self.model.remove(&key),
            };
        }
        Ok(())
    }

    fn edit(&mut self) -> (Key, Option<Vec<u8>>) {
        let fresh = Key::new(self.object, 0, self.rng.u64(..1 << 40));
        let existing =
            self.model.range(fresh..).chain(&self.model).next().map_or(fresh, |(key, _)| *key);
        let last = self.model.last_key_value().map_or(fresh, |(key, _)| *key);
        let key = match (self.rng.u8(..10), self.growing) {
            (0, _) | (1..9, false) => return (existing, None),
            (1..5, true) => fresh,
            (5..8, true) => Key::from_bits(last.bits() + 1),
            _ => existing,
        };
        let len = match self.rng.u8(..4) {
            0 => Transaction::MAX_VALUE_BYTES,
            1 => self.rng.usize(..=Transaction::MAX_VALUE_BYTES),
            _ => self.rng.usize(..40),
        };
        let start = self.rng.u8(..);
        (key, Some((0..len).map(|index| start.wrapping_add(index as u8)).collect()))
    }
}
