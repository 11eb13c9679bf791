//! Subvolumes: against a model, through power cuts, on a full volume, and damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use wappa::{
    Completion, CopyOptions, Errno, Fallocate, FileSystem, FileType, Ino, Move, Moves, Rename,
    SetAttr, Span, Subvolume, SyncLevel, Timestamp,
};
use wappa_store::Key;
use wappa_testkit::SimDisk;

use crate::rig::{
    CX, INODE, Items, assert_clean, entries, formatted, fsck, host, listing, mount, name, new,
    sample, soak, with_items,
};

const SUBVOLUME: u8 = 2;
const SHARES: u64 = 3 << 56;

/// The contents of the files in one directory, by name.
type Files = BTreeMap<String, Vec<u8>>;
type Damage<'a> = &'a dyn Fn(&mut Items);

fn find(fs: &dyn FileSystem, path: &str) -> Ino {
    path.split('/').fold(Ino::ROOT, |dir, part| fs.lookup(&CX, dir, name(part)).unwrap().ino)
}

fn copy(fs: &dyn FileSystem, source: Ino, text: &str, read_only: bool) -> wappa::Result<Ino> {
    let mut how = CopyOptions::default();
    how.read_only = read_only;
    fs.copy_subvolume(&CX, source, Ino::ROOT, name(text), &how).map(|()| find(fs, text))
}

fn delete(fs: &dyn FileSystem, dir: Ino, text: &str) -> wappa::Result<()> {
    fs.delete_subvolume(&CX, dir, name(text), fs.lookup(&CX, dir, name(text))?.ino)
}

fn create(fs: &dyn FileSystem, text: &str) -> Ino {
    fs.make_subvolume(&CX, Ino::ROOT, name(text), &new(FileType::Directory)).unwrap();
    find(fs, text)
}

fn make(fs: &dyn FileSystem, dir: Ino, text: &str) -> Ino {
    fs.mknod(&CX, dir, name(text), &new(FileType::Regular)).unwrap().ino
}

fn names(fs: &dyn FileSystem, dir: Ino) -> Vec<String> {
    entries(fs, dir).unwrap().into_iter().map(|it| String::from_utf8(it).unwrap()).collect()
}

fn files(fs: &dyn FileSystem, dir: Ino) -> Files {
    let read = |text: String| {
        let attr = fs.lookup(&CX, dir, name(&text)).unwrap();
        let mut bytes = vec![0; attr.size as usize];
        assert_eq!(fs.read(&CX, attr.ino, 0, &mut bytes), Ok(bytes.len()));
        (text, bytes)
    };
    let is_file = |text: &String| !fs.lookup(&CX, dir, name(text)).unwrap().mode.is_dir();
    names(fs, dir).into_iter().filter(is_file).map(read).collect()
}

/// Makes enough pipes to fill some leaves, so that what is made beside them lies in shared nodes.
fn pad(fs: &dyn FileSystem, root: Ino, text: &str) {
    let dir = fs.mkdir(&CX, root, name(text), &new(FileType::Directory)).unwrap().ino;
    for number in 0..150 {
        fs.mknod(&CX, dir, name(&number.to_string()), &new(FileType::Fifo)).unwrap();
    }
    fs.sync(&CX, SyncLevel::Settled).unwrap();
}

fn free_blocks(fs: &dyn FileSystem) -> u64 {
    fs.sync(&CX, SyncLevel::Settled).unwrap();
    fs.statfs(&CX).unwrap().blocks_free
}

/// Subvolumes in the root, of which those whose names start with `s` are snapshots.
struct Model {
    fs: Box<dyn FileSystem>,
    rng: Rng,
    live: BTreeMap<String, Files>,
    /// Each snapshot that there ever was, with the disk's positions at which it surely existed.
    snapshots: BTreeMap<String, (Files, std::ops::Range<usize>)>,
}

