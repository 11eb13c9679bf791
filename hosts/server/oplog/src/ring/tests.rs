use std::collections::VecDeque;
use std::thread;

use super::*;
use crate::{History, OpLog};

fn change(number: u64) -> Vec<u8> {
    vec![number as u8; 1 + (number * 997 % 9000) as usize]
}

fn started() -> Ring {
    let ring = OpLog::new().unwrap().ring;
    ring.resume(0, 0);
    ring
}

fn keep_in_lane(ring: &Ring, number: u64) {
    ring.lanes.is_contended.store(true, Relaxed);
    ring.keep(number, &change(number));
}

fn changes_after(ring: &Ring, durable: u64) -> Result<Vec<Vec<u8>>, Damaged> {
    History::read(ring, durable).map(|history| history.changes)
}

#[test]
fn it_holds_what_is_not_durable_through_many_laps_and_stray_writes() {
    for copy in 0..2 {
        let (log, mut model) = (OpLog::new().unwrap(), VecDeque::new());
        let (ring, mut rng) = (&log.ring, fastrand::Rng::with_seed(2));
        for number in 1..10_000 {
            ring.lanes.is_contended.store(rng.bool(), Relaxed);
            ring.keep(number, &change(number));
            model.push_back(change(number));
            let [tail, _] = ring.load(TAIL).unwrap();
            let near = [rng.usize(..32), place(tail.saturating_sub(rng.u64(..6000)))];
            ring.region.copies()[copy][near[rng.usize(..2)]].store(rng.u64(..5), Relaxed);
            if rng.u8(..200) == 0 || ring.is_crowded() {
                let left = rng.usize(..20).min(model.len());
                let durable = number - left as u64;
                ring.trim(durable);
                ring.trim(durable / 2);
                model.drain(..model.len() - left);
                assert!(model == changes_after(ring, durable).unwrap());
                ring.keep(number, b"redone");
            }
        }
    }
}

#[test]
fn threads_keep_changes_beside_trims() {
    let (ring, kept) = (&started(), [0, 0, 0].map(AtomicU64::new));
    let durable = || kept.iter().map(|it| it.load(Relaxed)).min().unwrap().min(8000);
    thread::scope(|scope| {
        for (own, first) in kept.iter().zip(1..) {
            scope.spawn(move || {
                for number in (first..=9000).step_by(3) {
                    ring.lanes.is_contended.store(true, Relaxed);
                    ring.keep(number, &number.to_le_bytes());
                    own.store(number, std::sync::atomic::Ordering::Release);
                    if number % 100 == 0 {
                        ring.trim(durable());
                    }
                }
            });
        }
    });
    let expected = Vec::from_iter((8001..=9000u64).map(|number| number.to_le_bytes().to_vec()));
    assert_eq!(changes_after(ring, 8000), Ok(expected));
}

#[test]
fn a_change_that_was_not_kept_in_time_stays_empty() {
    let ring = started();
    [4, 2].into_iter().for_each(|number| keep_in_lane(&ring, number));
    let mut expected = vec![vec![], change(2), vec![], change(4)];
    assert_eq!(changes_after(&ring, 0).as_ref(), Ok(&expected));
    (1..=5).for_each(|number| ring.keep(number, b"successor"));
    expected.push(b"successor".to_vec());
    assert_eq!(changes_after(&ring, 0), Ok(expected));
}

#[test]
fn changes_that_the_volume_has_lost_are_missed() {
    let ring = started();
    (1..=3).for_each(|number| ring.keep(number, b"change"));
    ring.trim(2);
    assert_eq!(changes_after(&ring, 1), Err(Damaged));
    ring.hand_over();
    assert!(!ring.takes_any_order());
    assert_eq!(changes_after(&ring, 1), Err(Damaged));
}

#[test]
fn a_commit_puts_it_in_order() {
    let ring = started();
    ring.keep(1, b"change");
    assert!(ring.is_in_order());
    [3, 2].into_iter().for_each(|number| keep_in_lane(&ring, number));
    ring.allow_any_order(false);
    assert!(!ring.is_in_order());
    ring.trim(3);
    assert_eq!((ring.last(), ring.bytes()), (Ok(3), 0));
    keep_in_lane(&ring, 4);
    assert!(ring.is_in_order());
}

#[test]
fn an_entry_that_is_lost_in_both_copies_is_missed() {
    let log = OpLog::new().unwrap();
    (1..=3).for_each(|number| log.ring.keep(number, b"change"));
    let [tail, _] = log.ring.load(TAIL).unwrap();
    log.ring.region.erase(place(tail) - 1);
    assert_eq!(log.ring.entries(), Err(Damaged));
}

#[test]
#[should_panic(expected = "no room")]
fn it_never_overwrites_a_change() {
    let log = OpLog::new().unwrap();
    (1..=9).for_each(|number| log.ring.keep(number, &[0; MAX_BYTES]));
}
