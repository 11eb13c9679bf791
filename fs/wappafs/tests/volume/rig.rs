//! What the tests share: a mounted volume, a sample tree, and ways to get at its blocks and items.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use wappa::{
    Caller, Check, Context, Failure, FileSystem, FileType, Format, Handle, Ino, Mode, Mount, Name,
    NewInode, Report, Result, SyncLevel, Timestamp, XattrMode,
};
use wappa_store::{Key, Need, Schema, Store, Transaction, Tree};
use wappa_testkit::{Image, SimDisk};
use wappafs::FILE_SYSTEM;

pub const CX: Context = Context::new(Caller::new(0, 0, 0), Timestamp(1));
pub const INODE: u8 = 16;
pub const ENTRY: u8 = 64;
pub const EXTENT: u8 = 80;

/// Each path's type, the start of its contents, and its extended attributes.
pub type Listing = BTreeMap<String, (FileType, Vec<u8>, Vec<Vec<u8>>)>;
pub type Items = BTreeMap<Key, Vec<u8>>;

/// How many times larger `make soak` wants a test.
pub fn soak() -> u64 {
    std::env::var("WAPPA_SOAK").map_or(1, |factor| factor.parse().unwrap())
}

pub fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

pub fn new(file_type: FileType) -> NewInode {
    NewInode::new(Mode::new(file_type, 0o755), 0, 0)
}

pub fn host(disk: &Arc<SimDisk>, read_only: bool) -> Mount {
    let mut mount = Mount::new(vec![disk.clone()]).unwrap();
    (mount.read_only, mount.background) = (read_only, false);
    mount
}

pub fn formatted(bytes: u64) -> Arc<SimDisk> {
    let disk = SimDisk::new(bytes);
    FILE_SYSTEM.format(&CX, &host(&disk, false), &Format::default()).unwrap();
    disk
}

pub fn mount(disk: &Arc<SimDisk>, read_only: bool) -> Result<Box<dyn FileSystem>, Failure> {
    let mount = host(disk, read_only);
    wappa::streamed(FILE_SYSTEM.init(&CX, &mount)?, &mount)
}

pub fn fsck(disk: &Arc<SimDisk>, repair: bool) -> Result<Report, Failure> {
    let mut how = Check::default();
    (how.repair, how.data) = (repair, true);
    FILE_SYSTEM.check(&CX, &host(disk, !repair), &how)
}

#[track_caller]
pub fn assert_clean(disk: &Arc<SimDisk>) {
    assert_eq!(fsck(disk, false).unwrap().problems, [""; 0]);
}

/// Directories `d0` to `d3`, each with `files` files and one of everything else. With `in_log`, the
/// last of them is only in the log, in several commits.
pub fn sample(files: u32, in_log: bool) -> Image {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    for number in 0..4 {
        fs.sync(&CX, SyncLevel::Settled).unwrap();
        let make = |dir, text: &str, file_type| {
            fs.mknod(&CX, dir, name(text), &new(file_type)).unwrap().ino
        };
        let dir = fs.mkdir(&CX, Ino::ROOT, name(&format!("d{number}")), &new(FileType::Directory));
        let dir = dir.unwrap().ino;
        fs.mkdir(&CX, dir, name("sub"), &new(FileType::Directory)).unwrap();
        fs.symlink(&CX, dir, name("link"), &new(FileType::Symlink), &[b'x'; 2000]).unwrap();
        fs.setxattr(&CX, dir, b"user.big", &[7; 3000], XattrMode::Create).unwrap();
        fs.link(&CX, make(dir, "pipe", FileType::Fifo), dir, name("same pipe")).unwrap();
        fs.tmpfile(&CX, dir, &new(FileType::Regular)).unwrap();
        for file in 0..files {
            let ino = make(dir, &format!("f{file}"), FileType::Regular);
            if file < 20 {
                fs.write(
                    &CX,
                    ino,
                    u64::from(file % 3) * 5000,
                    format!("{number} {file}").as_bytes(),
                )
                .unwrap();
                fs.fsync(&CX, ino, false).unwrap();
            }
        }
    }
    fs.sync(&CX, if in_log { SyncLevel::Durable } else { SyncLevel::Settled }).unwrap();
    disk.snapshot()
}

