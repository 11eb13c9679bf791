// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The gate, which counts the threads that run a mount's Rust code and can keep others out.
 *
 * Passing it writes only to the current CPU's counters. A thread counts itself in and then checks
 * whether its stage is closed. A thread that closes a stage marks it and then adds up the counters.
 * With a barrier in between on both sides, at least one of them sees the other.
 */

#include <linux/percpu.h>

#include "wappa.h"

#define SEALED BIT(WAPPA_SEALED)

struct wappa_gate_counts {
	long inside[WAPPA_STAGES];	/* a thread may leave on another CPU: only the sum counts */
	unsigned long passes;
};

int wappa_gate_init(struct wappa_gate *gate)
{
	init_waitqueue_head(&gate->changed);
	gate->counts = alloc_percpu(struct wappa_gate_counts);
	return gate->counts ? 0 : -ENOMEM;
}

void wappa_gate_free(struct wappa_gate *gate)
{
	free_percpu(gate->counts);
}

void wappa_gate_leave(struct wappa_gate *gate, enum wappa_stage stage)
{
	smp_mb__before_atomic(); /* whoever finds the stage empty sees what was done in it */
	this_cpu_dec(gate->counts->inside[stage]);
	smp_mb(); /* pairs with wappa_gate_close() */
	if (unlikely(READ_ONCE(gate->closed)))
		wake_up_all(&gate->changed);
}

/* The bits that make a stage wait. */
static unsigned long bars(enum wappa_stage stage)
{
	return BIT(stage) | (stage == WAPPA_CONTROL ? 0 : BIT(WAPPA_HELD));
}

static bool must_wait(struct wappa_gate *gate, enum wappa_stage stage)
{
	unsigned long closed = READ_ONCE(gate->closed);

	return (closed & bars(stage)) && !(closed & SEALED);
}

bool wappa_gate_try_enter(struct wappa_gate *gate, enum wappa_stage stage)
{
	unsigned long closed;

	/* Backing out on another CPU could hide a thread that is inside from a closer's sum. */
	guard(preempt)();

	__this_cpu_inc(gate->counts->inside[stage]);
	smp_mb(); /* pairs with wappa_gate_close() */
	closed = smp_load_acquire(&gate->closed); /* pairs with opening */
	if (unlikely(closed) && (closed & (bars(stage) | SEALED))) {
		wappa_gate_leave(gate, stage);
		return false;
	}
	__this_cpu_inc(gate->counts->passes);
	return true;
}

/* Waits while the stage is closed, and fails once the gate is sealed or @cancelled is set. */
bool wappa_gate_enter(struct wappa_gate *gate, enum wappa_stage stage, const bool *cancelled)
{
	while (!wappa_gate_try_enter(gate, stage)) {
		wait_event(gate->changed, !must_wait(gate, stage) || (cancelled && READ_ONCE(*cancelled)));
		if ((READ_ONCE(gate->closed) & SEALED) || (cancelled && READ_ONCE(*cancelled)))
			return false;
	}
	return true;
}

static bool is_drained(struct wappa_gate *gate, enum wappa_stage stage)
{
	long inside = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		inside += smp_load_acquire(&per_cpu_ptr(gate->counts, cpu)->inside[stage]);
	return !inside;
}

/* Closes a stage and waits until it is empty. It stays closed even if that takes too long. */
int wappa_gate_close(struct wappa_gate *gate, enum wappa_stage stage, long timeout)
{
	set_bit(stage, &gate->closed);
	smp_mb__after_atomic(); /* pairs with entering and leaving */
	return wait_event_timeout(gate->changed, is_drained(gate, stage), timeout) ? 0 : -EBUSY;
}

/* Opens every stage, be it drained or not. A gate that is sealed or held stays so. */
void wappa_gate_open(struct wappa_gate *gate)
{
	for (int stage = 0; stage < WAPPA_STAGES; stage++)
		clear_bit_unlock(stage, &gate->closed);
	wake_up_all(&gate->changed);
}

/* Unlike closing, this does not sleep, and opening does not undo it. */
void wappa_gate_hold(struct wappa_gate *gate)
{
	set_bit(WAPPA_HELD, &gate->closed);
	smp_mb__after_atomic(); /* pairs with entering */
}

void wappa_gate_release(struct wappa_gate *gate)
{
	clear_bit_unlock(WAPPA_HELD, &gate->closed);
	wake_up_all(&gate->changed);
}

void wappa_gate_wait_while_held(struct wappa_gate *gate)
{
	wait_event(gate->changed, !wappa_gate_is_held(gate));
}

/* Closes the gate permanently: every later attempt to enter fails. */
void wappa_gate_seal(struct wappa_gate *gate)
{
	set_bit(WAPPA_SEALED, &gate->closed);
	smp_mb__after_atomic(); /* pairs with entering */
	wake_up_all(&gate->changed);
}

unsigned long wappa_gate_passes(struct wappa_gate *gate)
{
	unsigned long passes = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		passes += READ_ONCE(per_cpu_ptr(gate->counts, cpu)->passes);
	return passes;
}
