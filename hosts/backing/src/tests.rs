//! What a mount does not show: the limits of the directory, and the table of descriptors.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;

use wappa::{Caller, Context, Errno, FileSystem, Ino, Name, OpenFlags, SetAttr};

use super::*;

fn cx() -> Context<'static> {
    Context::current(Caller::default())
}

fn name(text: &str) -> Name<'_> {
    Name::new(text.as_bytes()).unwrap()
}

#[test]
fn a_symbolic_link_leads_nowhere() {
    let top = tempfile::tempdir().unwrap();
    let (inside, secret) = (top.path().join("inside"), top.path().join("secret"));
    fs::create_dir(&inside).unwrap();
    fs::write(&secret, "text").unwrap();
    symlink("..", inside.join("up")).unwrap();
    symlink(&secret, inside.join("file")).unwrap();
    let before = fs::metadata(&secret).unwrap();

    let dir = serve(open(&inside).unwrap(), None).unwrap();
    let [up, file] = ["up", "file"].map(|it| dir.lookup(&cx(), Ino::ROOT, name(it)).unwrap().ino);
    assert_eq!(dir.lookup(&cx(), up, name("secret")), Err(Errno::ENOTDIR));
    assert_eq!(dir.read(&cx(), file, 0, &mut [0; 4]), Err(Errno::ELOOP));
    assert_eq!(dir.write(&cx(), file, 0, b"else"), Err(Errno::ELOOP));
    let (mut chmod, mut touch) = (SetAttr::default(), SetAttr::default());
    (chmod.permissions, touch.mtime) = (Some(0), Some(wappa::Timestamp(0)));
    let _ = [chmod, touch].map(|changes| dir.setattr(&cx(), file, &changes));
    let after = fs::metadata(&secret).unwrap();
    assert_eq!(after.permissions(), before.permissions());
    assert_eq!(after.modified().unwrap(), before.modified().unwrap());
}

#[test]
fn there_can_be_more_inodes_than_descriptors() {
    let top = tempfile::tempdir().unwrap();
    let dir = serve(open(top.path()).unwrap(), None).unwrap();
    let count = 20_000;
    let find = |index: u64| {
        fs::File::create(top.path().join(index.to_string())).unwrap().set_len(index).unwrap();
        dir.lookup(&cx(), Ino::ROOT, name(&index.to_string())).unwrap().ino
    };
    let inodes: Vec<_> = (0..count).map(find).collect();
    assert!(fs::read_dir("/proc/self/fd").unwrap().count() < 17_000);
    // Someone else replaces a file whose descriptor is gone.
    fs::rename(top.path().join("1"), top.path().join("0")).unwrap();
    let sizes = inodes.iter().map(|&ino| dir.getattr(&cx(), ino).map(|attr| attr.size));
    assert!(sizes.eq([Err(Errno::ESTALE); 2].into_iter().chain((2..count).map(Ok))));
}

#[test]
fn an_open_file_with_no_name_outlives_its_server() {
    let (top, store) = (tempfile::tempdir().unwrap(), FileStore::start().unwrap());
    let start = || {
        let client = StoreClient::new(store.as_fd().try_clone_to_owned().unwrap().into(), 0);
        serve(open(top.path()).unwrap(), Some(client)).unwrap()
    };
    fs::write(top.path().join("file"), "text").unwrap();
    let first = start();
    let ino = first.lookup(&cx(), Ino::ROOT, name("file")).unwrap().ino;
    first.open(&cx(), ino, OpenFlags::READ).unwrap();
    first.unlink(&cx(), Ino::ROOT, name("file")).unwrap();
    drop(first);

    let (second, mut text) = (start(), [0; 4]);
    assert_eq!((second.read(&cx(), ino, 0, &mut text), &text), (Ok(4), b"text"));
    second.forget(&cx(), ino);
    assert_eq!(start().getattr(&cx(), ino), Err(Errno::ESTALE));
}
