//! The simulated kernel. It turns events into calls to the policy, in the orders that
//! `wappa_sched::host` lists, and carries out the answers.

use std::time::Duration;

use wappa_sched::host::{Action, Answer, Call, Event};
use wappa_sched::{Cpu, CpuSet, Current, End, GroupId, Reason, Stop, TaskId, Waker};

use crate::machine::{Appointment, Machine, State, Thread};
use crate::nanoseconds;

pub const TICK_NS: u64 = 4_000_000;
/// How long an interrupt takes to arrive. Other CPUs go on deciding meanwhile.
const INTERRUPT_NS: std::ops::Range<u64> = 500..3000;
/// One pick in this many loses a race with a change of its task, and turns out to be stale.
const STALE_PICK_RARITY: u32 = 500;

#[derive(Clone, Copy)]
pub enum Happening {
    SleepEnds(TaskId),
    BurstEnds(Cpu),
    Tick(Cpu),
    Timer(Cpu),
    Wake(Cpu),
    Preempt(Cpu),
    /// A higher scheduling class gives the CPU back.
    Return(Cpu),
}

impl Machine {
    pub(crate) fn plan(&mut self, after_ns: u64, happening: Happening) -> Appointment {
        self.planned += 1;
        let appointment = (self.now_ns.saturating_add(after_ns), self.planned);
        self.agenda.insert(appointment, happening);
        appointment
    }

    fn call_off(&mut self, appointment: Option<Appointment>) {
        appointment.inspect(|appointment| _ = self.agenda.remove(appointment));
    }

    pub(crate) fn interrupt(&mut self, happening: Happening) {
        let delay_ns = self.random.u64(INTERRUPT_NS);
        self.plan(delay_ns, happening);
    }

    pub(crate) fn vary(&mut self, mean: Duration) -> u64 {
        let mean_ns = nanoseconds(mean);
        self.random.u64(mean_ns / 2..=mean_ns + mean_ns / 2).max(1)
    }

