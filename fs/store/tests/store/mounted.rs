//! What can be done to a store while it is open: growing, a new UUID, discards, views and counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::block::{BlockDevice, Geometry};
use wappa::{Errno, Mount, Options, Result, Start};
use wappa_store::{Key, Need, Run, Store, Transaction, Tree};
use wappa_testkit::{Event, Image, SimDisk};

use crate::rig::*;

const BLOCK: u64 = 4096;

/// A volume of 16 MiB at the start of a disk that is full of rubbish.
fn on_larger_disk(disk_bytes: u64) -> Arc<SimDisk> {
    let mut bytes = vec![0; 16 << 20];
    formatted(16 * MIB).read(0, &mut bytes).unwrap();
    let mut image = Image::new(Geometry::new(disk_bytes, 512), 0xa5);
    image.write(0, &bytes);
    SimDisk::holding(image)
}

fn discarding(disk: &Arc<SimDisk>, background: bool) -> Store {
    let mut mount = mount(disk);
    (mount.options, mount.background) = (Options::new("nodiscard,discard"), background);
    Store::open(&cx(), &mount, &SCHEMA).unwrap()
}

fn fill(store: &Store) -> Vec<Run> {
    std::iter::from_fn(|| allocate(store, 1 << 15).ok()).collect()
}

/// The disk after each event, with three kinds of loss.
fn power_cuts(disk: &SimDisk) -> impl Iterator<Item = (usize, Arc<SimDisk>)> {
    let recording = disk.recording();
    let cuts = (0..=recording.events().len()).flat_map(|at| [0, 1, at + 2].map(|seed| (at, seed)));
    cuts.map(move |(at, seed)| (at, SimDisk::holding(recording.power_cut(at, seed as u64))))
}

#[test]
fn a_full_store_grows_and_survives_any_power_cut() {
    let disk = on_larger_disk(400 * MIB);
    let store = open(&disk);
    fill(&store);
    store.sync().unwrap();
    disk.record();
    // Within the open group, to its end, and over the next ones.
    for (asked, bytes) in [(20 * MIB, 20 * MIB), (128 * MIB + BLOCK, 128 * MIB), (!0, 400 * MIB)] {
        assert_eq!(store.enlarge(asked), Ok(bytes));
        let reached = fill(&store).iter().map(|run| run.end()).max().unwrap();
        assert!(reached * BLOCK > bytes - 8 * MIB, "{reached} of {bytes}");
        store.sync().unwrap();
        assert_sound(&store);
    }
    assert_eq!(store.enlarge(0), Ok(400 * MIB));
    assert_eq!(
        [store.enlarge(401 * MIB), store.enlarge(1 << 46)],
        [Errno::ENOSPC, Errno::EFBIG].map(Err)
    );
    power_cuts(&disk).for_each(|(_, cut)| assert_sound(&open_read_only(&cut).unwrap()));
    assert_eq!(open(&disk).usage().total, store.usage().total);
}

#[test]
fn a_new_uuid_is_durable_at_once_and_takes_effect_with_the_next_mount() {
    let disk = formatted(16 * MIB);
    let store = open(&disk);
    let (old, new) = (store.uuid(), [7; 16]);
    assert_eq!(store.set_uuid([0; 16]), Err(Errno::EINVAL));
    disk.record();
    store.set_uuid(new).unwrap();
    let changed = disk.position();
    assert_eq!([store.uuid(), store.newest_uuid()], [old, new]);

    let mut resumed = mount(&SimDisk::holding(disk.snapshot()));
    resumed.start = Start::Resuming;
    let successor = Store::open(&cx(), &resumed, &SCHEMA).unwrap();
    assert_eq!([successor.uuid(), successor.newest_uuid()], [old, new]);

    store.unmount().unwrap();
    assert_eq!(open_read_only(&disk).unwrap().uuid(), new);
    for (position, cut) in power_cuts(&disk) {
        let found = open(&cut).uuid();
        assert!(found == new || found == old && position < changed, "{position}");
    }
}

