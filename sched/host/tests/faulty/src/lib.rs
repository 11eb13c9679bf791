//! One queue for all CPUs, and every fault that a policy can have, on request.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::{collections::VecDeque, vec, vec::Vec};
use core::hint::{black_box, spin_loop};
use core::{fmt, mem};

use serde::{Deserialize, Serialize};
use wappa_sched::*;

/// With `takeover`, it fails in one of the ways of `take_over` and `take_over_early`.
pub static SCHEDULER: Declaration =
    Declaration::new::<Faulty>(env!("CARGO_PKG_VERSION")).with_options(&["takeover"]);

const SLICE_NS: u64 = 4_000_000;
const LAYOUT: u32 = 1;

/// What a test can ask for. The faults from `Lose` on are triggered when the hint's task next
/// becomes runnable.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Sends the number back, or refuses zero.
    Echo(u32),
    /// Sends the number back from the timer of another CPU, if there is one.
    EchoLater(u32),
    /// Sends back how many refusals of each kind there have been.
    Count,
    /// Panics at once.
    PanicInHint,
    /// Drops the task's token.
    Lose,
    /// Panics under the run-queue lock, with the lock that every CPU needs.
    Panic,
    /// Takes that lock twice.
    Relock,
    /// Makes two CPUs take two locks in opposite orders.
    CrossLocks,
    /// Allocates without end.
    Hoard,
    /// Preempts a CPU that does not exist.
    NoSuchCpu,
    /// Ignores affinity and withdrawals from now on. This is not fatal.
    Careless,
    /// Loops for ever, with the lock that every CPU needs.
    Loop,
    /// Loops for ever in `core`, on an iterator that has no end.
    Search,
    /// Copies a megabyte again and again.
    Copy,
    /// Recurses without end.
    Recurse,
    /// Recurses only 90 deep, but twice at each level.
    Branch,
    /// Panics with a message that takes for ever to write.
    PanicSlowly,
    /// Returns from a hint with a lock held, which only another CPU then takes.
    Forget,
}

#[inline(never)]
fn descend(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(descend(depth + 1)) + 1 }
}

#[inline(never)]
fn branch(depth: u64) -> u64 {
    if depth == 0 { 0 } else { black_box(branch(depth - 1)) | black_box(branch(depth - 1)) }
}

struct Endless;

impl fmt::Display for Endless {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        loop {
            out.write_str("on and ")?;
        }
    }
}

/// The policy.
#[derive(Default)]
pub struct Faulty {
    queue: SpinLock<Queue>,
    cpus: CpuSet,
    takeover: u64,
    is_careless: Gauge,
    /// Stale tokens, wrong CPUs and failed moves.
    refusals: [Gauge; 3],
    crossed: [SpinLock<()>; 2],
    crossers: Gauge,
    forgotten: SpinLock<()>,
}

#[derive(Default)]
struct Queue {
    tokens: VecDeque<Schedulable>,
    armed: Option<(TaskId, Order)>,
    echo: Option<(ProcessId, u32)>,
}

impl Faulty {
    fn another_cpu(&self, cx: &Context<Self>) -> Cpu {
        self.cpus.iter().find(|cpu| *cpu != cx.cpu()).unwrap_or(cx.cpu())
    }

    fn cross_locks(&self, first: usize) {
        let _held = self.crossed[first].lock();
        self.crossers.add(1);
        while self.crossers.get() < 3 {
            spin_loop();
        }
        let _wanted = self.crossed[1 - first].lock();
    }
}

impl Scheduler for Faulty {
    const NAME: &str = "faulty";
    type Hint = Order;
    type Notice = u64;

    fn init(setup: &Setup) -> Result<Faulty, Failure> {
        let takeover = setup.option("takeover")?.unwrap_or(0);
        assert!(takeover != 9, "a planted panic in init");
        Ok(Faulty { cpus: setup.topology.cpus(), takeover, ..Faulty::default() })
    }

