// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The cgroups and their CPU settings, as sched_ext reports them.
 *
 * A policy reads them when it needs them. So they outlast its upgrades, and a policy that ignores
 * them pays nothing. Tasks and children refer to a group by its id, and an id that has gone stands
 * for the root.
 */

#include "groups.h"

#include <linux/cgroup.h>
#include <linux/slab.h>
#include <linux/xarray.h>

/* The weights that Linux gives a task at nice 0, and an idle task or group. */
#define NORMAL_WEIGHT	1024
#define IDLE_WEIGHT	3

static DEFINE_XARRAY_ALLOC1(by_id);
static DEFINE_XARRAY(by_cgroup);

struct wappa_group *wappa_find_group(u32 id)
{
	return xa_load(&by_id, id);
}

static struct wappa_group *group_of(struct cgroup *cgroup)
{
	return cgroup_parent(cgroup) ? xa_load(&by_cgroup, cgroup_id(cgroup)) : NULL;
}

u32 wappa_group_id(struct cgroup *cgroup)
{
	guard(rcu)();
	struct wappa_group *group = group_of(cgroup);

	return group ? group->id : WAPPA_ROOT_GROUP;
}

/* Notes that a task of the policy's is in the group, and returns its id. */
u32 wappa_enter_group(struct cgroup *cgroup)
{
	u32 id = wappa_group_id(cgroup);
	struct wappa_group *group;

	guard(rcu)();
	for (u32 at = id; (group = wappa_find_group(at)); at = group->parent)
		if (!READ_ONCE(group->was_entered))
			WRITE_ONCE(group->was_entered, true);
	return id;
}

void wappa_put_group(struct wappa_group *group)
{
	if (!refcount_dec_and_test(&group->references))
		return;
	hrtimer_cancel(&group->limit.refill);
	kfree_rcu(group, rcu);
}

int wappa_on_group_init(struct cgroup *cgroup)
{
	struct wappa_group *group;
	int error;

	if (!cgroup_parent(cgroup))
		return 0;
	group = kzalloc(sizeof(*group), GFP_KERNEL);
	if (!group)
		return -ENOMEM;
	group->parent = wappa_group_id(cgroup_parent(cgroup));
	group->weight = CGROUP_WEIGHT_DFL;
	refcount_set(&group->references, 1);
	wappa_limit_init(&group->limit);

	error = xa_alloc(&by_id, &group->id, group, xa_limit_31b, GFP_KERNEL);
	if (!error) {
		error = xa_insert(&by_cgroup, cgroup_id(cgroup), group, GFP_KERNEL);
		if (error)
			xa_erase(&by_id, group->id);
	}
	if (error)
		wappa_put_group(group);
	return error;
}

void wappa_on_group_exit(struct cgroup *cgroup)
{
	struct wappa_group *group = group_of(cgroup);

	if (!group)
		return;
	xa_erase(&by_cgroup, cgroup_id(cgroup));
	xa_erase(&by_id, group->id);
	wappa_limit_set(&group->limit, 0, 0, 0);
	wappa_put_group(group);
}

/* The kernel removes no group while one of its settings is being written. */

void wappa_on_group_weight(struct cgroup *cgroup, u32 weight)
{
	struct wappa_group *group = group_of(cgroup);

	if (group)
		WRITE_ONCE(group->weight, weight);
}

void wappa_on_group_idle(struct cgroup *cgroup, bool is_idle)
{
	struct wappa_group *group = group_of(cgroup);

	if (group)
		WRITE_ONCE(group->is_idle, is_idle);
}

void wappa_on_group_limit(struct cgroup *cgroup, u64 period_us, u64 quota_us, u64 burst_us)
{
	struct wappa_group *group = group_of(cgroup);

	if (group)
		wappa_limit_set(&group->limit, quota_us == U64_MAX ? 0 : quota_us * NSEC_PER_USEC,
				period_us * NSEC_PER_USEC, burst_us * NSEC_PER_USEC);
}

u64 wappa_sched_read_group(u32 id, enum wappa_group_field field)
{
	struct wappa_group *group = wappa_find_group(id);

	if (!group)
		return 0;
	switch (field) {
	case WAPPA_GROUP_PARENT:
		return group->parent;
	case WAPPA_GROUP_WEIGHT:
		if (READ_ONCE(group->is_idle))
			return IDLE_WEIGHT;
		return DIV_ROUND_CLOSEST(READ_ONCE(group->weight) * NORMAL_WEIGHT,
					 CGROUP_WEIGHT_DFL);
	case WAPPA_GROUP_QUOTA:
		return READ_ONCE(group->limit.quota_ns);
	case WAPPA_GROUP_PERIOD:
		return READ_ONCE(group->limit.period_ns);
	}
	return 0;
}
EXPORT_SYMBOL_GPL(wappa_sched_read_group);
