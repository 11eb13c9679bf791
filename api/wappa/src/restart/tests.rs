//! A file system whose numbers and handles are different after each start.

use alloc::collections::BTreeMap;
use alloc::{boxed::Box, string::String, sync::Arc, vec, vec::Vec};
use std::panic::{self, AssertUnwindSafe};

use super::{Record, Records, Restart};
use crate::sync::Mutex;
use crate::{
    Attr, Caller, Context, Declaration, Errno, Failure, FileSystem, FileType, Handle, Handover,
    Ino, Mode, Mount, Name, OpenFlags, Rename, Result, Takeover,
};

/// The remote service: the size of each file, by its name.
type Sizes = Arc<Mutex<BTreeMap<String, u64>>>;

/// Numbers files in the order in which they are looked up.
struct Counting {
    sizes: Sizes,
    names: Mutex<Vec<String>>,
    opens: Mutex<u64>,
}

std::thread_local!(static SIZES: Sizes = Sizes::default());

static COUNTING: Declaration = Declaration::new::<Counting>("counting", "1").stateless();

fn text(name: Name) -> String {
    String::from_utf8_lossy(name.as_bytes()).into()
}

impl FileSystem for Counting {
    fn init(_: &Context, _: &Mount) -> Result<Counting, Failure> {
        let names = vec![String::new(); 2].into();
        Ok(Counting { sizes: SIZES.with(Arc::clone), names, opens: 0.into() })
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        let name = self.names.lock().get(ino.0 as usize).cloned().ok_or(Errno::ESTALE)?;
        let size = *self.sizes.lock().get(&name).ok_or(Errno::ENOENT)?;
        Ok(Attr { size, ..Attr::new(ino, Mode::new(FileType::Regular, 0)) })
    }

    fn lookup(&self, cx: &Context, _: Ino, name: Name) -> Result<Attr> {
        let mut names = self.names.lock();
        if !names.contains(&text(name)) {
            names.push(text(name));
        }
        let ino = Ino(names.iter().position(|it| *it == text(name)).unwrap() as u64);
        drop(names);
        self.getattr(cx, ino)
    }

    /// The server dies before or after the work, if the new name says so.
    fn rename(&self, _: &Context, rename: &Rename) -> Result<()> {
        assert_ne!(text(rename.to), "dies before");
        let size = self.sizes.lock().remove(&text(rename.from)).unwrap();
        self.sizes.lock().insert(text(rename.to), size);
        panic!("dies after");
    }

    fn open(&self, _: &Context, ino: Ino, _: OpenFlags) -> Result<Handle> {
        *self.opens.lock() += 1;
        Ok(Handle(ino.0 * 100))
    }

    fn flush(&self, _: &Context, ino: Ino, handle: Handle) -> Result<()> {
        assert_eq!((handle, *self.opens.lock()), (Handle(ino.0 * 100), 1));
        Ok(())
    }
}

#[derive(Default)]
struct Kept(Mutex<BTreeMap<u64, Record<Vec<u8>>>>);

impl Records for Kept {
    fn put(&self, key: u64, Record { kind, numbers, bytes }: Record<&[u8]>) -> Result<()> {
        self.0.lock().insert(key, Record { kind, numbers, bytes: bytes.into() });
        Ok(())
    }

    fn remove(&self, key: u64) {
        self.0.lock().remove(&key);
    }

    fn all(&self) -> Vec<Record<Vec<u8>>> {
        self.0.lock().values().cloned().collect()
    }
}

fn cx() -> Context<'static> {
    Context::current(Caller::default())
}

fn start(records: &Arc<Kept>) -> Box<dyn FileSystem> {
    let mut mount = Mount::new(Vec::new()).unwrap();
    let restart = Restart::new(&mut mount, Some(records.clone()));
    restart.recover(&COUNTING, &cx(), COUNTING.init(&cx(), &mount).unwrap())
}

fn upgrade(fs: &dyn FileSystem, records: &Arc<Kept>) -> Box<dyn FileSystem> {
    let (mut handover, mut mount) = (Handover::default(), Mount::new(Vec::new()).unwrap());
    fs.hand_over(&cx(), &mut handover).unwrap();
    let (state, restart) =
        (handover.finish().unwrap(), Restart::new(&mut mount, Some(records.clone())));
    let fs = restart.take_over(&COUNTING, &cx(), &mount, &Takeover::new(&state).unwrap());
    restart.wrap(&COUNTING, fs.unwrap())
}

fn with_files(names: &[&str]) -> Arc<Kept> {
    let files = names.iter().zip(1..).map(|(&name, size)| (name.into(), size));
    SIZES.with(|sizes| *sizes.lock() = files.collect());
    Arc::default()
}

fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

fn find(fs: &dyn FileSystem, text: &str) -> Ino {
    fs.lookup(&cx(), Ino::ROOT, name(text)).unwrap().ino
}

fn size(fs: &dyn FileSystem, ino: Ino) -> Result<u64> {
    fs.getattr(&cx(), ino).map(|attr| attr.size)
}

#[test]
fn numbers_and_handles_keep_their_meaning() {
    for is_crash in [true, false] {
        let records = with_files(&["a", "b", "c"]);
        let old = start(&records);
        let (a, b) = (find(&*old, "a"), find(&*old, "b"));
        let handle = old.open(&cx(), b, OpenFlags::READ).unwrap();

        let fs = &*if is_crash { start(&records) } else { upgrade(&*old, &records) };
        // The file system now gives this one the number that `a` had.
        let c = find(fs, "c");
        assert_eq!([a, b, c].map(|ino| size(fs, ino)), [Ok(1), Ok(2), Ok(3)]);
        assert_eq!([find(fs, "a"), find(fs, "b")], [a, b]);
        (0..2).for_each(|_| fs.flush(&cx(), b, handle).unwrap());

        fs.release(&cx(), b, handle, OpenFlags::READ);
        [a, b, c].into_iter().for_each(|ino| fs.forget(&cx(), ino));
        assert_eq!(records.all(), []);
    }
}

#[test]
fn a_file_that_is_gone_is_stale_and_lends_its_number_to_no_other() {
    let records = with_files(&["a", "b"]);
    let a = find(&*start(&records), "a");
    SIZES.with(|sizes| sizes.lock().remove("a"));
    let fs = &*start(&records);
    assert_ne!(find(fs, "b"), a);
    assert_eq!(size(fs, a), Err(Errno::ESTALE));
}

#[test]
fn an_inode_follows_a_rename_that_its_server_did_not_survive() {
    for (new_name, final_name) in [("dies before", "a"), ("dies after", "dies after")] {
        let records = with_files(&["a"]);
        let old = start(&records);
        let (a, rename) =
            (find(&*old, "a"), Rename::new(Ino::ROOT, name("a"), Ino::ROOT, name(new_name)));
        assert!(panic::catch_unwind(AssertUnwindSafe(|| old.rename(&cx(), &rename))).is_err());
        let fs = &*start(&records);
        assert_eq!((size(fs, a), find(fs, final_name)), (Ok(1), a));
    }
}
