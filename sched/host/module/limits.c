// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Enforces cpu.max under every policy, since sched_ext does not.
 *
 * A task's CPU time is charged to its group and to all groups above it. While one of them has
 * nothing left, the task sleeps on its way back to user space. It holds no kernel lock there, and
 * neither the policy nor sched_ext's watchdog sees more than an ordinary sleep.
 */

#include "groups.h"

#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/task_work.h>

atomic_t wappa_limit_count __read_mostly;

static enum hrtimer_restart wake_throttled(struct hrtimer *timer)
{
	wake_up_all(&container_of(timer, struct wappa_limit, refill)->throttled);
	return HRTIMER_NORESTART;
}

void wappa_limit_init(struct wappa_limit *limit)
{
	raw_spin_lock_init(&limit->lock);
	init_waitqueue_head(&limit->throttled);
	hrtimer_setup(&limit->refill, wake_throttled, CLOCK_MONOTONIC, HRTIMER_MODE_ABS);
}

void wappa_limit_set(struct wappa_limit *limit, u64 quota_ns, u64 period_ns, u64 burst_ns)
{
	scoped_guard(raw_spinlock_irqsave, &limit->lock) {
		atomic_add(!!quota_ns - !!limit->quota_ns, &wappa_limit_count);
		WRITE_ONCE(limit->quota_ns, quota_ns);
		WRITE_ONCE(limit->period_ns, period_ns);
		limit->burst_ns = burst_ns;
		WRITE_ONCE(limit->period_end_ns, ktime_get_ns() + period_ns);
		atomic64_set(&limit->left_ns, quota_ns);
	}
	wake_up_all(&limit->throttled);
}

/* Adds the quota of each period that has begun. So a group that nobody waits for needs no timer. */
static void refill(struct wappa_limit *limit, u64 now_ns)
{
	u64 periods, room_ns;

	guard(raw_spinlock_irqsave)(&limit->lock);
	if (!limit->quota_ns || now_ns < limit->period_end_ns)
		return;
	periods = (now_ns - limit->period_end_ns) / limit->period_ns + 1;
	room_ns = limit->quota_ns + limit->burst_ns - atomic64_read(&limit->left_ns);
	atomic64_add(periods > room_ns / limit->quota_ns ? room_ns : periods * limit->quota_ns,
		     &limit->left_ns);
	WRITE_ONCE(limit->has_reserved_turn,
		   atomic64_read(&limit->left_ns) > 0 && waitqueue_active(&limit->throttled));
	smp_store_release(&limit->period_end_ns, limit->period_end_ns + periods * limit->period_ns);
}

/* Returns whether the limit is now used up. */
static bool charge(struct wappa_limit *limit, u64 ran_ns)
{
	u64 now_ns;

	if (!READ_ONCE(limit->quota_ns))
		return false;
	if (ran_ns)
		atomic64_sub(ran_ns, &limit->left_ns);
	now_ns = ktime_get_ns();
	if (now_ns >= smp_load_acquire(&limit->period_end_ns))
		refill(limit, now_ns);
	return atomic64_read(&limit->left_ns) <= 0;
}

/* Charges a group and those above it, under RCU. Returns one whose limit is used up, or NULL. */
struct wappa_group *wappa_charge_group(u32 id, u64 ran_ns)
{
	struct wappa_group *group, *exhausted = NULL;

	for (; (group = wappa_find_group(id)); id = group->parent)
		if (READ_ONCE(group->was_entered) && charge(&group->limit, ran_ns))
			exhausted = group;
	return exhausted;
}

static struct wappa_group *get_exhausted(u32 id)
{
	guard(rcu)();
	struct wappa_group *group = wappa_charge_group(id, 0);

	return group && refcount_inc_not_zero(&group->references) ? group : NULL;
}

/*
 * Tasks that get a CPU sooner, as the default scheduler's do, could use up every period's quota. So
 * a task keeps its place in the queue until it gets some, and the first may run in any case.
 * Returns whether this task has that turn.
 */
static bool wait_for_quota(struct wappa_limit *limit, u32 own_group)
{
	DECLARE_WAITQUEUE(place, current);
	bool has_turn = false;

	add_wait_queue_exclusive(&limit->throttled, &place);
	for (;;) {
		bool is_used_up;

		set_current_state(TASK_KILLABLE | TASK_NOLOAD | TASK_FREEZABLE);
		if (fatal_signal_pending(current) || wappa_current_group() != own_group)
			break;
		is_used_up = charge(limit, 0);
		has_turn = READ_ONCE(place.entry.prev) == &limit->throttled.head &&
			   xchg(&limit->has_reserved_turn, false);
		if (has_turn || !is_used_up)
			break;
		hrtimer_start(&limit->refill, READ_ONCE(limit->period_end_ns), HRTIMER_MODE_ABS);
		schedule();
	}
	__set_current_state(TASK_RUNNING);
	remove_wait_queue(&limit->throttled, &place);
	return has_turn;
}

static void sleep_while_exhausted(struct callback_head *work)
{
	bool has_turn = false;

	kfree_nolock(work);
	while (!has_turn && !(current->flags & PF_EXITING) && !fatal_signal_pending(current)) {
		u32 own_group = wappa_current_group();
		struct wappa_group *exhausted = get_exhausted(own_group);

		if (!exhausted)
			break;
		has_turn = wait_for_quota(&exhausted->limit, own_group);
		wappa_put_group(exhausted);
	}
	wappa_end_throttling();
	/* wappa_limits_exit() waits for the return. */
	module_put(THIS_MODULE);
}

/*
 * Makes a task sleep before it next enters user space. The caller holds its run-queue lock. If this
 * returns false, the next tick tries again.
 */
bool wappa_throttle(struct task_struct *task)
{
	struct callback_head *work;

	if (task->flags & (PF_KTHREAD | PF_EXITING))
		return false;
	work = kmalloc_nolock(sizeof(*work), 0, NUMA_NO_NODE);
	if (!work)
		return false;
	init_task_work(work, sleep_while_exhausted);
	__module_get(THIS_MODULE);
	if (!task_work_add(task, work, TWA_RESUME))
		return true;
	module_put(THIS_MODULE);
	kfree_nolock(work);
	return false;
}

void wappa_limits_exit(void)
{
	synchronize_rcu_tasks();
}
