//! tinyfs against the reference model. These need no mount and no privileges.
#![cfg(test)]

use wappa_testkit::{crash::Explorer, model::Rig};

#[test]
fn behaves_like_the_model() {
    Rig::new(&tinyfs::FILE_SYSTEM).test(10);
}

#[test]
fn carries_on_through_upgrades() {
    let mut rig = Rig::new(&tinyfs::FILE_SYSTEM);
    rig.upgrades = true;
    rig.test(4);
}

/// A sample of what `wappa crashtest` tries.
#[test]
fn survives_power_cuts() {
    let mut rig = Rig::new(&tinyfs::FILE_SYSTEM);
    rig.disk_bytes = 16 << 20;
    let mut explorer = Explorer::new(&rig);
    (explorer.depth, explorer.long, explorer.one_in) = (1, 0, 4);
    let tally = explorer.run().unwrap_or_else(|fault| panic!("{fault}"));
    assert!(tally.states > 0);
}
