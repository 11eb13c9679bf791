//! Each sort of damage is found, and a repair keeps all that the damage did not touch.

use std::sync::Arc;

use wappa::{Check, Errno};
use wappa_store::Key;
use wappa_testkit::{Image, SimDisk};

use crate::rig::*;

const ROOT_BLOCK: usize = 168;

fn wiped(image: &Image, blocks: &[u64]) -> Arc<SimDisk> {
    let mut image = image.clone();
    blocks.iter().for_each(|block| image.write(block * 4096, &[0; 4096]));
    SimDisk::holding(image)
}

/// The block of a branch's child. Values are packed from the end.
fn child(image: &Image, branch: u64, index: usize) -> u64 {
    word(&block(image, branch), 4096 - 16 * (index + 1))
}

/// Checks that `flaw` is reported and that nothing is written for it, then repairs.
#[track_caller]
fn repaired(disk: &Arc<SimDisk>, flaw: &str) -> Listing {
    let writes = disk.counts().writes;
    let found =
        fsck(disk, false).map_or_else(|failure| failure.to_string(), |it| it.problems.join("\n"));
    assert!(found.contains(flaw), "{found}");
    assert_eq!(disk.counts().writes, writes);
    let report = fsck(disk, true).unwrap();
    assert!(report.is_clean() && report.repaired > 0, "{report:#?}");
    assert_clean(disk);
    listing(disk)
}

fn entry_key(items: &Items, dir: u64, name: &str) -> Key {
    let is_it = |key: &Key, value: &[u8]| {
        (key.object(), key.kind()) == (dir, ENTRY) && value[8..] == *name.as_bytes()
    };
    *items.iter().find(|(key, value)| is_it(key, value)).unwrap().0
}

#[test]
fn a_clean_volume_is_not_written_to() {
    let disk = SimDisk::holding(sample(10, true));
    assert_eq!(fsck(&disk, true).unwrap().repaired, 0);
    assert_eq!(disk.counts().writes, 0);
}

#[test]
fn losing_the_superblock_the_space_map_or_a_branch_loses_no_file() {
    let image = sample(1500, true);
    let whole = listing(&SimDisk::holding(image.clone()));
    let superblock = block(&image, 0);
    assert_eq!(superblock[180], 2, "the root has branches below it");
    let root = word(&superblock, ROOT_BLOCK);
    let cases: [(&[u64], &str); 5] = [
        (&[0], "try `wappa fsck --repair`"),
        (&[2, 3], "space map"),
        (&[6, 7], "space map"),
        (&[root], "checksum is wrong"),
        (&[child(&image, root, 0)], "checksum is wrong"),
    ];
    for (blocks, flaw) in cases {
        assert!(repaired(&wiped(&image, blocks), flaw) == whole, "{blocks:?}");
    }
}

#[test]
fn an_interrupted_repair_ends_as_an_undisturbed_one() {
    let image = sample(100, true);
    let root = word(&block(&image, 0), ROOT_BLOCK);
    let has_names = |&leaf: &u64| block(&image, leaf).windows(3).any(|bytes| bytes == b"f42");
    let leaf = (0..).map(|index| child(&image, root, index)).find(has_names).unwrap();
    let disk = wiped(&image, &[root, leaf]);
    disk.record();
    assert!(fsck(&disk, true).unwrap().is_clean());
    let (expected, recording) = (listing(&disk), disk.recording());
    assert!(expected.contains_key("/lost+found"));
    for position in 0..recording.events().len() {
        let cut = SimDisk::holding(recording.power_cut(position, position as u64));
        assert!(fsck(&cut, true).unwrap().is_clean());
        assert!(listing(&cut) == expected, "cut after {position} events");
    }
}

