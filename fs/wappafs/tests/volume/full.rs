//! Full volumes: what was preallocated, or is called available, can be written in any order.

use fastrand::Rng;
use wappa::block::BlockDevice;
use wappa::{
    Attr, Completion, Errno, Extent, Fallocate, FileSystem, FileType, Ino, Layer, Layered, Rename,
    SetAttr, Span, Streamed, Transform,
};
use wappa_testkit::SimDisk;

use crate::rig::*;

const BLOCK: u64 = 4096;
const DISK_BYTES: u64 = 256 << 20;
/// Splitting this into single blocks takes more nodes than the volume holds back.
const BLOCKS: u64 = 56_000;

fn make(fs: &dyn FileSystem, text: &str) -> Ino {
    fs.mknod(&CX, Ino::ROOT, name(text), &new(FileType::Regular)).unwrap().ino
}

fn data(block: u64) -> Vec<u8> {
    (block + 1).to_le_bytes().repeat(BLOCK as usize / 8)
}

/// Preallocates a file on blocks that hold stale bytes here and there.
fn preallocate(fs: &dyn FileSystem, disk: &SimDisk, blocks: u64, keep_size: bool) -> Ino {
    let ino = make(fs, "a");
    fs.fallocate(&CX, ino, Span::new(0, blocks * BLOCK), Fallocate::Allocate { keep_size })
        .unwrap();
    for offset in (0..blocks).step_by(7).map(|block| block * BLOCK) {
        let extent = fs.map(&CX, ino, Span::new(offset, 1)).unwrap().extent;
        let Extent::Unwritten(address) = extent else { panic!("{extent:?}") };
        disk.write(address, &[0xee; 512]).unwrap();
    }
    ino
}

/// Takes all but `spare` blocks.
fn fill(fs: &dyn FileSystem, spare: u64) {
    let (ino, how) = (make(fs, "filler"), Fallocate::Allocate { keep_size: false });
    let mut end = 0;
    for len in [1024 * BLOCK, 32 * BLOCK, BLOCK] {
        while fs.fallocate(&CX, ino, Span::new(end, len), how).is_ok() {
            end += len;
        }
    }
    if spare > 0 {
        fs.fallocate(&CX, ino, Span::new(0, spare * BLOCK), Fallocate::Punch).unwrap();
    }
}

/// Every other block, in a seeded order.
fn scattered(blocks: u64) -> Vec<u64> {
    let mut order: Vec<u64> = (0..blocks).step_by(2).collect();
    Rng::with_seed(1).shuffle(&mut order);
    order
}

fn assert_even_blocks_are_written(fs: &dyn FileSystem, ino: Ino, blocks: u64) {
    let mut found = vec![0; BLOCK as usize];
    for block in 0..blocks - 1 {
        assert_eq!(fs.read(&CX, ino, block * BLOCK, &mut found), Ok(found.len()));
        let expected = if block % 2 == 0 { data(block) } else { vec![0; found.len()] };
        assert!(found == expected, "block {block} is wrong");
    }
}

fn assert_can_be_kept_up(fs: &dyn FileSystem, ino: Ino) {
    let mut changes = SetAttr::default();
    changes.permissions = Some(0o600);
    fs.setattr(&CX, ino, &changes).unwrap();
    fs.rename(&CX, &Rename::new(Ino::ROOT, name("a"), Ino::ROOT, name("longer"))).unwrap();
}

fn assert_survives(fs: &dyn FileSystem, disk: &SimDisk, ino: Ino) {
    assert_can_be_kept_up(fs, ino);
    fs.fsync(&CX, ino, false).unwrap();
    let disk = SimDisk::holding(disk.power_cut(0));
    assert_clean(&disk);
    assert_even_blocks_are_written(&*mount(&disk, false).unwrap(), ino, BLOCKS);
}

#[test]
fn preallocated_space_takes_writes_in_any_order() {
    for (keep_size, spare) in [(false, 0), (true, 40)] {
        let disk = formatted(DISK_BYTES);
        let fs = &*mount(&disk, false).unwrap();
        let ino = preallocate(fs, &disk, BLOCKS, keep_size);
        fill(fs, spare);
        for block in scattered(BLOCKS) {
            fs.write(&CX, ino, block * BLOCK, &data(block)).unwrap();
        }
        assert_survives(fs, &disk, ino);
    }
}

