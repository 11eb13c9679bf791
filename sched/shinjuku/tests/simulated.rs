//! `shinjuku` on the simulator.

use std::time::Duration;

use shinjuku::SCHEDULER;
use wappa_sched::{Setup, Topology};
use wappa_sched_sim::{Check, Costs, Fault, Job, Machine};

const US: Duration = Duration::from_micros(1);
const REQUEST: Job = Job::periodic(Duration::from_micros(4), Duration::from_micros(300));
const GET: Job = Job { work: Duration::from_micros(30), ..REQUEST };
const BATCH: Job = Job { nice: 19, ..Job::HOG };

fn machine(cpus: u16, options: &str) -> Result<Machine, Fault> {
    Ok(Machine::new(&SCHEDULER, Setup::new(Topology::flat(cpus), options), 1)?)
}

/// Seconds of 10 µs slices on 80 CPUs would take minutes to simulate.
#[test]
fn it_bears_every_load() -> Result<(), Fault> {
    Check::new(&SCHEDULER).with_options("slice_us=1500").with_upgrades().run()
}

#[test]
fn a_short_request_waits_only_a_few_slices_behind_long_ones() -> Result<(), Fault> {
    for cpus in [1, 2, 8] {
        let mut machine = machine(cpus, "")?;
        (0..3 * cpus).for_each(|_| _ = machine.spawn(Job::HOG));
        machine.run_for(1000 * US)?;
        let request = machine.spawn(REQUEST);
        for _ in 0..50 {
            machine.run_for(1000 * US)?;
            machine.upgrade(&SCHEDULER)?;
        }
        let usage = machine.take_usage(request);
        assert!(usage.runtime > 400 * US && usage.longest_wait < 120 * US, "{cpus}: {usage:?}");
    }
    Ok(())
}

#[test]
fn a_request_that_outlasts_a_slice_is_not_put_behind_the_long_ones() -> Result<(), Fault> {
    let mut machine = machine(1, "")?;
    let [.., first, second] = [Job::HOG, Job::HOG, GET, GET].map(|job| machine.spawn(job));
    machine.run_for(2000 * US)?;
    machine.measure(Costs::default());
    machine.run_for(200_000 * US)?;
    let responses = machine.take_totals().responses;
    let gets: Vec<_> = responses.iter().filter(|it| [first, second].contains(&it.0)).collect();
    let slow = gets.iter().filter(|it| it.1 > 120 * US).count();
    assert!(gets.len() > 1000 && slow < gets.len() / 100, "{slow} of {}", gets.len());
    Ok(())
}

#[test]
fn long_requests_take_longer_turns_among_themselves() -> Result<(), Fault> {
    let mut machine = machine(1, "")?;
    let tasks = [Job::HOG; 2].map(|job| machine.spawn(job));
    machine.run_for(50_000 * US)?;
    for usage in tasks.map(|task| machine.take_usage(task)) {
        assert!((250 * US..260 * US).contains(&usage.longest_wait), "{usage:?}");
    }
    Ok(())
}

#[test]
fn batch_tasks_get_what_is_left_and_delay_nobody() -> Result<(), Fault> {
    let mut machine = machine(1, "")?;
    let [request, batch @ ..] = [REQUEST, BATCH, BATCH].map(|job| machine.spawn(job));
    machine.run_for(500_000 * US)?;
    assert!(machine.take_usage(request).longest_wait < 15 * US);
    assert!(batch.iter().all(|&task| machine.take_usage(task).runtime > 200_000 * US));

    machine.spawn(Job::HOG);
    machine.run_for(500_000 * US)?;
    for usage in batch.map(|task| machine.take_usage(task)) {
        assert!((US..1000 * US).contains(&usage.runtime), "{usage:?}");
    }
    Ok(())
}

#[test]
fn a_senseless_slice_is_refused() {
    for options in ["slice_us=0", "slice_us=18446744073709551615"] {
        assert!(machine(1, options).is_err_and(|it| it.to_string().contains("from 1 to")));
    }
}
