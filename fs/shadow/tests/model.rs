//! wappafs and its shadow in turns, against the reference model and against each other.
#![cfg(test)]

use wappa::{Declaration, Layered};
use wappa_provenance::Provenance;
use wappa_shadow::Shadow;
use wappa_testkit::model::Rig;

static FILE_SYSTEM: Declaration = wappafs::FILE_SYSTEM.with_shadow::<Shadow>();

fn both_ways(seeds: u64, adjust: impl Fn(&mut Rig)) {
    for options in ["", "data=cow"] {
        println!("options: {options:?}");
        let mut rig = Rig::new(&FILE_SYSTEM);
        rig.options = options.into();
        adjust(&mut rig);
        rig.test(seeds);
    }
}

#[test]
fn plain() {
    both_ways(20, |_| {});
}

#[test]
fn huge_disk_with_large_sectors() {
    both_ways(2, |rig| (rig.disk_bytes, rig.sector_bytes) = (16 << 40, 4096));
}

#[test]
fn tiny_cache_and_a_deep_tree() {
    both_ways(2, |rig| (rig.cache_bytes, rig.steps) = (256 << 10, 1500));
}

#[test]
fn full_disk() {
    both_ways(12, |rig| (rig.disk_bytes, rig.fills) = (16 << 20, true));
}

#[test]
fn power_cuts_and_upgrades() {
    both_ways(12, |rig| (rig.power_cuts, rig.upgrades) = (true, true));
}

#[test]
fn shared_blocks() {
    both_ways(12, |rig| (rig.shares_blocks, rig.power_cuts) = (true, true));
}

#[test]
fn under_the_provenance_layer() {
    static LAYERED: Declaration =
        Declaration::new::<Layered<Provenance<wappafs::WappaFs>>>("wappafs-prov", "0")
            .on_device()
            .with_shadow::<Layered<Provenance<Shadow>>>();
    Rig::new(&LAYERED).test(8);
}
