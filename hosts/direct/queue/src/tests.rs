//! Tests of the routes that an image file has. `tests/e2e/nvme.sh` tests the others.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

/// Not a whole number of blocks.
const IMAGE_BYTES: usize = (1 << 20) + 700;

fn image() -> (File, Vec<u8>, Queue) {
    let mut contents = vec![0; IMAGE_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut contents);
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&contents, 0).unwrap();
    let queue = Queue::new(&file).expect("these tests need io_uring");
    (file, contents, queue)
}

/// Sleeps as a worker would until `count` reads have ended, and returns their outcomes by tag.
fn outcomes(queue: &mut Queue, count: usize) -> BTreeMap<u64, io::Result<Vec<u8>>> {
    let mut outcomes = BTreeMap::new();
    while outcomes.len() < count {
        if !queue.must_poll() {
            let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
            let ready = poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&patience));
            assert_ne!(ready, Ok(0), "the sleeper was not woken");
        }
        queue.complete(&mut |tag, bytes| {
            assert!(outcomes.insert(tag, bytes.map(Vec::from)).is_none(), "{tag} ended twice");
        });
    }
    outcomes
}

fn read(queue: &mut Queue, address: usize, len: usize, bypass: bool) -> io::Result<Vec<u8>> {
    assert!(queue.read(7, address as u64, len, bypass));
    outcomes(queue, 1).remove(&7).unwrap()
}

#[test]
fn a_read_may_have_any_alignment() {
    let (_file, contents, mut queue) = image();
    let spans = [(0, 1), (4095, 2), (8192, 4096), (4095, MAX_READ_BYTES), (IMAGE_BYTES - 9, 9)];
    for bypass in [false, true] {
        for (address, len) in spans {
            let bytes = read(&mut queue, address, len, bypass).unwrap();
            assert!(bytes == contents[address..][..len], "{len} bytes at {address}");
        }
        let by_the_route = if bypass { queue.device.best_route() } else { Route::Cached };
        assert!(queue.served(by_the_route) >= spans.len() as u64);
    }
}

#[test]
fn a_bypassing_read_sees_what_is_only_in_the_page_cache() {
    let (file, _, mut queue) = image();
    file.sync_data().unwrap();
    for round in 0..20 {
        file.write_all_at(&[round; 100], 5000).unwrap();
        assert_eq!(read(&mut queue, 5000, 100, true).unwrap(), [round; 100]);
    }
}

#[test]
fn a_full_queue_takes_reads_again_once_some_have_ended() {
    let (_file, contents, mut queue) = image();
    for _ in 0..2 {
        for tag in 0..DEPTH as u64 {
            assert!(queue.read(tag, tag * 1000, 3000, tag % 2 == 0));
        }
        assert!(!queue.read(99, 0, 1, false));
        for (tag, bytes) in outcomes(&mut queue, DEPTH) {
            assert!(bytes.unwrap() == contents[tag as usize * 1000..][..3000], "read {tag}");
        }
        assert!(!queue.must_poll());
    }
}

#[test]
fn an_impossible_read_is_not_taken() {
    let (_file, _, mut queue) = image();
    for (address, len) in [(0, 0), (0, MAX_READ_BYTES + 1), (IMAGE_BYTES as u64, 1), (u64::MAX, 2)]
    {
        assert!(!queue.read(0, address, len, true), "{len} bytes at {address}");
    }
}

#[test]
fn a_read_that_comes_short_on_every_route_is_an_error() {
    let (file, contents, mut queue) = image();
    file.set_len(6000).unwrap();
    let error = read(&mut queue, 4096, 4096, true).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(read(&mut queue, 4096, 100, true).unwrap(), contents[4096..][..100]);
}

#[test]
fn the_page_cache_serves_when_the_other_routes_are_closed() {
    let (_file, contents, mut queue) = image();
    Route::ALL[..3].iter().for_each(|&route| queue.device.close(route));
    assert_eq!(read(&mut queue, 10, 20, true).unwrap(), contents[10..30]);
    assert_eq!((queue.kind(), queue.served(Route::Cached)), ("cached", 1));
}

#[test]
fn a_queue_does_not_keep_the_image_locked() {
    let (file, _, _queue) = image();
    file.lock().unwrap();
    let other = File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file)));
    drop(file);
    other.unwrap().try_lock().unwrap();
}