impl Model {
    fn step(&mut self, number: u32, disk: &SimDisk) {
        let (fs, any) = (&*self.fs, self.rng.choice(self.live.keys()).unwrap().clone());
        match self.rng.u8(..40) {
            kind @ 0..4 if self.live.len() < 6 => {
                let text = format!("{}{number}", if kind < 3 { 's' } else { 'f' });
                copy(fs, find(fs, &any), &text, kind < 3).unwrap();
                let files = self.live[&any].clone();
                if kind < 3 {
                    self.snapshots
                        .insert(text.clone(), (files.clone(), disk.position()..usize::MAX));
                }
                self.live.insert(text, files);
            }
            4..8 if any != "first" => {
                self.snapshots.entry(any.clone()).and_modify(|it| it.1.end = disk.position());
                delete(fs, Ino::ROOT, &any).unwrap();
                self.live.remove(&any);
            }
            8 => fs.sync(&CX, SyncLevel::Settled).unwrap(),
            9 => fs.sync(&CX, SyncLevel::Durable).unwrap(),
            _ => self.change_file(if any.starts_with('s') { "first" } else { &any }, number as u8),
        }
    }

    fn change_file(&mut self, subvolume: &str, byte: u8) {
        let (fs, rng) = (&*self.fs, &mut self.rng);
        let (dir, text) = (find(fs, subvolume), rng.u8(..3).to_string());
        let (other, others) = rng.choice(&self.live).unwrap();
        let source =
            rng.choice(others).map(|(text, bytes)| (format!("{other}/{text}"), bytes.clone()));
        let files = self.live.get_mut(subvolume).unwrap();
        let ino =
            fs.lookup(&CX, dir, name(&text)).map_or_else(|_| make(fs, dir, &text), |it| it.ino);
        let bytes = files.entry(text.clone()).or_default();
        let most = [500, 9000, 60_000][rng.usize(..3)];
        let (offset, len) = (rng.usize(..most), rng.usize(1..most));
        let mut put = |offset: usize, data: &[u8]| {
            bytes.resize(bytes.len().max(offset + data.len()), 0);
            bytes[offset..][..data.len()].copy_from_slice(data);
        };
        match (rng.u8(..12), source) {
            (0, _) => {
                fs.unlink(&CX, dir, name(&text)).unwrap();
                fs.forget(&CX, ino);
                files.remove(&text);
            }
            (1, _) => {
                let mut changes = SetAttr::default();
                changes.size = Some(offset as u64);
                fs.setattr(&CX, ino, &changes).unwrap();
                bytes.resize(offset, 0);
            }
            (2, _) => {
                let how = Fallocate::Zero { keep_size: false };
                fs.fallocate(&CX, ino, Span::new(offset as u64, len as u64), how).unwrap();
                put(offset, &vec![0; len]);
            }
            (5, _) => {
                let how = Fallocate::Allocate { keep_size: false };
                fs.fallocate(&CX, ino, Span::new(offset as u64, len as u64), how).unwrap();
                put(offset + len, &[]);
            }
            (3 | 4, Some((path, data))) if find(fs, &path) != ino => {
                let (all, offset) = (Span::new(0, 1 << 20), offset / 4096 * 4096);
                match fs.copy_file_range(&CX, find(fs, &path), all, ino, offset as u64) {
                    Err(Errno::EOPNOTSUPP) => assert!(data.len() < 4096),
                    copied => put(offset, &data[..copied.unwrap() as usize]),
                }
            }
            _ => {
                fs.write(&CX, ino, offset as u64, &vec![byte; len]).unwrap();
                put(offset, &vec![byte; len]);
            }
        }
    }

    /// A snapshot is whole or absent, whatever was done to the files that shared its blocks.
    fn examine_cut(&self, disk: &Arc<SimDisk>, position: usize) {
        assert_clean(disk);
        let fs = mount(disk, false).unwrap();
        let present = names(&*fs, Ino::ROOT);
        for (text, (expected, surely)) in &self.snapshots {
            assert!(present.contains(text) || !surely.contains(&position), "{text} is lost");
            assert!(
                !present.contains(text) || files(&*fs, find(&*fs, text)) == *expected,
                "{text}"
            );
        }
    }
}

