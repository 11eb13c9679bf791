// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The policy's spin locks. A lock is a word that holds zero, or its holder's CPU plus one.
 *
 * Deadlocks are detected by following the chain of waiters. A timeout would not do, since the
 * hypervisor can deschedule a virtual CPU for any length of time while it holds a lock.
 */

#include "host.h"

DEFINE_PER_CPU(u32, wappa_sched_lock_holder);
EXPORT_PER_CPU_SYMBOL_GPL(wappa_sched_lock_holder);

/* Whether the holder of `lock` seems to wait, perhaps through others, for this CPU. */
static bool is_deadlock(const u32 *lock, u32 me)
{
	for (unsigned int hops = 0; lock && hops < nr_cpu_ids; hops++) {
		u32 holder = READ_ONCE(*lock);

		if (holder == me)
			return true;
		/* The lock may have been released, and its memory reused, since we learnt of it. */
		if (!holder || holder > nr_cpu_ids || !cpu_possible(holder - 1))
			return false;
		lock = READ_ONCE(per_cpu(wappa_cpus, holder - 1).awaited_lock);
	}
	return false;
}

/* Whether the lock's holder has returned from its call, as it can after mem::forget() of a guard. */
static bool is_abandoned(const u32 *lock, const struct wappa_instance *instance)
{
	u32 holder = READ_ONCE(*lock);
	struct wappa_cpu *cpu;
	u64 calls;

	if (!holder)
		return false;
	cpu = per_cpu_ptr(&wappa_cpus, holder - 1);
	calls = smp_load_acquire(&cpu->calls);
	/* The count tells whether a new call has taken the lock since `callee` was read. */
	return smp_load_acquire(&cpu->callee) != instance && smp_load_acquire(lock) == holder &&
	       READ_ONCE(cpu->calls) == calls;
}

/* Takes a lock that a first attempt has found held. False if it will never be released. */
bool wappa_sched_wait_for_lock(u32 *lock)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	u32 me = __this_cpu_read(wappa_sched_lock_holder);
	unsigned int sightings = 0;
	bool is_held = false;

	WRITE_ONCE(cpu->awaited_lock, lock);
	/*
	 * A single walk can see a false cycle, made of waits at different times. But the CPU that
	 * waits for our lock really is stuck. So a second walk proves that the CPU before it is
	 * stuck too, and so on, and one walk per CPU proves the whole cycle.
	 */
	while (!is_held && sightings <= WAPPA_MAX_CPUS && !READ_ONCE(cpu->callee->has_failed) &&
	       !is_abandoned(lock, cpu->callee)) {
		sightings = is_deadlock(lock, me) ? sightings + 1 : 0;
		cpu_relax();
		is_held = !READ_ONCE(*lock) && !cmpxchg(lock, 0, me);
	}
	WRITE_ONCE(cpu->awaited_lock, NULL);
	return is_held;
}
EXPORT_SYMBOL_GPL(wappa_sched_wait_for_lock);
