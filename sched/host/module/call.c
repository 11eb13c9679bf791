// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Calls into Rust, and survives its panics.
 *
 * Each call has a budget of steps and of stack, and panics when it has used up either. The builder
 * adds the checks to the policy's code. The stack is not the kernel's, of which an unknown part is
 * in use when a task is woken.
 *
 * A panic jumps back here, over Rust frames only, and runs no destructors. The locks that the call
 * held stay locked, so nobody sees half-changed data. CPUs that wait for those locks notice the
 * failure, and leave by the same jump. The instance's heap is freed once every CPU has left its
 * gate.
 */

#include "host.h"

#include <linux/ctype.h>
#include <linux/vmalloc.h>

/*
 * A CPU's stack, from the top. The last part is for what no check covers: the frame of the last
 * function that passed one, a function that calls no other, and the kernel's own functions.
 */
#define POLICY_STACK_BYTES	SZ_32K
#define PANIC_STACK_BYTES	SZ_16K
#define SPARE_STACK_BYTES	SZ_32K
#define STACK_BYTES		(POLICY_STACK_BYTES + PANIC_STACK_BYTES + SPARE_STACK_BYTES)

DEFINE_PER_CPU_ALIGNED(struct wappa_cpu, wappa_cpus);

DEFINE_PER_CPU(long, wappa_sched_steps_left);
EXPORT_PER_CPU_SYMBOL_GPL(wappa_sched_steps_left);
DEFINE_PER_CPU(void *, wappa_sched_stack_limit);
EXPORT_PER_CPU_SYMBOL_GPL(wappa_sched_stack_limit);

void wappa_stacks_exit(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		void *top = per_cpu(wappa_cpus, cpu).frame.stack_top;

		if (top)
			vfree(top - STACK_BYTES);
	}
}

int wappa_stacks_init(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		void *stack = vmalloc_node(STACK_BYTES, cpu_to_node(cpu));

		if (!stack) {
			wappa_stacks_exit();
			return -ENOMEM;
		}
		per_cpu(wappa_cpus, cpu).frame.stack_top = stack + STACK_BYTES;
		per_cpu(wappa_sched_stack_limit, cpu) = stack + STACK_BYTES - POLICY_STACK_BYTES;
	}
	return 0;
}

/*
 * A CPU that is coming or going can wake tasks while it is not in the policy's topology. Its
 * request then names the boot CPU, whose gate keeps the calls under that name from overlapping.
 */
long wappa_tell_as_boot_cpu(struct wappa_cpu *cpu, enum wappa_op op)
{
	struct wappa_cpu *boot_cpu = per_cpu_ptr(&wappa_cpus, WAPPA_BOOT_CPU);

	if (cpu == boot_cpu)
		return -EIO;
	guard(wappa_gate)(boot_cpu);
	if (!boot_cpu->instance || READ_ONCE(boot_cpu->instance->has_failed))
		return -EIO;
	return wappa_call(cpu, boot_cpu->instance, op);
}

/* Copies as much text as fits, with spaces for control characters, and terminates it. */
void wappa_copy_line(char *to, size_t size, const char *text, size_t len)
{
	len = min(len, size - 1);
	for (size_t at = 0; at < len; at++)
		to[at] = isascii(text[at]) && iscntrl(text[at]) ? ' ' : text[at];
	to[len] = 0;
}

void wappa_note_failure(struct wappa_cpu *cpu, struct wappa_instance *instance)
{
	/* Keep only the first message. Later panics probably follow from it. */
	if (!xchg(&instance->has_failed, true))
		strscpy(instance->failure, cpu->text);
	cpu->is_panicking = false;
	cpu->text_len = 0;
	cpu->request.journal = NULL;
	__this_cpu_write(wappa_sched_stack_limit, cpu->frame.stack_top - POLICY_STACK_BYTES);
	if (instance == per_cpu(wappa_cpus, WAPPA_BOOT_CPU).instance)
		wappa_fall_back();
}

struct wappa_request *wappa_sched_request(void)
{
	return this_cpu_ptr(&wappa_cpus.request);
}
EXPORT_SYMBOL_GPL(wappa_sched_request);

void wappa_sched_explain(const char *text, size_t len)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	char *end = cpu->text + cpu->text_len;

	wappa_copy_line(end, sizeof(cpu->text) - cpu->text_len, text, len);
	cpu->text_len += strlen(end);
}
EXPORT_SYMBOL_GPL(wappa_sched_explain);

bool wappa_sched_begin_panic(void)
{
	if (this_cpu_xchg(wappa_cpus.is_panicking, true))
		return false;
	__this_cpu_write(wappa_sched_steps_left, WAPPA_STEPS);
	__this_cpu_write(wappa_sched_stack_limit,
			 __this_cpu_read(wappa_sched_stack_limit) - PANIC_STACK_BYTES);
	return true;
}
EXPORT_SYMBOL_GPL(wappa_sched_begin_panic);

struct wappa_frame *wappa_sched_landing(void)
{
	return this_cpu_ptr(&wappa_cpus.frame);
}
EXPORT_SYMBOL_GPL(wappa_sched_escape);
