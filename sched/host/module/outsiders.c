// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Applies the cgroups' limits to the default scheduler's tasks too, under --partial.
 *
 * The kernel charges only those tasks to cpu.max, and a module cannot charge its account. A group
 * with tasks on both sides would get its quota twice. So limits.c's account covers both sides, and
 * a tracepoint supplies the CPU time of the tasks that sched_ext does not report.
 */

#include "host.h"

#include <linux/cgroup.h>
#include <linux/task_work.h>
#include <linux/tracepoint.h>

/* Not NULL while the probe is registered. wappa_control_lock guards it. */
static struct tracepoint *runtime_tracepoint;

/* The root, unless the default scheduler has the task. cpu.max does not bind real-time tasks. */
u32 wappa_outsider_group(struct task_struct *task)
{
	int policy = READ_ONCE(task->policy);

	if (policy != SCHED_NORMAL && policy != SCHED_BATCH && policy != SCHED_IDLE)
		return WAPPA_ROOT_GROUP;
	guard(rcu)();
	return wappa_group_id(task_css(task, cpu_cgrp_id)->cgroup);
}

/* It runs under the task's run-queue lock, at least once a tick while the task runs. */
static void charge_outsider(void *unused, struct task_struct *task, u64 ran_ns)
{
	if (!atomic_read(&wappa_limit_count))
		return;
	/* Pending work may be an earlier throttle. If it is not, the next tick tries again. */
	if (wappa_charge_group(wappa_outsider_group(task), ran_ns) && !task_work_pending(task))
		wappa_throttle(task);
}

static void match_tracepoint(struct tracepoint *tracepoint, void *found)
{
	if (!strcmp(tracepoint->name, "sched_stat_runtime"))
		*(struct tracepoint **)found = tracepoint;
}

int wappa_outsiders_start(void)
{
	struct tracepoint *found = NULL;
	int error;

	/* The kernel does not export it by name. */
	for_each_kernel_tracepoint(match_tracepoint, &found);
	error = found ? tracepoint_probe_register(found, charge_outsider, NULL) : -EOPNOTSUPP;
	if (!error)
		runtime_tracepoint = found;
	return error;
}

void wappa_outsiders_stop(void)
{
	if (!runtime_tracepoint)
		return;
	tracepoint_probe_unregister(runtime_tracepoint, charge_outsider, NULL);
	tracepoint_synchronize_unregister();
	runtime_tracepoint = NULL;
}
