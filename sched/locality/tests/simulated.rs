//! `locality` on the simulator.

use std::time::Duration;

use locality::{Hint, SCHEDULER};
use wappa_sched::{Cpu, CpuSet, ProcessId, Setup, TaskId, Topology};
use wappa_sched_sim::{Check, Costs, Fault, Job, Limits, Machine};

const MS: Duration = Duration::from_millis(1);
const LIGHT: Job = Job::periodic(Duration::from_micros(100), MS);
/// Looser limits, since a member may wait on its home CPU for a tick of each of the eight tasks
/// ahead of it.
const PATIENT: Limits = Limits { wait: Duration::from_secs(2), idle: Duration::from_millis(200) };

fn machine(options: &str) -> Result<Machine, Fault> {
    let mut machine = Machine::new(&SCHEDULER, Setup::new(Topology::flat(4), options), 1)?;
    machine.limits = PATIENT;
    Ok(machine)
}

fn group(machine: &mut Machine, number: u32, size: usize, job: Job) -> Vec<TaskId> {
    let members: Vec<_> = (0..size).map(|_| machine.spawn(job)).collect();
    assert!(members.iter().all(|&task| machine.hint(task, &Hint::Join(number))));
    members
}

/// The CPUs on which `tasks` run once they have settled.
fn cpus_of(machine: &mut Machine, tasks: &[TaskId]) -> Result<CpuSet, Fault> {
    machine.run_for(20 * MS)?;
    tasks.iter().for_each(|&task| _ = machine.take_usage(task));
    machine.run_for(200 * MS)?;
    Ok(tasks.iter().flat_map(|&task| machine.take_usage(task).cpus.iter()).collect())
}

#[test]
fn it_bears_every_load() -> Result<(), Fault> {
    Check::new(&SCHEDULER).with_upgrades().run()
}

#[test]
fn it_bears_every_load_with_hints() -> Result<(), Fault> {
    let hints = [Hint::Join(1), Hint::Join(2), Hint::Leave];
    Check::new(&SCHEDULER).with_upgrades().with_hints(&hints).with_limits(PATIENT).run()
}

#[test]
fn each_group_keeps_to_its_own_cpu_through_an_upgrade() -> Result<(), Fault> {
    let mut machine = machine("")?;
    let groups = [(1, 7), (1, 8), (2, 7)].map(|(process, number)| {
        group(&mut machine, number, 4, Job { process: ProcessId(process), ..LIGHT })
    });
    machine.upgrade(&SCHEDULER)?;
    for group in &groups {
        assert_eq!(cpus_of(&mut machine, group)?.len(), 1);
    }
    assert_eq!(cpus_of(&mut machine, &groups.concat())?.len(), 3);

    groups[0].iter().for_each(|&task| _ = machine.hint(task, &Hint::Leave));
    assert!(cpus_of(&mut machine, &groups[0])?.len() > 1);
    Ok(())
}

#[test]
fn a_member_hands_its_cpu_to_one_that_it_wakes() -> Result<(), Fault> {
    for (options, hands_off) in [("", true), ("handoff=0", false)] {
        let mut machine = Machine::new(&SCHEDULER, Setup::new(Topology::flat(2), options), 1)?;
        machine.limits = PATIENT;
        group(
            &mut machine,
            1,
            1,
            Job { allowed: Some([Cpu(0)].into_iter().collect()), ..Job::HOG },
        );
        let sleeper = group(&mut machine, 1, 1, LIGHT)[0];
        machine.measure(Costs::default());
        machine.run_for(1000 * MS)?;
        let responses = machine.take_totals().responses;
        let prompt = responses.iter().filter(|it| it.0 == sleeper && it.1 < MS / 6).count();
        // Half of the simulated wake-ups come from the other CPU, and half of the wakers will sleep.
        assert_eq!(prompt > responses.len() / 8, hands_off, "{prompt} of {}", responses.len());
    }
    Ok(())
}

#[test]
fn a_group_spills_over_when_many_wait() -> Result<(), Fault> {
    for (options, spills) in [("overload=2", true), ("overload=20", false)] {
        let mut machine = machine(options)?;
        let members = group(&mut machine, 1, 12, LIGHT);
        assert_eq!(cpus_of(&mut machine, &members)?.len() > 1, spills);
    }
    Ok(())
}

#[test]
fn a_group_spills_over_when_its_members_use_up_their_slices() -> Result<(), Fault> {
    let mut machine = machine("")?;
    let members = group(&mut machine, 1, 3, Job::periodic(30 * MS, MS));
    assert!(cpus_of(&mut machine, &members)?.len() >= 3);
    Ok(())
}

#[test]
fn the_home_of_a_group_that_has_ended_is_free_again() -> Result<(), Fault> {
    let mut machine = machine("")?;
    let mut groups: Vec<_> = (0..4).map(|number| group(&mut machine, number, 2, LIGHT)).collect();
    groups.remove(2).into_iter().for_each(|task| machine.remove(task));
    groups.push(group(&mut machine, 9, 2, LIGHT));
    assert_eq!(cpus_of(&mut machine, &groups.concat())?.len(), 4);
    Ok(())
}
