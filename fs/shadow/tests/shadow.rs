//! What the model tests do not reach: disputes, damage, long work, and the device.
#![cfg(test)]

use std::sync::Arc;

use wappa::op::{Message, Op, Record, Reply};
use wappa::{
    Attr, Backlog, Caller, Check, Context, Errno, Failure, Fallocate, FileSystem, FileType, Format,
    Handle, Ino, Journal, Mode, Mount, Name, NewInode, Options, PrivateChange, SetAttr, Span,
    Start, SyncLevel, Timestamp, block::BlockDevice,
};
use wappa_shadow::{CorrectingShadow, Shadow};
use wappa_testkit::{MemoryJournal, SimDisk};

const CX: &Context = &Context::new(Caller::new(0, 0, 1), Timestamp(5));
const FILE: &NewInode = &NewInode::new(Mode::new(FileType::Regular, 0o644), 0, 0);
const ROOT: Ino = Ino::ROOT;

struct Volume {
    disk: Arc<SimDisk>,
    journal: Arc<MemoryJournal>,
    options: &'static str,
    background: bool,
}

impl Volume {
    fn new() -> Volume {
        let (disk, journal) = (SimDisk::new(1 << 30), Arc::default());
        let volume = Volume { disk, journal, options: "", background: false };
        let mut format = Format::default();
        format.label = "shade".into();
        wappafs::FILE_SYSTEM.format(CX, &volume.mount(), &format).unwrap();
        Volume { journal: Arc::default(), ..volume }
    }

    fn mount(&self) -> Mount {
        let mut mount = Mount::new(vec![self.disk.clone()]).unwrap();
        (mount.start, mount.background) = (Start::Resuming, self.background);
        mount.journal = Some(self.journal.clone());
        mount.options = Options::new(self.options);
        mount
    }

    fn wappafs(&self) -> Box<dyn FileSystem> {
        let fs = wappafs::FILE_SYSTEM.init(CX, &self.mount()).unwrap();
        wappa::streamed(self.journal.observe(fs), &self.mount()).unwrap()
    }

    fn shadow(&self) -> Box<dyn FileSystem> {
        let shadow = Shadow::init(CX, &self.mount()).unwrap();
        wappa::streamed(Box::new(shadow), &self.mount()).unwrap()
    }

    /// A mount whose backlog has been through `forge`.
    fn forged(&self, forge: impl Fn(&mut Backlog) + Send + Sync + 'static) -> Mount {
        let mut mount = self.mount();
        mount.journal = Some(Arc::new(Forger(self.journal.clone(), forge)));
        mount
    }

    /// The transactions that are kept during `work`.
    fn output(&self, work: impl FnOnce()) -> Vec<Vec<u8>> {
        let changes = || self.backlog().changes;
        let before = changes().len();
        work();
        changes().split_off(before)
    }

    fn backlog(&self) -> Backlog {
        self.journal.resume(self.durable()).unwrap()
    }

    fn durable(&self) -> u64 {
        (0..).find(|&sequence| self.journal.resume(sequence).is_ok()).unwrap()
    }

    /// Has wappafs resume on `mount`, and checks what it leaves.
    fn expect_clean(mut mount: Mount) {
        wappafs::FILE_SYSTEM.init(CX, &mount).unwrap().destroy(CX).unwrap();
        (mount.journal, mount.read_only) = (None, true);
        let report = wappafs::FILE_SYSTEM.check(CX, &mount, &Check::default()).unwrap();
        assert!(report.is_clean(), "{:?}", report.problems);
    }
}

struct Forger<F>(Arc<MemoryJournal>, F);

impl<F: Fn(&mut Backlog) + Send + Sync> Journal for Forger<F> {
    fn resume(&self, sequence: u64) -> Result<Backlog, Failure> {
        let mut backlog = self.0.resume(sequence)?;
        self.1(&mut backlog);
        Ok(backlog)
    }

    fn keep(&self, _: u64, _: &[u8]) {}

