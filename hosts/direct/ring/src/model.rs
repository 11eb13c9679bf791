//! The protocol under loom, which tries the interleavings and what weak memory allows in each. It
//! fails on a race for a slot's bytes, and on a sleeper that nobody wakes.

use std::sync::atomic::Ordering::{self, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use crate::protocol::{Doorbell, Fill, Rung, Slot, Word};

#[derive(Default)]
struct Futex {
    word: AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

impl Word for Futex {
    fn load(&self, order: Ordering) -> u32 {
        self.word.load(order)
    }

    fn swap(&self, new: u32, order: Ordering) -> u32 {
        self.word.swap(new, order)
    }

    fn fetch_or(&self, bits: u32, order: Ordering) -> u32 {
        self.word.fetch_or(bits, order)
    }

    fn replace(&self, old: u32, new: u32, order: Ordering) -> bool {
        self.word.compare_exchange(old, new, order, Relaxed).is_ok()
    }

    /// With no timeout, so that a lost wake-up is a deadlock.
    fn wait(&self, while_equal: u32) {
        let queue = self.queue.lock().unwrap();
        if self.word.load(Relaxed) == while_equal {
            drop(self.woken.wait(queue));
        }
    }

    fn wake(&self) {
        let _queue = self.queue.lock().unwrap();
        self.woken.notify_all();
    }
}

/// One slot, and two workers.
#[derive(Default)]
struct World {
    asked: Futex,
    answered: Futex,
    claimed: Futex,
    doorbells: [Futex; 2],
    /// The eventfd: how many edges worker zero has yet to see, and whether the run is over.
    wakeup: Mutex<(u32, bool)>,
    alarmed: Condvar,
    request: UnsafeCell<u32>,
    /// The sum of the requests served, which shows one that was served twice.
    answer: UnsafeCell<u32>,
}

// SAFETY: loom checks each access to the cells for a race.
unsafe impl Sync for World {}

fn read(cell: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom panics first if another thread may be writing.
    cell.with(|value| unsafe { *value })
}

fn write(cell: &UnsafeCell<u32>, new: u32) {
    // SAFETY: loom panics first if another thread may be using it.
    cell.with_mut(|value| unsafe { *value = new });
}

impl World {
    fn slot(&self) -> Slot<'_, Futex> {
        Slot { asked: &self.asked, answered: &self.answered }
    }

    fn call(&self, mut worker: usize, request: u32) -> u32 {
        write(&self.request, request);
        let number = self.slot().ask();
        loop {
            match Doorbell(&self.doorbells[worker]).ring(0) {
                Rung::Heard => break,
                Rung::Asleep => break self.raise_alarm(false),
                Rung::Parked => worker = 0,
            }
        }
        while self.slot().last_answered() != number {
            self.slot().await_answer(number);
        }
        read(&self.answer)
    }

    fn raise_alarm(&self, is_over: bool) {
        *self.wakeup.lock().unwrap() = (1, is_over);
        self.alarmed.notify_all();
    }

    fn serve(&self, slots: u32) {
        if let Some(number) = (slots != 0).then(|| self.slot().claim(&self.claimed)).flatten() {
            write(&self.answer, read(&self.answer) + read(&self.request));
            self.slot().answer(number);
        }
    }

    fn work(&self) {
        let doorbell = Doorbell(&self.doorbells[0]);
        loop {
            self.serve(doorbell.take());
            if doorbell.go_to_sleep() {
                let mut wakeup = self.wakeup.lock().unwrap();
                while wakeup.0 == 0 {
                    wakeup = self.alarmed.wait(wakeup).unwrap();
                }
                if std::mem::take(&mut *wakeup).1 {
                    return;
                }
            }
        }
    }
}

/// Two calls, the first of them to worker `first`, while `beside` runs on a third thread.
fn check(first: usize, beside: fn(&World)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let world = Arc::new(World::default());
        let threads = [World::work, beside].map(|run| {
            let world = world.clone();
            thread::spawn(move || run(&world))
        });
        assert_eq!((world.call(first, 1), world.call(0, 10)), (1, 11));
        world.raise_alarm(true);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn each_request_is_served_once_while_its_worker_parks() {
    check(1, |world| world.serve(Doorbell(&world.doorbells[1]).park()));
}

#[test]
fn each_request_is_served_once_while_a_successor_looks_through_the_slots() {
    check(0, |world| world.serve(1));
}

#[test]
fn a_recall_gets_exactly_the_bytes_that_the_client_was_told_count() {
    loom::model(|| {
        let world = Arc::new(World::default());
        let server = thread::spawn({
            let world = world.clone();
            move || {
                let len = Fill(&world.asked).close();
                let cells = [&world.request, &world.answer];
                assert!(cells[..len].iter().all(|cell| read(cell) == 7));
                assert_eq!(Fill(&world.asked).close(), len);
                len
            }
        });
        let add = |&(at, cell): &(usize, &UnsafeCell<u32>)| {
            write(cell, 7);
            Fill(&world.asked).grow(at, at + 1)
        };
        let added = [&world.request, &world.answer].into_iter().enumerate().take_while(add).count();
        assert_eq!(server.join().unwrap(), added);
    });
}
