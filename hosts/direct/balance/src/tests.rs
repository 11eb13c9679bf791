use super::Action::*;
use super::*;
use crate::window::WINDOW_TICKS;

fn flow(client: u32, file: u64, worker: usize, busy: f32) -> Flow {
    Flow { client, file: Some(file), worker, busy, requests: (busy * 2000.0) as u32 }
}

/// A tick of workers with these queues.
fn sample(queueing: &[f32], flows: &[Flow]) -> Sample {
    let busy = |worker| flows.iter().filter(|it| it.worker == worker).map(|it| it.busy).sum();
    let load = |(worker, &queueing)| WorkerLoad { busy: busy(worker), queueing };
    Sample { workers: queueing.iter().enumerate().map(load).collect(), flows: flows.to_vec() }
}

/// The actions taken when `sample` repeats for this many windows.
fn watch(memory: &mut Memory, windows: u32, max_workers: usize, sample: &Sample) -> Vec<Action> {
    let tick = |_| {
        let actions;
        (*memory, actions) = decide(std::mem::take(memory), max_workers, sample);
        actions
    };
    (0..windows * WINDOW_TICKS).flat_map(tick).collect()
}

fn actions(windows: u32, max_workers: usize, sample: &Sample) -> Vec<Action> {
    watch(&mut Memory::default(), windows, max_workers, sample)
}

#[test]
fn balancing_comes_before_adding() {
    let flows = [flow(1, 1, 0, 0.2), flow(1, 2, 0, 0.2), flow(2, 3, 0, 0.45), flow(3, 4, 1, 0.03)];
    assert_eq!(actions(1, 8, &sample(&[0.5, 0.0], &flows)), [MoveClient { client: 1, to: 1 }]);
}

#[test]
fn a_worker_is_added_when_balancing_is_not_enough_and_there_is_room() {
    let crowded = sample(&[0.6], &[flow(1, 1, 0, 0.5), flow(2, 2, 0, 0.4)]);
    assert_eq!(actions(1, 2, &crowded), [AddWorker, MoveClient { client: 1, to: 1 }]);
    assert_eq!(actions(10, 1, &crowded), []);
}

#[test]
fn one_thread_gets_no_second_worker_however_busy() {
    let alone = sample(&[0.0], &[flow(1, 1, 0, 0.5), flow(1, 2, 0, 0.45)]);
    assert_eq!(actions(10, 8, &alone), []);
}

#[test]
fn the_files_of_a_client_with_threads_are_spread_and_stay_so() {
    let mut memory = Memory::default();
    let together = sample(&[0.8], &[flow(1, 1, 0, 0.5), flow(1, 2, 0, 0.45)]);
    assert_eq!(watch(&mut memory, 1, 8, &together), [AddWorker, MoveFile { file: 1, to: 1 }]);
    let apart = sample(&[0.0, 0.0], &[flow(1, 1, 1, 0.6), flow(1, 2, 0, 0.6)]);
    assert_eq!(watch(&mut memory, 20, 8, &apart), []);
}

#[test]
fn one_hot_file_gets_no_second_worker() {
    let flows: Vec<_> = (0..4).map(|client| flow(client, 9, 0, 0.24)).collect();
    assert_eq!(actions(10, 8, &sample(&[2.5], &flows)), []);
}

#[test]
fn short_requests_are_kept_from_long_ones() {
    let beside = |requests| {
        let flows =
            [flow(1, 1, 0, 0.2), Flow { requests, ..flow(2, 2, 0, 0.2) }, flow(3, 3, 1, 0.25)];
        actions(1, 2, &sample(&[0.1, 0.0], &flows))
    };
    assert_eq!(beside(400), []);
    assert_eq!(beside(20), [MoveClient { client: 1, to: 1 }]);
}

#[test]
fn a_worker_is_emptied_and_parked_only_after_lasting_low_load() {
    let calm = sample(&[0.0, 0.0], &[flow(1, 1, 0, 0.1), flow(2, 2, 1, 0.1)]);
    let busy = sample(&[0.0, 0.0], &[flow(1, 1, 0, 0.7), flow(2, 2, 1, 0.7)]);
    let mut memory = Memory::default();
    for _ in 0..5 {
        assert_eq!(watch(&mut memory, LOW_LOAD_WINDOWS - 1, 8, &calm), []);
        assert_eq!(watch(&mut memory, 1, 8, &busy), []);
    }
    let parking = [MoveClient { client: 2, to: 0 }, ParkWorker];
    assert_eq!(watch(&mut memory, LOW_LOAD_WINDOWS, 8, &calm), parking);
}

#[test]
fn no_steady_load_both_adds_and_parks() {
    for percent in 1..50 {
        let busy = percent as f32 / 100.0;
        let pair = |second| [flow(1, 1, 0, busy), flow(2, 2, second, busy)];
        let adds = actions(10, 8, &sample(&[busy], &pair(0))).contains(&AddWorker);
        let parks = actions(10, 8, &sample(&[0.0, 0.0], &pair(1))).contains(&ParkWorker);
        assert!(!(adds && parks), "at {percent}%");
    }
}

#[test]
fn an_idle_mount_keeps_one_worker() {
    assert_eq!(actions(LOW_LOAD_WINDOWS, 8, &sample(&[0.0; 3], &[])), [ParkWorker]);
    assert_eq!(actions(10, 8, &sample(&[0.0], &[])), []);
}

#[test]
fn any_sample_gives_actions_that_can_be_taken() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut memory, mut workers) = (Memory::default(), 1);
    for _ in 0..2000 {
        let odd = |random: &mut fastrand::Rng| match random.u8(..20) {
            0 => f32::NAN,
            1 => 0.0,
            2 => 7.0,
            _ => random.f32() / 4.0,
        };
        let queueing: Vec<_> = (0..workers).map(|_| odd(&mut random)).collect();
        let flows: Vec<_> = (0..random.usize(..4))
            .map(|_| flow(random.u32(..5), random.u64(..9), random.usize(..6), odd(&mut random)))
            .collect();
        let actions;
        (memory, actions) = decide(memory, 4, &sample(&queueing, &flows));
        for action in actions {
            match action {
                AddWorker => workers += 1,
                ParkWorker => workers -= 1,
                MoveClient { to, .. } | MoveFile { to, .. } => assert!(to < workers),
            }
            assert!((1..=4).contains(&workers));
        }
    }
}
