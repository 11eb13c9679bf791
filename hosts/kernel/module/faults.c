// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Panics on purpose, to test that a file system is recovered.
 *
 * They strike where a real one can: at the start of a call, at an allocation, and after a change has
 * been kept, the device has been used or a backing directory has been called.
 */

#include <linux/module.h>
#include <linux/random.h>

#include "wappa.h"

unsigned int wappa_panic_every __read_mostly;
module_param_named(panic_every, wappa_panic_every, uint, 0644);
MODULE_PARM_DESC(panic_every, "For tests: make mounts that can be recovered panic at one point in so many");

/*
 * It spares what a panic would make fail: a call that has had one, a write that has been made again
 * twice, and a mount that has had many.
 */
static bool is_spared(struct wappa_frame *frame)
{
	bool has_had_many = READ_ONCE(frame->mount->fruitless_panics) > 2;

	if (!READ_ONCE(frame->mount->recovers))
		return true;
	if (frame->attempts)
		return frame->attempts->panics || READ_ONCE(frame->mount->starved_writer) == current;
	if (frame->instance->is_recovering)
		return has_had_many;
	return frame->stage == WAPPA_CONTROL || (has_had_many && !READ_ONCE(frame->instance->has_served));
}

/* Returns whether the current call has panicked, and so has to escape. */
bool wappa_draw_fault(void)
{
	static const char reason[] = "panicked because of the parameter panic_every";
	unsigned int every = READ_ONCE(wappa_panic_every);
	struct wappa_frame *frame = wappa_current_frame();

	if (!every || get_random_u32_below(every) || is_spared(frame))
		return false;
	/* A successor passes many points, and would hardly ever get through all. At 1 it is spared. */
	if (frame->instance->is_recovering && (every == 1 || get_random_u32_below(64)))
		return false;
	wappa_panicking();
	wappa_fail(reason, sizeof(reason) - 1);
	return true;
}
