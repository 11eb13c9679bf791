//! Volumes that are damaged, foreign or from the future. Offsets are those of `docs/internals/format.md`.

use std::sync::Arc;

use wappa::block::Geometry;
use wappa::{Errno, crc32c};
use wappa_store::{Schema, Store, Tree};
use wappa_testkit::{Image, SimDisk};

use crate::rig::*;

const SUPERBLOCKS: [u64; 2] = [0, 4 * MIB];

fn filled() -> (Image, Model) {
    let disk = formatted(16 * MIB);
    let store = open(&disk);
    let mut load = Workload::new(Tree::Durable, 7, 1000);
    (0..200).for_each(|_| load.step(&store).unwrap());
    store.settle().unwrap();
    (disk.snapshot(), load.model)
}

fn changed(image: &Image, offsets: &[u64], change: impl Fn(&mut [u8; 512])) -> Arc<SimDisk> {
    let mut image = image.clone();
    for &offset in offsets {
        let mut sector = [0; 512];
        image.read(offset, &mut sector);
        change(&mut sector);
        image.write(offset, &sector);
    }
    SimDisk::holding(image)
}

/// Sets one byte of both superblocks, and keeps their checksums right.
fn with_superblock_byte(image: &Image, offset: usize, value: u8) -> Arc<SimDisk> {
    changed(image, &SUPERBLOCKS, |sector| {
        sector[offset] = value;
        let checksum = crc32c(0, &sector[12..]);
        sector[8..12].copy_from_slice(&checksum.to_le_bytes());
    })
}

fn refusal(disk: &Arc<SimDisk>) -> String {
    let failure = Store::open(&cx(), &mount(disk), &SCHEMA).err().unwrap();
    assert_eq!(disk.counts().writes, 0);
    failure.to_string()
}

#[test]
fn a_flipped_bit_in_any_block_is_harmless_or_reported() {
    let (image, model) = filled();
    let mut noticed = 0;
    for block in 0..400 {
        let disk = changed(&image, &[block * 4096], |sector| sector[100] ^= 1);
        let Ok(store) = open_read_only(&disk) else { continue };
        match contents(&store, Tree::Durable) {
            Ok(found) => assert!(found == model, "block {block}"),
            Err(errno) => {
                assert_eq!(errno, Errno::EUCLEAN);
                assert!(
                    audit(&store).problems[0].starts_with(&format!("block {block} is damaged"))
                );
                noticed += 1;
            }
        }
    }
    assert!(noticed > 20);
}

#[test]
fn either_superblock_restores_the_other() {
    let (image, model) = filled();
    for offset in SUPERBLOCKS {
        let disk = changed(&image, &[offset], |sector| sector[200] ^= 1);
        assert_eq!(audit(&open_read_only(&disk).unwrap()).found, 1);
        assert!(contents(&open(&disk), Tree::Durable).unwrap() == model);
        assert_sound(&open_read_only(&disk).unwrap());
    }
    assert!(refusal(&changed(&image, &SUPERBLOCKS, |sector| sector[200] ^= 1)).contains("both"));
}

#[test]
fn a_leftover_second_superblock_is_not_a_volume() {
    let disk = changed(&filled().0, &[0], |sector| sector.fill(0));
    assert!(refusal(&disk).starts_with("no test file system found"));
}

#[test]
fn other_and_newer_volumes_are_refused_untouched() {
    let (image, _) = filled();
    assert!(
        refusal(&with_superblock_byte(&image, 12, 3)).contains("newer format (store version 3")
    );
    assert!(refusal(&with_superblock_byte(&image, 32, 2)).contains("newer format (test version 2"));
    assert!(refusal(&with_superblock_byte(&image, 64, 1)).contains("newer features (0x1)"));
    let other =
        Store::open(&cx(), &mount(&SimDisk::holding(image.clone())), &Schema::new("other", 1));
    assert!(other.err().unwrap().to_string().starts_with("the volume holds test, not other"));

    let mut first_half = vec![0; 8 << 20];
    image.read(0, &mut first_half);
    let mut truncated = Image::new(Geometry::new(8 * MIB, 512), 0);
    truncated.write(0, &first_half);
    assert!(refusal(&SimDisk::holding(truncated)).contains("truncated to 8388608 of 16777216"));
}

#[test]
fn a_successor_that_could_not_mount_the_volume_does_not_take_it_over() {
    let (disk, mut handover) = (formatted(16 * MIB), wappa::Handover::default());
    open(&disk).hand_over(&mut handover).unwrap();
    let (state, writes) = (handover.finish().unwrap(), disk.counts().writes);
    let take_over =
        |schema| Store::take_over(&mount(&disk), &schema, &wappa::Takeover::new(&state)?);
    assert!(take_over(SCHEMA).is_ok());
    assert!(
        take_over(Schema::new("test", 0)).is_err() && take_over(Schema::new("other", 1)).is_err()
    );
    assert_eq!(disk.counts().writes, writes);
}

#[test]
fn unknown_features_allow_what_their_class_says() {
    let (image, model) = filled();
    let read_only_compatible = with_superblock_byte(&image, 56, 1);
    assert!(refusal(&read_only_compatible).contains("-o ro"));
    let store = open_read_only(&read_only_compatible).unwrap();
    assert!(contents(&store, Tree::Durable).unwrap() == model);

    let compatible = with_superblock_byte(&image, 48, 1);
    drop(open(&compatible));
    let mut kept = [0; 512];
    compatible.snapshot().read(0, &mut kept);
    assert_eq!(kept[48], 1);
}
