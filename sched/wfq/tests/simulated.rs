//! `wfq` on the simulator.

use std::array;
use std::time::Duration;

use wappa_sched::{
    Context, Cpu, Current, Declaration, Failure, GroupId, Nothing, Pick, Reason, Schedulable,
    Scheduler, Setup, Task, TaskId, Topology,
};
use wappa_sched_sim::{Check, Costs, Fault, Job, Machine};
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
fn a_long_queue_keeps_its_order_through_upgrades_that_succeed_and_fail() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let tasks: [_; 40] =
        array::from_fn(|number| machine.spawn(Job { nice: [0, -5][number % 2], ..Job::HOG }));
    for _ in 0..1000 {
        machine.run_for(50 * MS)?;
        machine.upgrade(&SCHEDULER)?;
        assert!(machine.upgrade(&Declaration::new::<Stranger>("1")).is_err());
    }
    assert_shares(&mut machine, tasks, array::from_fn(|number| [1024.0, 3121.0][number % 2]));
    Ok(())
}

/// A policy that cannot succeed `wfq`.
struct Stranger;

impl Scheduler for Stranger {
    const NAME: &str = "stranger";
    type Hint = Nothing;
    type Notice = Nothing;

    fn init(_: &Setup) -> Result<Self, Failure> {
        Ok(Self)
    }

    fn task_runnable(&self, _: &Context<Self>, _: Schedulable, _: Reason) {}

    fn task_withdrawn(&self, _: &Context<Self>, _: &Task) -> Option<Schedulable> {
        None
    }

    fn pick(&self, _: &Context<Self>, _: Cpu, _: Option<&Current>) -> Pick {
        Pick::Idle
    }
}

#[test]
fn costs_take_their_time_from_the_tasks() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let tasks = [Job::HOG, Job::periodic(MS / 100, MS / 10)].map(|job| machine.spawn(job));
    machine.measure(Costs::COUNTED);
    machine.run_for(1000 * MS)?;
    let totals = machine.take_totals();
    let runtime: Duration = tasks.iter().map(|&task| machine.take_usage(task).runtime).sum();
    assert!(
        totals.overhead > Costs::COUNTED.switch * totals.switches as u32 && totals.switches > 100
    );
    assert!(
        (runtime + totals.overhead).abs_diff(1000 * MS) < MS,
        "{runtime:?} {:?}",
        totals.overhead
    );
    assert!(totals.responses.iter().all(|(_, time)| *time > Costs::COUNTED.switch));
    Ok(())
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
fn tasks_take_turns_on_the_heavier_cpu() -> Result<(), Fault> {
    let mut machine = machine(2)?;
    let tasks = [Job::HOG; 3].map(|job| machine.spawn(job));
    machine.run_for(60_000 * MS)?;
    assert_shares(&mut machine, tasks, [1.0; 3]);
    Ok(())
}

/// Lets the groups' tasks run for ten seconds, and compares each group's time with its weight.
#[track_caller]
fn assert_group_shares(machine: &mut Machine, groups: &[(f64, Vec<TaskId>)]) -> Result<(), Fault> {
    let mut times = Vec::new();
    for seconds in [1, 10] {
        machine.run_for(seconds * 1000 * MS)?;
        let mut time = |task: &TaskId| machine.take_usage(*task).runtime.as_secs_f64();
        times = groups.iter().map(|(_, tasks)| tasks.iter().map(&mut time).sum::<f64>()).collect();
    }
    let per_weight = times.iter().sum::<f64>() / groups.iter().map(|it| it.0).sum::<f64>();
    let errors = times.iter().zip(groups).map(|(time, it)| (time / it.0 / per_weight - 1.0).abs());
    let worst = errors.fold(0.0, f64::max);
    assert!(worst < 0.03, "{times:?} is off by {worst}");
    Ok(())
}

fn hogs(machine: &mut Machine, group: GroupId, count: usize) -> Vec<TaskId> {
    (0..count).map(|_| machine.spawn_in(group, Job::HOG)).collect()
}

#[test]
fn groups_share_by_weight_however_many_tasks_they_have() -> Result<(), Fault> {
    let loads: [(u16, &[(u32, usize)]); 10] = [
        (1, &[(1, 5), (4, 1)]),
        (2, &[(100, 1), (200, 1), (300, 1), (400, 1)]),
        (2, &[(1, 5), (2, 2), (3, 3), (4, 4)]),
        (4, &[(1, 4), (2, 4), (3, 4), (4, 4)]),
        (4, &[(100, 4), (400, 4)]),
        (4, &[(100, 5), (400, 5)]),
        (4, &[(100, 40), (400, 6)]),
        (4, &[(100, 7), (200, 2), (300, 3), (400, 5)]),
        (8, &[(100, 9), (200, 5), (300, 7), (400, 6)]),
        (80, &[(100, 100), (200, 50), (300, 70), (400, 90)]),
    ];
    for (cpus, load) in loads {
        let mut machine = machine(cpus)?;
        // Like a kernel thread, it outweighs the groups whenever it runs.
        machine.spawn(Job::periodic(MS / 5, 10 * MS));
        let start = |&(weight, count): &(u32, usize)| {
            let group = machine.add_group(GroupId::ROOT, weight);
            (weight.into(), hogs(&mut machine, group, count))
        };
        let groups: Vec<_> = load.iter().map(start).collect();
        assert_group_shares(&mut machine, &groups)?;
    }
    Ok(())
}

#[test]
fn a_group_divides_its_share_among_its_busy_children() -> Result<(), Fault> {
    let mut machine = machine(2)?;
    let parent = machine.add_group(GroupId::ROOT, 400);
    let [light, heavy, _empty] = [50, 150, 800].map(|weight| machine.add_group(parent, weight));
    let groups = [(1.0, light, 6), (3.0, heavy, 2), (2.0, GroupId::ROOT, 2)];
    let groups = groups.map(|(share, group, count)| (share, hogs(&mut machine, group, count)));
    machine.run_for(100 * MS)?;
    machine.upgrade(&SCHEDULER)?;
    assert_group_shares(&mut machine, &groups)
}

#[test]
fn a_task_that_moves_takes_its_new_group_s_weight() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let group = machine.add_group(GroupId::ROOT, 300);
    let [stays, moves] = [Job::HOG; 2].map(|job| machine.spawn(job));
    machine.run_for(100 * MS)?;
    machine.move_to_group(moves, group);
    assert_group_shares(&mut machine, &[(1.0, vec![stays]), (3.0, vec![moves])])
}

#[test]
fn a_group_gains_nothing_from_short_lived_tasks() -> Result<(), Fault> {
    let mut machine = machine(1)?;
    let [forking, steady] = [100, 400].map(|weight| machine.add_group(GroupId::ROOT, weight));
    let hog = machine.spawn_in(steady, Job::HOG);
    let mut child = machine.spawn_in(forking, Job::HOG);
    for _ in 0..10_000 {
        machine.run_for(MS)?;
        if !machine.take_usage(child).runtime.is_zero() {
            machine.remove(child);
            child = machine.spawn_in(forking, Job::HOG);
        }
    }
    let share = machine.take_usage(hog).runtime.as_secs_f64() / 10.0;
    assert!((share - 0.8).abs() < 0.02, "{share}");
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
