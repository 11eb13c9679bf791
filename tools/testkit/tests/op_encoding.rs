//! The encoding of `Op`s. Traces and logs outlive the code that wrote them, so `op_encoding.txt`
//! holds one message of each kind. Lines may be added to it; changing one needs a new version.
#![cfg(test)]

use std::fmt::{Debug, Write};

use fastrand::Rng;
use wappa::op::{ContextRecord, Message, Op, PrivateItem, Record, Reply};
use wappa::*;

fn new_inode() -> NewInode {
    let mut new = NewInode::new(Mode::new(FileType::Regular, 0o4644), 1000, 1001);
    (new.rdev, new.flags) = (DeviceNumber(0x801), InodeFlags::NODUMP);
    new.xattrs.push(Xattr { name: b"user.a".into(), value: vec![0, 255] });
    new
}

fn ops() -> Vec<Op<'static>> {
    let (ino, dir, handle, span) = (Ino(300), Ino(2), Handle(9), Span::new(1 << 40, 4096));
    let (name, to) = (Name::new(b"a\xff").unwrap(), Name::new(b"b").unwrap());
    let (flags, lock) = (OpenFlags::WRITE, Lock::new(LockKind::Write, 1, 2, 3, 4));
    let mut changes = SetAttr::default();
    (changes.permissions, changes.uid, changes.gid) = (Some(0o600), Some(1), Some(2));
    (changes.size, changes.flags) = (Some(3), Some(InodeFlags::APPEND));
    [changes.atime, changes.mtime, changes.ctime] = [-4, 5, 6].map(|ns| Some(Timestamp(ns)));
    let mut rename = Rename::new(dir, name, ino, to);
    (rename.mode, rename.whiteout) = (RenameMode::NoReplace, Some(new_inode()));
    vec![
        Op::Destroy,
        Op::Remount { read_only: true, options: "size=1G" },
        Op::Lookup { dir, name },
        Op::Parent { ino: dir },
        Op::Forget { ino },
        Op::Getattr { ino },
        Op::Setattr { ino, changes },
        Op::Readlink { ino },
        Op::Mknod { dir, name, new: new_inode() },
        Op::Mkdir { dir, name, new: new_inode() },
        Op::Symlink { dir, name, new: new_inode(), target: b"/t" },
        Op::Create { dir, name, new: new_inode(), flags },
        Op::Tmpfile { dir, new: new_inode() },
        Op::Link { ino, dir, name },
        Op::Unlink { dir, name },
        Op::Rmdir { dir, name },
        Op::Rename(rename),
        Op::Open { ino, flags },
        Op::Flush { ino, handle },
        Op::Release { ino, handle, flags: OpenFlags::WRITE },
        Op::Fsync { ino, data_only: true },
        Op::Opendir { dir },
        Op::Readdir { dir, handle, position: 5, limit: 6 },
        Op::Releasedir { dir, handle },
        Op::Fsyncdir { dir, data_only: false },
        Op::Sync(SyncLevel::Settled),
        Op::Shutdown,
        Op::Statfs,
        Op::Trim { span, min_bytes: 7 },
        Op::Getxattr { ino, name: b"user.a" },
        Op::Setxattr { ino, name: b"user.a", value: b"v", mode: XattrMode::Replace },
        Op::Listxattr { ino },
        Op::Removexattr { ino, name: b"user.a" },
        Op::Access { ino, wanted: Access::READ },
        Op::Getlk { ino, lock },
        Op::Setlk { ino, lock },
        Op::Ioctl { ino, command: 0x8004_5701, data: &[1, 2, 3, 4] },
        Op::Fallocate { ino, span, how: Fallocate::Zero { keep_size: true } },
        Op::Read { ino, offset: 8, len: 9 },
        Op::Write { ino, offset: 8, data: b"\x80data" },
        Op::Seek { ino, offset: 8, target: Seek::Hole },
        Op::Map { ino, span },
        Op::Reserve { ino, span },
        Op::Unreserve { ino, span },
        Op::Allocate { ino, span },
        Op::Written { ino, completion: Completion::new(span, 10) },
        Op::PrivateCommit,
        Op::PrivateScan { first: 1, last: PrivateChange::MAX_KEY, limit: 2 },
        Op::Shrink { pages: 11 },
        Op::Counters,
        Op::Thaw,
        Op::CopyFileRange { from: dir, span, to: ino, offset: 8 },
        Op::Caching { ino, handle },
        Op::Poll { ino, handle },
        Op::WriteInline { ino, data: b"data" },
        Op::Overwrite { ino, span },
        Op::Tune(wappa::Tune::default()),
        Op::ShareRange { from: dir, span, to: ino, offset: 8 },
        Op::MakeSubvolume { dir, name, new: new_inode() },
        Op::CopySubvolume { source: ino, dir, name, how: wappa::CopyOptions::default() },
        Op::DeleteSubvolume { dir, name, root: ino },
        Op::LimitSubvolume { root: dir, bytes: 9 },
        Op::Enlarge { bytes: 10 },
        Op::SetUuid { uuid: [11; 16] },
        Op::MoveAll { moves: Moves(b"\x05\x01\x01a\x02\x01b") },
    ]
}

