//! Runs the dispersive load on simulated machines of 8 to 80 CPUs, with the counted costs.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use wappa_sched::host::{Observer, set_observer};
use wappa_sched::{Cpu, Declaration, Place, Setup, Topology};
use wappa_sched_sim::{Costs, Fault, Job, Machine};

const US: Duration = Duration::from_micros(1);
const RUN: Duration = Duration::from_secs(1);

/// Counts the policy's locks and readings of gauges, which grow with the CPUs that it searches.
#[derive(Default)]
struct SharedAccesses(Cell<u64>);

impl Observer for SharedAccesses {
    fn acquiring(&self) {
        self.0.update(|count| count + 1);
    }

    fn read(&self, value: u64) -> u64 {
        self.0.update(|count| count + 1);
        value
    }
}

fn main() -> Result<(), Fault> {
    println!(
        "| Policy | Batch job | CPUs | p50, µs | p99, µs | Overhead | Switches | Interrupts | Migrations | Accesses |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for policy in [&wfq::SCHEDULER, &shinjuku::SCHEDULER] {
        for has_batch_job in [false, true] {
            for cpus in [8, 24, 80] {
                run(policy, has_batch_job, cpus)?;
            }
        }
    }
    Ok(())
}

fn run(policy: &Declaration, has_batch_job: bool, cpus: u16) -> Result<(), Fault> {
    let place = |n| Place { cpu: Cpu(n), core: n / 2, cache: n / 10, node: n / 40 };
    let setup = Setup::new(Topology::new((0..cpus).map(place).collect()), "");
    let mut machine = Machine::new(policy, setup, 1)?;
    let mut spawn = |count, job| (0..count).map(|_| machine.spawn(job)).collect::<Vec<_>>();
    // For each CPU, that is about 5,000 short requests a second, and 25 long ones.
    let short = spawn(4 * cpus, Job::periodic(4 * US, 800 * US));
    spawn(cpus, Job::periodic(10_000 * US, 30_000 * US));
    spawn(cpus * u16::from(has_batch_job), Job { nice: 19, ..Job::HOG });
    machine.measure(Costs::COUNTED);
    machine.run_for(RUN / 10)?;
    machine.take_totals();

    let accesses = Rc::new(SharedAccesses::default());
    set_observer(Some(accesses.clone()));
    machine.run_for(RUN)?;
    set_observer(None);

    let totals = machine.take_totals();
    let of_short = totals.responses.iter().filter(|(task, _)| short.binary_search(task).is_ok());
    let mut times: Vec<_> = of_short.map(|(_, time)| time.div_duration_f64(US)).collect();
    times.sort_by(f64::total_cmp);
    let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    let overhead = 100.0 * totals.overhead.div_duration_f64(RUN * cpus.into());
    let [switches, interrupts, migrations, accesses] =
        [totals.switches, totals.interrupts, totals.migrations, accesses.0.get()]
            .map(|count| count as f64 / totals.responses.len() as f64);
    println!(
        "| `{}` | {} | {cpus} | {p50:.0} | {p99:.0} | {overhead:.1}% | {switches:.2} | {interrupts:.2} \
         | {migrations:.2} | {accesses:.0} |",
        policy.name(),
        if has_batch_job { "yes" } else { "no" },
    );
    Ok(())
}
