// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Translates sched_ext's callbacks into a policy's events.
 *
 * Each task has a slot, whose index is the task's id. The slot's serial is odd while the policy
 * holds a valid token for the task. Making it even spends the token. That is done either by a CPU
 * that claims its pick, or by the task's own next event, which then withdraws the token from the
 * policy. So no dequeue callback is needed.
 *
 * During CPU hotplug, a task can be on a CPU that is not in the policy's topology. sched_ext's own
 * queue serves it there, and to the policy it seems asleep.
 *
 * The callbacks that return bool return false once the policy has failed. All run with interrupts
 * off.
 */

#include "host.h"

#include <linux/vmalloc.h>

#define MAX_TASKS	(1 << 18)
#define NOWHERE		U16_MAX
#define IDLE_NICE	20

/* What the shim does with a task that has become runnable. Keep shim.bpf.c in step. */
enum { ENQUEUE_FAILED, ENQUEUE_HELD, ENQUEUE_LOCALLY };

struct slot {
	/*
	 * Tasks are freed after an RCU grace period, so this pointer is safe to use while
	 * interrupts stay off.
	 */
	struct task_struct *task;
	/* The runtime up to which its group has been charged. */
	u64 charged_ns;
	u32 serial;
	u32 group;
	/* The CPU that the policy was last told of, and the CPU that it has sent the task to. */
	u16 cpu, bound_for;
	/* The wappa_why of its next wait. */
	u8 why;
	s8 nice;
	bool is_running, has_yielded, is_throttled;
};

static struct slot *slots;
static DECLARE_BITMAP(ids_in_use, MAX_TASKS);

/*
 * sched_ext leaves dsq_vtime to the scheduler, and zeroes it outside one. We keep the id + 1 there.
 */
static struct slot *slot_of(const struct task_struct *task)
{
	u64 id = task->scx.dsq_vtime - 1;

	return likely(id < MAX_TASKS) ? &slots[id] : NULL;
}

static s8 nice_of(const struct task_struct *task)
{
	return task->policy == SCHED_IDLE ? IDLE_NICE : task_nice(task);
}

static __always_inline void describe(struct wappa_cpu *cpu, const struct task_struct *task,
				     const struct slot *slot)
{
	struct wappa_task *facts = &cpu->request.task;
	const unsigned long *allowed = cpumask_bits(task->cpus_ptr);

	static_assert(NR_CPUS >= WAPPA_MAX_CPUS);
	facts->id = task->scx.dsq_vtime - 1;
	facts->process = task->tgid;
	facts->runtime_ns = task->se.sum_exec_runtime;
#pragma GCC unroll 4
	for (int word = 0; word < ARRAY_SIZE(facts->allowed); word++)
		facts->allowed[word] = allowed[word] & wappa_online[word];
	facts->cpu = slot->cpu;
	facts->nice = slot->nice;
	facts->is_kernel = task->flags & PF_KTHREAD;
	cpu->request.group = slot->group;
}

/* Takes this CPU's gate for the rest of the block, and describes the task in the request. */
#define BEGIN_EVENT(cpu, task, slot, time, outside_schedule)		\
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);		\
	guard(wappa_gate)(cpu);						\
	cpu->request.now_ns = (time);					\
	cpu->is_outside_schedule = (outside_schedule);			\
	describe(cpu, task, slot)

static __always_inline bool tell(struct wappa_cpu *cpu, enum wappa_op op)
{
	return wappa_tell(cpu, op) >= 0;
}

static bool spend(struct slot *slot, u32 serial)
{
	return serial & 1 && cmpxchg(&slot->serial, serial, serial + 1) == serial;
}

/*
 * Tells the policy of a withdrawn token, a failed move or a migration since the task's last event.
 */
static __always_inline void catch_up(struct wappa_cpu *cpu, const struct task_struct *task,
				     struct slot *slot)
{
	u16 now_on = task_cpu(task), bound_for = READ_ONCE(slot->bound_for);

	if (unlikely(spend(slot, READ_ONCE(slot->serial))))
		tell(cpu, WAPPA_WITHDRAWN);
	WRITE_ONCE(slot->bound_for, NOWHERE);
	if (unlikely(bound_for != NOWHERE && bound_for != now_on)) {
		cpu->request.other_cpu = bound_for;
		tell(cpu, WAPPA_MOVE_FAILED);
	}
	if (now_on != slot->cpu) {
		cpu->request.other_cpu = slot->cpu;
		cpu->request.task.cpu = slot->cpu = now_on;
		tell(cpu, WAPPA_MIGRATED);
	}
}

/* Whether the task is on a CPU that the policy does not know. If so, its token is withdrawn. */
static __always_inline bool is_outside_topology(struct wappa_cpu *cpu,
						const struct task_struct *task, struct slot *slot)
{
	if (task_cpu(task) == slot->cpu || likely(wappa_is_in_topology(task_cpu(task))))
		return false;
	if (spend(slot, READ_ONCE(slot->serial)))
		tell(cpu, WAPPA_WITHDRAWN);
	return true;
}