#[test]
fn zeroing_spares_the_writes_in_flight() {
    let disk = formatted(DISK_BYTES);
    let fs = &*wappafs::FILE_SYSTEM.init(&CX, &host(&disk, false)).unwrap();
    let ino = preallocate(fs, &disk, BLOCKS, false);
    fill(fs, 200);
    let (mut in_flight, mut rng) = (Vec::new(), Rng::with_seed(2));
    let complete = |span: Span| fs.written(&CX, ino, &Completion::new(span, span.end())).unwrap();
    for block in scattered(BLOCKS) {
        let span = Span::new(block * BLOCK, BLOCK);
        fs.reserve(&CX, ino, span).unwrap();
        let mapping = fs.allocate(&CX, ino, span).unwrap();
        let (Extent::Written(address) | Extent::Unwritten(address)) = mapping.extent else {
            panic!("{mapping:?}")
        };
        disk.write(address + span.offset - mapping.span.offset, &data(block)).unwrap();
        in_flight.extend(matches!(mapping.extent, Extent::Unwritten(_)).then_some(span));
        if in_flight.len() > 500 {
            complete(in_flight.swap_remove(rng.usize(..in_flight.len())));
        }
    }
    in_flight.into_iter().for_each(complete);
    assert_survives(fs, &disk, ino);
}

struct Invert;

impl Transform for Invert {
    fn encode(&self, _: &Attr, offset: u64, sectors: &mut [u8]) {
        sectors.iter_mut().zip(offset..).for_each(|(byte, at)| *byte ^= !(at / BLOCK) as u8);
    }

    fn decode(&self, file: &Attr, offset: u64, sectors: &mut [u8]) {
        self.encode(file, offset, sectors);
    }
}

#[test]
fn zeroed_blocks_read_as_zeros_through_a_transform() {
    let disk = formatted(16 << 20);
    let host = host(&disk, false);
    let mut layer =
        Streamed::wrap(&CX, &host, wappafs::WappaFs::init(&CX, &host).unwrap()).unwrap();
    layer.transform_with(Invert).unwrap();
    let fs = &Layered(layer);
    let ino = preallocate(fs, &disk, 100, false);
    fill(fs, 0);
    for block in scattered(100) {
        fs.write(&CX, ino, block * BLOCK, &data(block)).unwrap();
    }
    assert_eq!(fs.seek(&CX, ino, 0, wappa::Seek::Hole), Ok(100 * BLOCK), "nothing was zeroed");
    assert_even_blocks_are_written(fs, ino, 100);
}

#[test]
fn all_that_is_available_can_be_written_as_single_blocks() {
    let fs = mount(&formatted(64 << 20), false).unwrap();
    let ino = make(&*fs, "a");
    let available = fs.statfs(&CX).unwrap().blocks_available;
    for block in (0..available).map(|index| 2 * index).rev() {
        fs.write(&CX, ino, block * BLOCK, &data(block)).unwrap();
    }
    assert!(fs.statfs(&CX).unwrap().blocks_available < available / 32);
}

#[test]
fn zeroing_ranges_cannot_use_up_the_room_for_upkeep() {
    let disk = formatted(DISK_BYTES);
    let fs = &*wappafs::FILE_SYSTEM.init(&CX, &host(&disk, false)).unwrap();
    let (ino, mut rest) = (make(fs, "a"), Span::new(0, BLOCKS * BLOCK));
    while rest.len > 0 {
        let span = fs.allocate(&CX, ino, rest).unwrap().span;
        fs.written(&CX, ino, &Completion::new(span, span.end())).unwrap();
        rest = Span::new(span.end(), rest.end() - span.end());
    }
    fill(fs, 0);
    let how = Fallocate::Zero { keep_size: true };
    let zero = |block| fs.fallocate(&CX, ino, Span::new(block * BLOCK, BLOCK), how);
    assert_eq!(scattered(BLOCKS).into_iter().try_for_each(zero), Err(Errno::ENOSPC));
    let (mut changes, span) = (SetAttr::default(), Span::new(scattered(BLOCKS)[0] * BLOCK, BLOCK));
    changes.permissions = Some(0o600);
    fs.setattr(&CX, ino, &changes).unwrap();
    fs.allocate(&CX, ino, span).unwrap();
    fs.written(&CX, ino, &Completion::new(span, span.end())).unwrap();
}