#[test]
fn snapshots_never_change_and_all_space_comes_back() {
    for seed in 0..6 * soak() {
        println!("seed {seed}");
        let disk = formatted(32 << 20);
        let fs = mount(&disk, false).unwrap();
        let free = free_blocks(&*fs);
        let first = create(&*fs, "first");
        let mut empty = Files::new();
        // Every other seed has its files in leaves that copies can share.
        for text in ["0", "1", "2", "3"].into_iter().filter(|_| seed % 2 == 0) {
            pad(&*fs, first, &format!("pad{text}"));
            make(&*fs, first, text);
            empty.insert(text.into(), Vec::new());
        }
        disk.record();
        let live = BTreeMap::from([("first".into(), empty)]);
        let mut model = Model { fs, rng: Rng::with_seed(seed), live, snapshots: BTreeMap::new() };
        (0..300).for_each(|number| model.step(number, &disk));

        let (recording, fs) = (disk.recording(), &*model.fs);
        for _ in 0..100 {
            let (position, loss) =
                (model.rng.usize(..recording.events().len()), model.rng.u64(..8));
            model.examine_cut(&SimDisk::holding(recording.power_cut(position, loss)), position);
        }
        for (text, expected) in &model.live {
            assert!(files(fs, find(fs, text)) == *expected, "{text}");
            delete(fs, Ino::ROOT, text).unwrap();
        }
        assert_eq!(free_blocks(fs), free);
        assert_clean(&disk);
    }
}

/// Until the removal is durable, a power cut brings the other owner back.
#[test]
fn a_block_is_not_overwritten_while_another_owner_may_come_back() {
    let disk = formatted(32 << 20);
    let fs = &*mount(&disk, false).unwrap();
    let [ino, clone] = ["a", "b"].map(|text| make(fs, Ino::ROOT, text));
    // The second write leaves an intent, so that the third would need no commit.
    (0..2).for_each(|_| fs.write(&CX, ino, 0, &[1; 4096]).unwrap());
    assert_eq!(fs.copy_file_range(&CX, ino, Span::new(0, 4096), clone, 0), Ok(4096));
    fs.sync(&CX, SyncLevel::Durable).and(fs.unlink(&CX, Ino::ROOT, name("b"))).unwrap();
    fs.forget(&CX, clone);
    fs.write(&CX, ino, 0, &[2; 4096]).unwrap();
    assert_eq!(listing(&SimDisk::holding(disk.snapshot()))["/b"].1, [1; 4096]);

    fs.sync(&CX, SyncLevel::Durable).unwrap();
    let place = || fs.map(&CX, ino, Span::new(0, 1)).unwrap();
    let before = place();
    fs.write(&CX, ino, 0, &[3; 4096]).unwrap();
    assert_eq!((place(), before.shared), (before, false));
}

#[test]
fn a_fork_has_its_own_preallocated_space_and_generations_and_no_nameless_file() {
    let disk = formatted(32 << 20);
    let fs = &*mount(&disk, false).unwrap();
    let root = create(fs, "v");
    let (all, how) = (Span::new(0, 1 << 20), Fallocate::Allocate { keep_size: false });
    pad(fs, root, "before");
    let ino = make(fs, root, "a");
    let nameless = fs.tmpfile(&CX, root, &new(FileType::Regular)).unwrap().ino;
    pad(fs, root, "after");
    fs.fallocate(&CX, ino, all, how).and(fs.write(&CX, nameless, 0, &[1; 9000])).unwrap();
    let fork = copy(fs, root, "f", false).unwrap();
    let twin = find(fs, "f/a");
    assert_eq!(fs.getattr(&CX, Ino(nameless.0 + fork.0 - root.0)), Err(Errno::ESTALE));
    let [a, b] = [ino, twin].map(|ino| fs.getattr(&CX, ino).unwrap().generation);
    assert_ne!(a, b);

    fs.write(&CX, ino, 0, &[2; 4096]).and(fs.write(&CX, twin, 0, &[3; 4096])).unwrap();
    let is_shared = || fs.map(&CX, ino, Span::new(4096, 1)).unwrap().shared;
    assert!(is_shared());
    fs.fallocate(&CX, ino, all, how).unwrap();
    assert!(!is_shared());
    let expected = |byte| [vec![byte; 4096], vec![0; 255 * 4096]].concat();
    assert!(files(fs, root)["a"] == expected(2) && files(fs, fork)["a"] == expected(3));
    fs.sync(&CX, SyncLevel::Durable).unwrap();
    assert_clean(&disk);
}