#[test]
fn no_power_cut_finds_a_used_block_discarded() {
    let disk = formatted(16 * MIB);
    let (store, mut load) = (discarding(&disk, false), Workload::new(Tree::Durable, 7, 100));
    disk.record();
    let mut runs = Vec::new();
    for round in 0..30 {
        load.step(&store).unwrap();
        let run = allocate(&store, load.rng.u64(1..30)).unwrap();
        disk.write(run.start * BLOCK, &vec![7; run.len as usize * 4096]).unwrap();
        disk.flush().unwrap();
        runs.push((run, store.sequence()..u64::MAX));
        if round % 2 == 1 {
            let used: Vec<_> = runs.iter_mut().filter(|it| it.1.end == u64::MAX).collect();
            let index = load.rng.usize(..used.len());
            let (run, life) = { used }.swap_remove(index);
            free(&store, *run);
            life.end = store.sequence();
        }
        if round % 5 == 4 { store.settle() } else { store.sync() }.unwrap();
    }
    assert!(disk.counts().discards > 5);
    for (position, cut) in power_cuts(&disk) {
        let store = open_read_only(&cut).unwrap();
        assert_sound(&store);
        for (run, _) in runs.iter().filter(|(_, life)| life.contains(&store.sequence())) {
            let mut bytes = vec![0; run.len as usize * 4096];
            cut.read(run.start * BLOCK, &mut bytes).unwrap();
            assert!(!bytes.contains(&0), "{run:?} at {position}");
        }
    }
}

#[test]
fn an_unmount_discards_what_was_freed_only_if_that_was_asked_for() {
    for is_on in [false, true] {
        let disk = formatted(300 * MIB);
        let store = if is_on { discarding(&disk, true) } else { open(&disk) };
        let runs = fill(&store);
        disk.record();
        runs.iter().for_each(|&run| free(&store, run));
        store.unmount().unwrap();
        let recording = disk.recording();
        let discarded = recording.events().iter().map(|event| match event {
            Event::Discard(span) => span.len,
            _ => 0,
        });
        let freed: u64 = runs.iter().map(|run| u64::from(run.len) * BLOCK).sum();
        assert_eq!(discarded.sum::<u64>() > freed - MIB, is_on);
    }
}

#[test]
fn a_trim_takes_no_space_from_those_who_need_all_of_it() {
    let disk = formatted(16 * MIB);
    let (store, is_over) = (open(&disk), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                store.trim(0..u64::MAX, 1).unwrap();
            }
        });
        let round = |_| {
            let runs = fill(&store);
            runs.iter().for_each(|&run| free(&store, run));
            runs.iter().map(|run| run.len).sum::<u32>()
        };
        let least = scope.spawn(move || (0..100).map(round).min()).join();
        is_over.store(true, Relaxed);
        let least = least.unwrap();
        assert!(least > Some(3000), "{least:?}");
    });
    assert_sound(&store);
}

struct View(Arc<Store>, u64);

