//! The policy on the simulator.

use std::time::Duration;

use roundrobin::SCHEDULER;
use wappa_sched::{Setup, Topology};
use wappa_sched_sim::{Check, Fault, Job, Machine};

#[test]
fn it_bears_every_load() -> Result<(), Fault> {
    Check::new(&SCHEDULER).with_upgrades().run()
}

#[test]
fn three_tasks_get_a_third_of_a_cpu_each() -> Result<(), Fault> {
    let mut machine = Machine::new(&SCHEDULER, Setup::new(Topology::flat(1), ""), 1)?;
    let tasks = [Job::HOG; 3].map(|job| machine.spawn(job));
    machine.run_for(Duration::from_secs(3))?;
    for usage in tasks.map(|task| machine.take_usage(task)) {
        assert!((950..1050).contains(&usage.runtime.as_millis()), "{usage:?}");
    }
    Ok(())
}
