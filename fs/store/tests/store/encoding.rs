//! What one release leaves for the next: the bytes on the device, and the state of an upgrade.

use wappa::{Handover, Recorder, crc32c};
use wappa_store::{Need, Store, Transaction, Tree};
use wappa_testkit::SimDisk;

use crate::rig::*;

/// Replaces every random number, so that the UUID, the secret and the nonce are always the same.
struct FixedRandom;

impl Recorder for FixedRandom {
    fn choose(&self, _: u64) -> u64 {
        0x0123_4567_89ab_cdef
    }

    fn publish(&self, _: u64) {}
}

/// The checksums also change if the store only chooses other blocks or pages. If that is the cause,
/// update them. If an encoding has changed, it needs a new version number.
#[test]
fn a_fixed_workload_leaves_the_same_volume_and_handover_state_as_ever() {
    let (disk, cx) = (SimDisk::new(16 * MIB), cx().recorded_by(&FixedRandom));
    Store::format(&cx, &mount(&disk), &SCHEMA, b"", &Transaction::new(Need::Growth)).unwrap();
    let store = Store::open(&cx, &mount(&disk), &SCHEMA).unwrap();
    let mut load = Workload::new(Tree::Durable, 8, 1000);
    for step in 0..605 {
        load.step(&store).unwrap();
        if step % 10 == 0 {
            free(&store, allocate(&store, 3).unwrap());
            store.sync().unwrap();
        }
    }
    let (mut handover, mut volume) = (Handover::default(), vec![0; 16 << 20]);
    store.hand_over(&mut handover).unwrap();
    disk.snapshot().read(0, &mut volume);
    let state = handover.finish().unwrap();
    let state_checksum = u32::from_le_bytes(*state.last_chunk().unwrap());
    assert_eq!((crc32c(0, &volume), state_checksum), (556_318_769, 175_553_781));
}
