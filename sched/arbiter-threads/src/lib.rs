//! User-level threads, on as many cores as their load needs and [`arbiter`] grants.
//!
//! ```
//! # fn main() -> std::io::Result<()> {
//! use arbiter_threads::Runtime;
//!
//! let runtime = Runtime::arbitrated(0).or_else(|_| Runtime::fixed(2))?;
//! runtime.spawn(|thread| {
//!     println!("one");
//!     thread.yield_now();
//!     println!("two");
//! });
//! runtime.finish()
//! # }
//! ```
//!
//! A *worker* is a kernel thread that runs user-level threads in turn, each on a stack of its own.
//! There is one for each core, and a spare that works while the process has too few. The *agent* asks
//! for cores, and passes the arbiter's notices on to the workers.
//!
//! A thread stays with the worker that starts it, so it may keep anything across a yield. A worker
//! gives a core back at the next yield, and finishes what it has started on the shared CPUs.

#![forbid(unsafe_code)]

mod agent;
mod pool;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use arbiter::{Arbiter, Hint};
use corosensei::Yielder;
use wappa_sched::Client;

use crate::agent::Link;
use crate::pool::Pool;
use crate::worker::Role;

/// A user-level thread's view of itself.
pub struct Thread<'a>(&'a Yielder<(), ()>);

impl Thread<'_> {
    /// Lets other threads run. Threads are never preempted, so long computations should call this
    /// regularly.
    pub fn yield_now(&self) {
        self.0.suspend(());
    }
}

/// Runs user-level threads. A process can have only one arbitrated runtime. Dropping a runtime
/// waits for its threads.
pub struct Runtime {
    pool: Arc<Pool>,
    kernel_threads: Vec<JoinHandle<()>>,
}

impl Runtime {
    /// A runtime that asks `arbiter` for cores with this priority. It fails if that is not running.
    pub fn arbitrated(priority: u8) -> io::Result<Self> {
        Self::linked(Arc::new(Client::<Arbiter>::connect()?), priority)
    }

    /// A runtime with a fixed number of workers, at least one, under any scheduler.
    pub fn fixed(workers: usize) -> io::Result<Self> {
        let mut runtime = Self { pool: Arc::default(), kernel_threads: Vec::new() };
        for _ in 0..workers.max(1) {
            runtime.kernel_threads.push(worker::start(&runtime.pool, Role::Spare)?);
        }
        Ok(runtime)
    }

    fn linked(link: Arc<dyn Link>, priority: u8) -> io::Result<Self> {
        // This finds out at once whether the process is under the policy.
        link.send(Hint::Want { cores: 0, priority })?;
        let mut runtime = Self::fixed(1)?;
        let pool = Arc::clone(&runtime.pool);
        let agent = move || agent::run(&pool, &link, priority);
        runtime.kernel_threads.push(Builder::new().name("core agent".into()).spawn(agent)?);
        Ok(runtime)
    }

    /// Starts a thread, with a stack of 256 KiB.
    pub fn spawn(&self, body: impl FnOnce(&Thread) + Send + 'static) {
        self.pool.submit(Box::new(body));
    }

    /// How many granted cores the workers occupy.
    pub fn cores(&self) -> usize {
        self.pool.state.lock().cores
    }

    /// Waits for all threads, and gives the cores back.
    ///
    /// It fails if a thread has panicked or got no stack, or if the arbiter has gone. In each case
    /// the other threads have still run.
    pub fn finish(self) -> io::Result<()> {
        let pool = Arc::clone(&self.pool);
        drop(self);
        pool.state.lock().first_error.take().map_or(Ok(()), Err)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.pool.announce(|state| state.is_closing = true);
        // If a thread panicked, the panic hook has already reported it.
        self.kernel_threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