#[test]
fn a_copy_has_everything_but_the_subvolumes_in_its_source() {
    let disk = SimDisk::holding(sample(300, false));
    let before = listing(&disk);
    let fs = mount(&disk, false).unwrap();
    let snapshot = copy(&*fs, Ino::ROOT, "s", true).unwrap();
    copy(&*fs, snapshot, "f", false).and(copy(&*fs, Ino::ROOT, "t", true)).unwrap();
    let pipes =
        ["f/d1/pipe", "f/d1/same pipe"].map(|path| fs.getattr(&CX, find(&*fs, path)).unwrap());
    assert_eq!((pipes[0], pipes[0].nlink), (pipes[1], 2));
    fs.destroy(&CX).unwrap();
    assert_clean(&disk);
    let after = listing(&disk);
    assert_eq!(after.len(), 4 * before.len() + 3);
    for (prefix, (path, entry)) in
        ["", "/s", "/f", "/t"].iter().flat_map(|it| before.iter().map(move |all| (it, all)))
    {
        assert!(after[&format!("{prefix}{path}")] == *entry, "{prefix}{path}");
    }
}

#[test]
fn each_rule_has_its_error() {
    let disk = formatted(32 << 20);
    let fs = &*mount(&disk, false).unwrap();
    let outer = create(fs, "outer");
    let file = make(fs, outer, "file");
    let snapshot = copy(fs, outer, "s", true).unwrap();
    let rename = |from_dir, from, to_dir| {
        fs.rename(&CX, &Rename::new(from_dir, name(from), to_dir, name(from)))
    };
    assert_eq!(fs.write(&CX, find(fs, "s/file"), 0, b"x"), Err(Errno::EROFS));
    assert_eq!(fs.unlink(&CX, snapshot, name("file")), Err(Errno::EROFS));
    assert_eq!(fs.link(&CX, file, Ino::ROOT, name("file")), Err(Errno::EXDEV));
    assert_eq!(rename(outer, "file", Ino::ROOT), Err(Errno::EXDEV));
    assert_eq!(copy(fs, outer, "s", true), Err(Errno::EEXIST));
    assert_eq!(delete(fs, outer, "file"), Err(Errno::EINVAL));
    assert_eq!(fs.delete_subvolume(&CX, Ino::ROOT, name("s"), outer), Err(Errno::EAGAIN));
    rename(Ino::ROOT, "s", outer).unwrap();
    assert_eq!(
        fs.next_subvolume(&CX, outer, Subvolume::number_of(snapshot)).unwrap().unwrap().path,
        b"s"
    );
    assert_eq!(delete(fs, Ino::ROOT, "outer"), Err(Errno::ENOTEMPTY));
    delete(fs, outer, "s").unwrap();
    assert_eq!(fs.getattr(&CX, snapshot), Err(Errno::ESTALE));

    // `rm -r` works too, and leaves an open file alone.
    fs.unlink(&CX, outer, name("file")).and(fs.rmdir(&CX, Ino::ROOT, name("outer"))).unwrap();
    fs.forget(&CX, outer);
    fs.write(&CX, file, 0, &[1; 5000]).and(fs.sync(&CX, SyncLevel::Durable)).unwrap();
    assert_clean(&disk);
    fs.forget(&CX, file);
    fs.destroy(&CX).unwrap();
    with_items(&disk.snapshot(), |items| assert!(items.keys().all(|key| key.kind() != SUBVOLUME)));
}