#[test]
fn a_repair_that_runs_out_of_memory_gives_nothing_up() {
    let image = sample(100, true);
    let whole = listing(&SimDisk::holding(image.clone()));
    let mut how = Check::default();
    how.repair = true;
    for nth in 1.. {
        let disk = wiped(&image, &[0]);
        let mount = host(&disk, false);
        mount.pages.fail_reservation(nth);
        let outcome = wappafs::FILE_SYSTEM.check(&CX, &mount, &how);
        if mount.pages.fail_reservation(0) > 0 {
            return assert!(nth > 1 && outcome.unwrap().is_clean());
        }
        assert!(fsck(&disk, true).unwrap().is_clean());
        assert!(listing(&disk) == whole, "reservation {nth} failed");
    }
}

#[test]
fn a_damaged_commit_with_successors_is_not_taken_for_the_end_of_the_log() {
    let image = sample(10, true);
    // The first commit has two blocks.
    let disk = wiped(&image, &[1025 + word(&block(&image, 0), 200) % 256 + 2]);
    assert_eq!(mount(&disk, false).err().unwrap().errno(), Errno::EUCLEAN);
    let found = repaired(&disk, "a commit in the log is lost");
    assert!(found.contains_key("/d3/f0") && !found.contains_key("/d3/f1"));
}

#[test]
fn what_loses_its_name_goes_to_lost_and_found() {
    let image = sample(10, false);
    let (whole, dir) = (listing(&SimDisk::holding(image.clone())), ino_of(&image, "d1"));
    let disk = with_items(&image, |items| drop(items.remove(&entry_key(items, 1, "d1"))));
    let found = repaired(&disk, "has no name");
    assert_eq!(found[&format!("/lost+found/#{dir}/f4")], whole["/d1/f4"]);
    assert_eq!(found.len(), whole.len() + 1);
}

#[test]
fn a_loop_of_directories_is_opened() {
    let image = sample(10, false);
    let (outer, inner) = (ino_of(&image, "d1"), ino_of(&image, "d1/sub"));
    let disk = with_items(&image, |items| {
        let key = entry_key(items, 1, "d1");
        let entry = items.remove(&key).unwrap();
        items.insert(Key::new(inner, ENTRY, key.index()), entry);
        items.get_mut(&Key::new(outer, INODE, 0)).unwrap()[40..48]
            .copy_from_slice(&inner.to_le_bytes());
    });
    assert!(
        repaired(&disk, "loop")
            .keys()
            .any(|path| path.starts_with("/lost+found/") && path.ends_with("/f9"))
    );
}

#[test]
fn a_file_that_loses_its_inode_keeps_its_name_and_data() {
    let image = sample(10, false);
    // The first is inline.
    for (path, offset, data) in [("d2/f3", 0, b"2 3"), ("d2/f4", 5000, b"2 4")] {
        let key = Key::new(ino_of(&image, path), INODE, 0);
        let found = repaired(&with_items(&image, |items| drop(items.remove(&key))), "is missing");
        assert!(found[&format!("/{path}")].1[offset..].starts_with(data));
    }
}

#[test]
fn wrong_counts_are_corrected() {
    let image = sample(10, false);
    let whole = listing(&SimDisk::holding(image.clone()));
    let cases = [
        ("d0/pipe", 4, "its links"),
        ("d0", 4, "its links"),
        ("d0/f0", 32, "its items"),
        ("d0", 2, "its items"),
        ("d0/sub", 40, "its parent"),
    ];
    for (path, offset, flaw) in cases {
        let key = Key::new(ino_of(&image, path), INODE, 0);
        let disk = with_items(&image, |items| items.get_mut(&key).unwrap()[offset] += 1);
        assert!(repaired(&disk, flaw) == whole, "{path} at {offset}");
    }
}

#[test]
fn two_files_that_have_one_block_come_to_share_it() {
    let image = sample(10, false);
    let [first, second] = ["d0/f1", "d0/f4"].map(|path| Key::new(ino_of(&image, path), EXTENT, 1));
    let disk = with_items(&image, |items| drop(items.insert(second, items[&first].clone())));
    let found = repaired(&disk, "shares some of 1 blocks");
    assert_eq!(["/d0/f1", "/d0/f4"].map(|path| &found[path].1[5000..]), [b"0 1"; 2]);
}
