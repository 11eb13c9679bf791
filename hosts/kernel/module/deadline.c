// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Finding a deadlock, which a mount that can be recovered treats as a panic.
 *
 * The holder of a lock may be waiting for the device, a backing directory or the network, for any
 * length of time. So a wait for a lock is a deadlock only if no thread of the mount has done that.
 * Nor is it one while a thread runs for long, which is for loops.c to judge.
 */

#include <linux/hash.h>
#include <linux/module.h>

#include "wappa.h"

unsigned int wappa_deadline __read_mostly = 30;
module_param_named(deadline, wappa_deadline, uint, 0644);
MODULE_PARM_DESC(deadline, "After how many seconds a deadlock or a loop counts as a panic, or 0 for never");

static struct wappa_outside_waits outside_waits(struct wappa_mount *mount)
{
	struct wappa_outside_waits sum = {};
	int cpu;

	for_each_possible_cpu(cpu) {
		sum.begun += READ_ONCE(per_cpu_ptr(mount->outside, cpu)->begun);
		sum.ended += READ_ONCE(per_cpu_ptr(mount->outside, cpu)->ended);
	}
	return sum;
}

static noinline void declare_deadlock(unsigned int seconds)
{
	char reason[64];

	wappa_panicking();
	wappa_fail(reason, scnprintf(reason, sizeof(reason), "a thread has waited %u s for a lock", seconds));
}

/* Most waits are short, so the counters are first added up when half of the time has passed. */
void wappa_wait_for_lock(struct wappa_instance *instance, const u32 *word, u32 expected)
{
	struct wappa_mount *mount = instance->mount;
	unsigned int seconds = READ_ONCE(mount->recovers) ? READ_ONCE(wappa_deadline) : 0;
	u64 half_ns = seconds ? seconds * (u64)NSEC_PER_SEC / 2 : WAPPA_FOREVER;
	const u32 **last_woken = &mount->last_woken[hash_ptr(word, WAPPA_SLEEPER_BITS)];
	struct wappa_outside_waits before;

	if (!wappa_sleep_on(instance, word, expected, half_ns, TASK_UNINTERRUPTIBLE))
		return;
	before = outside_waits(mount);
	WRITE_ONCE(*last_woken, NULL);
	/* A lock that goes from one waiter to the next is only busy. */
	if (!wappa_sleep_on(instance, word, expected, half_ns, TASK_UNINTERRUPTIBLE) ||
	    READ_ONCE(*last_woken) == word)
		return;
	/* The successor of an upgrade has a limit of its own, and a frozen worker may hold a lock. */
	if (outside_waits(mount).begun == before.ended && !compat_freezer_is_active() &&
	    (wappa_is_serving(instance) || instance->is_recovering || instance->is_shadow))
		declare_deadlock(seconds);
}