#[test]
fn a_limit_stops_growth_and_nothing_else() {
    let fs = &*mount(&formatted(32 << 20), false).unwrap();
    let root = create(fs, "limited");
    fs.limit_subvolume(&CX, root, 1 << 20).unwrap();
    let ino = make(fs, root, "a");
    assert_eq!(fs.write(&CX, ino, 0, &vec![1; 2 << 20]), Err(Errno::EDQUOT));
    let size = fs.getattr(&CX, ino).unwrap().size;
    assert!((1000 << 10..=1 << 20).contains(&size), "{size}");
    assert!(fs.subvolume_usage(&CX, root).unwrap().abs_diff(1 << 20) < 4096);
    copy(fs, root, "s", true).unwrap();
    fs.write(&CX, ino, 0, &vec![2; size as usize]).unwrap();
    let mknod =
        |number: u32| fs.mknod(&CX, root, name(&number.to_string()), &new(FileType::Regular));
    assert_eq!((0..100).find_map(|number| mknod(number).err()), Some(Errno::EDQUOT));
    fs.unlink(&CX, root, name("a")).unwrap();
    fs.forget(&CX, ino);
    fs.write(&CX, make(fs, root, "b"), 0, &vec![1; 900 << 10]).unwrap();
}

/// Every other block of the file has one more owner, so that one release meets a thousand counts.
#[test]
fn a_full_volume_can_delete_what_is_shared_in_many_parts() {
    let disk = formatted(32 << 20);
    let fs = &*mount(&disk, false).unwrap();
    let (free, root) = (free_blocks(fs), create(fs, "v"));
    let [whole, parts, filler] = ["whole", "parts", "filler"].map(|text| make(fs, root, text));
    fs.write(&CX, whole, 0, &vec![7; 8 << 20]).unwrap();
    for offset in (0..8 << 20).step_by(8192) {
        assert_eq!(
            fs.copy_file_range(&CX, whole, Span::new(offset, 4096), parts, offset),
            Ok(4096)
        );
    }
    copy(fs, root, "s", true).unwrap();
    for len in [1 << 20, 4096] {
        let end = || fs.getattr(&CX, filler).unwrap().size;
        while fs.write(&CX, filler, end(), &vec![1; len]).is_ok() {}
    }
    assert_eq!(copy(fs, root, "t", true), Err(Errno::ENOSPC));
    assert_eq!(fs.write(&CX, whole, 0, &vec![8; 8 << 20]), Err(Errno::ENOSPC));
    disk.record();
    fs.unlink(&CX, root, name("whole")).unwrap();
    fs.forget(&CX, whole);
    assert!(files(fs, find(fs, "s"))["whole"] == vec![7; 8 << 20]);
    ["s", "v"].iter().for_each(|text| delete(fs, Ino::ROOT, text).unwrap());
    assert_eq!(free_blocks(fs), free);
    let recording = disk.recording();
    for position in (0..recording.events().len()).step_by(3) {
        assert_clean(&SimDisk::holding(recording.power_cut(position, position as u64)));
    }
}

/// Returns the files, of which a leaf has about a dozen.
fn make_many(fs: &dyn FileSystem, root: Ino, count: u32) -> Vec<Ino> {
    let one = |number: u32| {
        let ino = make(fs, root, &number.to_string());
        let len = if number.is_multiple_of(10) { 4096 } else { 200 };
        fs.write(&CX, ino, 0, &vec![1; len]).map(|()| ino).unwrap()
    };
    (0..count).map(one).collect()
}

fn fill(fs: &dyn FileSystem) {
    let (filler, how) = (make(fs, Ino::ROOT, "filler"), Fallocate::Allocate { keep_size: false });
    for len in [1 << 20, 4096] {
        let end = || fs.getattr(&CX, filler).unwrap().size;
        while fs.fallocate(&CX, filler, Span::new(end(), len), how).is_ok() {}
    }
}