pub fn entries(fs: &dyn FileSystem, dir: Ino) -> Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    fs.readdir(&CX, dir, Handle::default(), 0, &mut |entry| {
        names.push(entry.name.as_bytes().to_vec());
        Continue(())
    })?;
    Ok(names)
}

/// Reads all that can be reached, and counts the calls that fail.
pub fn walk(fs: &dyn FileSystem) -> (Listing, usize) {
    let (mut listing, mut failures) = (Listing::new(), 0);
    let (mut waiting, mut seen) = (vec![(String::new(), Ino::ROOT)], BTreeSet::new());
    while let Some((path, dir)) = waiting.pop() {
        for entry in entries(fs, dir).inspect_err(|_| failures += 1).unwrap_or_default() {
            let path = format!("{path}/{}", entry.escape_ascii());
            let mut visit = || -> Result<()> {
                let attr = fs.lookup(&CX, dir, Name::new(&entry)?)?;
                let mut contents = vec![0; 16 << 10];
                match attr.mode.file_type() {
                    FileType::Regular => {
                        let len = fs.read(&CX, attr.ino, 0, &mut contents)?;
                        contents.truncate(len);
                    }
                    FileType::Symlink => contents = fs.readlink(&CX, attr.ino)?,
                    _ => contents = Vec::new(),
                }
                if attr.mode.is_dir() && seen.insert(attr.ino) {
                    waiting.push((path.clone(), attr.ino));
                }
                let names = fs.listxattr(&CX, attr.ino)?;
                let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
                let xattrs =
                    names.map(|name| fs.getxattr(&CX, attr.ino, name)).collect::<Result<_>>()?;
                listing.insert(path.clone(), (attr.mode.file_type(), contents, xattrs));
                Ok(())
            };
            failures += usize::from(visit().is_err());
        }
    }
    (listing, failures)
}

/// The whole tree of a volume in which nothing may fail.
pub fn listing(disk: &Arc<SimDisk>) -> Listing {
    let (listing, failures) = walk(&*mount(disk, true).unwrap());
    assert_eq!(failures, 0);
    listing
}

pub fn ino_of(image: &Image, path: &str) -> u64 {
    let fs = mount(&SimDisk::holding(image.clone()), true).unwrap();
    path.split('/').fold(Ino::ROOT, |dir, part| fs.lookup(&CX, dir, name(part)).unwrap().ino).0
}

pub fn block(image: &Image, number: u64) -> Vec<u8> {
    let mut block = vec![0; 4096];
    image.read(number * 4096, &mut block);
    block
}

pub fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(bytes[offset..][..8].try_into().unwrap())
}

/// Changes items behind wappafs's back, with every checksum right.
pub fn with_items(image: &Image, change: impl FnOnce(&mut Items)) -> Arc<SimDisk> {
    let disk = SimDisk::holding(image.clone());
    let store = Store::open(&CX, &host(&disk, false), &Schema::new("wappafs", 2)).unwrap();
    let mut old = Items::new();
    let note = |key, value: &[u8]| {
        old.insert(key, value.to_vec());
        Continue::<(), _>(())
    };
    store.scan(Tree::Durable, Key::MIN..=Key::MAX, note).unwrap();
    let mut new = old.clone();
    change(&mut new);
    for key in old.keys().chain(new.keys()).filter(|key| old.get(key) != new.get(key)) {
        let mut transaction = Transaction::new(Need::Growth);
        match new.get(key) {
            Some(value) => transaction.put(Tree::Durable, *key, value),
            None => transaction.delete(Tree::Durable, *key),
        }
        store.apply(&CX, &transaction).unwrap();
    }
    store.settle().unwrap();
    disk
}