    fn select_cpu(&self, _: &Context<Self>, task: &Task, _: Option<Waker>) -> Cpu {
        let is_careless = self.is_careless.get() == 1;
        let kept = task.allowed.iter().find(|cpu| *cpu == task.cpu).or(task.allowed.iter().next());
        kept.filter(|_| !is_careless).unwrap_or(Cpu(9999))
    }

    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, _: Reason) {
        let mut queue = self.queue.lock();
        match queue.armed.take_if(|(task, _)| *task == token.task().id).map(|(_, order)| order) {
            Some(Order::Lose) => return drop(token),
            Some(Order::Panic) => panic!("a planted panic\nin two lines"),
            Some(Order::Relock) => drop(self.queue.lock()),
            Some(Order::Hoard) => loop {
                mem::forget(black_box(Vec::<u8>::with_capacity(100_000)));
            },
            Some(Order::NoSuchCpu) => cx.preempt(Cpu(9999)),
            Some(Order::Loop) => while black_box(true) {}, // the planted loop
            Some(Order::Search) => {
                _ = black_box([1, 2].iter().cycle().find(|it| black_box(**it) == 3))
            }
            Some(Order::Copy) => {
                let (from, mut to) = (vec![1u8; 1 << 20], vec![0u8; 1 << 20]);
                loop {
                    black_box(&mut to).copy_from_slice(black_box(&from));
                }
            }
            Some(Order::Recurse) => _ = black_box(descend(0)),
            Some(Order::Branch) => _ = black_box(branch(black_box(90))),
            Some(Order::PanicSlowly) => panic!("{Endless}"),
            _ => {}
        }
        token.task().allowed.iter().for_each(|cpu| cx.wake(cpu));
        queue.tokens.push_back(token);
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        let tokens = &mut self.queue.lock().tokens;
        let place = tokens.iter().position(|token| token.task().id == task.id)?;
        (self.is_careless.get() == 0).then(|| tokens.remove(place))?
    }

    fn pick(&self, _: &Context<Self>, cpu: Cpu, _: Option<&Current>) -> Pick {
        let tokens = &mut self.queue.lock().tokens;
        // Even when careless, every other pick is right.
        let is_careless = self.is_careless.get() == 1 && self.refusals[1].get().is_multiple_of(2);
        let place = tokens.iter().position(|token| is_careless || token.may_run_on(cpu));
        match place.and_then(|place| tokens.remove(place)) {
            Some(token) => Pick::Run { token, slice_ns: SLICE_NS },
            None => Pick::Keep { slice_ns: SLICE_NS },
        }
    }

    fn timer(&self, cx: &Context<Self>) {
        if self.crossers.get() > 0 {
            self.cross_locks(1);
        }
        drop(self.forgotten.lock());
        if let Some((process, number)) = self.queue.lock().echo.take() {
            cx.notify(process, &number.into());
        }
    }

    fn refused(&self, cx: &Context<Self>, refusal: Refusal) {
        match refusal {
            Refusal::Stale { .. } => self.refusals[0].add(1),
            Refusal::WrongCpu { token, .. } => {
                self.refusals[1].add(1);
                self.task_runnable(cx, token, Reason::Changed);
            }
            Refusal::MoveFailed { .. } => self.refusals[2].add(1),
        }
    }

    fn hint(&self, cx: &Context<Self>, task: &Task, order: Order) -> bool {
        match order {
            Order::Echo(0) => return false,
            Order::Echo(number) => cx.notify(task.process, &number.into()),
            Order::EchoLater(number) => {
                self.queue.lock().echo = Some((task.process, number));
                cx.set_timer(self.another_cpu(cx), 10_000);
            }
            Order::Count => self.refusals.iter().for_each(|it| cx.notify(task.process, &it.get())),
            Order::PanicInHint => panic!("a planted panic in a hint"),
            // Do this in a hint, which holds no run-queue lock. The other CPU might need that lock
            // before its timer fires.
            Order::CrossLocks => {
                self.crossers.add(1);
                cx.set_timer(self.another_cpu(cx), 1_000_000);
                self.cross_locks(0);
            }
            Order::Forget => {
                mem::forget(self.forgotten.lock());
                cx.set_timer(self.another_cpu(cx), 10_000);
            }
            Order::Careless => self.is_careless.set(1),
            fault => self.queue.lock().armed = Some((task.id, fault)),
        }
        true
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let tickets: Vec<_> = self.queue.lock().tokens.iter().map(|token| to.lend(token)).collect();
        to.put(LAYOUT, &tickets)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let tickets: Vec<Ticket> = match self.takeover {
            1 => panic!("a planted panic in the takeover"),
            2 => from.get(LAYOUT + 1)?,
            3 => return Ok(()),
            4 => {
                let _twice = [self.queue.lock(), self.queue.lock()];
                return Ok(());
            }
            5 => loop {
                black_box(());
            },
            _ => from.get(LAYOUT)?,
        };
        let tokens = tickets.into_iter().map(|ticket| from.redeem(ticket));
        self.queue.get_mut().tokens.extend(tokens.collect::<Result<Vec<_>, _>>()?);
        Ok(())
    }

    fn hand_over_early(&self, to: &mut Handover) -> Result<(), Failure> {
        let last = self.queue.lock().tokens.pop_back();
        let Some(ticket) = last.map(|token| to.give(token)) else { return Ok(()) };
        to.put(LAYOUT, &ticket)
    }

    fn take_over_early(&self, from: &mut Takeover) -> Result<(), Failure> {
        let ticket = from.get(LAYOUT)?;
        self.queue.lock().tokens.push_front(from.redeem(ticket)?);
        match self.takeover {
            6 => panic!("a planted panic before the pause"),
            7 => Err(Failure::new("a planted refusal")),
            _ => Ok(()),
        }
    }
}
