//! The interface for hosts, which run policies: the kernel host, the simulator and replay. A policy
//! needs none of it.
//!
//! A host turns what happens into [`Call`]s, gives them to a [`Driver`], and carries out the
//! [`Answer`] and the [`Action`]s. The driver alone makes tokens, and checks all that can be
//! checked without knowing the tasks. The host must do the rest:
//!
//! - Give each [`Event::Runnable`] a serial that is new for its task's id.
//! - Run a picked task only if it still waits under the answer's serial. Otherwise send
//!   [`Event::Stale`], and pick again.
//! - Send [`Event::Withdrawn`] before a task with a valid token becomes runnable, runs or ends.
//! - Make one call at a time on each CPU, and none during an upgrade.
//!
//! The kernel makes its calls in these orders, with `Migrated` before any `Runnable` or `Running`
//! on a new CPU:
//!
//! ```text
//! a task wakes           SelectCpu, Runnable; then its CPU picks, if that is idle
//! it blocks              Stopped, Pick, Running(next)
//! its slice ends         Pick(current); unless Keep: Stopped, Runnable, Running(next)
//! it changes, waiting    PriorityChanged or AffinityChanged, Withdrawn, Runnable
//! it changes, running    Stopped, PriorityChanged or AffinityChanged, Running
//! it exits               Stopped, Pick, Running(next), Ended
//! ```

mod call;
pub(crate) mod driver;
pub(crate) mod encoding;
pub mod trace;
#[cfg(not(target_os = "none"))]
pub mod watchdog;

pub use self::call::{Action, Answer, Call, Event, GroupField, Host, Message};
pub use self::driver::{Driver, MAX_SLICE_NS};
#[cfg(not(target_os = "none"))]
pub use crate::sys::{Observer, set_observer};