/// The first round takes a file from every leaf, which frees nothing and unshares all.
#[test]
fn a_full_volume_can_delete_every_file_that_copies_still_have() {
    let disk = formatted(48 << 20);
    let fs = mount(&disk, false).unwrap();
    let (empty, root) = (fs.statfs(&CX).unwrap(), create(&*fs, "v"));
    make_many(&*fs, root, 9000);
    let snapshot = copy(&*fs, root, "s", true).unwrap();
    copy(&*fs, snapshot, "f", false).unwrap();
    let fs = &*mount(&disk, false).unwrap();
    fill(fs);
    let remove = |dir, text: &str| {
        let ino = fs.lookup(&CX, dir, name(text)).unwrap().ino;
        fs.unlink(&CX, dir, name(text)).unwrap();
        fs.forget(&CX, ino);
        assert_eq!(fs.getattr(&CX, ino), Err(Errno::ESTALE));
    };
    for (round, dir) in (0..5).flat_map(|round| [(round, root), (round, find(fs, "f"))]) {
        (round..9000).step_by(5).for_each(|number| remove(dir, &number.to_string()));
        fs.sync(&CX, SyncLevel::Durable).unwrap();
        if round == 0 {
            assert_clean(&SimDisk::holding(disk.snapshot()));
        }
    }
    assert_eq!(files(fs, snapshot).len(), 9000);
    remove(Ino::ROOT, "filler");
    for text in ["v", "f"] {
        let root = find(fs, text);
        fs.rmdir(&CX, Ino::ROOT, name(text)).unwrap();
        fs.forget(&CX, root);
    }
    delete(fs, Ino::ROOT, "s").unwrap();
    assert_eq!(free_blocks(fs), empty.blocks_free);
    assert_eq!(fs.statfs(&CX).unwrap().blocks_available, empty.blocks_available);
}

/// Each completion changes an inode in a leaf that is still shared.
#[test]
fn an_accepted_write_is_completed_after_deletions_have_unshared_all_they_can() {
    let disk = formatted(32 << 20);
    let fs = &*wappafs::FILE_SYSTEM.init(&CX, &host(&disk, false)).unwrap();
    let root = create(fs, "v");
    let inos: Vec<_> = (0..12_000).map(|number| make(fs, root, &number.to_string())).collect();
    copy(fs, root, "s", true).unwrap();
    let (block, written) = (Span::new(0, 4096), || inos.iter().step_by(24));
    written().for_each(|&ino| _ = fs.reserve(&CX, ino, block).unwrap());
    fill(fs);
    (12..12_000).step_by(24).for_each(|it| fs.unlink(&CX, root, name(&it.to_string())).unwrap());
    for &ino in written() {
        fs.allocate(&CX, ino, block).unwrap();
        fs.written(&CX, ino, &Completion::new(block, 4096)).unwrap();
    }
    fs.sync(&CX, SyncLevel::Durable).unwrap();
    assert_clean(&SimDisk::holding(disk.snapshot()));
}

#[test]
fn holes_in_shared_blocks_cannot_use_up_the_room_for_deleting() {
    let fs = &*mount(&formatted(128 << 20), false).unwrap();
    let (all, ino) = (Span::new(0, 100 << 20), make(fs, Ino::ROOT, "a"));
    let clones = ["b", "c", "d"].map(|text| make(fs, Ino::ROOT, text));
    fs.write(&CX, ino, 0, &vec![1; all.len as usize]).unwrap();
    clones.iter().for_each(|&to| assert_eq!(fs.copy_file_range(&CX, ino, all, to, 0), Ok(all.len)));
    fill(fs);
    let mut holes = (0..all.len).step_by(8192).flat_map(|offset| clones.map(|it| (it, offset)));
    let punch = |(ino, offset)| fs.fallocate(&CX, ino, Span::new(offset, 4096), Fallocate::Punch);
    assert_eq!(holes.try_for_each(punch), Err(Errno::ENOSPC));
    assert!(free_blocks(fs) > 400);
}

