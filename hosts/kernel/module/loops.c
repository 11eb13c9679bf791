// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Finding an endless loop, which a mount that can be recovered treats as a panic.
 *
 * A timer on each CPU looks at the thread that it has interrupted, so Rust's code needs no checks.
 * It ticks once a second, and once a millisecond while it finds a thread in a call. The ticks are
 * counted in the call's frame. Unlike a clock, they leave out the time that a virtual CPU has lost.
 *
 * An interrupt can neither sleep nor jump out of a call. So once a call has run for long, a tick that
 * finds it in the file system's own code makes it call wappa_check_loop() from there. All frames
 * back to the host's are then Rust's, as at a panic.
 */

#include <linux/cpuhotplug.h>
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/sched/task_stack.h>
#include <asm/irq_regs.h>

#include "wappa.h"

#define LONG_CALL_MS 10
/* For so long the timer expects a long call back, which may have yielded the CPU. */
#define ALERT_MS 100

struct watch {
	struct hrtimer timer;
	unsigned int alert_ms;
};

static DEFINE_PER_CPU(struct watch, watches);
static int hotplug_state;

/* The frame of the interrupted thread, if the deadline applies to it. */
static struct wappa_frame *watched_frame(void)
{
	struct wappa_frame *frame = wappa_current_frame();

	/* Other file systems keep their own things in that field. */
	if (!object_is_on_stack(frame) || frame->magic != WAPPA_FRAME_MAGIC)
		return NULL;
	return READ_ONCE(wappa_deadline) && READ_ONCE(frame->mount->recovers) ? frame : NULL;
}

static void interrupt_long_call(struct wappa_frame *frame, struct pt_regs *regs)
{
	/* Those who wait for its locks are not in a deadlock, and must not get the blame. */
	wappa_note_activity(frame->mount);
	if (!regs || !within_module_mem_type(instruction_pointer(regs), frame->instance->provider->owner,
					     MOD_TEXT))
		return;
	frame->interrupted.address = instruction_pointer(regs);
#ifdef CONFIG_ARM64
	frame->interrupted.pstate = regs->pstate;
#endif
	instruction_pointer_set(regs, (unsigned long)wappa_detour);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct watch *watch = container_of(timer, struct watch, timer);
	struct wappa_frame *frame = watched_frame();

	if (frame && ++frame->busy_ms >= LONG_CALL_MS) {
		watch->alert_ms = ALERT_MS;
		interrupt_long_call(frame, get_irq_regs());
	} else if (watch->alert_ms) {
		watch->alert_ms--;
	}
	hrtimer_forward_now(timer, frame || watch->alert_ms ? NSEC_PER_MSEC : NSEC_PER_SEC);
	return HRTIMER_RESTART;
}

static noinline void declare_loop(unsigned int seconds, unsigned long place)
{
	char reason[256];

	wappa_panicking();
	wappa_fail(reason, scnprintf(reason, sizeof(reason), "a thread has run for %u s with no I/O, in %pS",
				     seconds, (void *)place));
}

/* Called by wappa_detour(), which then goes on at @resume. */
void wappa_check_loop(struct wappa_place *resume)
{
	struct wappa_frame *frame = wappa_current_frame();
	unsigned int seconds = READ_ONCE(wappa_deadline);

	*resume = frame->interrupted;
	if (seconds && READ_ONCE(frame->busy_ms) / MSEC_PER_SEC >= seconds) {
		declare_loop(seconds, resume->address);
		wappa_escape();
	}
	/* A kernel that does not preempt would otherwise lose this CPU until the deadline. */
	cond_resched();
}

static int start_watching(unsigned int cpu)
{
	struct hrtimer *timer = &per_cpu(watches, cpu).timer;

	hrtimer_setup(timer, tick, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	hrtimer_start(timer, NSEC_PER_SEC, HRTIMER_MODE_REL_PINNED_HARD);
	return 0;
}

static int stop_watching(unsigned int cpu)
{
	hrtimer_cancel(&per_cpu(watches, cpu).timer);
	return 0;
}

int wappa_loops_init(void)
{
	hotplug_state = cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "fs/wappa:online", start_watching,
					  stop_watching);
	return min(hotplug_state, 0);
}

void wappa_loops_exit(void)
{
	if (hotplug_state > 0)
		cpuhp_remove_state(hotplug_state);
}