    fn durable(&self, _: u64) {}

    fn dispute(&self, finding: &str) {
        self.0.dispute(finding);
    }
}

fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

fn make(fs: &dyn FileSystem, text: &str) -> Ino {
    fs.mknod(CX, ROOT, name(text), FILE).unwrap().ino
}

fn truncate(fs: &dyn FileSystem, ino: Ino, size: u64) -> wappa::Result<Attr> {
    let mut changes = SetAttr::default();
    changes.size = Some(size);
    fs.setattr(CX, ino, &changes)
}

/// Makes a file with so many extents.
fn fragmented(fs: &dyn FileSystem, text: &str, extents: u64) -> Ino {
    let (ino, how) = (make(fs, text), Fallocate::Allocate { keep_size: false });
    (0..extents).for_each(|n| fs.fallocate(CX, ino, Span::new(n * 8192, 4096), how).unwrap());
    ino
}

#[test]
fn a_change_that_was_never_kept_takes_its_number_and_does_nothing() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let files = ["a", "b"].map(|it| (it, make(&*fs, it)));
    let kept = volume.backlog().changes.len() as u64;
    let mount = || {
        volume.forged(|backlog| {
            backlog.changes.insert(0, Vec::new());
            backlog.calls.iter_mut().flat_map(|call| &mut call.changes).for_each(|it| *it += 1);
        })
    };
    let has_files = |fs: &dyn FileSystem| {
        files.iter().all(|&(it, ino)| fs.lookup(CX, ROOT, name(it)).map(|it| it.ino) == Ok(ino))
    };
    assert!(has_files(&Shadow::init(CX, &mount()).unwrap()));

    let (successor, mut last) = (wappafs::FILE_SYSTEM.init(CX, &mount()).unwrap(), 0);
    successor.counters(&mut |name, value| last += if name == "transactions" { value } else { 0 });
    assert_eq!(last, volume.durable() + kept + 1);
    successor.sync(CX, SyncLevel::Durable).unwrap();
    drop(successor);
    assert!(has_files(&*volume.shadow()) && has_files(&*volume.wappafs()));
    assert_eq!(volume.journal.disputes(), [""; 0]);
    Volume::expect_clean(volume.mount());
}

#[test]
fn a_wrong_result_is_disputed() {
    let volume = Volume::new();
    make(&*volume.wappafs(), "a");
    let mount = volume.forged(|backlog| {
        let mut record = Record::decode(&backlog.calls[0].record).unwrap();
        let Ok(Reply::Attr(attr)) = &mut record.result else { panic!("{record:?}") };
        attr.nlink = 2;
        backlog.calls[0].record = record.encode().unwrap();
    });
    Shadow::init(CX, &mount).unwrap();
    let [dispute] = &volume.journal.disputes()[..] else { panic!("expected one dispute") };
    assert!(dispute.starts_with("Mknod") && dispute.ends_with("nlink: 2, not nlink: 1"));
}

#[test]
fn a_wrong_change_is_disputed_and_stands() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    fs.setxattr(CX, ROOT, b"user.a", b"right", wappa::XattrMode::Either).unwrap();
    let shadow = Shadow::init(CX, &volume.forged(forge_value)).unwrap();
    let [dispute] = &volume.journal.disputes()[..] else { panic!("expected one dispute") };
    assert!(dispute.starts_with("Setxattr") && dispute.contains("it left item 32/"), "{dispute}");
    assert_eq!(shadow.getxattr(CX, ROOT, b"user.a").unwrap(), b"wrong");
}

fn forge_value(backlog: &mut Backlog) {
    for change in &mut backlog.changes {
        if let Some(at) = change.windows(5).position(|bytes| bytes == b"right") {
            change[at..at + 5].copy_from_slice(b"wrong");
        }
    }
}

