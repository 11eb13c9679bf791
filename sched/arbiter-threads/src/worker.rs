//! A kernel thread that runs user-level threads.

use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use arbiter::{Hint, Notice};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use wappa_sched::Cpu;

use crate::Thread;
use crate::agent::Link;
use crate::pool::{Body, Pool};

const STACK_BYTES: usize = 256 << 10;
const SPARE_STACKS: usize = 16;

pub enum Role {
    /// Active while the process has no core, or fewer than it wants.
    Spare,
    /// Active while the process has this core.
    Core(Cpu, Arc<dyn Link>),
}

enum Work {
    Notice(Notice),
    Start(Body),
    Resume,
}

struct Worker {
    pool: Arc<Pool>,
    role: Role,
    has_core: bool,
    started: VecDeque<Coroutine<(), (), ()>>,
    stacks: Vec<DefaultStack>,
}

pub fn start(pool: &Arc<Pool>, role: Role) -> io::Result<JoinHandle<()>> {
    let pool = Arc::clone(pool);
    Builder::new().name("worker".into()).spawn(move || {
        Worker { pool, role, has_core: false, started: VecDeque::new(), stacks: Vec::new() }.run();
    })
}

impl Worker {
    fn run(mut self) {
        while let Some(work) = self.next_work() {
            match work {
                Work::Notice(notice) => self.handle_notice(notice),
                Work::Start(body) => self.start(body),
                Work::Resume => {}
            }
            if let Some(thread) = self.started.pop_front() {
                self.resume(thread);
            }
        }
    }

    fn next_work(&self) -> Option<Work> {
        let is_mine = |(Notice::Granted(cpu) | Notice::Reclaimed(cpu)): &Notice| matches!(&self.role, Role::Core(own, _) if own == cpu);
        let mut state = self.pool.state.lock();
        while !state.is_over() {
            if let Some(place) = state.notices.iter().position(is_mine) {
                return state.notices.remove(place).map(Work::Notice);
            }
            let is_short = state.cores < state.wanted_cores.max(1);
            let is_active = self.has_core || (matches!(self.role, Role::Spare) && is_short);
            // A thread cannot move later, so it is left to an idle worker if there is one.
            if is_active
                && (self.started.is_empty() || state.idle_workers == 0)
                && let Some(body) = state.unstarted.pop_front()
            {
                return Some(Work::Start(body));
            }
            if !self.started.is_empty() {
                return Some(Work::Resume);
            }
            if is_active {
                state.idle_workers += 1;
                self.pool.active.wait(&mut state);
                state.idle_workers -= 1;
            } else {
                self.pool.standby.wait(&mut state);
            }
        }
        None
    }

    /// Occupies or releases the worker's core. An error means that the core was taken away
    /// meanwhile, or else the agent reports it.
    fn handle_notice(&mut self, notice: Notice) {
        let Role::Core(cpu, link) = &self.role else { return };
        let has_core = match notice {
            Notice::Granted(_) => link.send(Hint::Occupy(*cpu)).is_ok(),
            Notice::Reclaimed(_) => {
                let _ = link.send(Hint::Release(*cpu));
                false
            }
        };
        let had_core = std::mem::replace(&mut self.has_core, has_core);
        self.pool
            .announce(|it| it.cores = it.cores + usize::from(has_core) - usize::from(had_core));
    }

    fn start(&mut self, body: Body) {
        match self.stacks.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok) {
            Ok(stack) => {
                let thread = Coroutine::with_stack(stack, |yielder, ()| body(&Thread(yielder)));
                self.started.push_back(thread);
            }
            Err(error) => {
                self.pool.report(error);
                self.pool.retire_thread();
            }
        }
    }

    fn resume(&mut self, mut thread: Coroutine<(), (), ()>) {
        match panic::catch_unwind(AssertUnwindSafe(|| thread.resume(()))) {
            Ok(CoroutineResult::Yield(())) => return self.started.push_back(thread),
            Ok(CoroutineResult::Return(())) if self.stacks.len() == SPARE_STACKS => {}
            Ok(CoroutineResult::Return(())) => self.stacks.push(thread.into_stack()),
            Err(_) => self.pool.report(io::Error::other("a user-level thread has panicked")),
        }
        self.pool.retire_thread();
    }
}
