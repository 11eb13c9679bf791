//! Checksums of file data, inline files, and the conversion that brings both.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use wappa::block::BlockDevice;
use wappa::{
    Errno, Extent, Fallocate, FileSystem, FileType, Format, Ino, Scrubbed, Span, SyncLevel, Tune,
};
use wappa_testkit::{Io, Recording, SimDisk};

use crate::rig::*;

const SIZES: [usize; 6] = [300, 1000, 4096, 5000, 70_000, 300_000];

fn contents(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn make(fs: &dyn FileSystem, text: &str, bytes: &[u8]) -> Ino {
    let ino = fs.mknod(&CX, Ino::ROOT, name(text), &new(FileType::Regular)).unwrap().ino;
    fs.write(&CX, ino, 0, bytes).unwrap();
    ino
}

fn read(fs: &dyn FileSystem, ino: Ino, offset: u64, len: usize) -> Result<Vec<u8>, Errno> {
    let mut bytes = vec![0; len];
    let len = fs.read(&CX, ino, offset, &mut bytes)?;
    Ok(bytes[..len].to_vec())
}

/// Where a byte of a file lies on the disk, unless it is inline.
fn address(fs: &dyn FileSystem, ino: Ino, offset: u64) -> Option<u64> {
    let mapping = fs.map(&CX, ino, Span::new(offset, 1)).unwrap();
    let Extent::Written(start) = mapping.extent else { return None };
    Some(start + offset - mapping.span.offset)
}

fn flip(disk: &SimDisk, address: u64, bit: u8) {
    let mut sector = [0; 512];
    disk.read(address / 512 * 512, &mut sector).unwrap();
    sector[address as usize % 512] ^= 1 << bit;
    disk.write(address / 512 * 512, &sector).unwrap();
}

fn scrub(fs: &dyn FileSystem) -> Scrubbed {
    let mut all = fs.scrub(&CX, 0).unwrap();
    while let Some(position) = all.next {
        all.add(fs.scrub(&CX, position).unwrap());
    }
    all
}

fn of_the_first_format() -> Arc<SimDisk> {
    let (disk, mut how) = (SimDisk::new(32 << 20), Format::default());
    how.version = Some(1);
    wappafs::FILE_SYSTEM.format(&CX, &host(&disk, false), &how).unwrap();
    disk
}

fn upgrade(fs: &dyn FileSystem) -> bool {
    let mut how = Tune::default();
    how.upgrade_format = true;
    fs.tune(&CX, &how).unwrap()
}

/// `make soak` tries 25,000 images.
#[test]
fn a_read_fails_exactly_where_data_is_damaged() {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    let files = SIZES.map(|len| (make(&*fs, &len.to_string(), &contents(len)), contents(len)));
    fs.write(&CX, files[5].0, 8192, &files[5].1[8192..20_000]).unwrap();
    fs.destroy(&CX).unwrap();
    for seed in 0..500 * soak() {
        let (mut rng, disk) = (Rng::with_seed(seed), SimDisk::holding(disk.snapshot()));
        let (fs, mut damaged) = (mount(&disk, rng.bool()).unwrap(), BTreeSet::new());
        for _ in 0..rng.u8(1..5) {
            let (ino, bytes) = &files[rng.usize(1..files.len())];
            let offset = rng.u64(..bytes.len() as u64);
            if damaged.insert((*ino, offset / 4096)) {
                flip(&disk, address(&*fs, *ino, offset).unwrap(), rng.u8(..8));
            }
        }
        for (ino, bytes) in &files {
            let mut start = 0;
            while start < bytes.len() {
                let end = bytes.len().min(start + rng.usize(1..20_000));
                let blocks = (*ino, start as u64 / 4096)..=(*ino, (end as u64 - 1) / 4096);
                let is_sound = damaged.range(blocks).next().is_none();
                let expected =
                    if is_sound { Ok(bytes[start..end].to_vec()) } else { Err(Errno::EIO) };
                assert!(read(&*fs, *ino, start as u64, end - start) == expected, "seed {seed}");
                start = end;
            }
        }
        let blocks = |&(ino, span): &(Ino, Span)| {
            (span.offset / 4096..span.end() / 4096).map(move |block| (ino, block))
        };
        assert_eq!(scrub(&*fs).damaged.iter().flat_map(blocks).collect::<BTreeSet<_>>(), damaged);
    }
}

#[test]
fn a_damaged_file_is_named_and_can_be_overwritten_deleted_or_accepted() {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    let files = ["a", "b", "c"].map(|text| make(&*fs, text, &contents(20_000)));
    files.iter().for_each(|&ino| flip(&disk, address(&*fs, ino, 5000).unwrap(), 0));
    assert_eq!(fs.write(&CX, files[0], 4100, b"part"), Err(Errno::EIO));
    fs.write(&CX, files[0], 4096, &[7; 4096]).unwrap();
    assert_eq!(read(&*fs, files[0], 4096, 4096), Ok(vec![7; 4096]));
    fs.unlink(&CX, Ino::ROOT, name("b")).unwrap();
    fs.destroy(&CX).unwrap();

    let problem = format!(r#""/c" (inode {}) is damaged in bytes 4096 to 8191"#, files[2].0);
    assert_eq!(fsck(&disk, false).unwrap().problems, [problem]);
    assert!(fsck(&disk, true).unwrap().is_clean());
    assert_eq!(
        read(&*mount(&disk, true).unwrap(), files[2], 5000, 1),
        Ok(vec![contents(20_000)[5000] ^ 1])
    );
}

#[test]
fn an_append_and_a_repeated_overwrite_take_one_flush() {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    let (ino, mut size) = (make(&*fs, "log", b"x"), 1);
    let flushes = |offset, len| {
        let before = disk.counts().flushes;
        fs.write(&CX, ino, offset, &contents(len))
            .and_then(|()| fs.fsync(&CX, ino, false))
            .unwrap();
        disk.counts().flushes - before
    };
    for len in [100, 3995, 4096, 10, 700, 9000, 100_000] {
        assert_eq!(flushes(size, len), 1, "appending {len} bytes");
        size += len as u64;
    }
    assert_eq!(flushes(4096, 4096), 2, "the first overwrite commits an intent");
    assert_eq!([flushes(4096, 4096), flushes(0, 8192)], [1, 1]);
}

#[test]
fn damage_is_noticed_again_after_a_power_cut_in_an_overwrite() {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    let ino = make(&*fs, "a", &contents(20_000));
    fs.write(&CX, ino, 4096, &[7; 4096]).unwrap();
    let disk = SimDisk::holding(disk.power_cut(Recording::LOSE_NOTHING));

    let fs = mount(&disk, true).unwrap();
    assert_eq!(read(&*fs, ino, 4096, 4096), Ok(vec![7; 4096]));
    assert_eq!(scrub(&*fs).unchecked_bytes, 4096);
    let fs = mount(&disk, false).unwrap();
    flip(&disk, address(&*fs, ino, 5000).unwrap(), 0);
    assert_eq!(read(&*fs, ino, 4096, 4096), Err(Errno::EIO));
}

#[test]
fn an_overwrite_that_the_device_fails_leaves_the_volume_writable() {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    let mut bytes = contents(20_000);
    let ino = make(&*fs, "a", &bytes);
    fs.fsync(&CX, ino, false).unwrap();
    let unsynced = make(&*fs, "b", b"in the refused commit");

    disk.fail_from(Io::Write, 0);
    for offset in [0, 4096] {
        assert_eq!(fs.write(&CX, ino, offset, &[7; 4096]), Err(Errno::EIO));
    }
    disk.heal();
    bytes[8192..12288].fill(9);
    fs.write(&CX, ino, 8192, &[9; 4096]).and_then(|()| fs.fsync(&CX, ino, false)).unwrap();

    let fs = mount(&SimDisk::holding(disk.power_cut(Recording::LOSE_NOTHING)), false).unwrap();
    assert_eq!(read(&*fs, ino, 0, 20_000), Ok(bytes));
    assert_eq!(read(&*fs, unsynced, 0, 100).unwrap(), b"in the refused commit");
}

#[test]
fn a_small_file_takes_one_transaction_and_no_block() {
    let disk = formatted(32 << 20);
    let fs = mount(&disk, false).unwrap();
    let ino = fs.mknod(&CX, Ino::ROOT, name("a"), &new(FileType::Regular)).unwrap().ino;
    let transactions = || {
        let mut count = 0;
        fs.counters(&mut |name, value| count += if name == "transactions" { value } else { 0 });
        count
    };
    let (before, writes) = (transactions(), disk.counts().writes);
    fs.write(&CX, ino, 0, &contents(500)).unwrap();
    assert_eq!((transactions() - before, disk.counts().writes), (1, writes));
    assert_eq!(fs.getattr(&CX, ino).unwrap().allocated, 512);
    assert_eq!(read(&*fs, ino, 0, 4096), Ok(contents(500)));
}

#[test]
fn a_volume_keeps_the_first_format_until_it_is_converted() {
    let disk = of_the_first_format();
    let version = |disk: &SimDisk| [12, 32].map(|at| block(&disk.snapshot(), 0)[at]);
    let fs = mount(&disk, false).unwrap();
    let files = SIZES.map(|len| make(&*fs, &len.to_string(), &contents(len)));
    fs.write(&CX, files[4], 100, &contents(70_000)[100..9000]).unwrap();
    let unchecked = scrub(&*fs);
    assert_eq!(unchecked.unchecked_bytes, unchecked.bytes);
    fs.sync(&CX, SyncLevel::Durable).unwrap();
    assert_eq!(version(&disk), [1, 1]);
    let expected = listing(&disk);

    disk.record();
    assert!(upgrade(&*fs) && !upgrade(&*fs));
    assert_eq!(scrub(&*fs).unchecked_bytes, 0);
    fs.destroy(&CX).unwrap();
    assert_eq!(version(&disk), [2, 2]);
    let recording = disk.recording();
    for (events, seed) in
        (0..=recording.events().len()).flat_map(|it| (0..6).map(move |seed| (it, seed)))
    {
        let cut = SimDisk::holding(recording.power_cut(events, seed));
        assert_clean(&cut);
        assert!(listing(&cut) == expected, "a cut after {events} events");
    }
    let fs = mount(&disk, true).unwrap();
    flip(&disk, address(&*fs, files[0], 7).unwrap(), 0);
    assert_eq!(read(&*fs, files[0], 0, 1), Err(Errno::EIO));
}

#[test]
fn a_host_that_cannot_keep_checksums_serves_only_the_first_format() {
    let old_host = |disk| {
        let mut host = host(disk, false);
        host.checksums = false;
        wappafs::FILE_SYSTEM.init(&CX, &host)
    };
    let (new, old) = (formatted(16 << 20), of_the_first_format());
    assert!(old_host(&new).err().unwrap().to_string().contains("wappa.ko"));
    let mut how = Tune::default();
    how.upgrade_format = true;
    assert_eq!(old_host(&old).unwrap().tune(&CX, &how), Err(Errno::EPROTO));
}

#[test]
fn zeroing_preallocated_space_on_a_full_volume_spares_inline_data() {
    let disk = formatted(16 << 20);
    let (fs, how) = (mount(&disk, false).unwrap(), Fallocate::Allocate { keep_size: false });
    let (ino, filler, mut end) = (make(&*fs, "a", &contents(100)), make(&*fs, "filler", b""), 0);
    fs.fallocate(&CX, ino, Span::new(0, 1 << 20), how).unwrap();
    for len in [1 << 18, 1 << 12] {
        while fs.fallocate(&CX, filler, Span::new(end, len), how).is_ok() {
            end += len;
        }
    }
    fs.write(&CX, ino, 5 * 4096, b"data").unwrap();
    assert!(address(&*fs, ino, 4096).is_some(), "nothing was zeroed");
    assert_eq!(read(&*fs, ino, 0, 100), Ok(contents(100)));
    fs.destroy(&CX).unwrap();
    assert_clean(&disk);
}