#[test]
fn a_wrong_change_is_replaced_unless_one_that_cannot_be_checked_builds_on_it() {
    for (is_followed, expected) in [(false, b"right"), (true, b"wrong")] {
        let volume = Volume::new();
        let fs = volume.wappafs();
        let ino = make(&*fs, "a");
        fs.setxattr(CX, ino, b"user.a", b"right", wappa::XattrMode::Either).unwrap();
        truncate(&*fs, ino, 7).unwrap();
        let mut mount = volume.forged(move |backlog| {
            forge_value(backlog);
            backlog.calls.truncate(if is_followed { 2 } else { 3 });
        });
        let shadow = CorrectingShadow::init(CX, &mount).unwrap();
        assert_eq!(shadow.getxattr(CX, ino, b"user.a").unwrap(), expected);
        let fs = wappafs::FILE_SYSTEM.init(CX, &mount).unwrap();
        assert_eq!(fs.getxattr(CX, ino, b"user.a").unwrap(), expected);
        assert_eq!(fs.getattr(CX, ino).unwrap().size, 7);
        fs.destroy(CX).unwrap();
        mount.journal = None;
        Volume::expect_clean(mount);
    }
}

/// The tree grows by two levels, and then most of its leaves become empty.
#[test]
fn its_checkpoints_hold_all_that_wappafs_had_done() {
    let volume = Volume::new();
    let names: Vec<String> = (0..3000).map(|number| format!("{number:0200}")).collect();
    type Work<'a> = &'a dyn Fn(&dyn FileSystem);
    let work: [Work; 4] = [
        &|fs| names.iter().for_each(|text| _ = make(fs, text)),
        &|fs| {
            let ino = make(fs, "large");
            fs.fallocate(
                CX,
                ino,
                Span::new(0, 300 << 20),
                Fallocate::Allocate { keep_size: false },
            )
            .unwrap();
            fs.write(CX, ino, 0, &[7; 9000]).unwrap();
        },
        &|_| {},
        &|fs| {
            for text in names.iter().skip(10) {
                let ino = fs.lookup(CX, ROOT, name(text)).unwrap().ino;
                fs.unlink(CX, ROOT, name(text)).unwrap();
                fs.forget(CX, ino);
            }
            truncate(fs, fs.lookup(CX, ROOT, name("large")).unwrap().ino, 4096).unwrap();
        },
    ];
    let describe = |fs: &dyn FileSystem| {
        let stats = fs.statfs(CX).unwrap();
        let texts = names.iter().map(String::as_str).chain(["large"]);
        (
            stats.files - stats.files_free,
            Vec::from_iter(texts.map(|it| fs.lookup(CX, ROOT, name(it)))),
        )
    };
    for work in work {
        let fs = volume.wappafs();
        work(&*fs);
        let expected = describe(&*fs);
        drop(fs);
        Shadow::init(CX, &volume.forged(|backlog| backlog.needs_checkpoint = true)).unwrap();
        let mut mount = volume.mount();
        (mount.start, mount.journal) = (Start::Mounting, None);
        mount.devices = vec![SimDisk::holding(volume.disk.snapshot())];
        mount.read_only = true;
        let report = wappafs::FILE_SYSTEM.check(CX, &mount, &Check::default()).unwrap();
        assert!(report.is_clean(), "{:?}", report.problems);
        assert!(describe(&*wappafs::FILE_SYSTEM.init(CX, &mount).unwrap()) == expected);
    }
}

