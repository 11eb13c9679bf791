// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The functions that the shim can call. They have their own file because it is compiled with
 * special flags for BTF; see Kbuild.
 */

#include "host.h"

#include <linux/btf.h>
#include <linux/btf_ids.h>

#define TASK_KFUNC(type, name)						\
	__bpf_kfunc type wappa_sched_##name(struct task_struct *task)	\
	{								\
		return wappa_on_##name(task);				\
	}

__bpf_kfunc_start_defs();

TASK_KFUNC(void, disable)
TASK_KFUNC(bool, running)
TASK_KFUNC(void, yield)
TASK_KFUNC(bool, tick)
TASK_KFUNC(void, set_weight)
TASK_KFUNC(void, set_cpumask)

__bpf_kfunc bool wappa_sched_enable(struct task_struct *task, struct cgroup *cgroup)
{
	return wappa_on_enable(task, cgroup);
}

__bpf_kfunc s32 wappa_sched_select_cpu(struct task_struct *task, bool waker_will_sleep)
{
	return wappa_on_select_cpu(task, waker_will_sleep);
}

__bpf_kfunc s32 wappa_sched_enqueue(struct task_struct *task, u64 now_ns)
{
	return wappa_on_enqueue(task, now_ns);
}

__bpf_kfunc struct task_struct *wappa_sched_pick(s32 cpu, struct task_struct *prev__nullable,
						 u64 *slice_ns)
{
	return wappa_on_pick(cpu, prev__nullable, slice_ns);
}

__bpf_kfunc bool wappa_sched_claim(s32 cpu, struct task_struct *task)
{
	return wappa_on_claim(cpu, task);
}

__bpf_kfunc bool wappa_sched_stopping(struct task_struct *task, bool is_runnable, u64 now_ns)
{
	return wappa_on_stopping(task, is_runnable, now_ns);
}

__bpf_kfunc void wappa_sched_move(struct task_struct *task, struct cgroup *to)
{
	wappa_on_move(task, to);
}

__bpf_kfunc s32 wappa_sched_group_init(struct cgroup *cgroup)
{
	return wappa_on_group_init(cgroup);
}

__bpf_kfunc void wappa_sched_group_exit(struct cgroup *cgroup)
{
	wappa_on_group_exit(cgroup);
}

__bpf_kfunc void wappa_sched_group_weight(struct cgroup *cgroup, u32 weight)
{
	wappa_on_group_weight(cgroup, weight);
}

__bpf_kfunc void wappa_sched_group_idle(struct cgroup *cgroup, bool is_idle)
{
	wappa_on_group_idle(cgroup, is_idle);
}

__bpf_kfunc void wappa_sched_group_limit(struct cgroup *cgroup, u64 period_us, u64 quota_us,
					 u64 burst_us)
{
	wappa_on_group_limit(cgroup, period_us, quota_us, burst_us);
}

__bpf_kfunc void wappa_sched_hotplug(s32 cpu, bool is_online)
{
	if (is_online)
		wappa_cpu_came_online(cpu);
	wappa_follow_hotplug();
}

__bpf_kfunc s32 wappa_sched_attached(void)
{
	return wappa_shim_attached();
}

__bpf_kfunc void wappa_sched_detached(void *why, u32 why__sz)
{
	wappa_shim_detached(why, strnlen(why, why__sz));
}

__bpf_kfunc_end_defs();

BTF_KFUNCS_START(kfuncs)
BTF_ID_FLAGS(func, wappa_sched_enable)
BTF_ID_FLAGS(func, wappa_sched_disable)
BTF_ID_FLAGS(func, wappa_sched_enqueue)
BTF_ID_FLAGS(func, wappa_sched_running)
BTF_ID_FLAGS(func, wappa_sched_yield)
BTF_ID_FLAGS(func, wappa_sched_tick)
BTF_ID_FLAGS(func, wappa_sched_set_weight)
BTF_ID_FLAGS(func, wappa_sched_set_cpumask)
BTF_ID_FLAGS(func, wappa_sched_select_cpu)
BTF_ID_FLAGS(func, wappa_sched_pick, KF_RET_NULL | KF_RCU_PROTECTED)
BTF_ID_FLAGS(func, wappa_sched_claim, KF_RCU)
BTF_ID_FLAGS(func, wappa_sched_stopping)
BTF_ID_FLAGS(func, wappa_sched_move)
BTF_ID_FLAGS(func, wappa_sched_group_init, KF_SLEEPABLE)
BTF_ID_FLAGS(func, wappa_sched_group_exit, KF_SLEEPABLE)
BTF_ID_FLAGS(func, wappa_sched_group_weight)
BTF_ID_FLAGS(func, wappa_sched_group_idle)
BTF_ID_FLAGS(func, wappa_sched_group_limit)
BTF_ID_FLAGS(func, wappa_sched_hotplug, KF_SLEEPABLE)
BTF_ID_FLAGS(func, wappa_sched_attached)
BTF_ID_FLAGS(func, wappa_sched_detached)
BTF_KFUNCS_END(kfuncs)

static const struct btf_kfunc_id_set kfunc_set = { .owner = THIS_MODULE, .set = &kfuncs };

int wappa_kfuncs_init(void)
{
	return register_btf_kfunc_id_set(BPF_PROG_TYPE_STRUCT_OPS, &kfunc_set);
}
