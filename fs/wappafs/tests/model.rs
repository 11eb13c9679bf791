//! wappafs against the reference model, driven both as by a server and as by the kernel.
#![cfg(test)]

use wappa_testkit::model::{Driving, Rig};

const SMALLEST_DISK_BYTES: u64 = 16 << 20;
const SMALLEST_CACHE_BYTES: u64 = 256 << 10;

fn both_ways(test: impl Fn(&mut Rig)) {
    for driving in [Driving::Mover, Driving::PageCache] {
        println!("driving: {driving:?}");
        let mut rig = Rig::new(&wappafs::FILE_SYSTEM);
        rig.driving = driving;
        test(&mut rig);
    }
}

#[test]
fn plain() {
    both_ways(|rig| rig.test(20));
}

#[test]
fn huge_disk_with_large_sectors() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.sector_bytes) = (16 << 40, 4096);
        rig.test(5);
    });
}

#[test]
fn tiny_cache() {
    both_ways(|rig| {
        (rig.cache_bytes, rig.steps) = (SMALLEST_CACHE_BYTES, 1500);
        rig.test(4);
    });
}

#[test]
fn full_disk() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.fills) = (SMALLEST_DISK_BYTES, true);
        rig.test(20);
    });
}

#[test]
fn power_cuts() {
    both_ways(|rig| {
        rig.power_cuts = true;
        rig.test(12);
    });
}

#[test]
fn power_cuts_on_a_full_disk_with_a_tiny_cache() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.cache_bytes) = (SMALLEST_DISK_BYTES, SMALLEST_CACHE_BYTES);
        (rig.fills, rig.power_cuts) = (true, true);
        rig.test(12);
    });
}

#[test]
fn each_request_of_each_call_fails() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.cuts) = (SMALLEST_DISK_BYTES, 0);
        let failures = rig.test_failures();
        assert!(failures > 200, "only {failures} requests failed");
    });
}

#[test]
fn random_failures() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.failures, rig.upgrades) = (64 << 20, true, true);
        rig.test(12);
        (rig.disk_bytes, rig.fills) = (SMALLEST_DISK_BYTES, true);
        rig.test(6);
        rig.options = "data=cow".into();
        rig.test(6);
    });
}

#[test]
fn threads_and_workers() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.cache_bytes) = (64 << 20, SMALLEST_CACHE_BYTES);
        (rig.background, rig.power_cuts) = (true, true);
        rig.test_threads(3, 4);
    });
}

#[test]
fn threads_on_a_full_disk() {
    both_ways(|rig| {
        (rig.disk_bytes, rig.fills, rig.background) = (SMALLEST_DISK_BYTES, true, true);
        rig.test_threads(3, 4);
    });
}

#[test]
fn copy_on_write_tears_no_block() {
    both_ways(|rig| {
        (rig.options, rig.power_cuts) = ("data=cow".into(), true);
        rig.test(12);
    });
}

#[test]
fn copy_on_write_on_a_full_disk() {
    both_ways(|rig| {
        rig.options = "data=cow".into();
        (rig.disk_bytes, rig.fills, rig.power_cuts) = (SMALLEST_DISK_BYTES, true, true);
        rig.test(12);
    });
}

#[test]
fn copy_on_write_with_threads() {
    both_ways(|rig| {
        (rig.options, rig.background, rig.power_cuts) = ("data=cow".into(), true, true);
        rig.test_threads(3, 4);
    });
}

#[test]
fn the_first_format_and_its_conversion() {
    both_ways(|rig| {
        (rig.format, rig.power_cuts) = (Some(1), true);
        rig.test(6);
        (rig.upgrades_format, rig.upgrades) = (true, true);
        rig.test(8);
    });
}

#[test]
fn upgrades_between_power_cuts() {
    both_ways(|rig| {
        (rig.upgrades, rig.power_cuts) = (true, true);
        rig.test(8);
        (rig.disk_bytes, rig.cache_bytes) = (SMALLEST_DISK_BYTES, SMALLEST_CACHE_BYTES);
        (rig.fills, rig.options) = (true, "data=cow".into());
        rig.test(8);
    });
}

#[test]
fn shared_blocks_between_power_cuts_and_upgrades() {
    both_ways(|rig| {
        (rig.shares_blocks, rig.power_cuts, rig.upgrades) = (true, true, true);
        rig.test(16);
        rig.options = "data=cow".into();
        rig.test(4);
    });
}

#[test]
fn shared_blocks_on_a_full_disk_that_fails() {
    both_ways(|rig| {
        (rig.shares_blocks, rig.disk_bytes, rig.fills) = (true, SMALLEST_DISK_BYTES, true);
        rig.test(12);
        rig.failures = true;
        rig.test(8);
    });
}

#[test]
fn shared_blocks_with_threads() {
    both_ways(|rig| {
        (rig.shares_blocks, rig.background, rig.power_cuts) = (true, true, true);
        rig.test_threads(3, 4);
    });
}

#[test]
fn subvolumes_between_power_cuts_and_upgrades() {
    both_ways(|rig| {
        (rig.subvolumes, rig.shares_blocks, rig.steps) = (true, true, 150);
        (rig.power_cuts, rig.upgrades, rig.cuts) = (true, true, 3);
        rig.test(8);
        (rig.options, rig.cache_bytes) = ("data=cow".into(), SMALLEST_CACHE_BYTES);
        rig.test(2);
    });
}

#[test]
fn subvolumes_on_a_full_disk_that_fails() {
    both_ways(|rig| {
        (rig.subvolumes, rig.shares_blocks, rig.steps) = (true, true, 150);
        (rig.disk_bytes, rig.fills) = (SMALLEST_DISK_BYTES, true);
        rig.test(8);
        rig.failures = true;
        rig.test(6);
    });
}