static u16 cpu_in_topology(const struct task_struct *task)
{
	unsigned int cpu = task_cpu(task);

	return wappa_is_in_topology(cpu) ? cpu : WAPPA_BOOT_CPU;
}

static noinline void enforce_limits(struct task_struct *task, struct slot *slot, bool will_run)
{
	u64 ran_ns = task->se.sum_exec_runtime - slot->charged_ns;

	slot->charged_ns += ran_ns;
	if (wappa_charge_group(slot->group, ran_ns) && will_run && !READ_ONCE(slot->is_throttled))
		WRITE_ONCE(slot->is_throttled, wappa_throttle(task));
}

static __always_inline bool may_be_limited(const struct slot *slot)
{
	return slot->group != WAPPA_ROOT_GROUP && atomic_read(&wappa_limit_count);
}

static void refuse_stale_pick(struct wappa_cpu *cpu)
{
	cpu->stale_picks++;
	cpu->request.other_task = cpu->picked_id;
	tell(cpu, WAPPA_STALE);
}

/* Returns a wappa_answer, or an error. `prev` is NULL unless it could go on running. */
static long ask_for_pick(struct wappa_cpu *cpu, s32 number, struct task_struct *prev)
{
	struct wappa_request *request = &cpu->request;
	struct slot *slot = prev ? slot_of(prev) : NULL;
	long answer;

	request->other_cpu = number;
	request->has_task = slot;
	if (!slot)
		return wappa_tell(cpu, WAPPA_PICK);

	describe(cpu, prev, slot);
	request->why = slot->has_yielded ? WAPPA_YIELDED : WAPPA_PREEMPTED;
	answer = wappa_tell(cpu, WAPPA_PICK);
	if (answer == WAPPA_KEEP) {
		prev->scx.slice = request->slice_ns;
		slot->has_yielded = false;
	} else if (answer == WAPPA_DONE) {
		/*
		 * prev is about to be queued on a CPU that goes idle, so make that CPU pick again.
		 */
		wappa_sched_reschedule(number, false);
	}
	return answer;
}

bool wappa_on_enable(struct task_struct *task, struct cgroup *cgroup)
{
	struct slot *slot;
	unsigned long id;

	do {
		id = find_first_zero_bit(ids_in_use, MAX_TASKS);
		if (id == MAX_TASKS)
			return false;
	} while (test_and_set_bit_lock(id, ids_in_use));
	slot = &slots[id];
	slot->group = wappa_enter_group(cgroup);
	slot->bound_for = NOWHERE;
	slot->why = WAPPA_WOKEN;
	slot->nice = nice_of(task);
	slot->is_running = slot->has_yielded = slot->is_throttled = false;
	task->scx.dsq_vtime = id + 1;

	BEGIN_EVENT(cpu, task, slot, local_clock(), false);
	/* A restart must come wholly before or after these. */
	cpu->request.task.cpu = slot->cpu = cpu_in_topology(task);
	WRITE_ONCE(slot->task, task);
	tell(cpu, WAPPA_NEW);
	return true;
}

void wappa_on_disable(struct task_struct *task)
{
	struct slot *slot = slot_of(task);

	if (!slot)
		return;
	BEGIN_EVENT(cpu, task, slot, local_clock(), false);
	if (spend(slot, READ_ONCE(slot->serial)))
		tell(cpu, WAPPA_WITHDRAWN);
	cpu->request.flag = task->flags & PF_EXITING;
	tell(cpu, WAPPA_ENDED);
	task->scx.dsq_vtime = 0;
	WRITE_ONCE(slot->task, NULL);
	clear_bit_unlock(slot - slots, ids_in_use);
}

s32 wappa_on_select_cpu(struct task_struct *task, bool waker_will_sleep)
{
	struct slot *slot = slot_of(task), *waker = in_task() ? slot_of(current) : NULL;

	if (!slot)
		return task_cpu(task);
	BEGIN_EVENT(cpu, task, slot, local_clock(), true);
	cpu->request.has_task = waker;
	cpu->request.other_task = waker ? waker - slots : 0;
	cpu->request.flag = waker_will_sleep;
	if (!tell(cpu, WAPPA_SELECT_CPU))
		return task_cpu(task);
	slot->bound_for = cpu->request.other_cpu;
	return cpu->request.other_cpu;
}