#[test]
fn a_power_cut_during_its_checkpoint_leaves_the_old_state_or_the_new() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let old = fragmented(&*fs, "old", 300);
    fs.sync(CX, SyncLevel::Settled).unwrap();
    make(&*fs, "committed");
    fs.sync(CX, SyncLevel::Durable).unwrap();
    truncate(&*fs, old, 0).unwrap();
    fs.write(CX, make(&*fs, "new"), 0, &[7; 9000]).unwrap();
    drop(fs);
    volume.disk.record();
    Shadow::init(CX, &volume.forged(|backlog| backlog.needs_checkpoint = true)).unwrap();
    let (recording, end) = (volume.disk.recording(), volume.disk.position());
    for (events, seed) in (0..=end).flat_map(|events| (0..6).map(move |seed| (events, seed))) {
        let mut mount =
            Mount::new(vec![SimDisk::holding(recording.power_cut(events, seed))]).unwrap();
        let mut how = Check::default();
        (mount.read_only, how.data) = (true, true);
        let report = wappafs::FILE_SYSTEM.check(CX, &mount, &how).unwrap();
        assert!(report.is_clean(), "{:?}", report.problems);
        let fs = wappafs::FILE_SYSTEM.init(CX, &mount).unwrap();
        fs.lookup(CX, ROOT, name("committed")).unwrap();
        let is_new = fs.lookup(CX, ROOT, name("new")).is_ok();
        assert_eq!(fs.getattr(CX, old).unwrap().size == 0, is_new);
        assert!(is_new || events < end);
    }
}

#[test]
fn it_takes_a_checkpoint_beside_shared_nodes_but_not_of_them() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let inodes = Vec::from_iter((0..2000).map(|it| make(&*fs, &it.to_string())));
    fs.copy_subvolume(CX, ROOT, ROOT, name("fork"), &wappa::CopyOptions::default()).unwrap();
    drop(fs);
    // The first change makes the leaf the root subvolume's own.
    for (size, is_shared) in [(1, true), (2, false)] {
        let fs = volume.wappafs();
        fs.sync(CX, SyncLevel::Settled).unwrap();
        truncate(&*fs, inodes[1000], size).unwrap();
        drop(fs);
        Shadow::init(CX, &volume.forged(|backlog| backlog.needs_checkpoint = true)).unwrap();
        let mut mount = Mount::new(vec![volume.disk.clone()]).unwrap();
        mount.read_only = true;
        let stored = wappafs::FILE_SYSTEM.init(CX, &mount).unwrap().getattr(CX, inodes[1000]);
        assert_eq!(stored.unwrap().size == size, !is_shared);
        Volume::expect_clean(volume.mount());
    }
}

#[test]
fn a_violated_condition_changes_nothing() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let (lost, freed) = (make(&*fs, "lost"), fragmented(&*fs, "freed", 1));
    let Ok(wappa::Extent::Unwritten(address)) =
        fs.map(CX, freed, Span::new(0, 1)).map(|mapping| mapping.extent)
    else {
        panic!("the file has no block")
    };
    drop(fs);
    let inode_key = u128::from(lost.0) << 64 | 16 << 56;
    let delete = [&[2][..], &inode_key.to_le_bytes()].concat();
    let release = [&[4][..], &(address / 4096).to_le_bytes(), &1u32.to_le_bytes()].concat();
    let last = volume.durable() + volume.backlog().changes.len() as u64;
    volume.journal.keep(last + 1, &[delete, release].concat());

    let shadow = volume.shadow();
    let before = shadow.getattr(CX, freed);
    let output = volume.output(|| {
        assert_eq!(shadow.unlink(CX, ROOT, name("lost")), Err(Errno::EUCLEAN));
        // This one shows only afterwards, as a block that is released twice.
        assert_eq!(truncate(&*shadow, freed, 0), Err(Errno::EUCLEAN));
    });
    assert!(output.is_empty());
    assert_eq!(shadow.getattr(CX, freed), before);
    make(&*shadow, "fine");
}

#[test]
fn a_damaged_node_is_noticed_at_the_next_lookup() {
    let volume = Volume::new();
    let (shadow, mut superblock) = (volume.shadow(), [0; 512]);
    shadow.getattr(CX, ROOT).unwrap();
    volume.disk.read(0, &mut superblock).unwrap();
    let root = u64::from_le_bytes(superblock[168..176].try_into().unwrap());
    volume.disk.write(root * 4096 + 1024, &[0xa5; 512]).unwrap();
    assert_eq!(shadow.getattr(CX, ROOT), Err(Errno::EUCLEAN));
}