fn results() -> Vec<Result<Reply>> {
    let mut attr = new_inode().attr(Ino(300), Timestamp(-1));
    (attr.generation, attr.size, attr.allocated) = (2, 3, 4);
    [attr.mtime, attr.ctime, attr.btime] = [5, 6, 7].map(Timestamp);
    let mut stats = StatFs::default();
    [stats.blocks, stats.blocks_free, stats.blocks_available, stats.files] = [5, 4, 3, 2];
    let entry = DirEntry::new(Name::new(b"a").unwrap(), Ino(2), FileType::Socket, 3);
    let replies = [
        Reply::Done(()),
        Reply::Attr(attr),
        Reply::Created((attr, Handle(9))),
        Reply::Handle(Handle(9)),
        Reply::Ino(Ino(2)),
        Reply::Bytes(b"\x80data".into()),
        Reply::Number(u64::MAX),
        Reply::Entries(vec![entry.into()]),
        Reply::StatFs(stats),
        Reply::Lock(Some(Lock::new(LockKind::Read, 1, 2, 3, 4))),
        Reply::Ioctl((1, vec![2])),
        Reply::Mapping(Mapping::new(Span::new(0, 4096), Extent::Unwritten(8192))),
        Reply::Private(vec![PrivateItem { key: 1, value: vec![2] }]),
        Reply::Counters(vec![("commits".into(), 3)]),
        Reply::Caching(Caching::Uncached),
        Reply::Ready(Ready::READ),
        Reply::Flag(true),
    ];
    replies.into_iter().map(Ok).chain([Err(Errno::EUCLEAN)]).collect()
}

fn context() -> ContextRecord<'static> {
    let cx = Context::new(Caller::new(1, 2, 3), Timestamp(4));
    let cx = cx.carrying(const { &[PrivateChange::new(5, Some(b"v"))] });
    ContextRecord::record(&cx, |cx| cx.fresh(6)).1
}

fn mount() -> Box<dyn FileSystem> {
    let cx = Context::current(Caller::default());
    memfs::FILE_SYSTEM.init(&cx, &Mount::new(Vec::new()).unwrap()).unwrap()
}

fn line<'a>(message: &(impl Message<'a> + Debug + PartialEq)) -> String {
    let bytes = message.encode().unwrap().leak();
    assert_eq!(Message::decode(bytes).as_ref(), Ok(message));
    assert_eq!(message.encode_into(&mut vec![0; bytes.len() - 1]), Err(Errno::ERANGE));
    let debug = format!("{message:?}");
    let kind = debug.trim_start_matches("Ok(").split([' ', '(']).next().unwrap();
    bytes.iter().fold(format!("{kind} "), |mut line, byte| {
        write!(line, "{byte:02x}").unwrap();
        line
    })
}

#[test]
fn every_message_has_its_golden_bytes() {
    let cx = Context::new(Caller::new(1, 2, 3), Timestamp(4));
    let mut lines: Vec<_> = ops().iter().map(line).chain(results().iter().map(line)).collect();
    lines.extend([line(&context()), line(&Record::capture(Op::Destroy, &*mount(), &cx))]);
    let text = lines.join("\n") + "\n";
    assert!(text == include_str!("op_encoding.txt"), "the encoding is now:\n{text}");
}

#[test]
fn damaged_messages_never_panic() {
    let mut messages: Vec<_> = ops().iter().map(|op| op.encode().unwrap()).collect();
    for bytes in &messages {
        assert!((0..bytes.len()).all(|len| Op::decode(&bytes[..len]) == Err(Errno::EPROTO)));
        assert_eq!(Op::decode(&[bytes, &[0][..]].concat()), Err(Errno::EPROTO));
        assert_eq!(Op::decode(&[&[2], &bytes[1..]].concat()), Err(Errno::EOPNOTSUPP));
    }
    messages.extend(results().iter().map(|result| result.encode().unwrap()));
    let mut rng = Rng::with_seed(1);
    for _ in 0..200_000 {
        let mut bytes = messages[rng.usize(..messages.len())].clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(1..bytes.len());
            bytes.splice(at..at + rng.usize(..2), vec![rng.u8(..); rng.usize(1..3)]);
        }
        if let Ok(op) = Op::decode(&bytes) {
            assert_eq!(Op::decode(&op.encode().unwrap()), Ok(op));
        }
        let _ = (Result::<Reply>::decode(&bytes), Record::decode(&bytes));
    }
}

#[test]
fn lists_and_reads_are_bounded_but_data_is_not() {
    let mut new = new_inode();
    new.xattrs = vec![Xattr { name: Vec::new(), value: Vec::new() }; 200_000];
    assert_eq!(Op::decode(&Op::Tmpfile { dir: Ino(1), new }.encode().unwrap()), Err(Errno::EPROTO));
    let write = Op::Write { ino: Ino(1), offset: 0, data: &vec![7; 4 << 20] };
    assert!(Op::decode(&write.encode().unwrap()).as_ref() == Ok(&write));
    let read = Op::Read { ino: Ino(1), offset: 0, len: u32::MAX };
    assert_eq!(read.apply(&*mount(), &Context::current(Caller::default())), Err(Errno::EINVAL));
}

#[test]
fn a_replay_gets_the_recorded_time_and_numbers() {
    let (cx, mount) = (Context::current(Caller::new(1, 2, 3)), Mount::new(Vec::new()).unwrap());
    let init = |cx: &Context| memfs::FILE_SYSTEM.init(cx, &mount).unwrap();
    let (first, start) = ContextRecord::record(&cx, init);
    let make = Op::Mknod { dir: Ino::ROOT, name: Name::new(b"a").unwrap(), new: new_inode() };
    let bytes = Record::capture(make, &*first, &cx).encode().unwrap();
    let record = Record::decode(&bytes).unwrap();

    let (second, in_step) = start.replay(&drop, init);
    assert!(in_step && record.repeats_on(&*second));
    assert!(!record.repeats_on(&*second), "the name is taken by now");
    assert!(!start.replay(&drop, |cx| cx.random()).1, "a number was left over");
}