/// The snapshot's one extent spans a thousand counts when a fork of it gets a leaf of its own.
#[test]
fn a_leaf_is_unshared_in_steps_that_a_power_cut_may_interrupt() {
    let disk = formatted(64 << 20);
    let fs = &*mount(&disk, false).unwrap();
    let (free, root) = (free_blocks(fs), create(fs, "v"));
    pad(fs, root, "before");
    let ino = make(fs, root, "a");
    fs.write(&CX, ino, 0, &vec![7; 8 << 20]).unwrap();
    pad(fs, root, "after");
    let snapshot = copy(fs, root, "s", true).unwrap();
    (0..8 << 20).step_by(8192).for_each(|offset| fs.write(&CX, ino, offset, &[8; 4096]).unwrap());
    disk.record();
    copy(fs, snapshot, "f", false).unwrap();
    fs.write(&CX, find(fs, "f/a"), 4096, &[9; 4096]).unwrap();
    fs.sync(&CX, SyncLevel::Durable).unwrap();
    let recording = disk.recording();
    for position in 0..=recording.events().len() {
        assert_clean(&SimDisk::holding(recording.power_cut(position, position as u64)));
    }
    assert!(files(fs, snapshot)["a"] == vec![7; 8 << 20]);
    ["s", "v", "f"].iter().for_each(|text| delete(fs, Ino::ROOT, text).unwrap());
    assert_eq!(free_blocks(fs), free);
}

fn move_all(fs: &dyn FileSystem, moves: &[(&str, Ino, Ino)]) -> wappa::Result<()> {
    let mut list = Vec::new();
    for &(text, from, to) in moves {
        let ino = fs.lookup(&CX, from, name(text)).map_or(Ino::ROOT, |it| it.ino);
        Move { ino, from: (from, name(text)), to: (to, name(text)) }.append_to(&mut list)?;
    }
    fs.move_all(&CX, Moves(&list))
}

/// The list is longer than the log, and changes more nodes than the cache may hold dirty.
#[test]
fn a_long_list_of_moves_is_made_whole_or_not_at_all() {
    let disk = formatted(32 << 20);
    let mut host = host(&disk, false);
    host.cache_bytes = 0;
    let fs = &*wappafs::FILE_SYSTEM.init(&CX, &host).unwrap();
    let [from, to] = ["from", "to"]
        .map(|it| fs.mkdir(&CX, Ino::ROOT, name(it), &new(FileType::Directory)).unwrap().ino);
    let texts: Vec<_> = (0..4000).map(|number| format!("{number:0100}")).collect();
    texts.iter().for_each(|text| _ = make(fs, from, text));
    copy(fs, Ino::ROOT, "s", true).unwrap();
    let mut moves: Vec<_> = texts.iter().map(|text| (&**text, from, to)).collect();
    disk.record();
    for (last, errno) in [
        (("to", Ino::ROOT, to), Errno::EINVAL),
        (("missing", from, to), Errno::ENOENT),
        (("to", Ino::ROOT, find(fs, "s")), Errno::EROFS),
    ] {
        moves.push(last);
        assert_eq!(move_all(fs, &moves[3900..]), Err(errno));
        moves.pop();
    }
    assert_eq!(move_all(fs, &[moves[0], (&texts[0], to, from)]), Err(Errno::EAGAIN));
    assert_eq!(names(fs, to), [""; 0]);
    move_all(fs, &moves).unwrap();

    let (recording, mut outcomes) = (disk.recording(), BTreeSet::new());
    let events = recording.events().len();
    for position in (0..events).step_by(events / 8).chain(events - 6..=events) {
        let disk = SimDisk::holding(recording.power_cut(position, position as u64));
        assert_clean(&disk);
        outcomes.insert([from, to].map(|dir| names(&*mount(&disk, true).unwrap(), dir).len()));
    }
    assert_eq!(outcomes, [[4000, 0], [0, 4000]].into());
}