#[test]
fn no_damage_to_the_backlog_makes_it_panic() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let ino = fragmented(&*fs, "a", 2);
    fs.write(CX, ino, 100, &[1; 9000]).unwrap();
    fs.setxattr(CX, ino, b"user.a", b"b", wappa::XattrMode::Either).unwrap();
    let bytes = volume.backlog().changes.concat().len();
    for (at, byte) in (0..bytes).flat_map(|at| [(at, 0), (at, 0xff)]) {
        let mount =
            volume.forged(move |it| *it.changes.iter_mut().flatten().nth(at).unwrap() = byte);
        let Ok(shadow) = Shadow::init(CX, &mount) else { continue };
        let span = Span::new(0, 1 << 16);
        let _ = (shadow.map(CX, ino, span), shadow.listxattr(CX, ino), shadow.statfs(CX));
        let _ = shadow.fallocate(CX, ino, span, Fallocate::Zero { keep_size: false });
        let _ = (truncate(&shadow, ino, 1), shadow.mknod(CX, ROOT, name("b"), FILE));
        let _ = shadow.unlink(CX, ROOT, name("a"));
        shadow.forget(CX, ino);
    }
}

#[test]
fn it_writes_nothing_unasked() {
    let volume = Volume::new();
    make(&*volume.wappafs(), "old");
    let (before, shadow) = (volume.disk.counts(), volume.shadow());
    let ino = fragmented(&*shadow, "new", 3);
    truncate(&*shadow, ino, 4096).unwrap();
    shadow.unlink(CX, ROOT, name("old")).unwrap();
    shadow.fsync(CX, ino, false).unwrap();
    shadow.sync(CX, SyncLevel::Settled).unwrap();
    shadow.destroy(CX).unwrap();
    drop(shadow);
    let after = volume.disk.counts();
    assert_eq!(
        [after.writes, after.flushes, after.discards],
        [before.writes, before.flushes, before.discards]
    );
    assert_eq!(volume.wappafs().lookup(CX, ROOT, name("new")).unwrap().allocated, 4096);
}

#[test]
fn a_read_only_mount_refuses_changes() {
    let mut mount = Volume::new().mount();
    mount.read_only = true;
    let shadow = Shadow::init(CX, &mount).unwrap();
    assert_eq!(shadow.mknod(CX, ROOT, name("a"), FILE), Err(Errno::EROFS));
}

#[test]
fn a_deep_tree_reads_as_wappafs_reads_it() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let names: Vec<String> = (0..3000).map(|number| format!("{number:0200}")).collect();
    let ino = names.iter().map(|text| make(&*fs, text)).max().unwrap();
    fs.sync(CX, SyncLevel::Settled).unwrap();
    let mut superblock = [0; 512];
    volume.disk.read(0, &mut superblock).unwrap();
    assert!(superblock[180] >= 2, "the tree is too shallow");
    names.iter().step_by(3).for_each(|text| fs.unlink(CX, ROOT, name(text)).unwrap());

    let shadow = volume.shadow();
    let listing = |position| Op::Readdir { dir: ROOT, handle: Handle(0), position, limit: 4000 };
    let label = Op::Ioctl { ino, command: 0x8100_9431, data: &[7; 256] };
    let lookups = names.iter().map(|text| Op::Lookup { dir: ROOT, name: name(text) });
    let parents = [ROOT, ino].map(|ino| Op::Parent { ino });
    let strangers = [0, 1 << 40, u64::MAX].map(|number| Op::Getattr { ino: Ino(number) });
    let listings = [0, 1 << 30, u64::MAX].map(listing);
    for op in lookups.chain(listings).chain(parents).chain(strangers).chain([label]) {
        assert_eq!(op.apply(&*shadow, CX), op.apply(&*fs, CX), "{op:?}");
    }
}

