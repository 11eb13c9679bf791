//! `arbiter` on the simulator.

use std::time::Duration;

use arbiter::Hint::{Occupy, Release, Want};
use arbiter::Notice::{self, Granted, Reclaimed};
use arbiter::SCHEDULER;
use wappa_sched::{Cpu, ProcessId, Setup, TaskId, Topology};
use wappa_sched_sim::{Check, Fault, Job, Limits, Machine};

const MS: Duration = Duration::from_millis(1);

/// A process, and the thread that sends its hints.
struct Process(ProcessId, TaskId);

impl Process {
    fn new(machine: &mut Machine, number: u32) -> Self {
        let process = ProcessId(number);
        Self(process, machine.spawn(Job { process, ..Job::periodic(MS / 100, 10 * MS) }))
    }

    fn want(&self, machine: &mut Machine, cores: u16, priority: u8) -> Vec<Notice> {
        assert!(machine.hint(self.1, &Want { cores, priority }));
        self.notices(machine)
    }

    fn notices(&self, machine: &mut Machine) -> Vec<Notice> {
        machine.take_notices(self.0)
    }
}

fn two_processes(cpus: u16) -> Result<(Machine, Process, Process), Fault> {
    let mut machine = Machine::new(&SCHEDULER, Setup::new(Topology::flat(cpus), ""), 1)?;
    let [one, two] = [1, 2].map(|number| Process::new(&mut machine, number));
    Ok((machine, one, two))
}

#[test]
fn it_bears_every_load() -> Result<(), Fault> {
    Check::new(&SCHEDULER).with_upgrades().run()
}

#[test]
fn it_bears_every_load_with_any_hints() -> Result<(), Fault> {
    let wants =
        [(0, 0), (1, 0), (2, 1), (u16::MAX, 0)].map(|(cores, priority)| Want { cores, priority });
    let moves =
        [0, 1, 2, 3, 999].map(|cpu| [Occupy(Cpu(cpu)), Occupy(Cpu(cpu)), Release(Cpu(cpu))]);
    // An occupant waits for its own core while a task that is pinned there runs.
    let limits = Limits { idle: 30 * MS, ..Limits::default() };
    let hints = [&wants, moves.as_flattened()].concat();
    Check::new(&SCHEDULER).with_upgrades().with_hints(&hints).with_limits(limits).run()
}

#[test]
fn equals_share_and_a_core_moves_only_once_it_is_released() -> Result<(), Fault> {
    let (mut machine, one, two) = two_processes(4)?;
    assert_eq!(one.want(&mut machine, 9, 0), [1, 2, 3].map(|cpu| Granted(Cpu(cpu))));
    assert_eq!(two.want(&mut machine, 9, 0), []);
    assert_eq!(one.notices(&mut machine), [Reclaimed(Cpu(3))]);
    machine.upgrade(&SCHEDULER)?;
    assert!(machine.hint(one.1, &Release(Cpu(3))));
    assert_eq!(two.notices(&mut machine), [Granted(Cpu(3))]);
    machine.run_for(200 * MS)?;
    assert_eq!([one, two].map(|it| it.notices(&mut machine)), [[], []]);
    Ok(())
}

#[test]
fn a_higher_priority_takes_all_when_the_grace_ends() -> Result<(), Fault> {
    let (mut machine, low, high) = two_processes(3)?;
    low.want(&mut machine, 2, 0);
    high.want(&mut machine, 2, 1);
    machine.run_for(45 * MS)?;
    assert_eq!(high.notices(&mut machine), []);
    machine.upgrade(&SCHEDULER)?;
    machine.run_for(10 * MS)?;
    assert_eq!(high.notices(&mut machine), [Granted(Cpu(2)), Granted(Cpu(1))]);

    low.notices(&mut machine);
    machine.remove(high.1);
    assert_eq!(low.notices(&mut machine), [Granted(Cpu(1)), Granted(Cpu(2))]);
    Ok(())
}

#[test]
fn a_process_can_touch_only_its_own_cores() -> Result<(), Fault> {
    let (mut machine, owner, other) = two_processes(2)?;
    owner.want(&mut machine, 1, 0);
    assert!(!machine.hint(other.1, &Occupy(Cpu(1))) && !machine.hint(other.1, &Release(Cpu(1))));
    assert!(!machine.hint(owner.1, &Occupy(Cpu(0))));
    Ok(())
}

#[test]
fn an_occupant_has_its_core_but_for_tasks_that_are_bound_to_it() -> Result<(), Fault> {
    let (mut machine, owner, _) = two_processes(2)?;
    let [occupant, ..] = [Job::HOG; 5].map(|job| machine.spawn(job));
    owner.want(&mut machine, 1, 0);
    assert!(machine.hint(occupant, &Occupy(Cpu(1))));
    machine.run_for(MS)?;
    machine.take_usage(occupant);
    machine.run_for(1000 * MS)?;
    let (usage, its_core) = (machine.take_usage(occupant), [Cpu(1)].into_iter().collect());
    assert_eq!((usage.runtime, usage.cpus), (1000 * MS, its_core));

    let bound = machine.spawn(Job { allowed: Some(its_core), ..Job::HOG });
    machine.run_for(1000 * MS)?;
    assert!(machine.take_usage(bound).runtime > 100 * MS);
    assert!(machine.take_usage(occupant).runtime > 800 * MS);
    Ok(())
}

#[test]
fn a_process_with_no_core_goes_first_on_the_last_shared_cpu() -> Result<(), Fault> {
    let (mut machine, busy, quiet) = two_processes(2)?;
    assert_eq!(busy.want(&mut machine, 2, 0), [Granted(Cpu(1))]);
    let [occupant, overflow] = [Job { process: busy.0, ..Job::HOG }; 2].map(|it| machine.spawn(it));
    assert!(machine.hint(occupant, &Occupy(Cpu(1))));
    let request = machine.spawn(Job { process: quiet.0, ..Job::periodic(MS, 30 * MS) });
    machine.run_for(100 * MS)?;
    machine.take_usage(request);
    machine.run_for(2000 * MS)?;
    let (request, overflow) = (machine.take_usage(request), machine.take_usage(overflow));
    assert!(request.runtime > 40 * MS && request.longest_wait < MS / 10, "{request:?}");
    assert!(overflow.runtime > 1900 * MS, "{overflow:?}");
    Ok(())
}