impl BlockDevice for View {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.1, BLOCK as u32)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        for (offset, part) in (offset..).step_by(4096).zip(buffer.chunks_mut(4096)) {
            part.copy_from_slice(&self.0.read_view(1, offset)?);
        }
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<()> {
        Err(Errno::EROFS)
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

fn read_view(view: View) -> Store {
    let mut mount = Mount::new(vec![Arc::new(view)]).unwrap();
    (mount.read_only, mount.background) = (true, false);
    Store::open(&cx(), &mount, &SCHEMA).unwrap()
}

#[test]
fn a_view_stays_as_it_was_through_checkpoints_trims_and_growth() {
    let disk = on_larger_disk(300 * MIB);
    let (store, mut load) =
        (Arc::new(discarding(&disk, false)), Workload::new(Tree::Durable, 8, 600));
    store.enlarge(200 * MIB).unwrap();
    (0..300).for_each(|_| load.step(&store).unwrap());
    let (bytes, then) = (store.open_view(1).unwrap(), load.model.clone());
    assert_eq!(
        [store.open_view(2), store.close_view(2).map(|()| 0)],
        [Errno::EBUSY, Errno::ESTALE].map(Err)
    );
    store.enlarge(!0).unwrap();
    for _ in 0..20 {
        (0..40).for_each(|_| load.step(&store).unwrap());
        free(&store, allocate(&store, 500).unwrap());
        store.trim(0..u64::MAX, 1).unwrap();
    }
    let seen = read_view(View(store.clone(), bytes));
    assert!(contents(&seen, Tree::Durable).unwrap() == then);
    assert_sound(&seen);

    // A crash leaves nothing of the view, and neither does its end.
    let usage = store.usage();
    assert_eq!(open_read_only(&disk).unwrap().usage(), usage);
    assert_eq!(
        [store.close_view(1), store.read_view(1, 0).map(drop)],
        [Ok(()), Err(Errno::ESTALE)]
    );
    assert_eq!(store.trim(0..u64::MAX, 1), Ok(usage.free));
}

#[test]
fn a_view_is_given_up_when_its_space_is_needed() {
    let store = open(&formatted(16 * MIB));
    let blocks = |runs: &[Run]| runs.iter().map(|run| run.len).sum::<u32>();
    let runs = fill(&store);
    store.open_view(1).unwrap();
    runs.iter().for_each(|&run| free(&store, run));
    store.settle().unwrap();
    assert!(store.read_view(1, 0).is_ok());
    assert!(blocks(&fill(&store)).abs_diff(blocks(&runs)) < 10);
    assert_eq!(store.read_view(1, 0), Err(Errno::ESTALE));
    assert_sound(&store);
}

#[test]
fn the_view_of_a_read_only_store_has_its_log() {
    let disk = formatted(16 * MIB);
    let (store, mut load) = (open(&disk), Workload::new(Tree::Durable, 9, 100));
    (0..20).for_each(|_| load.step(&store).unwrap());
    store.sync().unwrap();
    let store = Arc::new(open_read_only(&disk).unwrap());
    let seen = read_view(View(store.clone(), store.open_view(1).unwrap()));
    assert!(contents(&seen, Tree::Durable).unwrap() == load.model);
    store.set_read_only(&cx(), false).unwrap();
    assert_eq!(store.read_view(1, 0), Err(Errno::ESTALE));
}

#[test]
fn the_count_is_right_after_any_power_cut() {
    let mut schema = SCHEMA;
    schema.counted = Some(Key::new(10, 0, 0));
    let (disk, mut load) = (formatted(16 * MIB), Workload::new(Tree::Durable, 10, 300));
    // The first items come from code that does not count.
    let store = open(&disk);
    (0..30).for_each(|_| load.step(&store).unwrap());
    store.settle().unwrap();
    assert_eq!(store.count(), None);

    let store = Store::open(&cx(), &mount(&disk), &schema).unwrap();
    let mut others = Transaction::new(Need::Growth);
    others.put(Tree::Durable, Key::new(10, 1, 0), &[]);
    others.put(Tree::Durable, Key::new(11, 0, 0), &[]);
    others.put(Tree::Scratch, Key::new(10, 0, 0), &[]);
    store.apply(&cx(), &others).unwrap();
    store.settle().unwrap();
    disk.record();
    for round in 0..300 {
        load.step(&store).unwrap();
        assert_eq!(store.count(), Some(load.model.len() as u64));
        match round % 60 {
            0 => store.settle().unwrap(),
            20 | 40 => store.sync().unwrap(),
            _ => {}
        }
    }
    for (position, cut) in power_cuts(&disk) {
        // This schema has no rule, so the count can only come from the disk.
        let mut mount = mount(&cut);
        (mount.read_only, mount.start) = (true, Start::Resuming);
        let store = Store::open(&cx(), &mount, &SCHEMA).unwrap();
        let items = contents(&store, Tree::Durable).unwrap().len() as u64;
        assert_eq!(store.count(), Some(items - 2), "{position}");
    }
}