#[test]
fn a_private_change_rides_on_its_call() {
    let volume = Volume::new();
    let (shadow, mut change) = (volume.shadow(), [PrivateChange::new(9, Some(b"made "))]);
    change[0].ends_with_new_inode = true;
    let make = || _ = shadow.mknod(&CX.carrying(&change), ROOT, name("a"), FILE).unwrap();
    assert_eq!(volume.output(make).len(), 1);
    let fs = volume.wappafs();
    let made = PrivateChange::inode_bytes(&fs.lookup(CX, ROOT, name("a")).unwrap());
    let found = Op::PrivateScan { first: 9, last: 9, limit: 1 }.apply(&*fs, CX);
    let Ok(Reply::Private(items)) = found else { panic!("{found:?}") };
    assert_eq!(items[0].value, [&b"made "[..], &made].concat());
}

/// Truncates, punches and deletes files of many extents.
fn long_work(volume: &Volume, extents: u64, fs: impl Fn() -> Box<dyn FileSystem>) -> Vec<Vec<u8>> {
    let first = volume.wappafs();
    let [cut, punched, deleted] = ["a", "b", "c"].map(|text| fragmented(&*first, text, extents));
    first.sync(CX, SyncLevel::Settled).unwrap();
    drop(first);
    let fs = fs();
    volume.output(|| {
        assert_eq!(truncate(&*fs, cut, 1).unwrap().allocated, 4096);
        fs.fallocate(CX, punched, Span::new(4096, 1 << 40), Fallocate::Punch).unwrap();
        fs.unlink(CX, ROOT, name("c")).unwrap();
        fs.forget(CX, deleted);
    })
}

#[test]
fn long_work_goes_in_steps_that_each_leave_a_valid_volume() {
    let volume = Volume::new();
    let steps = long_work(&volume, 7000, || volume.shadow());
    assert!(steps.iter().all(|step| step.len() <= 192 << 10));
    for done in 1..=steps.len() {
        let mut mount = volume.forged(move |backlog| backlog.changes.truncate(done));
        mount.devices = vec![SimDisk::holding(volume.disk.snapshot())];
        Volume::expect_clean(mount);
    }
}

#[test]
fn long_work_of_wappafs_is_not_disputed() {
    for background in [false, true] {
        let volume = Volume { background, ..Volume::new() };
        long_work(&volume, 400, || volume.wappafs());
        assert_eq!(volume.backlog().calls.len(), 4, "a commit has taken calls away");
        volume.shadow();
        assert_eq!(volume.journal.disputes(), [""; 0]);
    }
}

#[test]
fn files_with_no_name_keep_their_space_through_a_recovery() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let files = [fs.tmpfile(CX, ROOT, FILE).unwrap().ino, make(&*fs, "a")];
    for ino in files {
        fs.write(CX, ino, 0, b"data").unwrap();
        fs.fallocate(CX, ino, Span::new(0, 1 << 20), Fallocate::Allocate { keep_size: true })
            .unwrap();
    }
    fs.unlink(CX, ROOT, name("a")).unwrap();
    let before = files.map(|ino| fs.getattr(CX, ino).unwrap());
    assert_eq!(before.map(|attr| attr.allocated), [1 << 20; 2]);
    drop(fs);
    let shadow = volume.shadow();
    files.iter().for_each(|&ino| shadow.write(CX, ino, 0, b"DATA").unwrap());
    let fs = volume.wappafs();
    assert_eq!(files.map(|ino| fs.getattr(CX, ino).unwrap()), before);
}

#[test]
fn what_an_interrupted_truncation_has_left_never_comes_back() {
    for (has_name, by_shadow) in [(true, true), (false, true), (true, false), (false, false)] {
        let volume = Volume::new();
        let fs = volume.wappafs();
        let ino = make(&*fs, "a");
        (0..600).for_each(|tooth| fs.write(CX, ino, tooth * 8192, b"x").unwrap());
        if !has_name {
            fs.unlink(CX, ROOT, name("a")).unwrap();
        }
        fs.sync(CX, SyncLevel::Settled).unwrap();
        // The first read whose failure does not fail the whole call.
        let interrupted = (1..20).find_map(|nth| {
            fs.shrink(u64::MAX);
            volume.disk.fail(wappa_testkit::Io::Read, nth);
            truncate(&*fs, ino, 0).ok()
        });
        assert!(interrupted.unwrap().allocated > 0);
        drop(fs);
        let fs = if by_shadow { volume.shadow() } else { volume.wappafs() };
        fs.write(CX, ino, 600 * 8192, b"y").unwrap();
        assert_eq!(fs.seek(CX, ino, 0, wappa::Seek::Data), Ok(600 * 8192));
        drop(fs);
        assert_eq!(volume.wappafs().getattr(CX, ino).unwrap().allocated, 4096);
    }
}

