// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Calls into Rust, and survives its panics.
 *
 * A panic jumps back here, over Rust frames only, and runs no destructors. The locks that the call
 * held stay locked, so nobody sees half-changed data. CPUs that wait for those locks notice the
 * failure, and leave by the same jump. The instance's heap is freed once every CPU has left its
 * gate.
 */

#include "host.h"

#include <linux/ctype.h>

DEFINE_PER_CPU_ALIGNED(struct wappa_cpu, wappa_cpus);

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
	if (instance == cpu->instance)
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
	return !this_cpu_xchg(wappa_cpus.is_panicking, true);
}
EXPORT_SYMBOL_GPL(wappa_sched_begin_panic);

struct wappa_frame *wappa_sched_landing(void)
{
	return this_cpu_ptr(&wappa_cpus.frame);
}
EXPORT_SYMBOL_GPL(wappa_sched_escape);
