//! The layer over wappafs and memfs, with no mount.
#![cfg(test)]

use std::collections::BTreeSet;
use std::sync::Arc;

use wappa::{
    Caller, Context, Declaration, Errno, FileSystem, FileType, Format, Handle, Handover, Ino,
    Layered, Mode, Mount, Name, NewInode, OpenFlags, Options, PrivateChange, Rename, SetAttr,
    SyncLevel, Takeover, Timestamp,
};
use wappa_provenance::Provenance;
use wappa_provenance::event::{
    Action, Displaced, Event, FileId, Kind, Object, Part, Place, ProcessId, Seen, Writing,
};
use wappa_provenance::protocol::{BUFFER_BYTES, COMMAND, Page, Request};
use wappa_testkit::{SimDisk, model::Rig};

static ON_DISK: Declaration =
    Declaration::new::<Layered<Provenance<wappafs::WappaFs>>>("on-disk", "1")
        .on_device()
        .with_options(&["history"]);
static IN_MEMORY: Declaration =
    Declaration::new::<Layered<Provenance<memfs::MemFs>>>("in-memory", "1");

const ROOT: Context = Context::new(Caller::new(0, 0, 7), Timestamp(1));
const USER: Context = Context::new(Caller::new(1000, 1000, 8), Timestamp(1));

struct Volume {
    fs: Box<dyn FileSystem>,
    mount: Mount,
    disk: Arc<SimDisk>,
}

fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

fn describe(disk: &Arc<SimDisk>, options: &str) -> Mount {
    let mut mount = Mount::new(vec![disk.clone()]).unwrap();
    (mount.background, mount.options) = (false, Options::new(options));
    mount
}

impl Volume {
    fn new(options: &str) -> Volume {
        let disk = SimDisk::new(32 << 20);
        ON_DISK.format(&ROOT, &describe(&disk, ""), &Format::default()).unwrap();
        Volume::on(&ON_DISK, disk, options)
    }

    fn on(declaration: &Declaration, disk: Arc<SimDisk>, options: &str) -> Volume {
        let mount = describe(&disk, options);
        Volume {
            fs: wappa::streamed(declaration.init(&ROOT, &mount).unwrap(), &mount).unwrap(),
            mount,
            disk,
        }
    }

    fn upgrade(&mut self, to: &Declaration) {
        let (mount, mut handover) = (describe(&self.disk, ""), Handover::default());
        self.fs.hand_over(&ROOT, &mut handover).unwrap();
        let state = handover.finish().unwrap();
        self.fs = to.take_over(&ROOT, &mount, &Takeover::new(&state).unwrap()).unwrap();
        mount.pages.take_from(&self.mount.pages);
        self.mount = mount;
    }

    fn make(&self, dir: Ino, text: &str, file_type: FileType, permissions: u16) -> FileId {
        let new = NewInode::new(Mode::new(file_type, permissions), 0, 0);
        let make = if new.mode.is_dir() { FileSystem::mkdir } else { FileSystem::mknod };
        (&make(&*self.fs, &ROOT, dir, name(text), &new).unwrap()).into()
    }

    fn file(&self, text: &str) -> FileId {
        self.make(Ino::ROOT, text, FileType::Regular, 0o644)
    }

    fn peek(&self, file: FileId) {
        let handle = self.fs.open(&ROOT, Ino(file.ino), OpenFlags::READ).unwrap();
        self.fs.release(&ROOT, Ino(file.ino), handle, OpenFlags::READ);
    }

    fn ask(&self, cx: &Context, request: &Request) -> wappa::Result<Vec<u8>> {
        let mut buffer = vec![0; BUFFER_BYTES];
        postcard::to_slice(request, &mut buffer).unwrap();
        self.fs.ioctl(cx, Ino::ROOT, COMMAND, &mut buffer).map(|_| buffer)
    }