#[test]
fn zeroing_on_a_full_volume_is_not_disputed() {
    let volume = Volume::new();
    let (fs, how) = (volume.wappafs(), Fallocate::Allocate { keep_size: false });
    let (ino, filler, mut end) = (make(&*fs, "a"), make(&*fs, "filler"), 0);
    fs.fallocate(CX, ino, Span::new(0, 1 << 20), how).unwrap();
    for len in [1 << 24, 1 << 18, 1 << 12] {
        while fs.fallocate(CX, filler, Span::new(end, len), how).is_ok() {
            end += len;
        }
    }
    fs.write(CX, ino, 1 << 19, b"data").unwrap();
    assert_eq!(fs.seek(CX, ino, 0, wappa::Seek::Hole), Ok(1 << 20), "nothing was zeroed");
    assert!(!volume.backlog().calls.is_empty(), "a commit has taken the call away");
    volume.shadow();
    assert_eq!(volume.journal.disputes(), [""; 0]);
}

#[test]
fn calls_that_overlap_are_not_disputed() {
    for options in ["", "data=cow"] {
        let volume = Volume { options, ..Volume::new() };
        let fs = &*volume.wappafs();
        let shared = make(fs, "shared");
        let work = |thread: u64| {
            for round in 0..100 {
                let text = format!("{thread}.{round}");
                let ino = make(fs, &text);
                fs.write(CX, shared, (round * 4 + thread) * 8192, &[1; 8192]).unwrap();
                truncate(fs, ino, round).and(fs.setattr(CX, shared, &SetAttr::default())).unwrap();
                fs.unlink(CX, ROOT, name(&text)).unwrap();
                fs.forget(CX, ino);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || work(thread))));
        volume.shadow();
        assert_eq!(volume.journal.disputes(), [""; 0]);
    }
}

#[test]
fn a_write_where_the_shadow_has_zeroed_causes_no_false_alarm_after_a_power_cut() {
    for writer in [Volume::shadow, Volume::wappafs] {
        let volume = Volume::new();
        let fs = volume.wappafs();
        let ino = make(&*fs, "a");
        fs.write(CX, ino, 0, &[1; 4096]).unwrap();
        fs.sync(CX, SyncLevel::Settled).unwrap();
        drop(fs);
        let zero = Fallocate::Zero { keep_size: true };
        volume.shadow().fallocate(CX, ino, Span::new(0, 4096), zero).unwrap();
        writer(&volume).write(CX, ino, 0, &[2; 4096]).unwrap();

        // The journal is lost, and the device keeps all that was written.
        let (mut mount, mut how) =
            (Mount::new(vec![volume.disk.clone()]).unwrap(), Check::default());
        (mount.read_only, how.data) = (true, true);
        let report = wappafs::FILE_SYSTEM.check(CX, &mount, &how).unwrap();
        assert!(report.is_clean(), "{:?}", report.problems);
    }
}

