//! Write a Linux CPU scheduler once, in safe Rust.
//!
//! A policy implements [`Scheduler`] and exports a [`Declaration`] as `pub static SCHEDULER`. The
//! same code then runs in the kernel, in the simulator and under replay.
//!
//! ```
//! use std::collections::VecDeque;
//! use wappa_sched::*;
//!
//! pub static SCHEDULER: Declaration = Declaration::new::<Fifo>("1.0");
//!
//! /// Each CPU runs its tasks in turn.
//! struct Fifo(PerCpu<SpinLock<VecDeque<Schedulable>>>);
//!
//! impl Scheduler for Fifo {
//!     const NAME: &str = "fifo";
//!     type Hint = Nothing;
//!     type Notice = Nothing;
//!
//!     fn init(setup: &Setup) -> Result<Fifo, Failure> {
//!         Ok(Fifo(PerCpu::new(&setup.topology, |_| SpinLock::default())))
//!     }
//!
//!     fn task_runnable(&self, _: &Context<Self>, token: Schedulable, _: Reason) {
//!         self.0[token.task().cpu].lock().push_back(token);
//!     }
//!
//!     fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
//!         let mut queue = self.0[task.cpu].lock();
//!         let place = queue.iter().position(|token| token.task().id == task.id)?;
//!         queue.remove(place)
//!     }
//!
//!     fn pick(&self, _: &Context<Self>, cpu: Cpu, _: Option<&Current>) -> Pick {
//!         let slice_ns = 4_000_000;
//!         match self.0[cpu].lock().pop_front() {
//!             Some(token) => Pick::Run { token, slice_ns },
//!             None => Pick::Keep { slice_ns },
//!         }
//!     }
//! }
//! ```

#![no_std]

extern crate alloc;
#[cfg(not(target_os = "none"))]
extern crate std;

#[cfg(not(target_os = "none"))]
mod client;
mod context;
mod cpus;
mod declaration;
mod group;
#[doc(hidden)]
pub mod host;
mod scheduler;
mod sync;
#[cfg_attr(target_os = "none", path = "sys/kernel.rs")]
#[cfg_attr(not(target_os = "none"), path = "sys/user.rs")]
mod sys;
mod task;
mod upgrade;

#[cfg(not(target_os = "none"))]
pub use client::{Client, Thread};
pub use context::{Context, Nothing};
pub use cpus::{Cpu, CpuSet, Place, Topology};
pub use declaration::{Declaration, Failure, Setup};
pub use group::{Group, GroupId, Limit};
pub use scheduler::{Current, End, Pick, Reason, Refusal, Scheduler, Stop, Waker};
pub use sync::{Gauge, PerCpu, SpinGuard, SpinLock, TaskMap};
pub use task::{ProcessId, Schedulable, Task, TaskId};
pub use upgrade::{Handover, Takeover, Ticket};