#[test]
fn a_damaged_list_of_moves_is_refused_or_leaves_a_sound_volume() {
    let disk = SimDisk::holding(sample(3, false));
    let (fs, mut rng, mut list) = (&*mount(&disk, false).unwrap(), Rng::with_seed(1), Vec::new());
    let [dir, other, ino] = ["d0", "d1", "d0/sub"].map(|path| find(fs, path));
    for (from, to) in
        [((dir, name("sub")), (other, name("x"))), ((other, name("x")), (dir, name("sub")))]
    {
        Move { ino, from, to }.append_to(&mut list).unwrap();
    }
    let mut damaged = || {
        let mut bytes = list[..list.len() - rng.usize(..2)].to_vec();
        let index = rng.usize(..bytes.len());
        bytes[index] = rng.u8(..) >> rng.u8(..8);
        bytes
    };
    let refused = (0..2000).filter(|_| fs.move_all(&CX, Moves(&damaged())).is_err()).count();
    assert!(refused > 1000, "{refused}");
    assert_clean(&disk);
}

#[test]
fn changes_are_found_by_their_paths() {
    let fs = &*mount(&SimDisk::holding(sample(300, false)), false).unwrap();
    let old = copy(fs, Ino::ROOT, "s", true).unwrap();
    let new = copy(fs, old, "f", false).unwrap();
    let changes = || {
        let next = |first| fs.next_change(&CX, old, new, first).unwrap();
        let text =
            |path: Option<Vec<u8>>| path.map_or("-".into(), |it| String::from_utf8(it).unwrap());
        let all = std::iter::successors(next(0), |change| next(change.next));
        all.map(|it| format!("{} {}", text(it.old), text(it.new))).collect::<BTreeSet<_>>()
    };
    let mut read = SetAttr::default();
    read.atime = Some(Timestamp(99));
    fs.setattr(&CX, find(fs, "f/d0/f7"), &read).unwrap();
    assert_eq!(changes(), BTreeSet::new());

    fs.write(&CX, find(fs, "f/d1/f3"), 0, b"x").unwrap();
    let [from, to] = ["f/d2", "f/d3/sub"].map(|path| find(fs, path));
    fs.rename(&CX, &Rename::new(from, name("f100"), to, name("moved"))).unwrap();
    let expected = ["d1/f3 d1/f3", "d2/f100 d2", "d3/sub d3/sub/moved"];
    assert_eq!(changes(), expected.map(String::from).into());
    assert_eq!(fs.next_change(&CX, find(fs, "d0"), new, 0), Err(Errno::EXDEV));
}

#[test]
fn fsck_finds_and_repairs_wrong_counts_and_lost_records() {
    let disk = SimDisk::holding(sample(5, false));
    let fs = mount(&disk, false).unwrap();
    let root = copy(&*fs, Ino::ROOT, "s", true).unwrap();
    fs.destroy(&CX).unwrap();
    let (image, before) = (disk.snapshot(), listing(&disk));
    let is_count = |key: &Key| (key.object(), key.kind()) == (SHARES, 1);
    let damages: [(&str, Damage); 4] = [
        ("shares some of", &|items| items.retain(|key, _| key.object() != SHARES)),
        ("are miscounted", &|items| {
            items.iter_mut().filter(|it| is_count(it.0)).for_each(|it| it.1[4] += 1)
        }),
        ("is not recorded", &|items| {
            items.retain(|key, _| (key.object(), key.kind()) != (0, SUBVOLUME))
        }),
        ("is missing", &|items| drop(items.remove(&Key::new(root.0, INODE, 0)))),
    ];
    for (words, damage) in damages {
        let disk = with_items(&image, damage);
        let found = fsck(&disk, false).unwrap().problems;
        assert!(found.iter().any(|line| line.contains(words)), "{words}: {found:?}");
        let report = fsck(&disk, true).unwrap();
        assert!(report.is_clean(), "{words}: {:?}", report.problems);
        assert!(listing(&disk) == before, "{words}: {:?}", report.problems);
    }
}
