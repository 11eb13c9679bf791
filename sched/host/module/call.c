// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Calling Rust, and surviving its panics.
 *
 * A panic jumps back here over Rust's frames alone, and runs no destructor. What the call held
 * stays locked, so nobody sees it half changed; those who wait for it notice the failure and leave
 * the same way. The heap is freed once every gate has been passed.
 */

#include "host.h"

#include <linux/ctype.h>

DEFINE_PER_CPU_ALIGNED(struct wappa_cpu, wappa_cpus);

/* Copies as much as fits, as one line that ends in a zero. */
void wappa_copy_line(char *to, size_t size, const char *text, size_t len)
{
	len = min(len, size - 1);
	for (size_t at = 0; at < len; at++)
		to[at] = isascii(text[at]) && iscntrl(text[at]) ? ' ' : text[at];
	to[len] = 0;
}

void wappa_note_failure(struct wappa_cpu *cpu, struct wappa_instance *instance)
{
	/* Later panics are likely to follow from the first. */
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
