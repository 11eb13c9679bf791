//! cryptfs against the reference model, and under the crash explorer.
#![cfg(test)]

use std::io::Write;

use tempfile::NamedTempFile;
use wappa_testkit::{crash::Explorer, model::Rig};

/// Runs `test` with a key, once for each of wappafs's overwrite modes.
fn keyed(test: impl Fn(&mut Rig)) {
    let mut key = NamedTempFile::new().unwrap();
    key.write_all(&[7; 32]).unwrap();
    for data in ["ordered", "cow"] {
        let mut rig = Rig::new(&cryptfs::FILE_SYSTEM);
        rig.options = format!("keyfile={},data={data}", key.path().display());
        println!("options: {}", rig.options);
        test(&mut rig);
    }
}

#[test]
fn upgrades_between_power_cuts() {
    keyed(|rig| {
        (rig.upgrades, rig.power_cuts) = (true, true);
        rig.test(4);
    });
}

#[test]
fn full_disk_with_large_sectors() {
    keyed(|rig| {
        (rig.disk_bytes, rig.sector_bytes, rig.fills) = (16 << 20, 4096, true);
        rig.test(2);
    });
}

#[test]
fn threads_and_workers() {
    keyed(|rig| {
        rig.background = true;
        rig.test_threads(1, 4);
    });
}

#[test]
fn crash_explorer() {
    keyed(|rig| {
        (rig.disk_bytes, rig.steps) = (16 << 20, 60);
        let mut explorer = Explorer::new(rig);
        (explorer.long, explorer.one_in) = (100, 400);
        let tally = explorer.run().unwrap_or_else(|fault| panic!("{fault}"));
        assert!(tally.states > 1000, "{tally:?}");
    });
}