s32 wappa_on_enqueue(struct task_struct *task, u64 now_ns)
{
	struct slot *slot = slot_of(task);

	if (!slot)
		return ENQUEUE_FAILED;
	BEGIN_EVENT(cpu, task, slot, now_ns, slot->why == WAPPA_WOKEN);
	if (is_outside_topology(cpu, task, slot))
		return ENQUEUE_LOCALLY;
	catch_up(cpu, task, slot);
	cpu->request.why = slot->why;
	cpu->request.serial = slot->serial + 1;
	smp_store_release(&slot->serial, cpu->request.serial);
	/*
	 * Its CPU may have gone idle after picking the old token, and the kernel kicks an idle CPU
	 * only for wakeups.
	 */
	if (slot->why == WAPPA_CHANGED && READ_ONCE(wappa_run))
		wappa_sched_reschedule(slot->cpu, false);
	slot->why = WAPPA_CHANGED;
	return tell(cpu, WAPPA_RUNNABLE) ? ENQUEUE_HELD : ENQUEUE_FAILED;
}

/*
 * Returns the task to run, which the shim must insert and then claim. If it returns NULL, *slice_ns
 * is zero if and only if the policy has failed.
 */
struct task_struct *wappa_on_pick(s32 number, struct task_struct *prev, u64 *slice_ns)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	bool has_blocked = prev && !(prev->scx.flags & SCX_TASK_QUEUED);
	struct task_struct *next;
	long answer;

	guard(wappa_gate)(cpu);
	if (unlikely(!cpu->instance)) {
		*slice_ns = SCX_SLICE_DFL;
		if (prev && !has_blocked)
			prev->scx.slice = *slice_ns;
		return NULL;
	}
	cpu->is_outside_schedule = false;
	/*
	 * If prev has blocked, the request still has the time of that event, which is recent
	 * enough.
	 */
	if (!has_blocked)
		cpu->request.now_ns = local_clock();
	answer = ask_for_pick(cpu, number, has_blocked ? NULL : prev);
	if (answer != WAPPA_RUN) {
		*slice_ns = answer >= 0;
		return NULL;
	}
	*slice_ns = cpu->request.slice_ns;
	cpu->picked_id = cpu->request.other_task % MAX_TASKS;
	cpu->picked_serial = cpu->request.serial;
	cpu->picked_over = current;
	next = READ_ONCE(slots[cpu->picked_id].task);
	if (unlikely(!next)) {
		refuse_stale_pick(cpu);
		/* The task has exited. Others may be waiting, so make the CPU pick again. */
		wappa_sched_reschedule(number, true);
	}
	return next;
}

/*
 * Spends the picked task's token, and returns whether its insertion may stand. The claim comes
 * after the insertion because sched_ext itself drops an inserted task that changes, but treats a
 * change before the insertion as a fatal error.
 */
bool wappa_on_claim(s32 number, struct task_struct *task)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	struct slot *slot = &slots[cpu->picked_id];

	if (likely(READ_ONCE(slot->task) == task && spend(slot, cpu->picked_serial))) {
		WRITE_ONCE(slot->bound_for, number);
		/*
		 * Otherwise its affinity is being changed right now, and a new token will follow.
		 */
		if (likely(cpumask_test_cpu(number, task->cpus_ptr)))
			return true;
	}
	guard(wappa_gate)(cpu);
	refuse_stale_pick(cpu);
	return false;
}

/*
 * Reading the clock is a fifth of an event's cost, so a task that runs right after its pick reuses
 * the pick's time.
 */
static u64 time_of_running(struct wappa_cpu *cpu, const struct slot *slot)
{
	bool follows_pick = cpu->picked_over == current && slot == &slots[cpu->picked_id];

	cpu->picked_over = NULL;
	return follows_pick ? cpu->request.now_ns : local_clock();
}

bool wappa_on_running(struct task_struct *task)
{
	struct slot *slot = slot_of(task);

	if (!slot || slot->is_running)
		return slot;
	slot->charged_ns = task->se.sum_exec_runtime;
	if (may_be_limited(slot))
		enforce_limits(task, slot, true);

	BEGIN_EVENT(cpu, task, slot, time_of_running(cpu, slot), false);
	slot->is_running = true;
	if (is_outside_topology(cpu, task, slot))
		return true;
	catch_up(cpu, task, slot);
	return tell(cpu, WAPPA_RUNNING);
}

bool wappa_on_stopping(struct task_struct *task, bool is_runnable, u64 now_ns)
{
	struct slot *slot = slot_of(task);

	if (!slot || !slot->is_running)
		return slot;
	/*
	 * If it kept some of its slice, sched_ext would queue it locally behind the higher class,
	 * where the policy cannot move it.
	 */
	if (is_runnable)
		task->scx.slice = 0;
	if (!is_runnable && task == current && !task_is_running(task))
		slot->why = WAPPA_WOKEN;
	else
		slot->why = slot->has_yielded ? WAPPA_YIELDED : WAPPA_PREEMPTED;
	if (may_be_limited(slot))
		enforce_limits(task, slot, false);

	BEGIN_EVENT(cpu, task, slot, now_ns, false);
	slot->is_running = slot->has_yielded = false;
	if (is_outside_topology(cpu, task, slot))
		return true;
	cpu->request.why = slot->why;
	return tell(cpu, WAPPA_STOPPED);
}

