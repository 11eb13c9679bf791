// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Waking and preempting CPUs, and their timers.
 *
 * Timers and hints reach the policy outside any BPF program, where scx_bpf_kick_cpu() cannot be
 * called. So the target CPU is interrupted and reschedules itself, which needs no run-queue lock.
 */

#include "host.h"

#include <asm/irq_regs.h>

enum { PENDING_WAKE = 1, PENDING_PREEMPT = 2, PENDING_TIMER = 4 };
/* Special values of pending_timer. Any other value is a delay in nanoseconds. */
enum { TIMER_UNCHANGED = 0, TIMER_CANCELLED = -1 };

#define SHORTEST_TIMER_NS	(2 * NSEC_PER_USEC)
#define SHORT_TIMER_NS		(250 * NSEC_PER_USEC)
#define LONGEST_TIMER_NS	(3600 * NSEC_PER_SEC)

static void reschedule_here(bool preempt)
{
	if (preempt)
		WRITE_ONCE(current->scx.slice, 0);
	if (preempt || is_idle_task(current))
		set_need_resched_current();
}

static void change_timer_here(struct wappa_cpu *cpu, s64 request)
{
	if (request == TIMER_CANCELLED) {
		hrtimer_try_to_cancel(&cpu->timer);
	} else if (request != TIMER_UNCHANGED) {
		cpu->timer_grace_ns = request;
		hrtimer_start(&cpu->timer, request, HRTIMER_MODE_REL_PINNED_HARD);
	}
}

static void run_pending(void *data)
{
	struct wappa_cpu *cpu = data;
	int pending = atomic_xchg(&cpu->pending, 0);

	if (pending & PENDING_TIMER)
		change_timer_here(cpu, atomic64_xchg(&cpu->pending_timer, TIMER_UNCHANGED));
	if (pending & (PENDING_WAKE | PENDING_PREEMPT))
		reschedule_here(pending & PENDING_PREEMPT);
}

static void run_own_pending(struct irq_work *work)
{
	run_pending(container_of(work, struct wappa_cpu, own_work));
}

/*
 * Posts work to a CPU, which does it once its interrupts are enabled. Only the first pending bit
 * sends an interrupt.
 */
static void post_request(u16 number, int request)
{
	struct wappa_cpu *cpu = per_cpu_ptr(&wappa_cpus, number);

	if (atomic_fetch_or(request, &cpu->pending))
		return;
	if (number == smp_processor_id())
		irq_work_queue(&cpu->own_work);
	else
		smp_call_function_single_async(number, &cpu->remote_call);
}

void wappa_sched_reschedule(u16 cpu, bool preempt)
{
	__this_cpu_sub(wappa_sched_steps_left, WAPPA_ACTION_STEPS);
	if (cpu == smp_processor_id() && this_cpu_read(wappa_cpus.is_outside_schedule))
		reschedule_here(preempt);
	else
		post_request(cpu, preempt ? PENDING_PREEMPT : PENDING_WAKE);
}
EXPORT_SYMBOL_GPL(wappa_sched_reschedule);

static void change_timer(u16 number, s64 request)
{
	struct wappa_cpu *cpu = per_cpu_ptr(&wappa_cpus, number);

	__this_cpu_sub(wappa_sched_steps_left, WAPPA_ACTION_STEPS);
	if (number == smp_processor_id()) {
		atomic64_set(&cpu->pending_timer, TIMER_UNCHANGED);
		change_timer_here(cpu, request);
	} else {
		atomic64_set(&cpu->pending_timer, request);
		post_request(number, PENDING_TIMER);
	}
}

void wappa_sched_set_timer(u16 cpu, u64 after_ns)
{
	change_timer(cpu, clamp_t(u64, after_ns, SHORTEST_TIMER_NS, LONGEST_TIMER_NS));
}
EXPORT_SYMBOL_GPL(wappa_sched_set_timer);

void wappa_sched_cancel_timer(u16 cpu)
{
	change_timer(cpu, TIMER_CANCELLED);
}
EXPORT_SYMBOL_GPL(wappa_sched_cancel_timer);

/*
 * If slices were shorter than a task switch, no task would make progress. So a short timer that
 * finds its task still in the kernel is postponed, for twice as long each time.
 */
static bool is_too_early(const struct wappa_cpu *cpu)
{
	struct pt_regs *interrupted = get_irq_regs();

	return cpu->timer_grace_ns < SHORT_TIMER_NS && !is_idle_task(current) &&
	       !(interrupted && user_mode(interrupted));
}

static enum hrtimer_restart expire(struct hrtimer *timer)
{
	struct wappa_cpu *cpu = container_of(timer, struct wappa_cpu, timer);

	/* It has been moved here from a CPU that went offline, as all do in a suspend. */
	if (cpu->number != smp_processor_id()) {
		change_timer(cpu->number, SHORTEST_TIMER_NS);
		return HRTIMER_NORESTART;
	}
	if (is_too_early(cpu)) {
		hrtimer_set_expires(timer, ktime_get() + cpu->timer_grace_ns);
		cpu->timer_grace_ns *= 2;
		return HRTIMER_RESTART;
	}
	guard(wappa_gate)(cpu);
	cpu->is_outside_schedule = true;
	cpu->request.now_ns = local_clock();
	if (cpu->instance)
		wappa_tell(cpu, WAPPA_TIMER);
	return HRTIMER_NORESTART;
}

void wappa_cpus_init(void)
{
	unsigned int number;

	for_each_possible_cpu(number) {
		struct wappa_cpu *cpu = per_cpu_ptr(&wappa_cpus, number);

		cpu->number = number;
		per_cpu(wappa_sched_lock_holder, number) = number + 1;
		cpu->own_work = IRQ_WORK_INIT_HARD(run_own_pending);
		INIT_CSD(&cpu->remote_call, run_pending, cpu);
		hrtimer_setup(&cpu->timer, expire, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	}
}

/* No interrupt could tell the CPU of the work that was posted while it was offline. */
void wappa_cpu_came_online(unsigned int number)
{
	smp_call_function_single(number, run_pending, per_cpu_ptr(&wappa_cpus, number), true);
}

static void do_nothing(void *unused)
{
}

/*
 * Waits for the work that is still pending on each CPU, and cancels the timers. No policy may be
 * running.
 */
void wappa_cpus_quiesce(void)
{
	unsigned int number;

	for_each_possible_cpu(number) {
		struct wappa_cpu *cpu = per_cpu_ptr(&wappa_cpus, number);

		/*
		 * A CPU runs synchronous calls before asynchronous ones, so only the second call is
		 * sure to come after remote_call.
		 */
		smp_call_function_single(number, do_nothing, NULL, true);
		smp_call_function_single(number, do_nothing, NULL, true);
		irq_work_sync(&cpu->own_work);
		hrtimer_cancel(&cpu->timer);
		/* A CPU that went offline has not run its pending work. */
		atomic_set(&cpu->pending, 0);
	}
}
