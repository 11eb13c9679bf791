//! Archives that another library has written, whole and damaged. These need no mount.
#![cfg(test)]

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use fastrand::Rng;
use wappa::block::{BlockDevice, Geometry};
use wappa::{Caller, Context, Errno, Failure, FileSystem, Handle, Ino, Mount, Name, Result};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

struct Image(Vec<u8>);

impl BlockDevice for Image {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.0.len() as u64, 512)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        assert!(offset.is_multiple_of(512) && buffer.len().is_multiple_of(512));
        let len = wappa::path::read_from(&self.0, offset, buffer);
        buffer[len..].fill(0);
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<()> {
        Err(Errno::EROFS)
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

fn cx() -> Context<'static> {
    Context::current(Caller::default())
}

fn mount(archive: Vec<u8>) -> Result<Box<dyn FileSystem>, Failure> {
    zipfs::FILE_SYSTEM.init(&cx(), &Mount::new(vec![Arc::new(Image(archive))])?)
}

fn text(rng: &mut Rng, len: usize) -> Vec<u8> {
    let words = ["file ", "system ", "inode\n", "é", "0123456789"];
    std::iter::repeat_with(|| words[rng.usize(..words.len())].bytes()).flatten().take(len).collect()
}

/// Every other entry is stored, and every third has the fields of zip64.
fn archive(files: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (index, (path, data)) in files.iter().enumerate() {
        let method = [CompressionMethod::Deflated, CompressionMethod::Stored][index % 2];
        let options =
            SimpleFileOptions::default().compression_method(method).large_file(index % 3 == 0);
        writer.start_file(path, options).unwrap();
        writer.write_all(data).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// Each file's contents, or the error from reading it, by its path.
fn read_all(fs: &dyn FileSystem, dir: Ino, path: &str) -> BTreeMap<String, Result<Vec<u8>>> {
    let (mut entries, mut files) = (Vec::new(), BTreeMap::new());
    let mut emit = |entry: wappa::DirEntry| {
        entries.push(entry.name.as_bytes().to_vec());
        ControlFlow::Continue(())
    };
    fs.readdir(&cx(), dir, Handle::default(), 0, &mut emit).unwrap();
    for name in entries {
        let attr = fs.lookup(&cx(), dir, Name::new(&name).unwrap()).unwrap();
        let path = format!("{path}/{}", String::from_utf8_lossy(&name));
        if attr.mode.is_dir() {
            files.extend(read_all(fs, attr.ino, &path));
        } else {
            let mut data = vec![0; attr.size.min(8 << 20) as usize];
            files.insert(path, fs.read(&cx(), attr.ino, 0, &mut data).map(|_| data));
        }
    }
    files
}

#[test]
fn large_files_read_right_in_any_order() {
    let mut rng = Rng::with_seed(1);
    let files = ["a", "b"].map(|name| (name, text(&mut rng, (40 << 20) + 5)));
    let fs = mount(archive(&files)).unwrap();
    for _ in 0..150 {
        let (name, data) = &files[rng.usize(..2)];
        let ino = fs.lookup(&cx(), Ino::ROOT, Name::new(name.as_bytes()).unwrap()).unwrap().ino;
        let (offset, mut buffer) = (rng.usize(..data.len()), vec![0; rng.usize(..2 << 20)]);
        let len = fs.read(&cx(), ino, offset as u64, &mut buffer).unwrap();
        assert!(buffer[..len] == data[offset..data.len().min(offset + buffer.len())]);
    }
}

#[test]
fn odd_paths_stay_inside_and_a_prefix_is_skipped() {
    let paths = ["../out", "/abs", "./a//b", "clash", "clash/in", "dir/in", "dir"];
    let archive = archive(&paths.map(|path| (path, path.into())));
    let files = read_all(&*mount([b"#!/bin/sh\n", &archive[..]].concat()).unwrap(), Ino::ROOT, "");
    let kept =
        [("/a/b", "./a//b"), ("/abs", "/abs"), ("/clash/in", "clash/in"), ("/dir/in", "dir/in")];
    assert_eq!(files, kept.map(|(path, data)| (path.into(), Ok(data.into()))).into());
}

#[test]
fn more_entries_than_the_old_format_can_count() {
    let paths: Vec<_> = (0..66_000).map(|index| format!("{}/{index}", index % 7)).collect();
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    paths.iter().for_each(|path| writer.start_file(path, options).unwrap());
    let fs = mount(writer.finish().unwrap().into_inner()).unwrap();
    assert_eq!(read_all(&*fs, Ino::ROOT, "").len(), paths.len());
}

#[test]
fn a_damaged_archive_gives_errors_and_never_wrong_data() {
    let mut rng = Rng::with_seed(2);
    let files = ["a", "b/c", "b/d", "e"].map(|path| (path, text(&mut rng, 150)));
    let (whole, mut refused, mut unreadable) = (archive(&files), 0, 0);
    for _ in 0..20_000 {
        let mut bytes = whole.clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..20) {
                0 => bytes.truncate(at + 1),
                1..5 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
                _ => bytes[at] = rng.u8(..),
            }
        }
        let Ok(fs) = mount(bytes).inspect_err(|_| refused += 1) else { continue };
        for outcome in read_all(&*fs, Ino::ROOT, "").into_values() {
            unreadable += u32::from(outcome.is_err());
            let is_right = |data: &Vec<u8>| data.is_empty() || files.iter().any(|it| it.1 == *data);
            assert!(outcome.iter().all(is_right));
        }
    }
    assert!(refused > 1000 && unreadable > 1000, "{refused} refused, {unreadable} unreadable");
}