void wappa_on_yield(struct task_struct *task)
{
	struct slot *slot = slot_of(task);

	task->scx.slice = 0;
	if (slot)
		slot->has_yielded = true;
}

bool wappa_on_tick(struct task_struct *task)
{
	struct slot *slot = slot_of(task);

	if (!slot)
		return false;
	if (may_be_limited(slot))
		enforce_limits(task, slot, true);
	slot->charged_ns = task->se.sum_exec_runtime;

	BEGIN_EVENT(cpu, task, slot, local_clock(), true);
	return is_outside_topology(cpu, task, slot) || tell(cpu, WAPPA_TICK);
}

void wappa_on_set_weight(struct task_struct *task)
{
	struct slot *slot = slot_of(task);

	if (!slot || slot->nice == nice_of(task))
		return;
	slot->nice = nice_of(task);
	BEGIN_EVENT(cpu, task, slot, local_clock(), false);
	tell(cpu, WAPPA_PRIORITY_CHANGED);
}

void wappa_on_set_cpumask(struct task_struct *task)
{
	struct slot *slot = slot_of(task);

	if (!slot)
		return;
	BEGIN_EVENT(cpu, task, slot, local_clock(), false);
	tell(cpu, WAPPA_AFFINITY_CHANGED);
}

/* The task is neither waiting nor running now, so the policy's next event has the new group. */
void wappa_on_move(struct task_struct *task, struct cgroup *to)
{
	struct slot *slot = slot_of(task);

	if (slot)
		WRITE_ONCE(slot->group, wappa_enter_group(to));
}

u32 wappa_current_group(void)
{
	struct slot *slot = slot_of(current);

	if (slot && READ_ONCE(slot->task) == current)
		return READ_ONCE(slot->group);
	return wappa_outsider_group(current);
}

void wappa_end_throttling(void)
{
	guard(irq)();
	struct slot *slot = slot_of(current);

	if (slot && slot->task == current)
		WRITE_ONCE(slot->is_throttled, false);
}

static void introduce(struct wappa_instance *instance, struct task_struct *task, struct slot *slot)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	u32 serial = READ_ONCE(slot->serial);
	/* A CPU may have picked the old token and be about to claim it. Only one of us can win. */
	bool is_waiting = spend(slot, serial);

	slot->cpu = cpu_in_topology(task);
	WRITE_ONCE(slot->bound_for, NOWHERE);
	describe(cpu, task, slot);
	if (wappa_call(cpu, instance, WAPPA_NEW) < 0)
		return;
	if (is_waiting) {
		cpu->request.why = WAPPA_CHANGED;
		cpu->request.serial = serial + 2;
		smp_store_release(&slot->serial, serial + 2);
		wappa_call(cpu, instance, WAPPA_RUNNABLE);
		wappa_sched_reschedule(slot->cpu, false);
	} else if (slot->is_running && slot->cpu == task_cpu(task)) {
		wappa_call(cpu, instance, WAPPA_RUNNING);
	}
}

/* Tells a restarted policy of each task, and whether it waits or runs. All gates are held. */
void wappa_introduce_tasks(struct wappa_instance *instance)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	unsigned long id;

	cpu->is_outside_schedule = false;
	cpu->request.now_ns = local_clock();
	for_each_set_bit(id, ids_in_use, MAX_TASKS)
		if (slots[id].task && !instance->has_failed)
			introduce(instance, slots[id].task, &slots[id]);
}

/* pi_lock keeps the task from entering or leaving the policy meanwhile. */
int wappa_deliver_hint(struct task_struct *task, u64 run, const struct wappa_message *message)
{
	struct slot *slot;
	long answer;

	guard(raw_spinlock_irqsave)(&task->pi_lock);
	if (run != READ_ONCE(wappa_run))
		return -ENOTCONN;
	slot = slot_of(task);
	if (!slot || slot->task != task)
		return -ESRCH;
	BEGIN_EVENT(cpu, task, slot, local_clock(), true);
	cpu->request.message = *message;
	answer = wappa_tell(cpu, WAPPA_HINT);
	if (answer < 0)
		return -ENOTCONN;
	return answer == WAPPA_REFUSED ? -EINVAL : 0;
}

unsigned int wappa_task_count(void)
{
	return bitmap_weight(ids_in_use, MAX_TASKS);
}

int wappa_tasks_init(void)
{
	slots = vcalloc(MAX_TASKS, sizeof(*slots));
	return slots ? 0 : -ENOMEM;
}

void wappa_tasks_exit(void)
{
	vfree(slots);
}
