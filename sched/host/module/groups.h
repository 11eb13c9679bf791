/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What groups.c and limits.c share. */
#ifndef WAPPA_SCHED_GROUPS_H
#define WAPPA_SCHED_GROUPS_H

#include "host.h"

#include <linux/refcount.h>
#include <linux/wait.h>

/* A cgroup's CPU limit. */
struct wappa_limit {
	/* Guards the settings and the refill. */
	raw_spinlock_t lock;
	/* The quota is zero if there is no limit. */
	u64 quota_ns, period_ns, burst_ns;
	u64 period_end_ns;
	/* It goes negative when tasks overrun, and later periods pay that back. */
	atomic64_t left_ns;
	wait_queue_head_t throttled;
	/* Whether the task that has been throttled longest may run, even if nothing is left. */
	bool has_reserved_turn;
	struct hrtimer refill;
};

/* A cgroup that has the CPU controller. The root has no such structure. It is read under RCU. */
struct wappa_group {
	u32 id, parent;
	/* As in cpu.weight and cpu.idle. */
	u32 weight;
	bool is_idle;
	/* Until a task of the policy's has been in it or below, its limit is left to the kernel. */
	bool was_entered;
	struct wappa_limit limit;
	/* One for the cgroup, and one for each throttled task. */
	refcount_t references;
	struct rcu_head rcu;
};

/* groups.c */
struct wappa_group *wappa_find_group(u32 id);
void wappa_put_group(struct wappa_group *group);

/* limits.c */
void wappa_limit_init(struct wappa_limit *limit);
void wappa_limit_set(struct wappa_limit *limit, u64 quota_ns, u64 period_ns, u64 burst_ns);

#endif