    /// The events that `cx` may see, and the position before which events were dropped.
    fn events(&self, cx: &Context) -> (Vec<Event<'static>>, u64) {
        let (mut events, mut position) = (Vec::new(), 0);
        loop {
            let page: Page =
                postcard::from_bytes(self.ask(cx, &Request::Read(position)).unwrap().leak())
                    .unwrap();
            events.extend(Event::all_in(page.events).map(Result::unwrap));
            if page.next == page.end {
                return (events, page.kept_from);
            }
            position = page.next;
        }
    }

    fn actions(&self, cx: &Context) -> Vec<Action<'static>> {
        self.events(cx).0.into_iter().map(|event| event.action).collect()
    }
}

fn place(text: &'static str) -> Place<'static> {
    Place::new(Ino::ROOT, name(text))
}

#[test]
fn the_base_behaves_as_it_did() {
    let mut rig = Rig::new(&ON_DISK);
    (rig.power_cuts, rig.upgrades) = (true, true);
    rig.test(6);
    (rig.power_cuts, rig.upgrades, rig.background) = (false, false, true);
    rig.test_threads(2, 4);
    (rig.fills, rig.disk_bytes, rig.background) = (true, 32 << 20, false);
    rig.test(3);
    let mut rig = Rig::new(&IN_MEMORY);
    rig.upgrades = true;
    rig.test(4);
}

#[test]
fn each_call_is_recorded_on_either_base_and_through_an_upgrade() {
    let in_memory = Volume::on(&IN_MEMORY, SimDisk::new(1 << 20), "");
    for (mut volume, declaration) in [(Volume::new(""), &ON_DISK), (in_memory, &IN_MEMORY)] {
        let (a, b) = (volume.file("a"), volume.file("b"));
        volume.peek(a);
        volume.upgrade(declaration);
        let (fs, mut changes) = (&volume.fs, SetAttr::default());
        changes.size = Some(5);
        fs.setattr(&ROOT, Ino(a.ino), &changes).unwrap();
        fs.link(&ROOT, Ino(a.ino), Ino::ROOT, name("c")).unwrap();
        assert_eq!(fs.link(&ROOT, Ino(a.ino), Ino::ROOT, name("c")), Err(Errno::EEXIST));
        fs.unlink(&ROOT, Ino::ROOT, name("a")).unwrap();
        fs.rename(&ROOT, &Rename::new(Ino::ROOT, name("c"), Ino::ROOT, name("b"))).unwrap();
        fs.unlink(&ROOT, Ino::ROOT, name("b")).unwrap();
        let create =
            |text, file| Action::Create { place: place(text), kind: Kind::File, target: &[], file };
        let expected = [
            Action::Start,
            create("a", a),
            create("b", b),
            Action::Open { file: a, flags: 1 },
            Action::Close { file: a, flags: 1 },
            Action::Truncate { file: a, size: 5 },
            Action::Link { place: place("c"), file: a },
            Action::Unlink { place: place("a"), file: a, died: false },
            Action::Rename {
                from: place("c"),
                to: place("b"),
                file: a,
                displaced: Some((b, Displaced::Died)),
            },
            Action::Unlink { place: place("b"), file: a, died: true },
        ];
        assert_eq!(volume.actions(&ROOT), expected);
    }
}

#[test]
fn after_any_power_cut_the_record_tells_of_exactly_what_is_there() {
    let volume = Volume::new("");
    let input = volume.file("input");
    volume.fs.sync(&ROOT, SyncLevel::Durable).unwrap();
    volume.disk.record();
    for number in 0..40 {
        let file = Ino(volume.file(&number.to_string()).ino);
        volume.fs.open(&ROOT, file, OpenFlags::WRITE).unwrap();
        (0..number * 10).for_each(|_| volume.peek(input));
        volume.fs.write(&ROOT, file, 0, b"data").unwrap();
        if number % 3 == 2 {
            volume.fs.unlink(&ROOT, Ino::ROOT, name(&(number - 1).to_string())).unwrap();
        }
        // Force a commit that the layer does not see, like those of the base's own worker.
        if number % 4 == 0 {
            volume.fs.trim(&ROOT, wappa::Span::new(0, 4096), 0).unwrap();
        }
    }

    let (recording, mut sizes) = (volume.disk.recording(), BTreeSet::new());
    for cut in (0..=recording.events().len()).step_by(3) {
        let after =
            Volume::on(&ON_DISK, SimDisk::holding(recording.power_cut(cut, cut as u64)), "");
        let actions = after.actions(&ROOT);
        let mut recorded = BTreeSet::new();
        for action in &actions {
            match *action {
                Action::Create { file, .. } if file != input => assert!(recorded.insert(file)),
                Action::Unlink { file, .. } => assert!(recorded.remove(&file)),
                _ => {}
            }
        }
        let found = (0..40).filter_map(|it| {
            Some((it, after.fs.lookup(&ROOT, Ino::ROOT, name(&it.to_string())).ok()?))
        });
        let found: Vec<_> = found.collect();
        assert_eq!(recorded, found.iter().map(|(_, attr)| attr.into()).collect(), "cut at {cut}");
        let reads =
            actions.iter().filter(|it| **it == Action::Open { file: input, flags: 1 }).count();
        let last_written = found.iter().filter(|(_, attr)| attr.size > 0).map(|it| it.0).max();
        assert!(reads >= (0..=last_written.unwrap_or(0)).sum::<usize>() * 10, "cut at {cut}");
        sizes.insert(found.len());
    }
    assert!(sizes.len() > 8, "the cuts found only {sizes:?}");
}

#[test]
fn the_oldest_events_go_and_the_limit_is_remembered() {
    let volume = Volume::new("history=256K");
    let file = volume.file("first");
    volume.fs.destroy(&ROOT).unwrap();
    let volume = Volume::on(&ON_DISK, volume.disk, "");
    let free = || {
        volume
            .fs
            .sync(&ROOT, SyncLevel::Settled)
            .and_then(|()| volume.fs.statfs(&ROOT))
            .unwrap()
            .blocks_free
    };
    let before = free();
    volume.fs.thaw(&ROOT);
    (0..100_000).for_each(|_| volume.peek(file));
    let last = volume.file("last");
    assert!((before - free()) * 4096 <= 2 * (256 << 10), "{} blocks", before - free());
    let (events, kept_from) = volume.events(&ROOT);
    assert!(kept_from > 0 && events.len() > 5000);
    let made = events.iter().filter_map(|it| {
        if let Action::Create { file, .. } = it.action { Some(file) } else { None }
    });
    assert_eq!(made.collect::<Vec<_>>(), [last]);
    for bad in ["history=1K", "history=lots"] {
        assert_eq!(
            ON_DISK.init(&ROOT, &describe(&volume.disk, bad)).err().unwrap().errno(),
            Errno::EINVAL
        );
    }
}

#[test]
fn a_full_volume_can_be_used_and_emptied_and_says_what_it_lost() {
    let volume = Volume::new("history=1G");
    let (big, fs) = (volume.file("big"), &volume.fs);
    let _ = (0..).try_for_each(|block| fs.write(&ROOT, Ino(big.ino), block << 16, &[1; 1 << 16]));
    for _ in 0..30_000 {
        volume.peek(big);
        fs.rename(&ROOT, &Rename::new(Ino::ROOT, name("big"), Ino::ROOT, name("large"))).unwrap();
        fs.rename(&ROOT, &Rename::new(Ino::ROOT, name("large"), Ino::ROOT, name("big"))).unwrap();
    }
    assert_eq!(volume.actions(&ROOT).last(), Some(&Action::Loss));
    fs.unlink(&ROOT, Ino::ROOT, name("big")).unwrap();
    fs.forget(&ROOT, Ino(big.ino));
    fs.destroy(&ROOT).unwrap();
    assert!(Volume::on(&ON_DISK, volume.disk, "").actions(&ROOT).contains(&Action::Loss));
}

#[test]
fn a_frozen_volume_is_not_written_and_its_reads_are_kept() {
    let volume = Volume::new("");
    let file = volume.file("a");
    volume.fs.sync(&ROOT, SyncLevel::Settled).unwrap();
    let writes = volume.disk.counts().writes;
    (0..5000).for_each(|_| volume.peek(file));
    volume.fs.sync(&ROOT, SyncLevel::Durable).unwrap();
    assert_eq!((volume.actions(&ROOT).len(), volume.disk.counts().writes), (10_002, writes));
    volume.fs.thaw(&ROOT);
    volume.fs.sync(&ROOT, SyncLevel::Durable).unwrap();
    assert_eq!(
        Volume::on(&ON_DISK, SimDisk::holding(volume.disk.power_cut(0)), "").actions(&ROOT).len(),
        10_003
    );
}

#[test]
fn a_user_hears_only_of_what_they_may_read() {
    let volume = Volume::new("");
    let private = Ino(volume.make(Ino::ROOT, "private", FileType::Directory, 0o700).ino);
    let public = volume.file("public");
    let shut = volume.make(Ino::ROOT, "shut", FileType::Regular, 0o600);
    let inner = volume.make(private, "inner", FileType::Regular, 0o644);
    [public, shut, inner].into_iter().for_each(|file| volume.peek(file));
    let hidden =
        |text, kind| Action::Create { place: place(text), kind, target: &[], file: FileId::HIDDEN };
    let object = Object::File(FileId::HIDDEN);
    let wrote = Action::Write { object, how: Writing::Plain };
    let expected = [
        Action::Start,
        hidden("private", Kind::Directory),
        wrote,
        Action::Create { place: place("public"), kind: Kind::File, target: &[], file: public },
        hidden("shut", Kind::File),
        wrote,
        Action::Open { file: public, flags: 1 },
        Action::Close { file: public, flags: 1 },
        // One marker stands for both hidden files.
        Action::Read { object },
    ];
    assert_eq!(volume.actions(&USER), expected);
    let identities =
        volume.ask(&USER, &Request::Identify(vec![public.ino, shut.ino, inner.ino, 999])).unwrap();
    assert_eq!(postcard::from_bytes(&identities), Ok(vec![Some(public), None, None, None]));
}

#[test]
fn markers_do_not_overfill_a_page() {
    let volume = Volume::new("");
    for number in 0..2000 {
        let text = char::from_u32(0x100 + number).unwrap().to_string();
        volume.make(Ino::ROOT, &text, FileType::Regular, 0o600);
    }
    let is_marker = |action: &&Action| matches!(action, Action::Write { .. });
    assert_eq!(volume.actions(&USER).iter().filter(is_marker).count(), 2000);
}

#[test]
fn a_file_whose_only_name_is_out_of_reach_is_hidden_wherever_it_was_made() {
    let volume = Volume::new("");
    let private = Ino(volume.make(Ino::ROOT, "private", FileType::Directory, 0o700).ino);
    let (files, fs) =
        (["unlinked", "replaced", "kept"].map(|it| (it, volume.file(it))), &volume.fs);
    for (text, file) in files {
        fs.link(&ROOT, Ino(file.ino), private, name(text)).unwrap();
    }
    fs.unlink(&ROOT, Ino::ROOT, name("unlinked")).unwrap();
    fs.rename(&ROOT, &Rename::new(Ino::ROOT, name("kept"), Ino::ROOT, name("replaced"))).unwrap();
    files.iter().for_each(|&(_, file)| volume.peek(file));

    let (mut opens, kept) = (volume.actions(&USER), files[2].1);
    opens.retain(|it| matches!(it, Action::Open { .. }));
    assert_eq!(opens, [Action::Open { file: kept, flags: 1 }]);
    let identities =
        volume.ask(&USER, &Request::Identify(files.map(|it| it.1.ino).into())).unwrap();
    assert_eq!(postcard::from_bytes(&identities), Ok(vec![None, None, Some(kept)]));
}

fn sample(action: Action) -> Vec<u8> {
    let (process, mut bytes) = (ProcessId { pid: 3, started: 4 }, [0; 100]);
    let len =
        Event { at_ns: 1, unix_ms: 2, process, uid: 5, name: b"n", action }.encode(&mut bytes);
    bytes[..len.unwrap()].into()
}

#[test]
fn only_root_adds_events_and_only_the_trackers() {
    let volume = Volume::new("");
    let (exit, forged) =
        (sample(Action::Exit { status: 0 }), sample(Action::Touch { file: FileId::HIDDEN }));
    assert_eq!(volume.ask(&USER, &Request::Append(&exit)), Err(Errno::EPERM));
    for bad in [[&exit[..], &forged].concat(), exit[..5].into()] {
        assert_eq!(volume.ask(&ROOT, &Request::Append(&bad)), Err(Errno::EINVAL));
    }
    volume.ask(&ROOT, &Request::Append(&exit)).unwrap();
    assert_eq!(volume.actions(&ROOT), [Action::Start, Action::Exit { status: 0 }]);
    assert_eq!(volume.fs.ioctl(&ROOT, Ino::ROOT, COMMAND, &mut [0xff; 9]), Err(Errno::EINVAL));
}

#[test]
fn a_record_of_a_later_format_is_left_alone() {
    let volume = Volume::new("");
    volume.fs.destroy(&ROOT).unwrap();
    let mut plain = Volume::on(&wappafs::FILE_SYSTEM, volume.disk, "");
    let header = [PrivateChange::new(0x7072_6f76 << 80, Some(&[2]))];
    plain.fs.private_commit(&ROOT.carrying(&header)).unwrap();
    plain.upgrade(&ON_DISK);
    assert_eq!(
        plain.fs.open(&ROOT, Ino(plain.file("a").ino), OpenFlags::READ),
        Ok(Handle::default())
    );
    assert_eq!(plain.ask(&ROOT, &Request::Read(0)), Err(Errno::EPROTO));
    plain.fs.destroy(&ROOT).unwrap();
    assert_eq!(
        ON_DISK.init(&ROOT, &describe(&plain.disk, "")).err().unwrap().errno(),
        Errno::EPROTO
    );
}

#[test]
fn every_event_has_its_golden_bytes() {
    let (file, place) = (FileId { ino: 6, generation: 7 }, place("a"));
    let actions = [
        Action::Start,
        Action::Loss,
        Action::Create { place, kind: Kind::Symlink, target: b"t", file },
        Action::Open { file, flags: 3 },
        Action::Close { file, flags: 2 },
        Action::Truncate { file, size: 300 },
        Action::Touch { file },
        Action::Link { place, file },
        Action::Unlink { place, file, died: true },
        Action::Rename {
            from: place,
            to: Place::NOWHERE,
            file,
            displaced: Some((file, Displaced::Exchanged)),
        },
        Action::Tracked { since_ns: 8 },
        Action::Fork { parent: ProcessId { pid: 8, started: 9 } },
        Action::Exec {
            streams: [Some((Object::Terminal, false)), Some((Object::File(file), true)), None],
            seen: Seen::Late,
        },
        Action::Text { part: Part::Arguments, bytes: b"x\0" },
        Action::Exit { status: 9 },
        Action::Read { object: Object::Elsewhere(8) },
        Action::Write { object: Object::Pipe(8), how: Writing::Mapped },
        Action::Copy { source: 5, place, file },
        Action::Erase { place, file },
    ];
    let line =
        |action| sample(action).iter().map(|byte| format!("{byte:02x}")).collect::<String>() + "\n";
    let text = actions.map(line).concat();
    assert!(text == include_str!("events.txt"), "the encoding is now:\n{text}");
}
