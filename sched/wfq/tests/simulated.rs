//! `wfq` on the simulator.

use std::time::Duration;

use wappa_sched::{Cpu, Setup, TaskId, Topology};
use wappa_sched_sim::{Check, Fault, Job, Machine};
use wfq::SCHEDULER;

const MS: Duration = Duration::from_millis(1);

fn machine(cpus: u16) -> Result<Machine, Fault> {
    Ok(Machine::new(&SCHEDULER, Setup::new(Topology::flat(cpus), ""), 1)?)
}

#[track_caller]
fn assert_shares<const N: usize>(machine: &mut Machine, tasks: [TaskId; N], weights: [f64; N]) {
    let times = tasks.map(|task| machine.take_usage(task).runtime.as_secs_f64());
    let time_per_weight = times.iter().sum::<f64>() / weights.iter().sum::<f64>();
    for (time, weight) in times.iter().zip(weights) {
        assert!((time / weight / time_per_weight - 1.0).abs() < 0.03, "{times:?} for {weights:?}");
    }
}

#[test]
fn it_bears_every_load() -> Result<(), Fault> {
    Check::new(&SCHEDULER).with_upgrades().run()
}

#[test]
fn shares_follow_weights_through_upgrades() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let tasks = [-5, 0, 5].map(|nice| machine.spawn(Job { nice, ..Job::HOG }));
    for _ in 0..500 {
        machine.run_for(10 * MS)?;
        machine.upgrade(&SCHEDULER)?;
    }
    assert_shares(&mut machine, tasks, [3121.0, 1024.0, 335.0]);
    Ok(())
}

#[test]
fn busy_cpus_even_out_their_weights() -> Result<(), Fault> {
    let mut machine = machine(2)?;
    let tasks = [0, 5, 0, 5, 0, 0].map(|nice| machine.spawn(Job { nice, ..Job::HOG }));
    machine.run_for(10_000 * MS)?;
    assert_shares(&mut machine, tasks, [1024.0, 335.0, 1024.0, 335.0, 1024.0, 1024.0]);
    Ok(())
}

#[test]
fn a_light_sleeper_preempts_hogs() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let [.., sleeper] =
        [Job::HOG, Job::HOG, Job::periodic(MS / 10, 20 * MS)].map(|it| machine.spawn(it));
    machine.run_for(100 * MS)?;
    machine.take_usage(sleeper);
    machine.run_for(2000 * MS)?;
    let usage = machine.take_usage(sleeper);
    assert!(usage.runtime > 5 * MS && usage.longest_wait < MS * 6 / 10, "{usage:?}");
    Ok(())
}

#[test]
fn a_long_sleep_earns_little_credit() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let [hog, _] = [Job::HOG, Job::periodic(200 * MS, 1000 * MS)].map(|job| machine.spawn(job));
    machine.run_for(5000 * MS)?;
    assert!(machine.take_usage(hog).longest_wait < 15 * MS);
    Ok(())
}

#[test]
fn an_idle_cpu_steals_from_the_longest_queue() -> Result<(), Fault> {
    let mut machine = machine(3)?;
    let mut spawn = |nice, cpus: &[u16]| {
        let allowed = Some(cpus.iter().copied().map(Cpu).collect());
        machine.spawn(Job { nice, allowed, ..Job::HOG })
    };
    // This task is so heavy that CPU 2 steals no other until it is removed.
    let blocker = spawn(-20, &[2]);
    let short = [0; 2].map(|nice| spawn(nice, &[0, 2]));
    let long = [0; 4].map(|nice| spawn(nice, &[1, 2]));
    machine.run_for(50 * MS)?;
    machine.remove(blocker);
    machine.run_for(MS / 10)?;
    let mut has_moved = |task: &TaskId| machine.take_usage(*task).cpus.contains(Cpu(2));
    assert!(long.iter().any(&mut has_moved) && !short.iter().any(has_moved));
    Ok(())
}