#[test]
fn an_overwrite_on_a_full_volume_causes_no_false_alarm_after_a_power_cut() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    let (ino, filler) = (make(&*fs, "a"), make(&*fs, "filler"));
    fs.write(CX, ino, 0, &[1; 8192]).unwrap();
    let (mut offset, how) = (0, Fallocate::Allocate { keep_size: true });
    for len in [1 << 24, 1 << 12] {
        while fs.fallocate(CX, filler, Span::new(offset, len), how).is_ok() {
            offset += len;
        }
    }
    fs.sync(CX, SyncLevel::Settled).unwrap();
    drop(fs);
    let shadow = volume.shadow();
    assert_eq!(shadow.statfs(CX).unwrap().blocks_available, 0);
    shadow.write(CX, ino, 0, &[2; 8192]).unwrap();
    shadow.write(CX, filler, 0, &[3; 4 << 20]).unwrap();

    let (mut mount, mut how) = (Mount::new(vec![volume.disk.clone()]).unwrap(), Check::default());
    (mount.read_only, how.data) = (true, true);
    let report = wappafs::FILE_SYSTEM.check(CX, &mount, &how).unwrap();
    assert!(report.is_clean(), "{:?}", report.problems);
    Volume::expect_clean(volume.mount());
}

#[test]
fn the_shadow_keeps_the_rules_of_subvolumes() {
    let volume = Volume::new();
    let fs = volume.wappafs();
    // With so many around them, the two files lie in leaves that the copies share.
    let pad =
        |numbers: std::ops::Range<u32>| numbers.for_each(|it| _ = make(&*fs, &it.to_string()));
    pad(0..1000);
    fs.write(CX, make(&*fs, "a"), 0, &[1; 8192]).unwrap();
    let how = Fallocate::Allocate { keep_size: false };
    fs.fallocate(CX, make(&*fs, "unwritten"), Span::new(0, 4096), how).unwrap();
    pad(1000..2000);
    let [(snapshot, old), (fork, new), (gone_root, gone)] =
        [("snapshot", true), ("fork", false), ("gone", false)].map(|(text, read_only)| {
            let mut how = wappa::CopyOptions::default();
            how.read_only = read_only;
            fs.copy_subvolume(CX, ROOT, ROOT, name(text), &how).unwrap();
            let root = fs.lookup(CX, ROOT, name(text)).unwrap().ino;
            (root, fs.lookup(CX, root, name("a")).unwrap().ino)
        });
    fs.delete_subvolume(CX, ROOT, name("gone"), gone_root).unwrap();
    fs.mknod(CX, fork, name("b"), FILE).unwrap();
    let unwritten = [ROOT, fork].map(|dir| fs.lookup(CX, dir, name("unwritten")).unwrap());
    drop(fs);

    let shadow = volume.shadow();
    assert_eq!(volume.journal.disputes(), [""; 0]);
    assert_eq!(shadow.write(CX, old, 0, b"x"), Err(Errno::EROFS));
    assert_eq!(shadow.unlink(CX, snapshot, name("a")), Err(Errno::EROFS));
    assert_eq!(shadow.getattr(CX, gone), Err(Errno::ESTALE));
    assert_eq!(shadow.link(CX, new, ROOT, name("c")), Err(Errno::EXDEV));
    assert_eq!(shadow.lookup(CX, fork, name("unwritten")), Ok(unwritten[1]));
    assert_eq!(shadow.parent(CX, fork), Ok(ROOT));
    (0..2).for_each(|at| shadow.write(CX, unwritten[at].ino, 0, &[at as u8; 4096]).unwrap());
    let made = shadow.mknod(CX, fork, name("c"), FILE).unwrap();
    shadow.write(CX, new, 0, &[2; 4096]).and(truncate(&*shadow, new, 4096)).unwrap();
    drop(shadow);

    let (fs, mut bytes) = (volume.wappafs(), [0; 8192]);
    assert_eq!((fs.read(CX, old, 0, &mut bytes), bytes), (Ok(8192), [1; 8192]));
    assert_eq!((fs.read(CX, new, 0, &mut bytes), bytes[4095]), (Ok(4096), 2));
    assert_eq!((fs.read(CX, unwritten[0].ino, 0, &mut bytes), bytes[4095]), (Ok(4096), 0));
    assert_eq!(fs.lookup(CX, fork, name("c")), Ok(made));
    drop(fs);
    Volume::expect_clean(volume.mount());
}
