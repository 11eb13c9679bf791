// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The functions that the shim can call.
 *
 * A module that is built outside the kernel's tree gets a task_struct of its own in its BTF, which the
 * verifier will not take for the kernel's. So it is told to ignore those arguments, by their suffix.
 * Only root can load a program that calls these.
 */

#include "host.h"

#include <linux/btf.h>
#include <linux/btf_ids.h>

#define TASK_KFUNC(type, name)					\
	__bpf_kfunc type wappa_sched_##name(void *task__ign)	\
	{							\
		return wappa_on_##name(task__ign);		\
	}

__bpf_kfunc_start_defs();

TASK_KFUNC(bool, enable)
TASK_KFUNC(void, disable)
TASK_KFUNC(bool, running)
TASK_KFUNC(void, yield)
TASK_KFUNC(bool, tick)
TASK_KFUNC(void, set_weight)
TASK_KFUNC(void, set_cpumask)

__bpf_kfunc s32 wappa_sched_select_cpu(void *task__ign, bool waker_will_sleep)
{
	return wappa_on_select_cpu(task__ign, waker_will_sleep);
}

__bpf_kfunc bool wappa_sched_enqueue(void *task__ign, u64 now_ns)
{
	return wappa_on_enqueue(task__ign, now_ns);
}

__bpf_kfunc u64 wappa_sched_pick(s32 cpu, void *prev__ign, u64 *slice_ns)
{
	return wappa_on_pick(cpu, prev__ign, slice_ns);
}

__bpf_kfunc bool wappa_sched_claim(s32 cpu, void *task__ign)
{
	return wappa_on_claim(cpu, task__ign);
}

__bpf_kfunc bool wappa_sched_stopping(void *task__ign, bool is_runnable, u64 now_ns)
{
	return wappa_on_stopping(task__ign, is_runnable, now_ns);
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
BTF_ID_FLAGS(func, wappa_sched_pick)
BTF_ID_FLAGS(func, wappa_sched_claim)
BTF_ID_FLAGS(func, wappa_sched_stopping)
BTF_ID_FLAGS(func, wappa_sched_attached)
BTF_ID_FLAGS(func, wappa_sched_detached)
BTF_KFUNCS_END(kfuncs)

static const struct btf_kfunc_id_set kfunc_set = { .owner = THIS_MODULE, .set = &kfuncs };

int wappa_kfuncs_init(void)
{
	return register_btf_kfunc_id_set(BPF_PROG_TYPE_STRUCT_OPS, &kfunc_set);
}
