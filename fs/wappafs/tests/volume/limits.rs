//! The stated limits, and what only happens on large or old volumes.

use std::ops::ControlFlow::Continue;

use wappa::{Errno, FileSystem, FileType, Handle, Ino, SetAttr, SyncLevel, XattrMode};
use wappa_store::Key;
use wappa_testkit::SimDisk;

use crate::rig::*;

fn make(fs: &dyn FileSystem, text: &str) -> Ino {
    fs.mknod(&CX, Ino::ROOT, name(text), &new(FileType::Regular)).unwrap().ino
}

fn counter(fs: &dyn FileSystem, wanted: &str) -> u64 {
    let mut found = None;
    fs.counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
    found.unwrap()
}

/// Ten million entries in `make soak`.
#[test]
fn a_huge_directory_stays_within_the_cache_and_32_bit_positions() {
    let count = 200_000 * soak();
    let disk = formatted(16 << 40);
    let mut host = host(&disk, false);
    host.cache_bytes = (4 << 20) * soak().min(16);
    let fs = wappafs::FILE_SYSTEM.init(&CX, &host).unwrap();
    let empty = fs.statfs(&CX).unwrap();
    for number in 0..count {
        make(&*fs, &number.to_string());
    }
    assert!(counter(&*fs, "cached_nodes") * 4096 <= host.cache_bytes * 17 / 16);

    let mut listed = Vec::new();
    let mut note = |entry: wappa::DirEntry| {
        assert!(entry.next < (1 << 31) - 2 && entry.ino.0 < 1 << 32);
        listed.push((
            str::from_utf8(entry.name.as_bytes()).unwrap().parse::<u64>().unwrap(),
            entry.ino,
        ));
        Continue(())
    };
    fs.readdir(&CX, Ino::ROOT, Handle::default(), 0, &mut note).unwrap();
    listed.sort_unstable();
    assert!(listed.iter().map(|(number, _)| *number).eq(0..count));
    for (number, ino) in listed {
        fs.unlink(&CX, Ino::ROOT, name(&number.to_string())).unwrap();
        fs.forget(&CX, ino);
    }
    fs.destroy(&CX).unwrap();
    assert!(fs.statfs(&CX).unwrap().blocks_free + 4 >= empty.blocks_free);
    assert_clean(&disk);
}

#[test]
fn recovery_does_the_same_work_on_a_volume_of_any_size() {
    let work = |bytes| {
        let disk = formatted(bytes);
        let fs = mount(&disk, false).unwrap();
        for number in 0..2000 {
            fs.write(&CX, make(&*fs, &number.to_string()), 0, b"data").unwrap();
        }
        fs.sync(&CX, SyncLevel::Durable).unwrap();
        let disk = SimDisk::holding(disk.power_cut(0));
        mount(&disk, false).unwrap().lookup(&CX, Ino::ROOT, name("1999")).unwrap();
        disk.counts().read_bytes + disk.counts().written_bytes
    };
    let [small, huge] = [4 << 30, 32 << 40].map(work);
    assert!(small.abs_diff(huge) <= small / 50, "{small} and {huge} bytes");
}

#[test]
fn a_file_reaches_to_one_exbibyte() {
    let disk = formatted(16 << 20);
    let fs = mount(&disk, false).unwrap();
    let (ino, last) = (make(&*fs, "far"), (1 << 60) - 1);
    fs.write(&CX, ino, last, b"!").unwrap();
    assert_eq!(fs.write(&CX, ino, last + 1, b"!"), Err(Errno::EFBIG));
    fs.destroy(&CX).unwrap();
    let mut end = [9; 4];
    assert_eq!(mount(&disk, true).unwrap().read(&CX, ino, last - 1, &mut end), Ok(2));
    assert_eq!(end[..2], *b"\0!");
    assert_clean(&disk);
}

#[test]
fn inode_numbers_start_over_at_32_bits_and_skip_those_in_use() {
    let hint = ((1_u64 << 32) - 3).to_le_bytes().to_vec();
    let disk = with_items(&sample(300, false), |items| drop(items.insert(Key::MIN, hint)));
    let fs = mount(&disk, false).unwrap();
    let numbers: Vec<_> = (0..1000).map(|number| make(&*fs, &number.to_string()).0).collect();
    assert_eq!(numbers[2], u32::MAX.into());
    assert!(numbers[3..].iter().all(|&number| number < 5000));
    fs.destroy(&CX).unwrap();
    assert_clean(&disk);
}

#[test]
fn an_inode_has_no_more_attributes_than_can_be_listed() {
    let fs = mount(&formatted(16 << 20), false).unwrap();
    let set = |number: u32| {
        fs.setxattr(
            &CX,
            Ino::ROOT,
            format!("user.{number:0250}").as_bytes(),
            b"",
            XattrMode::Create,
        )
    };
    (0..255).for_each(|number| set(number).unwrap());
    assert_eq!(set(255), Err(Errno::ENOSPC));
    assert_eq!(fs.listxattr(&CX, Ino::ROOT).unwrap().len(), 255 * 256);
}

#[test]
fn a_long_truncation_or_deletion_that_is_cut_short_is_finished_by_the_next_mount() {
    for deletes in [false, true] {
        let disk = formatted(16 << 20);
        let mut host = host(&disk, false);
        host.cache_bytes = 0;
        let fs = wappa::streamed(wappafs::FILE_SYSTEM.init(&CX, &host).unwrap(), &host).unwrap();
        let ino = make(&*fs, "comb");
        let empty = fs.statfs(&CX).unwrap().blocks_free;
        (0..3000).for_each(|tooth| fs.write(&CX, ino, tooth * 8192, b"x").unwrap());
        fs.sync(&CX, SyncLevel::Settled).unwrap();
        // Each node is now read only when the work gets to it, so a failing read stops that halfway.
        fs.shrink(u64::MAX);
        disk.fail(wappa_testkit::Io::Read, if deletes { 15 } else { 45 });
        if deletes {
            fs.unlink(&CX, Ino::ROOT, name("comb")).unwrap();
            fs.forget(&CX, ino);
        } else {
            let mut changes = SetAttr::default();
            changes.size = Some(0);
            assert_eq!(fs.setattr(&CX, ino, &changes).map(|attr| attr.size), Ok(0));
        }
        fs.sync(&CX, SyncLevel::Durable).unwrap();
        let left = empty - fs.statfs(&CX).unwrap().blocks_free;
        assert!((500..2500).contains(&left), "{left} blocks");

        let disk = SimDisk::holding(disk.power_cut(0));
        assert_clean(&disk);
        let fs = mount(&disk, false).unwrap();
        assert_eq!(fs.statfs(&CX).unwrap().blocks_free, empty);
        fs.destroy(&CX).unwrap();
        assert_clean(&disk);
    }
}
