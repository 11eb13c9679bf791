//! A simulated machine on which `cargo test` runs a scheduling policy.
//!
//! [`Check`] puts any policy through a set of loads on 2 to 80 CPUs, and fails if it loses a task,
//! starves one, leaves a CPU idle while a task waits, or does not return from a call:
//!
//! ```no_run
//! # fn test(scheduler: &wappa_sched::Declaration) -> Result<(), wappa_sched_sim::Fault> {
//! wappa_sched_sim::Check::new(scheduler).with_upgrades().run()
//! # }
//! ```
//!
//! A [`Machine`] runs tasks of a test's own choosing, with the same checks. One seed decides all
//! that is random, so every run repeats. Calls never overlap: the simulator finds wrong decisions,
//! but no race inside a call. They take no time, unless the machine is given [`Costs`].

mod audit;
mod check;
mod costs;
mod job;
mod kernel;
mod machine;
mod policy;
mod upgrade;

pub use audit::{Fault, FaultKind, Limits};
pub use check::Check;
pub use costs::{Costs, Totals};
pub use job::{Job, Usage};
pub use machine::Machine;

fn nanoseconds(time: std::time::Duration) -> u64 {
    // The cap is long enough to stand for "for ever", and small enough not to overflow in sums.
    time.as_nanos().min(1 << 60) as u64
}