    pub(crate) fn run_until(&mut self, end_ns: u64) {
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end_ns) {
            self.now_ns = next.key().0;
            let happening = next.remove();
            if self.postpone(happening) {
                continue;
            }
            match happening {
                Happening::SleepEnds(task) => self.wake(task),
                Happening::BurstEnds(cpu) => self.end_burst(cpu),
                Happening::Tick(cpu) => self.tick(cpu),
                Happening::Timer(cpu) => {
                    self.take_interrupt(cpu, self.costs.timer);
                    self.call(cpu, Event::Timer);
                }
                Happening::Wake(cpu) if self.core(cpu).current.is_some() => {}
                Happening::Wake(cpu) | Happening::Preempt(cpu) => {
                    self.take_interrupt(cpu, self.costs.interrupt);
                    self.pick(cpu, Stop::Preempted);
                }
                Happening::Return(cpu) => {
                    self.core(cpu).is_borrowed = false;
                    self.pick(cpu, Stop::Preempted);
                }
            }
        }
        self.now_ns = end_ns;
    }

    /// An interrupt waits while its CPU is busy in the kernel.
    fn postpone(&mut self, happening: Happening) -> bool {
        let (Happening::Timer(cpu) | Happening::Wake(cpu) | Happening::Preempt(cpu)) = happening
        else {
            return false;
        };
        let busy_ns = self.busy_ns(cpu);
        match happening {
            _ if busy_ns == 0 => return false,
            Happening::Timer(_) => self.core(cpu).timer = Some(self.plan(busy_ns, happening)),
            _ => _ = self.plan(busy_ns, happening),
        }
        true
    }

    fn busy_ns(&self, cpu: Cpu) -> u64 {
        self.cores[cpu.index()].charged_at_ns.saturating_sub(self.now_ns)
    }

    fn take_interrupt(&mut self, cpu: Cpu, cost: Duration) {
        self.count(|totals| totals.interrupts += 1);
        self.spend(cpu, cost);
    }

    /// Plans when the task on `cpu`, which must have been charged, will have done its burst.
    pub(crate) fn plan_burst_end(&mut self, cpu: Cpu) {
        let Some(id) = self.core(cpu).current else { return };
        let after_ns = self.busy_ns(cpu) + self.thread(id).work_ns;
        let new = self.plan(after_ns, Happening::BurstEnds(cpu));
        let old = self.core(cpu).burst_end.replace(new);
        self.call_off(old);
    }

    pub(crate) fn call(&mut self, cpu: Cpu, event: Event) -> Answer {
        let group = subject(&event).map_or(GroupId::ROOT, |task| self.thread(task).group);
        let call = Call { cpu, now_ns: self.now_ns, event };
        let (answer, actions) = self.policy.call(call, group, &self.groups);
        for action in actions {
            match action {
                Action::Wake(cpu) => self.interrupt(Happening::Wake(cpu)),
                Action::Preempt(cpu) => self.interrupt(Happening::Preempt(cpu)),
                Action::SetTimer { cpu, after_ns } => self.set_timer(cpu, Some(after_ns)),
                Action::CancelTimer(cpu) => self.set_timer(cpu, None),
                Action::Notify { process, message } => self.notices.push((process, message)),
            }
        }
        answer
    }

    fn set_timer(&mut self, cpu: Cpu, after_ns: Option<u64>) {
        let new = after_ns.map(|ns| self.plan(ns.max(INTERRUPT_NS.start), Happening::Timer(cpu)));
        let old = std::mem::replace(&mut self.core(cpu).timer, new);
        self.call_off(old);
    }

    /// Ends a sleep, from a random CPU and on behalf of whatever runs there.
    pub(crate) fn wake(&mut self, id: TaskId) {
        let task = self.thread(id).task;
        let from = self.any_of(self.online);
        self.thread(id).woken_at_ns = self.now_ns;
        self.spend(from, self.costs.wakeup);
        let waker = self.core(from).current.map(|id| Waker { id, will_sleep: self.random.bool() });
        let selected = match task.allowed.len() {
            1 => task.cpu,
            _ => match self.call(from, Event::SelectCpu { task, waker }) {
                Answer::Cpu(cpu) => cpu,
                _ => task.cpu,
            },
        };
        // The task cannot start before its waker has done the work.
        self.thread(id).ready_at_ns = self.now_ns + self.busy_ns(from);
        self.enqueue(id, selected, Reason::Woken, self.now_ns);
    }

    pub(crate) fn any_of(&mut self, cpus: CpuSet) -> Cpu {
        cpus.iter().nth(self.random.usize(..cpus.len())).unwrap_or(Cpu(0))
    }

    /// Makes a task wait on `cpu`, or wherever it is allowed.
    fn enqueue(&mut self, id: TaskId, cpu: Cpu, why: Reason, since_ns: u64) {
        let allowed = self.thread(id).task.allowed;
        let cpu = if allowed.contains(cpu) { cpu } else { self.any_of(allowed) };
        self.migrate(id, cpu);
        self.serials = self.serials.wrapping_add(1);
        let (serial, task) = (self.serials, self.thread(id).task);
        self.thread(id).state = State::Waiting { serial, since_ns };
        self.call(cpu, Event::Runnable { task, serial, why });
        self.interrupt(Happening::Wake(cpu));
    }

    fn migrate(&mut self, id: TaskId, to: Cpu) {
        let from = std::mem::replace(&mut self.thread(id).task.cpu, to);
        if from != to {
            self.count(|totals| totals.migrations += 1);
            let task = self.thread(id).task;
            self.call(to, Event::Migrated { task, from });
        }
    }

    /// Charges the elapsed time to the task on `cpu`, and returns that task.
    pub(crate) fn charge(&mut self, cpu: Cpu) -> Option<&mut Thread> {
        let core = &mut self.cores[cpu.index()];
        let ran_ns = self.now_ns.saturating_sub(core.charged_at_ns);
        core.charged_at_ns += ran_ns;
        let thread = &mut self.threads[core.current?.0 as usize];
        thread.task.runtime_ns += ran_ns;
        thread.work_ns -= ran_ns;
        thread.usage.runtime += Duration::from_nanos(ran_ns);
        if ran_ns > 0 {
            thread.usage.cpus.insert(cpu);
        }
        Some(thread)
    }

    fn tick(&mut self, cpu: Cpu) {
        self.plan(TICK_NS, Happening::Tick(cpu));
        let Some(&mut Thread { task, .. }) = self.charge(cpu) else { return };
        self.spend(cpu, self.costs.timer);
        self.call(cpu, Event::Tick(task));
        if self.core(cpu).slice_end_ns <= self.now_ns {
            self.pick(cpu, Stop::Preempted);
        }
    }

    /// Asks the policy what `cpu` is to run. If the current task is replaced, it stops with the
    /// reason `why`.
    fn pick(&mut self, cpu: Cpu, why: Stop) {
        while !self.core(cpu).is_borrowed {
            let has_yielded = why == Stop::Yielded;
            let current = self.charge(cpu).map(|it| Current { task: it.task, has_yielded });
            match self.call(cpu, Event::Pick { cpu, current }) {
                Answer::Run { task, serial, slice_ns } => {
                    if self.random.u32(..STALE_PICK_RARITY) == 0 {
                        self.renew_token(task);
                    }
                    if self.thread(task).waits_under(serial) {
                        self.put_back(cpu, why);
                        self.core(cpu).slice_end_ns = self.now_ns + slice_ns;
                        return self.start(task, cpu);
                    }
                    self.call(cpu, Event::Stale(task));
                }
                Answer::Keep { slice_ns } => {
                    return self.core(cpu).slice_end_ns = self.now_ns + slice_ns;
                }
                // Putting a task back makes its CPU pick again.
                _ => return self.put_back(cpu, why),
            }
        }
    }

    fn start(&mut self, id: TaskId, cpu: Cpu) {
        self.migrate(id, cpu);
        self.charge(cpu);
        self.count(|totals| totals.switches += 1);
        let ready_at_ns = self.thread(id).ready_at_ns;
        self.core(cpu).charged_at_ns = self.core(cpu).charged_at_ns.max(ready_at_ns);
        self.spend(cpu, self.costs.switch);
        let now_ns = self.now_ns + self.busy_ns(cpu);
        let thread = self.thread(id);
        if let State::Waiting { since_ns, .. } =
            std::mem::replace(&mut thread.state, State::Running)
        {
            let wait = Duration::from_nanos(now_ns - since_ns);
            thread.usage.longest_wait = thread.usage.longest_wait.max(wait);
        }
        let task = thread.task;
        self.core(cpu).current = Some(id);
        self.plan_burst_end(cpu);
        self.call(cpu, Event::Running(task));
    }

    fn stop(&mut self, cpu: Cpu, why: Stop) -> Option<TaskId> {
        let thread = self.charge(cpu)?;
        thread.state = State::Asleep(None);
        let (task, burst_end) = (thread.task, self.core(cpu).burst_end.take());
        self.call_off(burst_end);
        self.core(cpu).current = None;
        self.call(cpu, Event::Stopped { task, why });
        Some(task.id)
    }

    /// Makes the task on `cpu` wait, if there is one.
    fn put_back(&mut self, cpu: Cpu, why: Stop) {
        let reason = if why == Stop::Yielded { Reason::Yielded } else { Reason::Preempted };
        if let Some(task) = self.stop(cpu, why) {
            self.enqueue(task, cpu, reason, self.now_ns);
        }
    }

    fn end_burst(&mut self, cpu: Cpu) {
        let Some(&mut Thread { task, job, woken_at_ns, .. }) = self.charge(cpu) else { return };
        let work_ns = self.vary(job.work);
        self.thread(task.id).work_ns = work_ns;
        self.thread(task.id).job.bursts = job.bursts.saturating_sub(1);
        if job.bursts > 1 && job.sleep.is_zero() {
            self.plan_burst_end(cpu);
            return self.pick(cpu, Stop::Yielded);
        }
        let response = Duration::from_nanos(self.now_ns - woken_at_ns);
        self.count(|totals| totals.responses.push((task.id, response)));
        self.stop(cpu, Stop::Blocked);
        self.pick(cpu, Stop::Preempted);
        if job.bursts > 1 {
            let sleep_ns = self.vary(job.sleep);
            let alarm = self.plan(sleep_ns, Happening::SleepEnds(task.id));
            self.thread(task.id).state = State::Asleep(Some(alarm));
        } else {
            self.end(task.id, End::Dead);
        }
    }

    fn end(&mut self, id: TaskId, why: End) {
        self.thread(id).state = State::Ended;
        let task = self.thread(id).task;
        self.call(task.cpu, Event::Ended { task, why });
    }

    /// Gives a task that waits a new token.
    fn renew_token(&mut self, id: TaskId) {
        if let Thread { task, state: State::Waiting { since_ns, .. }, .. } = *self.thread(id) {
            self.call(task.cpu, Event::Withdrawn(task));
            self.enqueue(id, task.cpu, Reason::Changed, since_ns);
        }
    }

    pub(crate) fn depart(&mut self, id: TaskId) {
        let Thread { task, state, .. } = *self.thread(id);
        match state {
            State::Ended => return,
            State::Asleep(alarm) => self.call_off(alarm),
            State::Waiting { .. } => _ = self.call(task.cpu, Event::Withdrawn(task)),
            State::Running => {
                self.stop(task.cpu, Stop::Preempted);
                self.interrupt(Happening::Wake(task.cpu));
            }
        }
        self.end(id, End::Departed);
    }

    /// Gives a task another priority and affinity.
    pub(crate) fn change(&mut self, id: TaskId, nice: i8, allowed: CpuSet) {
        let Thread { task: old, state, .. } = *self.thread(id);
        if state == State::Running {
            self.stop(old.cpu, Stop::Preempted);
        }
        let task = &mut self.thread(id).task;
        (task.nice, task.allowed) = (nice, allowed);
        let task = *task;
        self.call(task.cpu, Event::PriorityChanged(task));
        self.call(task.cpu, Event::AffinityChanged(task));
        self.renew_token(id);
        if state == State::Running {
            self.start(id, task.cpu);
            if !allowed.contains(task.cpu) {
                self.borrow(task.cpu, INTERRUPT_NS.end);
            }
        }
    }

    pub(crate) fn regroup(&mut self, id: TaskId, group: GroupId) {
        let Thread { task, state, .. } = *self.thread(id);
        if state == State::Running {
            self.stop(task.cpu, Stop::Preempted);
        }
        self.thread(id).group = group;
        self.renew_token(id);
        if state == State::Running {
            self.start(id, task.cpu);
        }
    }

    /// Gives a CPU to a higher scheduling class for a while, without asking the policy.
    pub(crate) fn borrow(&mut self, cpu: Cpu, for_ns: u64) {
        if !std::mem::replace(&mut self.core(cpu).is_borrowed, true) {
            self.put_back(cpu, Stop::Preempted);
            self.plan(for_ns, Happening::Return(cpu));
        }
    }
}

/// The task that an event is about.
fn subject(event: &Event) -> Option<TaskId> {
    match *event {
        Event::New(task)
        | Event::Withdrawn(task)
        | Event::Running(task)
        | Event::PriorityChanged(task)
        | Event::AffinityChanged(task)
        | Event::Tick(task)
        | Event::SelectCpu { task, .. }
        | Event::Runnable { task, .. }
        | Event::Stopped { task, .. }
        | Event::Migrated { task, .. }
        | Event::Ended { task, .. }
        | Event::Hint { task, .. } => Some(task.id),
        Event::Pick { current, .. } => current.map(|it| it.task.id),
        Event::MoveFailed { task, .. } => Some(task),
        Event::Timer | Event::Stale(_) => None,
    }
}

impl Thread {
    pub fn waits_under(&self, token: u32) -> bool {
        matches!(self.state, State::Waiting { serial, .. } if serial == token)
    }
}
