//! Tests memfs against the reference model, and tests its memory budget, which the model does not
//! cover.
#![cfg(test)]

use wappa::{Caller, Context, Errno, Failure, FileSystem, FileType, Ino, Mode, Mount, Name};
use wappa::{Layer, Layered, NewInode, Options, Span};
use wappa_testkit::model::Rig;

fn rig() -> Rig {
    Rig::new(&memfs::FILE_SYSTEM)
}

#[test]
fn behaves_like_the_model() {
    rig().test(60);
}

#[test]
fn behaves_like_the_model_when_full() {
    let mut rig = rig();
    (rig.options, rig.fills) = ("size=1M".into(), true);
    rig.test(40);
}

#[test]
fn behaves_like_the_model_on_many_threads() {
    rig().test_threads(5, 4);
}

fn mount(options: &str) -> Result<Box<dyn FileSystem>, Failure> {
    let mut mount = Mount::new(Vec::new()).unwrap();
    mount.options = Options::new(options);
    memfs::FILE_SYSTEM.init(&Context::current(Caller::default()), &mount)
}

#[test]
fn the_size_option_sets_the_capacity() {
    let cx = Context::current(Caller::default());
    for (options, bytes) in [("", 256 << 20), ("size=8192", 8192), ("size=4 GiB", 4 << 30)] {
        assert_eq!(mount(options).unwrap().statfs(&cx).unwrap().blocks * 4096, bytes);
    }
    for options in ["size", "size=0", "size=-1", "size=4X", "size=99999999999T"] {
        assert_eq!(mount(options).err().unwrap().errno(), Errno::EINVAL, "{options}");
    }
}

#[test]
fn a_remount_changes_the_capacity_but_not_below_what_is_used() {
    let (cx, fs) = (Context::current(Caller::default()), mount("size=64k").unwrap());
    let new = NewInode::new(Mode::new(FileType::Regular, 0o644), 0, 0);
    let ino = fs.mknod(&cx, Ino::ROOT, Name::new(b"a").unwrap(), &new).unwrap().ino;
    assert_eq!(fs.write(&cx, ino, 0, &[1; 64 << 10]), Err(Errno::ENOSPC));
    fs.remount(&cx, false, &Options::new("size=1M")).unwrap();
    assert_eq!(fs.write(&cx, ino, 0, &[1; 64 << 10]), Ok(()));
    assert!(fs.remount(&cx, false, &Options::new("size=64k")).is_err());
}

#[test]
fn upgrades() {
    let mut rig = Rig::new(&memfs::FILE_SYSTEM);
    rig.upgrades = true;
    rig.test(20);
}

struct Plain<const FORWARDS_ALL: bool>(Box<dyn FileSystem>);

impl<const FORWARDS_ALL: bool> Layer for Plain<FORWARDS_ALL> {
    type Base = Box<dyn FileSystem>;

    const FORWARDS_ALL: bool = FORWARDS_ALL;

    fn wrap(_: &Context, _: &Mount, base: Self::Base) -> Result<Self, Failure> {
        Ok(Plain(base))
    }

    fn base(&self) -> &Self::Base {
        &self.0
    }
}

#[test]
fn a_copy_passes_through_a_layer_only_if_that_says_so() {
    let copy = |fs: &dyn FileSystem| {
        let (cx, mode) = (&Context::current(Caller::default()), Mode::new(FileType::Regular, 0));
        let file = fs.mknod(cx, Ino::ROOT, Name::new(b"f")?, &NewInode::new(mode, 0, 0))?.ino;
        fs.write(cx, file, 0, b"data")?;
        fs.copy_file_range(cx, file, Span::new(1, 3), file, 100)
    };
    assert_eq!(copy(&Layered(Plain::<false>(mount("").unwrap()))), Err(Errno::ENOSYS));
    assert_eq!(copy(&Layered(Plain::<true>(mount("").unwrap()))), Ok(3));
}
